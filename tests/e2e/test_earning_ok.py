"""Live readings against real Ollama, where its log or the probe cannot help."""

import pytest

from tests.harness import STAYGPU, run, until
from tests.harness.lab import GPU

QUICK = ("--probe-interval", "1", "--interval", "0.5", "--container", "box")
NO_LOG = (*GPU, "--log-driver", "none")
VERSIONS = pytest.mark.parametrize("version", ["0.9.0", "0.24.0"])
MIB = 2**20


@VERSIONS
def test_a_healthy_server_without_a_log_is_ok_and_raises_no_alert(lab, start, version):
    box, sidecar = lab.ollama("box", version, NO_LOG), start(*QUICK)
    sidecar.assert_is_well()
    box.ask()
    sidecar.wait_for("model_placement", placement="gpu")
    sidecar.assert_is_well()
    box.unload()
    until(lambda: not sidecar.container()["models"])
    assert [line["state"] for line in sidecar.log() if "state" in line] == ["ok"]


@VERSIONS
def test_a_model_that_fell_unseen_is_moved_back_without_a_log(lab, start, version):
    box = lab.ollama("box", version, NO_LOG)
    box.revoke()
    box.load(keep_alive=-1)
    lab.script("regain", "box")
    started, sidecar = box.started_at(), start(*QUICK)
    sidecar.wait_for("remedies_total", remedy="move_back", outcome="success")
    sidecar.wait_for_state("ok")
    assert sidecar.value("model_gpu_memory_bytes") > 10 * MIB
    assert int(box.loaded()[0]["expires_at"][:4]) > 2200
    assert box.started_at() == started


@VERSIONS
def test_a_model_that_a_neighbour_split_is_a_fault_without_a_log(lab, start, version):
    box = lab.ollama("box", version, NO_LOG)
    lab.hold_vram("neighbour", (8192 - 492) * MIB)
    box.load(keep_alive=-1, options={"num_ctx": 1536})
    sidecar = start(*QUICK)
    sidecar.wait_for("model_placement", placement="partial")
    sidecar.wait_for_state("degraded")
    assert "neighbour holds" in sidecar.container()["summary"]


def test_an_image_without_a_shell_is_unknown_while_idle_and_that_alerts_nobody(lab, start):
    box = lab.ollama()
    lab.docker("exec", "box", "rm", "/bin/sh")
    sidecar = start(*QUICK)
    sidecar.wait_for_state("unknown")
    sidecar.assert_raises_no_alert()
    assert run(STAYGPU, "status", "--url", sidecar.url, check=False).returncode == 1
    box.load()
    sidecar.assert_is_well()
    box.fall_back()
    sidecar.wait_for_state("fallback")


@VERSIONS
def test_only_requests_that_can_be_put_down_to_the_cpu_are_counted(lab, start, version):
    box = lab.ollama("box", version)
    box.add_model("embedder", "Embedfile")
    box.api("/api/embed", {"model": "embedder", "input": "a"})
    sidecar = start(*QUICK)
    sidecar.wait_for("model_placement", placement="gpu")
    assert run(STAYGPU, "pause", "--state-dir", sidecar.state_dir)
    box.revoke()
    for _ in range(3):
        box.ask()
        box.api("/api/embed", {"model": "embedder", "input": "a"})
    sidecar.wait_for_state("fallback")
    lab.script("regain", "box")
    until(lambda: sidecar.container()["gpu_accessible"])
    assert run(STAYGPU, "resume", "--state-dir", sidecar.state_dir)
    sidecar.wait_for("remedies_total", remedy="move_back", outcome="success")
    assert sidecar.value("request_duration_seconds_count") == 7
    assert sidecar.value("requests_on_cpu_total") == 3
    assert [incident["requests_on_cpu"] for incident in sidecar.status()["incidents"]] == [3]
