"""vLLM and llama-swap, by stand-ins in real containers."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import PROJECT, until
from tests.harness.lab import BASE_IMAGE, GPU, Box

QUICK = ("--interval", "1", "--probe-interval", "1", "--stuck-after", "5")
MAY_RESTART = ("-l", "staygpu.mode=restart")


def vllm(lab, *options):
    lab.script("image", BASE_IMAGE)
    lab.docker("tag", BASE_IMAGE, image := "vllm/vllm-openai:latest")
    mount = f"{PROJECT}/tests/fixtures/vllm.py:/usr/local/bin/vllm:ro"
    lab.docker(
        "run", "-d", "--name", "box", "-v", mount, *GPU, *options, image, "python", "/usr/local/bin/vllm", "serve"
    )
    box = Box(lab, "box", port=8000)
    until(lambda: box.api("/ask?tokens=1") == {})
    return box


def test_vllm_shows_its_model_vram_requests_and_speed_and_a_failed_probe_restarts_nothing(lab, start):
    box, sidecar = vllm(lab, *MAY_RESTART), start(*QUICK, "--at-risk-quiet", "0")
    sidecar.wait_for("model_gpu_memory_bytes", 7 * 2**30, model="acme/tiny")
    sidecar.wait_for_state("ok")
    started = box.started_at()
    box.api("/ask?tokens=600")  # for twice as long as a proof may take
    sidecar.wait_for("generated_tokens_total", 600)
    assert sidecar.value("request_duration_seconds_count") == 1
    assert sidecar.container()["models"][0]["tokens_per_second"] == pytest.approx(50)
    assert sidecar.status()["incidents"] == []

    box.revoke()
    sidecar.wait_for_hold("busy")
    sidecar.wait_for_probes()
    assert box.started_at() == started


@pytest.mark.parametrize("label", [(), MAY_RESTART], ids=["without the label", "with it"])
def test_a_vllm_whose_engine_hangs_is_stuck_and_restarted_only_by_label(lab, start, label):
    box, sidecar = vllm(lab, *label), start(*QUICK)
    sidecar.wait_for_state("ok")
    started = box.started_at()
    box.processes("vllm serve")[-1].suspend()
    with ThreadPoolExecutor() as pool:
        pool.submit(box.api, "/ask?tokens=1")
        try:
            sidecar.wait_for_cure() if label else sidecar.wait_for_hold("observe_mode")
            assert [each["cause"] for each in sidecar.status()["incidents"]] == ["server_stuck"]
            assert (box.started_at() != started) is bool(label)
        finally:
            lab.docker("kill", "box")


def test_each_child_of_llama_swap_is_placed_a_swap_is_no_fault_and_only_running_is_asked(lab, start):
    lab.script("image", BASE_IMAGE)
    lab.docker("tag", BASE_IMAGE, image := "ghcr.io/mostlygeek/llama-swap:cuda")
    mounts = ("-v", f"{PROJECT}/tests/fixtures/llama_swap.py:/serve.py:ro", "-v", f"{lab.path}/model:/model:ro")
    lab.docker("run", "-d", "--name", "box", *mounts, *GPU, image, "python", "/serve.py")
    lab.add_llama_server("box")
    box, sidecar = Box(lab, "box", port=8080), start(*QUICK)
    sidecar.wait_for_state("ok")
    for model in ("tiny", "embed") * 4:
        box.api(f"/swap/{model}")
    sidecar.wait_for("model_placement", model="embed", placement="gpu")
    assert sidecar.container()["engine"] == "llama-swap"
    assert sidecar.status()["incidents"] == sidecar.container()["hints"] == []

    box.revoke()
    box.api("/swap/tiny")
    sidecar.wait_for("model_placement", model="tiny", placement="cpu")
    sidecar.wait_for_state("fallback")
    sidecar.wait_for_hold("observe_mode")
    assert set(re.findall(r'"GET (/\w+)', box.log())) == {"/running", "/swap"}
