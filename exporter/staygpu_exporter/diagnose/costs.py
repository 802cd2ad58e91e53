"""Where a saved log's time went: its reloads, its cut prompts, and the speed of each load."""

import re
from collections.abc import Iterator

from staygpu_exporter.assess import waiting
from staygpu_exporter.engines.gin import time_of_last_line
from staygpu_exporter.interpret.load import Load
from staygpu_exporter.interpret.reloads import Reloaded, Reloads, Stay
from staygpu_exporter.interpret.server_log import ServerLog
from staygpu_exporter.model import facts
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import Fault
from staygpu_exporter.model.hint import Hint, ReloadReason

_ZONE = re.compile(r"(Z|[+-]\d\d:\d\d)\"? +$")  # at the end of a record's own time


class Costs:
    """Of one server. A log without times shows no reload."""

    def __init__(self, log: ServerLog) -> None:
        self._log, self._reloads, self._at = log, Reloads(), 0.0
        self._timings: dict[int, tuple[int, float]] = {}  # by the line of a load
        self._zone = ""
        self._spells: dict[str | None, list[Reloaded]] = {}

    def add_entry(self, entry: LogEntry) -> None:
        fact, run = entry.fact, self._log.run
        if isinstance(fact, facts.LoadFact):  # most entries; they come as a whole, in `add_load`
            return
        if isinstance(fact, facts.PromptCut | facts.LoadFinished):
            self._at, zone = entry.at or self._at, _ZONE.search(entry.lead)
            self._zone = zone[1] if zone else self._zone
        elif isinstance(fact, facts.AccessLines) and self._zone:
            self._at = self._time_of(fact.text) or self._at
        self._reloads.add_entry(entry, self._at, self._time_of)
        if isinstance(fact, facts.Timing) and not fact.of_the_prompt and fact.tokens > 1 and (load := run.latest_load):
            # No timing line names its model. Beside other models, only the first after a load is surely its own.
            tokens, seconds = self._timings.get(load.line, (0, 0))
            if not tokens or len(run.loads) == 1:
                self._timings[load.line] = tokens + fact.tokens, seconds + fact.seconds

    def _time_of(self, access_lines: str) -> float | None:
        return time_of_last_line(access_lines, self._zone)

    def add_load(self, load: Load) -> None:
        self._reloads.cards_size = self._log.run.cards_size
        if not (load.at and self._log.engine.reloads_by_itself):
            return
        if self._reloads.add_load(Stay(load, load.at, max(self._at, load.at))) is ReloadReason.OPTIONS:
            self._spells |= waiting.spells_of_thrashing(self._reloads, load.at)

    def speed_of(self, load: Load) -> float | None:
        tokens, seconds = self._timings.get(load.line, (0, 0))
        return round(tokens / seconds, 1) if seconds else None

    def faults(self) -> Iterator[Fault]:
        """The last spell of each model."""
        return (waiting.thrashing_fault(spell, self._log.names, {}) for spell in self._spells.values())

    def is_thrashing(self) -> bool:
        """At the log's end."""
        return bool(waiting.spells_of_thrashing(self._reloads, self._at))

    def hints(self) -> Iterator[Hint]:
        """For the day up to the log's end."""
        return waiting.hints_about(self._reloads, self._log.names, self._at)
