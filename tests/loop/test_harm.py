"""A remedy takes nothing away: no model, keep-alive or running request, and no decision of an admin's."""

import math

import pytest

from staygpu_exporter.model.readings import HostReading
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import GIB, MIB
from staygpu_watchdog.remedies.guard.devices import CannotGuardError
from staygpu_watchdog.store.pause import Pause, write_pause
from tests.loop.ollama import CORES, ROCM

DAY = 86400
OPTIONS = [
    {"num_gpu": 99},
    {"num_batch": 256},
    {"num_thread": 3},
    {"num_thread": CORES},
    {"use_mmap": False},
    {"use_mmap": True},
    {"num_gpu": 99, "num_thread": CORES, "use_mmap": True},
]


@pytest.fixture(params=["move", "restart"])
def remedy(request, machine):
    machine.guard = machine.systemd if request.param == "move" else None
    return request.param


def fallen(machine, server=None, **load):
    box = machine.add(keep_alive=300, **server or {})
    machine.clock.sleep(60)
    box.lost = True
    box.load(**load)
    box.answer()
    return box


def crowded(machine, *, pinned):
    """One model is pinned on the GPU, a second has fallen, and a neighbour leaves 470 MiB."""
    box = machine.add()
    box.load("first", pinned=True)
    machine.clock.sleep(60)
    box.lost = True
    box.load("second", pinned=pinned)
    machine.held = 20 * GIB - 470 * MIB
    return box


@pytest.mark.parametrize("pinned", [False, True])
def test_a_move_that_would_evict_a_model_waits_for_room(machine, watch, pinned):
    machine.guard, box = machine.systemd, crowded(machine, pinned=pinned)
    rig = watch().run(900)
    assert (box.posted, box.starts) == ([], 1)
    assert "might push another model off the card" in rig.container()["findings"][0]["advice"]
    machine.held = 0
    rig.run(30)
    assert {name: (model.vram, model.pinned) for name, model in box.models.items()} == {
        "first": (4 * GIB, True),
        "second": (4 * GIB, pinned),
    }
    assert box.starts == 1


def test_a_move_waits_for_a_load_that_may_take_the_room(machine, watch):
    box, rig = fallen(machine), watch(max_restarts=0)
    machine.held, box.lost = 18 * GIB, False
    box.begin_load("other")
    rig.run(20)
    box.end_load("other")
    rig.run(60)
    assert (box.evicted, box.posted) == ([], [])


def test_without_pid_host_a_load_that_outlasts_the_loss_is_moved_back(machine, watch):
    machine.pid_host, box = False, machine.add()
    rig = watch(max_restarts=0)
    box.lost = True
    box.begin_load("tiny")
    rig.run(20)
    box.lost = False
    rig.run(20)
    box.end_load("tiny")
    rig.run(30)
    assert box.models["tiny"].vram == 4 * GIB


def test_of_two_fallen_models_with_room_for_one_the_pinned_one_is_moved(machine, watch):
    machine.guard, box = machine.systemd, fallen(machine)
    box.load("pinned", pinned=True)
    machine.held = 18 * GIB
    watch().run(100)
    assert {name: model.vram for name, model in box.models.items()} == {"tiny": 0, "pinned": 4 * GIB}


def test_a_restart_leaves_out_a_model_that_would_evict_a_pinned_one_and_says_so_first(machine, watch, lines):
    box = crowded(machine, pinned=False)
    watch()
    assert (box.starts, list(box.models), box.evicted) == (2, ["first"], [])
    assert "no room for second" in next(line["caveat"] for line in lines if line["event"] == "Restarting it.")


def test_where_the_server_evicts_all_the_same_the_pinned_model_wins_and_the_other_is_named(machine, watch):
    box = crowded(machine, pinned=False)
    machine.held, box.room = 0, 2 * GIB  # it finds less room than NVML shows
    rig = watch()
    assert {name: model.pinned for name, model in box.models.items()} == {"first": True}
    assert "Reloaded first. Could not reload second: the server unloaded it" in rig.container()["attempts"][0]["detail"]


@pytest.mark.usefixtures("remedy")
@pytest.mark.parametrize("card", ["has no figures", "is just large enough"])
def test_models_that_fitted_together_are_brought_back_together(machine, watch, card):
    box, read = machine.add(), machine.read
    if card == "has no figures":
        machine.read = lambda watched: replace(read(watched), gpus=())
    machine.held = int(14.9 * GIB)
    box.load("first", pinned=True)
    box.lost = True
    box.load("second", pinned=True)
    watch().run(60)
    assert [(model.vram, model.pinned) for model in box.models.values()] == [(4 * GIB, True)] * 2


def test_a_pinned_model_that_a_restart_left_out_is_in_the_message_whatever_follows(machine, watch):
    box = fallen(machine, pinned=True)
    box.load("other", pinned=True)
    machine.held = 22 * GIB
    watch(notify=["phone"]).run(100)
    assert "no room for other" in machine.messages[0][1].body
    assert "load any that you had pinned" in machine.messages[0][1].body


