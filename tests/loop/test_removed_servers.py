"""A server with --rm, which Docker removes when it ends."""

import pytest

from tests.loop.ollama import HOOK


@pytest.fixture
def rig(watch):
    return watch(notify=["phone"])


def run_and_end(machine, rig, code, before=(), after=(), *, auto_remove=True):
    box = create(machine, auto_remove=auto_remove)
    rig.run(30)
    box.end(code, *before)
    machine.servers.remove(box)
    for action in ("destroy", *after):
        machine.tell(box, action)


def create(machine, *, auto_remove=True):
    box = machine.add(host_config=HOOK | {"AutoRemove": auto_remove})
    box.id = f"{next(machine.pids):064x}"
    machine.tell(box, "start")
    return box


def told(machine):
    return [message.body for _, message in machine.messages]


def warnings(rig):
    return [each for each in rig.status()["warnings"] if "--rm" in each]


def test_its_death_is_told_once_and_shown_for_ten_minutes(machine, rig):
    run_and_end(machine, rig, 139)
    (warning,) = warnings(rig.run(5))
    assert warning.startswith("box ended with exit code 139 (SIGSEGV). Docker removed it")
    assert warnings(rig.run(660)) == []
    assert told(machine) == [warning]


def test_one_that_is_created_again_at_once_is_told_of_only_when_it_keeps_ending(machine, rig):
    for _ in range(2):
        run_and_end(machine, rig, 1)
        rig.run(5)
    box = create(machine)
    assert warnings(rig.run(120)) == told(machine) == []
    box.end(1)
    machine.servers.remove(box)
    create(machine)
    rig.run(120)
    (message,) = told(machine)
    assert message.startswith("box keeps ending, last with exit code 1.")


@pytest.mark.parametrize(
    ("code", "before", "after"), [(0, (), ()), (130, (), ()), (137, ("kill",), ()), (1, (), ("stop",))]
)
def test_an_end_that_was_asked_for_is_no_death_and_ends_an_earlier_one(machine, rig, code, before, after):
    run_and_end(machine, rig, 1)
    run_and_end(machine, rig, code, before, after)
    assert warnings(rig.run(120)) == told(machine) == []


def test_a_container_that_its_owner_removes_after_a_crash_is_not_told_of(machine, rig):
    run_and_end(machine, rig, 1, auto_remove=False)
    assert warnings(rig.run(120)) == told(machine) == []
