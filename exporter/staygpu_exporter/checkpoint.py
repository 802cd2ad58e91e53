"""Keeps what has been counted, so that a restart of the sidecar neither repeats a line nor loses an incident."""

from collections.abc import Mapping
from pathlib import Path

from staygpu_exporter.model.container import Exit
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.value import Count, Value
from staygpu_exporter.observe.xids import SeriousXid
from staygpu_exporter.storage import StateFile, StoredFile

_MOST_NAMES = 200


class Counted(Value):
    """The log position and the incidents that are already in the counters, so that a new sidecar skips them."""

    run: tuple[str, str]
    stamp: Count = 0
    repeats: Count = 0
    causes: frozenset[Cause] = frozenset()
    # Since format 2. These two counters outlive the sidecar, as it can restart between a short fallback and a scrape.
    faults: dict[Cause, Count] = {}
    requests_on_cpu: Count = 0
    loss_is_unproven: bool = False  # by any probe. This and the rest came with format 3.
    exits: tuple[Exit, ...] = ()
    exit_count: Count = 0


class _CursorsFile(Value):
    containers: dict[str, Counted]
    xids: tuple[SeriousXid, ...] = ()  # this and the next came with format 3
    boot: str = ""


class Checkpoint:
    def __init__(self, directory: Path, boot: str) -> None:
        self._file = StateFile(StoredFile(directory / "cursors.json", _CursorsFile, format=3))
        stored, self._boot = self._file.read() or _CursorsFile({}), boot
        self.counted, self.xids = stored.containers, stored.xids if stored.boot == boot else ()

    def save(self, counted: Mapping[str, Counted], xids: tuple[SeriousXid, ...]) -> None:
        if xids == self.xids and all(self.counted.get(name) == entry for name, entry in counted.items()):
            return
        others = [(name, entry) for name, entry in self.counted.items() if name not in counted]
        self.counted, self.xids = dict(others[-_MOST_NAMES:]) | dict(counted), xids
        self._file.write(_CursorsFile(self.counted, xids, self._boot), durable=False)
