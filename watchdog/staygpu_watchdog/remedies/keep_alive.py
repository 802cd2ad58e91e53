"""Gives a model its keep-alive back, if the first request after a remedy has cost it that.

Theory of operation. Ollama loads a model anew, with the default keep-alive, for a request whose options differ from its
runner's. No API gives those options, and a runner does not show whether a client or the server chose its threads or its
mmap. So a remedy names only the options that are sure. If the client had named more, its next request replaces the
remedy's runner. The keep-alive is then sent again, with each choice of the doubtful options in turn, until one holds.
"""

from collections.abc import Callable, Sequence
from functools import partial

from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.change import Change, Notice
from staygpu_exporter.model.container import Connect, Container, RunId
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.facts import RunnerOptions
from staygpu_exporter.model.snapshot import Assessment, Model, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_watchdog.remedies.reloading import load
from staygpu_watchdog.store.journal import Journal, Kept

_OWN_LOAD_SHOWS_WITHIN = 2
_MOST_REPAIRS = 4


def keep(journal: Journal, run: RunId, models: Sequence[Reload], now: float) -> None:
    """For the models that a remedy has just loaded."""
    loaded = {(run, model.name) for model in models}
    others = (each for each in journal.contents.kept if (each.run, each.model.name) not in loaded)
    journal.note(kept=(*others, *(Kept(run, model, now) for model in models if model.is_kept)))


def kept_in(journal: Journal, run: RunId) -> list[Reload]:
    return [each.model for each in journal.contents.kept if each.run == run]


class KeepAlives:
    def __init__(self, journal: Journal, connect: Connect, jobs: Jobs) -> None:
        self._journal, self._connect, self._jobs = journal, connect, jobs
        self.changes: list[Change] = []  # for the watchdog to take
        self.polls: set[str] = set()  # the containers whose models it needs listed

    def step(self, snapshot: Snapshot, may_act: Callable[[Container], bool]) -> None:
        self.polls = set()
        if not snapshot.listing or snapshot.listing.problem:
            return
        runs, journal = {seen.container.run: seen for seen in snapshot.assessments}, self._journal.contents
        for kept in journal.kept:
            if (seen := runs.get(kept.run)) is None:
                self._put(kept, None)
            elif not (self._jobs.is_running("keep", kept.run) or journal.open_attempt(seen.container.name)):
                self._tend(kept, seen, may_act=may_act(seen.container))

    def _tend(self, kept: Kept, seen: Assessment, *, may_act: bool) -> None:
        model = next((each for each in seen.models if each.name == kept.model.name), None)
        if seen.models_at <= kept.at + _OWN_LOAD_SHOWS_WITHIN:
            self.polls |= set() if seen.sources.get("api") else {seen.container.name}
            return
        if not seen.complete or seen.is_settling or (seen.activity.busy and not model):
            return
        if model and (model.pinned or (model.keep_alive and not kept.model.pinned)):
            if model.used_after > kept.at + _OWN_LOAD_SHOWS_WITHIN:
                self._put(kept, None)
        elif model and model.loaded_at > kept.at and _is_as_before(model, kept.model):
            if may_act and seen.has_gpu is not False and not model.lacks_room:
                self._repair(kept, model, seen.container)
        else:  # its owner has unloaded it, or has asked for something else
            self._put(kept, None)

    def _repair(self, kept: Kept, model: Model, container: Container) -> None:
        was, named = kept.model.options, model.options.named
        shown = {name: value for name, value in model.options.shown.items() if was.shown.get(name, value) == value}
        # Without a load's lines, the layers may have been named. A request that names none fits any runner.
        is_plain = named != was.named or not (model.logged or kept.repairs)
        again = replace(kept.model, options=RunnerOptions(named, shown), guess=0 if is_plain else kept.model.guess + 1)
        if again.guess >> len(shown) or kept.repairs == _MOST_REPAIRS:
            told = f"A request loaded {model.name} anew, without its keep-alive. Send `keep_alive` with the next one."
            self.changes.append(Notice(text=told, level="warning", container=container.name))
            self._put(kept, None)
        elif self._put(kept, kept := Kept(kept.run, again, self._jobs.clock.now(), kept.repairs + 1)):
            self.changes.append(Notice(text=f"Giving {model.name} its keep-alive back.", container=container.name))
            work = partial(load, [again], container, self._connect)
            self._jobs.start(("keep", kept.run), work, partial(self._sent, kept))

    def _sent(self, kept: Kept, _result: object) -> None:
        self._put(kept, replace(kept, at=self._jobs.clock.now()))

    def _put(self, old: Kept, new: Kept | None) -> bool:
        kept = (new if each == old else each for each in self._journal.contents.kept)
        return self._journal.note(kept=tuple(filter(None, kept)))


def _is_as_before(model: Model, before: Reload) -> bool:
    """So without the remedy, this request would have found its runner."""
    has_its_options = before.options.named.items() <= model.options.named.items()
    has_a_new_wish = model.keep_alive is not None or not model.meant_for_the_gpu
    return model.reload_context == before.context and has_its_options and not has_a_new_wish
