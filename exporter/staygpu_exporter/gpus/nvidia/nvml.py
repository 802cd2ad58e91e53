"""Asks the NVML child, with a deadline, and replaces it when it hangs or fails."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from staygpu_exporter.backoff import Backoff
from staygpu_exporter.gpus.nvidia.child import Child, ChildProcess
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import Gpu, HostReading
from staygpu_exporter.model.value import Value, replace

_FIRST_DEADLINE = 15.0  # without persistence mode, the driver sets each card up first
_DEADLINE = 4.0
_PROVEN_AFTER = 60  # or containers that each answer once would be started without a pause
_NOT_LOADED, _LIBRARY_NOT_FOUND, _OFF_THE_BUS, _NEEDS_A_RESET, _MISMATCH = 9, 12, 15, 16, 18
_ERRORS = {
    _NOT_LOADED: ("the NVIDIA driver is not loaded on the host", Cause.DRIVER_FAULT),
    _LIBRARY_NOT_FOUND: ("libnvidia-ml.so.1 was not found. Install NVIDIA's driver on the host", None),
    _OFF_THE_BUS: ("the GPU has fallen off the bus; reboot the host", Cause.DRIVER_FAULT),
    _NEEDS_A_RESET: ("the GPU needs a reset; reboot the host", Cause.DRIVER_FAULT),
    _MISMATCH: ("the driver's library and its kernel module differ; reboot the host", Cause.DRIVER_MISMATCH),
}
_WHY_THE_HOOK_FAILS = {"version mismatch": _MISMATCH, "driver not loaded": _NOT_LOADED, "gpu is lost": _OFF_THE_BUS}
_OWN_LOSS = "staygpu's own container has lost access to the GPU"


class NvmlReading(Value):
    host: HostReading
    processes: Mapping[str, Mapping[int, int | None] | None] = {}  # bytes by GPU and pid
    lacks_the_library: bool = False


class Nvml:
    """For one caller at a time."""

    def __init__(self, start_a_container: Callable[[], Child] | None = None) -> None:
        self._start, self.is_apart = start_a_container or ChildProcess, start_a_container is not None
        self.library_was_replaced = False  # on the host, since the start of the container that last answered
        self._child: Child | None = None
        self._abandoned: Child | None = None
        self._failure, self._started_at = NvmlReading(HostReading()), 0.0
        self.retry = Backoff(first=2, longest=300) if self.is_apart else Backoff(first=1, longest=15)

    def read(self) -> NvmlReading:
        if not self._child and (time.monotonic() < self.retry.due or not self.close()):
            return self._failure
        try:
            answer = self._ask()
            if answer["own_access_lost"] and self.is_apart and self._has_lasted() and self.close():
                answer = self._ask()  # a new container gets the GPU anew
        except TimeoutError:
            return self._fail(HostReading(problem="NVML does not answer, so the driver may be stuck", hung=True))
        except SourceError as error:
            code = next((code for words, code in _WHY_THE_HOOK_FAILS.items() if words in str(error)), 0)
            problem, fault = _ERRORS.get(code, (str(error), None))
            return self._fail(HostReading(problem=problem, driver_fault=fault, needs_a_reboot=code == _OFF_THE_BUS))
        except (OSError, ValueError):
            return self._fail(HostReading(problem="the process that reads NVML ended"))
        if answer["own_access_lost"] and self.is_apart:
            return self._fail(HostReading(problem="the container that reads NVML may not open the GPU"))
        return self._reading_of(answer)

    def nvidia_smi(self, *arguments: str) -> str | None:
        """It runs beside the library, which the sidecar itself may not have."""
        with suppress(OSError, ValueError):
            return json.loads(self._child.ask(f"{' '.join(arguments)}\n".encode(), 35)) if self._child else None
        return None

    def _reading_of(self, answer: Any) -> NvmlReading:
        gpus, error, own_loss = tuple(Gpu(**gpu) for gpu in answer["gpus"]), answer["error"], answer["own_access_lost"]
        host = HostReading(gpus=gpus, xids=tuple((uuid, xid) for uuid, xid in answer["xids"]), own_access_lost=own_loss)
        host = replace(host, needs_a_reboot=error in (_OFF_THE_BUS, _NEEDS_A_RESET))
        problem, fault = _ERRORS.get(error, (f"NVML gave error {error}" if error else "NVML lists no GPU", None))
        if gpus:
            if not self.is_apart or self._has_lasted():
                self.retry.reset()
            host = replace(host, broken_card=problem if fault else None)
            held = answer["processes"].items()
            return NvmlReading(host, {gpu: by and {int(pid): size for pid, size in by.items()} for gpu, by in held})
        host = replace(host, problem=_OWN_LOSS if own_loss else problem, driver_fault=None if own_loss else fault)
        # A process that has mapped the library keeps that copy, and the driver's module with it.
        if error == _LIBRARY_NOT_FOUND and not self.is_apart:
            return NvmlReading(host, lacks_the_library=True)
        return self._fail(host)

    def _has_lasted(self) -> bool:
        return time.monotonic() - self._started_at > _PROVEN_AFTER

    def _ask(self) -> Any:
        deadline = _DEADLINE if self._child else _FIRST_DEADLINE
        if not self._child:
            self._child, self._started_at = self._start(), time.monotonic()
        answer = json.loads(self._child.ask(b"\n", deadline))
        self.library_was_replaced = answer["library_was_replaced"]
        return answer

    def _fail(self, host: HostReading) -> NvmlReading:
        self.close()
        self.retry.fail(time.monotonic())
        self._failure = NvmlReading(replace(host, xids=()))
        return NvmlReading(host)

    def close(self) -> bool:
        """Whether the child is gone. No other is started beside one that will not die."""
        child, self._child = self._child or self._abandoned, None
        self._abandoned = child if child and not child.end() else None
        return self._abandoned is None
