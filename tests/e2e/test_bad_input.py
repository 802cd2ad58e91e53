"""Input that must not hurt the sidecar."""

import json
import resource
import socket
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.harness import STAYGPU, fetch, until
from tests.harness.fuzz import KNOWN, line_of
from tests.harness.lab import GPU, IMAGE, Box
from tests.harness.sidecar import Endpoint

QUICK = ("--probe-interval", "1", "--interval", "1")
SMALL_LOG = ("--log-opt", "max-size=2k", "--log-opt", "max-file=2")


def send_huge_headers(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        with suppress(OSError):
            connection.sendall(b"GET / HTTP/1.1\r\n" + b"X: " + b"a" * 6_000_000)
        with suppress(OSError):
            return connection.recv(20)
    return b""


def test_huge_headers_are_refused(start):
    sidecar = start()
    assert send_huge_headers(int(sidecar.url.split(":")[2].strip("/"))) in (b"", b"HTTP/1.0 431 Request")
    assert fetch(f"{sidecar.url}healthz") == "ok\n"


def test_in_128_mib_it_cures_a_loss_while_all_the_bad_input_goes_on(built_lab, tmp_path):
    lab, done = built_lab, threading.Event()
    box, noisy = lab.ollama(options=(*GPU, *SMALL_LOG)), lab.ollama("noisy")
    lab.ollama("doubtful", options=(*GPU, "-l", "staygpu.watch=maybe"))
    lab.switch("badname")
    (tmp_path / "cursors.json").write_text('{"format": 1, "containers": {"box": {"stamp": 1e999}}}')
    lines = [line_of(start, piece, 1_000_000) for start, piece in (*KNOWN, ("", "CUDA error: a "))]

    def forge(line):
        with suppress(urllib.error.HTTPError):
            noisy.ask(format={"type": "string", "pattern": f"^[\\q\n{line}]$"})

    def keep_forging():
        for line in lines * 10:
            if not done.wait(0.5):
                forge(line)

    def keep_sending_headers():
        with ThreadPoolExecutor(60) as crowd:
            for _ in range(30):
                if not done.wait(2):
                    list(crowd.map(send_huge_headers, [11487] * 60))

    for line in lines:
        forge(line)
    assert " a=b" * 1000 in noisy.log()
    box.load()
    options = ("--memory", "128m", "--memory-swap", "128m", "--pid", "host", "-u", "0", "-p", "127.0.0.1:11487:11487")
    volumes = ("-v", f"{lab.socket}:/var/run/docker.sock", "-v", f"{tmp_path}:/var/lib/staygpu")
    lab.docker(
        "run",
        "-d",
        "--name",
        "sidecar",
        *GPU,
        *options,
        *volumes,
        "-e",
        "STAYGPU_LISTEN=",
        "-e",
        "STAYGPU_STATE_DIR=",
        IMAGE,
    )
    sidecar = Endpoint("http://127.0.0.1:11487/")
    sidecar.wait_for("watched_containers", 3)
    with ThreadPoolExecutor() as pool:
        pests = [pool.submit(keep_forging), pool.submit(keep_sending_headers)]
        try:
            box.fall_back()
            sidecar.wait_for_cure(within=300)
        finally:
            done.set()
    assert [pest.result() for pest in pests] == [None, None]
    state = Box(lab, "sidecar").inspect()["State"]
    assert (state["Running"], state["OOMKilled"], "Traceback" in Box(lab, "sidecar").log()) == (True, False, False)
    assert (noisy.starts(), sidecar.status()["gpus"][0]["name"]) == (1, "Bad \ufffd GPU")
    assert "box" in json.loads((tmp_path / "journal.json").read_text())["remedies"]["restart"]


@pytest.mark.parametrize("version", ["0.9.0", "0.24.0"])
def test_with_a_log_that_rotates_within_a_load_the_api_and_nvml_place_the_model(lab, start, version):
    box, sidecar = lab.ollama("box", version, (*GPU, *SMALL_LOG)), start(*QUICK, "--mode", "observe")
    box.load()
    sidecar.wait_for("model_placement", placement="gpu")
    box.fall_back()
    sidecar.wait_for("model_placement", placement="cpu")
    sidecar.wait_for_state("fallback")


def test_each_spelling_of_no_leaves_a_server_out_and_a_doubtful_one_only_observes(lab, start):
    lab.script("image", "ollama/ollama:0.9.0")
    for name, value in {"no": "no", "zero": "0", "off": '"Off"', "box": "flase", "yes": "yes", "plain": ""}.items():
        lab.docker("run", "-d", "--name", name, *GPU, "-l", f"staygpu.watch={value}", "ollama/ollama:0.9.0")
    sidecar = start(*QUICK)
    lab.script("revoke", "box")
    sidecar.wait_for_hold("observe_mode")
    assert sorted(seen["name"] for seen in sidecar.status()["containers"]) == ["box", "plain", "yes"]
    assert "'flase' is neither true nor false" in sidecar.status()["warnings"][0]


def test_the_nvml_child_lowers_its_limit_of_open_files(start):
    sidecar = start(program=("prlimit", f"--nofile={resource.getrlimit(resource.RLIMIT_NOFILE)[1]}", STAYGPU, "run"))
    until(lambda: sidecar.value("source_up", source="nvml") is not None)
    (child,) = psutil.Process(sidecar.process.pid).children()
    assert max(child.rlimit(psutil.RLIMIT_NOFILE)) <= 4096
