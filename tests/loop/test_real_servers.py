"""Ways in which real servers differ from the made-up one, each written into it."""

import pytest

from staygpu.status import wording
from staygpu_exporter.engines.ggml.arguments import model_key
from staygpu_exporter.gpus.nvidia.join import join
from staygpu_exporter.gpus.nvidia.nvml import NvmlReading
from staygpu_exporter.model.errors import ForbiddenError
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import GIB, MIB
from tests.loop.ollama import RECORD, blob_of

CRASH = (
    "CUDA error: an illegal memory access was encountered",
    f'{RECORD}"llama runner terminated" error="exit status 2"',
)


def rewrite(box, *pairs):
    for old, new in pairs:
        box.lines = [line.replace(old, new) for line in box.lines]


def change_runners(machine, change):
    """`change` takes a runner, and gives another or None."""

    def read(containers):
        host = type(machine).read(machine, containers)
        return replace(
            host, runners={key: tuple(filter(None, map(change, each))) for key, each in host.runners.items()}
        )

    machine.read = read


def is_of(runner, name):
    return runner.arguments.model == model_key(blob_of(name))


def other_server(machine, image, answers, vram, arguments):
    def call(path, *_):
        if isinstance(answers[path], Exception):
            raise answers[path]
        return answers[path]

    box = machine.add(image=image, discovery=())
    box.load()
    box.lines, box.models["tiny"].vram, box.call = [], vram, call
    change_runners(machine, lambda runner: replace(runner, arguments=arguments))
    return box


@pytest.mark.parametrize("held", [0, 24 * GIB - 4300 * MIB])
def test_a_forced_num_gpu_loads_every_layer_though_the_servers_estimate_stays_split(machine, watch, held):
    box = machine.add()
    box.load(pinned=True, num_gpu=99)
    rewrite(box, ("layers.offload=5", "layers.offload=4"), ("[24576 MiB]", "[4300 MiB]"))
    box.models["tiny"].claimed, machine.held = int(3.4 * GIB), held
    assert watch().run(400).container()["state"] == "ok"
    assert box.posted == []


def test_a_cuda_context_alone_does_not_put_a_model_on_the_gpu(machine, watch):
    box = machine.add()
    box.load(device="CPU")
    box.models["tiny"].vram = 300 * MIB
    seen = watch().container()
    assert seen["state"] == "degraded"
    assert seen["models"][0]["placement"] == "cpu"


@pytest.mark.parametrize("crashed", ["older", "newer"])
def test_a_crash_is_a_fault_although_nvml_still_shows_a_runner(machine, watch, crashed):
    box = machine.add()
    box.load("older", pinned=True)
    box.load("newer", pinned=True)
    rig = watch()
    box.print(*CRASH)
    rig.run(10)
    change_runners(machine, lambda runner: None if is_of(runner, crashed) else runner)
    seen = rig.run(60).container()
    assert [fault["cause"] for fault in seen["findings"]] == ["runner_crash"]
    assert {model["name"]: model["placement"] for model in seen["models"]}[crashed] == "unknown"


def test_a_model_whose_runner_was_killed_is_not_on_the_gpu(machine, watch):
    box = machine.add()
    box.load(pinned=True)
    rig = watch()
    change_runners(machine, lambda _: None)
    assert rig.run(30).container()["state"] == "unknown"
    assert "its runner has ended" in rig.container()["summary"]


def test_an_empty_list_of_processes_proves_nothing_on_a_card_that_reports_no_memory(machine, watch):
    def read(containers):
        host = type(machine).read(machine, containers)
        gpus = tuple(replace(gpu, memory_used=None, memory_free=None, memory_total=None) for gpu in host.gpus)
        return join(NvmlReading(replace(host, gpus=gpus), {"GPU-1": {}}), {}, host.runners)

    box, machine.read = machine.add(), read
    box.load(pinned=True)
    assert watch().run(200).container()["state"] == "ok"
    assert box.posted == []


