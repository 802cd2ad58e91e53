"""Picks the fault behind a load or an error, in the light of what the run has shown so far."""

from staygpu_exporter.engines import cuda
from staygpu_exporter.interpret.fit import misfit, need_of
from staygpu_exporter.interpret.load import Loading
from staygpu_exporter.interpret.log_faults import error_fault, failure_fault, fault_of, shortage_fault
from staygpu_exporter.interpret.logged_run import LoggedRun
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import Advice, Cause, Fault
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.text import GIB

_LOST_OR_NEVER_HAD = (
    "CUDA found no device, and the log does not show whether the server had one at its start. If it had, the GPU was "
    "lost: `staygpu doctor` can tell."
)
_ABOUT = 0.75
_ROOM_FOR_A_LAYER = 1.5 * GIB  # llama-server leaves 1 GiB free by itself


def chose_the_cpu(engine: Engine, loading: Loading) -> bool:
    """llama-server does not log its -ngl. With room on a card and no complaint, it was 0."""
    no_layers = loading.offloaded is not None and not loading.offloaded.gpu_layers
    complained = loading.did_not_fit or loading.shortage or loading.init_failure
    full = loading.free is not None and loading.free < _ROOM_FOR_A_LAYER
    return engine.is_runner and no_layers and bool(loading.cards) and not (complained or full)


def explain_load(
    engine: Engine, run: LoggedRun, loading: Loading, where: Placement, last: LogEntry, *, requested: bool
) -> Fault | None:
    found = _explain_load(engine, run, loading, where, last, requested=requested)
    if found and found.particular is Advice.CARD_IS_HELD and _free_figure_is_stale(run, loading):
        detail = "The server could not read the card's free memory, and still counted a model that it had unloaded."
        return replace(found, detail=detail, particular=Advice.STALE_FREE_FIGURE, worth_a_restart=True)
    return found or (_wrong_gpu(run, loading) if where in ON_GPU else None)


def _free_figure_is_stale(run: LoggedRun, loading: Loading) -> bool:
    """What seems to be held is about as much as its own last model took."""
    own = run.latest_load.need if run.latest_load and run.latest_load.placement in ON_GPU else None
    held = run.cards_size - (loading.free or 0)
    return bool(run.refresh_failed and own and _ABOUT * own <= held <= own / _ABOUT)


def _wrong_gpu(run: LoggedRun, loading: Loading) -> Fault | None:
    used = {card.name for device, card in loading.cards.items() if device in loading.weights}
    integrated, need = {gpu.name for gpu in run.gpus if gpu.integrated}, need_of(loading)
    taken = {name for load in run.loads.values() for name in load.cards}
    idle = (gpu for gpu in run.gpus if not gpu.integrated and gpu.name not in taken)
    card = next((gpu for gpu in idle if need and need.total <= (gpu.total or 0)), None)
    if not (card and used and used <= integrated):
        return None
    detail = f"It went to the {min(used)}, and the {card.name} would hold it."
    used_vulkan = any(device.startswith("Vulkan") for device in loading.weights)
    choice = f"Set {'GGML_VK' if used_vulkan else 'ROCR'}_VISIBLE_DEVICES to that card's number alone"
    step = "Set OLLAMA_VULKAN=0" if used_vulkan and card.library != "vulkan" else choice
    return fault_of(Cause.WRONG_GPU, loading.offloaded_entry, detail, f"{step}$recreate.")


def _explain_load(
    engine: Engine, run: LoggedRun, loading: Loading, where: Placement, last: LogEntry, *, requested: bool
) -> Fault | None:
    if loading.init_failure and not requested:
        found = explain_error(engine, run, loading.init_failure)
        if found.cause is Cause.GPU_ACCESS_LOST:
            return found
        if where not in ON_GPU:
            return run.gpuless or found
    # llama-server does not log its -ngl, so only its own fitting shows that the split was not chosen.
    if where is Placement.PARTIAL and (not engine.is_runner or loading.did_not_fit):
        return misfit(engine, loading, run.cards_size)
    if where in (*ON_GPU, Placement.UNKNOWN) or (where is Placement.CPU and requested):
        return None
    if loading.shortage:
        spill = _context_spill(engine, run, loading) if where is Placement.CPU else None
        return spill or shortage_fault(loading, loading.shortage, run.card_sizes)
    if where is Placement.FAILED:
        if loading.error and isinstance(loading.error.fact, facts.CudaError | facts.GpuError):
            return explain_error(engine, run, loading.error)
        return failure_fault(last, loading.complaint)
    evidence = loading.no_gpu or loading.plan.entry or loading.offloaded_entry or last
    return run.gpuless or _why_on_the_cpu(engine, run, loading, evidence)


