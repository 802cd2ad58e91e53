"""An incident says no more than was measured, and the same as the metrics."""

import re

import pytest

from staygpu.web.page import render_page
from staygpu_exporter.text import GIB
from tests.loop.ollama import EMBEDDER


def slow_requests(rig):
    (incident,) = rig.run(30).status()["incidents"]
    assert incident["requests_on_cpu"] == rig.value("requests_on_cpu_total")
    return incident["requests_on_cpu"]


def slow_time(rig):
    return re.search(r"slow for (\w+)", render_page(rig.status()))[1]


@pytest.mark.parametrize(("other", "room", "counted"), [("other", 0, 16), (EMBEDDER, None, 16), ("other", None, 10)])
def test_after_another_models_load_requests_count_unless_that_one_may_have_answered(
    machine, watch, other, room, counted
):
    box, rig = machine.add(room=0), watch(mode="observe")
    box.load()
    box.answer(times=10)
    rig.run(30)
    box.room = room
    box.load(other)
    rig.run(30)
    box.answer(times=6)
    assert slow_requests(rig) == counted


@pytest.mark.parametrize("rotated", [True, False])
def test_requests_to_an_embedding_model_on_the_gpu_are_not_counted(machine, watch, rotated):
    box = machine.add()
    box.load(EMBEDDER)
    box.lines = [] if rotated else box.lines
    box.lost = True
    box.load()
    box.answer()
    box.answer(EMBEDDER, times=200)
    assert slow_requests(watch(mode="observe")) == 1


def test_the_requests_of_a_move_are_not_counted(machine, watch):
    box, machine.held = machine.add(), 24 * GIB
    box.load(pinned=True)
    rig = watch()
    box.answer(times=3)
    machine.held = 0
    rig.until(lambda: rig.value("remedies_total", remedy="move_back", outcome="success"))
    assert slow_requests(rig) == 3
    assert rig.value("request_duration_seconds_count") == 3


def test_requests_whose_lines_come_after_the_end_still_go_to_their_incident(machine, watch):
    box, rig = machine.add(), watch(mode="observe")
    box.lost = True
    box.load()
    rig.run(30)
    box.log_is_stalled = True
    box.answer(times=4)
    rig.run(5)
    box.lost, box.models = False, {}
    rig.until(lambda: rig.status()["incidents"][0]["ended"])
    box.log_is_stalled = False
    assert slow_requests(rig) == 4


def test_a_model_that_was_slow_for_a_minute_and_then_unloaded_was_slow_for_a_minute(machine, watch):
    box, rig = machine.add(room=0), watch()
    box.load()
    rig.run(60)
    box.models.clear()
    assert slow_time(rig.run(1200)) in ("1m", "1m1s", "1m2s", "1m3s", "1m4s", "1m5s")


@pytest.mark.parametrize("meanwhile", ["the loss goes on", "the clock is set"])
def test_and_six_hours_after_five_slow_minutes_it_is_still_five_minutes(machine, watch, meanwhile):
    box, rig = machine.add(starts_lost=True), watch(mode="observe")
    box.load()
    rig.run(150)
    machine.clock.booted_at += 6 * 3600 * (meanwhile == "the clock is set")
    rig.run(150)
    box.models.clear()
    rig.run(30)
    machine.clock.sleep(6 * 3600 * (meanwhile == "the loss goes on"))
    assert re.fullmatch(r"5m(\ds)?", slow_time(rig.run(30)))


def test_many_slow_spells_in_one_incident_keep_their_sum(machine, watch):
    box, rig = machine.add(starts_lost=True), watch(mode="observe")
    for _ in range(15):
        box.load()
        rig.run(40)
        box.models.clear()
        rig.run(40)
    (incident,) = rig.status()["incidents"]
    assert len(incident["slow"]) == 10
    assert sum(end - start for start, end in incident["slow"]) == pytest.approx(15 * 40, abs=15 * 5)


def test_a_loss_that_only_the_log_shows_is_one_incident_through_a_new_server(machine, watch):
    box = machine.add(probe_is_slow=True)
    rig, box.lost = watch(mode="observe"), True
    box.load()
    assert rig.run(30).container()["state"] == "fallback"
    box.lose_the_server()
    assert rig.run(60).container()["state"] == "unknown"
    box.probe_is_slow = False
    assert rig.run(60).container()["state"] == "at_risk"
    assert [incident["cause"] for incident in rig.status()["incidents"]] == ["gpu_access_lost"]


@pytest.mark.parametrize("load_takes", [0, 1, 5, 40])
@pytest.mark.parametrize("log_driver", [True, False])
def test_a_cure_by_the_guard_during_a_load_is_one_incident(machine, watch, load_takes, log_driver):
    box, machine.guard = machine.add(log_driver=log_driver), machine.systemd
    rig = watch(probe_interval=0.5)
    box.start()
    box.lost = True
    box.begin_load("tiny", pinned=True)
    rig.until(lambda: box.guarded)
    rig.run(load_takes)
    if box.models["tiny"].last_lines:
        box.end_load("tiny")
    assert rig.run(120).container()["state"] == "ok"
    assert [incident["cause"] for incident in rig.status()["incidents"]] == ["gpu_access_lost"]
    assert box.models["tiny"].vram == 4 * GIB


def test_a_claim_from_before_a_load_puts_no_request_of_that_load_on_the_cpu(machine, watch):
    machine.pid_host, machine.held, box = False, 24 * GIB, machine.add()
    box.load()
    rig = watch()
    box.api_is_silent, machine.held = True, 0
    rig.run(100)
    box.load()
    box.answer()
    assert rig.run(60).value("requests_on_cpu_total") == 0
