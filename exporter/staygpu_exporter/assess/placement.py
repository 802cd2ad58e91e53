"""Where each model really runs. Live readings decide that, and the log says why.

The first of these that applies decides:

1. NVML lists processes, and the runner holds no VRAM: on the CPU.
2. The server claims less than all of it: partly on the GPU, or on the CPU.
3. The runner holds VRAM: on the GPU, unless its size or its own load's lines say less.
4. The lines of its load.

A logged load belongs to one runner, and expires with it. Where no runner is in view, it holds only while the log has
been unbroken since.
"""

from collections.abc import Iterator
from dataclasses import replace

from staygpu_exporter.interpret.load import Load
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.readings import Runner
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.observe.observations import GRACE, Observations
from staygpu_exporter.observe.served import Listed

_WHOLE_SHARE = 0.8  # of a model's weights; its input embeddings stay in RAM even at full offload
_ALLOCATES_WITHIN = 30  # seconds from a runner's start, where nothing says when its load ended
_READ_WITHIN = 10  # by then every source has been asked about a new model


def place_models(observed: Observations, now: float) -> Iterator[Model]:
    runners, answers = observed.current_runners(now), observed.served.is_current(now)
    unlisted, listed = list(runners or ()), observed.served.models
    for entry in listed.values():
        # The API and the command line may spell a path differently. Of two runners, the older is on its way out.
        is_only_pair = len(unlisted) == len(listed) == 1 and not _is_a_blob(
            entry.served.key, unlisted[0].arguments.model
        )
        matching = [each for each in unlisted if each.arguments.model == entry.served.key or is_only_pair]
        runner = matching[-1] if matching else None
        if answers or runners is None or (runner and runner.started_at < observed.served.at):
            unlisted = [each for each in unlisted if each is not runner]
            yield _place(entry, runner, observed, now)
    for runner in unlisted:
        if not answers or _should_be_listed(runner, observed, now):
            key = runner.arguments.model
            name = f"{observed.log.server.names.get(key or '') or key or 'a model'} (pid {runner.pid})"
            yield _place(Listed(Served(name=name, key=key)), runner, observed, now, is_listed=False)


def _is_a_blob(*keys: str | None) -> bool:
    return all(key and key.startswith("sha256-") for key in keys)


def _should_be_listed(runner: Runner, observed: Observations, now: float) -> bool:
    """Not while it loads or leaves, nor where it sleeps."""
    since = max(runner.started_at, observed.served.gone_after.get(runner.arguments.model, 0), observed.changed_at)
    may_sleep = observed.container.engine.is_runner
    return not (may_sleep or observed.is_loading(now)) and observed.served.at - since > _ALLOCATES_WITHIN


def _place(
    entry: Listed, runner: Runner | None, observed: Observations, now: float, *, is_listed: bool = True
) -> Model:
    served, loading = entry.served, observed.log.server.loading
    is_loading = bool(
        loading and loading.arguments and served.key in (loading.model, None) and observed.is_loading(now)
    )
    load, ended_at = (None, 0.0) if is_loading else _own_load(served, runner, observed, now)
    load = load if load and load.placement not in (Placement.UNKNOWN, Placement.FAILED) else None
    is_current = runner is not None or observed.served.is_current(now)
    claim = None if runner and runner.started_at > observed.served.at else served.claimed_gpu_ratio
    arguments = runner.arguments if runner else RunnerArguments()
    wants_the_cpu = (
        not observed.expects_gpu or arguments.cpu_requested or bool(load and load.cpu_requested and not claim)
    )
    vram = _settled_vram(entry, runner, ended_at, observed, now) if runner and not is_loading else None
    placement = Placement.UNKNOWN if is_loading else _where(vram, claim, load, served.size, wants_the_cpu)
    # Bad news outlasts its source, and good news does not. VRAM alone cannot show that all of a model is there.
    lacks_its_claim = not (is_listed or load) and observed.container.engine.api and not observed.served.is_current(now)
    if placement is Placement.GPU and (lacks_its_claim or not is_current):
        placement = Placement.UNKNOWN

    loaded_at = _loaded_at(entry, runner) if runner else ended_at or entry.since
    if runner and runner.vram is not None:
        is_unread = observed.runners.at < max(loaded_at, runner.shrank_at) + _ALLOCATES_WITHIN
    else:
        is_unread = now - max(loaded_at, observed.runners.changed_at * (runner is None)) < _READ_WITHIN
    size = served.need or served.size
    need = (load and load.need) or (size and size + observed.container.engine.reserve)
    context = served.context or (load and load.context) or arguments.context or None
    layers = load.layers if load and placement is Placement.PARTIAL else None
    model = Model(
        name=served.name,
        key=served.key,
        placement=placement,
        logged=load.placement if load else None,
        cause=load.cause if load and placement is not Placement.GPU else None,
        gpu_layers_ratio=layers[0] / layers[1] if layers else {Placement.GPU: 1.0, Placement.CPU: 0.0}.get(placement),
        claimed_gpu_ratio=claim,
        vram=runner.vram if runner and (runner.vram or vram == 0) else None,
        need=need,
        cpu_requested=wants_the_cpu and placement not in ON_GPU,
        split_requested=load.layers_requested
        if load
        else arguments.keeps_tensors_in_ram
        or (arguments.gpu_layers is not None and not observed.container.engine.picks_layers),
        too_large=placement is not Placement.GPU and _is_too_large(need, observed),
        # No timing line names its model.
        tokens_a_second=observed.traffic.tokens_a_second if len(observed.served.models) == 1 else None,
        reload_context=None if _is_automatic(context, served, observed) else context,
        pinned=served.pinned,
        permanent=served.permanent,
        embeds_only=served.embeds_only,
        is_listed=is_listed,
        is_current=is_current,
        is_settling=placement is Placement.UNKNOWN and (is_loading or is_unread),
        loaded_at=loaded_at,
    )
    return (
        replace(model, wish_unknown=True)
        if not (load or model.is_as_wished or _meant_the_gpu(model, observed))
        else model
    )


