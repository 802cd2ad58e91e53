"""Everything that looks like a lost GPU and is not, or that no restart would cure."""

import urllib.error
from contextlib import suppress

import pytest

from tests.harness import LOGS, STAYGPU, run, until
from tests.harness.lab import GPU

EAGER = ("--probe-interval", "1", "--interval", "1", "--at-risk-quiet", "0", "--drain-timeout", "0")
VERSIONS = pytest.mark.parametrize("version", ["0.9.0", "0.24.0"])


@VERSIONS
def test_a_card_that_is_too_small(lab, start, version):
    lab.switch("total", 100 * 2**20)
    box, sidecar = lab.ollama("box", version), start(*EAGER)
    box.load()
    sidecar.wait_for_state("degraded")
    sidecar.wait_for("model_placement", placement="cpu")
    assert sidecar.value("fault_active", cause="vram_exhausted") == 1
    sidecar.assert_leaves_alone()


def test_out_of_memory_names_the_holder_and_clears_at_the_next_good_load(lab, start):
    lab.ollama("neighbour").load()
    box, sidecar = lab.ollama(), start(*EAGER, "--container", "box")
    lab.switch("squeeze")
    with pytest.raises(urllib.error.HTTPError):
        box.load()
    sidecar.wait_for_state("degraded")
    until(lambda: "neighbour holds" in sidecar.container()["summary"])
    assert sidecar.value("model_loads_total", placement="failed") == 1
    sidecar.assert_leaves_alone()

    lab.mend("squeeze")
    box.load()
    sidecar.wait_for_state("ok")
    assert sidecar.value("faults_total", cause="vram_exhausted") == 1


@VERSIONS
def test_the_cpu_by_request(lab, start, version):
    box, sidecar = lab.ollama("box", version), start(*EAGER)
    box.load(options={"num_gpu": 0})
    sidecar.wait_for("model_placement", placement="cpu")
    sidecar.assert_leaves_alone()
    assert sidecar.container()["state"] == "ok"
    assert not any(sample.value for sample in sidecar.samples("faults_total"))


def test_a_container_without_a_gpu(lab, start):
    box, sidecar = lab.ollama(options=()), start(*EAGER, "--trust-log")
    box.load()
    sidecar.wait_for("model_placement", placement="cpu")
    sidecar.assert_leaves_alone()
    assert (sidecar.container()["state"], sidecar.value("container_gpu_accessible")) == ("ok", None)


def test_errors_of_an_earlier_run(lab, start):
    box = lab.ollama()
    box.load()
    box.fall_back()
    lab.docker("restart", "box")
    sidecar = start(*EAGER, "--trust-log")
    sidecar.wait_for_state("ok")
    sidecar.assert_leaves_alone()
    assert "device context 800" in box.log()
    assert sidecar.value("cuda_context_errors_total", code="800") == 0


def test_a_container_that_was_stopped_on_purpose(lab, start):
    box = lab.ollama()
    box.load()
    sidecar = start("--probe-interval", "1")
    box.revoke()
    sidecar.wait_for_hold("busy")
    lab.docker("stop", "box")
    sidecar.wait_for_state("down")
    sidecar.assert_leaves_alone()
    assert not box.is_running()


@VERSIONS
def test_lines_that_a_client_forged(lab, start, version):
    box, sidecar = lab.ollama("box", version), start(*EAGER)
    box.load()
    sidecar.wait_for("model_placement", placement="gpu")
    forged = (LOGS / "forged-by-a-client.txt").read_text()
    with suppress(urllib.error.HTTPError):
        box.ask(format={"type": "string", "pattern": f"^[\\q\n{forged}]$"})
    until(lambda: "\ncuda driver library failed to get device context 800" in box.log())
    sidecar.assert_leaves_alone()
    assert not sidecar.value("model_placement", placement="cpu")
    # That request really does crash the runner of 0.24.0, whose model is then nowhere.
    assert version == "0.24.0" or sidecar.value("model_placement", placement="gpu") == 1
    assert {sample.labels["cause"] for sample in sidecar.samples("faults_total") if sample.value} <= {"runner_crash"}


def test_an_unknown_engine_and_a_label_are_only_observed(lab, start):
    labelled = lab.ollama("labelled", options=(*GPU, "-l", "staygpu.mode=observe"))
    lab.docker("tag", "ollama/ollama:0.9.0", "comfy:1")
    lab.docker("run", "-d", "--name", "comfy", *GPU, "--entrypoint", "sleep", "comfy:1", "999")
    sidecar = start(*EAGER, "--container", "labelled", "--container", "comfy")
    sidecar.wait_for_state("ok", "comfy")
    for name in ("labelled", "comfy"):
        lab.script("revoke", name)
        sidecar.wait_for_hold("observe_mode", name)
    assert labelled.starts() == 1
    assert not any(sample.value for sample in sidecar.samples("restarts_total"))


def test_watch_all_adds_every_gpu_container_and_servers_names_those_left_out(lab, start):
    lab.ollama("labelled", options=(*GPU, "-l", "staygpu.watch=true"))
    lab.ollama("unlabelled")
    lab.docker("tag", "ollama/ollama:0.9.0", "jellyfin:1")
    others = {"film": GPU, "no-gpu": (), "opted-out": (*GPU, "-l", "staygpu.watch=false")}
    for name, options in others.items():
        lab.docker("run", "-d", "--name", name, *options, "--entrypoint", "sleep", "jellyfin:1", "999")
    report = " ".join(run(STAYGPU, "doctor").stdout.split())
    assert "on an NVIDIA GPU: film and unlabelled." in report
    assert "unlabelled is not watched, because another container has the label" in report

    sidecar = start(*EAGER, "--watch", "all")
    sidecar.wait_for("watched_containers", 3)
    for name in ("film", "unlabelled"):
        lab.script("revoke", name)
        sidecar.wait_for_hold("observe_mode", name)
    assert (sidecar.status()["left_out"], sidecar.status()["warnings"]) == ([], [])
    assert "no systemd scope" in sidecar.container("film")["guard"]
