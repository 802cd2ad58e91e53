"""The guard and the move back, in the real loop."""

import math

import pytest

from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.text import GIB
from staygpu_watchdog.remedies.guard.devices import BusError, CannotGuardError
from staygpu_watchdog.store.pause import Pause, write_pause
from tests.loop.ollama import NO_CARD, NO_CONTEXT, Loaded

BACK = Loaded(vram=4 * GIB, claimed=4 * GIB, context=1536, pinned=True)


@pytest.fixture(autouse=True)
def _with_systemd(machine):
    machine.guard = machine.systemd


def fallen(machine, **options):
    box = machine.add(**options)
    machine.clock.sleep(60)
    box.lost = True
    box.load(context=1536, pinned=True)
    return box


def remedies(rig, outcome="success"):
    return [rig.value("remedies_total", remedy=name, outcome=outcome) for name in ("guard", "move_back", "restart")]


def test_each_run_is_guarded_and_then_probed_seldom(machine, watch):
    box, rig = machine.add(), watch()
    probes = box.probes
    rig.run(900)
    assert (box.guarded, rig.value("container_guarded"), box.probes - probes) == (True, 1, 3)
    box.start()
    rig.until(lambda: box.guarded, within=5)


def test_a_model_that_fell_is_moved_back_as_it_was_and_that_is_one_incident(machine, watch):
    box, rig = fallen(machine), watch()
    assert (box.starts, box.models["tiny"], remedies(rig)) == (1, BACK, [1, 1, 0])
    assert (rig.container()["state"], [each["cause"] for each in rig.status()["incidents"]]) == (
        "ok",
        ["gpu_access_lost"],
    )


def test_requests_that_never_end_bring_the_restart_at_the_drain_timeout_and_the_pin_survives(machine, watch):
    box = fallen(machine)
    box.busy = True
    rig = watch().run(80)
    assert (box.starts, rig.container()["state"]) == (1, "fallback")
    rig.until(lambda: remedies(rig)[2], within=60)
    assert (box.starts, box.models["tiny"], remedies(rig, "failure")) == (2, BACK, [0, 1, 0])


def test_a_move_that_lands_on_the_cpu_for_want_of_vram_is_reported_and_restarts_nothing(machine, watch):
    box = fallen(machine)
    machine.held = 24 * GIB
    rig = watch().run(900)
    assert [fault["cause"] for fault in rig.container()["findings"]] == ["vram_exhausted"]
    assert (box.starts, remedies(rig, "failure")) == (1, [0, 1, 0])


@pytest.mark.parametrize("steps", range(0, 24, 2))
def test_a_sidecar_that_is_killed_at_any_step_finishes_the_move(machine, rig_of, steps):
    box = fallen(machine)
    rig = rig_of()
    rig.until(lambda: box.guarded)
    for _ in range(steps):
        rig.step()
    rig.start()
    assert (rig.run(60).container()["state"], box.starts, box.models["tiny"]) == ("ok", 1, BACK)


@pytest.mark.parametrize("how", ["observe", "label", "pause"])
def test_observe_and_pause_stop_the_guard(machine, watch, tmp_path, how):
    box = fallen(machine, labels={"staygpu.mode": "observe"} if how == "label" else {})
    if how == "pause":
        write_pause(tmp_path, Pause(math.inf), machine.clock)
    rig = watch(mode="observe" if how == "observe" else "restart").run(300)
    assert (box.guarded, box.starts, rig.value("container_guarded")) == (False, 1, 0)
    if how == "pause":
        write_pause(tmp_path, Pause(), machine.clock)
        assert (rig.run(30).container()["state"], box.starts) == ("ok", 1)


def test_a_pause_in_the_middle_of_a_move_puts_the_pin_back(machine, watch, tmp_path):
    box = fallen(machine)
    box.busy = True
    rig = watch()
    assert not box.models["tiny"].pinned
    write_pause(tmp_path, Pause(math.inf), machine.clock)
    rig.run(300)
    assert (box.models["tiny"].pinned, box.starts) == (True, 1)


@pytest.mark.parametrize("error", [CannotGuardError("no scope"), SourceError("it hung up"), ZeroDivisionError()])
def test_where_the_guard_cannot_work_the_restart_follows(machine, watch, error):
    def refuse(*_, **__):
        raise error

    machine.guard = refuse
    box, rig = fallen(machine), watch()
    assert (box.starts, box.models["tiny"]) == (2, BACK)
    assert rig.container()["guard"].startswith("Not guarded: ")


def test_a_guard_that_does_not_help_is_a_failure_and_the_restart_follows(machine, watch):
    box = fallen(machine)
    machine.guard = lambda *_, apply: True
    rig = watch()
    assert (box.starts, remedies(rig, "failure")) == (2, [1, 0, 0])


def test_a_server_that_searched_for_gpus_while_it_was_denied_needs_the_restart(machine, watch):
    box = machine.add(discovery=(NO_CONTEXT, NO_CARD))
    machine.clock.sleep(60)
    box.lost, box.discovery = True, machine.add("other").discovery
    assert (watch().container()["state"], box.starts) == ("ok", 2)


@pytest.mark.parametrize(("labels", "starts"), [({}, 1), ({"staygpu.mode": "restart"}, 2)])
def test_another_program_is_restarted_only_by_its_label_and_once_it_is_quiet(machine, watch, labels, starts):
    machine.guard = None
    box = machine.add(image="jellyfin/jellyfin", labels=labels, discovery=(), busy=True)
    rig = watch()
    box.lost = True
    seen = rig.run(900).container()
    assert (box.starts, seen["state"], "model" in seen["summary"]) == (1, "at_risk", False)
    box.busy = False
    assert (rig.run(15) and box.starts, rig.run(60) and box.starts) == (1, starts)


def test_one_error_of_the_bus_brings_a_retry_and_no_restart(machine, watch):
    def flaky(*arguments, apply):
        machine.guard_errors -= 1
        if machine.guard_errors >= 0:
            raise BusError("timed out")
        return machine.systemd(*arguments, apply=apply)

    machine.guard, machine.guard_errors, box = flaky, 2, fallen(machine)
    watch()
    assert (box.starts, box.models["tiny"]) == (1, BACK)


def test_a_pinned_model_whose_first_load_fails_is_loaded_again(machine, watch):
    def load(*arguments, **options):
        del box.load
        raise SourceError("503")

    box = fallen(machine)
    box.load = load
    watch()
    assert (box.starts, box.models["tiny"]) == (1, BACK)


def test_a_new_sidecar_does_not_call_a_fallen_model_well_while_nvml_is_slow(machine, rig_of, lines):
    box, rig = fallen(machine), rig_of()
    rig.until(lambda: box.guarded)
    rig.hanging = {"host"}
    rig.start()
    assert (rig.run(5).container()["state"], [line for line in lines if line.get("state") == "ok"]) == ("unknown", [])
    rig.hanging = set()
    assert (rig.run(60).container()["state"], box.models["tiny"]) == ("ok", BACK)