@pytest.mark.parametrize("num_gpu", [-1, 0])
def test_a_load_is_still_its_runners_after_the_clock_was_set_forward_unwatched(machine, watch, num_gpu):
    box, machine.held = machine.add(), 24 * GIB
    box.load(pinned=True, num_gpu=num_gpu)
    machine.held = 0
    machine.clock.sleep(100)
    machine.clock.booted_at += 60
    assert watch().run(400).container()["state"] == "ok"


def test_a_runner_that_matches_no_listed_model_holds_up_no_move_of_another(machine, watch):
    shards = RunnerArguments("/blobs/.ollama-split-abc/model-00001-of-00002.gguf")
    change_runners(machine, lambda runner: replace(runner, arguments=shards) if is_of(runner, "big") else runner)
    box, rig = machine.add(starts_lost=True), watch(max_restarts=0)
    box.load("big", pinned=True)
    box.load("small", pinned=True)
    rewrite(box, (blob_of("big"), shards.model))
    rig.run(120)
    box.lost = False
    rig.run(60)
    assert box.models["small"].vram == 4 * GIB


def test_a_model_that_was_pulled_again_while_loaded_keeps_its_runner(machine, watch):
    box = machine.add()
    box.load(pinned=True)
    call = box.call
    box.call = lambda path, body=None, *_: call(path, {"model": "a newer one"} if path == "/api/show" else body)
    seen = watch().run(200).container()
    assert seen["state"] == "ok"
    assert len(seen["models"]) == 1


def test_a_llama_server_that_sleeps_behind_an_api_key_is_ok(machine, watch):
    answers = {"/models": {"data": [{"id": "m", "meta": {"size": 4 * GIB}}]}, "/props": ForbiddenError("401")}
    box = other_server(machine, "ghcr.io/ggml-org/llama.cpp:server", answers, 4 * GIB, RunnerArguments("/m.gguf"))
    box.print("srv    load_model: loading model '/m.gguf'", "main: model loaded")
    rig = watch()
    box.print("srv  handle_sleep: server is entering sleeping state")
    box.models["tiny"].vram = 300 * MIB
    assert rig.run(200).container()["state"] == "ok"


def test_a_routers_child_that_is_still_downloading_is_no_fault(machine, watch):
    loading = {"id": "m", "status": {"value": "loading", "args": ["llama-server", "-hf", "a/b"]}}
    other_server(machine, "ghcr.io/ggml-org/llama.cpp:server", {"/models": {"data": [loading]}}, 0, RunnerArguments())
    assert watch().run(200).status()["incidents"] == []


def test_model_runner_with_fewer_layers_by_request_is_ok(machine, watch):
    answers = {"/engines/ps": [{"model_name": "ai/tiny"}], "/models": []}
    box = other_server(machine, "docker/model-runner", answers, 2 * GIB, RunnerArguments("/m.gguf", gpu_layers=2))
    box.print(
        'level=INFO msg="Loading backend runner" backend=llama.cpp model=ai/tiny mode=completion',
        'level=INFO msg="load_tensors: offloaded 2/5 layers to GPU"',
        'level=INFO msg="load_tensors: CUDA0 model buffer size = 2000.00 MiB"',
        'level=INFO msg="load_tensors: CPU_Mapped model buffer size = 2000.00 MiB"',
        'level=INFO msg="main: model loaded"',
    )
    seen = watch().run(400).container()
    assert seen["models"][0]["placement"] == "partial"
    assert seen["state"] == "ok"


def test_all_is_not_well_while_a_named_container_is_missing(machine, watch):
    machine.add()
    listing = machine.containers
    machine.containers = lambda: replace(listing(), missing="there is no container named ollama")
    rig = watch().run(60)
    assert rig.container()["state"] == "ok"
    assert rig.status()["ok"] is False
    assert "a named container is missing" in wording.headline(rig.status())
