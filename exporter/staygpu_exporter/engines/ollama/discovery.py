"""Rules for Ollama's start, and its search for GPUs."""

import re
import zlib
from collections import defaultdict

from staygpu_exporter.engines import cuda
from staygpu_exporter.engines.ollama.api import API
from staygpu_exporter.logs.patterns import QUOTED
from staygpu_exporter.model import facts
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.installation import Vendor
from staygpu_exporter.model.rules import Fields, Line, Record, Rule
from staygpu_exporter.text import integer_in, plain, size_in

_INTEGRATED_NAME = re.compile(
    r"\b(?:U?HD Graphics|Iris|Graphics Controller)\b|^Intel\(R\) Graphics|Radeon(?: ?\(TM\))? (?:Graphics|\d{3}M)"
)
_TIMED_OUT = facts.DiscoveryProblem(
    Cause.NO_GPU,
    "Ollama searches only at its start, so wait until the host is less busy.$persistence",
    passing=True,
    detail="Its search for GPUs timed out.",
)
_CRASHED = "Read $system_log, and update the server, $driver and its firmware. OLLAMA_DEBUG=2 logs the crash."
_OVERRIDDEN = "If the card is missing from that variable, correct or remove that variable$recreate."
_INTEGRATED = "Set OLLAMA_IGPU_ENABLE=1$recreate. Ollama leaves integrated GPUs out, as some are slower than the CPU."
_MISTAKEN = "Update Ollama and NVIDIA's driver, so that CUDA finds the card. Or set OLLAMA_IGPU_ENABLE=1$recreate."


def _configured(environment: str) -> facts.Configured:
    settings = dict(re.findall(r"(OLLAMA_KEEP_ALIVE|OLLAMA_MAX_LOADED_MODELS):([\w.-]{1,40})", environment))
    fingerprint = zlib.crc32(environment.encode(errors="replace"))
    return facts.Configured(
        cpu_only="OLLAMA_LLM_LIBRARY:cpu" in environment,
        hides_cuda=bool(re.search(r"CUDA_VISIBLE_DEVICES:-1\b", environment)),
        fingerprint=fingerprint,
        keep_alive=API.keep_alive(settings),
        most_models=API.most_models(settings),
    )


def _devices_overridden(fields: Fields) -> facts.Fact | None:
    if fields["CUDA_VISIBLE_DEVICES"] == "-1":
        return facts.CudaHidden()
    if "HSA_OVERRIDE_GFX_VERSION" in fields:
        return facts.DiscoveryProblem(Cause.NO_GPU, vendor="amd", weak=True)
    return facts.DiscoveryProblem(Cause.NO_GPU, _OVERRIDDEN, weak=True)


def _started(fields: Fields) -> facts.Fact:
    version = re.search(r"\(version ([\w.+-]{1,40})\)", fields["msg"])
    return facts.ServerStarted(version[1] if version else None)


def _discovered(fields: Fields) -> facts.Fact:
    library = fields["library"].lower()
    if "cpu" in (library, fields["id"]):
        return facts.NothingDiscovered()
    if not (library or fields["description"]):  # the record was cut short
        return facts.Fact()
    name = plain(fields["description"] or fields["name"])
    integrated = bool(_INTEGRATED_NAME.search(name))  # Vulkan's own `type` is wrong on some laptops
    return facts.GpuDiscovered(library == "cuda", name, size_in(fields["total"]), plain(library, 20), integrated)


def _default_context(fields: Fields) -> facts.Fact:
    has_no_vram = size_in(fields["total_vram"]) == 0
    return facts.NothingDiscovered() if has_no_vram else facts.DefaultContext(integer_in(fields["default_num_ctx"]))


def _runners_listed(fields: Fields) -> facts.Fact:
    listed = re.search(r"\[cpu\w*(?: cpu\w*){0,9}\]", fields["runners"] or fields["msg"])
    return facts.OnlyCpuRunners() if listed else facts.Fact()


def _library_failed(fields: Fields) -> facts.Fact | None:
    text = f"{fields['msg']} {fields['error']} {fields['detail']}"
    number = re.search(r"init failure: (\d{1,4})", text)
    words = re.search(rf"failed to initialize CUDA: ({cuda.ANY_TEXT})", text)
    code = (
        int(number[1]) if number else cuda.code_of(words[1]) if words else 35 if "too old or missing" in text else None
    )
    if code is not None:
        return facts.DiscoveryProblem(cuda.cause_of(code, had_cuda=False), cuda.CURES.get(code, ""), vendor="nvidia")
    if re.search("timeout|timed out|deadline exceeded", text):
        return _TIMED_OUT
    if "crashed" in text:
        vendor: Vendor | None = "amd" if "rocm" in fields["OLLAMA_LIBRARY_PATH"] else None
        return facts.DiscoveryProblem(Cause.NO_GPU, _CRASHED, vendor=vendor, detail="Its search for GPUs crashed.")
    return None


