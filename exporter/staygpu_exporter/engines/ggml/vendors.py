"""Rules for ggml's other backends: ROCm, Vulkan, Metal and SYCL."""

import re

from staygpu_exporter.engines import cuda
from staygpu_exporter.model import facts
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.rules import Line, Rule
from staygpu_exporter.text import plain

_VULKAN = {
    "DeviceLost": Cause.DRIVER_FAULT,
    "OutOfDeviceMemory": Cause.VRAM_EXHAUSTED,
    "OutOfHostMemory": Cause.HOST_MEMORY_EXHAUSTED,
    "IncompatibleDriver": Cause.DRIVER_MISMATCH,
    "InitializationFailed": Cause.DRIVER_FAULT,
    "FeatureNotPresent": Cause.UNSUPPORTED_GPU,
    "ExtensionNotPresent": Cause.UNSUPPORTED_GPU,
}
_WRONG_INDEX = "Correct the card's number in the program's settings or HIP_VISIBLE_DEVICES. `rocm-smi` lists the cards."
_NO_KERNELS = (
    "rocBLAS could not load its kernels: it has none for this card, or its files are missing. Look for the card's "
    "target, which `rocminfo` shows, among the files in its `rocblas/library` directory."
)
_WRONG_KERNELS = (
    "Try again. If it repeats, ROCm's kernels may not fit this card: check HSA_OVERRIDE_GFX_VERSION against the target "
    "that `rocminfo` shows, and update the server and the driver."
)


def rocm_error(text: str | None) -> facts.Fact:
    """ROCm words its errors as CUDA does, but "not permitted" is not known to mean a lost card there."""
    cause = cuda.cause_of(cuda.code_of(text), had_cuda=False, otherwise=Cause.RUNNER_CRASH)
    cure = _WRONG_INDEX if text == "invalid device ordinal" else ""
    return facts.GpuError(Cause.RUNNER_CRASH if cause is Cause.GPU_ACCESS_LOST else cause, "amd", cure)


def _rocblas_error(text: str) -> facts.Fact:
    if "No devices found" in text:
        return facts.GpuError(Cause.NO_GPU, "amd")
    if target := re.search(r"arch *: *(gfx\w+)", text):
        return facts.GpuError(Cause.UNSUPPORTED_GPU, "amd", detail=f"It has no kernels for {target[1]}.")
    if "Tensile" in text:
        return facts.GpuError(Cause.BACKEND_MISSING, "amd", doubt=_NO_KERNELS)
    return facts.GpuError(Cause.RUNNER_CRASH, "amd")


def _metal_error(kind: str) -> facts.Fact:
    causes = {"OutOfMemory": Cause.VRAM_EXHAUSTED, "Hang": Cause.DRIVER_FAULT, "Timeout": Cause.DRIVER_FAULT}
    return facts.GpuError(causes.get(kind, Cause.RUNNER_CRASH), "apple")


RULES: tuple[Rule, ...] = (
    Line(
        r"ggml_cuda_init: found [1-9]\d* ROCm devices",
        lambda: facts.RunnerCard("ROCm0", ""),
        "ggml_cuda_init: found 1 ROCm devices:",
    ),
    Line(
        r"ggml_cuda_init: failed to initialize ROCm[^\n]{0,45}",
        lambda: facts.RunnerHasNoGpu(is_final=True, vendor="amd"),
        "ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device is detected",
    ),
    Line(
        r"Failed to load COMGR library",
        lambda: facts.DiscoveryProblem(Cause.BACKEND_MISSING, vendor="amd", detail="ROCm lacks libamd_comgr."),
        ":1:comgrctx.cpp:66: Failed to load COMGR library.",
    ),
    Line(rf"ROCm error:{cuda.TEXT}", rocm_error, "ROCm error: out of memory"),
    Line(
        r"rocBLAS error: ((?>(?!time=)[^\n]){1,300}+)",
        _rocblas_error,
        "rocBLAS error: Cannot read TensileLibrary.dat: Illegal seek for GPU arch : gfx1010",
    ),
    Line(
        r"HW Exception by GPU[^\n]{0,80}",
        lambda: facts.GpuError(Cause.DRIVER_FAULT, "amd"),
        "HW Exception by GPU node-1 (Agent handle: 0x7f) reason :GPU Hang",
    ),
    Line(
        r"Memory access fault by GPU",
        lambda: facts.GpuError(Cause.RUNNER_CRASH, "amd", _WRONG_KERNELS),
        "Memory access fault by GPU node-1 (Agent handle: 0x7f) on address 0x7e",
    ),
    Line(
        r"ggml_vulkan: (\d{1,2}) = ([^|\n]{1,100}?) \|",
        lambda index, name: facts.RunnerCard(f"Vulkan{index}", plain(name)),
        "ggml_vulkan: 0 = Intel(R) Arc(tm) A770 Graphics (Intel open-source Mesa driver) | uma: 0",
    ),
    Line(
        r"radv/amdgpu: The CS has been (?:cancelled|rejected)",
        lambda: facts.GpuError(Cause.DRIVER_FAULT, "amd"),
        "radv/amdgpu: The CS has been cancelled because the context is lost.",
    ),
    Line(
        r"radv/amdgpu: Not enough memory for command submission",
        lambda: facts.GpuError(Cause.VRAM_EXHAUSTED, "amd"),
        "radv/amdgpu: Not enough memory for command submission.",
    ),
    Line(r"ggml_vulkan: No devices found", facts.RunnerHasNoGpu, "ggml_vulkan: No devices found."),
    Line(
        r"ggml_vulkan: Device memory allocation of size (\d{1,15}) failed",
        lambda size: facts.AllocationFailed("Vulkan0", int(size)),
        "ggml_vulkan: Device memory allocation of size 1073741824 failed.",
    ),
    Line(
        rf"vk::[\w:]{{1,60}}+ Error({'|'.join(_VULKAN)})",
        # The loader goes on after a failed allocation, and may yet make the model fit.
        lambda name: (
            facts.AllocationFailed("Vulkan0") if name == "OutOfDeviceMemory" else facts.GpuError(_VULKAN[name])
        ),
        "  what():  vk::Queue::submit: ErrorDeviceLost",
    ),
    Line(
        r"kIOGPUCommandBufferCallbackError(\w{1,40})",
        _metal_error,
        "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
    ),
    Line(
        r"ggml_metal_(?:library_)?init\w{0,30}: error: [^\n]{1,120}",
        lambda: facts.GpuError(Cause.UNSUPPORTED_GPU, "apple", detail="Its Metal shaders do not compile on this Mac."),
        "ggml_metal_library_init: error: Error Domain=MTLLibraryErrorDomain Code=3",
    ),
    Line(
        r"No device of requested type",
        lambda: facts.GpuError(Cause.NO_GPU, "intel"),
        "what():  No device of requested type available.",
    ),
)
