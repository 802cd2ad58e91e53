"""A Report as Prometheus families."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from staygpu_exporter.families import CONTAINER, Row, counter, gauge, histogram
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.policy.decision import Reason
from staygpu_watchdog.report import Report


def families(snapshot: Snapshot, report: Report) -> Iterator[Metric]:
    entries = [(name, report.journal.entry(name, Remedy.RESTART)) for name in report.decisions]
    yield gauge(
        "watchdog_held",
        "1 while a needed restart waits for this reason.",
        [CONTAINER, "reason"],
        (([name, reason], decision.held is reason) for name, decision in report.decisions.items() for reason in Reason),
    )
    yield gauge(
        "container_guarded",
        "For a container that could lose its GPU: 1 if systemd knows its devices, so that it cannot.",
        [CONTAINER],
        (([name], guarding.holds) for name, guarding in report.guards.items()),
    )
    yield counter(
        "remedies_total", "Remedies that staygpu applied.", [CONTAINER, "remedy", "outcome"], _remedies(report)
    )
    yield counter(
        "restarts_total",
        "Restarts that staygpu made.",
        [CONTAINER],
        (([name], entry.restarts) for name, entry in entries),
    )
    yield counter(
        "recoveries_total",
        "Attempts at a recovery, by whether the GPU came back.",
        [CONTAINER, "outcome"],
        (
            ([name, outcome], count)
            for name, entry in entries
            for outcome, count in ((Outcome.SUCCESS, entry.successes), (Outcome.FAILURE, entry.failures))
        ),
    )
    yield gauge(
        "last_restart_timestamp_seconds",
        "When staygpu last restarted the container.",
        [CONTAINER],
        (([name], snapshot.wall(entry.last_restart_at)) for name, entry in entries),
    )
    yield counter(
        "notifications_total",
        "Tries at sending a notification to one URL, by how they ended.",
        ["outcome"],
        (([outcome], count) for outcome, count in report.notifications.items()),
    )
    yield histogram(
        "recovery_duration_seconds",
        "From sending a restart until the GPU and the models were back.",
        ((name, entry.durations) for name, entry in entries),
    )


def _remedies(report: Report) -> Iterator[Row]:
    for name in report.decisions:
        for outcome in (Outcome.SUCCESS, Outcome.FAILURE):
            yield [name, Remedy.GUARD, outcome], report.guard_outcomes.get(name, {}).get(outcome, 0)
        for remedy in (each for each in Remedy if each is not Remedy.GUARD):
            entry = report.journal.entry(name, remedy)
            yield [name, remedy, Outcome.SUCCESS], entry.successes
            yield [name, remedy, Outcome.FAILURE], entry.failures
