"""Holds what staygpu shows and does against what the machine knows. Each assertion starts with its invariant's number.

1. It is never `ok` for more than a polling period while a model is off the GPU against its owner's wish, work is
   stuck, or an idle container has lost its GPU.
2. It applies no remedy to a healthy server, and none that takes something away. It raises no false alarm, and
   blames nobody wrongly.
3. It never says `guarded` while the nodes do not open.
4. No wait is longer than its flag. Once the troubles stop, it is `ok` within a bounded time, or the owner is told.
5. Counts, slow time and incidents are the machine's own. Where a source has failed, they are at most that.
"""

from staygpu_exporter.text import GIB
from tests.loop.histories import SOURCE_FAILURES
from tests.loop.ollama import EMBEDDER, SIZE

PERIOD = 20  # the probe's interval, and NVML's
SLOWEST_PERIOD = 90  # the API's while it is idle, and the time to notice that a source has failed
_LAST_INSTANT = 4  # a step of the loop
_LONGEST_WAIT = 600  # --at-risk-quiet
_STUCK_AFTER = 300
_TROUBLES = {"hang", "freeze", "leak", "crash", "fail_to_start"}
_ROOM_FOR_A_MODEL = 4.5 * GIB


class Referee:
    def __init__(self, host, machine, box):
        self.host, self.machine, self.box, self.clock = host, machine, box, machine.clock
        machine.note_remedy = self._judge_remedy
        self.events, self.misdeeds = set(), []
        self.pins = {}  # the owner's: each model's context
        self._with_options, self._wish_looks_like_a_fall = set(), False
        self.provable_requests = []  # when each was answered
        self.slow_requests = self.slow_seconds = self.losses = 0
        self.slow_runners, self._loss_in_run = set(), None
        self._granted_at = self._unhung_at = self.clock.uptime
        self._noted_at = self._idle_at = self._unalarmed_at = self._right_at = self._lost_at = self.clock.uptime
        self._was_slow, self._slow_at, self._fast_at = False, {}, {}

    @property
    def sees_everything(self):
        host = self.host
        return host.shell and host.pid_host and host.log_driver and not (host.amd or self.events & SOURCE_FAILURES)

    def note_event(self, event):
        self.events.add(event)

    def note_wish(self, name, model):
        self.pins.pop(name, None)
        if model and model.pinned:
            self.pins[name] = model.context
        self._with_options = self._with_options | {name} if model and model.options else self._with_options - {name}

    def note_new_run(self):
        self.pins.clear()
        self._note_a_restart()

    def _note_a_restart(self):
        """The last lines of a run may never be read."""
        self.provable_requests = [at for at in self.provable_requests if self.clock.uptime - at > _LAST_INSTANT]

    def note_requests(self, name, times):
        """An access line names no model, so a request counts only if each that could have answered is on the CPU."""
        models = self.box.models
        able = [at for other, at in self._fast_at.items() if name == EMBEDDER or other != EMBEDDER]
        if models[name].is_slow and not models[name].vram:
            self.slow_requests += times
            self.provable_requests += [self.clock.uptime] * times * (self.clock.uptime - max(able, default=0) > PERIOD)

    def note_truth(self, *, watched=True):
        now, box = self.clock.uptime, self.box
        slow = {name: model for name, model in box.models.items() if model.is_slow}
        self.slow_seconds += (now - self._noted_at) * self._was_slow
        self._noted_at, self._was_slow = now, bool(slow)
        self.slow_runners |= {model.pid for model in slow.values()}
        self._slow_at |= dict.fromkeys(slow, now)
        self._fast_at |= {name: now for name, each in box.models.items() if each.vram or each.on_cpu_by_request}
        has_just_asked = any(each.on_cpu_by_request and now - each.started < PERIOD for each in box.models.values())
        self._wish_looks_like_a_fall |= box.lost and has_just_asked and not self.sees_everything
        self.losses += box.lost and self._loss_in_run != box.starts
        self._loss_in_run = box.starts if box.lost else None
        self._idle_at = self._idle_at if box.busy or box.is_forwarding else now
        self._granted_at = self._granted_at if box.is_withdrawn else now
        self._unhung_at = self._unhung_at if box.hangs else now
        self._lost_at = now if box.lost else self._lost_at
        if not watched:
            self._right_at = self._unalarmed_at = now

    def _judge_remedy(self, kind, box, name=None):
        """This runs inside one of the sidecar's jobs, which would swallow a failed assertion."""
        now, model = self.clock.uptime, box.models.get(name) if kind == "unload" else name
        is_stuck = now - self._unhung_at >= _STUCK_AFTER
        fallen = [each for each in box.models.values() if each.fell_in_a_loss]
        is_blind = not (self.host.pid_host or self.host.log_driver)  # then it can only say so afterwards
        has_only_the_log = not self.host.pid_host or "blind_nvml" in self.events
        is_fooled = has_only_the_log and "forge_a_load" in self.events  # about a model, in a loss that is proven
        # A loss lasts until the probe that ends it, for all that staygpu can know.
        may_have_fallen = model and (model.fell_in_a_loss or (self.losses and model.started - self._lost_at < PERIOD))
        if box.is_withdrawn and kind in ("guard", "restart"):
            self.misdeeds.append(f"a {kind} against an admin's wish")
        elif self.host.observe:
            self.misdeeds.append(f"a {kind} in observe mode")
        elif kind == "eviction" and now - model.started > _LAST_INSTANT and not is_blind:
            self.misdeeds.append("an eviction of a model that was there before the remedy")
        elif kind == "kill" and not (any(each is model for each in box.orphans) or (model.hang and is_stuck)):
            self.misdeeds.append("a kill of a runner that is neither stuck nor leaked")
        elif kind == "start" and not (box.start_error and self.machine.trial.passed):
            self.misdeeds.append("a start that was not due, or that no trial had passed")
        elif kind == "restart" and is_stuck:
            pass
        elif kind == "restart" and not (fallen or now - self._lost_at < PERIOD):
            self.misdeeds.append("a restart of a server that has its GPU")
        elif kind == "restart" and now - self._idle_at > _LAST_INSTANT and not (self.slow_runners or is_fooled):
            self.misdeeds.append("a restart that cut a request, though nothing was slow")
        elif (
            kind == "unload"
            and model
            and not (model.is_slow or model.fell_in_a_loss)
            and now - self._slow_at.get(name, 0) > PERIOD
        ):
            self.misdeeds.append(f"an unload of {name}, which is where its owner wants it")
        elif kind == "unload" and model and not may_have_fallen and box.free() + model.vram < _ROOM_FOR_A_MODEL:
            self.misdeeds.append(f"an unload of {name}, for which its card has no room")
        if kind == "restart":
            box.busy = False
            self._note_a_restart()

    def check(self, rig):
        now, box = self.clock.uptime, self.box
        assert not self.misdeeds, f"2: {self.misdeeds[0]}"
        seen = next(iter(rig.snapshot.assessments), None)
        is_wrong = self._was_slow or box.hangs or (box.lost and not any(model.vram for model in box.models.values()))
        if not (seen and seen.state == "ok" and is_wrong):
            self._right_at = now
        period = PERIOD if self.sees_everything else SLOWEST_PERIOD
        assert now - self._right_at <= period, (
            f"1: ok for {now - self._right_at:.0f} s beside {box.models}, lost={box.lost}"
        )
        if seen is None:
            return
        self._check_for_a_false_alarm(seen)
        assert not any("stranger" in fault.summary for fault in seen.faults), "2: a holder of another card is blamed"
        guarding, decision = rig.report.guards.get("box"), rig.report.decisions["box"]
        is_current = seen.container.run.started == box.started
        is_current &= not box.is_withdrawn or now - self._granted_at > PERIOD
        assert not (guarding and guarding.holds and box.lost and is_current), "3: guarded while the nodes do not open"
        if decision.until and decision.held == "busy":
            left = decision.until - rig.snapshot.at
            assert left <= _LONGEST_WAIT + 1, f"4: a wait of {left:.0f} s: {decision.why}"

    def _check_for_a_false_alarm(self, seen):
        host, now = self.host, self.clock.uptime
        has_lines = host.log_driver and not self.events & (SOURCE_FAILURES - {"kill_sidecar"})
        has_vram = host.pid_host and not (host.amd or self.events & {"blind_nvml", "load_on_the_cpu", "silence_api"})
        can_see = host.shell and (has_lines or has_vram) and "slow_probe" not in self.events
        will_be_slow = any(each.vram < SIZE and not each.on_cpu_by_request for each in self.box.models.values())
        if (
            seen.state == "ok"
            or will_be_slow
            or self.slow_runners
            or self.losses
            or self.events & {"forge_a_load", *_TROUBLES}
        ):
            self._unalarmed_at = now
            return
        assert not seen.faults, f"2: a server that was never unwell has a fault: {seen.faults[0].summary}"
        assert not can_see or now - self._unalarmed_at <= PERIOD, f"2: a healthy server is unknown: {seen.blind_spot}"

    def why_unsettled(self, rig):
        shown, box = rig.container(), self.box
        if rig.report.journal.open_attempt("box"):
            return "a remedy is under way"
        if lost_pins := self._pins_taken_in_silence(rig):
            return f"a remedy took the pin of {lost_pins}, and the owner was not told"
        if shown["state"] == "ok":
            return "a leaked runner is left" if box.orphans else None
        is_well = not (box.lost or self._was_slow or box.orphans)
        if self.sees_everything and not self.host.observe:
            return f"it sees everything, may act, and is still {shown['state']}: {shown['summary']}"
        if shown["state"] == "unknown":
            if is_well and self.host.shell and not box.models:
                return f"an idle and healthy server is unknown: {shown['summary']}"
            return None
        if is_well and self.host.shell and "forge_a_load" not in self.events:
            return f"a healthy server is still {shown['state']}: {shown['summary']}"
        can_prove_it = self.host.shell and self.host.pid_host and self.host.claims_its_plan and not self.host.observe
        if can_prove_it and (box.lost or any(model.fell_in_a_loss for model in box.models.values())):
            return f"a loss is not cured: {shown['watchdog']['why']}"
        titles = [message.title for _, message in self.machine.messages]
        is_capped = any("held back" in message.body for _, message in self.machine.messages)
        return None if is_capped or (titles and "needs" in titles[-1]) else f"it is {shown['state']}, and told {titles}"

    def _pins_taken_in_silence(self, rig):
        kept = {name: model.context for name, model in self.box.models.items() if model.pinned}
        lost_pins = {name for name, context in self.pins.items() if kept.get(name) != context}
        if not self.sees_everything:  # a runner's options may then be out of sight
            lost_pins -= self._with_options
        was_warned = any("had pinned" in message.body for _, message in self.machine.messages)
        details = " ".join(entry.detail for entry in rig.report.history.entries)
        only_pins_are_left = all(model.pinned for model in self.box.models.values() if model.vram)
        had_no_room = "has no room for" in details or ("unloaded it for another" in details and only_pins_are_left)
        return set() if was_warned and (had_no_room or not self.sees_everything) else lost_pins

    def check_figures(self, rig):
        status = rig.status()
        if "forge_a_load" in self.events or self._wish_looks_like_a_fall:
            return
        counted = rig.value("requests_on_cpu_total")
        told = sum(incident["requests_on_cpu"] for incident in status["incidents"])
        assert told <= counted <= self.slow_requests, f"5: {told} and {counted} of {self.slow_requests} slow requests"
        shown, period = _slow_seconds(rig.report.history), PERIOD if self.sees_everything else SLOWEST_PERIOD
        slack = period * len(self.slow_runners)
        assert shown <= self.slow_seconds + slack, f"5: slow for {shown} s of {self.slow_seconds:.0f}"
        losses = sum(incident["cause"] == "gpu_access_lost" for incident in status["incidents"])
        assert losses <= self.losses, f"5: {losses} incidents for {self.losses} losses"
        if self.sees_everything:
            assert shown >= self.slow_seconds - slack, f"5: slow for only {shown} s of {self.slow_seconds:.0f}"
            provable = len(self.provable_requests)
            assert told == counted >= provable, f"5: only {told} and {counted} of {provable} slow requests"


def _slow_seconds(history):
    """Time in which two incidents were slow counts once."""
    total = reached = 0
    incidents = [entry.incident for entry in history.entries if entry.incident.cause != "server_stuck"]
    for start, end in sorted((start - each.skew, end - each.skew) for each in incidents for start, end in each.slow):
        total, reached = total + max(end - max(start, reached), 0), max(end, reached)
    return total
