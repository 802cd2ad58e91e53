"""The cures for hangs and deaths take nothing away, and their messages hide nothing and leak nothing."""

import pytest

from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.text import GIB
from tests.loop.ollama import access_line

NO_DRIVER = "nvidia-container-cli: initialization error: nvml error: driver not loaded"


@pytest.fixture
def box(machine):
    return machine.add()


def told(machine):
    return "\n---\n".join(f"{m.title}\n{m.body}" for _, m in machine.messages)


def test_the_reload_after_a_kill_evicts_no_other_model(machine, box, watch):
    machine.held = 18 * GIB  # room for one
    box.load()  # not pinned
    rig = watch(notify=["phone"])
    box.models["tiny"].hang = "stopped"
    rig.until(lambda: not box.models)
    box.load("other", pinned=True)  # the request that waited behind the hang
    rig.run(120)
    assert "other" in box.models, (box.evicted, told(machine))


def test_the_reload_after_a_kill_yields_where_a_neighbour_has_filled_the_card(machine, box, watch):
    box.load("other", pinned=True)
    box.load(pinned=True)
    machine.held = machine.free()
    rig = watch(notify=["phone"])
    box.models["tiny"].hang = "stopped"
    rig.run(450)
    assert list(box.models) == ["other"]
    assert "no room for it beside other" in told(machine)


def test_a_reload_that_failed_hours_ago_does_not_turn_the_next_kill_into_a_restart(machine, box, watch):
    box.load()
    box.load("other", pinned=True)
    rig = watch()
    box.models["tiny"].hang = "stopped"

    def gone(_body):
        raise SourceError("model 'tiny' not found")

    box._load_for_staygpu = gone
    rig.run(450)
    del box._load_for_staygpu
    assert rig.run(3600).container()["state"] == "ok"
    box.load("third", pinned=True)
    rig.run(30)
    box.models["third"].hang = "stopped"
    rig.run(900)
    assert box.starts == 1, rig.container()["kills"]


def test_a_process_that_waits_for_a_busy_card_is_not_stuck(machine, box, watch):
    box.load(pinned=True)
    rig = watch(stuck_after=15)
    machine.utilization, box.models["tiny"].hang = 1.0, "silent"
    assert rig.run(40).container()["kills"] == []


def test_a_frozen_looking_server_whose_runner_computes_gets_time_to_drain(machine, box, watch):
    box.load(pinned=True)
    rig = watch()
    vitals = machine._vitals

    def not_stopped(server, seconds):
        frozen, server.is_frozen = server.is_frozen, False
        try:
            return vitals(server, seconds)
        finally:
            server.is_frozen = frozen

    machine._vitals, box.is_frozen, box.busy, machine.utilization = not_stopped, True, True, 1.0
    assert rig.run(450).held() == "busy"
    assert box.starts == 1


def test_steady_overlapping_requests_are_no_hang_without_pid_host(machine, box, watch):
    machine.pid_host, box.keep_alive = False, 300
    box.load()
    rig = watch(notify=["phone"])
    box.busy = True  # Ollama moves the expiry only when its last request ends
    for _ in range(200):
        box.print(access_line("/api/chat"))
        rig.run(5)
    assert not machine.messages, told(machine)


def test_a_hang_is_told_while_the_driver_awaits_its_reboot(machine, box, watch):
    box.load(pinned=True)
    rig = watch(notify=["phone"], mode="observe")
    machine.host_trouble = {"driver_fault": Cause.DRIVER_MISMATCH, "driver_detail": "library and module differ"}
    rig.run(3600)
    machine.messages.clear()
    box.models["tiny"].hang = "stopped"
    rig.run(1800)
    assert Cause.SERVER_STUCK in rig.snapshot.assessments[0].causes
    assert "stuck" in told(machine), told(machine)


def test_a_hang_is_told_beside_another_standing_fault(machine, box, watch):
    box.load(pinned=True)
    rig = watch(notify=["phone"])
    machine.xids = [("GPU-1", 119)]
    rig.run(3600)
    machine.messages.clear()
    box.is_frozen = True
    rig.run(1800)
    assert "stuck" in told(machine), told(machine)


def test_an_old_oom_kill_does_not_come_back_with_a_clean_exit(machine, box, watch):
    rig = watch(notify=["phone"])
    machine.tell(box, "oom")
    rig.run(60)
    box.load(pinned=True)
    assert rig.run(3600).container()["state"] == "ok"
    machine.messages.clear()
    box.end(0)
    rig.run(600)
    assert not machine.messages, told(machine)


@pytest.mark.parametrize(
    "line",
    [
        "ERROR download failed: GET https://hf.example/m.gguf?token=hf_SECRET gave 401",
        'INFO Received request chatcmpl-1: prompt: "my SECRET diagnosis, is it fatal?"',
    ],
)
def test_last_words_keep_secrets_and_prompts(machine, box, watch, tmp_path, line):
    rig = watch(notify=["phone"])
    box.print(line)
    box.end(1)
    rig.run(200)
    stored = [each.name for each in tmp_path.rglob("*") if each.is_file() and b"SECRET" in each.read_bytes()]
    assert stored == []
    assert "stays down" in told(machine)
    assert "SECRET" not in told(machine)


def test_a_start_obeys_the_label_rule(machine, watch):
    box = machine.add(command=["/entry.sh"])
    box.stop()
    box.lines, box.start_error = [], NO_DRIVER
    rig = watch().run(120)
    assert rig.container()["starts"] == []


def test_a_second_outage_of_docker_is_told(machine, box, watch):
    rig = watch(notify=["phone"])

    def fail():
        raise SourceError("Docker has no socket")

    for seconds in (200, 7200):
        machine.containers = fail
        rig.run(seconds)
        last = machine.messages[-1][1].title
        del machine.containers
        rig.run(300)
    assert "cannot be reached" in last


def test_a_stall_is_told_beside_a_standing_fault(machine, box, watch):
    machine.held = 21 * GIB
    box.load(pinned=True)
    rig = watch(notify=["phone"]).run(1800)
    machine.messages.clear()
    box.models["tiny"].hang = "answering"
    seen = rig.run(1800).container()
    assert "may hang" in told(machine)
    assert "makes no progress" in seen["summary"]
