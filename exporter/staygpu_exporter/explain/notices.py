"""Compares each snapshot with the last, and says what has changed. While nothing does, it says nothing."""

from collections.abc import Iterator, Set

from staygpu_exporter.explain.summary import describe
from staygpu_exporter.model.change import Notice
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.vocabulary import State

# What is said when a source fails, and when it works again.
_SOURCES = {
    "runtime": (
        "Cannot reach the container runtime, so no container is watched.",
        "The container runtime answers again.",
    ),
    "containers": ("Waiting for a container to watch.", "Found a container to watch."),
    "nvml": ("NVML, the library that reads NVIDIA's cards, gives no readings.", "NVML gives readings again."),
    "logs": ("Cannot read the container's log.", "The container's log can be read again."),
    "api": (
        "The server's API does not answer, so its models have no names. If the address is wrong, set --api-url.",
        "The server's API answers again.",
    ),
    "probe": ("Cannot check whether the container has its GPU.", "The container's GPU can be checked again."),
}


class Notices:
    def __init__(self) -> None:
        self._states: dict[str, tuple[State, frozenset[Cause], frozenset[str]]] = {}
        self._failing: set[tuple[str | None, str]] = set()  # by container and source
        self._warned: tuple[str, ...] = ()

    def about(self, snapshot: Snapshot, settling: Set[str]) -> Iterator[Notice]:
        """`settling` names the containers that cannot be judged just now, and keep their last state."""
        if listing := snapshot.listing:
            yield from self._about_source(None, "runtime", listing.problem)
            if not listing.problem:
                yield from self._about_source(None, "containers", listing.missing)
                yield from (Notice(text=text, level="warning") for text in listing.warnings if text not in self._warned)
                self._warned = listing.warnings
        if snapshot.host:
            yield from self._about_source(None, "nvml", snapshot.host.problem)
        names = {seen.container.name for seen in snapshot.assessments}
        for name in self._states.keys() - names:
            del self._states[name]
            yield Notice(text="No longer watched.", container=name)
        self._failing = {(name, source) for name, source in self._failing if name is None or name in names}
        for seen in snapshot.assessments:
            if seen.container.name not in settling:
                yield from self._about_container(seen)

    def _about_container(self, seen: Assessment) -> Iterator[Notice]:
        name = seen.container.name
        for source, problem in seen.sources.items():
            yield from self._about_source(name, source, problem)
        # The log can show a fallback before the API has named the model, so a new name is news too.
        state, causes, named = self._states.get(name, (None, None, frozenset()))
        slow = frozenset(model for fault in seen.faults for model in fault.models)
        if (state, causes) != (seen.state, seen.causes) or slow - named:
            self._states[name] = seen.state, seen.causes, slow
            details = {"state": seen.state.value}
            for first in seen.faults[:1]:
                details |= {"cause": ",".join(sorted(seen.causes)), "evidence": first.evidence}
                if first.cause is not Cause.GPU_ACCESS_LOST:  # for that, the watchdog says what is safe
                    details["advice"] = first.advice
            calm = seen.state in (State.OK, State.DOWN) and not seen.faults
            yield Notice(text=describe(seen), level="info" if calm else "warning", container=name, details=details)

    def _about_source(self, name: str | None, source: str, problem: str | None) -> Iterator[Notice]:
        """Only the first problem of an outage is told, since its wording may change at every try."""
        failed, recovered = _SOURCES[source]
        if problem and (name, source) not in self._failing:
            self._failing.add((name, source))
            yield Notice(text=failed, level="warning", container=name, details={"source": source, "problem": problem})
        elif not problem and (name, source) in self._failing:
            self._failing.remove((name, source))
            yield Notice(text=recovered, container=name, details={"source": source})
