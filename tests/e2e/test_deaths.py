"""Real servers that end, are killed for RAM, or do not start; and a card that breaks under them."""

import time
from contextlib import closing

import psutil
import pytest

from staygpu_exporter.gpus.nvidia import driver
from tests.harness import STAYGPU, run, until
from tests.harness.lab import GPU, LLAMA_IMAGE, LlamaServer

QUICK = ("--interval", "1")


def finding(sidecar, cause, name="box"):
    return until(
        lambda: next((each for each in sidecar.container(name).get("findings", ()) if each["cause"] == cause), None)
    )


@pytest.mark.parametrize("server", ["0.9.0", "0.24.0", "llama-server"])
def test_a_server_that_is_killed_and_stays_down_is_a_fault_until_it_runs_again(lab, start, server):
    box = LlamaServer(lab, "-m", "/models/tiny.gguf") if server == "llama-server" else lab.ollama(version=server)
    sidecar = start(*QUICK)
    sidecar.wait_for_state("ok")
    psutil.Process(box.inspect()["State"]["Pid"]).kill()
    assert "exit code 137 (SIGKILL), and stays down" in finding(sidecar, "server_exited")["summary"]
    assert "`docker start box`" in finding(sidecar, "server_exited")["advice"]
    sidecar.stop()

    sidecar = start(*QUICK)
    sidecar.wait_for("fault_active", cause="server_exited")
    assert sidecar.value("container_exits_total") == 1
    assert not box.is_running()
    lab.docker("start", "box")
    sidecar.wait_for_state("ok")
    assert sidecar.value("faults_total", cause="server_exited") == 1


def test_a_crash_loop_is_one_incident_with_the_cause_that_its_last_lines_show(lab, start):
    sidecar = start(*QUICK)
    sidecar.wait_for("source_up", source="runtime")
    lab.script("image", LLAMA_IMAGE)
    lab.switch("squeeze")
    model = ("-v", f"{lab.path}/model:/model:ro", LLAMA_IMAGE, "-m", "/model/tiny.gguf", "-ngl", "99")
    lab.docker("run", "-d", "--name", "box", "--restart", "always", *GPU, *model)
    until(lambda: "ran out of memory" in finding(sidecar, "server_exited")["summary"])
    assert "keeps ending, last with exit code 1" in finding(sidecar, "server_exited")["summary"]
    lab.mend("squeeze")
    sidecar.wait_for("model_placement", placement="gpu")
    assert sidecar.container()["state"] == "degraded"
    sidecar.wait_for("container_exits_total", int(lab.docker("inspect", "-f", "{{.RestartCount}}", "box")))
    assert sidecar.value("faults_total", cause="server_exited") == 1


def test_a_server_that_dies_under_a_wrapper_that_goes_on_is_a_fault(lab, start):
    box, sidecar = lab.wrapped_ollama("ollama serve; sleep 999"), start(*QUICK)
    sidecar.wait_for_state("ok")
    box.processes("ollama serve")[-1].kill()
    assert "though the container still runs" in finding(sidecar, "server_exited")["summary"]


def test_the_death_of_a_server_with_rm_is_shown_and_an_end_that_was_asked_for_is_not(lab, start):
    boxes = {
        name: lab.ollama(name, options=(*GPU, "--rm")) for name in ("stopped", "killed", "hung-up", "removed", "box")
    }
    sidecar = start(*QUICK)
    for name in boxes:
        sidecar.wait_for_state("ok", name)
    time.sleep(60)  # a shorter run is taken for a try by hand
    lab.docker("stop", "stopped")
    lab.docker("kill", "killed")
    lab.docker("kill", "-s", "HUP", "hung-up")
    lab.docker("rm", "-f", "removed")
    psutil.Process(boxes["box"].inspect()["State"]["Pid"]).kill()
    until(lambda: not sidecar.status()["containers"])
    (warning,) = until(lambda: [each for each in sidecar.status()["warnings"] if "--rm" in each])
    assert warning.startswith("box ended with exit code 137 (SIGKILL) at ")


