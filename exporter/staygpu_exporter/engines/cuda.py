"""CUDA's error codes: their text in ggml's lines, and the cause that each points to."""

import re

from staygpu_exporter.model.fault import Cause

NO_DEVICE = 100
NOT_PERMITTED = 800
SOMETIMES_LOST_ACCESS = (3, 304, 801)

_CODES = {
    2: ("out of memory", Cause.VRAM_EXHAUSTED),
    3: ("initialization error", Cause.DRIVER_FAULT),
    34: ("CUDA driver is a stub library", Cause.DRIVER_MISMATCH),
    35: ("CUDA driver version is insufficient for CUDA runtime version", Cause.DRIVER_MISMATCH),
    46: (r"(?:all )?CUDA-capable device\S* \S+ busy or unavailable", Cause.DRIVER_FAULT),
    NO_DEVICE: ("no (?:CUDA|ROCm)-capable device is detected", Cause.NO_GPU),
    98: ("invalid device function", Cause.UNSUPPORTED_GPU),
    101: ("invalid device ordinal", Cause.NO_GPU),
    200: ("device kernel image is invalid", Cause.DRIVER_MISMATCH),
    209: ("no kernel image is available for execution on the device", Cause.UNSUPPORTED_GPU),
    214: ("uncorrectable ECC error encountered", Cause.DRIVER_FAULT),
    222: ("the provided PTX was compiled with an unsupported toolchain", Cause.DRIVER_MISMATCH),
    304: ("OS call failed or operation not supported on this OS", Cause.DRIVER_FAULT),
    500: ("named symbol not found", Cause.DRIVER_MISMATCH),
    700: ("an illegal memory access was encountered", Cause.RUNNER_CRASH),
    702: ("the launch timed out and was terminated", Cause.DRIVER_FAULT),
    719: ("unspecified launch failure", Cause.RUNNER_CRASH),
    NOT_PERMITTED: ("operation not permitted(?! when)", Cause.GPU_ACCESS_LOST),
    801: ("operation not supported", Cause.DRIVER_FAULT),
    802: ("system not yet initialized", Cause.DRIVER_FAULT),
    803: ("system has unsupported display driver / cuda driver combination", Cause.DRIVER_MISMATCH),
    804: ("forward compatibility was attempted on non supported HW", Cause.DRIVER_MISMATCH),
    999: ("unknown error", Cause.DRIVER_FAULT),
}

UNAVAILABLE = 46
_UPGRADED = "If the driver was upgraded since the last boot, reboot the host$not_first."
_NEWER_DRIVER = "This build needs a newer driver. Install one and reboot, or use a build for an older CUDA."
# Where a code allows better advice than its cause does. `explain.advice` fills in the $words.
CURES = {
    34: "It loaded CUDA's stub library, which is only for building. Take the `stubs` directory out of LD_LIBRARY_PATH.",
    UNAVAILABLE: "Another process holds the card in exclusive mode, or the card has failed. "
    "`nvidia-smi -q -d COMPUTE` shows the mode, and `sudo nvidia-smi -c DEFAULT` resets it.",
    101: "Correct or remove CUDA_VISIBLE_DEVICES$recreate. `nvidia-smi -L` lists the cards.",
    200: _NEWER_DRIVER,
    214: "The card's memory has failed. Reboot, and check `nvidia-smi -q -d ECC`.",
    222: _NEWER_DRIVER,
    500: "Under WSL, update Docker Desktop to 4.31 or later, or NVIDIA's Container Toolkit to 1.14.4 or later. Older "
    "ones leave out a library that drivers from 555 on need. Elsewhere, use a build that is made for this card.",
    702: "The card also drives a display, whose watchdog ends long work. Use smaller batches, or another card.",
    802: "Cards with NVSwitch need NVIDIA's Fabric Manager, in the driver's exact version. Install it on the host, and "
    "run `sudo systemctl enable --now nvidia-fabricmanager`.",
    999: "$stale_cdi$broken_driver",
    803: f"{_UPGRADED} Otherwise take the `compat` directory out of LD_LIBRARY_PATH.",
    804: f"{_UPGRADED} Otherwise install a newer driver: only data-centre cards run a CUDA newer than theirs.",
}

ANY_TEXT = "|".join(text for text, _ in _CODES.values())
# After a colon: a known text, as the group, or an unknown one up to where the next record would begin.
TEXT = rf" *(?:({ANY_TEXT})|(?>(?!time=|ggml_|llama_|load_|current device)[^\n]){{1,120}}+)"


def code_of(text: str | None) -> int | None:
    return next((code for code, (known, _) in _CODES.items() if re.match(known, text or "")), None)


def cause_of(code: int | None, *, had_cuda: bool, otherwise: Cause = Cause.DRIVER_FAULT) -> Cause:
    if code == NO_DEVICE and had_cuda:
        return Cause.GPU_ACCESS_LOST
    return _CODES[code][1] if code in _CODES else otherwise


def label_of(code: int) -> str:
    """A client can write any number into the log, and must not get a series for each."""
    return str(code) if code in _CODES else "other"
