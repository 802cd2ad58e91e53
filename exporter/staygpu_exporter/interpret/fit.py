"""How much VRAM a load needed, what kept it from being wholly on the GPU, and which context would fit."""

from staygpu_exporter.engines import llama_server, ollama
from staygpu_exporter.interpret.load import Loading, is_gpu
from staygpu_exporter.interpret.log_faults import USUAL_CONTEXT, fault_of, is_held
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.fault import Advice, Cause, Fault
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.text import GIB, listed, size_text

_LEAST_TOKENS = 2048  # over all slots. Where fewer would fit, the model is too big whatever the context.
_ROUNDING = 0.92  # Ollama logs sizes with one decimal
_MOST_OF_THE_SPILL = 0.75
_LARGEST_LOGITS = GIB
_LARGEST_GRAPH = 3  # times the cache, by Ollama's formulas for common models


class Need(Value, kw_only=True):
    weights: int
    cache: int
    graph: int
    reserve: int  # that the server leaves free, and whatever else its own sum has
    fixed_cache: int = 0  # the part that does not grow with the context

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.graph + self.reserve

    def share_that_fits(self, free: int) -> float:
        """Of its tokens. A graph shrinks with them, but not below its buffer for the logits, which no line gives."""
        if (growing_cache := self.cache - self.fixed_cache) <= 0:
            return 0
        room, logits = free - self.weights - self.reserve - self.fixed_cache, min(self.weights, _LARGEST_LOGITS)
        if room >= growing_cache + self.graph:
            return _ROUNDING * room / (growing_cache + self.graph)
        return _ROUNDING * max((room - self.graph) / growing_cache, (room - logits) / (growing_cache + self.graph), 0)

    def __str__(self) -> str:
        parts = {"weights": self.weights, "KV cache": self.cache, "compute graph": self.graph, "reserve": self.reserve}
        return f"{size_text(self.total)}: {listed([f'{size_text(n)} of {name}' for name, n in parts.items() if n])}"


def need_of(loading: Loading) -> Need | None:
    """The figures by which the server itself decided come first."""
    estimate, buffers = loading.plan.estimate, loading.working_buffers | loading.summary_buffers
    weights = (estimate and estimate.weights) or sum((loading.summary_weights or loading.loader_weights).values())
    if not weights:
        return None
    by_kind = loading.summary_buffers or loading.working_buffers
    states = sum(size for (_, kind), size in buffers.items() if kind == "RS")
    windows = sum(each.size for cells, each in loading.caches.items() if cells < max(loading.caches))
    cache = (estimate and estimate.cache) or sum(size for (_, kind), size in by_kind.items() if kind != "compute")
    cache = cache or sum(each.size for each in loading.caches.values())
    graphs = {device: size for (device, kind), size in buffers.items() if kind == "compute"}
    cards = max(len(loading.cards), len(loading.plan.free) if estimate else 0, 1)
    on_cards = sum(size for device, size in graphs.items() if is_gpu(device))
    graph = ((estimate and estimate.graph) or 0) * cards or on_cards or sum(graphs.values())
    # Ollama's own engine keeps the graph for images with the last layer. It does not grow with the context.
    on_the_cpu = loading.summary_buffers.get(("CPU", "compute"), 0)
    for_images = on_the_cpu if on_the_cpu > _LARGEST_GRAPH * on_cards > 0 else 0
    engine = (llama_server if loading.plan.requested_layers is None else ollama).ENGINE
    need = Need(
        weights=weights,
        cache=cache,
        graph=graph,
        reserve=engine.reserve + for_images,
        fixed_cache=min(states + windows, cache),
    )
    if loading.projected and loading.missing and facts.ContextReduced not in loading.kinds:
        # Mapped weights are no measure, since their buffer may span the file.
        graph = max(min(graph, loading.projected.need - cache - weights), 0)  # a split model's graph is larger
        weights = max(loading.projected.need - cache - graph, 0)
        reserve = loading.projected.free + loading.missing - loading.projected.need
        return replace(need, weights=weights, graph=graph, reserve=max(reserve, 0))
    # What the server's estimate has beyond those is a projector or a margin, unless the graph was not logged.
    beyond = max((loading.plan.required or 0) - need.total, 0)
    need = replace(need, reserve=need.reserve + loading.plan.overhead)
    return replace(need, reserve=need.reserve + beyond) if graph else replace(need, graph=beyond)


