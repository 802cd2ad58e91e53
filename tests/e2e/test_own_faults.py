"""No fault of the host, of Docker or of the sidecar leaves a server worse off."""

import json
import re
import threading

import psutil
import pytest

from tests.harness import run, until

EVERYTHING = ("-allowGET=.*", "-allowPOST=.*", "-allowDELETE=.*")


def fallen_back(lab):
    box = lab.ollama()
    box.load()
    box.fall_back()
    return box


def assert_cured_by_one_restart(lab, box, sidecar):
    sidecar.wait_for_cure()
    assert (box.starts(), box.placements()[-1]) == (2, "gpu")
    assert sidecar.value("restarts_total") == 1
    until(lambda: lab.names() == ["box"])
    sidecar.kill()


def journal_phase(sidecar):
    containers = json.loads((sidecar.state_dir / "journal.json").read_text())["remedies"].get("restart", {})
    return containers["box"]["attempts"][-1]["phase"] if containers else None


def assert_the_budget_remembers(box, start):
    box.revoke()
    start("--max-restarts", "1").wait_for_hold("budget")


@pytest.mark.parametrize(
    ("call", "reaches_docker"),
    [
        pytest.param(r"staygpu-preflight-\w+/start", False, id="trial-created"),
        pytest.param(r"staygpu-preflight-\w+/exec", False, id="trial-running"),
        pytest.param("box/restart", False, id="journal-written"),
        pytest.param("box/restart", True, id="restart-sent"),
    ],
)
def test_a_kill_around_each_call(lab, start, socket_filter, call, reaches_docker):
    box, proxy, known = fallen_back(lab), socket_filter(*EVERYTHING), threading.Event()

    def admits(_method, path):
        if re.search(call, path):
            known.wait()
            first.kill()
            return False
        return True

    setattr(proxy, "forwarded" if reaches_docker else "admits", admits)
    first = start(variables=proxy.variables)
    known.set()
    until(lambda: first.process.poll() is not None)
    assert_cured_by_one_restart(lab, box, start())
    assert_the_budget_remembers(box, start)


@pytest.mark.parametrize("phase", ["verifying", "reloading"])
def test_a_kill_in_each_later_phase(lab, start, phase):
    box, first = fallen_back(lab), start()
    until(lambda: journal_phase(first) in (phase, "reloading"), every=0.002)
    first.kill()
    assert_cured_by_one_restart(lab, box, start())
    assert_the_budget_remembers(box, start)


def test_a_start_that_fails_is_retried_until_it_works_even_across_a_kill(lab, start, socket_filter):
    box, proxy = fallen_back(lab), socket_filter(*EVERYTHING)

    def break_the_driver_at_the_last_moment(_method, path):
        if path.endswith("box/restart"):
            lab.switch("mismatch")
        return True

    proxy.admits = break_the_driver_at_the_last_moment
    first = start(variables=proxy.variables)
    until(lambda: "The start failed" in first.container().get("watchdog", {}).get("why", ""))
    assert (first.container()["state"], box.is_running()) == ("down", False)
    first.kill()

    second = start()
    second.wait_for_state("down")
    lab.mend("mismatch")
    assert_cured_by_one_restart(lab, box, second)


def test_a_hung_driver_takes_its_readings_away_and_nothing_else(lab, start):
    box, sidecar = lab.ollama(), start("--interval", "1")
    box.load()
    sidecar.wait_for("source_up", source="nvml")
    lab.switch("hang")
    sidecar.wait_for("source_up", 0, source="nvml")
    assert sidecar.samples("gpu_memory_used_bytes") == sidecar.samples("container_gpu_memory_bytes") == []
    stamp = sidecar.value("snapshot_timestamp_seconds")
    until(lambda: sidecar.value("snapshot_timestamp_seconds") > stamp)
    assert sidecar.container()["state"] == "ok"

    lab.mend("hang")
    assert until(lambda: sidecar.value("gpu_memory_used_bytes")) > 0
    lab.switch("hang")
    children = until(psutil.Process(sidecar.process.pid).children)
    assert sidecar.stop() == 0
    assert not psutil.wait_procs(children, timeout=10)[1]


def test_an_xid_is_counted(lab, start):
    sidecar = start("--interval", "0.5")
    sidecar.wait_for("source_up", source="nvml")
    lab.switch("xid", 79)
    sidecar.wait_for("gpu_xid_errors_total", xid="79", uuid=sidecar.status()["gpus"][0]["uuid"])


def test_a_restart_of_docker_loses_and_doubles_nothing(lab, start):
    box, sidecar = lab.ollama(), start("--probe-interval", "1")
    box.ask()
    sidecar.wait_for("request_duration_seconds_count", 1)
    lab.script("stop")
    sidecar.wait_for("source_up", 0, source="runtime")
    assert (sidecar.container()["state"], sidecar.value("container_gpu_accessible")) == ("unknown", None)
    assert sidecar.value("gpu_memory_total_bytes") > 0

    lab.script("start")
    sidecar.wait_for_state("ok")
    box.ask()
    sidecar.wait_for("request_duration_seconds_count", 2)
    assert (sidecar.value("model_loads_total", placement="gpu"), box.starts()) == (1, 1)
    box.revoke()
    box.load(keep_alive=0)
    sidecar.wait_for_cure()


def test_a_full_disk_holds_restarts_and_leaves_the_metrics_running(lab, start, tmp_path):
    state = tmp_path / "state"
    state.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", state)
    try:
        box, sidecar = lab.ollama(), start("--probe-interval", "1")
        sidecar.wait_for_state("ok")
        run("cp", "/dev/zero", state / "ballast", check=False)
        box.revoke()
        sidecar.wait_for_hold("journal_failed")
        sidecar.kill()
        sidecar = start("--probe-interval", "1")
        sidecar.wait_for_hold("journal_failed")
        assert "No space left" in sidecar.container()["watchdog"]["why"]
        assert (box.starts(), sidecar.value("source_up", source="nvml")) == (1, 1)
        (state / "ballast").unlink()
        sidecar.wait_for_cure()
    finally:
        run("umount", "--lazy", state)
