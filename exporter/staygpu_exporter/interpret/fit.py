"""How much VRAM a load needed, and what kept it from being wholly on the GPU."""

from staygpu_exporter.engines import llama_server, ollama
from staygpu_exporter.interpret.load import Loading, is_gpu
from staygpu_exporter.interpret.log_faults import USUAL_CONTEXT, fault_of, is_held
from staygpu_exporter.model.fault import Advice, Cause, Fault
from staygpu_exporter.model.value import Value
from staygpu_exporter.text import size_text

_LEAST_CONTEXT, _CONTEXT_STEP = 2048, 1024


class Need(Value):
    fixed: int  # the weights and the server's reserve
    growing: int  # the KV cache and the compute graph, which grow with the context
    cache: int

    @property
    def total(self) -> int:
        return self.fixed + self.growing


def need_of(loading: Loading) -> Need | None:
    estimate, buffers = loading.plan.estimate, loading.working_buffers
    weights = (estimate and estimate.weights) or sum((loading.summary_weights or loading.loader_weights).values())
    if not weights:
        return None
    cache = (estimate and estimate.cache) or sum(size for (_, kind), size in buffers.items() if kind != "compute")
    graphs = {device: size for (device, kind), size in buffers.items() if kind == "compute"}
    on_cards = sum(size for device, size in graphs.items() if is_gpu(device))
    graph = (estimate and estimate.graph) or on_cards or sum(graphs.values())
    fixed = weights + (llama_server if loading.plan.requested_layers is None else ollama).ENGINE.reserve
    beyond = max((loading.plan.required or 0) - fixed - cache - graph, 0)
    fixed += loading.plan.overhead
    # What the server's estimate has beyond those is a projector or a margin, unless the graph was not logged.
    return Need(fixed + beyond, cache + graph, cache) if graph else Need(fixed, cache + beyond, cache)


def misfit(loading: Loading, cards_size: int) -> Fault | None:
    """None where the model is simply larger than the card, or the log has too few sizes to tell."""
    need, free, context = need_of(loading), loading.free, loading.context
    if need is None or free is None or need.total <= free or loading.layers_requested:
        return None
    total = sum(card.total or 0 for card in loading.cards.values()) or cards_size
    evidence = loading.offloaded_entry or loading.plan.entry
    if need.total <= total and is_held(free, total):
        held = f"other programs or models held {size_text(total - free)} of the {size_text(total)}"
        detail = f"The model needs {size_text(need.total)}, and {held}."
        return fault_of(Cause.VRAM_EXHAUSTED, evidence, detail, Advice.CARD_IS_HELD)
    if not (context and context > USUAL_CONTEXT and need.cache):
        return None
    fitting = int(context * (free - need.fixed) / need.growing) // _CONTEXT_STEP * _CONTEXT_STEP
    detail = f"A context of {context} tokens takes {size_text(need.cache)} of KV cache."
    detail += f" About {fitting} would fit in the {size_text(free)} that was free."
    return fault_of(Cause.CONTEXT_TOO_LARGE, evidence, detail) if fitting >= _LEAST_CONTEXT else None
