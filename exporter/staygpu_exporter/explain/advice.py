"""What the owner can do about each cause, in words that fit the card's vendor and the kind of installation.

Whether to restart is not said here, but by the fault itself. Any advice may hold $words, which `tailor` fills in.
"""

from string import Template

from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.installation import Installation
from staygpu_exporter.model.value import replace

_REBOOT = "Save the output of `sudo dmesg`, and reboot the host. If it returns, check the card's power and cooling."
_PARTICULAR = {
    Advice.NONE: "",
    Advice.CARD_IS_HELD: (
        "Stop or unload whatever else holds the card ($monitor lists it), or give this server a card of its own."
    ),
    Advice.GRAPH_TOO_BIG: (
        "Shorten the context (`num_ctx`, or `-c` for llama-server), lower `num_batch` or `OLLAMA_NUM_PARALLEL`, or put "
        "fewer layers on the GPU (`num_gpu`, `-ngl`) to leave room. A restart will not help."
    ),
    Advice.BAD_ESTIMATE: (
        "Check with $monitor whether something else took memory at that moment. If not, leave a margin with "
        "`OLLAMA_GPU_OVERHEAD` (bytes) or put fewer layers on the GPU (`num_gpu`, `-ngl`). A restart will not help."
    ),
    Advice.GPU_WENT_UNUSED: (
        "`staygpu doctor` tells whether it lost the GPU. If the next run loads on the CPU too, $reinstall."
    ),
    Advice.MAY_BE_LOST_ACCESS: "This error can be lost access. If it stays, check $monitor, and reboot.",
    Advice.GPU_OR_BACKEND_MISSING: (
        "Find the line `inference compute`, which Ollama logs at its start. If it names a card, the libraries for that "
        "card are missing, so $reinstall. If not, diagnose the log from that start on."
    ),
    Advice.LOST_OR_NEVER_GIVEN: (
        "Before that, `staygpu doctor` can tell whether the GPU was lost. If it never worked here, check that NVIDIA's "
        "Container Toolkit is installed, and that the container was created with $gpu_request."
    ),
    Advice.CPU_BUILD: (
        "This build has no GPU support. Use one that was made for your card: CUDA, ROCm, Vulkan or Metal. If it is "
        "such a build, diagnose its log from the very first line."
    ),
    Advice.DENIED_AT_START: "The GPU was denied while the server searched for it, and it searches only at its start.",
    Advice.LOAD_REFUSED: (
        "Correct what that line names. If the model's file is damaged or too new, fetch it again and update the server."
    ),
    Advice.RELOAD_BY_HAND: (
        "Unless that split is on purpose, unload the model and load it again. staygpu does not, since it has not seen "
        "the lines of that load."
    ),
    Advice.SLOW_LOAD: "Put the models on a faster disk, free some RAM, or raise `OLLAMA_LOAD_TIMEOUT`.",
    Advice.MOVE_FOUND_NO_ROOM: (
        "Loading it again did not help, so it needs more VRAM than the server's figures say. Shorten its context "
        "(`num_ctx`), use a smaller quantization, or free more VRAM."
    ),
    Advice.MOVE_FOUND_NO_GPU: "Loading the model again did not, although the container can open its GPU.",
    Advice.MOVE_COULD_NOT_UNLOAD: (
        "The server did not unload it, most likely because requests kept it busy. Stop its clients until it is moved."
    ),
    Advice.STALE_FREE_FIGURE: "The server reads the card's free memory anew at its start. If it repeats, update it.",
    Advice.ROOT_ERROR: "Correct what that error names. It is the root cause of the errors after it.",
    Advice.WAS_KILLED: (
        "Look for `Out of memory` in $system_log. If it is there, free some RAM, raise any memory limit of the server, "
        "or use a smaller model or context."
    ),
    Advice.MEMORY_LIMIT: (
        "Raise that limit ($memory_limit) and create the container again, or use a smaller model or context. Free VRAM "
        "does not make up for it."
    ),
    Advice.DRIVER_UPGRADED: (
        "Reboot the host, and restart no GPU container until then: the driver was upgraded, and it would not start."
    ),
    Advice.CARD_IS_GONE: _REBOOT,
    Advice.SERIOUS_XID: f"{_REBOOT} If the card works without that, `staygpu resume` ends this fault.",
    Advice.SERVER_PROCESS_ENDED: (
        "Its log ($logs) may say why. Have its script end with `exec` or `wait`, so that the container ends with the "
        "server and a restart policy brings both back."
    ),
}
_DEVICE_MUST_EXIST = "Check first with `ls` that the host has each such device, or the container will not start."
_VULKAN = "Use the Vulkan backend (OLLAMA_VULKAN=1 from Ollama 0.12.11, or a Vulkan build of llama.cpp)"
_OVERRIDE_GFX = (
    " Or set HSA_OVERRIDE_GFX_VERSION to a close target that ROCm supports: 10.3.0 for gfx103x, 11.0.0 for gfx110x."
)
_GPU_REQUESTS = {
    "docker": "`--gpus all`",
    "podman": "`--device nvidia.com/gpu=all`",
    "kubernetes": "a limit of `nvidia.com/gpu`",
}
_STALE_CDI = (
    "The driver answers, so the CDI file may be older than the driver's last load. On the host, write it anew with "
    "`sudo nvidia-ctk cdi generate --output=FILE`, where FILE is each nvidia.yaml in /etc/cdi and /var/run/cdi. Then "
    "start the container again. If that does not help: "
)
_CDI_IF_ANY = (
    "If this is a container with a CDI device, and `nvidia-smi` works on the host, the CDI file may be older than the "
    "driver's last load: write it anew with `sudo nvidia-ctk cdi generate --output=FILE`, where FILE is each "
    "nvidia.yaml in /etc/cdi and /var/run/cdi. If not: "
)
_ANY_INSTALLATION = {
    Cause.GPU_ACCESS_LOST: (
        "The usual trigger is `systemctl daemon-reload` or `docker update` on the host. `staygpu run` guards against "
        "both, and `staygpu doctor` prints the permanent fix for this host."
    ),
    Cause.VRAM_EXHAUSTED: (
        "Use a smaller model or quantization, shorten the context (`num_ctx`, or `-c` for llama-server), "
        "or put fewer layers on the GPU (`num_gpu`, `-ngl`). A restart will not help."
    ),
    Cause.CONTEXT_TOO_LARGE: (
        "Shorten the context: `num_ctx` in the client or the Modelfile, OLLAMA_CONTEXT_LENGTH, or `-c` for "
        "llama-server. Or shrink the cache: OLLAMA_FLASH_ATTENTION=1 with OLLAMA_KV_CACHE_TYPE=q8_0, or `-ctk q8_0` "
        "for llama-server."
    ),
    Cause.HOST_MEMORY_EXHAUSTED: (
        "Free some RAM, add RAM or swap (on Windows, enlarge the page file), raise any memory limit of the server, "
        "or use a smaller model. Free VRAM does not make up for it, and a restart will not help."
    ),
    Cause.RUNNER_CRASH: (
        "Try the request again: Ollama and Model Runner start a new runner by themselves. If it repeats with one "
        "model, pull that model again and update the server. If it repeats with every model, update $driver and "
        "read $system_log."
    ),
    Cause.BACKEND_MISSING: "Its libraries for the GPU are missing or from another release, so $reinstall.",
    Cause.SERVER_STUCK: "If it repeats, update the server.",
    Cause.START_FAILED: "Once `nvidia-smi` works on the host, start it ($start). If it does not work, reboot.",
    Cause.SERVER_EXITED: "Read its last lines ($logs) and $system_log.$start_again",
    Cause.GPU_DISABLED: "Change the setting that the line names$recreate.",
}
_WITHOUT_GGML = {
    Cause.VRAM_EXHAUSTED: f"Use a smaller model or batch, or fewer jobs at once. {_PARTICULAR[Advice.CARD_IS_HELD]}",
    Cause.RUNNER_CRASH: "Try again. If it repeats, update the program and $driver, and read $system_log.",
    Cause.BACKEND_MISSING: "Use the program's CUDA image or package, with the cuDNN and cuBLAS versions that it names.",
}


