"""Hints and the advice about contexts never mislead, and no line of a log breaks them."""

import re
from datetime import UTC, datetime

from staygpu_exporter.diagnose.verdict import diagnose
from staygpu_exporter.text import GIB
from tests.loop.ollama import CARD, RECORD, access_line, blob_of

START = 1770000000
LISTENING = f'{RECORD}"Listening on [::]:11434 (version 0.9.0)"'
NEGATIVE_LAYERS = (
    f'{RECORD}offload library=cuda layers.requested=-1 layers.model=-1 layers.offload=1 memory.available="[1 GiB]"',
    f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of("forged")} --ctx-size 8192"',
    "load_tensors: CUDA0 model buffer size = 1.00 MiB",
    "llama_memory_recurrent: CUDA0 RS buffer size = 1.00 MiB",
    "llama_context: CUDA0 compute buffer size = 1.00 MiB",
    f'{RECORD}"llama runner started in 1.00 seconds"',
)


def judged(*lines):
    return diagnose(iter(["\n".join(lines) + "\n"]))


def hints(rig):
    return {each["hint"]: f"{each['summary']} {each['advice']}" for each in rig.container()["hints"]}


def record(at):
    return f"time={datetime.fromtimestamp(START + at, UTC):%Y-%m-%dT%H:%M:%S}Z level=INFO source=s.go:1 msg="


def request(at):
    return f'[GIN] {datetime.fromtimestamp(START + at, UTC):%Y/%m/%d - %H:%M:%S} | 200 | 5s | ::1 | POST "/api/chat"'


def load(at, name, context=4096, weights=4.0, cache=0.5, free=23.0):
    return (
        f"{record(at)}offload library=cuda layers.requested=-1 layers.model=33 layers.offload=33 "
        f'memory.available="[{free} GiB]" memory.required.full="{weights + cache + 0.5:.1f} GiB" '
        f'memory.required.kv="{cache} GiB" memory.weights.total="{weights} GiB" memory.graph.full="100.0 MiB"',
        f'{record(at)}"starting llama server" cmd="ollama runner --model {blob_of(name)} --ctx-size {context}"',
        "load_tensors: offloaded 33/33 layers to GPU",
        f"load_tensors: CUDA0 model buffer size = {weights * 1024:.2f} MiB",
        f'{record(at + 2)}"llama runner started in 2.00 seconds"',
    )


def cut(at, tokens):
    return f'{record(at)}"truncating input prompt" limit=4096 prompt={tokens} keep=5 new=4096'


def advised_context(found):
    return max((int(n) for hint in found.hints for n in re.findall(r"CONTEXT_LENGTH=(\d+)", hint.advice)), default=0)


def test_a_negative_count_of_layers_does_not_crash_diagnose():
    judged(LISTENING, CARD, *NEGATIVE_LAYERS)


def test_a_negative_count_of_layers_does_not_blind_the_sidecar(machine, watch):
    box = machine.add()
    rig = watch()
    box.print(*NEGATIVE_LAYERS)
    box.load()
    assert rig.run(60).container()["state"] == "ok"
    rig.start()
    assert rig.run(60).container()["state"] == "ok"


def test_a_cut_prompt_is_not_measured_by_a_model_that_loaded_later():
    chat = (LISTENING, CARD, *load(0, "chat", weights=19.0, cache=1.0), cut(10, 60000))
    assert advised_context(judged(*chat)) == 0
    assert advised_context(judged(*chat, *load(20, "embedder", 8192, 0.2, 0.1, free=2.5))) < 16384


def test_no_huge_context_is_advised_where_nothing_says_that_it_fits():
    assert advised_context(judged(LISTENING, CARD, cut(0, 900000))) == 0


def test_a_cured_cut_stays_cured_when_another_model_loads():
    cured = (LISTENING, CARD, *load(0, "chat"), cut(10, 6000), *load(900, "chat", 8192))
    assert not judged(*cured).hints
    assert not judged(*cured, *load(1000, "embedder", 2048, 0.2, 0.1)).hints


def test_the_limit_of_models_is_not_blamed_for_a_card_that_a_neighbour_holds(machine, watch):
    box = machine.add(keep_alive=300)
    machine.held, rig = 18 * GIB, watch()
    for name in ("tried", "once"):
        box.load(name)
        rig.run(300)
        del box.models[name]
    for name in "ab" * 5:
        box.make_room()
        box.load(name)
        rig.run(20)
    assert "OLLAMA_MAX_LOADED_MODELS" not in hints(rig)["evictions"]


def test_a_keep_alive_is_never_advised_that_is_no_longer_than_the_present_one():
    config = f'{record(0)}"server config" env="map[OLLAMA_KEEP_ALIVE:48h0m0s]"'
    loads = [line for day in (0, 3) for n in range(5) for line in load(day * 86400 + n * 60, f"m{n}", weights=1.0)]
    assert not any("KEEP_ALIVE=24h" in hint.advice for hint in judged(config, LISTENING, CARD, *loads).hints)


def test_a_server_that_was_never_idle_is_not_told_to_raise_its_keep_alive():
    """Two models that cannot fit together take turns of ten minutes, with a request every half minute."""
    lines = [LISTENING, CARD]
    for turn in range(10):
        lines += [
            *load(turn * 600, "ab"[turn % 2], weights=18.0),
            *(request(turn * 600 + n) for n in range(10, 600, 30)),
        ]
    assert [f"{hint.summary} {hint.advice}" for hint in judged(*lines).hints if hint.hint == "cold_loads"] == []


