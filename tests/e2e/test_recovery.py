"""A recovery costs no request, and waits wherever it could do harm."""

import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.harness import STAYGPU, respond, run, serving, until
from tests.harness.lab import GATEWAY, GPU, LONG

QUICK = ("--probe-interval", "1")
ALL_BUT_EXEC = ("-allowGET=.*", "-allowPOST=.*/(restart|start)")


def test_an_idle_loss_is_cured_before_any_load_at_default_settings(lab, start):
    box, sidecar = lab.ollama(), start()
    sidecar.wait_for("container_gpu_accessible", 1)
    box.revoke()
    sidecar.wait_for_cure()
    box.ask()
    assert (box.starts(), box.placements()) == (2, ["gpu"])
    assert [attempt["state"] for attempt in sidecar.container()["attempts"]] == ["at_risk"]


def test_an_update_and_an_unload_each_bring_a_probe(lab, start):
    box = lab.ollama(version="0.24.0")
    box.load()
    sidecar = start("--probe-interval", "1h", "--restart-backoff", "0")
    sidecar.wait_for("model_placement", placement="gpu")
    time.sleep(2)  # the probe that follows a load
    box.revoke()
    box.load(keep_alive=0)
    sidecar.wait_for_cure()
    time.sleep(2)
    box.revoke()
    lab.docker("update", "--cpu-shares", "512", "box")
    sidecar.wait_for_cure(count=2)


@pytest.mark.parametrize("version", ["0.9.0", "0.24.0"])
def test_a_pinned_model_serves_on_and_comes_back_pinned_with_its_context(lab, start, version):
    box = lab.ollama("box", version)
    options = {"num_ctx": 1536, "num_predict": 5}
    box.load(keep_alive=-1, options=options)
    sidecar = start(*QUICK, "--at-risk-quiet", "8")
    box.ask(options=options)
    box.revoke()
    for _ in sidecar.through_probes(count=10):
        assert box.ask(options=options)["done"]
    seen = sidecar.container()
    assert (seen["state"], seen["watchdog"]["held"], seen["models"][0]["placement"]) == ("at_risk", "busy", "gpu")
    assert box.starts() == 1

    sidecar.wait_for_cure()
    assert int(box.loaded()[0]["expires_at"][:4]) > 2200
    box.ask(options=options)
    assert box.placements() == ["gpu", "gpu"], "another context would have forced a third load"


def test_embedding_models_are_reloaded_and_those_on_the_cpu_by_request_are_not(lab, start):
    box = lab.ollama(version="0.24.0")
    box.add_model("embed", "Embedfile")
    box.api("/api/embed", {"model": "embed", "input": "hello"})
    box.load(options={"num_gpu": 0})
    sidecar = start(*QUICK, "--at-risk-quiet", "1")
    sidecar.wait_for("model_placement", model="tiny:latest", placement="cpu")
    box.revoke()
    sidecar.wait_for_cure()
    assert [model["name"] for model in box.loaded()] == ["embed:latest"]


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "whole"])
def test_a_long_request_finishes_before_the_restart(lab, start, stream):
    box = lab.ollama()
    box.load()
    box.fall_back()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(box.ask, LONG, stream=stream)
        sidecar = start("--drain-timeout", "5m")
        sidecar.wait_for_hold("busy")
        assert request.result()["eval_count"] == LONG
    sidecar.wait_for_cure()
    assert box.starts() == 2


def test_a_request_that_waits_for_an_eviction_is_not_cut(lab, start):
    box, sidecar = lab.ollama(), start(*QUICK, "--interval", "1")
    box.load()
    box.revoke()
    sidecar.wait_for_hold("busy")
    assert box.ask(options={"num_ctx": 512, "num_predict": 5})["done"]
    sidecar.wait_for_cure()


def test_nor_is_one_that_evicts_a_model_just_before_it_would_have_expired(lab, start):
    box, sidecar = lab.ollama(), start(*QUICK)
    box.load()
    box.revoke()
    sidecar.wait_for_hold("busy")
    box.ask(keep_alive=4)
    time.sleep(3.7)
    assert box.ask(options={"num_ctx": 512, "num_predict": 5})["done"]
    sidecar.wait_for_cure()


