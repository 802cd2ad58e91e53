"""When the real loop restarts a container, and when it holds back."""

import json
import math
import re
from itertools import pairwise

import pytest

from staygpu.commands.status import status_lines
from staygpu.web.page import render_page
from staygpu_exporter.gpus.nvidia import nvml
from staygpu_exporter.gpus.nvidia.driver import NvidiaDriver
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import ContainerUpdated, HostReading
from staygpu_watchdog.policy.decision import Preflight
from staygpu_watchdog.store.pause import Pause, write_pause
from tests.loop.ollama import CARD, HOOK, RECORD, blob_of


@pytest.mark.parametrize("jump", [-86400, 0, 86400])
def test_setting_the_clock_after_resume_changes_nothing_about_not_cured(machine, watch, tmp_path, jump):
    box = machine.add(starts_lost=True)
    rig = watch(max_restarts=50, restart_backoff=0)
    rig.until(lambda: rig.held() == "not_cured")
    write_pause(tmp_path, Pause(resumed_at=machine.clock.now()), machine.clock)
    rig.until(lambda: box.starts == 4)
    machine.clock.booted_at += jump
    assert (rig.run(300).held(), box.starts) == ("not_cured", 5)


def test_preflights_leave_at_most_one_hung_nvml_child(machine, watch, monkeypatch):
    class Unkillable:
        def __init__(self):
            children.append(self)

        def ask(self, *_):
            raise TimeoutError

        def end(self):
            return False

    children = []
    monkeypatch.setattr(nvml, "ChildProcess", Unkillable)
    machine.read_anew = NvidiaDriver().read_anew
    machine.add(starts_lost=True)
    assert (watch(preflight="nvml").run(300).held(), len(children)) == ("preflight_failed", 1)


def lose_it_after_each_start(rig, box, seconds):
    """Gives the times of the restarts."""
    clock, starts = rig.machine.clock, {}
    end = clock.uptime + seconds
    while clock.uptime < end:
        started = starts.setdefault(box.starts, clock.uptime)
        if not box.lost and clock.uptime > started + 8:
            box.lost = True
            rig.machine.events.append(ContainerUpdated("box"))
        rig.step()
    return list(starts.values())[1:]


