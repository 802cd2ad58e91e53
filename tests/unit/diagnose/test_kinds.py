"""Each kind of fault, in wordings beyond the fixtures', and advice that fits the vendor and the installation."""

import json

import pytest

from staygpu.commands.diagnose_report import json_report, text_report
from staygpu_exporter.diagnose.verdict import diagnose
from staygpu_exporter.explain.advice import tailor
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.installation import Installation
from tests.harness import LOGS

R = "time=2026-02-10T09:00:00Z level=INFO source=s.go:1 msg="
NO_GPU = f'{R}"inference compute" id=cpu library=cpu'
CARD = f'{R}"inference compute" library=CUDA description="NVIDIA L4" total="12.0 GiB"'
RADEON, APPLE = CARD.replace("CUDA", "ROCm").replace("NVIDIA", "AMD"), f'{R}"inference compute" library=metal'
BEGIN, END = (
    f'{R}"starting runner" cmd="ollama runner --model /b/sha256-{"ab" * 32}"',
    f'{R}"llama runner started in 1 s"',
)
SERVICE, WINDOWS = (
    f'{R}"server config" env="map[OLLAMA_MODELS:{path}]"' for path in ("/usr/share/ollama", "C:\\\\Users")
)
LISTENING = f'{R}"Listening on [::]:11434 (version 0.20.0)"'
NO_USABLE_GPU = "warning: no usable GPU found, --gpu-layers option will be ignored"
ONLY_CPU = "system_info: n_threads = 4 / 8 | CPU : SSE3 = 1"
NO_DEVICE = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
NO_ROCM = NO_DEVICE.replace("CUDA", "ROCm")
OOM_KILL = "A process of this unit has been killed by the OOM killer."
OFFLOADED = "load_tensors: offloaded 19/81 layers to GPU"
CPU_BACKEND = "load_backend: loaded CPU backend"
ON_GPU, ON_CPU = (f"load_tensors: {device} model buffer size = 9 MiB" for device in ("CUDA0", "CPU"))
IGPU = f'{R}"inference compute" library=Vulkan description="Intel(R) UHD Graphics" type=discrete'
PLAN = (
    f'{R}offload library=cuda layers.requested=-1 layers.model=33 layers.offload=20 memory.available="[11.5 GiB]" '
    'memory.required.full="14.0 GiB" memory.required.kv="8.0 GiB" memory.weights.total="5.0 GiB"'
)


def judged(*lines):
    return diagnose(iter(["\n".join(lines) + "\n"]))


def init_failure(code, path="/usr/lib"):
    return f'{R}"Unable to load cudart library {path}/libcuda.so: cuda driver library init failure: {code}"'


