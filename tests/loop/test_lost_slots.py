"""Ollama holds each request while its runner is well and idle, since it never freed a slot."""

import pytest

from tests.loop.ollama import RECORD

ABORTED = f'{RECORD}"aborting completion request due to client closing the connection"'


def answered(seconds, route='POST     "/api/chat"'):
    return f"[GIN] 2026/02/10 - 08:30:00 | 200 | {seconds}s |      172.17.0.3 | {route}"


def run_beside_a_poller(rig, box, seconds):
    """As Open WebUI lists the models, which hides a request that waits."""
    for _ in range(seconds // 10):
        box.print(answered(0.001, 'GET      "/api/tags"'))
        rig.run(10)
    return rig.container()


def give_up_after(seconds, rig, box):
    run_beside_a_poller(rig, box, seconds)
    box.print(ABORTED, answered(seconds))


@pytest.fixture
def box(machine):
    (box := machine.add()).load(pinned=True)
    return box


@pytest.fixture
def rig(box, watch):
    return watch(notify=["phone"]).run(60)


def test_a_client_that_gives_up_beside_an_idle_runner_is_told_of_until_a_runner_works(machine, box, rig):
    box.holds_requests = True
    give_up_after(30, rig, box)
    box.holds_requests = False
    assert "gave up waiting for a free slot" in run_beside_a_poller(rig, box, 10)["summary"]
    seen = run_beside_a_poller(rig, box, 400)
    assert (seen["state"], seen["kills"], seen["attempts"]) == ("unknown", [], [])
    assert [message.title for _, message in machine.messages] == ["staygpu: box may hang"]
    box.busy = True
    assert rig.run(10).container()["state"] == "ok"


def test_a_request_that_keeps_an_idle_model_past_its_keep_alive_is_told_of(machine, box, rig):
    box.load(keep_alive=120)
    box.holds_requests = True
    assert run_beside_a_poller(rig, box, 110)["state"] == "ok"
    assert "keeps tiny loaded past its keep-alive" in run_beside_a_poller(rig, box, 80)["summary"]
    assert run_beside_a_poller(rig, box, 300)["kills"] == []
    assert [message.title for _, message in machine.messages] == ["staygpu: box may hang"]


def test_the_end_of_an_earlier_request_is_no_answer_to_one_that_waits(box, rig):
    box.holds_requests = True
    rig.run(10)
    box.print(answered(60))
    assert "neither answers it nor works on it" in rig.run(400).container()["summary"]


def test_a_connection_that_is_kept_open_after_a_long_answer_waits_for_nothing(box, rig):
    box.has_a_client = True
    rig.run(60)
    box.print(answered(60))
    assert rig.run(400).container()["state"] == "ok"


@pytest.mark.parametrize("reason", ["busy", "reads_slowly"])
def test_it_is_no_hang_to_wait_behind_work_or_behind_a_client_that_does_not_read(box, rig, reason):
    box.load(keep_alive=30)
    box.has_a_client = True
    setattr(box, reason, True)
    give_up_after(120, rig, box)
    assert rig.run(10).container()["state"] == "ok"
    setattr(box, reason, False)
    box.has_a_client = False
    assert run_beside_a_poller(rig, box, 400)["state"] == "ok"


def test_nor_to_wait_behind_a_runner_that_was_frozen_for_a_while(box, rig):
    box.models["tiny"].hang = "silent"
    give_up_after(120, rig, box)
    box.models["tiny"].hang = None
    assert run_beside_a_poller(rig, box, 60)["state"] == "ok"


@pytest.mark.parametrize("lines", [(ABORTED, answered(0.01)), (answered(90),)], ids=["cancelled at once", "remote"])
def test_nor_is_a_request_that_never_waited_for_a_slot(box, rig, lines):
    box.print(*lines)
    assert rig.run(400).container()["state"] == "ok"


def test_nor_are_those_two_requests_together(box, rig):
    rig.run(60)
    box.print(ABORTED, answered(0.01))
    rig.run(60)
    box.print(answered(25))
    assert rig.run(400).container()["state"] == "ok"


def test_an_expiry_that_passed_during_a_suspend_shows_no_request(machine, box, rig):
    box.load(keep_alive=3600)
    box.has_a_client = True
    run_beside_a_poller(rig, box, 60)
    machine.clock.sleep(8 * 3600)
    assert run_beside_a_poller(rig, box, 400)["state"] == "ok"


def test_a_gap_in_the_readings_during_a_long_answer_leaves_no_client_waiting(machine, box, rig):
    box.has_a_client = box.busy = True
    rig.run(70)
    machine.clock.sleep(45)
    rig.run(40)
    box.busy = False
    box.print(answered(155))
    assert rig.run(400).container()["state"] == "ok"
