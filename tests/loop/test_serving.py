"""Hangs, leaks, deaths and faults of the host, in the real loop and with the default settings."""

import math

import pytest

from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import Cause
from staygpu_watchdog.policy.decision import Preflight
from staygpu_watchdog.store.pause import Pause, write_pause

STUCK_AFTER = 300
NO_DRIVER = "nvidia-container-cli: initialization error: nvml error: driver not loaded"


@pytest.fixture
def box(machine):
    (box := machine.add()).load(pinned=True, context=1024)
    return box


@pytest.fixture
def rig(box, watch):
    return watch(notify=["phone"])


def titles(machine):
    return [message.title.removeprefix("staygpu: ") for _, message in machine.messages]


def causes(rig):
    return [each["cause"] for each in rig.status()["incidents"]]


@pytest.mark.parametrize("hang", ["stopped", "silent"])
def test_a_hung_runner_is_never_ok_and_is_killed_after_the_limit_and_no_sooner(machine, box, rig, hang):
    box.models["tiny"].hang = hang
    assert rig.run(10).container()["state"] == "unknown"
    assert rig.run(STUCK_AFTER - 15).container()["kills"] == []
    assert rig.run(35).container()["state"] == "ok"
    assert (box.models["tiny"].pinned, box.models["tiny"].context) == (True, 1024)
    assert box.starts == 1
    assert titles(rig.run(600).machine) == ["box is well again"]
    assert "Killed the stuck runner" in machine.messages[0][1].body
    assert "lasted 5m" in machine.messages[0][1].body
    (incident,) = rig.status()["incidents"]
    assert incident["slow"][0][1] - incident["slow"][0][0] >= STUCK_AFTER


def test_it_is_not_ok_between_a_kill_and_the_reload(box, rig):
    box.models["tiny"].hang = "stopped"
    rig.until(lambda: rig.container()["kills"])
    while not rig.container()["kills"][0]["outcome"]:
        assert rig.container()["state"] != "ok"
        rig.step()


def test_a_stopped_runner_with_no_request_is_neither_ok_nor_killed(machine, box, rig):
    box.models["tiny"].hang, box.connections = "stopped", lambda: ""
    seen = rig.run(STUCK_AFTER + 60).container()
    assert seen["state"] == "unknown"
    assert "is stopped by a signal" in seen["summary"]
    assert seen["kills"] == []


def test_a_pin_that_a_waiting_request_has_cleared_comes_back(box, rig):
    model = box.models["tiny"]
    model.hang, model.pinned, model.expiry_text = "stopped", False, box.clock.stamp()
    rig.run(STUCK_AFTER + 40)
    assert box.models["tiny"].pinned


@pytest.mark.parametrize(("utilization", "is_killed"), [(0, True), (0.4, False), (None, False)])
def test_a_runner_that_spins_is_stuck_only_while_its_card_does_nothing(machine, box, rig, utilization, is_killed):
    machine.utilization, box.models["tiny"].hang = utilization, "spinning"
    assert bool(rig.run(STUCK_AFTER + 60).container()["kills"]) is is_killed


def test_a_short_limit_does_not_apply_to_a_runner_that_spins(machine, box, watch):
    rig = watch(stuck_after=15)
    machine.utilization, box.models["tiny"].hang = 0, "spinning"
    assert rig.run(200).container()["kills"] == []


@pytest.mark.parametrize("trouble", ["runner", "scheduler"])
def test_a_hang_that_no_check_shows_is_told_and_left_alone(machine, box, rig, trouble):
    box.models["tiny"].hang, box.holds_requests = ("answering", False) if trouble == "runner" else (None, True)
    seen = rig.run(1800).container()
    assert seen["state"] == "unknown"
    assert "That may be a hang" in seen["summary"]
    assert seen["kills"] == seen["attempts"] == []
    assert titles(machine) == ["box may hang"]


def test_a_connection_that_is_kept_open_after_its_answer_is_no_hang(box, rig):
    box.has_a_client = True
    box.print('[GIN] 2026/02/10 - 08:30:00 | 200 | 1s |      172.17.0.3 | GET      "/api/tags"')
    assert rig.run(1800).container()["state"] == "ok"