def partial_load(free, context, cache, requested=-1):
    return (
        CARD, BEGIN, f'{R}"gpu memory" library=CUDA free="{free} GiB"',
        f'{R}"loading model" "model layers"=33 requested={requested}',
        f'{R}load request="{{Operation:commit Parallel:2 KvSize:{2 * context} GPULayers:9[ID:0]}}"',
        f'{R}"offloaded 9/33 layers to GPU"',
        *(f'{R}"model weights" device={device} size="4.0 GiB"' for device in ("CUDA0", "CPU")),
        f'{R}"kv cache" device=CPU size="{cache} GiB"', END,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("lines", "cause", "says", "never"),
    [
        (
            partial_load(11.5, 65536, 8),
            "context_too_large",
            "Set `num_ctx` to 20480, which fits",
            "",
        ),
        (partial_load(5, 4096, 0.5), "vram_exhausted", "held 7.0 GiB of the 12.0 GiB", ""),
        (
            [
                "allocating 9000 MiB on device 0: cudaMalloc failed: out of memory",
                "failed to allocate buffer for kv cache",
            ],
            "context_too_large",
            "8.8 GiB",
            "",
        ),
        ([SERVICE, init_failure(100), NO_GPU], "no_gpu", "nvidia-smi", "container"),
        ([WINDOWS, init_failure(999), NO_GPU], "driver_fault", "Event Viewer", "sudo"),
        ([init_failure(999, "/usr/lib/wsl/lib"), NO_GPU], "driver_fault", "wsl --shutdown", "nvidia_uvm"),
        ([init_failure(500, "/usr/lib/wsl/lib"), NO_GPU], "driver_mismatch", "Docker Desktop", ""),
        ([SERVICE, init_failure(803), NO_GPU], "driver_mismatch", "reboot", "container"),
        (
            [f'{R}"amdgpu is not supported" gpu_type=gfx90c', init_failure(999), NO_GPU],
            "driver_fault",
            "nvidia_uvm",
            "HSA",
        ),
        (
            [f'{R}"amdgpu devices detected but permission problems block access: kfd driver not loaded"', NO_GPU],
            "no_gpu",
            "--device /dev/kfd",
            "nvidia",
        ),
        (
            [SERVICE, f'{R}"amdgpu devices detected but permission problems block access"', NO_GPU],
            "device_permission",
            "usermod",
            "container",
        ),
        (
            [WINDOWS, f'{R}"amdgpu is not supported" gpu_type=gfx1031', NO_GPU],
            "unsupported_gpu",
            "Vulkan",
            "HSA_OVERRIDE",
        ),
        ([RADEON, BEGIN, "ROCm error: invalid device function"], "unsupported_gpu", "HSA_OVERRIDE", "nvidia"),
        ([RADEON, BEGIN, END, "HW Exception by GPU node-1 reason :GPU Hang"], "driver_fault", "dmesg", "nvidia"),
        (
            ["ggml_vulkan: 0 = Intel(R) Arc | uma: 0", "vk::Queue::submit: ErrorDeviceLost"],
            "driver_fault",
            "Reboot",
            "nvidia",
        ),
        (
            [APPLE, BEGIN, END, "error: Insufficient Memory (8:kIOGPUCommandBufferCallbackErrorOutOfMemory)"],
            "vram_exhausted",
            "num_ctx",
            "nvidia",
        ),
        ([CARD, BEGIN, END, "CUDA error: misaligned address"], "runner_crash", "misaligned address", ""),
        (
            [CARD, BEGIN, "Error: llama runner process has terminated: CUDA error: unspecified launch failure"],
            "runner_crash",
            "error 719",
            "",
        ),
        (["CUDA error 222 at ggml-cuda.cu:5965: the provided PTX"], "driver_mismatch", "newer driver", ""),
        (
            ["Error: model requires more system memory (5.5 GiB) than is available (3.0 GiB)"],
            "host_memory_exhausted",
            "5.5 GiB",
            "",
        ),
        (["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"], "vram_exhausted", "batch", "num_ctx"),
        (["RuntimeError: CUDA error: device-side assert triggered"], "runner_crash", "device-side assert", "Ollama"),
        (
            ["Device: cuda:0 NVIDIA L4 : native", "RuntimeError: No CUDA GPUs are available"],
            "gpu_access_lost",
            "daemon-reload",
            "num_ctx",
        ),
        (["RuntimeError: CUDA failed with error out of memory"], "vram_exhausted", "batch", "-ngl"),
        (
            ["cu->cuInit(0) failed -> CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected"],
            "no_gpu",
            "--gpus all",
            "Ollama",
        ),
        (["RuntimeError: No CUDA GPUs are available"], "no_gpu", "`docker restart NAME`), which may cure it", ""),
        (["RuntimeError: Found no NVIDIA driver on your system."], "no_gpu", "--gpus all", "restart"),
        (["Free memory on device (3/24 GiB) on startup is less than desired"], "vram_exhausted", "Lower `--gpu-m", ""),
        ([NO_USABLE_GPU, "error while handling argument"], "no_gpu", "no usable GPU", "restart"),
        ([NO_USABLE_GPU, "main: loading model", "main: model loaded"], "no_gpu", "no usable GPU", "restart"),
        ([f'{R}"vram-based default context" total_vram="0 B"'], "no_gpu", "For AMD", ""),
        ([f'{R}system info="CPU : LLAMAFILE = 1 | cgo(clang)"'], "backend_missing", "install it again", ""),
        (["Failed to load COMGR library.", NO_ROCM], "backend_missing", "libamd_comgr", "nvidia"),
        ([NO_ROCM, ONLY_CPU], "no_gpu", "/dev/kfd", "nvidia"),
        ([NO_DEVICE, "build: 6153 (3ea913f1c)"], "no_gpu", "--gpus all", ""),
        (["error loading model: unknown model architecture: 'x'"], "runner_crash", "The loader gave up", ""),
        (["error loading model: unable to allocate CPU buffer"], "host_memory_exhausted", "RAM", ""),
        ([NO_USABLE_GPU, "- CPU : AMD EPYC (9 MiB, 9 MiB free)"], "no_gpu", "The log names no card", ""),
        (
            [f'{R}"llama runner terminated" error="2"', f'{R}"Load failed" error="unable to allocate CUDA0 buffer"'],
            "vram_exhausted",
            "CUDA0 buffer",
            "",
        ),
        ([CARD, BEGIN, OFFLOADED, ON_CPU, "CUDA error: out of memory"], "vram_exhausted", "out of memory", ""),
        ([NO_GPU.replace("id=cpu ", "id=0  ")], "no_gpu", "For AMD", ""),
        (["ERROR code=500 msg=CUDA error: out of memory"], "vram_exhausted", "out of memory", ""),
        (["llama_model_loader: - type f32: 3 tensors error loading model: bad"], "runner_crash", "model: bad", ""),
        (["HIP error: operation not permitted"], "runner_crash", "not permitted", "restart"),
        (
            [BEGIN, f'{R}"error loading llama server" error="terminated: ROCm error: operation not permitted"'],
            "runner_crash",
            "not permitted",
            "restart",
        ),
        (["HIP error: no ROCm-capable device is detected"], "no_gpu", "/dev/kfd", "nvidia"),
        (["HIP error: invalid device ordinal"], "no_gpu", "HIP_VISIBLE_DEVICES", "--device"),
        ([NO_USABLE_GPU, ONLY_CPU], "backend_missing", "This build has no GPU support", "Toolkit"),
        ([CPU_BACKEND, NO_USABLE_GPU, ONLY_CPU], "no_gpu", "--gpus all", ""),
        (["ggml_vulkan: No devices found.", NO_USABLE_GPU, ONLY_CPU, "main: model loaded"], "no_gpu", "--device", ""),
        ([f"{R}system CPU.0.LLAMAFILE=1 compiler=cgo(gcc)"], "backend_missing", "install it again", "restart"),
        ([f'{R}"Dynamic LLM libraries" runners=[cpu]', CARD.replace("CUDA", "cuda")], "backend_missing", "[cpu]", ""),
        (["Error: llama-server binary not found (checked: /a)"], "backend_missing", "install it again", ""),
        (['msg="NVIDIA driver too old" driver=535'], "driver_mismatch", "newer driver", ""),
        ([f'{R}"NVIDIA driver too old"', IGPU], "driver_mismatch", "too old", ""),
        ([f'{R}"dropping integrated GPU" description="NVIDIA L4"', IGPU], "gpu_disabled", "took the NVIDIA L4", ""),
        ([f'{R}"unsupported Radeon iGPU detected" total="0 B"', NO_GPU], "no_gpu", "reports no VRAM", "BIOS"),
        ([CARD, f'{BEGIN[:-1]} --ctx-size 65536"', PLAN], "context_too_large", "8.0 GiB of KV cache", ""),
        (['{"error":"model requires more system memory (9 GiB)"}'], "host_memory_exhausted", "needs 9.0 GiB", ""),
        (['{"error":{"message":"llama runner process has terminated: 2"}}'], "runner_crash", "terminated: 2", ""),
        ([f'{R}"Load failed" error="exit status 1: vk::Queue::submit: ErrorDeviceLost"'], "driver_fault", "Lost", ""),
        (["llama.cpp terminated unexpectedly: llama.cpp failed: 7 dyld"], "runner_crash", "terminated", ""),
        (
            [BEGIN, ON_GPU, END, f"ollama.service: {OOM_KILL}"],
            "host_memory_exhausted",
            "RAM",
            "",
        ),
        (["RuntimeError: HIP error: invalid device function"], "unsupported_gpu", "HSA_OVERRIDE", "Ollama"),
        (
            ["Error: llama runner process has terminated: 2", "ggml_metal_init: error: x"],
            "runner_crash",
            "macOS",
            "dmesg",
        ),
        ([RADEON, BEGIN, END, "Memory access fault by GPU node-1"], "runner_crash", "HSA_OVERRIDE_GFX_VERSION", ""),
        (
            [
                "ggml_cuda_init: found 1 ROCm devices:",
                f'{R}"filtering device which didn\'t fully initialize" library=ROCm compute=gfx1031',
                NO_GPU,
            ],
            "unsupported_gpu",
            "gfx1031",
            "nvidia",
        ),
        (
            ["Memory access fault by GPU node-1", f'{R}"failure during GPU discovery" error="runner crashed"', NO_GPU],
            "no_gpu",
            "Its search for GPUs crashed",
            "--device",
        ),
        (["ggml_cuda_init: found 1 CUDA devices:", NO_GPU, BEGIN, END], "no_gpu", "id=cpu", ""),
        (["No GPU device found in OpenVINO. Falling back to CPU"], "no_gpu", "--device /dev/dri", "nvidia"),
        (["Cannot load libnvcuvid.so.1"], "backend_missing", "`video`", ""),
        (
            ['{"log":"cuda driver library failed to get device context 800time=2025 level=WARN msg=\\"a\\"\\n"'],
            "gpu_access_lost",
            "",
            "",
        ),
        (
            [json.dumps({"level": 50, "msg": f'{R}"llama runner terminated" error="exit status 2"\n'})],
            "runner_crash",
            "",
            "",
        ),
        (['...source=types.go:60 msg="inference compute" id=cpu library=cpu'], "no_gpu", "For AMD", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_and_advice_that_fits(lines, cause, says, never):
    (finding,) = json_report(judged(*lines))["findings"]
    told = f"{finding['summary']} {finding['evidence']} {finding['advice']}"
    assert (finding["cause"], says in told, "$" in told) == (cause, True, False), told
    assert not never or never.lower() not in finding["advice"].lower()


@pytest.mark.parametrize("vendor", ["amd", "intel", None])
@pytest.mark.parametrize("runs_ggml", [True, False])
def test_advice_to_pass_a_device_warns_that_a_missing_one_stops_the_container(vendor, runs_ggml):
    advice = tailor(Fault(cause=Cause.NO_GPU), Installation(vendor=vendor, runs_ggml=runs_ggml)).advice
    assert ("--device /dev/dri" in advice, advice.count("the container will not start")) == (True, 1)


@pytest.mark.parametrize(
    "lines",
    [partial_load(11.5, 65536, 8, requested=9), [line.replace('"4.0', '"9.0') for line in partial_load(11.5, 4096, 1)]],
    ids=["by request", "larger than the card"],
)
def test_a_split_that_nothing_would_mend_is_no_fault(lines):
    assert judged(*lines).verdict == "healthy"


@pytest.mark.parametrize(
    "lines",
    [
        [f'{R}"waiting for server to become available"'],
        [CARD, BEGIN],
        ["0.00.004.720 I device_info:"],
        ["ggml_vulkan: No devices found."],
        ["load_tensors: offloaded 5/37 layers to GPU", "load_tensors: CUDA0 model buffer size = 511.43 MiB"],
        [CARD, '[GIN] 2026/02/10 - 08:30:00 | 500 | 1s | ::1 | POST     "/api/chat"'],
        ["Setting execution providers to ['CUDAExecutionProvider']"],
        [CARD, BEGIN, OFFLOADED, ON_CPU],
        [NO_GPU.partition(" id=")[0]],
        [f'{R}"server config" env="map[CUDA_VISIBLE_DEVICES:-1]"'],
        [f'{R}"dropping integrated GPU" description="NVIDIA L4"', IGPU, CARD],
    ],
)
def test_too_little_is_never_called_healthy_nor_someone_elses_log(lines):
    diagnosis = judged(*lines)
    assert (diagnosis.verdict, "No line of" in diagnosis.collect) == ("inconclusive", False)


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        ([BEGIN, ON_CPU, END], "does not show whether the server had found a card"),
        ([BEGIN, CPU_BACKEND, ON_CPU, END], "the card's libraries are missing"),
        (["main: loading model", ON_CPU, "main: model loaded"], "a build for the CPU"),
        ([NO_DEVICE, "llm_load_tensors: offloaded 29/29 layers to GPU", ON_CPU], "If it had, the GPU was lost"),
        ([LISTENING, init_failure(500)], "ends during the search for GPUs, after trouble on line 2"),
        (["rocBLAS error: Could not initialize Tensile library"], "`rocminfo`"),
        (["No VA display found for device /dev/dri/renderD129."], "`ls -ln /dev/dri`"),
    ],
)
def test_a_symptom_of_several_causes_is_given_none_and_says_how_to_tell(lines, says):
    report = json_report(judged(*lines))
    assert (report["verdict"], report["findings"], says in report["collect"]) == ("inconclusive", [], True)
    assert not any(load["cause"] for load in report["loads"])


@pytest.mark.parametrize(
    "lines",
    [
        [f'{R}"dropping integrated GPU" description="NVIDIA L4"', IGPU, CARD],
        [f'{R}"NVIDIA driver too old"', IGPU, RADEON],
        [f'{R}"no nvidia devices detected by library"', IGPU],
        [f'{R}"Dynamic LLM libraries" runners="[cpu cuda_v12]"', CARD.replace("CUDA", "cuda")],
        [f'{R}"Dynamic LLM libraries [cpu]"', APPLE],
        [NO_ROCM, CARD],
        [f'{R}"Unable to load cudart library a.so: your nvidia driver is too old or missing"', IGPU],
        [CARD, f"app-chrome.scope: {OOM_KILL}"],
    ],
)
def test_what_the_search_left_out_is_no_fault_beside_a_gpu_that_does_the_work(lines):
    assert judged(*lines, BEGIN, ON_GPU, END).verdict == "healthy"


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (LISTENING, "started_before_driver"),
        (LISTENING.replace("20", "21"), "no_gpu"),
        (f"{SERVICE}\n{LISTENING}", "no_gpu"),
    ],
)
def test_only_a_plain_restart_shows_that_the_server_started_too_early(second, cause):
    assert [found.examples[0].cause for found in judged(LISTENING, NO_GPU, second, CARD).faults] == [cause]