def test_an_end_that_someone_asked_for_is_no_death(lab, start):
    names = ["stopped", "killed", "replaced", "deaf"]
    for name in names[:3]:
        lab.ollama(name, options=(*GPU, "--restart", "unless-stopped"))
    options = (*GPU, "--entrypoint", "sh")
    lab.docker(
        "run", "-d", "--name", "job", *options, "ollama/ollama:0.9.0", "-c", "until [ -e /tmp/go ]; do sleep 1; done"
    )
    fails = "trap 'exit 1' USR1; while sleep 1; do :; done"
    lab.docker("run", "-d", "--name", "deaf", "--stop-signal", "USR1", *options, "ollama/ollama:0.9.0", "-c", fails)
    sidecar = start(*QUICK, *(f"--container={name}" for name in (*names, "job")))
    for name in (*names, "job"):
        sidecar.wait_for_state("ok", name)
    lab.docker("exec", "job", "touch", "/tmp/go")
    lab.docker("stop", "stopped", "deaf")
    lab.docker("kill", "killed")
    for _ in range(3):
        lab.docker("restart", "replaced")
    lab.docker("rm", "-f", "replaced")
    lab.ollama("replaced", "0.24.0")
    sidecar.wait_for_state("down", "job")
    time.sleep(13)  # a death is a fault after ten seconds
    assert {sample.value for sample in sidecar.samples("container_exits_total")} == {0}
    assert sidecar.status()["incidents"] == []


@pytest.mark.parametrize("own_engine", ["0", "1"], ids=["llamacpp", "own"])
@pytest.mark.parametrize("version", ["0.9.0", "0.24.0"])
def test_a_runner_that_the_kernel_kills_is_put_down_to_the_memory_limit(lab, start, version, own_engine):
    settings = ("-e", f"OLLAMA_NEW_ENGINE={own_engine}", "-e", "OLLAMA_NUM_PARALLEL=4")
    box = lab.ollama("box", version, (*GPU, *settings, "-m", "100m", "--memory-swap", "100m"))
    sidecar = start(*QUICK)
    sidecar.wait_for_state("ok")
    with pytest.raises(OSError, match="500"):
        box.ask(options={"num_ctx": 8192, "num_predict": 3})
    found = finding(sidecar, "host_memory_exhausted")
    assert "tiny" in found["summary"]
    assert "memory limit is 100 MiB" in found["summary"]
    assert "`mem_limit`" in found["advice"]
    assert [each["cause"] for each in sidecar.wait_for_probes(count=1)["findings"]] == ["host_memory_exhausted"]

    lab.docker("update", "-m", "2g", "--memory-swap", "2g", "box")
    assert box.ask(options={"num_ctx": 8192, "num_predict": 3})["done"]
    sidecar.wait_for_state("ok")


def test_a_container_that_could_not_start_is_started_once_a_trial_passes(lab, start):
    boxes = [
        lab.ollama(name, options=(*GPU, "--restart", policy)) for name, policy in (("box", "always"), ("once", "no"))
    ]
    lab.docker("stop", "box", "once")
    lab.switch("mismatch")
    lab.docker("start", "box", "once", check=False)
    sidecar = start(*QUICK)
    sidecar.wait_for_hold("preflight_failed")
    assert "version mismatch" in finding(sidecar, "start_failed")["summary"]
    lab.mend("mismatch")
    sidecar.wait_for("remedies_total", container_name="box", remedy="start", outcome="success")
    sidecar.wait_for_state("ok")
    assert [box.is_running() for box in boxes] == [True, False]
    assert sidecar.value("restarts_total", container_name="box") == 0


def test_a_serious_xid_outlives_the_sidecar_and_ends_with_a_load_or_a_resume(lab, start):
    box, sidecar = lab.ollama(), start(*QUICK)
    sidecar.wait_for_state("ok")
    lab.switch("xid", 79)
    assert "Xid 79 on GPU 0" in finding(sidecar, "driver_fault")["summary"]
    sidecar.stop()

    sidecar = start(*QUICK)
    sidecar.wait_for("fault_active", cause="driver_fault")
    assert sidecar.value("gpu_xid_errors_total", xid="79") == 1
    box.load()
    sidecar.wait_for_state("ok")
    assert sidecar.value("gpu_xid_errors_total", xid="79") is None

    lab.switch("xid", 48)
    sidecar.wait_for_state("degraded")
    run(STAYGPU, "resume", "--state-dir", sidecar.state_dir)
    sidecar.wait_for_state("ok")


def test_an_upgrade_of_the_driver_shows_in_a_new_session_while_the_old_one_still_reads(lab, monkeypatch):
    monkeypatch.setattr(driver, "_NEW_SESSION_EVERY", 0)
    with closing(driver.NvidiaDriver()) as nvidia:
        assert nvidia.read(()).driver_fault is None
        lab.switch("mismatch")
        host = nvidia.read(())
        assert host.driver_fault == "driver_mismatch"
        assert host.gpus
        lab.mend("mismatch")
        assert nvidia.read(()).driver_fault is None
