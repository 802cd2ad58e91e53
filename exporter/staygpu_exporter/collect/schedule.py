"""When to probe a container, ask its API, and check its processes. All cost something, so each needs a reason."""

from collections.abc import Iterator

from staygpu_exporter.assess.exposure import hooked_nodes
from staygpu_exporter.backoff import pause_after
from staygpu_exporter.model.grant import CONTROL_NODE
from staygpu_exporter.model.job import Job, Wanted
from staygpu_exporter.model.work import Check, Role
from staygpu_exporter.observe.observations import SILENT_LOAD, Observations

GUARDED_SLOWDOWN = 20  # a guarded container is probed this many times less often
_LEAST_GAP = 1.0  # so that a flood of forged lines is no flood of probes
_UNSETTLED_GAP = 15.0
_API_IDLE_GAP = 60.0  # each poll adds a line to the server's log
_API_BUSY_GAP = 10.0
_CHECK_GAP, _CALM_CHECK_GAP = 4.0, 30.0


class Schedule:
    """For one run."""

    def __init__(self, observed: Observations) -> None:
        self._observed = observed
        self.running: set[Job] = set()  # until their readings arrive
        self.probed_at = self.polled_at = self.checked_at = 0.0
        self.upset_at = 0.0  # something happened that can take the GPU away

    def due(self, wanted: Wanted, now: float) -> set[Job]:
        container, due = self._observed.container, set()
        if not container.running:
            return set()
        if ((container.name, Job.PROBE) in wanted and now - self.probed_at >= 0.25) or self._probe_is_due(now):
            due.add(Job.PROBE)
        if not self.running & {Job.POLL, Job.SAMPLE}:
            if ((container.name, Job.POLL) in wanted and now - self.polled_at >= 1) or self._poll_is_due(now):
                due.add(Job.POLL)
            elif (container.name, Job.SAMPLE) in wanted:
                due.add(Job.SAMPLE)
        if self._check_is_due(now, is_wanted=(container.name, Job.CHECK) in wanted):
            due.add(Job.CHECK)
        return due - self.running

    def take_due(self, wanted: Wanted, now: float) -> list[Job]:
        self.running |= (jobs := self.due(wanted, now))
        self.probed_at = now if Job.PROBE in jobs else self.probed_at
        self.checked_at = now if Job.CHECK in jobs else self.checked_at
        return [job for job in Job if job in jobs]

    def options_of(self, job: Job, wanted: Wanted) -> dict[str, object]:
        observed = self._observed
        if job is Job.CHECK:
            return {"pid": next(iter(observed.work.parts)).pid, "checks": tuple(self._checks())}
        is_wanted = (observed.container.name, Job.PROBE) in wanted
        return {"every_node": is_wanted or self._needs_every_node()} if job is Job.PROBE else {}

    def _checks(self) -> Iterator[Check]:
        """/slots goes through llama-server's main loop. It also wakes a model, so it is asked only during a task."""
        observed, work, api = self._observed, self._observed.work, self._observed.container.engine.api
        has_a_task = observed.traffic.open_tasks > 0 and not observed.log_problem(work.at)
        for part in work.parts.values():
            process, is_idle = part.process, work.worked_at(part) < work.at or part.process.is_stopped
            path = "/slots" if has_a_task and process.model else "/health"
            if process.role is Role.RUNNER and is_idle:
                yield Check(process, path, needs_a_request=not part.failing_since)
            elif process.role is Role.SERVER and api and is_idle and (observed.served.failures or process.is_stopped):
                yield Check(process, api.health_path, needs_a_request=False)  # staygpu's own is waiting
            elif process.role is Role.SERVER and is_idle and path == "/slots":
                yield Check(process, path, needs_a_request=not part.failing_since)

    def _check_is_due(self, now: float, *, is_wanted: bool) -> bool:
        observed, work, waited = self._observed, self._observed.work, now - self.checked_at
        if not (work.parts and observed.container.engine.api and observed.settings.stuck_after and waited >= 1):
            return False
        if is_wanted or not self.checked_at:
            return True
        is_stopped = work.server and work.server.process.is_stopped
        if not (work.connections or work.is_in_doubt or observed.served.failures or is_stopped):
            return False
        if failing_since := max(part.failing_since for part in work.parts.values()):
            is_settled = now - failing_since > observed.settings.stuck_after + _CALM_CHECK_GAP
            return waited >= (_CALM_CHECK_GAP if is_settled else _CHECK_GAP)
        checks = [(check, work.parts[check.process.id]) for check in self._checks()]
        has_gone_still = any(work.worked_at(part) + observed.settings.interval > self.checked_at for _, part in checks)
        is_urgent = any(check.process.is_stopped or not check.needs_a_request for check, _ in checks)
        return waited >= (_CHECK_GAP if has_gone_still or is_urgent else _CALM_CHECK_GAP)

    def _needs_every_node(self) -> bool:
        """Whether a routine probe must open the cards. A loss usually takes the control nodes too, which suffice."""
        probe, grant = self._observed.access.probe, self._observed.container.grant
        if probe is None or not probe.opens or self._observed.log.suspected_at > probe.at:
            return True
        unnamed = (hooked_nodes(grant, probe) or frozenset()) - grant.named
        return bool(unnamed) and (CONTROL_NODE not in unnamed or bool(grant.cgroup_rules))

    def _probe_is_due(self, now: float) -> bool:
        observed, waited = self._observed, now - self.probed_at
        if not (observed.container.wants_gpu and observed.log.backlog_read and waited >= _LEAST_GAP):
            return False
        if observed.log.suspected_at > self.probed_at:
            return True
        if interval := observed.settings.probe_interval:
            is_open = observed.access.probe and not (observed.access.failed or observed.access.probe.is_unanswered)
            interval *= GUARDED_SLOWDOWN if observed.watchdog.guarded and is_open else 1
            return self.probed_at < max(self.upset_at, observed.changed_at) or waited >= interval
        return bool(observed.access.denied or observed.logged_loss) and waited >= _UNSETTLED_GAP

    def _poll_is_due(self, now: float) -> bool:
        observed, served, last_at = self._observed, self._observed.served, self.polled_at
        if not (observed.container.engine.api and observed.log.backlog_read and now - last_at >= _LEAST_GAP / 2):
            return False
        if last_at < max(observed.changed_at, observed.access.restored_at, observed.log.gap_at):
            return True
        # After a loss each request may bring the model's expiry forward, and its unload is the moment to act.
        after_a_request = _LEAST_GAP if observed.access.denied else _API_BUSY_GAP
        gaps = [after_a_request if observed.traffic.last_request_at > last_at else _API_IDLE_GAP]
        has_a_new_runner = any(now - each.started_at < _API_BUSY_GAP for each in observed.runners.all or ())
        if (observed.is_loading(now) and now - observed.log.load_line_at > SILENT_LOAD) or has_a_new_runner:
            gaps.append(SILENT_LOAD)
        if observed.awaits_its_listing(now):
            gaps.append(_LEAST_GAP)
        if (server := observed.work.server) and server.process.is_stopped and not served.failures:
            gaps.append(_LEAST_GAP)
        if observed.traffic.tally:  # no line of its log tells of a request
            gaps.append(2 * observed.settings.interval)
        if served.failures:
            gaps.append(pause_after(served.failures, first=0.5, longest=30))
        # Past its expiry, a model is busy or about to go.
        lefts = (each.expires_at - last_at for each in served.models.values() if each.expires_at and not served.problem)
        gaps += (left + 0.5 if left > 0 else min(max(-left, 1), 15) for left in lefts)
        return now - last_at >= min(gaps)
