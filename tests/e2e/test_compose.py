"""The image, under the shipped Compose files."""

import json
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import PROJECT, fetch, run, until
from tests.harness.lab import BASE_IMAGE, GPU, IMAGE, LONG, Box
from tests.harness.sidecar import Endpoint


def fall_back_while_paused(compose, ollama):
    compose.staygpu("pause")
    ollama.fall_back()
    compose.sidecar.wait_for_state("fallback", ollama.name)


def test_the_shipped_sidecar_starts_under_a_broken_driver_and_reads_the_card_once_it_is_mended(compose):
    lab, sidecar = compose.lab, compose.sidecar
    box = lab.ollama()
    (compose.directory / "compose.override.yaml").write_text(
        "services: {staygpu: {environment: {STAYGPU_CONTAINER: box}}}"
    )
    lab.switch("mismatch")
    compose("up", "-d", "staygpu")
    sidecar.wait_for("fault_active", cause="driver_mismatch")
    assert "reboot the host" in sidecar.status()["warnings"][0]

    lab.mend("mismatch")
    sidecar.wait_for_state("ok")
    box.load()
    assert until(lambda: sidecar.value("container_gpu_memory_bytes", container_name="box")) > 0
    assert [seen["name"] for seen in sidecar.status()["containers"]] == ["box"]
    assert "NVML NVIDIA's management library sees" in " ".join(compose.staygpu("doctor").stdout.split())
    assert compose("ps", "-aq").stdout.count("\n") == 1

    (first,) = until(lambda: len(compose.nvml_containers()) == 1 and compose.nvml_containers())
    details = Box(lab, first).inspect()
    assert (details["Mounts"], details["HostConfig"]["NetworkMode"]) == ([], "none")
    lab.script("revoke", first)
    until(lambda: len(now := compose.nvml_containers()) == 1 and now != [first])
    sidecar.wait_for("source_up", source="nvml")
    assert lab.docker("inspect", "-f", "{{.RestartCount}}", compose.own) == "0"


def test_the_shipped_sidecar_tells_an_upgrade_of_the_driver_from_a_reinstall(compose):
    lab, sidecar = compose.lab, compose.sidecar
    compose("up", "-d", "staygpu")
    sidecar.wait_for("source_up", source="nvml")
    (first,) = compose.nvml_containers()
    lab.reinstall_the_driver()
    (second,) = until(lambda: first not in (names := compose.nvml_containers()) and names)
    until(Box(lab, second).is_running)
    assert sidecar.value("host_fault_active", cause="driver_mismatch") == 0

    lab.switch("mismatch")
    lab.reinstall_the_driver()
    sidecar.wait_for("host_fault_active", cause="driver_mismatch", within=30)
    assert sidecar.value("source_up", source="nvml") == 1
    assert compose.nvml_containers() == [second]


@pytest.mark.parametrize("how", ["stop", "kill", "kill while the driver hangs"])
def test_the_shipped_sidecar_leaves_no_container_behind(compose, how):
    compose("up", "-d", "staygpu")
    compose.sidecar.wait_for("source_up", source="nvml")
    assert len(compose.nvml_containers()) == 1
    if "hangs" in how:
        compose.lab.switch("hang")
        compose.sidecar.wait_for("source_up", 0, source="nvml")
        until(compose.nvml_containers)
    compose.lab.docker(how.split()[0], compose.own)
    # One that it had yet to start is removed by the next sidecar.
    until(lambda: not compose.lab.docker("ps", "-q") if "hangs" in how else not compose.nvml_containers())


def test_the_image_is_built_once_and_not_at_every_up(compose):
    compose.lab.docker("tag", IMAGE, "kept")
    compose.lab.docker("rmi", IMAGE)
    compose("up", "-d", "staygpu")
    (compose.directory / "Dockerfile").write_text("no build can succeed")
    compose("up", "-d", "staygpu")
    assert Box(compose.lab, compose.own).is_running()


