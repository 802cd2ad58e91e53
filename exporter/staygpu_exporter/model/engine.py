"""A server's program: its log dialect, its API and its runners."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from staygpu_exporter.model.facts import RunnerArguments, RunnerOptions
from staygpu_exporter.model.rules import Rule
from staygpu_exporter.model.value import Count, Seconds, Value

Environment = Mapping[str, str]
Request = tuple[str, Mapping[str, Any]]  # a path, and the body to post


class Call(Protocol):
    """One request to the server's API: a GET, or a POST of `body`. Returns its JSON, or the text of /metrics."""

    def __call__(self, path: str, body: Mapping[str, Any] | None = None, timeout: float = ...) -> Any: ...


class Tally(Value, kw_only=True):
    """A server's own counters for a model, since its start. Each pair is a number and the seconds that it took."""

    open: int  # requests that run or wait
    requests: tuple[float, float]
    prompt: tuple[float, float]  # tokens, like the next
    generated: tuple[float, float]
    progress: float  # it changes with every step of a request


class Served(Value, kw_only=True):
    """A model that the server's API lists as loaded."""

    name: str
    key: str | None = None  # as the log and the runner's command line name it
    key_if_sharded: str | None = None  # no API says whether it is
    size: int | None = None  # of its weights
    need: int | None = None  # the server's own estimate of the VRAM for all of it
    claimed_gpu_ratio: float | None = None
    context: int | None = None
    automatic_contexts: tuple[int, ...] = ()  # those that the server may pick by itself, in rising order
    expires_at: float | None = None
    pinned: bool = False
    permanent: bool = False  # the server loaded it at start, and never will again
    busy: bool = False
    loading: bool = False  # which can take long, with a download
    embeds_only: bool = False
    tally: Tally | None = None


class Reload(Value):
    """A model to load again, as it was."""

    name: str
    context: int | None = None
    pinned: bool = False
    keep_alive: Seconds | None = None  # unless that is the server's default. This and the rest came with format 3.
    options: RunnerOptions = RunnerOptions()
    guess: Count = 0  # which of the options that are only shown to name too, as one bit for each

    @property
    def is_kept(self) -> bool:
        """Its owner has said how long it is to stay."""
        return self.pinned or self.keep_alive is not None


class Api(Value, kw_only=True):
    port: Callable[[str, Environment], int]  # from the container's command and environment
    newer_port: Callable[[str, Environment], int | None] = lambda *_: None  # where newer builds listen instead
    # Must call nothing that loads or wakes a model. The dictionary is its own, to keep notes in for one run.
    loaded_models: Callable[[Call, dict[str, Any]], list[Served]]
    load_requests: Callable[[Reload], Sequence[Request]] = lambda _: ()  # tried in turn until one works
    unload_request: Callable[[str], Request] | None = None  # for a model's name
    unload_waits: bool = False  # the server lets running requests finish first
    keep_alive: Callable[[Environment], float] = lambda _: math.inf  # the default, in seconds
    most_models: Callable[[Environment], int] = lambda _: 0  # that may be loaded at once; 0 where the server chooses
    forwards: bool = False  # it passes some requests on to other hosts
    health_path: str = "/health"  # answers at once, and wakes nothing


class Engine(Value, kw_only=True, eq=False):
    """Only the name is required. A container is probed and its VRAM is measured, whatever its engine."""

    name: str  # for /status and the label staygpu.engine
    is_known: bool = True  # False stands for any other program
    image: str | None = None  # a pattern for the name of its image, without the registry
    program: str | None = None  # a pattern for its command, for images that people build themselves
    rules: Sequence[Rule] = ()  # for the lines that only it prints
    runs_llama_cpp: bool = False  # and so also prints the lines of ggml and llama-server. Others may print PyTorch's.
    is_runner: bool = False  # its own process runs the model, and other servers start it as their runner
    searches_at_start: bool = False  # it looks for GPUs once, and logs what it found before it answers anybody
    picks_layers: bool = False  # so a number of layers in a runner's command need not be the owner's
    reserve: int = 0  # the VRAM that it leaves free on a card
    reloads_by_itself: bool = False  # after a keep-alive, an eviction, or a request with other options
    logs_requests: bool = False  # with an access line for each, staygpu's polls among them
    api: Api | None = None  # without one staygpu cannot tell what a restart would interrupt, and makes none unasked
    runner: Callable[[str], RunnerArguments | None] = lambda _: None  # reads the command of a process that runs a model
    own_runner: str | None = None  # a pattern for the commands that only its server gives, if those can outlive it
    has_workers: bool = False  # its one model is held by the container's other processes, whatever their commands
    restarts_only_by_label: bool = False
    serves: Callable[[str], bool] = lambda _: True  # False for the command of a one-off client
    cpu_only: Callable[[str, Environment], bool] = lambda _command, _environment: False
    discovery_script: str | None = None  # for `sh` in a trial container: prints what the server's search for GPUs finds
    reloads_models: bool = True  # whether it may load a model after its start; assumed where the API does not answer

    @property
    def logs_loads(self) -> bool:
        """Its log tells of every load, so staygpu reads all of it and depends on it."""
        return self.runs_llama_cpp
