"""On real Ollama, a remedy leaves the owner every model, keep-alive and running request."""

import http.server
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from staygpu_exporter.text import MIB, stamp_seconds
from tests.harness import until
from tests.harness.lab import GATEWAY, GPU

DAY = 86400
QUICK = ("--probe-interval", "1", "--interval", "1")


def kept_for(box):
    return max((stamp_seconds(model["expires_at"]) - time.time() for model in box.loaded()), default=0)


@pytest.mark.parametrize(
    ("version", "remedy", "options", "keep_alive"),
    [
        ("0.9.0", "move_back", {"num_gpu": 99}, -1),
        ("0.24.0", "restart", {"num_gpu": 99, "num_batch": 64}, "24h"),
        ("0.9.0", "restart", {"num_thread": 2}, "24h"),
        ("0.24.0", "move_back", {"use_mmap": False}, -1),
    ],
    ids=str,
)
def test_a_keep_alive_survives_a_remedy_and_the_requests_after_it(lab, start, version, remedy, options, keep_alive):
    box, options = lab.ollama(version=version), options | {"num_ctx": 1024, "num_predict": 3}
    box.revoke()
    box.ask(options=options, keep_alive=keep_alive)
    sidecar = start(*QUICK, "--max-restarts", int(remedy == "restart"))
    if remedy == "move_back":
        sidecar.wait_for_hold("budget")
        lab.script("regain", box.name)
    sidecar.wait_for("remedies_total", remedy=remedy, outcome="success")

    def finds_its_runner():
        sidecar.wait_for_probes(count=4)
        loads = len(box.placements())
        box.ask(options=options)
        until(lambda: kept_for(box) > DAY - 120, every=1)
        return len(box.placements()) == loads

    assert any(finds_its_runner() for _ in range(1 if "num_gpu" in options else 3))
    assert box.placements()[-1] == "gpu"
    assert (kept_for(box) < DAY + 60) == (keep_alive == "24h")


def test_a_move_waits_for_room_and_evicts_no_pinned_model(lab, start):
    box = lab.ollama(version="0.24.0")
    box.add_model("embed", "Embedfile")
    box.api("/api/embed", {"model": "embed", "keep_alive": -1})
    box.revoke()
    box.load()
    sidecar = start(*QUICK, "--max-restarts", "0")
    sidecar.wait_for_hold("budget")
    lab.hold_vram("neighbour", int(sidecar.value("gpu_memory_free_bytes")) - 470 * MIB)
    until(lambda: sidecar.value("gpu_memory_free_bytes") <= 470 * MIB)
    lab.script("regain", box.name)
    until(lambda: "might push another model off" in sidecar.container()["watchdog"]["why"])
    assert sidecar.wait_for_probes()["moves"] == []

    lab.docker("rm", "-f", "neighbour")
    sidecar.wait_for("remedies_total", remedy="move_back", outcome="success")
    places = {model["name"]: (model["placement"], model["pinned"]) for model in sidecar.container()["models"]}
    assert places == {"embed:latest": ("gpu", True), "tiny:latest": ("gpu", False)}


class RemoteModel(http.server.BaseHTTPRequestHandler):
    """It falls silent in mid-answer, until the test lets it go on."""

    goes_on = threading.Event()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"response": "a", "done": false}\n')
        self.goes_on.wait(200)
        self.wfile.write(b'{"response": "b", "done": true}\n')

    def log_message(self, *_):
        pass


def test_a_restart_waits_for_a_request_to_a_remote_model(lab, start):
    box = lab.ollama(version="0.24.0", options=(*GPU, "-e", "OLLAMA_NO_CLOUD=0", "-e", f"OLLAMA_REMOTES={GATEWAY}"))
    with http.server.ThreadingHTTPServer((GATEWAY, 0), RemoteModel) as remote, ThreadPoolExecutor() as pool:
        pool.submit(remote.serve_forever)
        try:
            box.api(
                "/api/create", {"model": "far", "from": "big", "remote_host": f"http://{GATEWAY}:{remote.server_port}"}
            )
            request, sidecar = pool.submit(box.api, "/api/generate", {"model": "far", "prompt": "a"}), start(*QUICK)
            box.revoke()
            until(lambda: "remote model" in json.dumps(sidecar.container()) or request.done())
            assert sidecar.wait_for_probes(count=8)["attempts"] == []
        finally:
            RemoteModel.goes_on.set()
            remote.shutdown()
        assert request.result()["done"]
    sidecar.wait_for_cure()
    assert not sidecar.status()["incidents"][0]["may_have_cut_a_request"]


def test_a_restart_that_ends_a_hung_request_says_so(lab, start):
    box = lab.ollama()
    box.load(keep_alive=-1)
    with ThreadPoolExecutor() as pool:
        request, runner = box.begin_a_long_answer(pool)
        runner.suspend()
        box.revoke()
        sidecar = start(*QUICK, "--at-risk-quiet", "0")
        sidecar.wait_for_cure()
        assert request.exception()
    assert sidecar.status()["incidents"][0]["may_have_cut_a_request"]


def test_ollamas_image_with_sleep_as_its_entrypoint_is_not_restarted(lab, start):
    lab.script("image", "ollama/ollama:0.9.0")
    lab.docker("run", "-d", "--name", "box", *GPU, "--entrypoint", "sleep", "ollama/ollama:0.9.0", "999")
    lab.script("revoke", "box")
    sidecar = start(*QUICK, "--watch", "all")
    sidecar.wait_for_hold("observe_mode")
    assert sidecar.container()["engine"] is None