def tailor(fault: Fault, installation: Installation, container: str = "NAME") -> Fault:
    if fault.because and (advice := tailor(fault.because, installation, container).advice):
        fault = replace(fault, advice=f"{advice}$start_again")
    if fault.process and fault.remedy is Remedy.KILL_RUNNER:
        fault = replace(fault, advice=_kill_step(fault.process.inner_pid, installation, container))
    general = _WITHOUT_GGML.get(fault.cause) if not installation.runs_ggml else None
    advice = fault.advice or general or _ANY_INSTALLATION.get(fault.cause) or _for_the_card(fault.cause, installation)
    if fault.particular and not (general and fault.particular in (Advice.GRAPH_TOO_BIG, Advice.BAD_ESTIMATE)):
        permanent_fix = fault.advice if fault.cause is Cause.GPU_ACCESS_LOST else ""
        advice = f"{_PARTICULAR[fault.particular]} {permanent_fix}".strip()
    words = _words(installation) | _commands(installation, container)
    advice = Template(Template(advice).safe_substitute(words)).safe_substitute(words)  # a word may hold others
    return replace(fault, advice=advice, restart_step=_restart_step(installation, container))


def _kill_step(pid: int, installation: Installation, container: str) -> str:
    """Inside the container, where a pid that is read too late can hit nothing of the host's."""
    is_a_pod = installation.runtime == "kubernetes"
    shell = f"kubectl exec POD -c {container} --" if is_a_pod else f"{installation.runtime} exec {container}"
    return f"Kill that process: `{shell} sh -c 'kill -9 {pid}'`. If it does not end, it hangs in the driver: reboot."


