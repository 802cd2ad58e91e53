"""Troubles that are worth a message, though they are no container's incident. Pure."""

from collections.abc import Iterator

from staygpu.notify.message import inert_message
from staygpu.notify.sender import Message
from staygpu_exporter.assess.deaths import describe_removed
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.snapshot import Snapshot

RUNTIME = "runtime"


def repeats_after(key: str) -> float:
    return 900 if key == RUNTIME else 3 * 3600


def alarms_in(snapshot: Snapshot, host: str) -> Iterator[tuple[str, Message]]:
    """Each with a key that stays the same for as long as it lasts."""
    if snapshot.listing and (problem := snapshot.listing.problem):
        body = f"{problem}.\nUntil it answers, staygpu neither sees nor cures anything."
        yield RUNTIME, inert_message(host, "the container runtime cannot be reached", body, "failure")
    for dead in snapshot.listing.dead_and_removed if snapshot.listing else ():
        message = inert_message(host, f"{dead.name} has crashed", describe_removed(dead), "failure")
        yield f"removed/{dead.engine.name}", message  # not by its name, which Docker may make up anew for each run
    for seen in snapshot.assessments:
        if Cause.SERVER_STUCK not in seen.causes and seen.stall and seen.stall.is_overdue:
            name = seen.container.name
            step = "staygpu has no proof, so it does not act. If its users are waiting, restart the container."
            yield (
                f"stall/{name}",
                inert_message(host, f"{name} may hang", f"{name}: {seen.stall.text}\n{step}", "warning"),
            )


def all_clear(key: str, host: str) -> Message | None:
    title, body = "the container runtime answers again", "staygpu is watching again."
    return inert_message(host, title, body, "success") if key == RUNTIME else None
