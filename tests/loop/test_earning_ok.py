"""Live readings decide where a model is, and `ok` needs them."""

import pytest

from staygpu.web.page import render_page
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.grant import Grant
from staygpu_exporter.model.readings import HostReading, Usage
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import GIB
from tests.loop.ollama import CARD, FIRST_CARD_ONLY, NO_CONTEXT, NO_DEVICE, RECORD, ROCM, Loaded, blob_of

BACK = Loaded(vram=4 * GIB, claimed=4 * GIB, context=1536, pinned=True)
CDI = {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=0"]}]}


def placements(rig):
    return [model["placement"] for model in rig.container()["models"]]


def causes(rig):
    return [fault["cause"] for fault in rig.container()["findings"]]


def moves(rig):
    return [move["outcome"] for move in rig.container()["moves"]]


def states_during(rig, seconds):
    end, states = rig.machine.clock.uptime + seconds, set()
    while rig.machine.clock.uptime < end:
        rig.step()
        states.add(rig.snapshot.assessments[0].state)
    return states


def lose_its_lines(box, how):
    if how == "rotation":
        box.lines.clear()
    else:
        setattr(box, {"a break": "log_is_broken", "a stall": "log_is_stalled"}[how], True)


@pytest.mark.parametrize("pid_host", [True, False])
@pytest.mark.parametrize("how", ["a break", "a stall", "rotation"])
def test_an_old_load_on_the_gpu_does_not_outrank_a_server_that_claims_none(machine, watch, how, pid_host):
    box, machine.pid_host = machine.add(), pid_host
    box.load()
    rig = watch()
    machine.held = 20 * GIB
    box.room = 0
    box.load()
    lose_its_lines(box, how)
    assert placements(rig.run(65 - 55 * pid_host)) == ["cpu"]
    assert rig.container()["state"] == "unknown"
    assert "cannot tell why" in rig.container()["summary"]


@pytest.mark.parametrize("how", ["a break", "a stall", "rotation"])
def test_without_vram_by_process_a_load_holds_only_while_the_log_is_unbroken(machine, watch, how):
    box, machine.pid_host = machine.add(), False
    box.load()
    rig = watch()
    assert placements(rig) == ["gpu"]
    box.load(device="CPU")  # and the server claims the GPU for it
    lose_its_lines(box, how)
    assert placements(rig.run(90)) == ["unknown"]
    assert rig.container()["state"] == "unknown"
    assert "pid: host" in rig.container()["summary"]


def test_a_log_that_resumes_where_it_broke_is_unbroken(machine, watch):
    box, machine.pid_host = machine.add(), False
    box.load()
    rig, box.log_is_broken = watch(), True
    rig.run(100)
    box.log_is_broken = False
    assert rig.run(20).container()["state"] == "ok"


def test_a_fifth_on_the_card_names_the_neighbour_without_its_lines_and_is_left_to_the_owner(machine, watch):
    box, machine.held = machine.add(), 22 * GIB
    box.load()
    box.lines.clear()
    rig = watch()
    assert rig.container()["state"] == "degraded"
    assert placements(rig) == ["partial"]
    assert "neighbour holds 22.0 GiB" in rig.container()["summary"]
    machine.held = 0
    assert "unload the model and load it again" in rig.run(900).container()["findings"][0]["advice"]
    assert moves(rig) == []
    box.load()
    assert rig.run(10).container()["state"] == "ok"
    assert len(rig.status()["incidents"]) == 1


@pytest.mark.parametrize("pid_host", [True, False])
def test_a_fault_does_not_end_because_the_api_goes_silent(machine, watch, pid_host):
    box, machine.held, machine.pid_host = machine.add(), 24 * GIB, pid_host
    box.load(pinned=True)
    rig, box.api_is_silent = watch(), True
    assert states_during(rig, 1200) == {"degraded"}
    assert placements(rig) == ["cpu"]
    assert [incident["ended"] for incident in rig.status()["incidents"]] == [None]


def test_nor_because_nvml_hangs(machine, watch):
    machine.add()
    machine.read = lambda _: HostReading(problem="mismatch", driver_fault=Cause.DRIVER_MISMATCH)
    rig = watch()
    machine.read = lambda _: HostReading(problem="no answer", hung=True)
    assert states_during(rig, 60) == {"degraded"}


@pytest.mark.parametrize(("pid_host", "state"), [(True, "ok"), (False, "unknown")])
def test_with_a_silent_api_the_runners_show_the_models(machine, watch, pid_host, state):
    box, machine.pid_host = machine.add(), pid_host
    box.load()
    rig, box.api_is_silent = watch(), True
    assert rig.run(300).container()["state"] == state


@pytest.mark.parametrize("lost", [True, False])
def test_an_idle_container_that_cannot_be_probed_is_unknown(machine, watch, lost):
    machine.add(has_shell=False, starts_lost=lost)
    rig = watch()
    assert rig.container()["state"] == "unknown"
    assert "`sh` in the image" in rig.container()["summary"]
    assert rig.status()["ok"] is False


@pytest.mark.parametrize("proof", ["a model on the GPU", "the guard", "CDI"])
def test_other_things_can_stand_in_for_the_probe(machine, watch, proof):
    box = machine.add(has_shell=False, **{"host_config": CDI} if proof == "CDI" else {})
    machine.guard = machine.systemd if proof == "the guard" else None
    if proof == "a model on the GPU":
        box.load()
    assert watch().container()["state"] == "ok"


def test_without_a_shell_nvml_still_shows_a_model_on_the_cpu(machine, watch):
    box = machine.add(has_shell=False, starts_lost=True)
    box.load()
    box.lines.clear()
    rig = watch().run(300)
    assert placements(rig) == ["cpu"]
    assert rig.container()["state"] == "degraded"
    assert box.starts == 1


@pytest.mark.parametrize("lacks", ["nothing", "pid: host", "a log", "NVML's processes"])
def test_a_healthy_server_is_ok_at_every_moment_of_its_day(machine, watch, lacks):
    box = machine.add(log_driver=lacks != "a log")
    machine.pid_host, machine.nvml_lists_processes = lacks != "pid: host", lacks != "NVML's processes"
    rig, states = watch(), set()
    for name in ("tiny", "other", "tiny"):
        box.begin_load(name)
        states |= states_during(rig, 6)
        box.end_load(name)
        box.answer(name)
        states |= states_during(rig, 200)
    box.models.clear()
    assert states | states_during(rig, 200) == {"ok"}
    assert rig.status()["incidents"] == []


@pytest.mark.parametrize("source", ["api_is_silent", "probe_is_slow"])
def test_one_slow_answer_changes_nothing(machine, watch, source):
    box, machine.pid_host = machine.add(), False
    box.load()
    rig = watch()
    setattr(box, source, True)
    rig.until(lambda: box.timeouts)
    setattr(box, source, False)
    assert states_during(rig, 100) == {"ok"}


def test_a_load_that_takes_minutes_to_reach_the_card_is_not_moved_where_no_log_shows_it(machine, watch):
    box, rig = machine.add(log_driver=False), watch()
    machine.usage = lambda _: Usage({1: 0})  # it waits for a slow disk
    box.begin_load("tiny")
    assert rig.run(200).status()["incidents"] == []
    assert moves(rig.run(200)) == []
    box.end_load("tiny")
    assert rig.run(10).container()["state"] == "ok"


@pytest.mark.parametrize("pid_host", [True, False])
def test_a_model_that_was_moved_back_is_left_alone_when_no_more_lines_arrive(machine, watch, pid_host):
    box, machine.pid_host = machine.add(), pid_host
    rig = watch(mode="observe")
    box.lost = True
    box.load(context=1536, pinned=True)
    rig.run(10)
    machine.guard, rig.settings = machine.systemd, {}
    rig.start()
    rig.until(lambda: box.guarded)
    box.log_is_stalled = True
    rig.run(3600)
    assert box.starts == 1
    assert box.models["tiny"] == BACK
    assert [body["keep_alive"] for body in box.posted] == [0, -1]
    assert rig.container()["state"] == ("ok" if pid_host else "unknown")


@pytest.mark.parametrize("rotated", [True, False])
@pytest.mark.parametrize("watched", [True, False])
def test_a_model_left_behind_by_a_loss_that_no_probe_saw_is_moved_back(machine, watch, watched, rotated):
    box = machine.add()
    rig = watch() if watched else None
    box.lost = True
    box.load(context=1536, pinned=True)
    box.lost = False
    box.lines = [] if rotated else box.lines
    rig = (rig or watch()).run(60)
    assert [incident["cause"] for incident in rig.status()["incidents"]] == ["gpu_access_lost"]
    assert box.models["tiny"] == BACK
    assert moves(rig) == ["success"]
    assert box.starts == 1
    assert rig.container()["state"] == "ok"


def test_a_new_sidecar_does_not_take_that_loss_for_proven(machine, watch):
    box = machine.add(busy=True)
    box.lost, machine.execute = True, lambda *_: "opened /dev/nvidiactl\nprobed"
    box.load(pinned=True)
    rig = watch().run(60)
    rig.start()
    assert moves(rig.run(400)) == []
    assert box.starts == 1


def test_if_that_move_does_not_help_there_is_no_second_and_no_restart(machine, watch):
    box = machine.add()
    box.lost, machine.execute = True, lambda *_: "opened /dev/nvidiactl\nprobed"
    box.load(pinned=True)
    rig = watch().run(1000)
    rig.start()
    assert moves(rig.run(1000)) == ["failure"]
    assert causes(rig) == ["driver_fault"]
    assert box.starts == 1
    assert box.models["tiny"].pinned


@pytest.mark.parametrize("num_gpu", [-1, 0])
def test_a_forged_load_moves_nothing(machine, watch, num_gpu):
    box = machine.add()
    box.load(num_gpu=num_gpu)
    rig = watch()
    box.print(
        NO_CONTEXT,
        f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of("tiny")}"',
        NO_DEVICE,
        f'{RECORD}"llama runner started in 1.00 seconds"',
    )
    assert placements(rig.run(600)) == ["gpu" if num_gpu else "cpu"]
    assert box.posted == []