@pytest.mark.parametrize("pid_host", [True, False])
def test_a_model_that_was_partly_on_the_card_takes_all_that_it_needs_after_a_restart(machine, watch, pid_host):
    machine.pid_host, machine.held, box = pid_host, 22 * GIB, machine.add()
    box.load("first", pinned=True)
    machine.held, box.lost = 17 * GIB, True
    box.load("second")
    watch()
    assert (box.starts, box.evicted, list(box.models)) == (2, [], ["first"])


def test_a_restart_that_would_cost_a_pin_waits_for_room(machine, watch):
    box = crowded(machine, pinned=True)
    rig = watch().run(900)
    assert (box.starts, rig.held()) == (1, "not_restartable")
    machine.held = 0
    rig.run(30)
    assert [model.pinned for model in box.models.values()] == [True, True]


@pytest.mark.usefixtures("remedy")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kept", [{"pinned": True}, {"keep_alive": DAY}], ids=str)
def test_a_keep_alive_survives_the_clients_next_requests(machine, watch, options, kept):
    box, rig = fallen(machine, context=1024, **kept, **options), watch()
    for _ in range(5):
        runner = box.models["tiny"]
        box.ask(context=1024, **options)
        rig.run(90)
    model = box.models["tiny"]
    assert model is runner
    assert model.vram == 4 * GIB
    assert (model.pinned, model.keep_alive) == (kept.get("pinned", False), kept.get("keep_alive"))
    assert rig.report.journal.kept == ()


@pytest.mark.usefixtures("remedy")
@pytest.mark.parametrize("options", [{}, {"num_batch": 256}], ids=str)
def test_options_that_a_runner_shows_for_sure_cost_no_further_load(machine, watch, options):
    box = fallen(machine, pinned=True, **options)
    watch()
    assert box.fits("tiny", 2048, options)


@pytest.mark.usefixtures("remedy")
def test_without_a_log_the_pin_survives_too(machine, watch):
    box, rig = fallen(machine, {"log_driver": False}, pinned=True, num_gpu=99), watch().run(60)
    box.ask(num_gpu=99)
    rig.run(60)
    assert (box.models["tiny"].pinned, box.models["tiny"].options) == (True, {"num_gpu": 99})


@pytest.mark.usefixtures("remedy")
def test_a_new_sidecar_gives_the_pin_back_too_once_a_pause_has_ended(machine, watch, tmp_path):
    box, rig = fallen(machine, pinned=True, num_thread=3), watch()
    write_pause(tmp_path, Pause(math.inf), machine.clock)
    rig.start()
    box.ask(num_thread=3)
    rig.run(60)
    assert not box.models["tiny"].pinned
    write_pause(tmp_path, Pause(), machine.clock)
    rig.run(10)
    assert box.models["tiny"].pinned


@pytest.mark.usefixtures("remedy")
@pytest.mark.parametrize("load", [{"context": 4096}, {"keep_alive": 600, "num_thread": 3}, {"num_gpu": 0}], ids=str)
def test_a_pin_that_a_request_ends_on_purpose_stays_ended(machine, watch, load):
    box, rig = fallen(machine, pinned=True), watch()
    box.load(**load)
    runner = box.models["tiny"]
    rig.run(60)
    assert box.models["tiny"] is runner
    assert not runner.pinned


@pytest.mark.usefixtures("remedy")
@pytest.mark.parametrize("before", ["an unload", "an unload during a pause", "a request"])
def test_only_the_first_request_after_a_remedy_can_have_its_pin_put_back(machine, watch, tmp_path, before):
    box, rig = fallen(machine, pinned=True), watch()
    write_pause(tmp_path, Pause(machine.clock.now() + 40 * ("pause" in before)), machine.clock)
    box.ask() if before == "a request" else box.models.clear()
    rig.run(30)
    box.ask(num_thread=3)
    rig.run(60)
    assert not box.models["tiny"].pinned


@pytest.mark.usefixtures("remedy")
def test_the_default_keep_alive_is_not_cut_down_to_what_was_left_of_it(machine, watch):
    box = fallen(machine, {"log_driver": False})
    machine.clock.sleep(200)
    watch().run(60)
    assert (box.models["tiny"].vram, box.models["tiny"].keep_alive) == (4 * GIB, None)


def test_a_forged_fallback_during_a_loss_cuts_no_request(machine, watch):
    box = machine.add(busy=True)
    box.load()
    rig = watch()
    box.lost = True
    box.load("forged")
    del box.models["forged"]
    assert (rig.run(600).container()["state"], box.starts) == ("fallback", 1)


def test_a_restart_waits_for_a_request_to_a_remote_model(machine, watch):
    box, rig = machine.add(), watch()
    box.is_forwarding = box.lost = True
    assert "remote model" in rig.run(900).container()["watchdog"]["why"]
    assert box.starts == 1
    box.is_forwarding = False
    rig.run(30)
    assert box.starts == 2
    assert not rig.status()["incidents"][0]["may_have_cut_a_request"]


