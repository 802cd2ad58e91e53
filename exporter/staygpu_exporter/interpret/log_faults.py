"""The fault that one line of a log shows, with the numbers."""

import math
import re
import string
from collections.abc import Mapping

from staygpu_exporter.engines import cuda, llama_server
from staygpu_exporter.engines.catalog import scanner
from staygpu_exporter.interpret.load import Loading
from staygpu_exporter.model import facts
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import GIB, integer_in, plain, size_text, sizes_in

USUAL_CONTEXT = 4096  # a context up to this is never blamed

_OUT_OF_VRAM = re.compile(
    r"out of memory|cudaMalloc failed|ErrorOutOfDeviceMemory|not enough GPU memory"
    r"|to allocate (?:CUDA|ROCm|Vulkan|SYCL|Metal|buffer, size =)"
)
_NOT_INSTALLED = re.compile(r"cannot open shared object|binary not found|0xc0000135")  # the last is Windows' code
_OUT_OF_RAM = re.compile(r"requires more system memory|unable to allocate CPU")


def fault_of(cause: Cause, entry: LogEntry | None = None, detail: str = "", cure: Advice | str = "") -> Fault:
    """Without a `cure` of its own, `explain.advice.tailor` gives it that of its cause."""
    return Fault(
        cause=cause,
        detail=detail,
        advice=cure if isinstance(cure, str) else "",
        particular=cure if isinstance(cure, Advice) else None,
        remedy=Remedy.RESTART if cause in (Cause.GPU_ACCESS_LOST, Cause.STARTED_BEFORE_DRIVER) else None,
        evidence=plain(entry.text) if entry else "",
        line=entry.line if entry else 0,
    )


def is_held(free: int, total: int) -> bool:
    """By more than a desktop takes."""
    return total - free > min(total / 4, 2 * GIB)


def error_fault(entry: LogEntry, *, had_cuda: bool) -> Fault:
    """For an error of the GPU's own libraries."""
    fact = entry.fact
    if isinstance(fact, facts.GpuError):
        return replace(
            fault_of(fact.cause, entry, fact.detail, fact.cure), doubt=fact.doubt, fitting_context=fact.fitting_context
        )
    if isinstance(fact, facts.ContextError) and fact.repeats:
        first = entry._replace(text=entry.text.partition("time=")[0])
        return replace(fault_of(Cause.GPU_ACCESS_LOST, first), repeats=fact.repeats)
    assert isinstance(fact, facts.ContextError | facts.CudaInitFailed | facts.CudaError)
    otherwise = Cause.RUNNER_CRASH if isinstance(fact, facts.CudaError) else Cause.DRIVER_FAULT
    cause = cuda.cause_of(fact.code, had_cuda=had_cuda, otherwise=otherwise)
    if cause is Cause.VRAM_EXHAUSTED:
        return fault_of(cause, entry, cure="" if isinstance(fact, facts.CudaError) else Advice.CARD_IS_HELD)
    named = fact.code is not None and cause is not Cause.GPU_ACCESS_LOST
    fault = fault_of(cause, entry, f"CUDA gave error {fact.code}." if named else "", cuda.CURES.get(fact.code or 0, ""))
    may_be_lost = fact.code in cuda.SOMETIMES_LOST_ACCESS
    return replace(fault, particular=Advice.MAY_BE_LOST_ACCESS, worth_a_restart=True) if may_be_lost else fault


def failure_fault(entry: LogEntry, complaint: LogEntry | None = None) -> Fault:
    """For a failure that no earlier line explains, so only its own text can."""
    error = entry.fact.error if isinstance(entry.fact, facts.LoadFailed) else ""
    if _OUT_OF_RAM.search(error):
        return _host_memory_fault(entry, *sizes_in(error)[:2])
    if _OUT_OF_VRAM.search(error):
        return fault_of(Cause.VRAM_EXHAUSTED, entry)
    if known := re.search(rf"CUDA error: ({cuda.ANY_TEXT})", error):
        return error_fault(entry._replace(fact=facts.CudaError(cuda.code_of(known[1]))), had_cuda=False)
    if inner := _error_within(error) or (complaint and _error_within(complaint.text.partition(": ")[2])):
        return error_fault(entry._replace(fact=inner), had_cuda=False)
    if _NOT_INSTALLED.search(error):
        return fault_of(Cause.BACKEND_MISSING, entry)
    if complaint:
        return fault_of(Cause.RUNNER_CRASH, complaint, "The loader gave up.", Advice.LOAD_REFUSED)
    if isinstance(entry.fact, facts.LoadFailed) and entry.fact.is_cut_short:
        return replace(
            fault_of(Cause.RUNNER_CRASH, entry), doubt="A load failed, and the record that says why is cut short."
        )
    if "timed out waiting" in error:
        return fault_of(Cause.RUNNER_CRASH, entry, "The load timed out.", Advice.SLOW_LOAD)
    if "signal: killed" in error:
        killed = "It was killed, which is most often the kernel's answer to too little RAM."
        return fault_of(Cause.RUNNER_CRASH, entry, killed, Advice.WAS_KILLED)
    return fault_of(Cause.RUNNER_CRASH, entry)