def test_thrashing_that_ended_days_ago_is_not_the_state_at_the_end_of_a_log():
    loads = [line for n in range(8) for line in load(n * 20, "chat", 4096 * (1 + n % 2))]
    assert judged(LISTENING, CARD, *loads, *(request(3600 * n) for n in range(1, 72))).state == "ok"


def test_one_unload_by_hand_does_not_hide_later_thrashing():
    loads = [line for n in range(40) for line in load(3600 + n * 20, "chat", 4096 * (1 + n % 2))]
    assert judged(LISTENING, CARD, *loads).faults
    assert judged(LISTENING, CARD, *load(0, "chat"), *load(60, "chat"), *loads).faults


def test_forged_loads_are_no_thrashing_of_a_model_that_once_expired(machine, watch):
    box = machine.add(keep_alive=3600)
    rig = watch(notify=["phone"])
    box.load()
    rig.run(60)
    del box.models["tiny"]
    rig.run(7200)
    box.load()
    rig.run(60)
    for turn in range(8):
        box.print(
            f'{RECORD}"starting llama server" cmd="ollama runner --model {blob_of("tiny")} --ctx-size {9000 + turn}"',
            "load_tensors: CUDA0 model buffer size = 4096.00 MiB",
            f'{RECORD}"llama runner started in 1.00 seconds"',
            access_line("/api/chat"),
        )
        rig.run(10)
    assert [each["cause"] for each in rig.run(60).container()["findings"]] == []


def vision_load(context, cache, free=22.0):
    """With the sizes of mistral-small. The graph is for the largest image, whatever the context."""
    return (
        f'{RECORD}"starting runner" cmd="ollama runner --ollama-engine --model {blob_of("tiny")}"',
        f'{RECORD}"gpu memory" library=CUDA free="{free} GiB"',
        f'{RECORD}"loading model" "model layers"=41 requested=-1',
        f'{RECORD}load request="{{Operation:commit Parallel:1 KvSize:{context} GPULayers:40[ID:0]}}"',
        f'{RECORD}"offloaded 40/41 layers to GPU"',
        f'{RECORD}"model weights" device=CUDA0 size="12.7 GiB"',
        f'{RECORD}"model weights" device=CPU size="1.7 GiB"',
        f'{RECORD}"kv cache" device=CUDA0 size="{cache} GiB"',
        f'{RECORD}"compute graph" device=CUDA0 size="167.7 MiB"',
        f'{RECORD}"compute graph" device=CPU size="9.0 GiB"',
        f'{RECORD}"llama runner started in 1.00 seconds"',
    )


def test_a_context_is_not_said_to_fit_beside_a_graph_that_is_for_images():
    """The weights and the graph alone are more than was free, so no context fits."""
    found = judged(CARD, *vision_load(40960, 6.25))
    assert [group.examples[0].summary for group in found.faults if group.examples[0].fitting_context] == []


def test_the_graph_of_a_projector_on_the_cpu_is_part_of_the_need():
    assert judged(CARD, *vision_load(16384, 2.5)).loads[0].need > 22 * GIB


def test_a_context_that_llama_cpp_shortened_itself_does_not_count_as_weights():
    found = judged(
        "build: 9222 (abcdef0) with GNU 13.3.0 for Linux x86_64",
        "srv    load_model: loading model '/models/m.gguf'",
        "common_params_fit_impl: projected to use 41000 MiB of device memory vs. 4000 MiB of free device memory",
        "common_params_fit_impl: cannot meet free memory target of 1024 MiB, need to reduce device memory by 38024 MiB",
        "common_params_fit_impl: context size reduced from 262144 to 4096 -> need 36288 MiB less memory in total",
        "llama_model_load_from_file_impl: using device CUDA0 (Card) (0000:01:00.0) - 4000 MiB free",
        "load_tensors: offloaded 20/37 layers to GPU",
        "load_tensors:   CPU_Mapped model buffer size =  1800.00 MiB",
        "load_tensors:        CUDA0 model buffer size =  2100.00 MiB",
        "llama_kv_cache: size =  576.00 MiB (  4096 cells,  36 layers,  4/1 seqs), K (f16):  288.00 MiB",
        "llama_context:      CUDA0 compute buffer size =   300.00 MiB",
        "main: model loaded",
    )
    assert found.loads[0].need < 8 * GIB


def test_a_model_is_not_moved_back_whose_projector_cannot_fit(machine, watch):
    box = machine.add(room=4 * GIB)
    box.load(pinned=True)
    box.print(*vision_load(16384, 2.5))
    assert watch().run(900).container()["moves"] == []


def test_polls_after_a_request_do_not_hide_cold_loads_in_a_saved_log():
    lines = [LISTENING, CARD]
    for at in range(0, 6000, 1000):
        poll = request(at + 990).replace('POST "/api/chat"', 'GET "/api/ps"')
        lines += [*load(at, "chat"), request(at + 10), poll]
    assert [hint.hint for hint in judged(*lines).hints] == ["cold_loads"]