def test_a_restart_with_a_client_connected_says_that_it_may_have_cut_a_request(machine, watch):
    box, rig = machine.add(has_a_client=True), watch(notify=["phone"])
    box.lost = True
    rig.run(120)
    assert box.starts == 2
    assert "A request may still have been open" in machine.messages[-1][1].body


def test_a_client_that_waits_for_the_vram_of_an_unloaded_model_is_waited_for(machine, watch):
    box = machine.add(has_a_client=True)
    box.load()
    rig = watch()
    box.lost = True
    box.load("other")
    rig.run(11)
    assert box.starts == 1
    rig.run(15)
    assert box.starts == 2


@pytest.mark.parametrize(
    ("command", "is_logged", "starts"),
    [
        (("sleep", "infinity"), False, 1),
        (("tail", "-f", "/dev/null"), False, 1),
        (("/keep-running.sh",), False, 1),
        (("/start.sh",), True, 2),
        (("sh", "-c", "sleep 5; ollama serve"), False, 2),
    ],
)
def test_only_a_container_that_starts_its_server_is_restarted_without_a_label(
    machine, watch, command, is_logged, starts
):
    box = machine.add(command=command, log_driver=is_logged)
    rig = watch()
    box.lost = True
    rig.run(900)
    assert box.starts == starts


def test_a_probe_that_times_out_after_the_guard_is_neither_a_success_nor_a_failure(machine, rig_of):
    def systemd(*arguments, apply):
        box.probe_is_slow |= apply
        return machine.systemd(*arguments, apply=apply)

    machine.guard, box = systemd, fallen(machine)
    rig = rig_of().run(100)
    assert (rig.container()["state"], rig.value("container_guarded")) == ("fallback", 0)
    assert [rig.value("remedies_total", remedy="guard", outcome=each) for each in ("success", "failure")] == [0, 0]
    box.probe_is_slow = False
    rig.until(lambda: rig.container()["state"] == "ok", within=90)
    assert (box.starts, rig.value("container_guarded")) == (1, 1)


def test_a_guarded_container_is_probed_again_soon_after_a_timeout(machine, watch):
    machine.guard, box = machine.systemd, machine.add()
    rig = watch()
    box.probe_is_slow = True
    rig.until(lambda: box.timeouts)
    box.probe_is_slow = False
    assert rig.run(30).container()["gpu_accessible"] is True


@pytest.mark.parametrize("sidecar_restarts", [False, True])
def test_a_card_that_an_admin_withdrew_is_neither_granted_nor_restarted_for(machine, watch, sidecar_restarts):
    machine.guard, box = machine.systemd, machine.add()
    rig = watch()
    box.guarded, box.lost = False, True
    if sidecar_restarts:
        rig.start()
    assert rig.run(35).value("container_guarded") == 0
    seen = rig.run(3600).container()
    assert (box.guarded, box.starts, rig.held()) == (False, 1, "not_restartable")
    assert "withdrawn" in seen["guard"]
    assert "withdrawn" in seen["findings"][0]["advice"]
    box.start()
    assert rig.run(30).value("container_guarded") == 1


def test_a_container_is_not_ok_when_only_its_card_is_withdrawn(machine, watch):
    machine.guard, box = machine.systemd, machine.add()
    rig = watch()
    box.guarded, box.lacks_a_card = False, True
    assert rig.run(20).container()["state"] == "at_risk"


def test_one_lasting_error_does_not_end_the_reading_of_systemds_list(machine, rig_of):
    def systemd(*arguments, apply):
        if errors:
            raise errors.pop()
        return machine.systemd(*arguments, apply=apply)

    machine.guard, box, errors = systemd, machine.add(), []
    rig = rig_of().run(30)
    errors.append(CannotGuardError("not now"))
    rig.run(60)
    box.guarded, box.lost = False, True
    assert (rig.run(600).held(), box.starts) == ("not_restartable", 1)


def test_a_mistake_in_one_url_is_shown_and_told_once_through_the_others(machine, watch):
    machine.add()
    rig = watch(notify=["phone"], mistakes=("URL 2 of --notify is not one URL.",))
    rig.start()
    assert rig.run(60).status()["warnings"] == ["Notifications: URL 2 of --notify is not one URL."]
    assert [message.body for _, message in machine.messages] == rig.status()["warnings"]


@pytest.mark.parametrize(("server", "up"), [(ROCM, None), ({}, 0)])
def test_nvml_is_missed_only_where_a_container_may_use_nvidias_cards(machine, watch, server, up):
    machine.read = lambda _: HostReading(problem="no container with a GPU starts")
    machine.add(**server)
    rig = watch()
    assert rig.value("source_up", source="nvml") == up
    assert len(rig.status()["warnings"]) == (up == 0)


@pytest.mark.parametrize("load_takes", [2, 4, 6])
def test_lines_that_are_forged_during_a_load_do_not_get_that_model_moved(machine, watch, load_takes):
    box, machine.guard = machine.add(), machine.systemd
    rig = watch()
    box.begin_load("tiny")
    box.forge_a_load("tiny")
    rig.run(load_takes)
    box.end_load("tiny")
    assert rig.run(60).container()["state"] == "ok"
    assert box.posted == []
