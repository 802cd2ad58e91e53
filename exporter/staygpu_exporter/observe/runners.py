"""The processes that run a container's models, and the VRAM that each holds."""

from staygpu_exporter.model.readings import Runner
from staygpu_exporter.model.value import replace

_SHRUNK = 0.8
_MOST_GONE = 64


class Runners:
    def __init__(self) -> None:
        self.all: tuple[Runner, ...] | None = None  # oldest first; None where its processes are not in view
        self.at = self.changed_at = 0.0
        self.gone_after: dict[str | None, float] = {}  # by model: the last reading that had its runner

    def add(self, runners: tuple[Runner, ...] | None, at: float) -> None:
        before = {(runner.pid, runner.started_at): runner for runner in self.all or ()}
        now = {(runner.pid, runner.started_at): runner for runner in runners or ()}
        followed = sorted((_followed(before.get(key), now[key], at) for key in now), key=lambda each: each.started_at)
        if self.at and (before.keys() != now.keys() or any(runner.shrank_at == at for runner in followed)):
            self.changed_at = at
        gone = [(old.arguments.model, self.at) for key, old in before.items() if key not in now and runners is not None]
        self.gone_after = dict([*self.gone_after.items(), *gone][-_MOST_GONE:])
        self.all, self.at = None if runners is None else tuple(followed), at


def _followed(old: Runner | None, new: Runner, at: float) -> Runner:
    """A runner keeps its last figure while NVML gives none."""
    if new.vram is None:
        return old or new
    has_shrunk = old is not None and new.vram < (old.vram or 0) * _SHRUNK
    return replace(new, measured_at=at, shrank_at=at if has_shrunk else old.shrank_at if old else 0)
