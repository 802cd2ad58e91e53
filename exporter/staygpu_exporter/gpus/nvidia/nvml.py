"""Asks the NVML child, with a deadline, and replaces it when it hangs or fails."""

import json
import re
import select
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from staygpu_exporter.backoff import Backoff
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import Gpu, HostReading
from staygpu_exporter.model.value import Value, replace

_FIRST_DEADLINE = 15.0  # without persistence mode, the driver sets each card up first
_DEADLINE = 4.0
_LIBRARY_NOT_FOUND = 12
_ERRORS = {
    9: ("the NVIDIA driver is not loaded on the host", Cause.DRIVER_FAULT),
    _LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found. Install the NVIDIA driver or, in a container, give staygpu the GPUs "
        "with the `utility` capability",
        None,
    ),
    15: ("the GPU has fallen off the bus; reboot the host", Cause.DRIVER_FAULT),
    16: ("the GPU needs a reset; reboot the host", Cause.DRIVER_FAULT),
    18: ("the driver's library and its kernel module differ; reboot the host", Cause.DRIVER_MISMATCH),
}
_DELETED_LIBRARY = re.compile(r"/libnvidia-ml\.so[\d.]*//deleted ")
_OWN_LOSS = "staygpu's own container has lost access to the GPU"


def library_was_replaced() -> bool:
    """A container keeps the libraries that it started with, so its NVML still works after a driver upgrade."""
    with suppress(OSError):
        return bool(_DELETED_LIBRARY.search(Path("/proc/self/mountinfo").read_text(errors="replace")))
    return False


class NvmlReading(Value):
    host: HostReading
    processes: Mapping[str, Mapping[int, int | None] | None] = {}  # bytes by GPU and pid


def _start_child() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("nvml_child.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


class Nvml:
    """For one caller at a time."""

    def __init__(self) -> None:
        # The kernel ends the child with the thread that started it, so that must be a thread which lasts.
        self._parent = ThreadPoolExecutor(1)
        self._child: subprocess.Popen[bytes] | None = None
        self._abandoned: subprocess.Popen[bytes] | None = None
        self._failure = NvmlReading(HostReading())
        self._retry = Backoff(first=1, longest=15)

    def read(self) -> NvmlReading:
        stuck = self._abandoned is not None and self._abandoned.poll() is None
        if not self._child and (stuck or time.monotonic() < self._retry.due):
            return self._failure
        try:
            answer = self._ask()
        except TimeoutError:
            return self._fail(HostReading(problem="NVML does not answer, so the driver may be stuck", hung=True))
        except (OSError, ValueError):
            return self._fail(HostReading(problem="the process that reads NVML ended"))

        gpus, error, own_loss = tuple(Gpu(**gpu) for gpu in answer["gpus"]), answer["error"], answer["own_access_lost"]
        host = HostReading(gpus=gpus, xids=tuple((uuid, xid) for uuid, xid in answer["xids"]), own_access_lost=own_loss)
        problem, fault = _ERRORS.get(error, (f"NVML gave error {error}" if error else "NVML lists no GPU", None))
        if gpus:
            self._retry.reset()
            host = replace(host, broken_card=problem if fault else None)
            held = answer["processes"].items()
            return NvmlReading(host, {gpu: by and {int(pid): size for pid, size in by.items()} for gpu, by in held})
        host = replace(host, problem=_OWN_LOSS if own_loss else problem, driver_fault=None if own_loss else fault)
        # A process that has mapped the library keeps that copy, and the driver's module with it.
        return NvmlReading(host) if error == _LIBRARY_NOT_FOUND else self._fail(host)

    def _ask(self) -> Any:
        deadline = _DEADLINE if self._child else _FIRST_DEADLINE
        self._child = child = self._child or self._parent.submit(_start_child).result()
        assert child.stdin
        assert child.stdout
        child.stdin.write(b"\n")
        child.stdin.flush()
        if not select.select([child.stdout], [], [], deadline)[0]:
            raise TimeoutError
        return json.loads(child.stdout.readline())

    def _fail(self, host: HostReading) -> NvmlReading:
        self.close()
        self._retry.fail(time.monotonic())
        self._failure = NvmlReading(replace(host, xids=()))
        return NvmlReading(host)

    def close(self) -> None:
        """A child inside the driver may not die. It is then left, and no other is started beside it."""
        child, self._child = self._child, None
        if child:
            child.kill()
            self._abandoned = child
            with suppress(OSError, ValueError, subprocess.TimeoutExpired):
                child.communicate(timeout=1)
