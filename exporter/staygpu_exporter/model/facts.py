"""What a log line can say. Rules make these, and `interpret.server_log` folds them into loads and faults."""

from typing import TYPE_CHECKING, NamedTuple

from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.installation import Vendor
from staygpu_exporter.model.value import Value
from staygpu_exporter.text import stamp_seconds

if TYPE_CHECKING:
    from staygpu_exporter.model.engine import Engine


class RunnerOptions(Value):
    """The options of a request that a runner was started with. One that names others makes the server load it anew."""

    named: dict[str, int | bool] = {}  # by the request
    shown: dict[str, int | bool] = {}  # by the request or by the server, the likelier first


class RunnerArguments(Value):
    model: str | None = None
    context: int | None = None  # for one request
    slots: int = 1  # the requests that it can work on at once, each with a context of its own
    cpu_requested: bool = False
    gpu_layers: int | None = None
    port: int | None = None
    keeps_tensors_in_ram: bool = False  # by request, as for a mixture of experts
    cpu_build: bool = False  # older releases of Ollama have a runner for each backend
    options: RunnerOptions = RunnerOptions()


class Fact(Value):
    """By itself, a line that shows only which engine wrote the log."""


class LoadFact(Fact):
    """A line that belongs to the load under way."""


class ServerStarted(Fact):
    version: str | None = None
    routes_to_children: bool = False  # each child then logs as if a server had started


class VersionShown(Fact):
    version: str


class CudaHidden(Fact):
    pass


class Configured(Fact):
    cpu_only: bool = False
    hides_cuda: bool = False
    fingerprint: int | None = None  # of all its settings
    keep_alive: float | None = None
    most_models: int = 0  # 0 where the server chooses


class GpuDiscovered(Fact):
    cuda: bool
    name: str
    total: int | None
    library: str = ""
    integrated: bool = False


class DiscoveryProblem(Fact):
    """Matters only if discovery then finds no other GPU."""

    cause: Cause
    cure: str = ""  # where the line allows better advice than its cause does
    passing: bool = False  # the next start may not meet it
    vendor: Vendor | None = None
    weak: bool = False  # hosts whose real card is another one log this too, so any other problem outranks it
    of_an_nvidia_card: bool = False  # a host with no such card never logs this
    detail: str = ""


class DefaultContext(Fact):
    context: int | None


class OnlyCpuRunners(Fact):
    """Up to 0.5.7, Ollama lists the runners that it has, one for each backend."""


class NothingDiscovered(Fact):
    pass


class RefreshFailed(Fact):
    """A healthy but slow card gives this too, so it is only a reason to probe."""


class ContextError(Fact):
    code: int
    repeats: int = 0  # of error 800, on the lines that follow, one each


class CudaError(Fact):
    """An error that aborts a runner."""

    code: int | None


class GpuError(Fact):
    """An error of any vendor's library whose text gives its cause away."""

    cause: Cause
    vendor: Vendor | None = None
    cure: str = ""
    detail: str = ""
    doubt: str = ""  # where other causes give the same line
    fitting_context: int | None = None


class RootError(Fact):
    """The exception that ended a Python engine. It is the fault, unless a rule knows its text."""

    error: str


class HostRebooted(Fact):
    pass


class RunsAsAService(Fact):
    pass


class ModelNamed(Fact):
    """The name by which users know a model. Without `key`, it is the model that has just been loaded."""

    name: str
    key: str | None = None


class RunnerDied(Fact):
    pass


class AccessLines(Fact):
    """One or more of gin's lines. They are most of a log, so they stay text until someone needs them."""

    text: str


class RequestSeen(Fact):
    ended: bool


class Timing(Fact):
    of_the_prompt: bool  # otherwise of the answer
    tokens: int
    seconds: float


class PromptCut(Fact):
    """To fit the context."""

    context: int
    tokens: int


class WaitAbandoned(Fact):
    """A client left while its request waited for a free slot."""


class PullBegan(Fact):
    pass


class ModelUnloaded(Fact):
    pass


class LoadBegan(Fact):
    arguments: RunnerArguments
    new_process: bool = True  # otherwise the runner's earlier lines belong to this load
    has_failed: bool = False  # a report of the failure, which the runner's last lines follow