def _amd_blocked(fields: Fields) -> facts.Fact:
    if "kfd driver not loaded" in f"{fields['msg']} {fields['error']}":
        return facts.DiscoveryProblem(Cause.NO_GPU, vendor="amd", detail="It has no /dev/kfd, which ROCm needs.")
    return facts.DiscoveryProblem(Cause.DEVICE_PERMISSION, vendor="amd")


def _amd_unsupported(fields: Fields) -> facts.Fact:
    target = re.search(
        r"gfx\w{1,8}", fields["gfx_target"] or fields["gpu_type"] or fields["msg"].removeprefix("dropping")
    )
    return facts.DiscoveryProblem(Cause.UNSUPPORTED_GPU, vendor="amd", detail=f"It is a {target[0]}." if target else "")


def _radeon_skipped(fields: Fields) -> facts.Fact:
    if size_in(fields["total"]) == 0:
        detail = "The driver reports no VRAM for the Radeon card, so the server skipped it."
        cure = "Install AMD's current driver and reboot, or update Ollama."
        return facts.DiscoveryProblem(Cause.NO_GPU, cure, vendor="amd", detail=detail, weak=True)
    cure = "This release skips integrated GPUs with under 1 GiB. Give it more memory in the BIOS, or update Ollama."
    return _of("amd", Cause.UNSUPPORTED_GPU, cure, weak=True)


def _filtered_out(fields: Fields) -> facts.Fact:
    """A card that two backends both find is logged like this too, and then discovery ends with a GPU."""
    if fields["compute"].startswith("gfx") or fields["library"] == "ROCm":
        return _amd_unsupported(defaultdict(str, gfx_target=fields["compute"]))
    return facts.DiscoveryProblem(Cause.UNSUPPORTED_GPU, weak=True)


def _integrated_dropped(fields: Fields) -> facts.Fact:
    name = plain(fields["description"], 80)
    if name.startswith("NVIDIA"):
        detail = f"It took the {name} for an integrated GPU, and dropped it."
        return facts.DiscoveryProblem(
            Cause.GPU_DISABLED, _MISTAKEN, vendor="nvidia", of_an_nvidia_card=True, detail=detail
        )
    detail = f"It dropped the integrated GPU {name}".strip() + "."
    return facts.DiscoveryProblem(Cause.GPU_DISABLED, _INTEGRATED, detail=detail, weak=True)


def _problem(pattern: str, problem: facts.DiscoveryProblem, sample: str) -> Record:
    return Record(pattern, lambda _: problem, f'msg="{sample}"')


def _of(vendor: Vendor | None, cause: Cause, cure: str = "", *, weak: bool = False) -> facts.DiscoveryProblem:
    return facts.DiscoveryProblem(cause, cure, vendor=vendor, weak=weak)


