"""Any other program. Most reach the GPU through ONNX Runtime, PyTorch, CTranslate2 or ffmpeg, whose errors are read."""

from staygpu_exporter.engines import cuda
from staygpu_exporter.engines.ggml.arguments import read_runner
from staygpu_exporter.engines.ggml.vendors import rocm_error
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.installation import Vendor
from staygpu_exporter.model.rules import Line, Rule
from staygpu_exporter.text import plain

_VIDEO = "Add `video` to the GPU's capabilities, or set NVIDIA_DRIVER_CAPABILITIES=all, and create the container again."
_NO_RENDER_NODE = (
    "Check the render node that the program is set to use, and that its user is in the group that owns that node. "
    "A container needs `--device /dev/dri`, and will not start with it on a host that has no /dev/dri."
)
_NO_VA_DISPLAY = (
    "It could not open a render node, which is either missing or closed to its user. Run `id` and `ls -ln /dev/dri` as "
    "that user, and inside its container if it has one. Without a `renderD` node there, it was not given the card. "
    "With one, add the user to the node's group."
)


def _error(pattern: str, cause: Cause, sample: str, vendor: Vendor | None = "nvidia", cure: str = "") -> Line:
    return Line(pattern, lambda: facts.GpuError(cause, vendor, cure), sample)


def _cuda_error(pattern: str, code: int, sample: str) -> Line:
    return Line(pattern, lambda: facts.CudaError(code), sample)


def _by_text(start: str, sample: str) -> Line:
    return Line(start + cuda.TEXT, lambda text: facts.CudaError(cuda.code_of(text)), sample)


def _context_did_not_fit(fitting: int) -> facts.Fact:
    step = f"Set `--max-model-len {fitting}`, which it says would fit," if fitting else "Lower `--max-model-len`,"
    cure = f"{step} or raise `--gpu-memory-utilization`."
    return facts.GpuError(Cause.CONTEXT_TOO_LARGE, cure=cure, fitting_context=fitting or None)


_ONNX_RUNTIME: tuple[Rule, ...] = (
    Line(
        r"Loading [\w -]{1,30} model '([^'\n]{1,200})' to memory",  # Immich
        lambda name: facts.LoadBegan(RunnerArguments(plain(name, 200))),
        "INFO     Loading visual model 'ViT-B-32__openai' to memory",
    ),
    Line(
        r"Setting execution providers to +\['(\w{1,20})ExecutionProvider'",
        lambda first: facts.DeviceWished(first != "CPU"),
        "Setting execution providers to ['CUDAExecutionProvider', 'CPUExecutionProvider']",
    ),
    Line(
        r"CUDA failure (\d{1,4}): [^;\n]{0,100}",
        lambda code: facts.CudaInitFailed(int(code)),
        "EP Error cuda_call.cc:129 CUDA failure 100: no CUDA-capable device is detected ; GPU=-1",
    ),
    Line(r"Falling back to \['CPUExecutionProvider'\]", facts.LoadFinished, "Falling back to ['CPUExecutionProvider']"),
    _error(
        r"Failed to (?:create CUDAExecutionProvider|load library [\w/.-]{0,200}onnxruntime_providers_cuda)",
        Cause.BACKEND_MISSING,
        "Failed to load library libonnxruntime_providers_cuda.so with error: libcudnn.so.9",
    ),
    _error(
        r"LoadLibrary failed with error 126 [^\n]{0,400}?onnxruntime_providers_cuda",
        Cause.BACKEND_MISSING,
        'LoadLibrary failed with error 126 "" when trying to load "C:\\capi\\onnxruntime_providers_cuda.dll"',
    ),
    _error(
        r"Specified provider 'CUDAExecutionProvider' is not in available",
        Cause.BACKEND_MISSING,
        "UserWarning: Specified provider 'CUDAExecutionProvider' is not in available provider names.",
    ),
    _error("No GPU device found in OpenVINO", Cause.NO_GPU, "No GPU device found in OpenVINO.", "intel"),  # Immich
    _error(
        r"Failed to allocate memory for requested buffer",
        Cause.VRAM_EXHAUSTED,
        "bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 1073741824",
        vendor=None,
    ),
)

