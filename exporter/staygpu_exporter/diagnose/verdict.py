"""Judges a whole log. It keeps a summary of each load and fault, and none of the text."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from staygpu_exporter.diagnose.costs import Costs
from staygpu_exporter.diagnose.decoding import UnreadableError
from staygpu_exporter.diagnose.exports import unexport
from staygpu_exporter.diagnose.pastes import unpaste
from staygpu_exporter.engines import cuda
from staygpu_exporter.engines.catalog import ENGINES, scanner
from staygpu_exporter.explain.advice import tailor
from staygpu_exporter.interpret.load import Load
from staygpu_exporter.interpret.server_log import LogEvent, Revision, ServerLog
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import OF_THE_CARD, Advice, Cause, Fault, Remedy
from staygpu_exporter.model.hint import Hint
from staygpu_exporter.model.installation import Installation
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.model.vocabulary import WORST_FIRST, Placement, State

_MOST_EXAMPLES = 3
_MOST_SERVERS = 64
_SPEAKER = re.compile(r"(?:^| )([A-Za-z][\w.-]*) +\| |\[pod/\S+\] ")  # as Compose and kubectl name one
_SERVERS = tuple(engine for engine in ENGINES if engine.logs_loads)
_OF_A_SERVER = re.compile(
    r"source=\w+\.go:|\w\.go:\d+: [A-Z]{4}|llama_model_loader: |llm_load_|ggml_\w{1,80}+: |print_info: |srv +\w+: "
)
_FAILED_REQUEST = re.compile(r"\| 500 \|[^\n]{0,80}POST +\"/(?:api/(?:chat|gen|embed)|v1/)")
_FROM_A_NATIVE_OLLAMA = (
    " For Ollama as a service, that is `journalctl -u ollama -b > server.log`."
    r" Its app keeps its server.log in %LOCALAPPDATA%\Ollama or ~/.ollama/logs."
)
_COLLECT = (
    "Collect both of the server's streams, from its start through a model load: `docker logs NAME > server.log 2>&1`."
    + _FROM_A_NATIVE_OLLAMA
)


class Verdict(StrEnum):
    HEALTHY = "healthy"
    FAULT = "fault"
    INCONCLUSIVE = "inconclusive"


class FaultGroup(Struct):
    """Faults with the same cause and advice."""

    examples: list[Fault] = []  # the first of each kind of evidence
    count: int = 0
    last_line: int = 0
    _lasting: Fault | None = None

    def add(self, found: Fault, *, lasts: bool) -> None:
        """A fault that lasts is told again for each load that it explains, and counts once."""
        if id(found) in map(id, (self._lasting, *self.examples)):
            return
        self._lasting = found if lasts else self._lasting
        self.count += 1 + found.repeats
        self.last_line = max(self.last_line, found.line + found.repeats)
        kinds = (_kind(known.evidence) for known in self.examples)
        if len(self.examples) < _MOST_EXAMPLES and _kind(found.evidence) not in kinds:
            self.examples.append(found)

    def take_back(self, found: Fault) -> int:
        """Returns how many are left."""
        self.count -= 1
        self.examples = [known for known in self.examples if known is not found] or self.examples
        return self.count

    def tailored(self, installation: Installation) -> "FaultGroup":
        return replace(self, examples=[tailor(example, installation) for example in self.examples])


@lru_cache(64)
def _kind(evidence: str) -> str:
    return re.sub(r"[\d.]+", "", evidence)[:60]


class Diagnosis(Value, kw_only=True):
    verdict: Verdict
    engine: Engine | None = None
    version: str | None = None
    state: State = State.UNKNOWN
    context_errors: Mapping[str, int] = {}
    loads: Sequence[Load] = ()
    names: Mapping[str, str] = {}  # by which users know the models, for their keys
    faults: Sequence[FaultGroup] = ()
    hints: Sequence[Hint] = ()
    cpu_only: bool = False
    may_be_lost: bool = False  # a sign at the end, which a slow card also gives
    collect: str | None = None  # why nothing can be said, and what to bring instead

    @property
    def restart_helps(self) -> bool:
        return any(found.examples[0].remedy is Remedy.RESTART for found in self.faults)


def diagnose(texts: Iterator[str]) -> Diagnosis:
    reader = _Reader()
    try:
        for block in unpaste(unexport(texts)):
            reader.read(block)
        return reader.judge()
    except UnreadableError as error:
        return Diagnosis(verdict=Verdict.INCONCLUSIVE, collect=f"This input cannot be read: {error}. {_COLLECT}")


class _Reader:
    def __init__(self) -> None:
        self._loads: list[Load] = []
        self._log = ServerLog()
        self._costs = {self._log: Costs(self._log)}
        self._logs: dict[str, ServerLog] = {}  # by speaker, where several servers share the log
        self._faults: dict[tuple[Cause, Advice | str, ServerLog], FaultGroup] = {}
        self._context_errors: Counter[str] = Counter()
        self._line, self._is_empty, self._doubt = 1, True, ""
        self._saw_access = self._saw_more = self._saw_gpu = self._saw_a_failure = False

    def read(self, block: str) -> None:
        for entry in self._entries(block):
            fact, prefix = entry.fact, entry.prefix
            if isinstance(fact, facts.AccessLines):
                self._saw_access = True
                if not (self._saw_a_failure or self._faults):
                    self._saw_a_failure = bool(_FAILED_REQUEST.search(fact.text))
            else:
                self._saw_more = True
            if isinstance(fact, facts.ContextError):
                self._context_errors[cuda.label_of(fact.code)] += 1 + fact.repeats
            if "| " in prefix or "[pod/" in prefix:
                self._turn_to_the_speaker(entry)
            self._costs[self._log].add_entry(entry)
            if events := self._log.read(entry):
                self._note(events, self._log)
            self._saw_gpu |= self._log.run.had_gpu
        self._saw_more = self._saw_more or bool(_OF_A_SERVER.search(block))
        self._is_empty = self._is_empty and block.isspace()

    def _entries(self, block: str) -> Iterator[LogEntry]:
        # Once a server is known, the rules for other programs would only slow the scan.
        is_known = self._log.engine in _SERVERS and not self._logs
        self._line = yield from (scanner(*_SERVERS) if is_known else scanner()).scan(block, self._line)

    def _turn_to_the_speaker(self, entry: LogEntry) -> None:
        """A name counts as a server's only once a server has started under it."""
        if speaker := _SPEAKER.search(entry.prefix):
            name = speaker[1] or speaker[0]
            if isinstance(entry.fact, facts.ServerStarted | facts.Configured) and len(self._logs) < _MOST_SERVERS:
                self._logs.setdefault(name, ServerLog() if self._logs else self._log)
            self._log = self._logs.get(name, self._log)
            if self._log not in self._costs:
                self._costs[self._log] = Costs(self._log)

    def _note(self, events: list[LogEvent], log: ServerLog) -> None:
        for item in events:
            if isinstance(item, Load):
                self._loads.append(item)
                self._costs[log].add_load(item)
            elif isinstance(item, Revision):
                key = _group_of(item.old, log)
                if key in self._faults and not self._faults[key].take_back(item.old):
                    del self._faults[key]
                self._note([item.new] if item.new else [], log)
            elif item.doubt:
                self._doubt = self._doubt or item.doubt
            else:
                group = self._faults.setdefault(_group_of(item, log), FaultGroup())
                group.add(item, lasts=item is log.run.loss or item is log.run.gpuless)

    def judge(self) -> Diagnosis:
        if self._is_empty:
            raise UnreadableError("it is empty")
        logs = list(self._logs.values()) or [self._log]
        for log in logs:
            self._note(log.end(), log)
            self._note(list(self._costs[log].faults()), log)
        collect = None if self._faults else self._what_is_missing()
        if collect and self._log.engine.is_known and not self._log.engine.searches_at_start:
            collect = collect.replace(_FROM_A_NATIVE_OLLAMA, "")
        log = min(logs, key=lambda log: WORST_FIRST.index(_state(log)))
        state = State.UNKNOWN if collect else _state(log)
        costs = self._costs.values()
        state = State.DEGRADED if state is State.OK and any(each.is_thrashing() for each in costs) else state
        speeds = (next(filter(None, (each.speed_of(load) for each in costs)), None) for load in self._loads)
        verdict = Verdict.FAULT if self._faults else Verdict.INCONCLUSIVE if collect else Verdict.HEALTHY
        groups = (group.tailored(of.installation) for (_, _, of), group in self._faults.items())
        faults = sorted(groups, key=lambda found: found.examples[0].line)
        return Diagnosis(
            verdict=verdict,
            engine=log.engine if log.engine.name else None,
            version=log.version,
            state=state,
            context_errors=dict(self._context_errors),
            loads=[replace(load, tokens_a_second=speed) for load, speed in zip(self._loads, speeds, strict=True)],
            hints=[hint for each in costs for hint in each.hints()],
            names={key: name for each in logs for key, name in each.names.items()},
            faults=faults,
            cpu_only=log.cpu_only,
            may_be_lost=log.run.refresh_failed and state is State.OK,
            collect=collect,
        )

    def _what_is_missing(self) -> str | None:
        if self._doubt:
            return f"{self._doubt} {_COLLECT}" if self._log.engine.runs_llama_cpp else self._doubt
        if {load.placement for load in self._loads} == {Placement.UNKNOWN}:
            hidden = "llama-server hides those lines unless it runs with `-lv 4` or LLAMA_ARG_LOG_VERBOSITY=4. "
            hidden = "" if self._log.engine.searches_at_start else hidden
            return f"A model was loaded, but no line says where. {hidden}`staygpu run` asks the driver instead."
        if self._loads and all(load.only_wished for load in self._loads):
            return "It asked for the GPU, but no line confirms that it got it. `staygpu doctor` can tell."
        if any(load.reason_is_missing for load in self._loads):
            return f"A model is only partly on the GPU, and the lines that say why are missing. {_COLLECT}"
        if self._saw_a_failure:
            return f"A request failed, and no known line says why. Set OLLAMA_DEBUG=1, and ask again. {_COLLECT}"
        if self._log.left_a_load_open and not self._loads:
            return f"The log ends during a model's load. {_COLLECT}"
        if not self._loads and (problem := self._log.run.discovery_problem) and self._log.run.left_out_an_nvidia_card:
            return f"The search for GPUs had trouble on line {problem.line}, and no load shows the effect. {_COLLECT}"
        if self._loads or (self._log.cpu_only and self._log.run.gpuless):
            return None
        if self._saw_gpu:
            return f"The server found its GPU, but the log shows no load of a model. {_COLLECT}"
        if self._saw_more:
            return f"The log shows neither the search for GPUs nor where a model was loaded. {_COLLECT}"
        if self._saw_access:
            return f"The log has only access lines, so standard error was probably not saved. {_COLLECT}"
        return (
            f"No line of a known server was found, and no GPU error of another program. "
            f"If this is a zip or 7z archive, unpack it first. {_COLLECT}"
        )


def _group_of(fault: Fault, log: ServerLog) -> tuple[Cause, Advice | str, ServerLog]:
    return fault.cause, "" if fault.fitting_context else fault.particular or fault.advice, log


def _state(log: ServerLog) -> State:
    """At the end of the log's last run."""
    run = log.run
    if run.loss and not log.cpu_only:
        return State.FALLBACK if run.fell_back else State.AT_RISK
    lasting = any(not log.cpu_only or fault.cause not in OF_THE_CARD for fault in run.faults.values())
    return State.DEGRADED if lasting or (run.gpuless and not (log.cpu_only or run.wanted_only_the_cpu)) else State.OK
