"""Reads NVML in a process of its own: a wedged driver blocks its caller, signal handlers and all, for good.

For each line on standard input it writes one line of JSON: a reading or, if the line has arguments, what nvidia-smi
prints for those. It ends when that input does, even inside the driver. It imports nothing of staygpu's, to stay small.
"""

import ctypes
import json
import os
import queue
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

_ORPHANED_AFTER = 3600  # Docker may lose its input without closing it, if it restarts under running containers
_MOST_EVENTS = 100
_MOST_FILES = 4096
_DELETED_LIBRARY = re.compile(rb"/libnvidia-ml\.so[\d.]*//deleted ")


def _or_none(query: Callable[..., Any], *arguments: Any) -> Any:
    """Any one query can fail while the rest work."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
    except UnicodeDecodeError as error:  # pynvml decodes strictly, and one WSL2 driver gave a bad name
        return error.object


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _read_gpu(index: int, handle: Any) -> dict[str, Any]:
    # Version 2 leaves out what the driver reserves, as nvidia-smi does.
    memory = _or_none(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _or_none(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _or_none(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _or_none(pynvml.nvmlDeviceGetPowerUsage, handle)
    return {
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
        "index": index,
        "name": _text(_or_none(pynvml.nvmlDeviceGetName, handle)),
        "driver": _text(_or_none(pynvml.nvmlSystemGetDriverVersion)),
        "memory_used": memory and memory.used,
        "memory_free": memory and memory.free,
        "memory_total": memory and memory.total,
        "utilization": rates and rates.gpu / 100,
        "temperature": _or_none(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        "minor": _or_none(pynvml.nvmlDeviceGetMinorNumber, handle),
        # The older name is in every driver.
        "slowdowns": _or_none(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle),
        "power": milliwatts and milliwatts / 1000,
    }


def _read_processes(handle: Any) -> dict[int, int | None] | None:
    """A process that both computes and draws is in both lists, with the same figure."""
    computing = _or_none(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    drawing = _or_none(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    return None if computing is None else {process.pid: process.usedGpuMemory for process in (*drawing, *computing)}


class _Session:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._events = _or_none(pynvml.nvmlEventSetCreate)
        self._uuids: dict[int | None, str] = {}  # by the handle's address

    def read(self) -> dict[str, Any]:
        gpus, processes, error = [], {}, None
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                gpus.append(gpu := _read_gpu(index, handle))
            except pynvml.NVMLError as failure:
                error = failure.value
                continue
            processes[gpu["uuid"]] = _read_processes(handle)
            self._listen_to(handle, gpu["uuid"])
        return {"gpus": gpus, "processes": processes, "xids": self._take_xids(), "error": error}

    def _listen_to(self, handle: Any, uuid: str) -> None:
        if self._events and _address(handle) not in self._uuids:
            self._uuids[_address(handle)] = uuid
            if (_or_none(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0) & pynvml.nvmlEventTypeXidCriticalError:
                _or_none(pynvml.nvmlDeviceRegisterEvents, handle, pynvml.nvmlEventTypeXidCriticalError, self._events)

    def _take_xids(self) -> list[tuple[str, int]]:
        xids: list[tuple[str, int]] = []
        while self._uuids and len(xids) < _MOST_EVENTS:
            if not (event := _or_none(pynvml.nvmlEventSetWait_v2, self._events, 0)):
                break
            xids.append((self._uuids.get(_address(event.device), ""), event.eventData))
        return xids


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _own_access_is_lost() -> bool:
    try:
        os.close(os.open("/dev/nvidiactl", os.O_RDONLY))
    except OSError as error:
        return error.errno == 1  # EPERM; EACCES is a matter of file modes
    return False


def _library_was_replaced() -> bool:
    """A container keeps the libraries that it started with, so its NVML still works after a driver upgrade."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:  # noqa: PTH123
        return bool(_DELETED_LIBRARY.search(mounts.read()))
    return False


def _nvidia_smi(arguments: list[str]) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, errors="replace", timeout=30)
    return None


def _listen(requests: "queue.SimpleQueue[str]") -> None:
    with suppress(OSError):
        for line in sys.stdin:
            requests.put(line)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the parent too, which then ends this
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    # Some drivers allocate memory for each file that may be opened, and Docker's limit can be a billion.
    most_files = min(_MOST_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    session = None
    while True:
        if arguments := requests.get(timeout=_ORPHANED_AFTER).split():
            print(json.dumps(_nvidia_smi(arguments)), flush=True)
            continue
        try:
            session = session or _Session()
            reading = session.read()
        except pynvml.NVMLError as failure:
            reading = {"gpus": [], "processes": {}, "xids": [], "error": failure.value}
        own = {"own_access_lost": _own_access_is_lost(), "library_was_replaced": _library_was_replaced()}
        print(json.dumps(reading | own), flush=True)


if __name__ == "__main__":
    main()
