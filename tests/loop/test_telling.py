"""Notifications and the history, in the real loop."""

import json
import math

import pytest

from staygpu.web.page import render_page
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.text import GIB
from staygpu_watchdog.store.pause import Pause, write_pause

ASKED = '[GIN] 2026/02/10 - 08:30:00 | 200 | 1s | ::1 | POST     "/api/chat"'


@pytest.fixture
def notifying(watch):
    return lambda *urls, **settings: watch(notify=urls or ("phone",), **settings)


def fall(box, model="tiny"):
    box.lost = True
    box.load(model)
    box.print(ASKED, ASKED, ASKED)


def titles(machine, url="phone"):
    return [message.title.removeprefix("staygpu: ") for to, message in machine.messages if to == url]


def body(machine):
    return machine.messages[-1][1].body


def test_a_quick_cure_is_one_message_that_tells_the_whole_story(machine, notifying):
    box, rig = machine.add(), notifying()
    fall(box)
    rig.run(600)
    assert (titles(machine), rig.value("notifications_total", outcome="success")) == (["box is well again"], 1)
    for words in ("lost access", "Slow: tiny.", "3 requests ran on the CPU", "staygpu restarted it", "staygpu doctor"):
        assert words in body(machine)
    (incident,) = rig.status()["incidents"]
    assert [incident[key] for key in ("models", "requests_on_cpu", "remedy", "outcome")] == [
        ("tiny",),
        3,
        "restart",
        "success",
    ]


def test_an_incident_that_needs_a_person_is_told_after_a_minute_and_again_when_it_is_over(machine, notifying):
    box, rig = machine.add(), notifying(mode="observe")
    fall(box)
    assert (rig.run(55) and titles(machine), rig.run(3000) and titles(machine)) == ([], ["box needs you"])
    for words in ("tiny fell back to the CPU", "observe mode", "What to do: ", "docker restart"):
        assert words in body(machine)
    box.start()
    rig.run(60)
    assert (titles(machine)[1:], "without any action by staygpu" in body(machine)) == (["box is well again"], True)


def test_a_wait_that_ends_by_itself_wakes_nobody(machine, notifying):
    box, machine.held = machine.add(), 24 * GIB
    box.load(pinned=True)
    rig = notifying()
    machine.held = 0
    rig.run(900)
    assert (titles(machine), "Moved tiny back" in body(machine)) == (["box is well again"], True)
    assert rig.status()["incidents"][0]["holders"] == [{"name": "neighbour", "bytes": 24 * GIB}]


@pytest.mark.parametrize("before", ["nothing", "a full cap", "a long wait"])
def test_a_restart_that_leaves_it_stopped_needs_a_person_whatever_was_told_before(machine, notifying, before):
    def stop(container, **_):
        box.stop()
        raise SourceError("no such device")

    box, rig = machine.add(), notifying(max_restarts=9, restart_backoff=0, relapse_window=0)
    for _ in range(3 * (before == "a full cap")):
        fall(box)
        rig.run(60)
    if before == "a long wait":
        box.busy = box.lost = True
        rig.until(lambda: machine.messages, within=1000)
    machine.messages.clear()
    machine.restart, machine.start, box.busy = stop, stop, False
    fall(box)
    rig.until(lambda: machine.messages, within=150)
    rig.run(4000)
    assert (titles(machine), "Not running" in body(machine)) == (["box needs you"], True)


@pytest.mark.parametrize("end", ["expiry", "crash", "failed load"])
def test_an_end_that_is_no_cure_is_not_called_well(machine, notifying, end):
    def refuse(*_, **__):
        raise SourceError("500")

    box, machine.held = machine.add(), 24 * GIB
    box.load(pinned=True)
    rig = notifying()
    if end == "failed load":
        box.load, machine.held = refuse, 0
    else:
        box.stop() if end == "crash" else box.models.clear()
    rig.run(1500)
    assert titles(machine)[-1] == ("box has stopped" if end == "crash" else "box had an incident, and needs a look")
    assert "nothing for you to do" not in body(machine)


def test_a_restart_of_the_sidecar_during_a_routine_wait_wakes_nobody(machine, notifying):
    box, rig = machine.add(), notifying()
    box.load()
    box.lost = True
    rig.run(200).start()
    rig.run(600)
    assert titles(machine) == ["box is well again"]


def test_a_restart_that_gave_up_waiting_says_that_it_may_have_cut_a_request(machine, notifying):
    box, rig = machine.add(busy=True), notifying()
    fall(box)
    assert "Restart in 1m" in render_page(rig.run(20).status())
    rig.run(200)
    assert (len(machine.messages), "which the restart cut" in body(machine)) == (1, True)


