"""The loop's second half. It puts each Snapshot to the policy, and sets going what the policy asks for."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from staygpu_exporter.model.change import Notice
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.job import Job, Wanted
from staygpu_exporter.model.readings import WatchdogReading
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import State
from staygpu_watchdog.attempt import Outcome, Phase, holds_turn
from staygpu_watchdog.guarding import Guarding
from staygpu_watchdog.policy.decision import OWNER_HOLDS, ROUTINE_WAITS, Decision, Limits, Reason, Situation
from staygpu_watchdog.policy.own_restart import decide_own
from staygpu_watchdog.policy.permission import forbidden
from staygpu_watchdog.policy.remedy import decide
from staygpu_watchdog.remedies.guard.guards import Guards
from staygpu_watchdog.remedies.keep_alive import KeepAlives
from staygpu_watchdog.remedies.kill_runner import Kills
from staygpu_watchdog.remedies.move_back import Moves
from staygpu_watchdog.remedies.restart.preflight import Preflights
from staygpu_watchdog.remedies.restart.sequence import Restarts
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.journal import Journal
from staygpu_watchdog.store.pause import Pause


class Watchdog:
    def __init__(
        self,
        *,
        limits: Limits,
        journal: Journal,
        read_pause: Callable[[], Pause],
        guards: Guards,
        moves: Moves,
        keep_alives: KeepAlives,
        preflights: Preflights,
        restarts: Restarts,
        starts: Restarts,
        kills: Kills,
    ) -> None:
        self._limits, self._journal, self._read_pause = limits, journal, read_pause
        self._guards, self._moves, self._preflights, self._restarts = guards, moves, preflights, restarts
        self._keep_alives, self._starts, self._kills = keep_alives, starts, kills
        self._guarding: Mapping[RunId, Guarding] = {}
        self._draining_since: dict[tuple[RunId, State], float] = {}
        self._last = Report()
        self._told_holds: dict[str, Reason] = {}

    def step(self, snapshot: Snapshot) -> Report:
        now, pause, journal = snapshot.at, self._read_pause(), self._journal
        self._restarts.advance(snapshot, paused=pause.holds(now))
        self._starts.advance(snapshot, paused=pause.holds(now))
        self._kills.advance(snapshot)
        self._moves.advance(snapshot, paused=pause.holds(now))
        shared = Situation(now=now, skew=snapshot.skew, pause=pause, journal_problem=journal.file.problem)
        veto = partial(forbidden, situation=shared, limits=self._limits)
        self._guarding = self._guards.step(snapshot, veto)
        watched = (seen.container for seen in snapshot.assessments)
        guards = {each.name: self._guarding[each.run] for each in watched if each.run in self._guarding}
        decisions = self._decide_all(snapshot, shared)
        self._keep_alives.step(snapshot, lambda container: not veto(container))
        own = self._decide_own(snapshot, decisions, shared)
        report = Report(
            mode=self._limits.mode,
            decisions=decisions,
            journal=journal.contents,
            guards=guards,
            guard_outcomes={name: dict(counts) for name, counts in self._guards.outcomes.items()},
            pause=pause,
            journal_problem=journal.file.problem,
            journal_notice=journal.file.damage,
            own=own,
            wanted=self._wanted(decisions, now),
            readings=tuple(self._reading_of(seen.container, pause) for seen in snapshot.assessments),
            must_exit=own is not None and Job.RESTART in own.jobs and journal.promise_own_restart(now),
        )
        self._forget_and_tidy(snapshot)
        changes = []
        journalled = (self._moves.attempts, self._kills.attempts, self._starts.attempts, self._restarts.attempts)
        for remedy in (self._guards, self._keep_alives, *journalled):
            changes += remedy.changes
            remedy.changes = []
        self._last = replace(report, changes=(*changes, *self._new_holds(decisions), *_notices(self._last, report)))
        return self._last

    def _decide_all(self, snapshot: Snapshot, shared: Situation) -> dict[str, Decision]:
        now, decisions = snapshot.at, {}
        turn = next((name for name, each in self._restarts.attempts.open().items() if holds_turn(each, now)), None)
        draining_before, self._draining_since = self._draining_since, {}
        for seen in sorted(snapshot.assessments, key=lambda seen: seen.state is not State.FALLBACK):
            name, drain = seen.container.name, (seen.container.run, seen.state)
            self._forgive(seen, now)
            self._note_a_relapse(seen, now)
            since = draining_before.get(drain, now)
            situation = replace(
                shared,
                restarts=self._restarts.attempts.entry(name),
                moves=self._moves.attempts.entry(name),
                kills=self._kills.attempts.entry(name),
                starts=self._starts.attempts.entry(name),
                guarding=self._guarding.get(seen.container.run, Guarding()),
                preflight=self._preflights.starts.get(seen.container.run),
                discovery=self._preflights.discoveries.get(seen.container.run),
                draining_for=now - since,
                another_moves=self._another_moves(name, snapshot),
                turn_of=turn,
            )
            decisions[name] = decision = decide(seen, situation, self._limits)
            if decision.takes_turn:
                turn = name
            awaits_a_move = decision.remedy is Remedy.MOVE_BACK and decision.held not in OWNER_HOLDS
            if awaits_a_move or (decision.remedy and decision.held in ROUTINE_WAITS):
                self._draining_since[drain] = since
            self._set_going(decision, seen, snapshot)
        return decisions

    def _set_going(self, decision: Decision, seen: Assessment, snapshot: Snapshot) -> None:
        container, jobs, now = seen.container, decision.jobs, snapshot.at
        if Job.PREFLIGHT in jobs:
            lacks_nodes = seen.probe.has_no_nodes if seen.probe else container.platform.wsl or not container.wants_gpu
            self._preflights.start(container, snapshot.host, had_nodes=not lacks_nodes)
        if Job.TRY_DISCOVERY in jobs:
            self._preflights.start_discovery(container)
        if Job.MOVE_BACK in jobs and (fault := seen.fault_for(Remedy.MOVE_BACK)):
            self._moves.begin(seen, fault, now)
        if Job.KILL_RUNNER in jobs and (fault := seen.fault_for(Remedy.KILL_RUNNER)):
            self._kills.begin(seen, fault, now)
        if Job.START in jobs:
            self._starts.begin_start(seen, now)
        if Job.RESTART in jobs and (preflight := self._preflights.starts.get(container.run)):
            self._restarts.begin(seen, preflight, now)

    def _new_holds(self, decisions: Mapping[str, Decision]) -> Iterator[Notice]:
        """A wait that only a check has interrupted is not told again."""
        told, self._told_holds = self._told_holds, {}
        for name, decision in decisions.items():
            if held := decision.held or (told.get(name) if Job.SAMPLE in decision.jobs else None):
                self._told_holds[name] = held
                if held is not told.get(name):
                    notice = Notice(text=decision.why, container=name, details={"held": held.value})
                    yield notice if held in ROUTINE_WAITS else replace(notice, level="warning")

    def _another_moves(self, name: str, snapshot: Snapshot) -> bool:
        read_at = snapshot.host.at if snapshot.host else 0
        moves = self._journal.contents.entries(Remedy.MOVE_BACK)
        latest = (attempt for other, entry in moves.items() if other != name for attempt in entry.attempts[-1:])
        return any(attempt.ended is None or attempt.ended >= read_at for attempt in latest)

    def _forgive(self, seen: Assessment, now: float) -> None:
        entry = self._restarts.attempts.entry(seen.container.name)
        is_well = seen.has_gpu and Cause.SERVER_STUCK not in seen.causes and not seen.stall
        is_mended = seen.container.run in self._preflights.mended
        if entry.failures_in_a_row() and not entry.open and (is_well or is_mended):
            self._journal.record(seen.container.name, replace(entry, forgiven_at=now), Remedy.RESTART)

    def _note_a_relapse(self, seen: Assessment, now: float) -> None:
        container, window = seen.container, self._limits.relapse_window
        if seen.lost_at is not None and window and seen.lost_at - seen.started_at <= window:
            entry = self._restarts.attempts.entry(container.name)
            if (marked := entry.with_a_relapse(container.run, now)) != entry:
                self._journal.record(container.name, marked, Remedy.RESTART)

    def _decide_own(self, snapshot: Snapshot, decisions: Mapping[str, Decision], shared: Situation) -> Decision | None:
        listing, host = snapshot.listing, snapshot.host
        if not (host and host.own_access_lost and listing and not listing.problem):
            return None
        preflight = self._preflights.starts.get(listing.own.run) if listing.own else None
        guarding = self._guarding.get(listing.own.run) if listing.own else None
        situation = replace(shared, guarding=guarding or Guarding(), preflight=preflight)
        others, journal = list(decisions.values()), self._journal.contents
        decision = decide_own(others, journal, situation, self._limits, comes_back=listing.own_comes_back)
        if listing.own and Job.PREFLIGHT in decision.jobs:
            self._preflights.start(listing.own, host, had_nodes=True)
        return decision

    def _wanted(self, decisions: Mapping[str, Decision], now: float) -> Wanted:
        restarts = {name: each for name, each in self._restarts.attempts.open().items() if holds_turn(each, now)}
        kills = self._kills.attempts.waiting()
        return {
            *((name, job) for name, decision in decisions.items() for job in decision.jobs),
            *((name, Job.PROBE) for name in self._guards.probes),
            *((name, Job.POLL) for name in (*self._moves.attempts.waiting(), *self._keep_alives.polls)),
            *((name, Job.READ_HOST if each.phase is Phase.KILLING else Job.POLL) for name, each in kills.items()),
            *((name, Job.LIST) for name in self._starts.attempts.open()),
            *((name, Job.LIST) for name, each in restarts.items() if each.phase is not Phase.RELOADING),
        }

    def _reading_of(self, container: Container, pause: Pause) -> WatchdogReading:
        run, moves = container.run, self._moves.attempts.entry(container.name).attempts[-1:]
        failed = (move.began for move in moves if move.outcome is Outcome.FAILURE and move.began > pause.resumed_at)
        guarding, trial = self._guarding.get(run), self._preflights.discoveries.get(run)
        kills, restart = self._kills.attempts.entry(container.name), self._restarts.attempts.entry(container.name).open
        return WatchdogReading(
            run,
            guarded=bool(guarding and guarding.holds),
            trial_found_a_card=bool(trial and trial.passed),
            failed_move_at=next(failed, 0),
            killed_at=kills.attempts[-1].began if kills.attempts else 0,
            is_restarting=restart is not None and restart.run == run,
            resumed_at=pause.resumed_at,
        )

    def _forget_and_tidy(self, snapshot: Snapshot) -> None:
        self._preflights.mended.clear()
        if (listing := snapshot.listing) and not listing.problem:
            lost = [seen.container.run for seen in snapshot.assessments if any(fault.remedy for fault in seen.faults)]
            lost += [listing.own.run] if listing.own else []
            self._preflights.keep_only(lost, [container.run for container in listing.watched])
            if "restart" in (self._limits.mode, *(container.mode for container in listing.watched)):
                self._preflights.tidy(listing, snapshot.at)


def _notices(before: Report, after: Report) -> Iterator[Notice]:
    if (own := after.own) and (after.must_exit or (own.held and (not before.own or before.own.held is not own.held))):
        details = {"held": own.held.value} if own.held else {}
        yield Notice(text=f"staygpu has lost the GPU itself. {own.why}", level="warning", details=details)
    if after.pause != before.pause and (after.pause.until or before.pause.until):
        told = "Paused: staygpu only watches." if after.pause.until else "Resumed: staygpu may act again."
        yield Notice(text=after.pause.problem or told)