_PYTORCH: tuple[Rule, ...] = (
    _by_text("Error: CUDA error:", "RuntimeError: CUDA error: device-side assert triggered"),
    _cuda_error("No CUDA GPUs are available", cuda.NO_DEVICE, "RuntimeError: No CUDA GPUs are available"),
    _cuda_error("CUDA out of memory", 2, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB"),
    _cuda_error("CUDA unknown error", 999, "UserWarning: CUDA initialization: CUDA unknown error - this may be due to"),
    _cuda_error("CUDA driver initialization failed", 3, "RuntimeError: CUDA driver initialization failed, you might"),
    _cuda_error("NVIDIA driver on your system is too old", 35, "The NVIDIA driver on your system is too old (found"),
    Line(
        r"Unexpected error from cudaGetDeviceCount[^\n]{0,200}? Error (\d{1,4}): [^(\n]{0,80}",
        lambda code: facts.CudaError(int(code)),
        "Unexpected error from cudaGetDeviceCount(). Did you run some? Error 500: named symbol not found",
    ),
    Line(rf"HIP error:{cuda.TEXT}", rocm_error, "RuntimeError: HIP error: invalid device function"),
    _error("HIP out of memory", Cause.VRAM_EXHAUSTED, "torch.OutOfMemoryError: HIP out of memory.", "amd"),
    _error("MPS backend out of memory", Cause.VRAM_EXHAUSTED, "RuntimeError: MPS backend out of memory (MPS", "apple"),
    _error("XPU out of memory", Cause.VRAM_EXHAUSTED, "torch.OutOfMemoryError: XPU out of memory.", "intel"),
    _error("No HIP GPUs are available", Cause.NO_GPU, "RuntimeError: No HIP GPUs are available", "amd"),
    _error("Found no NVIDIA driver", Cause.NO_GPU, "RuntimeError: Found no NVIDIA driver on your system."),
    _error("not compiled with CUDA", Cause.BACKEND_MISSING, "AssertionError: Torch not compiled with CUDA enabled"),
    _error(
        "not compatible with the current PyTorch",
        Cause.UNSUPPORTED_GPU,
        "with CUDA capability sm_120 is not compatible with the current PyTorch installation.",
    ),
    _error("Failed to infer device type", Cause.NO_GPU, "RuntimeError: Failed to infer device type", None),  # vLLM
    Line(
        r"KV cache (?:\((\d{1,9})\)\. Try increasing|is needed, which is larger than the available"  # vLLM
        r"(?:[^\n]{0,120}? maximum model length is (\d{1,9}))?)",
        lambda stored, estimated: _context_did_not_fit(int(stored or estimated or 0)),
        "the maximum number of tokens that can be stored in KV cache (7344). Try increasing",
    ),
    _error(
        r"Free memory on device [^\n]{1,60}? on startup is less than desired",  # vLLM
        Cause.VRAM_EXHAUSTED,
        "Free memory on device cuda:0 (3.2/23.4 GiB) on startup is less than desired GPU memory utilization",
        None,
        "Lower `--gpu-memory-utilization`, or stop whatever else holds the card.",
    ),
    _error(
        "No available memory for the cache blocks",  # vLLM
        Cause.VRAM_EXHAUSTED,
        "ValueError: No available memory for the cache blocks.",
        None,
        "The weights left no room for the KV cache. Raise `--gpu-memory-utilization`, or use a smaller model.",
    ),
    _error(r"No accelerator \(CUDA", Cause.NO_GPU, "RuntimeError: No accelerator (CUDA, XPU) is available.", None),
    Line(
        r"Device: cuda:\d{1,2} ([^:\n]{1,80}) :",  # ComfyUI
        lambda name: facts.GpuDiscovered(True, plain(name), None),
        "Device: cuda:0 NVIDIA GeForce RTX 3090 : cudaMallocAsync",
    ),
)

_OTHERS: tuple[Rule, ...] = (
    # Whatever a program puts before them, only CUDA has these words.
    _cuda_error(
        "PTX was compiled with an unsupported", 222, "the provided PTX was compiled with an unsupported toolchain"
    ),
    _cuda_error(
        "kernel image is available for execution", 209, "no kernel image is available for execution on the device"
    ),
    _by_text("CUDA failed with error", "RuntimeError: CUDA failed with error no CUDA-capable device is detected"),
    *(
        _error(rf"{start} \{{?(?:lib)?cu(?:blas|dnn)[\w.]{{0,40}}", Cause.BACKEND_MISSING, f"{start} libcublas.so.12")
        for start in ("Library", "Could not load library", "Unable to load any of")
    ),
    _by_text(
        r"failed -> CUDA_ERROR_\w{1,40}:", "cu->cuInit(0) failed -> CUDA_ERROR_NOT_PERMITTED: operation not permitted"
    ),
    _error(
        "warning: not compiled with GPU offload",  # llama.cpp's other programs
        Cause.BACKEND_MISSING,
        "warning: not compiled with GPU offload support, --gpu-layers option will be ignored",
        None,
        "This build has no GPU support. Use one that was made for your card: CUDA, ROCm, Vulkan or Metal.",
    ),
    _error(r"Cannot load libcuda\.so", Cause.NO_GPU, "[AVHWDeviceContext @ 0x55] Cannot load libcuda.so.1"),
    _error(
        r"Cannot load libnv(?:cuvid|idia-encode)", Cause.BACKEND_MISSING, "Cannot load libnvcuvid.so.1", cure=_VIDEO
    ),
    _error(
        "does not support the required nvenc API",
        Cause.DRIVER_MISMATCH,
        "Driver does not support the required nvenc API",
        cure="Install a newer NVIDIA driver and reboot, or use an older ffmpeg. The next line names the driver needed.",
    ),
    Line(
        r"No VA display found for [\w /]{1,60}",
        # VA-API serves AMD too.
        lambda: facts.GpuError(Cause.NO_GPU, "intel", _NO_RENDER_NODE, doubt=_NO_VA_DISPLAY),
        "No VA display found for device /dev/dri/a",
    ),
    _error("Could not find a compatible CUDA device", Cause.NO_GPU, "Could not find a compatible CUDA device on host"),
    _error(
        "could not select device driver", Cause.NO_GPU, "Error response from daemon: could not select device driver"
    ),
    _error(
        "Failed to initialize NVML: Unknown Error", Cause.GPU_ACCESS_LOST, "Failed to initialize NVML: Unknown Error"
    ),
    _error(
        "GPU has fallen off the bus", Cause.DRIVER_FAULT, "NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus"
    ),
    _error("driver/library version mismatch", Cause.DRIVER_MISMATCH, "nvml error: driver/library version mismatch"),
    _error("Driver/library version mismatch", Cause.DRIVER_MISMATCH, "NVML: Driver/library version mismatch"),
)

GENERIC = Engine(name="generic", is_known=False, runner=read_runner, rules=(*_ONNX_RUNTIME, *_PYTORCH, *_OTHERS))