@pytest.mark.parametrize("cure", ["guard", "restart", "resume"])
def test_a_reload_that_hits_ten_containers_is_one_message(machine, notifying, tmp_path, cure):
    machine.guard = machine.systemd if cure == "guard" else None
    boxes, rig = [machine.add(f"box-{number}") for number in range(10)], notifying()
    write_pause(tmp_path, Pause(math.inf if cure == "resume" else 0), machine.clock)
    for box in boxes:
        box.lost = True
    rig.run(320)
    write_pause(tmp_path, Pause(), machine.clock)
    rig.run(320)
    assert [title.rpartition("7 more ")[2] for title in titles(machine)] == ["need you"] * (cure == "resume") + [
        "are well again"
    ]
    assert all(box.name in body(machine) for box in boxes)


def test_a_flapping_fault_is_capped_and_then_summed_up(machine, notifying):
    machine.guard = machine.systemd
    box, rig = machine.add(), notifying(moves_an_hour=99)
    for _ in range(20):
        fall(box)
        rig.run(150)
    assert (len(machine.messages), "held back" in body(machine)) == (3, True)
    rig.run(900)
    assert (len(machine.messages), "happened 17 times" in body(machine)) == (4, True)
    assert {incident["cause"] for incident in rig.status()["incidents"]} == {"gpu_access_lost"}


@pytest.mark.parametrize("mode", ["restart", "observe"])
@pytest.mark.parametrize("after", [1, 3, 6, 9, 12, 15, 20, 70])
def test_a_restart_of_the_sidecar_repeats_and_loses_nothing(machine, notifying, mode, after):
    box, rig = machine.add(), notifying(mode=mode)
    fall(box)
    rig.run(after).start()
    rig.run(120).start()
    if mode == "observe":
        box.start()
    rig.run(120).start()
    (incident,) = rig.run(120).status()["incidents"]
    assert titles(machine) == ["box needs you"] * (mode == "observe") + ["box is well again"]
    assert (incident["requests_on_cpu"], rig.value("requests_on_cpu_total")) == (3, 3)
    assert rig.value("faults_total", cause="gpu_access_lost") == 1


@pytest.mark.parametrize(("outage", "arrives"), [(600, True), (4500, False)])
def test_a_service_that_is_down_is_tried_for_an_hour_and_holds_up_no_other(machine, notifying, outage, arrives):
    box, rig, machine.down = machine.add(), notifying("phone", "mail"), {"phone"}
    fall(box)
    assert (rig.run(60) and len(titles(machine, "mail")), "cannot be reached" in rig.status()["warnings"][0]) == (
        1,
        True,
    )
    rig.start()
    rig.run(outage)
    machine.down = set()
    rig.run(600)
    assert (len(titles(machine)), len(titles(machine, "mail"))) == (arrives, 1)
    assert rig.value("notifications_total", outcome="dropped") == (not arrives)
    assert rig.value("notifications_total", outcome="failure") < 25


def test_what_ended_before_notifications_were_set_up_is_not_sent(machine, watch, notifying):
    box, rig = machine.add(), watch()
    fall(box)
    rig.run(60)
    assert (len(notifying().run(100).status()["incidents"]), machine.messages) == (1, [])


def test_a_name_mentions_nobody_and_a_message_fits_discord(machine, notifying):
    boxes, rig = [machine.add(f"box-{number}") for number in range(8)], notifying(mode="observe")
    for number, box in enumerate(boxes):
        fall(box, f"@everyone <@12> <!channel> [x](http://a.invalid) {number}")
    rig.run(120)
    assert ("everyone" in body(machine), len(body(machine)) <= 1700) == (True, True)
    assert not any(markup in body(machine) for markup in ("@everyone", "<@", "<!", "]("))


def test_an_incident_that_ended_while_no_sidecar_ran_is_not_stretched_over_that_time(machine, watch):
    box, rig = machine.add(), watch(mode="observe")
    fall(box)
    rig.run(100)
    machine.clock.sleep(7200)
    box.start()
    rig.start()
    status = rig.run(30).status()
    assert (60 < status["incidents"][0]["ended"] - status["incidents"][0]["began"] < 100, len(status["watched"])) == (
        True,
        2,
    )


@pytest.mark.parametrize("name", ["history.json", "notifications.json"])
@pytest.mark.parametrize("text", ["", '{"format": 1, "entries": 7, "marks": 7}', '{"format": 99}', None])
def test_a_damaged_file_stops_nothing_and_is_kept(machine, notifying, tmp_path, name, text):
    (tmp_path / name).mkdir() if text is None else (tmp_path / name).write_text(text)
    box, rig = machine.add(), notifying()
    fall(box)
    json.dumps(rig.run(60).status())
    assert (box.starts, titles(machine)) == (2, ["box is well again"])
    assert text is None or text in [path.read_text() for path in tmp_path.glob(f"{name}*")]