def test_a_loss_counts_once_however_many_loads_it_explains():
    run = LISTENING, CARD, "cuda driver library failed to get device context 800", *(BEGIN, ON_CPU, END) * 3
    assert [(group.examples[0].cause, group.count) for group in judged(*run * 2).faults] == [("gpu_access_lost", 2)]


def test_a_search_that_crashes_at_each_start_counts_once_for_each():
    run = LISTENING, "Memory access fault by GPU", f'{R}"failure during GPU discovery" error="runner crashed"', NO_GPU
    assert [(group.examples[0].cause, group.count) for group in judged(*run * 3).faults] == [("no_gpu", 3)]


@pytest.mark.parametrize(
    "lines",
    [
        [f'{BEGIN[:-1]} --n-gpu-layers 0"', NO_USABLE_GPU],
        ["Device: cuda:0 NVIDIA L4 : native", "No VA display found for device /dev/dri/renderD128."],
        [NO_ROCM, CARD],
    ],
    ids=["the CPU by request", "another vendor's API", "another vendor's backend"],
)
def test_a_gpu_that_nobody_meant_to_use_is_not_missed(lines):
    assert not judged(*lines).faults


def test_a_later_line_does_not_take_away_a_card_that_the_server_found():
    assert judged(LISTENING, CARD, NO_GPU, BEGIN, ON_GPU, END).verdict == "healthy"