def _error_within(text: str) -> facts.GpuError | None:
    """A server passes on its runner's last words."""
    found = (entry.fact for entry in scanner(llama_server.ENGINE).scan(text))
    return next((fact for fact in found if isinstance(fact, facts.GpuError)), None)


def shortage_fault(loading: Loading, entry: LogEntry, card_sizes: Mapping[str, int], sum_of_needs: str = "") -> Fault:
    """Tells apart the host's RAM, a card that someone else holds, a graph and a model that are too big."""
    fact = entry.fact
    if isinstance(fact, facts.HostMemoryShort):
        if facts.CacheDidNotFit in loading.kinds and (loading.context or 0) > USUAL_CONTEXT:
            detail = f"The KV cache for a context of {loading.context} tokens did not fit there."
            return fault_of(Cause.HOST_MEMORY_EXHAUSTED, entry, detail, "Use a shorter context, or add RAM.")
        return _host_memory_fault(entry, fact.required, fact.available)
    failed = fact if isinstance(fact, facts.AllocationFailed) else facts.AllocationFailed()
    device = failed.device if failed.device in loading.cards else next(iter(loading.cards), failed.device or "CUDA0")
    name, free, total = _card(loading, device, card_sizes)
    placed = loading.weights.get(device, 0)
    if placed:
        placed += sum(
            size for (where, _), size in (loading.summary_buffers | loading.working_buffers).items() if where == device
        )
    needed = failed.size + placed if failed.size else None

    if failed.size:
        numbers = f"It was asked for {size_text(failed.size)} on {name}"
        numbers += f", beside {size_text(placed)} already placed there" if placed else ""
    else:
        numbers = "A buffer did not fit on " if failed.device else "No layer fitted on "
        numbers += name
    if free is not None:
        numbers += f"; {size_text(free)}{f' of {size_text(total)}' if total else ''} was free before the load"

    plan = loading.plan
    fitted = needed is not None and free is not None and needed <= free
    if fitted and plan.host_free is not None and plan.required and plan.host_free < plan.required:
        ram = f"The model needs {size_text(plan.required)}, and free RAM plus swap was {size_text(plan.host_free)}"
        return fault_of(Cause.HOST_MEMORY_EXHAUSTED, entry, f"{ram}. The GPU had room. {numbers}.")
    cure: Advice | str
    if fitted:
        why, cure = "That should have fitted, so the free figure was wrong or out of date.", Advice.BAD_ESTIMATE
    elif free is not None and total and is_held(free, total) and (needed or 0) <= total:
        why, cure = f"Other programs or models held {size_text(total - free)}.", Advice.CARD_IS_HELD
    elif facts.CacheDidNotFit in loading.kinds and failed.size and (loading.context or math.inf) > USUAL_CONTEXT:
        context = f"A context of {loading.context} tokens" if loading.context else "The context"
        return fault_of(Cause.CONTEXT_TOO_LARGE, entry, f"{context} did not fit with its KV cache. {numbers}.")
    elif placed and failed.size:
        why, cure = "The weights fitted, but the context or the compute graph did not.", Advice.GRAPH_TOO_BIG
    elif sum_of_needs:
        why, cure = sum_of_needs, ""
    else:
        why, cure = f"The model is too big for {'the card' if total else 'that'}." if free is not None else "", ""
    return fault_of(Cause.VRAM_EXHAUSTED, entry, f"{numbers}. {why}", cure)


def _host_memory_fault(entry: LogEntry, required: int | None = None, available: int | None = None) -> Fault:
    detail = f"The model needs {size_text(required)}" if required else ""
    detail += f", and {size_text(available)} was available, swap included" if required and available else ""
    return fault_of(Cause.HOST_MEMORY_EXHAUSTED, entry, f"{detail}." if detail else "")


def _card(loading: Loading, device: str, card_sizes: Mapping[str, int]) -> tuple[str, int | None, int | None]:
    """A card's name, free bytes and size. The runner numbers its cards in the plan's order, not discovery's."""
    only_card = next(iter(card_sizes)) if len(card_sizes) == 1 else ""
    card = loading.cards.get(device) or facts.RunnerCard(device, only_card)
    index, planned = integer_in(device.lstrip(string.ascii_letters)) or 0, loading.plan.free
    free = card.free if card.free is not None else planned[index] if index < len(planned) else None
    return f"{device} ({card.name})" if card.name else device, free, card.total or card_sizes.get(card.name)