def test_with_the_gpu_reserved_it_cures_a_fallback_and_then_the_sidecar_itself(compose):
    compose.as_released()
    ollama, sidecar = compose.up("--build"), compose.sidecar
    ollama.load()
    sidecar.wait_for("model_placement", placement="gpu")
    assert until(lambda: sidecar.value("container_gpu_memory_bytes", container_name=ollama.name)) > 0
    assert "0 failed" in compose.staygpu("doctor").stdout
    report = " ".join(compose.staygpu("check-card", check=False).stdout.split())
    assert ("The log puts it on: gpu" in report, "could harm a GPU container" in report) == (True, True)
    assert not any(secret in report for secret in (ollama.name, "tiny", "GPU-0"))

    fall_back_while_paused(compose, ollama)
    compose.lab.script("revoke", compose.own)  # one reload cuts off both
    status = compose.staygpu("status", check=False)
    assert (status.returncode, "although the server says 100% GPU" in status.stdout) == (1, True)
    assert "It has lost its GPU" in compose.staygpu("doctor", check=False).stdout
    sidecar.wait_for("source_up", 0, source="nvml")

    compose.staygpu("resume")
    sidecar.wait_for("source_up", 1, source="nvml")
    sidecar.wait_for_cure(ollama.name)
    assert (ollama.starts(), ollama.placements()) == (2, ["gpu", "cpu", "gpu"])
    assert compose.lab.docker("inspect", "-f", "{{.RestartCount}}", compose.own) == "1"
    assert compose.staygpu("status").returncode == 0
    until(lambda: "(healthy)" in compose.lab.docker("ps", "-f", f"name={compose.own}"), every=1)


@pytest.mark.parametrize("way", ["include", "override"])
def test_it_joins_a_compose_file_of_ones_own(compose, tmp_path, way):
    shutil.copytree(shutil.copytree(tmp_path, tmp_path.with_suffix(".source")), tmp_path / "staygpu")
    (tmp_path / "Dockerfile").unlink()
    own = "name: staygpu\nservices:\n  ollama: {image: 'ollama/ollama:0.24.0', gpus: all}\n"
    if way == "include":
        own += re.search(r"```yaml\n(.*?)```", (PROJECT / "README.md").read_text(), re.DOTALL)[1]
    else:
        lines = re.search(r"COMPOSE_FILE=[^`]*", (PROJECT / "docs/installing.md").read_text())[0]
        (tmp_path / ".env").write_text(lines)
    (tmp_path / "compose.yaml").write_text(own)
    ollama = compose.up()
    ollama.load()
    compose.sidecar.wait_for("model_placement", container_name=ollama.name, placement="gpu")
    assert compose.sidecar.status()["warnings"] == []


def test_the_monitoring_services_can_be_included_beside_ones_own(compose, tmp_path):
    shutil.copytree(shutil.copytree(tmp_path, tmp_path.with_suffix(".source")), tmp_path / "staygpu")
    lines = re.search(r"```yaml\n(.*?)```", (PROJECT / "docs/alerts.md").read_text(), re.DOTALL)[1]
    own = {"image": BASE_IMAGE, "command": ["sleep", "999"], "stop_signal": "KILL"}
    services = json.dumps(dict.fromkeys(("grafana", "alertmanager"), own))
    (tmp_path / "compose.yaml").write_text(f"name: staygpu\n{lines}services: {services}")
    for image in re.findall(r"prom/\S+", (PROJECT / "deploy/monitoring-base.yaml").read_text()):
        compose.lab.script("image", image)
    merged = json.loads(compose("config", "--format", "json").stdout)["services"]
    assert "ollama" not in merged
    assert not merged["grafana"].keys() & {"environment", "ports", "volumes"}

    compose("up", "-d", "alertmanager", "staygpu", "staygpu-prometheus")
    until(lambda: '"health":"up"' in fetch("http://127.0.0.1:11489/api/v1/targets"), every=1)
    until(lambda: "StaygpuBlind" in fetch("http://127.0.0.1:11489/api/v1/rules"), every=1)
    found = compose("exec", "-T", "staygpu-prometheus", "busybox", "wget", "-qO-", "alertmanager:9093/-/healthy")
    assert found.stdout == "OK"


