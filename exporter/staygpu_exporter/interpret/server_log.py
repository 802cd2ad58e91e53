"""Follows a server's records, and says how each load ended and what is wrong.

`run` and `diagnose` both read logs through this class.
"""

import re
from typing import TypeVar

from staygpu_exporter.engines import cuda
from staygpu_exporter.interpret import causes
from staygpu_exporter.interpret.clues import with_clues
from staygpu_exporter.interpret.fit import is_about_full, largest_context, misfit, need_of
from staygpu_exporter.interpret.load import Load, Loading
from staygpu_exporter.interpret.log_faults import failure_fault, fault_of, shortage_fault
from staygpu_exporter.interpret.logged_run import LoggedRun
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import CARD_UNUSABLE, Advice, Cause, Fault
from staygpu_exporter.model.installation import Installation
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.model.vocabulary import ON_GPU, Placement

_MOST_MODELS = 64  # a log can name any number of them
_NAME_FOLLOWS = 3  # lines after a load, within which Ollama 0.30+ names the model for the request that loaded it
# A router puts its child's port in front of each line. Where a paste lost the break, the child's time marks it.
_CHILD = re.compile(r"(?:(?<!\S)|(?=.{7} \d+\.\d\d\.))\[ *(\d{1,5})\] ")
_OF_ANY_MODEL = (facts.ModelTitle, facts.Complaint, facts.ContextSet)
_NOT_YET_SHOWN = Engine(name="", is_known=False, runs_llama_cpp=True)
_T = TypeVar("_T")


class Revision(Value):
    """A later line has shown what an earlier fault really was, or that it was none of its own."""

    old: Fault
    new: Fault | None


LogEvent = Load | Fault | Revision


