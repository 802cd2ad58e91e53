"""The shipped manifests and the built image, on a real cluster."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness import until


def test_an_idle_loss_and_a_fallback_each_restart_only_ollama_once(cluster, tmp_path):
    (pod,) = cluster.apply(tmp_path)
    pod.sidecar.wait_for("container_gpu_accessible", 1)
    assert "0 failed" in pod.staygpu("doctor")
    pod.sidecar.assert_is_well("ollama")
    pod.revoke()
    pod.sidecar.wait_for_cure("ollama")
    pod.ask()
    assert (pod.restarts(), pod.placements()) == ({"ollama": 1, "staygpu": 0}, ["gpu"])
    assert until(lambda: pod.sidecar.value("container_gpu_memory_bytes", container_name="ollama")) > 0

    pod.staygpu("pause")
    pod.fall_back()
    pod.sidecar.wait_for_state("fallback", "ollama")
    pod.staygpu("resume")
    pod.sidecar.wait_for_cure("ollama", count=2)
    pod.sidecar.wait_for_probes("ollama", 2)  # 15 s apart; a marker that was left fails the liveness probe sooner
    assert (pod.restarts(), pod.placements()) == ({"ollama": 2, "staygpu": 0}, ["gpu"])
    assert pod.sidecar.value("faults_total", cause="gpu_access_lost") == 2


def test_a_dead_sidecar_or_api_server_restarts_nothing_and_doubles_no_count(cluster, tmp_path):
    (pod,) = cluster.apply(tmp_path)
    pod.ask()
    pod.sidecar.wait_for("request_duration_seconds_count", 1)
    pod.sidecar.wait_for("model_placement", placement="gpu")
    pod.sidecar.assert_is_well("ollama")
    with cluster.without_its_api():
        pod.sidecar.wait_for("source_up", 0, source="runtime")
        pod.ask()
        time.sleep(12)  # two periods of the liveness probe, whose runs nothing counts while the API is down
    pod.sidecar.wait_for_state("ok", "ollama")
    pod.sidecar.wait_for("request_duration_seconds_count", 2)
    assert pod.sidecar.value("model_loads_total", placement="gpu") == 1

    pod.kill_sidecar()
    pod.sidecar.wait_for("model_placement", placement="gpu")
    pod.ask()
    pod.sidecar.wait_for("request_duration_seconds_count", 1)
    assert pod.sidecar.value("model_loads_total", placement="gpu") == 0
    assert pod.restarts() == {"ollama": 0, "staygpu": 1}


def test_of_three_replicas_only_the_one_that_lost_its_gpu_is_restarted(cluster, tmp_path):
    pods = cluster.apply(tmp_path, replicas=3)
    pods[1].revoke()
    pods[1].revoke("staygpu")  # as a reload would
    pods[1].sidecar.wait_for_cure("ollama")
    until(lambda: pods[1].restarts()["staygpu"], every=0.5)
    pods[1].sidecar.wait_for("source_up", source="nvml")
    assert [pod.restarts() for pod in pods] == [{"ollama": n, "staygpu": n} for n in (0, 1, 0)]


def test_without_the_liveness_probe_or_a_permission_it_says_what_to_add(cluster, tmp_path):
    (pod,) = cluster.apply(tmp_path, changes=[{"op": "remove", "path": "containers/0/livenessProbe"}])
    pod.revoke()
    pod.sidecar.wait_for_hold("not_restartable", "ollama")
    assert 'test ! -e /run/staygpu/restart"' in pod.sidecar.container("ollama")["watchdog"]["why"]

    cluster.kubectl("patch", "role/staygpu", "--type", "json", "-p", '[{"op": "remove", "path": "/rules/1"}]')
    pod.sidecar.wait_for("container_source_up", 0, source="probe")
    assert "needs `get` and `create` on pods/exec" in pod.sidecar.container("ollama")["sources"]["probe"]["problem"]
    assert pod.restarts() == {"ollama": 0, "staygpu": 0}


def test_a_frozen_runner_is_killed_a_frozen_server_restarted_and_a_crash_counted(cluster, tmp_path):
    setting = {"op": "add", "path": "initContainers/0/env/-", "value": {"name": "STAYGPU_STUCK_AFTER", "value": "5s"}}
    (pod,) = cluster.apply(tmp_path, changes=[setting])
    pod.load(keep_alive=-1)
    pod.sidecar.wait_for("model_placement", placement="gpu")
    with ThreadPoolExecutor() as pool:
        pod.begin_a_long_answer(pool)[1].suspend()
        pod.sidecar.wait_for("remedies_total", remedy="kill_runner", outcome="success")
    assert pod.ask()["done"]
    assert pod.restarts()["ollama"] == 0

    pod.processes("ollama serve")[0].suspend()
    pod.sidecar.wait_for_cure("ollama")
    assert pod.sidecar.value("container_exits_total") == 0, "its own restart is no death"
    time.sleep(10)  # an end that follows at once is taken for part of that restart
    pod.processes("ollama serve")[0].kill()
    pod.sidecar.wait_for("container_exits_total", 1)
