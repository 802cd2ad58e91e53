"""Keeps what has been counted, so that a restart of the sidecar neither repeats a line nor loses an incident."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.numbers import Count
from staygpu_exporter.model.readings import Cursor
from staygpu_exporter.storage import ExpendableFile, StoredFile
from staygpu_exporter.watch import Counted

_MOST_NAMES = 200


@dataclass(frozen=True)
class _Entry:
    run: tuple[str, str]
    stamp: Count
    repeats: Count
    causes: frozenset[Cause]
    faults: dict[Cause, Count] = field(default_factory=dict)  # this and the next came with format 2
    requests_on_cpu: Count = 0


@dataclass(frozen=True)
class _CursorsFile:
    containers: dict[str, _Entry]


class Checkpoint:
    def __init__(self, directory: Path) -> None:
        self._file = ExpendableFile(StoredFile(directory / "cursors.json", _CursorsFile, format=2))
        self._counted = {
            name: Counted(RunId(*e.run), Cursor(e.stamp, e.repeats), e.causes, e.faults, e.requests_on_cpu)
            for name, e in (self._file.read() or _CursorsFile({})).containers.items()
        }

    def get(self, name: str) -> Counted | None:
        return self._counted.get(name)

    def save(self, counted: Mapping[str, Counted]) -> None:
        if all(self._counted.get(name) == entry for name, entry in counted.items()):
            return
        others = [(name, entry) for name, entry in self._counted.items() if name not in counted]
        self._counted = dict(others[-_MOST_NAMES:]) | dict(counted)
        self._file.write(_CursorsFile({name: _entry(each) for name, each in self._counted.items()}), durable=False)


def _entry(counted: Counted) -> _Entry:
    run, cursor = (counted.run.container, counted.run.started), counted.cursor
    return _Entry(run, cursor.stamp, cursor.repeats, counted.causes, dict(counted.faults), counted.requests_on_cpu)
