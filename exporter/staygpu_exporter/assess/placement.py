"""Where each loaded model really runs: by the log where it says, and otherwise by NVML."""

from staygpu_exporter.interpret.load import Load, Loading
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import Access, HostReading, Runner
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.observe.room import capacity, cards_of, room_needed

_WHOLE_SHARE = 0.8  # of a model's weights; its input embeddings stay in RAM even at full offload


def place_models(observed: Observations, host: HostReading, now: float) -> tuple[Model, ...]:
    return tuple(_place(served, observed, host, now) for served in observed.served or ())


def _place(served: Served, observed: Observations, host: HostReading, now: float) -> Model:
    loading = observed.log.loading if observed.is_loading(now) else None
    still_loading = loading is not None and loading.arguments is not None and served.key in (loading.model, None)
    load = None if still_loading else _load_of(served, observed)
    runner = None if still_loading else _runner_of(served, observed, host)
    by_nvml = _by_vram(served, runner, observed)
    requested = bool(
        not observed.expects_gpu or (load and load.cpu_requested) or (runner and runner.arguments.cpu_requested)
    )

    placement, source = Placement.UNKNOWN, None
    # A client can forge a whole load, but not the VRAM that the runner holds.
    forged = load and load.cause is Cause.GPU_ACCESS_LOST and by_nvml in ON_GPU and not observed.denied
    # Rotation can take a whole load, and leave an earlier one of the same model as the latest.
    outdated = load and load.placement in ON_GPU and by_nvml is Placement.CPU and observed.first_denied_at
    if load and load.placement not in (Placement.UNKNOWN, Placement.FAILED) and not (forged or outdated):
        placement, source = load.placement, "log"
    elif requested and not still_loading and not served.claimed_gpu_ratio:
        placement = Placement.CPU
    elif by_nvml and observed.container.wants_gpu:
        placement, source = by_nvml, "nvml"

    ratio = {Placement.GPU: 1.0, Placement.CPU: 0.0}.get(placement)
    if placement is Placement.PARTIAL and load and load.layers:
        ratio = load.layers[0] / load.layers[1]
    context = served.context or (load and load.context) or (runner and runner.arguments.context) or None
    need = load.need if load and source == "log" else None
    return Model(
        name=served.name,
        placement=placement,
        source=source,
        gpu_layers_ratio=ratio,
        claimed_gpu_ratio=served.claimed_gpu_ratio,
        cpu_requested=requested and placement not in ON_GPU,
        unexplained=source == "nvml"
        and served.claimed_gpu_ratio == 0
        and served.name not in observed.loaded_while_denied,
        cause=load.cause if load and source == "log" else None,
        key=served.key,
        size=served.size,
        vram=runner.vram if runner else None,
        need=need,
        layers_requested=bool(load and load.layers_requested),
        too_large=placement is not Placement.GPU and _is_too_large(need, observed, host),
        # No timing line names its model.
        tokens_a_second=observed.tokens_a_second if len(observed.served or ()) == 1 else None,
        reload_context=None if _is_automatic(context, served, observed) else context,
        pinned=served.pinned,
        permanent=served.permanent,
        loaded_at=_loaded_at(served, loading if still_loading else load, observed),
    )


def _is_too_large(need: int | None, observed: Observations, host: HostReading) -> bool:
    """By the same measure as a move back, so that no holder is blamed whose leaving would not bring one."""
    cards = cards_of(observed.container, host)
    sizes = [size for size in (observed.log.run.cards_size, capacity(cards)) if size]
    return bool(need and sizes and room_needed(need, cards) > min(sizes))


def _loaded_at(served: Served, load: Load | Loading | None, observed: Observations) -> float:
    return load.at if load and load.at else observed.first_listed_at.get(served.name, 0.0)


def _is_automatic(context: int | None, served: Served, observed: Observations) -> bool:
    """From Ollama 0.30, naming a context turns off the automatic one and its retry on too little memory."""
    default, choices = observed.log.run.default_context, served.automatic_contexts
    return bool(choices) and (context == min(default, choices[-1]) if default else context in choices)


def _load_of(served: Served, observed: Observations) -> Load | None:
    loads = observed.log.run.loads
    if served.key in loads or len(observed.served or ()) > 1:
        return loads.get(served.key) if served.key else None
    # The API and the log may spell a path differently. With only one model loaded, it is the last load's.
    by_blob = served.key is not None and served.key.startswith("sha256-")
    return None if by_blob else next(reversed(loads.values()), None)


def _runner_of(served: Served, observed: Observations, host: HostReading) -> Runner | None:
    if host.at < observed.models_changed_at:  # the runner may not have allocated anything by then
        return None
    runners = host.runners.get(observed.container.id, ())
    matching = [runner for runner in runners if runner.arguments.model == served.key]
    if not matching and len(runners) == len(observed.served or ()) == 1:
        return runners[0]
    return max(matching, key=lambda runner: runner.vram or 0, default=None)


def _by_vram(served: Served, runner: Runner | None, observed: Observations) -> Placement | None:
    if runner is None or runner.vram is None:
        return None
    if not runner.vram:
        # Where there are no device nodes (WSL2), NVML may list no processes and give no error.
        has_nodes = observed.probe is None or observed.probe.access is not Access.CANNOT_TELL
        return Placement.CPU if has_nodes else None
    if served.claimed_gpu_ratio is not None:
        claim = served.claimed_gpu_ratio
        return Placement.GPU if claim == 1 else Placement.PARTIAL if claim else Placement.CPU
    return Placement.PARTIAL if served.size and runner.vram < served.size * _WHOLE_SHARE else Placement.GPU