def is_about_full(need: Need | None, free: int | None) -> bool:
    return need is not None and free is not None and need.total >= free * _ROUNDING


def _with_margins(need: Need, loading: Loading) -> Need:
    if facts.SummaryIsEstimate in loading.kinds and {kind for _, kind in loading.summary_buffers} == {"KV"}:
        need = replace(need, graph=_LARGEST_GRAPH * need.cache)  # with no layer on the card, Ollama logs none
    layers = max(loading.layers[1], 1) if loading.layers else 0
    if loading.plan.requested_layers is None or not layers:
        return need
    # Ollama also keeps the room for one more layer.
    return replace(need, weights=need.weights + need.weights // layers, cache=need.cache + need.cache // layers)


def largest_context(loading: Loading) -> int | None:
    """For one slot, and rounded down."""
    if (need := need_of(loading)) is None or loading.free is None or not loading.context:
        return None
    fitting = int(loading.context * _with_margins(need, loading).share_that_fits(loading.free))
    step = 1024 if fitting >= 8192 else 256 if fitting >= 1024 else 32
    return fitting // step * step or None


def misfit(engine: Engine, loading: Loading, cards_size: int) -> Fault | None:
    """None where the model is simply larger than the card, or the log has too few sizes to tell."""
    need, free, context, slots = need_of(loading), loading.free, loading.context, loading.slots
    if need is None or free is None or loading.layers_requested:
        return None
    total = sum(card.total or 0 for card in loading.cards.values()) or cards_size
    evidence = loading.offloaded_entry or loading.plan.entry
    if free < need.total <= total and is_held(free, total):
        held = f"other programs or models held {size_text(total - free)} of the {size_text(total)}"
        detail = f"The model needs {size_text(need.total)}, and {held}."
        return fault_of(Cause.VRAM_EXHAUSTED, evidence, detail, Advice.CARD_IS_HELD)
    fitting = largest_context(loading)
    if not (context and context * slots > USUAL_CONTEXT) or _with_margins(need, loading).total <= free:
        return None
    asked = f"a context of {context} tokens" + (f" in each of {slots} slots" if slots > 1 else "")
    detail = f"With {asked}, it needs {need}. Only {size_text(free)} was free."
    if fitting and fitting < context and fitting * slots >= _LEAST_TOKENS:
        fault = fault_of(Cause.CONTEXT_TOO_LARGE, evidence, detail, _cure(engine, context, fitting, slots))
        return replace(fault, fitting_context=fitting * slots if engine.is_runner else fitting)
    spared = (need.cache - need.fixed_cache) * (1 - USUAL_CONTEXT / (context * slots))
    if not 0 < (need.total - free) * _MOST_OF_THE_SPILL <= spared:
        return None
    shorter = f"`-c {USUAL_CONTEXT}`" if engine.is_runner else f"`num_ctx` to {USUAL_CONTEXT}"
    shorter += " and OLLAMA_NUM_PARALLEL to 1" if slots > 1 and not engine.is_runner else ""
    cure = f"Set {shorter}, which needs {size_text(int(spared))} less. To fit wholly it may need a smaller model."
    return fault_of(Cause.CONTEXT_TOO_LARGE, evidence, detail, cure)


def _cure(engine: Engine, context: int, fitting: int, slots: int) -> str:
    if engine.is_runner:
        return f"Set `-c {fitting * slots}`, which fits$recreate."
    cure = f"Set `num_ctx` to {fitting}, which fits: in the client, in the Modelfile, or as OLLAMA_CONTEXT_LENGTH."
    if fewer := fitting * slots // context:
        return f"The slots multiply the need. Set OLLAMA_NUM_PARALLEL={fewer}, and this context fits. Or s{cure[1:]}"
    return cure if engine.reloads_by_itself else f"{cure} For llama-server, that is `-c`."
