"""Which readings are about which model: its entry in the API, its runner, and that runner's own load.

A logged load belongs to one runner, and expires with it. Where no runner is in view, it holds only while the log has
been unbroken since.
"""

from collections.abc import Iterator

from staygpu_exporter.interpret.load import Load
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.readings import Runner
from staygpu_exporter.model.value import Value
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.observe.observations import GRACE, Observations
from staygpu_exporter.observe.served import Listed

WHOLE_SHARE = 0.8  # of a model's weights; its input embeddings stay in RAM even at full offload
_ALLOCATES_WITHIN, _LONGEST_LOAD = 30, 300  # from a runner's start; the latter while its API shows no end of the load
_READ_WITHIN = 10  # by then every source has been asked about a change


class Evidence(Value, kw_only=True):
    entry: Listed
    is_listed: bool
    runner: Runner | None
    load: Load | None  # None unless its lines say where it went
    claim: float | None
    vram: int | None  # None unless the figure says where it is
    loaded_at: float
    is_loading: bool  # by the log
    is_unread: bool  # it is so new that more readings are to come

    @property
    def served(self) -> Served:
        return self.entry.served


def evidence_of_models(observed: Observations, now: float) -> Iterator[Evidence]:
    runners, served, log = observed.current_runners(now), observed.served, observed.log
    answers, unlisted = served.is_current(now), list(runners or ())
    is_alone = observed.container.engine.is_runner and not log.server.run.routes_to_children
    if is_alone and log.unloaded_at > log.load_line_at:
        return  # it sleeps, which its API tells only those who have its key
    for entry in served.models.values():
        # The API and the command line may name a file differently. Of two runners, the older is on its way out.
        is_the_only_pair = len(unlisted) == len(served.models) == 1 and (
            not _is_a_blob(entry.served.key)
            or (unlisted[0].started_at < served.at and served.changed_at < observed.runners.at)
        )
        matching = [each for each in unlisted if each.arguments.model == entry.served.key or is_the_only_pair]
        runner = matching[-1] if matching else None
        if answers or runners is None or (runner and runner.started_at < served.at):
            unlisted = [each for each in unlisted if each is not runner]
            yield _evidence(entry, runner, observed, now, is_listed=True)
    for runner in unlisted:
        if not answers or _should_be_listed(runner, observed, now):
            key = runner.arguments.model
            name = f"{log.server.names.get(key or '') or key or 'a model'} (pid {runner.pid})"
            yield _evidence(Listed(Served(name=name, key=key)), runner, observed, now, is_listed=False)


def _is_a_blob(key: str | None) -> bool:
    return key is not None and key.startswith("sha256-")


def _should_be_listed(runner: Runner, observed: Observations, now: float) -> bool:
    """Not while it loads or leaves, nor where it may be asleep."""
    is_old = observed.served.at - max(runner.started_at, observed.changed_at) > _ALLOCATES_WITHIN
    return is_old and not (observed.container.engine.is_runner or observed.is_loading(now))


def _evidence(entry: Listed, runner: Runner | None, observed: Observations, now: float, *, is_listed: bool) -> Evidence:
    served, loading = entry.served, observed.log.server.loading
    is_logging = bool(loading and loading.arguments and served.key in (loading.model, None))
    load, ended_at = (None, 0.0) if is_logging else _own_load(served, runner, observed, now)
    is_loading, loaded_at, vram = is_logging and observed.is_loading(now), ended_at or entry.since, None
    is_unread = now - max(loaded_at, observed.runners.changed_at) < _READ_WITHIN
    if runner:
        # A llama-server that wakes loads its model again in the same process.
        loaded_at = max(runner.started_at, entry.since if served.permanent else 0)
        is_unread = observed.runners.at < max(loaded_at, runner.shrank_at) + _ALLOCATES_WITHIN
        patience = _LONGEST_LOAD if is_listed and not observed.access.was_lost_at(loaded_at) else _ALLOCATES_WITHIN
        ready_at = min(at for at in (ended_at, entry.settled_by, loaded_at + patience) if at >= runner.started_at)
        may_be_downloading = served.loading and not observed.access.was_lost_at(loaded_at)
        vram = None if is_loading or may_be_downloading else _telling_vram(runner, served, ready_at, observed, now)
    # A claim from before this load is about another. Against mere lines, bad news stands while the API answers.
    stands = observed.served.is_current(now) and served.claimed_gpu_ratio != 1
    began_at = runner.started_at if runner else 0 if stands else ended_at
    return Evidence(
        entry=entry,
        is_listed=is_listed,
        runner=runner,
        load=load if load and load.placement not in (Placement.UNKNOWN, Placement.FAILED) else None,
        claim=None if began_at > observed.served.at else served.claimed_gpu_ratio,
        vram=vram,
        loaded_at=loaded_at,
        is_loading=is_loading,
        is_unread=is_unread,
    )


def _own_load(served: Served, runner: Runner | None, observed: Observations, now: float) -> tuple[Load | None, float]:
    """And when it ended."""
    log, loads = observed.log, observed.log.server.run.loads
    key = runner.arguments.model if runner and runner.arguments.model in loads else served.key
    if key not in loads and loads and len(observed.served.models) == 1 and not _is_a_blob(key):
        key = next(reversed(loads))  # the API and the log may spell a path differently
    ended_at, is_unbroken = log.load_ended_at.get(key, 0), not observed.log_problem(now)
    if runner and key in loads and runner.started_at < observed.first_seen_at and is_unbroken and not log.gap_at:
        # The backlog runs up to the present, so its last load is this runner's, even if the clock has been set since.
        return loads[key], max(ended_at, runner.started_at)
    if runner:
        is_own = ended_at >= runner.started_at
    else:
        left_at = max(observed.served.gone_after.get(served.key, 0), observed.runners.gone_after.get(served.key, 0))
        is_own = is_unbroken and ended_at > max(log.gap_at, left_at)
    return (loads.get(key), ended_at) if is_own else (None, 0)


def _telling_vram(runner: Runner, served: Served, ready_at: float, observed: Observations, now: float) -> int | None:
    """A runner holds too little while it loads, and once it has begun to leave or sleep. That says nothing."""
    container, probe = observed.container, observed.access.probe
    if runner.vram and runner.vram >= (served.size or 0) * WHOLE_SHARE:
        return runner.vram if observed.runners.at - runner.measured_at < GRACE else None
    may_be_leaving = runner.shrank_at > observed.served.at and observed.served.is_current(now)
    may_be_leaving |= container.engine.has_workers and runner.shrank_at > 0  # it ends when a worker has
    lacks_nvidia = not container.wants_gpu or (probe and probe.has_no_nodes)
    may_use_another_driver = lacks_nvidia or container.other_gpu or container.grant.privileged
    is_telling = runner.measured_at >= ready_at and not may_be_leaving and (runner.vram or not may_use_another_driver)
    return runner.vram if is_telling else None