def test_each_failed_load_of_model_runner_is_listed_with_its_model():
    failure = (
        "llama.cpp terminated unexpectedly: allocating 9 MiB on device 0: cudaMalloc failed: out of memory\n"
        "srv load_model: failed to load model, '/models/{}.gguf'"
    )
    loads = judged(*map(failure.format, "abca")).loads
    assert [(load.model, load.placement) for load in loads] == [(f"/models/{name}.gguf", "failed") for name in "abca"]


def test_a_load_has_its_time_and_the_name_that_users_know_or_else_its_blob():
    assert "2026-12-25 15:59:01 UTC  GPU, 5 of 5 layers             tiny:latest" in "\n".join(
        text_report(judged((LOGS / "lab-0.32.15-healthy.log").read_text()))
    )
    titled = judged(
        CARD, BEGIN, "- kv 1: general.name str = Downloads", "load_tensors: CUDA0 model buffer size = 9 MiB", END
    )
    assert list(text_report(titled))[-1].endswith("sha256-abababababab on NVIDIA L4")


def test_where_no_layer_fitted_the_evidence_says_so():
    lines = (
        CARD,
        BEGIN,
        "ggml_cuda_init: found 1 CUDA devices",
        "load_tensors: offloaded 0/5 layers to GPU",
        "srv load_model: initializing slots",
    )
    assert "offloaded 0/5" in judged(*lines).faults[0].examples[0].evidence


