"""/status. Its keys are public. The page and `staygpu status` are drawn from it too."""

import math
from typing import Any

from staygpu import VERSION
from staygpu_exporter.explain.summary import describe
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.readings import Gpu
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import asdict
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.text import duration_text
from staygpu_watchdog.attempt import describe_attempt
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.history import HistoryEntry
from staygpu_watchdog.store.journal_entry import JournalEntry

Document = dict[str, Any]

_MOST_ATTEMPTS = 10


def status_document(snapshot: Snapshot, report: Report, *, simulated: bool, stalled_for: float = 0) -> Document:
    paused = report.pause.holds(snapshot.at)
    missing = snapshot.listing.missing if snapshot.listing else None
    is_well = not missing and all(seen.state is State.OK for seen in snapshot.assessments)
    stall = f"These readings are {duration_text(stalled_for)} old, as staygpu's loop has stalled. Restart staygpu."
    return {
        "schema_version": 1,
        "version": VERSION,
        "simulated": simulated,
        "at": snapshot.wall(snapshot.at),
        "ok": bool(snapshot.assessments) and is_well and not stalled_for,
        "stale": bool(stalled_for),
        "mode": report.mode,
        "paused": paused,
        "paused_until": snapshot.wall(report.pause.until) if paused and report.pause.until != math.inf else None,
        "sources": {name: _source(problem) for name, problem in snapshot.sources.items()},
        "warnings": [stall] * bool(stalled_for) + _warnings(snapshot, report),
        "missing": missing,
        "left_out": list(snapshot.listing.left_out if snapshot.listing else ()),
        "containers": [_container(seen, snapshot, report) for seen in snapshot.assessments],
        "gpus": [_gpu(gpu, snapshot) for gpu in (snapshot.host.gpus if snapshot.host else ())],
        "incidents": [incident_document(entry) for entry in report.history.entries],
        "watched": report.history.watched,
        "stopped": report.history.stopped,
    }


def incident_document(entry: HistoryEntry) -> Document:
    internal = ("run", "skew", "proven_after")
    return {key: value for key, value in asdict(entry.incident).items() if key not in internal} | {
        "slow_since": entry.incident.slow_since,
        "holders": [{"name": name, "bytes": size} for name, size in entry.incident.holders],
        "remedy": entry.remedy,
        "outcome": entry.outcome,
        "detail": entry.detail,
        "may_have_cut_a_request": entry.may_have_cut,
    }


def _source(problem: str | None) -> Document:
    return {"up": not problem, "problem": problem}


def _warnings(snapshot: Snapshot, report: Report) -> list[str]:
    listing, host, nvml = snapshot.listing, snapshot.host, snapshot.sources.get("nvml")
    warnings = (
        listing and listing.problem and f"Cannot reach the container runtime: {listing.problem}.",
        listing and listing.missing and f"Waiting for a container: {listing.missing}.",
        *(listing.warnings if listing else ()),
        nvml and f"NVML, the library that reads NVIDIA's cards, gives no readings: {nvml}.",
        host and host.broken_card and f"One card gives no readings: {host.broken_card}.",
        report.own and f"staygpu has lost the GPU itself. {report.own.why}",
        report.journal_problem and f"Nothing will be restarted: {report.journal_problem}.",
        report.journal_notice,
        report.pause.problem and f"{report.pause.problem}.",
        *(f"{problem[0].upper()}{problem[1:]}." for problem in report.sink_problems),
    )
    return [warning for warning in warnings if warning]


def _container(seen: Assessment, snapshot: Snapshot, report: Report) -> Document:
    name = seen.container.name
    decision, entry = report.decisions[name], report.journal.entry(name, Remedy.RESTART)
    guarding = report.guards.get(name)
    return {
        "name": name,
        "state": seen.state,
        "summary": describe(seen),
        "engine": seen.container.engine.name if seen.container.engine.is_known else None,
        "version": seen.version,
        "gpu_accessible": seen.probe.opens if seen.probe else None,
        "probed_at": snapshot.wall(seen.probe.at) if seen.probe else None,
        "sources": {source: _source(problem) for source, problem in seen.sources.items()},
        "models": [
            {
                "name": model.name,
                "placement": model.placement,
                "gpu_layers_ratio": model.gpu_layers_ratio,
                "reported_gpu_memory_ratio": model.claimed_gpu_ratio,
                "cpu_requested": model.cpu_requested,
                "pinned": model.pinned,
                "gpu_memory_bytes": model.vram,
                "larger_than_the_card": model.too_large,
                "tokens_per_second": model.tokens_a_second,
            }
            for model in seen.models
        ],
        "findings": [
            {
                "cause": found.cause,
                "summary": found.summary,
                "evidence": found.evidence,
                "models": found.models,
                "advice": found.advise(decision.hazard),
                "fitting_context": found.fitting_context,
            }
            for found in seen.faults
        ],
        "hints": [asdict(hint) for hint in seen.hints],
        "watchdog": {
            "held": decision.held,
            "why": decision.why,
            "remedy": decision.remedy,
            "until": snapshot.wall(decision.until),
        },
        "guarded": guarding.holds if guarding else None,
        "can_lose_its_gpu": seen.exposure.is_exposed if seen.exposure.verdict else None,
        "guard": guarding.sentence if guarding else seen.exposure.verdict or None,
        "restarts": entry.restarts,
        "last_restart_at": snapshot.wall(entry.last_restart_at),
        "attempts": _attempts(entry, snapshot),
        "moves": _attempts(report.journal.entry(name, Remedy.MOVE_BACK), snapshot),
        "kills": _attempts(report.journal.entry(name, Remedy.KILL_RUNNER), snapshot),
        "starts": _attempts(report.journal.entry(name, Remedy.START), snapshot),
        "permanent_fix": None if decision.hazard else seen.exposure.permanent_fix,
    }


def _attempts(entry: JournalEntry, snapshot: Snapshot) -> list[Document]:
    return [
        {
            "began": snapshot.wall(attempt.began),
            "ended": snapshot.wall(attempt.ended),
            "state": attempt.state,
            "phase": attempt.phase,
            "outcome": attempt.outcome,
            "detail": attempt.detail if attempt.outcome else describe_attempt(attempt),
        }
        for attempt in entry.attempts[-_MOST_ATTEMPTS:]
    ]


def _gpu(gpu: Gpu, snapshot: Snapshot) -> Document:
    holders = [(size, name) for (name, uuid), size in snapshot.holders.items() if uuid == gpu.uuid]
    return {
        "uuid": gpu.uuid,
        "index": gpu.index,
        "name": gpu.name,
        "driver": gpu.driver,
        "memory_used_bytes": gpu.memory_used,
        "memory_total_bytes": gpu.memory_total,
        "holders": [{"name": name, "bytes": size} for size, name in sorted(holders, reverse=True)],
    }