def test_the_readmes_docker_run_form(built_lab, tmp_path):
    command = re.search(r"^docker run .*?[^\\]$", (PROJECT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[0]
    command = command.replace("-v /var/run/docker.sock", f"-v {built_lab.socket}").replace(
        "-v /run/", f"-v {tmp_path}/"
    )
    built_lab.ollama().load()
    run("sh", "-c", command)
    Endpoint("http://127.0.0.1:11487/").wait_for("model_placement", container_name="box", placement="gpu")


def test_without_pid_host_and_as_its_default_user_it_still_drains(built_lab):
    box, socket = built_lab.ollama(), built_lab.socket
    box.load()
    box.fall_back()
    options = (
        "--group-add",
        socket.stat().st_gid,
        "-v",
        f"{socket}:/var/run/docker.sock",
        "-p",
        "127.0.0.1:11487:11487",
    )
    sidecar = Endpoint("http://127.0.0.1:11487/")
    with ThreadPoolExecutor() as pool:
        request = pool.submit(box.ask, LONG)
        built_lab.docker("run", "-d", "--name", "sidecar", *GPU, *options, IMAGE)
        sidecar.wait_for_hold("busy")
        assert request.result()["eval_count"] == LONG
    sidecar.wait_for_cure()
    assert sidecar.samples("container_gpu_memory_bytes") == []
    sidecar.wait_for("model_placement", placement="gpu")
    sidecar.assert_is_well()
    built_lab.docker("stop", "sidecar")
    details = json.loads(built_lab.docker("inspect", "sidecar"))[0]
    assert (details["State"]["ExitCode"], details["Config"]["User"]) == (0, "65534:65534")


def test_the_observing_tier_sees_a_fallback_and_may_change_nothing(compose):
    ollama, sidecar = compose.up(proxy="observe"), compose.sidecar
    ollama.load()
    sidecar.wait_for("model_placement", placement="gpu")
    ollama.fall_back()
    sidecar.wait_for_state("fallback", ollama.name)
    sidecar.wait_for_hold("observe_mode", ollama.name)
    assert compose.refused() == {f"POST containers/{ollama.name}/exec", "GET containers/staygpu-socket-proxy-1/json"}
    assert compose.proxy_answers("POST", f"containers/{ollama.name}/restart") == 405
    assert "does not allow POST" in compose.staygpu("doctor", check=False).stdout


def test_the_restarting_tier_cures_its_container_and_reaches_no_other(compose):
    compose.lab.ollama("other")
    ollama, sidecar = compose.up(proxy="restart"), compose.sidecar
    sidecar.assert_is_well(ollama.name)
    ollama.load()
    sidecar.wait_for("model_placement", placement="gpu")
    sidecar.assert_is_well(ollama.name)
    fall_back_while_paused(compose, ollama)
    compose.staygpu("resume")
    sidecar.wait_for_cure(ollama.name)
    assert (ollama.starts(), ollama.placements()) == (2, ["gpu", "cpu", "gpu"])
    assert [call.rpartition("/")[2] for call in compose.refused()] == ["json"], "it stops asking about the others"
    for call in ("POST containers/other/restart", "POST containers/create", "GET containers/other/json"):
        assert compose.proxy_answers(*call.split()) == 403


@pytest.mark.parametrize("tier", [None, "restart", "observe"])
def test_the_shipped_settings_kill_a_frozen_runner_or_say_why_not(compose, tier):
    compose.variables["STAYGPU_STUCK_AFTER"] = "5s"
    ollama, sidecar = compose.up(proxy=tier), compose.sidecar
    ollama.load()
    sidecar.wait_for("model_placement", placement="gpu")
    with ThreadPoolExecutor() as pool:
        _, runner = ollama.begin_a_long_answer(pool)
        runner.suspend()
        if tier == "observe":
            sidecar.wait_for_hold("observe_mode", ollama.name)
            (found,) = sidecar.container(ollama.name)["findings"]
            compose.lab.docker(*shlex.split(found["advice"].split("`")[1])[1:])
        else:
            sidecar.wait_for("remedies_total", remedy="kill_runner", outcome="success")
    assert ollama.ask()["done"]
    sidecar.wait_for_state("ok", ollama.name)
    assert ollama.starts() == 1


@pytest.mark.parametrize("tier", ["observe", "restart"])
def test_behind_a_proxy_the_sidecar_has_neither_root_nor_the_socket(compose, tier):
    compose.options += ["-f", "compose.yaml", "-f", f"deploy/proxy/{tier}.yaml"]
    service = json.loads(compose("config", "--format", "json").stdout)["services"]["staygpu"]
    assert (service["user"], [volume["target"] for volume in service["volumes"]]) == (
        "65534:65534",
        ["/var/lib/staygpu"],
    )