class ServerLog:
    def __init__(self, engine: Engine = _NOT_YET_SHOWN, installation: Installation | None = None) -> None:
        self._installation = installation or Installation()
        self.names: dict[str, str] = {}  # by which users know the models, for their keys
        self.left_a_load_open = False
        self._fingerprint: int | None = None
        self._gpuless_before: LoggedRun | None = None  # the last run, if it found no GPU for no known reason
        self.engine = engine
        self.version: str | None = None
        self._configured = facts.Configured()
        self.run = LoggedRun()
        self.loading: Loading | None = None
        self._loaded_on_line = 0
        self._child: str | None = None
        self._error_is_told = False  # a runner's end is logged several times over
        self._stray_complaint: LogEntry | None = None  # of a load whose start and end the log does not show
        self._root_error: Fault | None = None  # until a rule knows it, or the engine has ended
        self._events: list[LogEvent] = []

    @property
    def installation(self) -> Installation:
        vendor = self._installation.vendor or self.run.discovery_vendor
        return replace(self._installation, vendor=vendor, runs_ggml=self.engine.runs_llama_cpp)

    @property
    def cpu_only(self) -> bool:
        return self._configured.cpu_only or (self._configured.hides_cuda and not self.prefers_vulkan)

    @property
    def prefers_vulkan(self) -> bool:
        """Hiding CUDA's devices is also how people choose that. It hides ROCm's too."""
        hides_only_cuda = self._configured.hides_cuda and not self._configured.cpu_only
        return hides_only_cuda and any(gpu.library == "vulkan" for gpu in self.run.gpus)

    def read(self, entry: LogEntry) -> list[LogEvent]:
        """The loads that this record ends, and the faults that it shows."""
        if entry.engine and (not self.engine.is_known or (self.engine.is_runner and entry.engine.is_known)):
            self.engine = entry.engine
        if not isinstance(entry.fact, facts.AccessLines):
            self._installation = with_clues(self._installation, entry)
        if self.run.routes_to_children and (ports := _CHILD.findall(entry.lead)):
            self._turn_to(ports[-1])
        if isinstance(entry.fact, facts.LoadFact):
            self._add_to_load(entry)
        elif entry.engine and entry.engine.is_runner and (not self.engine.is_runner or self.run.routes_to_children):
            self._read_child(entry)
        else:
            self._read_server(entry)
        return self._take()

    def end(self) -> list[LogEvent]:
        """At the end of a log, judge what was left open."""
        loading = self.loading
        self.left_a_load_open = bool(loading and (loading.log_ends_during_load or not loading.weights))
        if loading and loading.log_ends_during_load:
            self.loading = None
        elif loading and loading.is_only_planned and (spill := misfit(self.engine, loading, self.run.cards_size)):
            self._tell(spill, loading.model)
        if (stray := self._stray_complaint) and not (self.run.loads or self._error_is_told):
            self._tell(failure_fault(stray._replace(fact=facts.LoadFailed(stray.text)), stray))
        self.run.doubt_an_unfinished_search()
        self._end_run()
        return self._take()

    def _take(self) -> list[LogEvent]:
        events, self._events = self._events, []
        return events

    def _turn_to(self, child: str | None) -> None:
        if child != self._child:
            if self.loading:
                _remember(self.run.other_children, self._child, self.loading)
            self._child, self.loading = child, self.run.other_children.pop(child, None)

    def _read_child(self, entry: LogEntry) -> None:
        """A child's start is not the server's, and its parent may retry a load that failed."""
        match entry.fact:
            case facts.ServerStarted(routes_to_children=False) | facts.VersionShown():
                pass
            case facts.LoadBegan() if self.loading and self.loading.arguments and not self.loading.error:
                pass
            case facts.LoadFailed() if not self.engine.is_runner:
                if self.loading:
                    self.loading.error = self.loading.error or entry
                    if self.loading.arguments and not self.loading.model:
                        self.loading.arguments = replace(self.loading.arguments, model=entry.fact.model)
            case _:
                self._read_server(entry)

    def _read_server(self, entry: LogEntry) -> None:
        run, has_runners = self.run, self.engine.runs_llama_cpp
        match fact := entry.fact:
            case facts.ServerStarted():
                self._start_run(fact)
            case facts.VersionShown():
                self.version = fact.version
            case facts.Configured():
                self._configured, self._fingerprint = fact, fact.fingerprint or self._fingerprint
            case facts.CudaHidden():
                self._configured = replace(self._configured, hides_cuda=True)
            case facts.GpuDiscovered():
                self._note_gpu(fact)
            # On a host with two vendors' cards, NVIDIA's is the one that is meant.
            case facts.DiscoveryProblem() if self._installation.vendor != "nvidia" or fact.vendor in ("nvidia", None):
                run.note_problem(entry, fact)
            case facts.ModelNamed():
                latest = run.latest_load if entry.line - self._loaded_on_line <= _NAME_FOLLOWS else None
                key = fact.key or (latest and latest.model)
                if key and key not in self.names and len(self.names) < _MOST_MODELS:
                    self.names[key] = fact.name
            case facts.OnlyCpuRunners():
                run.only_cpu_runners = entry
            case facts.DefaultContext():
                run.default_context = run.default_context or fact.context
            case facts.RefreshFailed():
                run.refresh_failed = True
            case facts.NothingDiscovered():
                self._note_no_gpu(entry)
            case facts.ContextError():
                if fact.code == cuda.UNAVAILABLE and run.has_crashed_in_cuda:
                    self._take_back_the_crash()  # it was the card's first failure
                self._tell(causes.explain_error(self.engine, self.run, entry))
            case facts.GpuError(vendor="intel") if not has_runners and self._installation.vendor == "nvidia":
                pass  # such programs try each vendor's API in turn
            case facts.CudaError() | facts.GpuError() if not has_runners:
                self._tell(causes.explain_error(self.engine, self.run, entry))
            case facts.CudaError() | facts.GpuError() | facts.RunnerDied():
                self._runner_died(entry)
            case facts.LoadBegan():
                self._begin_load(entry, fact)
            case facts.LoadFinished():
                self._loaded_on_line = entry.line
                if self.loading:
                    self._end_load(entry)
            case facts.LoadFailed() if self.loading or not self._error_is_told:
                self.loading = self.loading or Loading(line=entry.line, latest=entry)
                self._end_load(entry, failed=True)
            case facts.LoadFailed():
                self._explain_the_crash(entry)
            case facts.LoadAbandoned():
                self.loading, self._error_is_told = None, True
                self._tell_the_root_error()
            case facts.RootError() if not (self._root_error or run.faults):
                self._root_error = replace(
                    fault_of(Cause.RUNNER_CRASH, entry, cure=Advice.ROOT_ERROR), evidence=fact.error
                )
            case facts.HostRebooted():
                run.ended_by_a_reboot = True

    def _tell_the_root_error(self) -> None:
        if self._root_error:
            self._tell(self._root_error)

    def _note_gpu(self, gpu: facts.GpuDiscovered) -> None:
        run, before = self.run, self._gpuless_before
        if before and before.gpuless and before.settings == run.settings and not before.ended_by_a_reboot:
            self._events.append(Revision(before.gpuless, causes.started_too_early(before.gpuless)))
        if run.only_cpu_runners and not run.discovered_gpu and gpu.library in ("cuda", "rocm"):
            self._tell(fault_of(Cause.BACKEND_MISSING, run.only_cpu_runners))
        self._gpuless_before = None
        run.note_gpu(gpu)

    def _note_no_gpu(self, entry: LogEntry) -> None:
        """In a debug log the search's own runners list each card, even one that the server then drops."""
        run = self.run
        if run.had_gpu and not (run.discovered_gpu or run.loads or (self.loading and self.loading.arguments)):
            run.had_gpu, run.had_cuda, self.loading = False, False, None
        if not (run.had_gpu or run.gpuless):
            run.gpuless = run.discovery_problem or run.loss or fault_of(Cause.NO_GPU, entry)
            if not run.loads:
                self._take_back_the_crash()  # that runner was the search's
            self._tell(run.gpuless)

    def _start_run(self, started: facts.ServerStarted) -> None:
        # llama-server sets up CUDA before it announces itself, so those lines belong to the new run.
        early = self.loading if self.engine.is_runner and self.loading and not self.loading.arguments else None
        if early:
            self.loading = None
        self._end_run()
        self._gpuless_before = self.run if self.run.gpuless and self.run.gpuless.cause is Cause.NO_GPU else None
        self.run = LoggedRun(start_is_logged=True, routes_to_children=started.routes_to_children)
        self.loading, self._error_is_told, self._stray_complaint = early, False, None
        self.version = started.version or self.version
        self.run.settings = self.version, self._fingerprint
        self._note_cards()

    def _end_run(self) -> None:
        self._tell_the_root_error()
        self._close_load()
        while self.run.other_children:
            self.loading = self.run.other_children.popitem()[1]
            self._close_load()
        run = self.run
        if run.discovery_problem and (run.settled_for_an_integrated_gpu or not (run.had_gpu or run.gpuless)):
            self._tell(run.discovery_problem)
        if run.gpuless and run.wanted_only_the_cpu:
            self._events.append(Revision(run.gpuless, None))

    def _add_to_load(self, entry: LogEntry) -> None:
        fact = entry.fact
        if isinstance(fact, facts.Planned) and fact.cuda:
            self.run.had_gpu = self.run.had_cuda = True
        elif isinstance(fact, facts.RunnerHasNoGpu):
            self.run.discovery_vendor = self.run.discovery_vendor or fact.vendor
        elif isinstance(fact, facts.AllocationFailed) and not self.loading and self.run.latest_load:
            return self._runner_died(entry)
        elif isinstance(fact, facts.WorkingBuffer | facts.CacheSized) and not self.loading:
            return None  # a runner can reserve its buffers again after the load
        elif not (self.loading and self.loading.arguments) and isinstance(fact, _OF_ANY_MODEL):
            if isinstance(fact, facts.Complaint) and not self._error_is_told:
                self._stray_complaint = self._stray_complaint or entry
            return None  # the server also reads models that it does not load
        self.loading = self.loading or Loading(line=entry.line, latest=entry)
        self.loading.add(entry)
        return self._note_cards()

    def _note_cards(self) -> None:
        if self.loading and (self.loading.cuda_ready or self.loading.cards):
            self.run.had_gpu = True
            self.run.had_cuda |= self.loading.cuda_ready

    def _begin_load(self, entry: LogEntry, began: facts.LoadBegan) -> None:
        before, loading = self.loading, Loading(line=entry.line, latest=entry)
        is_retried = before and before.model and before.model == began.arguments.model and before.wishes_gpu is None
        if before and not before.arguments and not began.new_process:
            loading, before.line = before, entry.line
        elif before and (is_retried or not before.arguments):  # or it was planned ahead of its runner
            loading.plan = before.plan
            self._close_load(superseded=True)
        else:
            self._close_load()
        loading.arguments, loading.at = began.arguments, entry.at
        loading.failure_report = entry if began.has_failed else None
        self.loading, self._error_is_told = loading, False

    def _close_load(self, *, superseded: bool = False) -> None:
        """Keep what the lines did show of a load that has no last line."""
        loading = self.loading
        if loading is None:
            return
        is_bare = loading.lacks_a_gpu_backend and loading.plan.gpu_layers
        if (failure := loading.error or loading.failure_report) and not superseded:
            self._end_load(failure, failed=True)
        elif (loading.weights or loading.wishes_gpu is not None or is_bare) and not loading.shortage and not superseded:
            self._end_load(loading.latest)
        elif found := causes.explain_unfinished(self.engine, self.run, loading, superseded=superseded):
            self._tell(found, loading.model)
        self.loading = None

    def _end_load(self, last: LogEntry, *, failed: bool = False) -> None:
        loading, run = self.loading, self.run
        assert loading
        self.loading, self._error_is_told = None, failed
        if not failed and run.loads and loading.error and not isinstance(loading.error.fact, facts.LoadFailed):
            self._runner_died(loading.error)  # this load succeeded, so the crash was another runner's
        placement = Placement.FAILED if failed else loading.placement(server_has_no_gpu=bool(run.gpuless))
        requested = loading.cpu_requested or self.cpu_only or causes.chose_the_cpu(self.engine, loading)
        found = causes.explain_load(self.engine, self.run, loading, placement, last, requested=requested)
        need = need_of(loading)
        lacked_room = loading.did_not_fit or loading.overflowing or is_about_full(need, loading.free)
        # llama-server does not log its -ngl, but it does log a split of its own making.
        is_its_choice = self.engine.is_runner and isinstance(last.fact, facts.LoadFinished)
        split_is_explained = loading.layers_requested or lacked_room or is_its_choice
        load = Load(
            model=loading.model,
            title=loading.title,
            line=loading.line,
            at=loading.at,
            placement=placement,
            layers=loading.layers if placement in ON_GPU else None,
            context=loading.context,
            cpu_requested=requested,
            layers_requested=loading.layers_requested or (self.engine.is_runner and not loading.did_not_fit),
            reason_is_missing=bool(found.doubt) if found else placement is Placement.PARTIAL and not split_is_explained,
            only_wished=bool(loading.wishes_gpu) and placement in ON_GPU,
            cause=found.cause if found else None,
            cards=_cards_of(loading, run) if placement in ON_GPU else (),
            largest_context=largest_context(loading),
            free=loading.free,
            need=need.total if need else None,
            options=loading.options,
        )
        _remember(run.loads, load.model, load)
        self._events.append(load)

        if placement in ON_GPU and load.cause is not Cause.GPU_ACCESS_LOST:
            run.loss, run.fell_back = None, False
            run.had_gpu, run.gpuless, run.refresh_failed = True, None, False
            run.had_cuda |= load.only_wished or any(device.startswith("CUDA") for device in loading.weights)
            run.faults.pop(None, None)
        if load.model or not found:
            run.faults.pop(load.model, None)  # it was its last runner's
        if found:
            self._tell(found, load.model)
            run.fell_back |= load.fell_back
        else:
            # A low verbosity hides placement lines but not errors. No error, then, means that CUDA found a device.
            run.had_cuda |= placement is Placement.UNKNOWN and bool(loading.arguments) and not self.engine.is_runner

    def _runner_died(self, entry: LogEntry) -> None:
        self.run.has_crashed_in_cuda |= isinstance(entry.fact, facts.CudaError) and entry.fact.code != cuda.UNAVAILABLE
        if self.loading and self.loading.arguments:
            self.loading.error = self.loading.error or entry
            return
        if self._error_is_told:
            return
        self._error_is_told, latest = True, self.run.latest_load
        if isinstance(entry.fact, facts.CudaError | facts.GpuError):
            found = causes.explain_error(self.engine, self.run, entry)
        elif isinstance(entry.fact, facts.AllocationFailed):
            found = shortage_fault(Loading(line=entry.line, latest=entry), entry, self.run.card_sizes)
        else:
            found = failure_fault(entry)
        if not (self.run.gpuless and found.cause in CARD_UNUSABLE):  # with no driver at all, CUDA blames its version
            self._tell(found, latest.model if latest else None)

    def _explain_the_crash(self, failure: LogEntry) -> None:
        """Where a load's start is cut off, its runner's exit reads as a crash until the server says why it failed."""
        found = failure_fault(failure)
        if found.cause not in (Cause.RUNNER_CRASH, Cause.GPU_ACCESS_LOST) and self._take_back_the_crash():
            self._tell(found)

    def _take_back_the_crash(self) -> bool:
        """Whether there was one that belonged to no model."""
        crash = self.run.faults.get(None)
        if not crash or crash.cause is not Cause.RUNNER_CRASH:
            return False
        self._events.append(Revision(self.run.faults.pop(None), None))
        return True

    def _tell(self, found: Fault, model: str | None = None) -> None:
        self._root_error = None
        if self.cpu_only and found.cause in CARD_UNUSABLE:
            return
        self._events.append(found)
        if found.cause is Cause.GPU_ACCESS_LOST:
            self.run.loss = self.run.loss or found
        elif found is not self.run.gpuless:
            _remember(self.run.faults, model, found)


def _cards_of(loading: Loading, run: LoggedRun) -> tuple[str, ...]:
    used = (card.name for device, card in loading.cards.items() if device in loading.weights or not loading.weights)
    return tuple(used) or (tuple(run.card_sizes) if len(run.card_sizes) == 1 else ())


def _remember(latest: dict[str | None, _T], model: str | None, value: _T) -> None:
    latest.pop(model, None)
    latest[model] = value
    if len(latest) > _MOST_MODELS:
        del latest[next(iter(latest))]