def test_error_35_without_any_driver_is_no_mismatch():
    found = judged(
        "routes.go:592: Warning: GPU support may not enabled, check you have installed install GPU drivers",
        "CUDA error 35 at ggml-cuda.cu:4883: CUDA driver version is insufficient for CUDA runtime version",
    )
    assert [group.examples[0].cause for group in found.faults] == ["no_gpu"]


def test_a_spill_is_read_from_llama_cpps_own_sum_and_a_sliding_window_does_not_shrink():
    lines = (
        "common_params_fit_impl: projected to use 12000 MiB of device memory vs. 12000 MiB of free device memory",
        "common_params_fit_impl: cannot meet free memory target of 1024 MiB, need to reduce device memory by 1024 MiB",
        "load_tensors: offloaded 30/33 layers to GPU",
        "load_tensors: CUDA0 model buffer size = 7000 MiB",
        "llama_kv_cache: size = 2048.00 MiB (131072 cells,   4 layers,  1/1 seqs)",
        "llama_kv_cache: size = 2000.00 MiB (  1536 cells,  28 layers,  1/1 seqs)",
    )
    (found,) = judged(*lines).faults
    assert 131072 // 4 < found.examples[0].fitting_context <= 131072 // 2


def test_a_load_has_its_card_and_its_speed():
    timings = ("eval time = 1000.00 ms / 30 tokens", "eval time = 3000.00 ms / 130 tokens")
    (load,) = judged(CARD, BEGIN, ON_GPU, END, *timings).loads
    assert (load.cards, load.tokens_a_second) == (("NVIDIA L4",), 40)


