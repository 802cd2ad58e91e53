"""The file through which `staygpu pause` and `resume` reach a running sidecar."""

import math
from pathlib import Path

from staygpu_exporter.storage import DamagedError, NewerFormatError, read_document, write_document
from staygpu_watchdog.decision import Pause

_FILE_NAME = "pause.json"
_FORMAT = 1
_LATEST = 2e11


def read_pause(directory: Path) -> Pause:
    """A file that cannot be read may be someone's pause, so it counts as one."""
    path = directory / _FILE_NAME
    try:
        if (document := read_document(path, _FORMAT)) is None:
            return Pause()
        until, resumed_at = document["until"], document["resumed_at"]
        if (until is None or 0 <= until < _LATEST) and 0 <= resumed_at < _LATEST:
            return Pause(math.inf if until is None else until, resumed_at)
    except (DamagedError, NewerFormatError, OSError, LookupError, TypeError):
        pass
    return Pause(math.inf, problem=f"{path} cannot be read, so restarts are paused")


def write_pause(directory: Path, pause: Pause) -> None:
    until = None if pause.until == math.inf else pause.until
    write_document(directory / _FILE_NAME, _FORMAT, {"until": until, "resumed_at": pause.resumed_at})