def test_two_relapses_hold_the_next_restart_for_ten_minutes_and_then_twice_as_long(machine, watch):
    box, rig = machine.add(), watch(max_restarts=50, restart_backoff=0)
    gaps = [later - earlier for earlier, later in pairwise(lose_it_after_each_start(rig, box, 2200))]
    assert [gap // 60 for gap in gaps] == [0, 10, 20]
    rig.start()
    assert (rig.run(30).held(), "Something runs `docker update`" in rig.container()["watchdog"]["why"]) == (
        "not_cured",
        False,
    )
    machine.events.append(ContainerUpdated("box"))
    assert "Something runs `docker update`" in rig.run(15).container()["watchdog"]["why"]


def test_a_relapse_window_of_0_holds_nothing(machine, watch):
    box, rig = machine.add(), watch(max_restarts=50, restart_backoff=0, relapse_window=0)
    assert len(lose_it_after_each_start(rig, box, 200)) > 5


def test_a_trial_that_fails_is_repeated_ever_less_often(machine, watch):
    machine.add(starts_lost=True)
    machine.trial = Preflight(False, "denied")
    watch().run(3600)
    assert 7 <= machine.trials <= 9


@pytest.mark.parametrize("hazard", ["trial", "--rm", "driver", "not_cured"])
@pytest.mark.parametrize("mode", ["restart", "paused"])
@pytest.mark.parametrize("fell", [False, True])
def test_no_surface_advises_a_restart_that_the_policy_holds_as_unsafe(
    machine, watch, lines, tmp_path, hazard, mode, fell
):
    box = machine.add(starts_lost=True, host_config=HOOK | {"AutoRemove": hazard == "--rm"})
    if hazard == "trial":
        machine.trial = Preflight(False, "it would not start")
    if hazard == "driver":
        machine.read = lambda _: HostReading(problem="mismatch", driver_fault=Cause.DRIVER_MISMATCH)
    rig = watch(restart_backoff=0).run(120)
    if mode == "paused":
        write_pause(tmp_path, Pause(math.inf), machine.clock)
    if fell:
        box.load()
    status = rig.run(30).status()
    assert rig.report.decisions["box"].hazard
    surfaces = [json.dumps(status), render_page(status), "\n".join(status_lines(status)), json.dumps(lines)]
    assert not [
        text
        for text in surfaces
        if re.search(
            r"(?<!not )restart (it|the container)\b|cures it|create the container with", " ".join(text.split()), re.I
        )
    ]


def test_where_nothing_speaks_against_a_restart_the_advice_has_its_command(machine, watch):
    machine.add(starts_lost=True)
    assert "`docker restart box`" in watch(mode="observe").container()["findings"][0]["advice"]


def test_a_load_whose_last_lines_never_come_is_settled_by_the_api_and_nvml(machine, watch):
    box, rig = machine.add(), watch(mode="observe")
    box.load()
    rig.run(30)
    box.lost = True
    box.load(pinned=True)
    del box.lines[-3:]
    assert (rig.run(30).container()["state"], rig.container()["models"][0]["placement"]) == ("fallback", "cpu")


@pytest.mark.parametrize(
    ("context", "default", "sent"),
    [
        (1536, 4096, 1536),
        (4096, 4096, None),
        (4096, 32768, 4096),
        (8192, 32768, None),
        (8192, None, None),
        (1536, None, 1536),
    ],
)
def test_from_ollama_0_30_a_reload_names_the_context_only_if_it_is_not_the_automatic_one(
    machine, watch, context, default, sent
):
    told = [f'{RECORD}"vram-based default context" default_num_ctx={default}'] if default else []
    box, rig = machine.add(version="0.32.15", discovery=(CARD, *told)), watch(at_risk_quiet=0)
    box.load(context=context, pinned=True)
    box.lost = True
    rig.until(lambda: rig.value("recoveries_total", outcome="success"))
    assert (box.posted[-1].get("options", {}).get("num_ctx"), box.models["tiny"].pinned) == (sent, True)


def test_a_request_that_begins_just_before_a_wait_runs_out_is_not_cut(machine, watch):
    box = machine.add()
    box.load()
    rig = watch(at_risk_quiet=100)
    box.lost = True
    rig.until(lambda: rig.held() == "busy")
    due = rig.report.decisions["box"].until
    rig.until(lambda: machine.clock.now() > due - 1)
    assert (rig.snapshot.assessments[0].activity.quiet, box.starts) == (True, 1)
    box.busy, rig.hanging = 1, {"sample"}  # the measurement that will show it is still under way
    rig.run(2)
    rig.hanging = set()
    assert (rig.run(10).held(), box.starts) == ("busy", 1)
    box.busy = 0
    rig.until(lambda: box.starts == 2)


@pytest.mark.parametrize("was_listed", [True, False])
def test_a_request_may_be_waiting_after_any_unload(machine, watch, was_listed):
    box = machine.add(busy=True, keep_alive=0)
    if was_listed:
        box.load()
    rig = watch(at_risk_quiet=0)
    box.lost = True
    rig.until(lambda: rig.held() == "busy")
    box.load()
    box.models, box.busy, left_at = {}, False, machine.clock.now()
    rig.until(lambda: box.starts == 2)
    assert 5 < machine.clock.now() - left_at < 15


def test_and_after_a_failed_load_whose_model_is_still_listed(machine, watch):
    box = machine.add(busy=True)
    box.load()
    rig = watch(at_risk_quiet=0)
    box.lost = True
    rig.until(lambda: rig.held() == "busy")
    box.print(
        f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of("tiny")}"',
        f'{RECORD}"error loading llama server" error="unable to allocate CUDA0 buffer"',
    )
    box.busy, failed_at = False, machine.clock.now()
    rig.until(lambda: box.starts == 2)
    assert 5 < machine.clock.now() - failed_at < 15


def test_one_wait_is_one_line_of_the_log(machine, watch, lines):
    box = machine.add(busy=True)
    box.lost = True
    rig = watch()
    for _ in range(3):
        box.busy = False
        rig.until(lambda: rig.snapshot.assessments[0].activity.quiet)
        box.busy = True
        rig.run(60)
    assert ([line["held"] for line in lines if "held" in line], box.starts) == (["busy"], 1)
