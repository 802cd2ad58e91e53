"""A server with --rm, which Docker removes when it ends."""

import pytest

from tests.loop.ollama import HOOK


@pytest.fixture
def rig(watch):
    return watch(notify=["phone"])


def started(machine, name="box", *, auto_remove=True, **options):
    box = machine.add(name, host_config=HOOK | {"AutoRemove": auto_remove}, **options)
    machine.tell(box, "start")
    return box


def remove(machine, box, code, *events):
    box.end(code, *events)
    machine.servers.remove(box)
    machine.tell(box, "destroy")


def told(machine):
    return [message.body for _, message in machine.messages]


def warnings(rig):
    return [each for each in rig.status()["warnings"] if "--rm" in each]


def test_its_death_is_told_once_and_shown_for_ten_minutes_whatever_else_is_removed(machine, rig):
    box = started(machine)
    rig.run(70)
    remove(machine, box, 139)
    (warning,) = warnings(rig.run(15))
    assert warning.startswith("box ended with exit code 139 (SIGSEGV) at ")
    for number in range(200):
        box.id = str(number)
        machine.tell(box, "destroy")
    assert warnings(rig.run(120)) == [warning]
    assert warnings(rig.run(600)) == []
    assert told(machine) == [warning]


def test_crashes_under_ever_new_names_are_one_message(machine, rig):
    for number in range(4):
        box = started(machine, f"run{number}")
        rig.run(700)
        remove(machine, box, 1)
    rig.run(120)
    assert len(told(machine)) == 1


@pytest.mark.parametrize(
    ("options", "life"), [({}, 30), ({"auto_remove": False}, 70), ({"command": ("sh", "-c", "nvidia-smi -l")}, 70)]
)
def test_a_short_try_another_command_and_a_removal_by_the_owner_are_not_told(machine, rig, options, life):
    box = started(machine, **options)
    rig.run(life)
    remove(machine, box, 1)
    assert warnings(rig.run(120)) == told(machine) == []


@pytest.mark.parametrize("asked_by", ["kill", "a late stop", "a closed terminal"])
def test_an_end_that_was_asked_for_is_no_death(machine, rig, asked_by):
    box = started(machine)
    rig.run(70)
    if asked_by == "a closed terminal":
        machine.tell(box, "kill", signal="1")
    remove(machine, box, 2, *["kill"] * (asked_by == "kill"))
    if asked_by == "a late stop":
        rig.run(1)
        machine.tell(box, "stop")
    assert warnings(rig.run(120)) == told(machine) == []