def test_a_suspend_of_the_host_does_not_count_as_waiting(machine, box, rig):
    box.models["tiny"].hang = "silent"
    rig.run(20)
    machine.clock.sleep(8 * 3600)
    rig.run(20)
    box.models["tiny"].hang = None
    assert rig.run(60).container()["state"] == "ok"
    assert causes(rig) == []


@pytest.mark.parametrize("obstacle", ["unkillable", "no shell", "no exec"])
def test_a_runner_that_cannot_be_killed_gets_a_restart(box, rig, obstacle):
    box.models["tiny"].hang, box.models["tiny"].is_unkillable = "stopped", obstacle == "unkillable"
    box.has_shell, box.exec_is_refused = obstacle != "no shell", obstacle == "no exec"
    rig.run(STUCK_AFTER + 90)
    assert box.starts == 2
    assert box.models["tiny"].pinned
    assert len(rig.container()["kills"]) == 1


def test_that_restart_lets_the_requests_of_other_models_finish(box, rig):
    box.load("other")
    box.models["tiny"].hang, box.models["tiny"].is_unkillable = "stopped", True
    assert rig.run(STUCK_AFTER + 90).held() == "busy"
    rig.run(120)
    assert (box.starts, set(box.models)) == (2, {"tiny", "other"})


def test_a_frozen_server_is_restarted_with_its_models(machine, box, rig):
    box.is_frozen = True
    assert rig.run(10).container()["state"] == "unknown"
    assert rig.run(STUCK_AFTER + 20).container()["state"] == "ok"
    assert box.models["tiny"].pinned
    assert titles(rig.run(100).machine) == ["box is well again"]


def test_an_api_that_the_network_hides_is_no_hang(box, rig):
    box.api_is_silent = True
    rig.run(1800)
    assert (box.starts, causes(rig)) == (1, [])


@pytest.mark.parametrize("veto", ["observe", "pause", "never"])
def test_no_kill_is_made_against_the_owners_wish(machine, box, watch, tmp_path, veto):
    if veto == "pause":
        write_pause(tmp_path, Pause(math.inf), machine.clock)
    rig = watch(**{"observe": {"mode": "observe"}, "never": {"stuck_after": 0}}.get(veto, {}))
    box.models["tiny"].hang = "stopped"
    assert rig.run(900).held() == {"observe": "observe_mode", "pause": "paused", "never": None}[veto]
    assert box.models["tiny"].hang


def test_kills_have_a_budget(box, watch):
    rig = watch(stuck_after=15)
    for _ in range(7):
        box.models["tiny"].hang = "stopped"
        rig.run(60)
    assert rig.value("remedies_total", remedy="kill_runner", outcome="success") == 6
    assert rig.held() == "budget"


def test_a_sidecar_that_is_killed_after_its_kill_still_loads_the_model_again(box, rig):
    box.models["tiny"].hang = "stopped"
    rig.until(lambda: not box.models)
    rig.start()
    rig.run(60)
    assert box.models["tiny"].pinned
    assert causes(rig) == ["server_stuck"]


def test_without_pid_host_a_hang_is_unknown_and_says_what_would_prove_it(machine, box, rig):
    machine.pid_host, box.is_frozen = False, True
    seen = rig.run(900).container()
    assert seen["state"] == "unknown"
    assert "needs `pid: host`" in seen["summary"]


def test_the_vram_of_a_leaked_runner_is_no_room_and_its_kill_lets_the_model_move_back(machine, box, rig):
    box.lose_the_server()
    machine.held = machine.free()
    box.load()
    rig.run(STUCK_AFTER - 20)
    assert (rig.container()["moves"], rig.container()["models"][0]["placement"]) == ([], "cpu")
    machine.held -= 2**30
    rig.run(700)
    assert box.orphans == []
    assert rig.container()["state"] == "ok"
    assert [move["outcome"] for move in rig.container()["moves"]] == ["success"]


def test_a_leak_that_cannot_be_killed_says_why_and_restarts_nothing(box, rig):
    box.lose_the_server()
    box.exec_is_refused = True
    assert rig.run(900).held() == "not_cured"
    assert "does not allow POST" in rig.container()["watchdog"]["why"]
    assert box.starts == 1


