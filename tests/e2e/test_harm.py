"""Restarts that would do harm are held, and say why."""

import hashlib
import http.client
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import STAYGPU, run, until
from tests.harness.lab import GPU, Box, Ollama

QUICK = ("--probe-interval", "1")
IMAGE = "ollama/ollama:0.9.0"
SLEEP = ("--stop-signal", "KILL", "--entrypoint", "sleep", IMAGE, "999")


def assert_held(box, sidecar, reason, words):
    started = box.started_at()
    box.revoke()
    sidecar.wait_for_hold(reason)
    seen = sidecar.wait_for_probes()
    assert words in seen["watchdog"]["why"]
    assert "docker restart" not in seen["findings"][0]["advice"]
    assert (box.is_running(), box.started_at()) == (True, started)


def test_a_mount_whose_source_has_gone_holds_the_restart_and_is_not_created(lab, start, tmp_path):
    (data := tmp_path / "data").mkdir()
    box, sidecar = lab.ollama(options=(*GPU, "-v", f"{data}:/data")), start(*QUICK)
    data.rename(tmp_path / "moved")
    assert_held(box, sidecar, "preflight_failed", f"{data}, is gone")
    assert not data.exists()

    (tmp_path / "moved").rename(data)
    run(STAYGPU, "resume", "--state-dir", sidecar.state_dir)
    sidecar.wait_for_cure()
    assert (box.api("/api/tags")["models"][0]["name"], list(data.iterdir())) == ("tiny:latest", [])


@pytest.mark.parametrize(
    ("mount", "command"), [("/entry.sh", ["/app/entry.sh"]), ("", ["/app/entry.sh"]), ("", ["sh", "entry.sh"])]
)
def test_a_renamed_entrypoint_holds_the_restart(lab, start, tmp_path, mount, command):
    (app := tmp_path / "app").mkdir()
    (app / "entry.sh").write_text("#!/bin/sh\nexec ollama serve\n")
    (app / "entry.sh").chmod(0o755)
    lab.script("image", IMAGE)
    options = ("-v", f"{app}{mount}:/app{mount}", "-w", "/app", "--entrypoint", command[0])
    lab.docker("run", "-d", "--name", "box", *GPU, *options, "-l", "staygpu.engine=ollama", IMAGE, *command[1:])
    box, sidecar = Ollama(lab, "box"), start(*QUICK, "--container", "box")
    box.wait_until_up()
    (app / "entry.sh").rename(app / "old.sh")
    assert_held(box, sidecar, "preflight_failed", "entry.sh")


def test_a_trial_leaves_a_volume_as_it_is(lab, start):
    box = lab.ollama(options=(*GPU, "-v", "models:/root/.ollama", "-v", "/scratch"))
    lab.docker("exec", "box", "touch", "/scratch/kept")
    box.revoke()
    start(*QUICK).wait_for_cure()
    assert (box.ask()["done"], lab.docker("exec", "box", "ls", "/scratch")) == (True, "kept")


@pytest.mark.parametrize("kind", ["network", "ipc"])
def test_a_shared_namespace_whose_owner_was_created_anew_holds_the_restart(lab, start, kind):
    lab.script("image", IMAGE)
    lab.docker("run", "-d", "--name", "vpn", "--ipc", "shareable", *SLEEP)
    box, sidecar = lab.ollama(options=(*GPU, f"--{kind}", "container:vpn")), start(*QUICK, "--container", "box")
    lab.docker("rm", "-f", "vpn")
    lab.docker("run", "-d", "--name", "vpn", *SLEEP)
    assert_held(box, sidecar, "preflight_failed", "no longer exists")


def test_a_port_on_an_address_that_the_host_has_lost_holds_the_restart(lab, start):
    run("ip", "address", "add", "10.99.0.1/32", "dev", "lo")
    box, sidecar = lab.ollama(options=(*GPU, "-p", "10.99.0.1:11434:11434")), start(*QUICK)
    run("ip", "address", "delete", "10.99.0.1/32", "dev", "lo")
    assert_held(box, sidecar, "preflight_failed", "10.99.0.1")


def test_a_container_in_the_servers_network_holds_the_restart(lab, start):
    box = lab.ollama()
    lab.docker("run", "-d", "--name", "webui", "--network", "container:box", *SLEEP)
    assert_held(box, start(*QUICK, "--container", "box"), "not_restartable", "webui")


@pytest.mark.parametrize("kind", ["network", "pid"])
def test_with_the_label_such_a_container_is_restarted_afterwards(lab, start, kind):
    box = lab.ollama()
    lab.docker("run", "-d", "--name", "webui", f"--{kind}", "container:box", "-l", "staygpu.mode=restart", *SLEEP)
    box.revoke()
    start(*QUICK, "--container", "box").wait_for_cure()
    assert Box(lab, "webui").started_at() > box.started_at()
    assert "eth0" in lab.docker("exec", "webui", "cat", "/proc/net/dev")