RULES: tuple[Rule, ...] = (
    Line(rf"INFO server config env=({QUOTED})", _configured, 'routes.go:1187: INFO server config env="map[A:]"'),
    Line(r"-- (?:Boot [0-9a-f]{32}|Reboot) --", facts.HostRebooted, "-- Reboot --"),  # journalctl's own line
    Line(r"systemd\[1\]: Start(?:ed|ing) [Oo]llama", facts.RunsAsAService, "systemd[1]: Started Ollama Service."),
    Line(r"Warning: GPU support may not", facts.NothingDiscovered, "Warning: GPU support may not enabled, check"),
    Line(
        r"Radeon card detected, but permissions",
        lambda: _of("amd", Cause.DEVICE_PERMISSION),
        "Error: unable to initialize llm library Radeon card detected, but permissions not set up properly.",
    ),
    Line(
        r"dropping integrated GPU; to",  # where the rest of its record was trimmed away
        lambda: _integrated_dropped(defaultdict(str)),
        "dropping integrated GPU; to enable it",
    ),
    Record("server config", lambda f: _configured(f["env"]), 'msg="server config" env="map[OLLAMA_LLM_LIBRARY:cpu]"'),
    Record(
        "user overr[io]de visible devices",
        _devices_overridden,
        'msg="user overrode visible devices" CUDA_VISIBLE_DEVICES=-1',
    ),
    Record(r"Listening on \S+ \(version", _started, 'msg="Listening on [::]:11434 (version 0.9.0)"'),
    Record("Dynamic LLM libraries", _runners_listed, 'msg="Dynamic LLM libraries" runners="[cpu cpu_avx]"'),
    Record("inference compute", _discovered, 'msg="inference compute" library=cuda name="NVIDIA L4" total="22 GiB"'),
    Record(
        "vram-based default context",
        _default_context,
        'msg="vram-based default context" total_vram="23.6 GiB" default_num_ctx=32768',
    ),
    Record(
        "no compatible GPUs were discovered|no GPU detected",
        lambda _: facts.NothingDiscovered(),
        'msg="no compatible GPUs were discovered"',
    ),
    _problem(
        "llama-server (?:GPU discovery watchdog|discovery:) timed out",
        _TIMED_OUT,
        "llama-server GPU discovery watchdog timed out",
    ),
    Record(
        r"[Uu]nable to load (?:cuda|nvcuda)|failure during (?:llama-server )?GPU discovery",
        _library_failed,
        'msg="Unable to load cudart library libcuda.so: cuda driver library init failure: 804"',
    ),
    _problem("no nvidia devices detected", _of("nvidia", Cause.NO_GPU), "no nvidia devices detected by library"),
    _problem(
        "version mismatch between driver and cuda|NVIDIA driver too old",
        facts.DiscoveryProblem(Cause.DRIVER_MISMATCH, vendor="nvidia", of_an_nvidia_card=True),
        "NVIDIA driver too old",
    ),
    _problem(
        "unknown error initializing cuda driver",
        _of("nvidia", Cause.DRIVER_FAULT),
        "unknown error initializing cuda driver library",
    ),
    _problem(
        r"(?:\[[\w-]{1,12}\] )?CUDA GPU is too old|.{0,40}compute capability not in compiled architectures",
        facts.DiscoveryProblem(Cause.UNSUPPORTED_GPU, vendor="nvidia", of_an_nvidia_card=True),
        "[0] CUDA GPU is too old. Compute Capability detected: 3.5",
    ),
    _problem(
        "CPU does not have (?:minimum vector extensions|AVX or AVX2)",
        _of(
            None,
            Cause.GPU_DISABLED,
            "This release uses no GPU on a CPU without AVX. Update it, or give a VM the host's CPU type.",
        ),
        "CPU does not have minimum vector extensions, GPU inference disabled",
    ),
    Record(
        "amdgpu devices detected but permission problems",
        _amd_blocked,
        'msg="amdgpu devices detected but permission problems block access" error="open /dev/kfd: permission denied"',
    ),
    Record(
        r"dropping ROCm device|amdgpu (?:\[\d+\] )?(?:gfx\w+ )?(?:is not supported|too old)",
        _amd_unsupported,
        'msg="amdgpu is not supported" gpu=0 gpu_type=gfx1032',
    ),
    _problem(
        "AMD driver is too old", _of("amd", Cause.DRIVER_MISMATCH), "AMD driver is too old. Update your AMD driver"
    ),
    _problem(
        "amdgpu detected, but no compatible rocm library|unable to verify rocm library",
        _of("amd", Cause.BACKEND_MISSING, weak=True),
        "amdgpu detected, but no compatible rocm library found.  Please install ROCm",
    ),
    Record(
        r"unsupported Radeon iGPU detected|amdgpu (?:\[\d+\] )?appears to be an iGPU",
        _radeon_skipped,
        'msg="unsupported Radeon iGPU detected skipping" total="512.0 MiB"',
    ),
    _problem(
        "no compatible amdgpu devices", _of("amd", Cause.NO_GPU, weak=True), "no compatible amdgpu devices detected"
    ),
    _problem(
        "filtering out device per user request",
        _of("amd", Cause.GPU_DISABLED, "Correct or remove HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES$recreate."),
        "filtering out device per user request",
    ),
    Record(
        "removing unsupported or overlapping GPU|filtering device which didn't fully init",
        _filtered_out,
        'msg="removing unsupported or overlapping GPU combination" compute=gfx1031',
    ),
    Record(
        "dropping integrated GPU",
        _integrated_dropped,
        'msg="dropping integrated GPU; to enable, set OLLAMA_IGPU_ENABLE=1" description="Intel(R) Graphics"',
    ),
)
