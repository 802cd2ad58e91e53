"""Plays a history on a Machine beside the real loop, and hands each moment to the referee.

A step of a history is a wait in seconds, the name of a method below, and its arguments.
"""

from functools import partial

from staygpu_exporter.text import GIB
from staygpu_watchdog.policy.decision import Preflight
from tests.loop.histories import SOURCE_FAILURES
from tests.loop.machine import Machine
from tests.loop.ollama import FIRST_CARD_ONLY, ROCM
from tests.loop.referee import Referee
from tests.loop.rig import Rig

HOUR = 3600
_LOAD_TAKES = 4
_HANG_LASTS = 1200
_CALM_AFTER, _CALM_STEP = 45, 7.5  # while nothing happens, the loop is woken late, which saves most of the steps
_SETTLES_WITHIN = 2 * HOUR  # a spent budget takes one of them


class Simulation:
    def __init__(self, host, directory):
        self.host, self.machine = host, Machine()
        machine = self.machine
        machine.guard, machine.pid_host = machine.systemd if host.guard else None, host.pid_host
        machine.second_card = 23 * GIB if host.second_card else None
        self.box = machine.add(
            **ROCM if host.amd else {"host_config": FIRST_CARD_ONLY},
            **{"room": 24 * GIB} if host.amd else {},
            has_shell=host.shell,
            log_driver=host.log_driver,
            claims_its_plan=host.claims_its_plan,
            keep_alive=300,
        )
        self.clock, self.referee = machine.clock, Referee(host, machine, self.box)
        self._stirred_at = self.clock.uptime
        self._options = {}  # that each model's client sends
        self._timers = {}  # by what each is for: an uptime, and what happens then
        self.rig = Rig(machine, directory, notify=["phone"], mode="observe" if host.observe else "restart")

    def play(self, history):
        began = self.clock.uptime
        self._run(20)
        for wait, event, *arguments in history:
            self._run(wait)
            self._stirred_at = self.clock.uptime
            if event in SOURCE_FAILURES or event == "hold" or not (self.box.hangs or self.box.finished):
                self.referee.note_event(event)
                getattr(self, event)(*arguments)
            self.referee.note_truth()
        while self._timers or self.clock.uptime < began + HOUR:
            self._run(max([began + HOUR, *(at for at, _ in self._timers.values())]) - self.clock.uptime + 1)
        self.hold(0)
        if self.box.is_withdrawn:
            self.restart()
        deadline = self.clock.uptime + _SETTLES_WITHIN
        self._run(120)
        while (problem := self.referee.why_unsettled(self.rig)) and self.clock.uptime < deadline:
            self._run(120)
        assert not problem, f"4: {problem}"
        self.referee.check_figures(self.rig)

    def _run(self, seconds, *, watched=True):
        end = self.clock.uptime + seconds
        while self.clock.uptime < end:
            is_calm = self.clock.uptime - self._stirred_at > _CALM_AFTER and end - self.clock.uptime > _CALM_STEP
            self.rig.step(_CALM_STEP * (is_calm and not self.rig.report.wanted)) if watched else self.clock.sleep(1)
            self._tick()
            self.referee.note_truth(watched=watched)
            if watched:
                self.referee.check(self.rig)

    def _tick(self):
        now, box = self.clock.uptime, self.box
        for key in [key for key, (at, _) in self._timers.items() if at <= now]:
            self._stirred_at = now
            self._timers.pop(key)[1]()
        for name, model in list(box.models.items()):
            if model.expires <= now and not (model.pinned or box.busy or model.last_lines or box.hangs):
                del box.models[name]

    def _for_a_while(self, thing, attribute, value, seconds):
        setattr(thing, attribute, value)
        self._timers[attribute] = self.clock.uptime + seconds, partial(setattr, thing, attribute, not value)

    def load(self, name, pinned, requests=1, *, is_a_wish=True, **options):
        """A request that needs a new runner waits for running requests and loads, so here it is left out."""
        box = self.box
        if box.busy or any(model.last_lines for model in box.models.values()):
            return
        box.models.pop(name, None)
        for evicted in () if box.lost or options.get("num_gpu") == 0 else box.make_room():
            self.referee.note_wish(evicted, None)
        box.begin_load(name, context=1536, pinned=pinned, **options)
        if is_a_wish:
            self._options[name] = options
            self.referee.note_wish(name, box.models[name])
        loading = box.models[name]

        def end():
            if box.models.get(name) is loading:
                if loading.last_lines:
                    box.end_load(name)
                self.ask(name, requests)

        self._timers["load"] = self.clock.uptime + _LOAD_TAKES, end

    def pin_with_options(self, name, options):
        self.load(name, True, **options)

    def load_on_the_cpu(self, name):
        """During a loss, no reading tells this from a fall once its lines are gone."""
        if not self.box.lost:
            self.load(name, False, num_gpu=0)

    def ask(self, name, times):
        if name not in self.box.models:
            self.load(name, False, requests=times)
        elif not self.box.fits(name, 1536, self._options.get(name, {})):  # only a remedy can have caused that
            self.load(name, False, times, is_a_wish=False, **self._options[name])
        elif not self.box.models[name].last_lines:
            self.box.answer(name, times)
            self.referee.note_requests(name, times)

    def work(self, seconds):
        if self.box.models:
            self._for_a_while(self.box, "busy", True, seconds)

    def forward(self, seconds):
        self._for_a_while(self.box, "is_forwarding", True, seconds)

    def unload(self, name):
        if name in self.box.models and not (self.box.busy or self.box.models[name].last_lines):
            del self.box.models[name]
            self.referee.note_wish(name, None)

    def lose(self):
        self.box.lost = not (self.box.guarded or self.host.amd)

    def fall(self, name, pinned):
        """A loss just after a start, before the guard has had its turn, and a load."""
        if self.box.guarded:
            self.restart()
        self.lose()
        self.load(name, pinned)

    def regain(self):
        self.box.lost = self.box.is_withdrawn

    def withdraw(self):
        """An admin takes the card off systemd's list."""
        if self.box.guarded:
            self.box.guarded, self.box.lost, self.box.is_withdrawn = False, True, True

    def hold(self, gib):
        """A neighbour takes as much of that as is free."""
        self.machine.held = min(int(gib * GIB), self.machine.held + self.machine.free())
        if self.host.amd:  # there it is the AMD card that is taken, and NVIDIA's stays empty
            self.machine.held, self.box.room = 0, int((24 - gib) * GIB)

    def crowd_out(self, name, pinned, gib_left):
        self.unload(name)
        self.hold(max(self.machine.free() + self.machine.held - gib_left * GIB, 0) / GIB)
        self.load(name, pinned)

    def restart(self):
        self.box.start()
        self.box.busy = False
        self.referee.note_new_run()

    def _is_at_rest(self):
        box = self.box
        return self.host.pid_host and not (box.busy or box.is_forwarding or "load" in self._timers)

    def hang(self, name, how):
        """Until it is cured, or for 20 minutes, the server's other events are left out."""
        if name in self.box.models and self._is_at_rest() and (self.host.shell or how == "stopped"):
            (model := self.box.models[name]).hang = how
            self._timers["hang"] = self.clock.uptime + _HANG_LASTS, partial(setattr, model, "hang", None)

    def freeze(self):
        if self._is_at_rest():
            self._for_a_while(self.box, "is_frozen", True, _HANG_LASTS)

    def leak(self):
        if self._is_at_rest():
            self.box.lose_the_server()
            self.referee.note_new_run()

    def crash(self):
        self.box.end(2)
        self.restart()

    def fail_to_start(self, seconds):
        """As after a boot with a late driver. If staygpu does not start it, its owner does in the end."""

        def mend():
            self.machine.trial = passing
            self._timers["owner"] = self.clock.uptime + _HANG_LASTS, lambda: self.box.finished and self.restart()

        passing, self.machine.trial = Preflight(True, "a trial started"), Preflight(False, "no driver")
        self.box.end(0, "kill")
        self.box.start_error = "nvidia-container-cli: initialization error"
        self.box.lost = self.box.busy = self.box.is_forwarding = False
        self.referee.note_new_run()
        self._timers["driver"] = self.clock.uptime + seconds, mend

    def rotate_log(self):
        self.box.lines.clear()

    def break_log(self, seconds):
        self._for_a_while(self.box, "log_is_broken", True, seconds)

    def stall_log(self, seconds):
        self._for_a_while(self.box, "log_is_stalled", True, seconds)

    def forge_a_load(self, name):
        self.box.forge_a_load(name)

    def silence_api(self, seconds):
        self._for_a_while(self.box, "api_is_silent", True, seconds)

    def slow_probe(self, seconds):
        self._for_a_while(self.box, "probe_is_slow", True, seconds)

    def blind_nvml(self, seconds):
        self._for_a_while(self.machine, "nvml_lists_processes", False, seconds)

    def set_clock(self, seconds):
        self.clock.booted_at += seconds

    def kill_sidecar(self, seconds):
        self._run(seconds, watched=False)
        self._stirred_at = self.clock.uptime
        self.rig.start()