def test_a_pull_finishes_before_the_restart(lab, start):
    blob, released = b"{}" + b" " * 1000, threading.Event()
    layer = {"digest": f"sha256:{hashlib.sha256(blob).hexdigest()}", "size": len(blob)}

    def registry(request):
        if "/manifests/" in request.path:
            return respond(request, json.dumps({"schemaVersion": 2, "config": layer, "layers": []}).encode())
        if request.path == "/data":
            released.wait(60)
        return respond(request, blob, Location=f"http://{address}/data")

    box = lab.ollama()
    with serving(registry, GATEWAY) as address, ThreadPoolExecutor() as pool:
        pull = pool.submit(box.api, "/api/pull", {"model": f"{address}/library/slow", "insecure": True})
        until(lambda: 'msg="downloading' in box.log())
        box.revoke()
        sidecar = start(*QUICK)
        until(lambda: "pulling a model" in sidecar.container().get("watchdog", {}).get("why", ""))
        sidecar.wait_for_probes()
        released.set()
        assert pull.result() == {"status": "success"}
    sidecar.wait_for_cure()


def test_a_restart_that_brings_no_gpu_is_a_failure_and_is_not_repeated(lab, start, socket_filter):
    box, proxy = lab.ollama(), socket_filter()
    proxy.admits = lambda _method, path: not (path.endswith("box/restart") and lab.switch("unplugged"))
    box.revoke()
    sidecar = start(*QUICK, "--restart-backoff", "0", variables=proxy.variables)
    sidecar.wait_for("recoveries_total", outcome="failure")
    sidecar.wait_for_state("degraded")
    sidecar.wait_for_probes()
    assert (box.starts(), sidecar.value("recoveries_total", outcome="success")) == (2, 0)


def test_a_second_loss_before_the_first_cure_is_seen_costs_no_pinned_model(lab, start, socket_filter):
    box, proxy, revoking = lab.ollama(), socket_filter(), threading.Lock()
    box.load(keep_alive=-1)
    box.revoke()
    revoked_runs = {box.started_at()}

    def revoke_the_second_run_before_it_is_looked_at(_method, path):
        if path.endswith(("box/logs", "box/exec")):
            with revoking:  # only once: a repeat could land on the third run
                if len(revoked_runs) == 1 and (started := box.started_at()) not in revoked_runs:
                    box.revoke()
                    revoked_runs.add(started)
        return True

    proxy.admits = revoke_the_second_run_before_it_is_looked_at
    sidecar = start(*QUICK, "--at-risk-quiet", "0", "--restart-backoff", "0", variables=proxy.variables)
    sidecar.wait_for_cure()
    assert [attempt["outcome"] for attempt in sidecar.container()["attempts"]] == ["failure", "success"]
    assert int(box.loaded()[0]["expires_at"][:4]) > 2200


def test_the_drain_gives_up_at_its_timeout(lab, start):
    box = lab.ollama()
    box.load()
    box.fall_back()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(box.ask, 10 * LONG)
        sidecar = start("--drain-timeout", "3")
        sidecar.wait_for_cure()
        assert request.exception()
    assert [line["quiet"] for line in sidecar.log() if "quiet" in line] == ["gave up waiting"]


@pytest.mark.parametrize("preflight", ["auto", "nvml"])
@pytest.mark.parametrize("fault", ["mismatch", "unplugged"])
def test_a_broken_driver_leaves_the_server_alone_until_it_is_mended(lab, start, fault, preflight):
    box, sidecar = lab.ollama(), start(*QUICK, "--preflight", preflight)
    sidecar.wait_for_state("ok")
    lab.switch(fault)
    box.revoke()
    sidecar.wait_for_hold("preflight_failed")
    assert box.ask()["done"]
    assert (box.starts(), sidecar.container()["attempts"]) == (1, [])
    until(lambda: lab.names() == ["box"])

    lab.mend(fault)
    sidecar.wait_for_cure()
    assert (box.starts(), box.placements()[-1], lab.names()) == (2, "gpu", ["box"])


def test_nvml_does_not_vouch_for_a_driver_whose_library_the_host_has_replaced(lab, start, tmp_path):
    box, on_the_host, mounted = lab.ollama(), tmp_path / "libnvidia-ml.so.570.133.07", tmp_path / "mounted"
    upgrade = f"touch {on_the_host} {mounted} && mount --bind {on_the_host} {mounted} && rm {on_the_host}"
    box.revoke()
    sidecar = start(program=("unshare", "-m", "sh", "-c", f"{upgrade} && exec {STAYGPU} run --preflight nvml"))
    sidecar.wait_for_hold("preflight_failed")
    assert "the driver was upgraded: reboot" in sidecar.container()["watchdog"]["why"]