def _loaded_at(entry: Listed, runner: Runner) -> float:
    """A llama-server that wakes loads its model again in the same process."""
    return max(runner.started_at, entry.since if entry.served.permanent else 0)


def _own_load(served: Served, runner: Runner | None, observed: Observations, now: float) -> tuple[Load | None, float]:
    """And when it ended."""
    log, key = observed.log, served.key
    loads = log.server.run.loads
    if key not in loads and loads and len(observed.served.models) == 1 and not _is_a_blob(key):
        key = next(reversed(loads))  # the API and the log may spell a path differently
    ended_at = log.load_ended_at.get(key, 0)
    if runner:
        is_own = ended_at >= runner.started_at
    else:
        is_superseded = bool(log.server.loading and log.server.loading.arguments and log.server.loading.model == key)
        broken_at = max(log.gap_at, observed.served.gone_after.get(served.key, 0))
        is_own = ended_at > broken_at and not (is_superseded or observed.log_problem(now))
    return (loads.get(key), ended_at) if is_own else (None, 0)


def _settled_vram(entry: Listed, runner: Runner, ended_at: float, observed: Observations, now: float) -> int | None:
    """A runner holds too little while it loads, and once it has begun to leave or sleep. That says nothing."""
    container, served, size = observed.container, observed.served, entry.served.size or 0
    if runner.vram and runner.vram >= size * _WHOLE_SHARE:
        return runner.vram if observed.runners.at - runner.measured_at < GRACE else None
    settled_at = entry.settled_at if entry.settled_at > runner.started_at else 0
    ready_at = min(filter(None, [ended_at, settled_at, _loaded_at(entry, runner) + _ALLOCATES_WITHIN]))
    may_be_leaving = runner.shrank_at > served.at and served.is_current(now)
    may_use_another_vendor = container.other_gpu or container.grant.privileged or not container.wants_gpu
    is_telling = runner.measured_at >= ready_at and not may_be_leaving and (runner.vram or not may_use_another_vendor)
    return runner.vram if is_telling else None


def _where(
    vram: int | None, claim: float | None, load: Load | None, size: int | None, wants_the_cpu: bool
) -> Placement:
    logged = load.placement if load else Placement.UNKNOWN
    if vram == 0 or claim == 0 or (wants_the_cpu and not claim):
        return Placement.CPU
    if vram is None and (logged is Placement.CPU or claim in (None, 1)):
        return logged
    if claim is not None:
        return Placement.PARTIAL if claim < 1 or logged is Placement.PARTIAL else Placement.GPU
    # A CUDA context holds VRAM with no layer in it. It also disproves a line which says that CUDA found no device.
    if load and not load.fell_back and logged is not Placement.GPU:
        return logged
    return Placement.PARTIAL if (vram or 0) < (size or 0) * _WHOLE_SHARE else Placement.GPU


def _meant_the_gpu(model: Model, observed: Observations) -> bool:
    """Without a load's lines. A request can ask for the CPU or for some layers, and no API shows that."""
    if model.placement is not Placement.CPU:
        return model.placement is Placement.UNKNOWN
    had_no_gpu = observed.access.was_lost_at(model.loaded_at) or observed.log.server.run.gpuless is not None
    return had_no_gpu or (model.is_listed and model.claimed_gpu_ratio != 0)


def _is_too_large(need: int | None, observed: Observations) -> bool:
    """If the model would not fit on the empty cards, no other program is to blame."""
    sizes = [size for size in (observed.log.server.run.cards_size, observed.room.capacity) if size]
    return bool(need and sizes and observed.room.needed_for(need) > min(sizes))


def _is_automatic(context: int | None, served: Served, observed: Observations) -> bool:
    """From Ollama 0.30, naming a context turns off the automatic one and its retry on too little memory."""
    default, choices = observed.log.server.run.default_context, served.automatic_contexts
    return bool(choices) and (context == min(default, choices[-1]) if default else context in choices)
