"""The main job, on real Docker and real Ollama: see the fallback, count it once, and cure it."""

import json

import pytest

from tests.harness import STAYGPU, run, until
from tests.harness.lab import GPU, NEW_ENGINE

CONTEXT_800 = "failed to get device context 800"
SERVERS = pytest.mark.parametrize(
    ("version", "options", "claim"),
    [
        pytest.param("0.9.0", (), 1, id="0.9.0-llamacpp"),
        pytest.param("0.9.0", NEW_ENGINE, 1, id="0.9.0-own"),
        pytest.param("0.24.0", (), 1, id="0.24.0-llamacpp"),
        pytest.param("0.24.0", NEW_ENGINE, 0, id="0.24.0-own"),
        pytest.param("0.9.0", ("-t",), 1, id="0.9.0-tty"),
    ],
)


@SERVERS
def test_a_fallback_is_seen_and_a_sidecar_that_starts_afterwards_cures_it(lab, start, version, options, claim):
    box = lab.ollama("box", version, (*GPU, *options))
    observer = start("--mode", "observe", "--interval", "1")
    box.load()
    observer.wait_for("model_placement", model="tiny:latest", placement="gpu")
    assert until(lambda: observer.value("container_gpu_memory_bytes", container_name="box")) > 0
    assert observer.value("cuda_context_errors_total", code="800") == 0

    box.fall_back()
    observer.wait_for_state("fallback")
    observer.wait_for("model_placement", model="tiny:latest", placement="cpu")
    observer.wait_for_hold("observe_mode")
    observer.wait_for("model_reported_gpu_memory_ratio", claim)  # NVML can place it before the API is asked again
    assert observer.value("model_gpu_layers_ratio") == 0
    assert observer.value("container_gpu_accessible") == 0
    assert [(s.labels["cause"], s.value) for s in observer.samples("faults_total") if s.value] == [
        ("gpu_access_lost", 1)
    ]
    if version == "0.9.0":  # only it prints them, and for five seconds
        until(lambda: CONTEXT_800 in box.log().rpartition("didn't recover within timeout")[0], every=0.5)
    observer.wait_for("cuda_context_errors_total", box.log().count(CONTEXT_800), code="800")
    assert observer.stop() == 0
    assert box.starts() == 1

    sidecar = start()
    sidecar.wait_for_cure()
    sidecar.wait_for("model_placement", placement="gpu")
    assert (box.starts(), box.placements()) == (2, ["gpu", "cpu", "gpu"])
    assert sidecar.value("cuda_context_errors_total", code="800") == 0, "lines are counted once, ever"
    assert sidecar.value("faults_total", cause="gpu_access_lost") == 1, "incidents outlive the sidecar"

    report = json.loads(run(STAYGPU, "diagnose", "--json", "--container", "box", check=False).stdout)
    assert (report["verdict"], report["state"], report["version"]) == ("fault", "ok", version)
    assert [load["placement"] for load in report["loads"]] == ["gpu", "cpu", "gpu"]


@SERVERS
def test_a_fallback_under_a_running_sidecar_ends_in_one_restart(lab, start, version, options, claim):
    box = lab.ollama("box", version, (*GPU, *options))
    box.load()
    sidecar = start("--probe-interval", "0")
    sidecar.wait_for("model_placement", placement="gpu")
    run(STAYGPU, "pause", "--state-dir", sidecar.state_dir)  # or it would be cured before it could fall back
    box.fall_back()
    sidecar.wait_for_state("fallback")
    sidecar.wait_for_hold("paused")
    assert box.starts() == 1

    run(STAYGPU, "resume", "--state-dir", sidecar.state_dir)
    sidecar.wait_for_cure()
    assert (box.starts(), box.placements()) == (2, ["gpu", "cpu", "gpu"])
    assert sidecar.value("restarts_total") == 1
    assert sidecar.value("faults_total", cause="gpu_access_lost") == 1
    assert sidecar.value("recovery_duration_seconds_count") == 1
    assert lab.names() == ["box"]


def test_lines_are_counted_once_across_restarts_and_re_creation(lab, start):
    sidecar = start("--container", "box", "--mode", "observe")
    sidecar.wait_for("watched_containers", 0)
    assert "no container or Compose service named box" in sidecar.status()["warnings"][0]

    box = lab.ollama()
    box.ask()
    sidecar.wait_for("request_duration_seconds_count", 1)
    lab.docker("restart", "box")
    box.wait_until_up()
    box.ask()
    sidecar.wait_for("request_duration_seconds_count", 2)
    assert sidecar.value("model_loads_total", placement="gpu") == 2

    lab.docker("rm", "-f", "box")
    sidecar.wait_for("container_state", None, state="ok")
    lab.ollama().ask()
    sidecar.wait_for("request_duration_seconds_count", 1)


def test_containers_are_found_by_label_before_image(lab, start):
    lab.ollama("plain")
    lab.ollama("shy", options=(*GPU, "-l", "staygpu.watch=false"))
    lab.docker("run", "--name", "client", "ollama/ollama:0.9.0", "pull", "x", check=False)
    sidecar = start()
    sidecar.wait_for_state("ok", "plain")
    assert sidecar.value("watched_containers") == 1

    lab.ollama("chosen", options=(*GPU, "-l", "staygpu.watch=true"))
    sidecar.wait_for_state("ok", "chosen")
    assert {sample.labels["container_name"] for sample in sidecar.samples("container_state")} == {"chosen"}


def test_a_healthy_server_keeps_the_log_silent(lab, start):
    box = lab.ollama()
    sidecar = start("--probe-interval", "1")
    sidecar.wait_for_state("ok")
    box.ask()
    sidecar.wait_for("model_placement", placement="gpu")
    box.unload()
    sidecar.wait_for("model_placement", None, placement="gpu")
    events = sorted(line["event"].partition(":")[0] for line in sidecar.log())
    assert events == ["Has its GPU.", "Not guarded", "Started."], "the lab has no systemd"