def test_a_rocm_model_is_not_moved_because_an_nvidia_card_has_room(machine, watch):
    box, machine.held = machine.add(**ROCM, room=0), GIB
    box.load(pinned=True)
    rig = watch().run(900)
    assert causes(rig) == ["vram_exhausted"]
    assert moves(rig) == []
    assert "neighbour" not in render_page(rig.status() | {"gpus": []})


@pytest.mark.parametrize("grant", [FIRST_CARD_ONLY, CDI], ids=["--gpus", "CDI"])
def test_only_the_holders_of_its_own_card_are_named(machine, watch, grant):
    box, machine.held, machine.second_card = machine.add(host_config=grant), 22 * GIB, 23 * GIB
    box.load()
    rig = watch()
    assert rig.container()["summary"].count(" holds ") == 1
    assert "neighbour holds" in rig.container()["summary"]
    assert [holder["name"] for holder in rig.status()["incidents"][0]["holders"]] == ["neighbour", "box"]


def test_a_runner_may_be_on_a_card_that_the_sidecar_was_not_given(machine, watch):
    def listing():
        own = Container(name="staygpu", run=RunId("own", "1"), running=True, engine=None, wants_gpu=False, grant=grant)
        return replace(type(machine).containers(machine), own=own)

    box, grant, machine.containers = machine.add(), Grant(cards=("1",)), listing
    box.load()
    box.models["tiny"].vram = 0
    assert watch().run(100).container()["state"] == "ok"