class LoadFinished(Fact):
    pass


class LoadFailed(Fact):
    error: str = ""
    model: str | None = None
    is_cut_short: bool = False  # its record always has an error, and this one shows none


class LoadAbandoned(Fact):
    """The client left. The error that follows is no fault."""


class Planned(LoadFact, kw_only=True):
    """What the scheduler means to do. It still plans for a GPU that is gone."""

    cuda: bool = False
    requested_layers: int | None = None  # -1 for as many as fit
    gpu_layers: int | None = None
    layers: int | None = None
    required: int | None = None
    free: tuple[int, ...] = ()  # for each card
    context: int | None = None  # of one request
    slots: int | None = None
    cache: int | None = None  # the KV cache's share of `required`
    graph: int | None = None
    overhead: int | None = None  # that the owner has asked to leave free
    weights: int | None = None
    options: RunnerOptions | None = None


class HostMemory(LoadFact):
    free_with_swap: int


class HostMemoryShort(LoadFact):
    required: int | None = None
    available: int | None = None


class ModelTitle(LoadFact):
    title: str


class BackendLoaded(LoadFact):
    is_gpu: bool
    none_found: bool = False  # not even the CPU's library, so the installation is incomplete


class DeviceWished(LoadFact):
    """ONNX Runtime names the device that it will try, and says more only if that fails."""

    is_gpu: bool


class ContextSet(LoadFact):
    context: int


class Overflowing(LoadFact):
    """So many layers of a mixture of experts count as offloaded, though their experts are in RAM."""

    layers: int


class DraftBegan(LoadFact):
    """The lines that follow are about a second, small model."""


class OnlyCpuListed(LoadFact):
    """The list of the backends' features starts with the CPU's, so neither CUDA, ROCm nor Metal is among them."""


class CudaReady(LoadFact):
    pass


class CudaInitFailed(LoadFact):
    code: int | None


class RunnerHasNoGpu(LoadFact):
    """A later RunnerCard in the same load cancels it."""

    is_final: bool = False  # otherwise a backend beside the main one found none, or a list of devices has only begun
    vendor: Vendor | None = None  # of the backend that searched


class RunnerCard(LoadFact):
    device: str
    name: str
    free: int | None = None
    total: int | None = None


class Offloaded(LoadFact):
    gpu_layers: int
    layers: int


class Weights(LoadFact):
    device: str
    size: int
    from_loader: bool = True  # llama.cpp's own line, which outranks Ollama's summary


class SummaryIsEstimate(LoadFact):
    """With this runner, Ollama prints its summary of the weights before loading any."""


class WorkingBuffer(LoadFact):
    """The context cache or the compute graph."""

    device: str
    kind: str
    size: int
    from_loader: bool = True  # otherwise it is the figure by which Ollama's scheduler decides


class CacheSized(LoadFact):
    """A model with sliding-window attention has a second cache with fewer cells, which does not grow."""

    size: int
    cells: int  # for each slot
    slots: int


class ContextReduced(LoadFact):
    """By llama.cpp itself, so its first sum was for another context."""


class Projected(LoadFact):
    """llama.cpp's own sum, for all its cards."""

    need: int
    free: int


class AllocationFailed(LoadFact):
    device: str | None = None
    size: int | None = None


class Complaint(LoadFact):
    """The loader's own words for why it gave up."""


class CacheDidNotFit(LoadFact):
    """The allocation that has just failed was the KV cache's."""


class DidNotFit(LoadFact):
    """The runner is moving layers off the card to make room."""

    missing: int | None = None  # with the margin that it leaves free


class LogEntry(NamedTuple):
    """A fact, and where it stood."""

    fact: Fact
    engine: "Engine | None"  # None for a line that every engine can print
    line: int
    text: str
    prefix: str  # the start of its line, where tools put the time and who is speaking
    lead: str = ""  # the text just before it, which for a record ends in its own time

    @property
    def at(self) -> float | None:
        """The runtime's time for the line or, in a saved log, the server's own."""
        at = stamp_seconds(self.prefix) or stamp_seconds(self.lead.rpartition("time=")[2].lstrip('"'))
        return at if at and 0 < at < 2e11 else None
