"""Keeps what has been counted, so that a restart of the sidecar neither repeats a line nor loses an incident."""

from collections.abc import Mapping
from pathlib import Path

from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.value import Count, Value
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
    loss_is_unproven: bool = False  # by any probe; since format 3


class _CursorsFile(Value):
    containers: dict[str, Counted]


class Checkpoint:
    def __init__(self, directory: Path) -> None:
        self._file = StateFile(StoredFile(directory / "cursors.json", _CursorsFile, format=3))
        self.counted = (self._file.read() or _CursorsFile({})).containers

    def save(self, counted: Mapping[str, Counted]) -> None:
        if all(self.counted.get(name) == entry for name, entry in counted.items()):
            return
        others = [(name, entry) for name, entry in self.counted.items() if name not in counted]
        self.counted = dict(others[-_MOST_NAMES:]) | dict(counted)
        self._file.write(_CursorsFile(self.counted), durable=False)
