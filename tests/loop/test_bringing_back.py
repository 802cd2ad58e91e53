"""Models that are slow for another reason than a loss: a late driver, and a card that was full."""

import pytest

from staygpu_exporter.text import GIB
from staygpu_watchdog.policy.decision import Preflight
from tests.loop.ollama import CARD, NO_CARD, NO_CONTEXT, RECORD, Loaded, blob_of

BACK = Loaded(vram=4 * GIB, claimed=4 * GIB, context=1536, pinned=True)
NO_CARD_EITHER = Preflight(False, "a trial of the same server finds no card either")
LISTENING = f'{RECORD}"Listening on [::]:11434 (version 0.9.0)"'
ANSWERED = '[GIN] 2026/02/10 - 08:30:00 | 200 | 1s | ::1 | POST     "/api/chat"'


def causes(rig):
    return [fault["cause"] for fault in rig.container()["findings"]]


def moves(rig):
    return [move["outcome"] for move in rig.container()["moves"]]


def test_a_server_that_started_too_early_is_restarted_once_a_trial_finds_the_card(machine, watch):
    box, machine.discovery = machine.add(discovery=(NO_CARD,)), NO_CARD_EITHER
    rig = watch().run(600)
    assert (box.starts, causes(rig), machine.discoveries < 8) == (1, ["no_gpu"], True)
    assert "docker restart" not in rig.container()["findings"][0]["advice"]
    box.discovery, machine.discovery = (CARD,), Preflight(True, "")
    rig.until(lambda: rig.value("recoveries_total", outcome="success"), within=900)
    assert (box.starts, rig.value("faults_total", cause="started_before_driver")) == (2, 1)


@pytest.mark.parametrize("overtaken", [1, 2])
@pytest.mark.parametrize(("lead", "starts"), [(0.01, 2), (5, 1)])
def test_an_access_line_that_only_overtook_the_first_lines_does_not_discredit_them(
    machine, watch, overtaken, lead, starts
):
    box = machine.add(discovery=(NO_CARD,))
    box.let_overtake(ANSWERED, overtaken, lead)
    watch().run(300)
    assert box.starts == starts


@pytest.mark.parametrize(
    ("age", "lines"),
    [(0, [LISTENING, ANSWERED, NO_CARD, CARD]), (5000, [f"{'x' * 2**20} {LISTENING} {NO_CARD}"])],
    ids=["ahead of the real card", "with its own time, in the rest of an overlong line"],
)
def test_a_forged_search_for_gpus_gets_no_restart(machine, watch, age, lines):
    box = machine.add()
    box.lines.clear()
    machine.clock.sleep(age)
    box.print(*lines)
    watch().run(200)
    assert (box.starts, machine.discoveries) == (1, 0)


def test_nor_does_a_forged_start_after_a_loss_that_the_guard_cured(machine, watch):
    machine.guard, box = machine.systemd, machine.add()
    rig = watch()
    box.start()
    box.lost = True
    box.print(NO_CONTEXT)
    rig.run(60)
    box.print(LISTENING, NO_CONTEXT, NO_CARD)
    rig.run(200)
    assert (box.lost, box.starts) == (False, 2)


def test_a_restart_that_did_not_help_is_repeated_only_after_a_trial_failed_and_another_passed(machine, watch):
    box, rig = machine.add(discovery=(NO_CARD,)), watch()
    rig.run(1000).start()
    assert (rig.run(1000).held(), box.starts) == ("not_cured", 2)
    machine.discovery = NO_CARD_EITHER
    rig.until(lambda: causes(rig) == ["no_gpu"], within=1000)
    machine.discovery = Preflight(True, "")
    assert (rig.run(1000).held(), box.starts) == ("not_cured", 3)


@pytest.mark.parametrize(
    "case", ["no trial", "observe", "forged", "forged after rotation", "by request", "unsupported"]
)
def test_these_never_get_that_restart(machine, watch, case):
    too_old, hidden = (
        f'{RECORD}"[0] CUDA GPU is too old"',
        f'{RECORD}"user overrode visible devices" CUDA_VISIBLE_DEVICES=-1',
    )
    box = machine.add(
        discovery={"by request": (hidden, NO_CARD), "unsupported": (too_old, NO_CARD)}.get(
            case, (CARD,) if "forged" in case else (NO_CARD,)
        )
    )
    if case == "forged after rotation":
        box.lines.clear()
        machine.clock.sleep(100)
    if "forged" in case:
        box.print(LISTENING, NO_CARD)
    if case == "no trial":
        machine.discovery = Preflight(None, "the proxy does not allow it")
    rig = watch(mode="observe" if case == "observe" else "restart").run(300)
    assert (box.starts, bool(machine.discoveries)) == (1, case == "no trial")
    if case in ("no trial", "observe"):
        assert "docker restart" in rig.container()["findings"][0]["advice"]


def stranded(machine, free):
    box, machine.held = machine.add(), 24 * GIB - free
    box.load(context=1536, pinned=True)
    return box


@pytest.mark.parametrize(("free", "placement"), [(0, "cpu"), (2 * GIB, "partial")])
def test_a_stranded_model_names_the_holder_and_is_moved_back_once_the_room_has_lasted(machine, watch, free, placement):
    box, rig = stranded(machine, free), watch()
    seen = rig.container()
    assert (seen["state"], seen["models"][0]["placement"], "neighbour holds" in seen["summary"]) == (
        "degraded",
        placement,
        True,
    )
    assert rig.value("model_fault_active", model="tiny", cause="vram_exhausted") == 1
    machine.held = 0
    seen = rig.run(10).container()
    assert ("There is room for tiny again" in seen["summary"], "Stop" in seen["findings"][0]["advice"]) == (True, False)
    assert moves(rig.run(280)) == []
    assert (moves(rig.run(30)), box.models["tiny"], box.starts, rig.container()["state"]) == (
        ["success"],
        BACK,
        1,
        "ok",
    )