def short_of(missing, *, projected, cache):
    return (
        f"common_params_fit_impl: projected to use {projected} MiB of device memory vs. 5000 MiB of free device memory",
        f"cannot meet free memory target of 1024 MiB, need to reduce device memory by {missing} MiB",
        "load_tensors: offloaded 15/33 layers to GPU",
        "load_tensors: CUDA0 model buffer size = 2000 MiB",
        f"llama_kv_cache: size = {cache}.00 MiB ( 32768 cells,  32 layers,  1/1 seqs)",
    )


def test_a_context_that_causes_most_of_a_spill_is_blamed_though_none_fits_wholly():
    (found,) = judged(*short_of(4324, projected=8300, cache=4096)).faults
    assert found.examples[0].cause == "context_too_large"
    assert found.examples[0].fitting_context is None
    assert "needs 3.5 GiB less" in found.examples[0].advice


def test_a_context_is_not_blamed_for_weights_far_larger_than_the_card():
    assert not judged(*short_of(16024, projected=20000, cache=4096)).faults


def test_the_cache_of_a_draft_does_not_replace_the_models():
    load = short_of(524, projected=4500, cache=2048)
    draft = ("creating MTP draft context", "llama_kv_cache: size = 300.00 MiB ( 32768 cells,  1 layers,  1/1 seqs)")
    assert judged(*load, *draft).faults[0].examples[0].fitting_context == 21504


