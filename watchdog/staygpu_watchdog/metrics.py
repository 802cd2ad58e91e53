"""A Report as Prometheus samples."""

from collections.abc import Iterator

from staygpu_exporter.families import CONTAINER, Sample, Table
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_watchdog.policy.decision import Reason
from staygpu_watchdog.report import Report

METRICS: Table = {
    "watchdog_held": ("1 while a needed remedy waits for this reason.", CONTAINER, "reason"),
    "container_guarded": ("For a container that could lose its GPU: 1 if systemd knows its devices.", CONTAINER),
    "remedies_total": ("Remedies that staygpu applied.", CONTAINER, "remedy", "outcome"),
    "restarts_total": ("Restarts that staygpu made.", CONTAINER),
    "recoveries_total": ("Attempts at a recovery, by whether the GPU came back.", CONTAINER, "outcome"),
    "last_restart_timestamp_seconds": ("When staygpu last restarted the container.", CONTAINER),
    "notifications_total": ("Tries at sending a notification to one URL, by how they ended.", "outcome"),
    "recovery_duration_seconds": ("From sending a restart until the GPU and the models were back.", CONTAINER),
}


def samples(snapshot: Snapshot, report: Report) -> Iterator[Sample]:
    yield from (("container_guarded", (name,), guarding.holds) for name, guarding in report.guards.items())
    yield from (("notifications_total", (outcome,), count) for outcome, count in report.notifications.items())
    for name, decision in report.decisions.items():
        yield from (("watchdog_held", (name, reason), decision.held is reason) for reason in Reason)
        restarts = report.journal.entry(name, Remedy.RESTART)
        yield "restarts_total", (name,), restarts.restarts
        yield "last_restart_timestamp_seconds", (name,), snapshot.wall(restarts.last_restart_at)
        yield "recovery_duration_seconds", (name,), restarts.durations
        yield from (("recoveries_total", (name, outcome), count) for outcome, count in restarts.outcomes.items())
        for remedy in Remedy:
            counts = report.journal.entry(name, remedy).outcomes
            counts |= report.guard_outcomes.get(name, {}) if remedy is Remedy.GUARD else {}
            yield from (("remedies_total", (name, remedy, outcome), count) for outcome, count in counts.items())
