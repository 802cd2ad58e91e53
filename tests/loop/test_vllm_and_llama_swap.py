"""vLLM and llama-swap must not be restarted, or called well, on too little."""

import pytest

from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.text import GIB, MIB
from tests.loop.test_real_servers import other_server

MAY_RESTART = {"staygpu.mode": "restart"}


def llama_swap(machine, vram, state="ready", **arguments):
    running = {"running": [{"model": "tiny", "state": state, "cmd": "llama-server -m /m/a.gguf --port 5800"}]}
    image = "ghcr.io/mostlygeek/llama-swap:cuda"
    return other_server(machine, image, {"/running": running}, vram, RunnerArguments("/m/a.gguf", **arguments))


@pytest.mark.parametrize(("has_a_client", "starts"), [(False, 1), (True, 2)])
def test_a_request_that_vllm_still_counts_is_a_hang_only_while_a_client_waits(machine, watch, has_a_client, starts):
    answers, machine.utilization = {"/metrics": 'vllm:num_requests_running{model_name="m"} 1\n'}, 0
    box = other_server(machine, "vllm/vllm-openai:v0.10.0", answers, 20 * GIB, RunnerArguments())
    box.labels, box.command, box.has_a_client = MAY_RESTART, ("vllm", "serve", "m", "--port", "11434"), has_a_client
    watch().run(400)
    assert box.starts == starts


def test_a_llama_swap_that_serves_from_the_gpu_is_not_restarted_after_a_loss(machine, watch):
    box = llama_swap(machine, 4 * GIB)
    box.labels, machine.utilization = MAY_RESTART, 0
    rig, box.lost = watch(), True
    for _ in range(15):
        box.print('[INFO] Request 172.20.0.4 "POST /v1/chat/completions HTTP/1.1" 200 78 "httpx" 5.1s')
        rig.run(10)
    assert rig.container()["state"] == "at_risk"
    assert box.starts == 1


@pytest.mark.parametrize(("gpu_layers", "state"), [(None, "unknown"), (99, "ok")])
def test_vram_alone_does_not_place_a_model_that_was_fitted_to_a_full_card(machine, watch, gpu_layers, state):
    machine.held = 23 * GIB
    llama_swap(machine, 300 * MIB, gpu_layers=gpu_layers)
    assert watch().run(120).container()["state"] == state


def test_a_child_that_takes_long_to_start_has_not_missed_the_gpu(machine, watch):
    llama_swap(machine, 0, state="starting")
    assert watch().run(400).status()["incidents"] == []


def test_a_vllm_whose_worker_has_died_is_not_said_to_have_no_gpu(machine, watch):
    answers = {"/metrics": 'vllm:num_requests_running{model_name="m"} 0\n'}
    box = other_server(machine, "vllm/vllm-openai:v0.10.0", answers, 20 * GIB, RunnerArguments())
    rig = watch().run(20)
    assert rig.container()["state"] == "ok"
    box.models["tiny"].vram = 0
    assert rig.run(90).container()["state"] == "unknown"
    assert rig.status()["incidents"] == []