def test_a_container_that_would_be_deleted_is_not_restarted(lab, start):
    box, sidecar = lab.ollama(options=(*GPU, "--rm")), start(*QUICK)
    box.revoke()
    sidecar.wait_for_hold("not_restartable")
    assert "--rm" in sidecar.container()["watchdog"]["why"]


def test_a_pause_ends_by_itself(lab, start, tmp_path):
    box = lab.ollama()
    box.revoke()
    run(STAYGPU, "pause", "--for", "1h", "--state-dir", tmp_path / "state")
    sidecar = start(*QUICK)
    sidecar.wait_for_hold("paused")
    until_when = time.time() + 8
    run(STAYGPU, "pause", "--for", "8s", "--state-dir", tmp_path / "state")
    sidecar.wait_for_cure()
    assert sidecar.value("last_restart_timestamp_seconds") >= until_when


def test_three_containers_recover_one_at_a_time_and_the_fallback_first(lab, start):
    boxes = [lab.ollama(name) for name in ("one", "two", "three")]
    boxes[1].load()
    boxes[1].fall_back()
    boxes[0].revoke()
    boxes[2].revoke()
    sidecar = start()
    for box in boxes:
        sidecar.wait_for_cure(box.name)
    turns = sorted((a["began"], a["ended"], a["state"]) for c in sidecar.status()["containers"] for a in c["attempts"])
    assert [state for *_, state in turns] == ["fallback", "at_risk", "at_risk"]
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(turns))
    assert "queued" in {line.get("held") for line in sidecar.log()}
    assert [box.starts() for box in boxes] == [2, 2, 2]


def test_backoff_and_then_the_budget_hold_and_outlive_the_sidecar(lab, start):
    flags = (*QUICK, "--max-restarts", "2", "--restart-backoff", "20")
    box, sidecar = lab.ollama(), start(*flags)
    box.revoke()
    sidecar.wait_for_cure()
    box.revoke()
    sidecar.wait_for_hold("backoff")
    sidecar.wait_for_cure(count=2)
    sidecar.kill()
    box.revoke()
    start(*flags).wait_for_hold("budget")
    assert box.starts() == 3


def test_without_exec_a_logged_loss_is_unconfirmed_unless_the_log_is_trusted(lab, start, socket_filter):
    box, proxy = lab.ollama(), socket_filter(*ALL_BUT_EXEC)
    box.load()
    box.fall_back()
    sidecar = start(variables=proxy.variables)
    sidecar.wait_for_hold("unconfirmed")
    assert (sidecar.container()["state"], sidecar.value("container_source_up", source="probe")) == ("fallback", 0)
    sidecar.kill()
    start("--trust-log", variables=proxy.variables).wait_for_cure()
    assert box.starts() == 2


def test_a_restart_that_the_proxy_forbids_holds_with_its_reason(lab, start, socket_filter):
    box, proxy = lab.ollama(), socket_filter("-allowGET=.*", "-allowPOST=.*/(exec|start)")
    box.revoke()
    sidecar = start(variables=proxy.variables)
    sidecar.wait_for_hold("not_restartable")
    assert "does not allow POST /containers/box/restart" in sidecar.container()["watchdog"]["why"]
    assert sidecar.value("restarts_total") == 0


def test_without_a_readable_log_nvml_places_the_model_and_the_probe_finds_the_loss(lab, start):
    box, sidecar = lab.ollama(options=(*GPU, "--log-driver", "none")), start(*QUICK, "--interval", "1")
    box.load()
    sidecar.wait_for("model_placement", placement="gpu")
    assert sidecar.value("container_source_up", source="logs") == 0
    box.revoke()
    box.load(options={"num_ctx": 512})
    sidecar.wait_for_cure()


def test_another_program_with_the_label_is_restarted_once_it_is_quiet(lab, start):
    lab.script("image", "ollama/ollama:0.9.0")
    lab.docker("tag", "ollama/ollama:0.9.0", "jellyfin:1")
    options = (*GPU, "-l", "staygpu.mode=restart", "--stop-signal", "KILL", "--entrypoint", "sh")
    lab.docker("run", "-d", "--name", "box", *options, "jellyfin:1", "-c", "until [ -e /done ]; do :; done; sleep 999")
    sidecar = start(*QUICK, "--watch", "all")
    lab.script("revoke", "box")
    until(lambda: "it is computing" in sidecar.container().get("watchdog", {}).get("why", ""))
    lab.docker("exec", "box", "touch", "/done")
    sidecar.wait_for_cure()
