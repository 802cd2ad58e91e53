"""What is counted for one container name. It outlives the container's runs."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from staygpu_exporter.model.facts import Timing
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.hint import ReloadReason
from staygpu_exporter.model.value import Count, Seconds, Value, field, replace
from staygpu_exporter.model.vocabulary import Placement

_REQUEST_BOUNDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Histogram(Value):
    bounds: tuple[Seconds, ...]
    within: tuple[Count, ...]  # how many values were at most each bound
    count: Count = 0
    total: Seconds = 0.0

    def __post_init__(self) -> None:
        if len(self.bounds) != len(self.within):
            raise ValueError("each bound needs a count")

    @classmethod
    def empty(cls, bounds: tuple[float, ...]) -> "Histogram":
        return cls(bounds, (0,) * len(bounds))

    def plus(self, values: Iterable[float]) -> "Histogram":
        ordered = sorted(values)
        within = tuple(old + bisect_right(ordered, bound) for old, bound in zip(self.within, self.bounds, strict=True))
        return Histogram(self.bounds, within, self.count + len(ordered), self.total + sum(ordered))


class Tokens(Value):
    count: int = 0
    seconds: float = 0.0


class Counts(Struct, kw_only=True):
    context_errors: Counter[str] = field(default_factory=lambda: Counter({"800": 0}))
    init_failures: int = 0
    loads: Counter[Placement] = field(default_factory=Counter)
    faults: Counter[Cause] = field(default_factory=Counter)
    requests: Histogram = Histogram.empty(_REQUEST_BOUNDS)
    requests_on_cpu: int = 0
    exits: int = 0
    reloads: Counter[ReloadReason] = field(default_factory=Counter)
    load_seconds: float = 0.0
    prompts_cut: int = 0
    prompt: Tokens | None = None  # None until the log has had a timing line
    generated: Tokens | None = None

    def add_timing(self, timing: Timing) -> None:
        before = (self.prompt if timing.of_the_prompt else self.generated) or Tokens()
        after = Tokens(before.count + timing.tokens, before.seconds + timing.seconds)
        self.prompt, self.generated = (after, self.generated) if timing.of_the_prompt else (self.prompt, after)

    def copy(self) -> "Counts":
        counters = ("context_errors", "loads", "faults", "reloads")
        return replace(self, **{name: getattr(self, name).copy() for name in counters})