def test_a_holder_that_comes_and_goes_causes_no_move(machine, watch):
    _, rig = stranded(machine, 0), watch()
    for turn in range(12):
        machine.held = 23 * GIB * (turn % 2)
        rig.run(30 if turn % 2 else 240)
    assert moves(rig) == []


@pytest.mark.parametrize("obstacle", ["busy", "never", "observe"])
def test_a_stranded_model_is_left_alone_and_never_restarted(machine, watch, obstacle):
    box = stranded(machine, 0)
    box.busy, machine.held = obstacle == "busy", 0
    rig = watch(move_back_after=60 * (obstacle != "never"), mode="observe" if obstacle == "observe" else "restart")
    assert (moves(rig.run(600)), box.starts) == ([], 1)


def test_a_move_that_did_not_help_waits_for_more_room(machine, watch):
    box = stranded(machine, 0)
    box.room, machine.held = 0, 12 * GIB
    rig = watch(move_back_after=60).run(600)
    rig.start()
    assert (moves(rig.run(600)), rig.held(), box.starts, box.models["tiny"].pinned) == (
        ["failure"],
        "not_cured",
        1,
        True,
    )
    box.room, machine.held = None, 0
    assert moves(rig.run(100)) == ["failure", "success"]


def test_no_move_is_made_where_ollama_would_evict_another_model_for_it(machine, watch):
    box = machine.add()
    box.load("first")
    machine.held = 20 * GIB
    box.load()
    machine.held = int(15.1 * GIB)  # 4.9 GiB are free, but Ollama counts 4.5 for a model that holds 4
    rig = watch(move_back_after=60).run(200)
    assert moves(rig) == []
    machine.held = 14 * GIB
    assert moves(rig.run(100)) == ["success"]


def test_no_holder_is_blamed_where_only_the_drivers_own_share_keeps_a_model_off_the_card(machine, watch):
    machine.add(discovery=(CARD.replace("24.0", "4.6"),), room=4 * GIB).load()
    seen = watch().container()
    assert (seen["state"], "larger than the card" in seen["summary"]) == ("ok", True)


def test_a_model_that_is_larger_than_the_card_is_no_fault_and_says_so(machine, watch):
    machine.add(discovery=(CARD.replace("24.0", "3.0"),), room=3 * GIB).load()
    seen = watch().container()
    assert (seen["state"], "larger than the card" in seen["summary"], seen["models"][0]["gpu_layers_ratio"]) == (
        "ok",
        True,
        0.6,
    )


def test_requests_count_as_on_the_cpu_only_while_a_model_is_there(machine, watch):
    def ask(times):
        box.print(*[ANSWERED] * times)

    box, rig = machine.add(), watch(mode="observe")
    box.load()
    ask(2)
    box.lost = True
    box.load()
    ask(3)
    rig.run(30)
    box.lost = False
    box.load()
    ask(4)
    assert (rig.run(30).value("requests_on_cpu_total"), rig.value("generated_tokens_total")) == (3, None)


@pytest.mark.parametrize(
    ("was_lost", "is_lost", "lead", "counted"),
    [(False, True, 0.01, 3), (True, True, 0.01, 3), (True, False, 0.01, 0), (False, True, 5, 0), (True, False, 5, 3)],
)
def test_requests_whose_lines_only_just_overtook_the_end_of_a_load_count_where_that_load_went(
    machine, watch, was_lost, is_lost, lead, counted
):
    box = machine.add()
    for box.lost in (was_lost, is_lost):
        box.load()
    for _ in range(3):
        box.let_overtake(ANSWERED, 1, lead)
    rig = watch(mode="observe")  # only now, so that the log is read before NVML shows where the model is
    assert rig.run(30).value("requests_on_cpu_total") == counted
    rig.start()
    assert rig.run(30).value("requests_on_cpu_total") == counted


def test_requests_go_on_counting_when_the_last_line_of_a_load_never_comes(machine, watch):
    box = machine.add()
    box.lost = True
    box.load()
    box.lines.pop()
    rig = watch(mode="observe").run(600)
    for _ in range(5):
        box.print(ANSWERED)
        rig.run(2)
    assert rig.value("requests_on_cpu_total") >= 4  # the latest may yet turn out to belong to that load


def test_a_sidecar_that_starts_during_a_load_counts_no_request_again(machine, watch):
    box = machine.add(room=0)
    box.load("slow")
    box.room, rig = None, watch(mode="observe")
    rig.run(10)
    box.print(f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of("big")}"', *[ANSWERED] * 10)
    assert rig.run(20).value("requests_on_cpu_total") == 10
    rig.start()
    rig.run(10)
    box.print(ANSWERED)
    assert rig.run(30).value("requests_on_cpu_total") in (10, 11)  # the last may yet belong to that load


def test_a_model_that_the_api_lists_late_is_shown_at_once(machine, watch):
    box, rig = machine.add(version="0.32.15"), watch()
    box.load()
    model = box.models.pop("tiny")
    rig.until(lambda: rig.value("model_loads_total", placement="gpu"))
    rig.run(1)
    box.models["tiny"] = model
    rig.until(lambda: rig.container()["models"], within=2.5)


def test_two_containers_are_not_moved_into_the_same_room(machine, watch):
    first, second = stranded(machine, 0), machine.add("other")
    second.load()
    machine.held = 19 * GIB
    rig = watch(move_back_after=60).run(300)
    assert (moves(rig), rig.container("other")["moves"], first.models["tiny"]) == (["success"], [], BACK)