def test_a_kernel_image_that_the_driver_cannot_read_asks_for_a_newer_driver():
    (found,) = judged(CARD, BEGIN, ON_GPU, END, "CUDA error: device kernel image is invalid").faults
    assert "newer driver" in found.examples[0].advice


def test_a_vllm_that_failed_to_start_has_no_load_and_is_not_well_again():
    found = judged(
        "vLLM API server version 0.13.0",
        "Starting to load model acme/helper-8b...",
        "Model loading took 14.0 GiB memory and 7.4 seconds",
        "[core.py:866] EngineCore failed to start.",
        "[core.py:866] RuntimeError: CUDA out of memory. Tried to allocate 1.02 GiB.",
    )
    assert not found.loads
    assert found.state == "degraded"


def test_a_cache_that_fits_in_no_ram_asks_for_a_shorter_context():
    (found,) = judged(
        BEGIN.replace('"ollama runner', '"ollama runner --ctx-size 131072'),
        "ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 14495514624",
        "llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache",
    ).faults
    assert "131072 tokens" in found.examples[0].detail
    assert "shorter context" in found.examples[0].advice


@pytest.mark.parametrize(
    "lines",
    [
        ("vLLM API server version 0.13.0", "Engine core proc EngineCore_DP0 died unexpectedly", "EngineDeadError"),
        ("vLLM API server version 0.13.0", "[core.py:868] AssertionError", "EngineDeadError"),
        (
            "llama-swap listening on :8080",
            "<a> ExitError >> signal: killed",
            "<a> process exited but not StateStopping",
        ),
    ],
)
def test_a_death_with_no_known_error_is_a_crash(lines):
    assert [group.examples[0].cause for group in judged(*lines).faults] == ["runner_crash"]


def test_a_child_that_llama_swap_stopped_through_a_wrapper_has_not_crashed():
    assert not judged("llama-swap listening on :8080", "<a> ExitError >> exit status 143, exit code: 143").faults


@pytest.mark.parametrize(
    "hidden",
    [
        f'{R}"server config" env="map[CUDA_VISIBLE_DEVICES:-1]"',
        f'{R}"user overrode visible devices" CUDA_VISIBLE_DEVICES=-1',
    ],
)
def test_hiding_cuda_is_no_wish_for_the_cpu_where_vulkan_has_the_card(hidden):
    spill = [line.replace("CUDA", "Vulkan") for line in partial_load(11.5, 65536, 8)]
    diagnosis = judged(hidden, *spill)
    assert (diagnosis.state, diagnosis.cpu_only, diagnosis.loads[0].cpu_requested) == ("degraded", False, False)
    assert judged(hidden, NO_GPU, BEGIN, ON_CPU, END).verdict == "healthy"
    assert judged(hidden, RADEON, BEGIN, NO_ROCM, ON_CPU, END).verdict == "healthy"


def test_a_wish_for_the_cpus_library_stands_beside_hidden_cuda_and_a_vulkan_card():
    config = f'{R}"server config" env="map[CUDA_VISIBLE_DEVICES:-1 OLLAMA_LLM_LIBRARY:cpu]"'
    hidden = f'{R}"user overrode visible devices" CUDA_VISIBLE_DEVICES=-1'
    assert judged(config, hidden, CARD.replace("CUDA", "Vulkan"), BEGIN, ON_CPU, END).cpu_only