@pytest.mark.parametrize(("lost", "placement", "state"), [(False, "gpu", "ok"), (True, "cpu", "fallback")])
def test_a_runner_that_no_api_lists_is_placed(machine, watch, lost, placement, state):
    box = machine.add(image="acme/model-switcher", discovery=())
    rig, box.lost = watch(), lost
    box.load()
    box.lines.clear()
    assert placements(rig.run(45)) == [placement]
    assert rig.container()["state"] == state
    assert box.starts == 1


def test_a_probe_that_times_out_does_not_vouch_for_the_guard(machine, watch):
    def systemd_that_does_not_help(container, *, apply):
        box.probe_is_slow = True
        return True

    box, machine.guard = machine.add(starts_lost=True), systemd_that_does_not_help
    rig = watch(max_restarts=0).run(200)
    assert rig.container()["guarded"] is False
    assert rig.value("remedies_total", remedy="guard", outcome="success") == 0


@pytest.mark.parametrize("jump", [-1800, 1800])
@pytest.mark.parametrize(("remedy", "wait"), [("move", 300), ("restart", 600), ("message", 60)])
def test_setting_the_clock_neither_delays_nor_hastens_anything(machine, watch, remedy, wait, jump):
    box, machine.held = machine.add(), 24 * GIB * (remedy == "move")
    box.load(pinned=True)
    rig = watch(notify=["phone"], mode="observe" if remedy == "message" else "restart")
    box.answer()
    box.print(*[NO_CONTEXT] * (remedy != "move"))
    machine.held, box.lost, began = 0, remedy != "move", machine.clock.uptime
    rig.run(20)
    machine.clock.booted_at += jump
    rig.until(lambda: box.posted or box.starts > 1 or (remedy == "message" and machine.messages), within=wait)
    assert machine.clock.uptime - began == pytest.approx(wait, abs=10)
    assert rig.status()["at"] == pytest.approx(machine.clock.wall())


def test_a_forged_load_that_nvml_disproves_does_not_show_all_of_a_model_on_the_card(machine, watch):
    machine.held, box = 22 * GIB, machine.add(api_is_silent=True)
    box.load()
    rig = watch()
    box.print(
        f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of("tiny")}"',
        NO_DEVICE,
        "load_tensors: CPU model buffer size = 4096.00 MiB",
        f'{RECORD}"llama runner started in 1.00 seconds"',
    )
    assert rig.run(60).container()["state"] != "ok"


def test_a_server_that_hides_cuda_to_use_vulkan_is_ok_only_while_its_model_is_on_the_card(machine, watch):
    hidden = f'{RECORD}"user overrode visible devices" CUDA_VISIBLE_DEVICES=-1'
    discovery = hidden, CARD.replace("cuda", "Vulkan")
    box = machine.add(discovery=discovery, device="Vulkan0", variables=("CUDA_VISIBLE_DEVICES=-1",))
    box.load()
    rig = watch().run(60)
    assert rig.container()["state"] == "ok"
    box.load(device="CPU")
    assert rig.run(60).container()["state"] != "ok"
    assert box.starts == 1
