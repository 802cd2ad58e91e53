"""Where each model really runs. Live readings decide that, and the log says why. `_where` is the rule."""

from staygpu_exporter.assess.evidence import WHOLE_SHARE, Evidence, evidence_of_models
from staygpu_exporter.assess.sharing import with_room
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.observe.served import Listed
from staygpu_exporter.text import MIB

_POLLED_WITHIN = 60
_FULL_BELOW = 1280 * MIB


def place_models(observed: Observations, now: float) -> tuple[Model, ...]:
    return with_room([_place(each, observed, now) for each in evidence_of_models(observed, now)], observed)


def _where(evidence: Evidence, *, wants_the_cpu: bool) -> Placement:
    vram, claim, load = evidence.vram, evidence.claim, evidence.load
    logged = load.placement if load else Placement.UNKNOWN
    if evidence.is_loading:
        return Placement.UNKNOWN
    if vram == 0 or claim == 0 or (wants_the_cpu and not claim):
        return Placement.CPU
    if vram is None and (load or claim in (None, 1)):
        return logged
    # A claim can be a mere estimate, and a CUDA context holds VRAM with no layer in it. So where the VRAM bears out the
    # runner's own lines, they stand. Any VRAM disproves a line which says that CUDA found no device.
    holds_most = (vram or 0) * 2 >= (evidence.served.need or 0)
    if load and (logged is Placement.PARTIAL or (logged is Placement.GPU and claim and holds_most)):
        return logged
    if load and logged is Placement.CPU and (not holds_most or (claim is None and not load.fell_back)):
        return logged
    is_whole = claim == 1 if claim is not None else (vram or 0) >= (evidence.served.size or 0) * WHOLE_SHARE
    return Placement.GPU if is_whole else Placement.PARTIAL


def _place(evidence: Evidence, observed: Observations, now: float) -> Model:
    served, runner, load, engine = evidence.served, evidence.runner, evidence.load, observed.container.engine
    arguments, answers = runner.arguments if runner else RunnerArguments(), observed.served.is_current(now)
    logs_the_wish = bool(load and load.cpu_requested and not evidence.claim)
    wants_the_cpu = not observed.expects_gpu or arguments.cpu_requested or logs_the_wish
    names_a_split = arguments.keeps_tensors_in_ram or (arguments.gpu_layers is not None and not engine.picks_layers)
    placement = _where(evidence, wants_the_cpu=wants_the_cpu)
    # llama.cpp fills a card up to its margin, and puts the rest on the CPU. VRAM alone does not show how much that is.
    is_only_measured = engine.runs_llama_cpp and not (load or served.size) and evidence.claim is None
    is_full = observed.room.free is not None and observed.room.free < _FULL_BELOW
    if placement is Placement.GPU and is_only_measured and is_full and arguments.gpu_layers is None:
        placement = Placement.UNKNOWN
    # Bad news outlasts a silent API. Good news needs the same runner still, and more than its VRAM alone.
    is_vouched_for = evidence.is_listed or (load and load.placement is Placement.GPU)
    if placement is Placement.GPU and engine.api and not (answers or (runner and is_vouched_for)):
        placement = Placement.UNKNOWN

    size, layers = served.need or served.size, load.layers if load and placement is Placement.PARTIAL else None
    need = (load and load.need) or (size and size + engine.reserve)
    context = served.context or (load and load.context) or arguments.context or None
    model = Model(
        name=served.name,
        key=served.key,
        placement=placement,
        logged=load.placement if load else None,
        cause=load.cause if load and placement is not Placement.GPU else None,
        gpu_layers_ratio=layers[0] / layers[1] if layers else {Placement.GPU: 1.0, Placement.CPU: 0.0}.get(placement),
        claimed_gpu_ratio=evidence.claim,
        runner_pid=runner.pid if runner else None,
        vram=(runner and runner.vram) or evidence.vram,
        need=need,
        cpu_requested=wants_the_cpu and placement not in ON_GPU,
        split_requested=names_a_split or bool(load and load.layers_requested),
        too_large=placement is not Placement.GPU and _is_too_large(need, observed),
        # No timing line names its model.
        tokens_a_second=observed.traffic.tokens_a_second if len(observed.served.models) == 1 else None,
        reload_context=None if _is_automatic(context, served, observed) else context,
        options=load.options if load else arguments.options,
        pinned=served.pinned,
        was_pinned=evidence.entry.was_pinned,
        keep_alive=_keep_alive(evidence.entry, observed, now),
        used_after=evidence.entry.moved[0],
        permanent=served.permanent,
        embeds_only=served.embeds_only,
        is_listed=evidence.is_listed,
        is_current=answers or runner is not None,
        is_settling=placement is Placement.UNKNOWN and (evidence.is_loading or evidence.is_unread),
        runner_has_ended=runner is None and observed.runners.gone_after.get(served.key, 0) > evidence.loaded_at,
        loaded_at=evidence.loaded_at,
        began_at=(load and not runner and observed.log.load_began_at.get(load.model)) or evidence.loaded_at,
    )
    return model if load or model.is_as_wished or _meant_the_gpu(model, observed) else replace(model, wish_unknown=True)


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


def _keep_alive(entry: Listed, observed: Observations, now: float) -> float | None:
    """The API gives only the expiry, which is the end of its last request plus its keep-alive."""
    after, by = entry.moved
    if entry.served.pinned or entry.expires_at is None or entry.expires_at <= by:
        return None
    logged = 0 if observed.log_problem(now) or observed.log.gap_at > after else observed.traffic.last_request_at
    seconds = entry.expires_at - (logged if after < logged < by else by)
    seconds, default = round(seconds / 60) * 60 if seconds > 90 else round(seconds), observed.container.keep_alive
    # That request may have been another model's, or an earlier one, so a figure that is too small proves less.
    return seconds if seconds > default + _POLLED_WITHIN or (after and seconds < default - _POLLED_WITHIN) else None


def _is_automatic(context: int | None, served: Served, observed: Observations) -> bool:
    """From Ollama 0.30, naming a context turns off the automatic one and its retry on too little memory."""
    default, choices = observed.log.server.run.default_context, served.automatic_contexts
    return bool(choices) and (context == min(default, choices[-1]) if default else context in choices)