def test_eight_crashes_are_one_incident_and_one_message_and_never_ok_in_between(machine, box, rig):
    for crash in range(8):
        box.print("panic: the disk is on fire")
        box.end(2)
        rig.run(1)
        box.start()
        assert rig.run(30).container()["state"] == ("ok" if crash < 2 else "degraded")
    assert rig.value("container_exits_total") == 8
    assert titles(machine) == ["box needs you"]
    rig.run(900)
    assert causes(rig) == ["server_exited"]
    assert rig.container()["state"] == "ok"


def test_a_last_complaint_is_shown_but_neither_sent_nor_stored(machine, box, rig):
    box.print("Error: listen tcp 0.0.0.0:11434: bind: address already in use")
    box.end(1)
    rig.run(120)
    assert "exit code 1, and stays down" in machine.messages[0][1].body
    assert rig.container()["findings"][0]["evidence"].startswith("Error: listen tcp")
    assert "listen tcp" not in machine.messages[0][1].body + (rig.directory / "history.json").read_text()


@pytest.mark.parametrize(("code", "events"), [(0, ()), (143, ()), (137, ("kill",))])
def test_an_end_that_was_asked_for_sends_nothing(machine, box, rig, code, events):
    box.end(code, *events)
    assert rig.run(900).container()["summary"] == "Not running."
    assert machine.messages == []


def test_a_start_that_fails_again_waits_for_its_budget(machine, box, watch):
    box.stop()
    box.start_error = NO_DRIVER

    def fail(_container):
        raise SourceError(NO_DRIVER)

    machine.start = fail
    rig = watch().run(1800)
    assert rig.value("remedies_total", remedy="start", outcome="failure") == 3
    assert rig.held() == "budget"


def test_a_start_waits_for_its_trial_and_a_failure_for_another_reason_is_left_alone(machine, box, watch):
    other = machine.add("other")
    for server, error in ((box, NO_DRIVER), (other, "port is already allocated")):
        server.stop()
        server.start_error = error
    machine.trial = Preflight(False, "the driver is not loaded")
    assert (rig := watch().run(600)).held() == "preflight_failed"
    machine.trial = Preflight(True, "a trial container opened the GPU")
    assert rig.run(900).container()["state"] == "ok"
    assert other.finished


def test_a_card_that_is_gone_is_one_message_with_that_fact_told_once(machine, box, watch):
    machine.add("other")
    rig = watch(notify=["phone"])
    problem = "the GPU has fallen off the bus; reboot the host"
    machine.host_trouble = {"gpus": (), "problem": problem, "driver_fault": Cause.DRIVER_FAULT, "needs_a_reboot": True}
    rig.run(900)
    ((_, message),) = machine.messages
    assert message.body.count("fallen off the bus") == 1
    assert "box and other: " in message.body
    assert "suspend" not in message.body
    assert rig.value("host_fault_active", cause="driver_fault") == 1


def test_an_xid_is_a_fault_of_its_own_cards_containers_until_the_host_reboots(machine, box, watch):
    machine.second_card = 0
    machine.add("other", host_config={"DeviceRequests": [{"DeviceIDs": ["1"], "Capabilities": [["gpu"]]}]})
    rig = watch()
    machine.xids = [("GPU-1", 31), ("GPU-1", 79)]
    assert [each["state"] for each in rig.run(10).status()["containers"]] == ["degraded", "ok"]
    rig.start()
    assert rig.run(60).container()["state"] == "degraded"
    machine.clock.boot_id = "another"
    rig.start()
    assert rig.run(60).container()["state"] == "ok"


def test_a_runtime_that_is_away_is_told_once_and_stops_the_heartbeat(machine, box, watch):
    beats = []
    rig = watch(notify=["phone"], heartbeat=lambda: beats.append(machine.clock.uptime)).run(550)
    assert len(beats) == 10

    def fail():
        raise SourceError("Docker has no socket")

    machine.containers = fail
    rig.run(120)
    beats.clear()
    rig.start()
    rig.run(900)
    assert (titles(machine), beats) == (["the container runtime cannot be reached"], [])
    del machine.containers
    rig.run(30)
    assert titles(machine)[1:] == ["the container runtime answers again"]
    assert beats
