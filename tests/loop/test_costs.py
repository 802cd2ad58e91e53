"""Reloads, hints and the advice after a failed move, in the real loop."""

import pytest

from staygpu_exporter.text import GIB, MIB
from tests.loop.ollama import RECORD, blob_of


@pytest.fixture
def box(machine):
    return machine.add(keep_alive=300)


def hints(rig, name="box"):
    return {each["hint"]: f"{each['summary']} {each['advice']}" for each in rig.container(name)["hints"]}


def reloads(rig):
    counts = {reason: rig.value("model_reloads_total", reason=reason) for reason in ("options", "evicted", "expired")}
    return {reason: count for reason, count in counts.items() if count}


def come_and_go(box, rig, times, stays, **options):
    for _ in range(times):
        box.load(**options)
        box.answer()
        rig.run(stays)
        del box.models["tiny"]
        rig.run(200)


def test_cold_loads_are_a_hint_from_the_fifth_on_and_for_a_day(machine, box, watch):
    rig = watch(notify=["phone"])
    come_and_go(box, rig, 5, stays=300)
    assert hints(rig) == {}
    come_and_go(box, rig, 1, stays=300)
    assert hints(rig)["cold_loads"].startswith("5 of the last 5 requests waited about")
    assert hints(rig)["cold_loads"].endswith("Set `OLLAMA_KEEP_ALIVE=1h`.")
    assert (rig.container()["state"], machine.messages) == ("ok", [])
    machine.clock.sleep(86400)
    assert hints(rig.run(60)) == {}


def test_a_keep_alive_that_a_client_sends_is_not_blamed_on_the_server(box, watch):
    rig = watch()
    come_and_go(box, rig, 6, stays=30, keep_alive=30)
    assert "A client sends that `keep_alive`" in hints(rig)["cold_loads"]


def test_an_unload_by_the_owner_is_deliberate(box, watch):
    rig = watch()
    come_and_go(box, rig, 7, stays=120)
    assert reloads(rig) == {}


def test_models_that_cannot_fit_together_are_said_to(machine, box, watch):
    rig = watch()
    for name in "abcdef" * 2:
        box.make_room()
        box.load(name)
        rig.run(20)
    assert reloads(rig) == {"evicted": 6}
    assert "They cannot fit together" in hints(rig)["evictions"]


def test_thrashing_is_told_once_and_ends_ten_minutes_after_it_stops(machine, box, watch):
    rig = watch(notify=["phone"])
    for turn in range(40):
        box.ask(num_thread=2 + turn % 2)
        rig.run(10)
    assert reloads(rig) == {"options": 39}
    assert "Have every client send the same `num_thread`" in machine.messages[0][1].body
    assert rig.run(600).container()["state"] == "ok"
    assert len(machine.messages) == 2


def test_a_move_of_staygpus_is_no_reload(machine, box, watch):
    machine.held = 24 * GIB
    box.load(pinned=True)
    rig, machine.held = watch(), 0
    rig.run(400)
    assert rig.value("remedies_total", remedy="move_back", outcome="success") == 1
    assert reloads(rig) == {}


def test_forged_loads_and_cuts_raise_no_remedy_and_grow_nothing(box, watch):
    box.load(pinned=True)
    rig, series = watch(), []
    for turn in range(1500):
        model = blob_of("tiny" if turn % 2 else str(turn))
        box.print(
            f'{RECORD}"starting llama server" cmd="ollama runner --model {model} --ctx-size {9000 + turn}"',
            "load_tensors: CUDA0 model buffer size = 4096.00 MiB",
            f'{RECORD}"llama runner started in 1.00 seconds"',
            f'{RECORD}"truncating input prompt" limit=1 prompt={turn}',
            f'[GIN] 2026/02/10 - 08:30:00 | 200 | 1s | 10.0.{turn // 250}.{turn % 250} | POST "/api/chat"',
        )
        if turn % 500 == 499:
            series.append(rig.run(20).series())
    seen = rig.run(400).container()
    assert seen["attempts"] == seen["moves"] == seen["kills"] == seen["findings"] == []
    assert len(set(series)) == 1
    kept = rig.loop._monitor._watches["box"].observed.log.reloads
    assert max(len(kept.all), len(kept.cuts), len(kept.stays)) <= 500


def test_a_full_card_is_a_hint_for_a_container_that_holds_none_of_it(machine, box, watch):
    machine.add("other").load()
    machine.held = machine.free() - 100 * MIB
    rig = watch().run(60)
    assert "neighbour holds 19.9 GiB and other holds 4.0 GiB. Have neighbour use less" in hints(rig)["card_full"]
    assert hints(rig, "other") == {}
    machine.held = 0
    assert hints(rig.run(10)) == {}


def test_after_a_failed_move_the_advice_is_what_is_left_and_no_retry_is_promised(machine, box, watch):
    box.room = GIB
    box.load(pinned=True)
    rig = watch(notify=["phone"])
    rig.until(lambda: rig.value("remedies_total", remedy="move_back", outcome="failure"))
    for seen in (rig.run(2).container(), rig.run(1800).container()):
        assert seen["watchdog"]["held"] == "not_cured"
        assert seen["watchdog"]["until"] is None
        assert seen["findings"][0]["advice"].startswith("Loading it again did not help")
    assert "cures it" not in machine.messages[-1][1].body
