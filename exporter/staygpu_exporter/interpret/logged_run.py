"""One run of a server, as its log tells it."""

from msgspec import Struct

from staygpu_exporter.interpret.load import MOST_DEVICES, Load, Loading
from staygpu_exporter.interpret.log_faults import fault_of
from staygpu_exporter.model import facts
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.installation import Vendor
from staygpu_exporter.model.value import replace


class LoggedRun(Struct, kw_only=True):
    """What the log has shown since the server started."""

    start_is_logged: bool = False
    routes_to_children: bool = False
    discovered_gpu: bool = False  # by the server's own word
    discovered_a_card: bool = False  # one that is not an integrated GPU
    had_gpu: bool = False  # by any line
    had_cuda: bool = False
    only_cpu_runners: LogEntry | None = None
    card_sizes: dict[str, int] = {}  # by name
    cards_size: int = 0  # of them all
    gpus: list[facts.GpuDiscovered] = []
    has_crashed_in_cuda: bool = False
    ended_by_a_reboot: bool = False
    default_context: int | None = None
    discovery_problem: Fault | None = None
    left_out_an_nvidia_card: bool = False
    discovery_rank: int = 0
    discovery_vendor: Vendor | None = None
    settings: tuple[str | None, int | None] = (None, None)  # its version and its configuration's fingerprint
    gpuless: Fault | None = None  # the device list is built once, so this lasts for the run
    loss: Fault | None = None
    fell_back: bool = False
    refresh_failed: bool = False  # since the last load on the GPU
    other_children: dict[str | None, Loading] = {}  # a router's loads can overlap
    loads: dict[str | None, Load] = {}  # the latest of each model, oldest first
    faults: dict[str | None, Fault] = {}  # by model

    def note_gpu(self, gpu: facts.GpuDiscovered) -> None:
        self.discovered_gpu, self.had_gpu, self.had_cuda = True, True, self.had_cuda or gpu.cuda
        self.discovered_a_card |= not gpu.integrated
        if gpu.total and len(self.card_sizes) < MOST_DEVICES:
            self.gpus = [*self.gpus, gpu][:MOST_DEVICES]
            self.cards_size += gpu.total
            self.card_sizes[gpu.name] = gpu.total

    def note_problem(self, entry: LogEntry, problem: facts.DiscoveryProblem) -> None:
        """Keeps the one that says most."""
        rank = 1 + (problem.cause is not Cause.NO_GPU) + 2 * (not problem.weak) + 4 * (problem.vendor == "nvidia")
        rank += problem.of_an_nvidia_card
        if rank > self.discovery_rank:
            found = fault_of(problem.cause, entry, problem.detail, problem.cure)
            self.discovery_problem, self.discovery_rank = replace(found, worth_a_restart=problem.passing), rank
            self.left_out_an_nvidia_card = problem.of_an_nvidia_card
            self.discovery_vendor = problem.vendor or self.discovery_vendor

    def doubt_an_unfinished_search(self) -> None:
        """The search tries each library and each card in turn, so the next one may have worked."""
        problem = self.discovery_problem
        if problem and self.start_is_logged and not (self.had_gpu or self.gpuless or self.loads):
            doubt = f"The log ends during the search for GPUs, after trouble on line {problem.line}."
            self.discovery_problem = replace(problem, doubt=doubt)

    @property
    def settled_for_an_integrated_gpu(self) -> bool:
        return self.left_out_an_nvidia_card and self.discovered_gpu and not self.discovered_a_card

    @property
    def wanted_only_the_cpu(self) -> bool:
        return bool(self.loads) and all(load.cpu_requested for load in self.loads.values())

    @property
    def latest_load(self) -> Load | None:
        return next(reversed(self.loads.values()), None)