def test_a_request_that_waits_for_a_reload_is_not_cut_by_a_sidecar_that_has_just_started(lab, start):
    box = lab.ollama()
    box.load()
    box.revoke()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(box.ask, options={"num_thread": 2, "num_predict": 5})
        until(lambda: not box.loaded())
        sidecar = start(*QUICK)
        assert request.result()["done"]
    sidecar.wait_for_cure()


def test_an_upload_on_the_hosts_network_is_not_cut(lab, start):
    box, piece, pieces = lab.ollama(options=(*GPU, "--network", "host")), b"x" * 100_000, 400

    def slowly():
        for _ in range(pieces):
            time.sleep(0.05)
            yield piece

    def upload():
        connection = http.client.HTTPConnection("127.0.0.1", 11434, timeout=200)
        connection.request("POST", f"/api/blobs/sha256:{hashlib.sha256(piece * pieces).hexdigest()}", slowly())
        return connection.getresponse().status

    with ThreadPoolExecutor() as pool:
        status = pool.submit(upload)
        box.revoke()
        sidecar = start(*QUICK)
        assert status.result() == 201
    sidecar.wait_for_cure()
    assert any(line.get("held") == "busy" for line in sidecar.log())


@pytest.mark.parametrize("command", ["stop", "restart"])
def test_a_docker_stop_during_staygpus_own_stop_is_obeyed(lab, start, command):
    lab.script("image", IMAGE)
    slow_to_stop = "trap 'echo stopping' TERM; ollama serve & while :; do sleep 1 & wait $!; done"
    lab.docker("run", "-d", "--name", "box", *GPU, "--entrypoint", "sh", IMAGE, "-c", slow_to_stop)
    box, sidecar = Ollama(lab, "box"), start(*QUICK)
    box.revoke()
    until(lambda: "stopping" in box.log())
    lab.docker(command, "box", check=False)
    until(lambda: sidecar.container()["attempts"][0]["outcome"])
    sidecar.wait_for_state("down" if command == "stop" else "ok")
    assert box.is_running() == (command == "restart")


def test_after_a_driver_upgrade_status_says_to_reboot_and_not_to_restart(lab, start):
    box, sidecar = lab.ollama(), start(*QUICK)
    sidecar.wait_for_state("ok")
    lab.switch("mismatch")
    assert_held(box, sidecar, "preflight_failed", "the driver was upgraded: reboot, and do not restart the container")
    said = " ".join(run(STAYGPU, "status", "--url", sidecar.url, check=False).stdout.split())
    assert (said.count("do not restart"), "runc" in said, "cures it" in said) == (1, False, False)


def test_a_node_that_the_driver_refuses_is_a_driver_fault_and_no_loss(lab, start):
    box = lab.ollama(options=(*GPU, "--device-cgroup-rule", "c 120:* rwm"))  # no driver has that number: ENXIO
    sidecar = start(*QUICK)
    os.mknod(f"/proc/{box.inspect()['State']['Pid']}/root/dev/nvidia-uvm", 0o20666, os.makedev(120, 0))
    sidecar.wait_for("fault_active", cause="driver_fault")
    sidecar.assert_leaves_alone()


def test_a_container_that_is_denied_from_its_first_second_is_told_so(lab, start):
    lab.switch("denied")
    box, sidecar = lab.ollama(), start(*QUICK)
    assert_held(box, sidecar, "preflight_failed", "no-cgroups")


def pin_from_inside(box):
    request = (
        "curl",
        "-sSf",
        "--noproxy",
        "*",
        "-d",
        '{"model": "tiny", "keep_alive": -1}',
        "127.0.0.1:11434/api/generate",
    )
    run("nsenter", "-t", box.inspect()["State"]["Pid"], "-n", *request)


def test_a_server_on_its_own_loopback_is_reached_by_exec_and_keeps_its_pinned_model(lab, start):
    box = lab.ollama(options=(*GPU, "-e", "OLLAMA_HOST=127.0.0.1:11434"))
    pin_from_inside(box)
    sidecar = start(*QUICK, "--at-risk-quiet", "0")
    sidecar.wait_for("model_placement", model="tiny:latest", placement="gpu")
    box.revoke()
    sidecar.wait_for_cure()
    assert (box.starts(), "Forever" in lab.docker("exec", "box", "ollama", "ps")) == (2, True)


def test_where_the_api_is_out_of_reach_the_outcome_says_what_was_not_reloaded(lab, start):
    box = lab.ollama(options=(*GPU, "-e", "OLLAMA_HOST=127.0.0.1:11434"))
    pin_from_inside(box)
    lab.docker("exec", "box", "rm", "/bin/bash")
    box.revoke()
    sidecar = start(*QUICK, "--at-risk-quiet", "0", "--interval", "1")
    sidecar.wait_for("recoveries_total", 1, 200, outcome="success")
    assert "may not be loaded or pinned again" in sidecar.container()["attempts"][0]["detail"]


def test_a_container_with_a_stop_timeout_of_0_comes_back_whole(lab, start):
    box = lab.ollama(options=(*GPU, "--stop-timeout", "0"))
    box.revoke()
    start(*QUICK).wait_for_cure()
    assert lab.docker("exec", "box", "sh", "-c", "echo runs").strip() == "runs"
