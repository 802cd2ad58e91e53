"""The one place where incidents begin and end. An incident is one cause in one run of one container, but
one whose fault ends runs goes on into the next.

It ends once the readings have settled without its fault, and show where each model is that it slowed. Its end is then
dated to when the fault was first missing.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from staygpu_exporter.model.change import Incident, IncidentChange
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import WORST_FIRST, Placement, State
from staygpu_exporter.text import plain

_MOST_NAMES, _LONGEST_NAME = 5, 100
_MOST_SPANS, _UNBROKEN = 10, 10
_MOST_UNCLAIMED = 1000
_NOTICED_WITHIN = 60
_PLACED_WITHIN = 330
_ENDS_RUNS = {Cause.SERVER_EXITED, Cause.HOST_MEMORY_EXHAUSTED}


class _Run(Struct):
    open: dict[Cause, Incident] = {}
    missing_since: dict[Cause, float] = {}
    last_slow: Incident | None = None  # of those that have ended
    unclaimed: list[tuple[float, int]] = []  # requests on the CPU


class Incidents:
    def __init__(self, left_open: Iterable[Incident] = (), left_at: float = 0) -> None:
        """An earlier sidecar, which was last known to run at `left_at`, may have left incidents open."""
        self._runs: dict[RunId, _Run] = {}
        for incident in left_open:
            run = self._runs.setdefault(incident.run, _Run())
            run.open[incident.cause], run.missing_since[incident.cause] = incident, left_at

    def open_in(self, run: RunId) -> frozenset[Cause]:
        return frozenset(self._runs.get(run, _Run()).open)

    def note(self, assessments: Sequence[Assessment], now: float, skew: float) -> list[IncidentChange]:
        before, self._runs, changes = self._runs, {}, []
        for seen in assessments:
            run = self._runs[seen.container.run] = before.pop(seen.container.run, _Run())
            for earlier in (each for key, each in before.items() if key.container == seen.container.run.container):
                run.open |= {cause: earlier.open.pop(cause) for cause in _ENDS_RUNS & earlier.open.keys()}
            run.unclaimed = [*run.unclaimed, *seen.slow_requests][-_MOST_UNCLAIMED:]
            changes += [*_going_on(run, seen, now, skew), *_ending(run, seen, now)]
        return [*(_end(run, cause, now) for run in before.values() for cause in list(run.open)), *changes]


def _going_on(run: _Run, seen: Assessment, now: float, skew: float) -> Iterator[IncidentChange]:
    for fault in seen.faults:
        known, slowed = run.open.get(fault.cause), [model for model in seen.models if model.name in fault.models]
        incident = _updated(known or _new(seen, fault, now, skew), seen, fault)
        # A program without an API shows no models. After its fallback, its work stays on the CPU.
        has_fallen = fault.state is State.FALLBACK and not (seen.container.engine.api and incident.slow)
        if has_fallen or any(model.is_current for model in slowed):
            incident = replace(incident, slow=_extended(incident.slow, round(now + incident.skew, 1)))
        if incident.slow and (slowed or fault.state is State.FALLBACK):
            since = min([now - _NOTICED_WITHIN, *(model.loaded_at for model in slowed)])
            incident, run.unclaimed = _with_requests(incident, (n for at, n in run.unclaimed if at >= since)), []
        run.open[fault.cause] = incident
        run.missing_since.pop(fault.cause, None)
        if incident != known:
            yield IncidentChange(incident, is_new=known is None)


def _ending(run: _Run, seen: Assessment, now: float) -> Iterator[IncidentChange]:
    unplaced = [each for each in seen.models if each.wish_unknown or each.placement is Placement.UNKNOWN]
    in_doubt = {plain(each.name, _LONGEST_NAME) for each in unplaced}
    for cause in run.open.keys() - seen.causes:
        # A load that began before a loss was cured may yet turn out to have fallen.
        cured_at = run.missing_since.setdefault(cause, now)
        may_have_fallen = any(now - _PLACED_WITHIN < each.loaded_at <= cured_at for each in unplaced)
        may_still_be_lost = bool(seen.blind_spot and seen.probe and seen.probe.opens is None)
        is_settling = seen.is_settling or ((may_have_fallen or may_still_be_lost) and cause is Cause.GPU_ACCESS_LOST)
        is_settling |= cause in seen.suspected
        if seen.complete and not is_settling and in_doubt.isdisjoint(run.open[cause].models):
            yield _end(run, cause, now)
    # The last lines of a slow model can come after its incident has ended.
    last = run.last_slow
    if last and (late := [each for each in run.unclaimed if each[0] + last.skew <= (last.ended or 0)]):
        run.last_slow = _with_requests(last, (count for _, count in late))
        run.unclaimed = [each for each in run.unclaimed if each not in late]
        yield IncidentChange(run.last_slow)


def _end(run: _Run, cause: Cause, now: float) -> IncidentChange:
    incident = run.open.pop(cause)
    incident = replace(incident, ended=max(run.missing_since.pop(cause, now) + incident.skew, incident.began))
    run.last_slow = incident if incident.slow else run.last_slow
    return IncidentChange(incident)


def _new(seen: Assessment, fault: Fault, now: float, skew: float) -> Incident:
    began = round((fault.since or now) + skew, 3)
    return Incident(
        container=seen.container.name,
        run=seen.container.run,
        cause=fault.cause,
        state=fault.state,
        summary=plain(fault.what_happened, 400),
        began=began,
        proven_after=now - (fault.since or now),
        slow=((began, round(now + skew, 1)),) if fault.since else (),
        skew=skew,
    )


def _updated(incident: Incident, seen: Assessment, fault: Fault) -> Incident:
    models = tuple(dict.fromkeys((*incident.models, *(plain(model, _LONGEST_NAME) for model in fault.models))))
    state = min(fault.state, incident.state, key=WORST_FIRST.index)
    holders = incident.holders or tuple((plain(name, _LONGEST_NAME), size) for name, size in seen.holders[:_MOST_NAMES])
    return replace(incident, container=seen.container.name, state=state, models=models[:_MOST_NAMES], holders=holders)


def _with_requests(incident: Incident, counts: Iterable[int]) -> Incident:
    return replace(incident, requests_on_cpu=incident.requests_on_cpu + sum(counts))


def _extended(spans: tuple[tuple[float, float], ...], at: float) -> tuple[tuple[float, float], ...]:
    """Beyond their limit the two oldest are put end to end, which keeps the sum."""
    if spans and at - spans[-1][1] < _UNBROKEN:
        return (*spans[:-1], (spans[-1][0], max(at, spans[-1][1])))
    if len(spans) == _MOST_SPANS:
        spans = ((spans[0][0], spans[0][1] + spans[1][1] - spans[1][0]), *spans[2:])
    return (*spans, (at, at))
