"""What the page, `status` and a message put first, and that they leave nothing of the night out."""

import html
import re

from staygpu.commands.status import status_lines
from staygpu.web.page import render_page
from staygpu_exporter.text import GIB

CDI = {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}]}


def page(rig):
    body = render_page(rig.status()).partition("<main")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_the_first_line_counts_and_what_needs_a_look_comes_before_what_is_well(machine, watch):
    machine.add("idle", host_config=CDI)
    machine.add("fine", host_config=CDI).load()
    machine.held = machine.free() - 2 * GIB
    machine.add("slow").load("big")
    text = page(rig := watch())
    assert "1 of 2 models on the GPU, 1 container with a fault, 1 container not guarded" in text
    assert text.index("slow ollama") < text.index("idle ollama 0.9.0 needs no guard ok No model is loaded.")
    assert list(status_lines(rig.status()))[1].count("slow: degraded") == 1


def test_status_says_once_why_several_containers_are_not_guarded(machine, watch):
    for name in ("one", "two", "three"):
        machine.add(name)
    text = " ".join(status_lines(watch().status()))
    assert text.count("Not guarded") == 1
    assert "one, two and three: Not guarded" in text


def test_harmless_cures_do_not_push_a_slow_incident_off_the_page(machine, watch):
    box, rig = machine.add(), watch(max_restarts=50, restart_backoff=0, relapse_window=0)
    for turn in range(17):
        box.lost = True
        if not turn:
            box.load("`a`b")
        rig.run(60)
        box.models.clear()
    assert "Slow: `a`b." in page(rig)
    assert "16 more that ended and slowed nothing" in page(rig)


def test_time_in_which_a_container_was_stopped_or_not_watched_is_not_called_quiet(machine, watch):
    box, rig = machine.add(), watch(mode="observe")
    box.lost = True
    rig.run(60)
    box.stop()
    text = page(rig.run(3600))
    assert re.search(r"1 incident in the 1h1m watched, none slow, stopped for (59m|1h)", text)
    assert "and then the container was stopped for" in text


def test_incidents_that_share_a_message_keep_their_own_times(machine, watch):
    boxes, rig = [machine.add("early"), machine.add("late")], watch(notify=["phone"], mode="observe")
    for box in boxes:
        box.lost = True
        rig.run(600)
    boxes[0].lost = boxes[1].lost = False
    rig.run(120)
    assert len(set(re.findall(r"It began at ([^,]+), and lasted", machine.messages[-1][1].body))) == 2
