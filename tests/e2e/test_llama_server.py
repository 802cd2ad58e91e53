"""llama.cpp's real server. Its build hides the placement lines, so NVML has to decide."""

import pytest

from tests.harness import until
from tests.harness.lab import LlamaServer

QUICK = ("--probe-interval", "1", "--interval", "1")


def test_a_server_that_never_reloads_is_left_alone_while_it_works(lab, start):
    box, sidecar = LlamaServer(lab, "-m", "/models/tiny.gguf"), start(*QUICK, "--at-risk-quiet", "0")
    sidecar.wait_for("model_placement", placement="gpu")
    started = box.started_at()
    box.revoke()
    sidecar.wait_for_hold("busy")
    sidecar.wait_for_probes()
    assert box.ask()["tokens_predicted"] > 0
    assert (box.started_at(), sidecar.container()["state"]) == (started, "at_risk")


def test_a_router_that_falls_back_is_cured_and_its_model_reloaded(lab, start):
    box = LlamaServer(lab, "--models-dir", "/models")
    observer = start(*QUICK, "--mode", "observe")
    observer.wait_for_state("ok")
    assert observer.samples("model_placement") == [], "polling must load nothing"
    box.revoke()
    box.ask()
    observer.wait_for_state("fallback")
    observer.wait_for("model_placement", model="tiny", placement="cpu")
    observer.kill()

    sidecar = start(*QUICK)
    sidecar.wait_for_cure()
    sidecar.wait_for("model_placement", model="tiny", placement="gpu")


def test_a_sleeping_model_is_not_woken_and_a_loss_meanwhile_is_cured(lab, start):
    box, sidecar = LlamaServer(lab, "-m", "/models/tiny.gguf", "--sleep-idle-seconds", "5"), start(*QUICK)
    until(lambda: "entering sleeping state" in box.log(), every=0.5)
    until(lambda: sidecar.container().get("state") == "ok" and not sidecar.container()["models"])
    sidecar.wait_for_probes()
    assert "exiting sleeping state" not in box.log()
    box.revoke()
    sidecar.wait_for_cure()


def test_a_server_that_started_without_the_card_is_degraded_and_not_restarted(lab, start):
    lab.switch("unplugged")
    LlamaServer(lab, "-m", "/models/tiny.gguf", "-ngl", "99")
    lab.mend("unplugged")
    sidecar = start(*QUICK)
    sidecar.wait_for("model_placement", placement="cpu")
    sidecar.wait_for("fault_active", cause="no_gpu")
    sidecar.assert_leaves_alone()


def test_the_token_counters_agree_with_the_servers_own(lab, start):
    box, sidecar = LlamaServer(lab, "-m", "/models/tiny.gguf"), start(*QUICK)
    sidecar.wait_for_state("ok")
    assert sidecar.value("generated_tokens_total") is None
    timings = [box.ask()["timings"] for _ in range(3)]
    sidecar.wait_for("generated_tokens_total", sum(each["predicted_n"] for each in timings))
    assert sidecar.value("prompt_tokens_total") == sum(each["prompt_n"] for each in timings)
    for ours, theirs in (("generation", "predicted"), ("prompt", "prompt")):
        assert sidecar.value(f"{ours}_seconds_total") == pytest.approx(
            sum(each[f"{theirs}_ms"] for each in timings) / 1000, abs=1e-4
        )