def _commands(installation: Installation, container: str) -> dict[str, str]:
    if installation.runtime == "kubernetes":
        logs = f"`kubectl logs --previous POD -c {container}`"
        return {
            "logs": logs,
            "memory_limit": "`resources.limits.memory`",
            "start": "the kubelet does that",
            "start_again": "",
        }
    start = f"`{installation.runtime} start {container}`"
    return {
        "logs": f"`{installation.runtime} logs --tail 50 {container}`",
        "memory_limit": "`-m`, or `mem_limit` in Compose",
        "start": start,
        "start_again": f" If it is stopped, {start} starts it.",
    }


def _restart_step(installation: Installation, container: str) -> str:
    if installation.install in ("windows", "mac"):
        return "Quit the server and start it again"
    if installation.install == "service":
        return "Restart the service (`sudo systemctl restart ollama`)"
    step = f"the container (`{installation.runtime} restart {container}`)"
    if installation.runtime == "kubernetes":
        step = "its workload (`kubectl rollout restart`; the new pod starts with empty emptyDir volumes)"
    is_nvidia = installation.vendor not in ("amd", "intel")
    return f"If `nvidia-smi` works on the host, restart {step}" if is_nvidia else f"Restart {step}"


def _words(installation: Installation) -> dict[str, str]:
    is_contained, is_nvidia = installation.install in ("container", None), installation.vendor in ("nvidia", None)
    monitors = {"amd": "`rocm-smi`", "intel": "`intel_gpu_top`", "apple": "Activity Monitor"}
    monitor = "Task Manager" if installation.install == "windows" else monitors.get(installation.vendor or "", "")
    image = "pull the `:rocm` image" if installation.vendor == "amd" else "pull a GPU build of the image again"
    package = "install it again with its own installer, or add your distribution's CUDA or ROCm package for it"
    restart, has_persistence = ", and start the server again", is_nvidia and installation.install != "windows"
    recreate = {"container": ", and create the container again", None: f"{restart}, or create its container again"}
    reinstall = {"container": image, None: f"{image} or, outside a container, {package}"}
    logs = {"windows": "the Event Viewer", "mac": "the Console app"}
    return {
        "broken_driver": _driver_fault(installation),
        "stale_cdi": _CDI_IF_ANY * (is_contained and installation.cdi_may_be_stale is None and not installation.wsl),
        "driver": "macOS" if installation.install == "mac" else "the GPU's driver",
        "gpu_request": _GPU_REQUESTS[installation.runtime],
        "monitor": "`nvidia-smi` on the host" if is_nvidia else monitor,
        "persistence": " `sudo nvidia-smi -pm 1` keeps NVIDIA's driver ready." * has_persistence,
        "recreate": recreate.get(installation.install, restart),
        "not_first": "; do not restart the container first, as it may not start again" * is_contained,
        "reinstall": reinstall.get(installation.install, package),
        "system_log": logs.get(installation.install or "", "the host's `sudo dmesg`"),
    }