def explain_unfinished(engine: Engine, run: LoggedRun, loading: Loading, *, superseded: bool) -> Fault | None:
    """For a load whose lines stop before they show a placement or a failure."""
    # In discovery, one backend may fail beside another that works.
    is_discovery = not loading.arguments and engine.runs_llama_cpp and (run.had_gpu or run.gpuless)
    if loading.shortage and not superseded:
        return shortage_fault(loading, loading.shortage, run.card_sizes)
    if loading.init_failure and not loading.cpu_requested:
        found = explain_error(engine, run, loading.init_failure)
        return found if found.cause is Cause.GPU_ACCESS_LOST or not is_discovery else None
    if superseded:
        return None
    if loading.found_no_backend and not run.gpuless:
        return fault_of(Cause.BACKEND_MISSING, loading.backend_entry)
    if loading.no_gpu and loading.found_no_gpu and not (loading.cpu_requested or is_discovery):
        return run.gpuless or run.discovery_problem or _explain_no_gpu(loading, loading.no_gpu)
    return None


def started_too_early(gpuless: Fault) -> Fault:
    detail = f"{gpuless.detail} After a restart with the same version and settings, it found the card.".strip()
    return replace(fault_of(Cause.STARTED_BEFORE_DRIVER, detail=detail), evidence=gpuless.evidence, line=gpuless.line)


def _why_on_the_cpu(engine: Engine, run: LoggedRun, loading: Loading, evidence: LogEntry) -> Fault:
    planned_for_a_card = run.had_gpu and loading.plan.gpu_layers != 0
    if loading.lacks_a_gpu_backend and (planned_for_a_card or loading.found_no_backend) and not run.loss:
        return fault_of(Cause.BACKEND_MISSING, loading.backend_entry or evidence)
    if not run.had_gpu:
        return run.loss or run.discovery_problem or _without_a_known_gpu(engine, loading, evidence)
    none_fitted = loading.cuda_ready if loading.plan.gpu_layers is None else loading.plan.gpu_layers == 0
    # Ollama's own engine plans no layers for a card that is gone, just as for one that is full.
    may_be_gone = loading.no_gpu or (run.refresh_failed and not loading.cuda_ready)
    if (none_fitted or loading.did_not_fit) and not may_be_gone:
        if spill := _context_spill(engine, run, loading):
            return spill
        need = need_of(loading)
        weights_fit = need and need.weights < (loading.free or 0) < need.total
        return shortage_fault(loading, evidence, run.card_sizes, f"It needs {need}." if weights_fit else "")
    unused = "It had found one earlier, but this load did not use it."
    return run.loss or replace(fault_of(Cause.NO_GPU, evidence, unused, Advice.GPU_WENT_UNUSED), worth_a_restart=True)


def _context_spill(engine: Engine, run: LoggedRun, loading: Loading) -> Fault | None:
    found = misfit(engine, loading, run.cards_size)
    return found if found and found.cause is Cause.CONTEXT_TOO_LARGE else None


def _without_a_known_gpu(engine: Engine, loading: Loading, evidence: LogEntry) -> Fault:
    if loading.no_gpu:
        return _explain_no_gpu(loading, evidence)
    doubt = "A model went to the CPU, and the log does not show whether the server had found a card."
    if engine.searches_at_start and loading.lacks_a_gpu_backend:
        detail = "Its runner loaded no GPU backend."
        found = fault_of(Cause.NO_GPU, loading.backend_entry or evidence, detail, Advice.GPU_OR_BACKEND_MISSING)
        return replace(found, doubt=f"{doubt} {detail} If it had, the card's libraries are missing.")
    if not engine.searches_at_start:
        doubt += " If this is the whole log, the program is a build for the CPU, and needs one for your card."
    return replace(fault_of(Cause.NO_GPU, evidence), doubt=doubt)


def _explain_no_gpu(loading: Loading, evidence: LogEntry) -> Fault:
    """A backend that is compiled in logs its search. One that is a library is skipped in silence without a driver."""
    if facts.OnlyCpuListed in loading.kinds and not (loading.backends or loading.searched_for_devices):
        return fault_of(Cause.BACKEND_MISSING, evidence, cure=Advice.CPU_BUILD)
    return fault_of(Cause.NO_GPU, evidence)


def explain_error(engine: Engine, run: LoggedRun, entry: LogEntry) -> Fault:
    """Other programs log no start, so "no device" may be a loss though no earlier line shows the GPU at work."""
    found = error_fault(entry, had_cuda=run.had_cuda)
    if run.has_crashed_in_cuda and getattr(entry.fact, "code", None) == cuda.UNAVAILABLE:
        return replace(found, advice="")  # the card has failed, and nobody holds it in exclusive mode
    is_from_cuda = not isinstance(entry.fact, facts.GpuError)
    if not engine.runs_llama_cpp and is_from_cuda and found.cause is Cause.NO_GPU:
        detail = f"{found.detail} A container that has lost its GPU gets the same error."
        return replace(found, detail=detail, particular=Advice.LOST_OR_NEVER_GIVEN, worth_a_restart=True)
    if not engine.is_runner and is_from_cuda and found.cause is Cause.NO_GPU and not run.start_is_logged:
        return replace(found, doubt=_LOST_OR_NEVER_HAD)
    return found