def _for_the_card(cause: Cause, installation: Installation) -> str:
    match cause:
        case Cause.NO_GPU:
            return _no_gpu(installation)
        case Cause.STARTED_BEFORE_DRIVER if installation.install == "service":
            return (
                "So that it does not recur at boot, have the service wait for the driver: `sudo systemctl edit "
                "ollama`, and under [Service] add "
                "`ExecStartPre=-/usr/bin/timeout 60 /bin/sh -c 'until nvidia-smi; do sleep 2; done'`."
                if installation.vendor in ("nvidia", None)
                else "So that it does not recur at boot, add `ExecStartPre=/bin/sleep 20` to the service."
            )
        case Cause.STARTED_BEFORE_DRIVER:
            return "This happens at boot, or on a busy host.$persistence"
        case Cause.DRIVER_FAULT:
            return _driver_fault(installation)
        case Cause.DRIVER_MISMATCH if installation.vendor in ("nvidia", None):
            no_driver = " A container created without $gpu_request has no driver at all, and can give the same error."
            return (
                "If the driver was upgraded since the last boot, reboot the host$not_first. Otherwise install a newer "
                "driver, or use a build for an older CUDA." + no_driver * (installation.install in ("container", None))
            )
        case Cause.DRIVER_MISMATCH:
            return "Install the vendor's current driver, and reboot."
        case Cause.UNSUPPORTED_GPU if installation.vendor == "amd":
            other_build = _VULKAN if installation.runs_ggml else "Use a build for a ROCm that supports this card"
            return f"{other_build}.{_OVERRIDE_GFX * (installation.install != 'windows')}"
        case Cause.UNSUPPORTED_GPU if installation.install == "mac":
            return "Use a newer or an older release, or update macOS. A restart will not help."
        case Cause.UNSUPPORTED_GPU:
            return "Use a newer or an older release that supports this card, or another card. A restart will not help."
        case Cause.DEVICE_PERMISSION if installation.install == "service":
            return "Let its user open /dev/kfd and /dev/dri: `sudo usermod -aG render,video ollama`$recreate."
        case Cause.DEVICE_PERMISSION:
            return (
                "Add its user to the groups that own /dev/kfd and /dev/dri (`ls -ln` gives their numbers; for a "
                "container, use `--group-add`)$recreate."
            )
    return ""


def _no_gpu(installation: Installation) -> str:
    is_contained = installation.install in ("container", None)
    if installation.vendor == "apple" or installation.install == "mac":
        return "Only Apple silicon has a GPU for this, and only outside Docker. Run the native arm64 build."
    is_windows = installation.install == "windows"
    amd = "Install AMD's current driver" if is_windows else "Check that `rocminfo` lists the card for its user"
    amd += ", and use the `:rocm` image with `--device /dev/kfd --device /dev/dri`." if is_contained else "."
    intel = _VULKAN + (", with `--device /dev/dri`." if is_contained else ".")
    nvidia = "Check that `nvidia-smi` works on the host"
    nvidia += (
        ", that NVIDIA's Container Toolkit is installed, that the image is a CUDA build, and that the container was "
        "created with $gpu_request. If the GPU did work earlier, `staygpu doctor` can tell whether it was lost."
        if is_contained
        else ", and install NVIDIA's driver if it does not."
    )
    if not installation.runs_ggml:
        amd = intel = "Pass the card with `--device /dev/dri`, and for ROCm with `--device /dev/kfd` too."
    if installation.vendor == "nvidia":
        return nvidia
    for_any = f"The log names no card. For NVIDIA: {nvidia} For AMD: {amd} For Intel: {intel}"
    advice = {"amd": amd, "intel": intel}.get(installation.vendor or "", for_any)
    return f"{advice} {_DEVICE_MUST_EXIST}" if is_contained or not installation.runs_ggml else advice


def _driver_fault(installation: Installation) -> str:
    if installation.wsl:
        return "Run `wsl --shutdown` in Windows. If it returns, update the GPU's driver in Windows, and reboot."
    if installation.vendor not in ("nvidia", None) or installation.install in ("windows", "mac"):
        return "Reboot. If it returns, read $system_log, and update $driver."
    return _STALE_CDI * bool(installation.cdi_may_be_stale) + (
        "On the host, check `nvidia-smi` and `sudo dmesg | grep -i nvrm`. After a suspend, stop whatever uses the GPU "
        "and run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`. Otherwise reboot. A restart alone will not help."
    )
