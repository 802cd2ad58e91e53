"""Real servers that hang or leak a runner, and real work that only looks like that."""

import json
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from staygpu_exporter.model.work import ProcessId
from staygpu_exporter.observe.traffic import LONG_WAIT
from staygpu_watchdog.remedies.kill_runner import kill_script
from tests.harness import STAYGPU, respond, run, serving, until
from tests.harness.lab import GATEWAY, GPU, LLAMA_IMAGE, OLLAMAS, SERVERS, Box, LlamaServer

STUCK_AFTER = 5
IMPATIENT = ("--stuck-after", str(STUCK_AFTER), "--interval", "1")
EACH_OLLAMA = pytest.mark.parametrize("server", OLLAMAS)
EACH_SERVER = pytest.mark.parametrize("server", SERVERS)
SMALL_BUFFERS = ("--sysctl", "net.ipv4.tcp_wmem=4096 4096 4096", "--sysctl", "net.ipv4.tcp_rmem=4096 8192 8192")


@contextmanager
def clients(lab):
    """A request that still hangs at the end of a test ends with its container."""
    with ThreadPoolExecutor() as pool:
        try:
            yield pool
        except BaseException:
            lab.docker("kill", "box", check=False)
            raise


@contextmanager
def frozen_without_a_signal(process):
    """As by a deadlock: nothing marks it as stopped, so only a request to it can tell."""
    rows = (row.split(":") for row in Path(f"/proc/{process.pid}/cgroup").read_text().splitlines())
    paths = {controllers: path for _, controllers, path in rows}
    is_v1 = "freezer" in paths
    group = Path(f"/sys/fs/cgroup/freezer{paths['freezer']}" if is_v1 else f"/sys/fs/cgroup{paths['']}", "frozen")
    switch, on, off = ("freezer.state", "FROZEN", "THAWED") if is_v1 else ("cgroup.freeze", "1", "0")
    group.mkdir()
    (group / "cgroup.procs").write_text(str(process.pid))
    (group / switch).write_text(on)
    try:
        yield
    finally:
        if group.exists():
            (group / switch).write_text(off)


def causes_of_incidents(sidecar):
    return [incident["cause"] for incident in sidecar.status()["incidents"]]


def assert_is_never_in_doubt(sidecar, states=("ok",)):
    """For more than twice as long as a proof may take."""
    deadline = time.monotonic() + 2 * STUCK_AFTER + 3
    while time.monotonic() < deadline:
        seen = sidecar.container()
        assert seen["state"] in states, seen["summary"]
        time.sleep(0.5)
    assert causes_of_incidents(sidecar) == []


def client(box, *request, **options):
    """A socket with that request sent, which takes in little until it is read."""
    connection, (path, body) = socket.socket(), box.request(*request, **options)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(90)
    connection.connect(box.address())
    text = json.dumps(body)
    connection.sendall(f"POST {path} HTTP/1.0\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return connection


def deaf_client(box):
    """It has the slot, and reads nothing of an answer that is longer than all buffers on its way."""
    deaf = client(box, 1500, stream=True)
    deaf.recv(1, socket.MSG_PEEK)
    return deaf


@EACH_OLLAMA
def test_a_frozen_runner_is_killed_and_its_pinned_model_comes_back(lab, start, server):
    box, sidecar = lab.serve(server), start(*IMPATIENT)
    box.load(keep_alive=-1)
    sidecar.wait_for("model_placement", placement="gpu")
    with clients(lab) as pool:
        first, runner = box.begin_a_long_answer(pool)
        runner.suspend()
        second = pool.submit(box.ask)
        sidecar.wait_for_state("unknown")
        assert second.result()["done"]
        assert first.exception()
    sidecar.wait_for("remedies_total", remedy="kill_runner", outcome="success")
    sidecar.wait_for_state("ok")
    until(lambda: [model["pinned"] for model in sidecar.container()["models"]] == [True])
    assert not runner.is_running()
    assert box.starts() == 1
    assert causes_of_incidents(sidecar) == ["server_stuck"]


@pytest.mark.parametrize("server", ["0.24.0-own", "llama-server"])
def test_a_hang_without_a_signal_is_proven_by_a_request_and_ends_by_itself(lab, start, server):
    box, sidecar = lab.serve(server), start(*IMPATIENT, "--mode", "observe")
    box.ask()
    with clients(lab) as pool:
        _, runner = box.begin_a_long_answer(pool)
        with frozen_without_a_signal(runner):
            sidecar.wait_for("fault_active", cause="server_stuck")
            sidecar.wait_for_hold("observe_mode")
            assert "uses no CPU and does not answer" in sidecar.container()["summary"]
        sidecar.wait_for("fault_active", 0, cause="server_stuck")
        assert runner.is_running()
        lab.docker("kill", "box")


@pytest.mark.parametrize("server", ["0.24.0-llamacpp", "llama-server"])
def test_a_frozen_server_is_restarted_and_doctor_does_not_blame_the_network(lab, start, server):
    box, observer = lab.serve(server), start(*IMPATIENT, "--mode", "observe")
    box.ask()
    observer.wait_for("model_placement", placement="gpu")
    started = box.started_at()
    psutil.Process(box.inspect()["State"]["Pid"]).suspend()
    observer.wait_for("fault_active", cause="server_stuck")
    report = " ".join(run(STAYGPU, "doctor", check=False).stdout.split())
    assert "may be stuck" in report
    assert "networks" not in report
    observer.stop()

    sidecar = start(*IMPATIENT)
    sidecar.wait_for_cure()
    assert box.ask()
    assert box.started_at() != started
    assert causes_of_incidents(sidecar) == ["server_stuck"]


def test_a_kill_works_for_a_server_that_is_not_root_and_spares_a_pid_that_was_used_again(lab, start):
    box = lab.serve("0.24.0-llamacpp", "-u", "1000", "-e", "HOME=/tmp", "--cap-drop", "ALL")
    box.load()
    runner = box.runner()
    inner_pid = int(Path(f"/proc/{runner.pid}/status").read_text().partition("NSpid:")[2].split()[1])
    ticks = int(Path(f"/proc/{runner.pid}/stat").read_text().split()[21])
    assert lab.docker("exec", "box", "sh", "-c", kill_script(ProcessId(runner.pid, inner_pid, ticks - 1))) == "gone"
    assert runner.is_running()

    sidecar = start(*IMPATIENT)
    with clients(lab) as pool:
        box.begin_a_long_answer(pool)
        runner.suspend()
        sidecar.wait_for("remedies_total", remedy="kill_runner", outcome="success")
    assert box.ask()["done"]


@EACH_OLLAMA
def test_a_leaked_runner_is_killed_and_nothing_else(lab, start, server):
    version, engine = OLLAMAS[server]
    box = lab.wrapped_ollama("for _ in 1 2 3; do ollama serve; done", version, (*GPU, *engine))
    box.load()
    leaked = box.runner()
    leaked.parent().kill()
    box.wait_until_up()
    box.load()
    survivors = [*box.processes("ollama serve"), box.runner()]

    observer = start(*IMPATIENT, "--mode", "observe")
    observer.wait_for("fault_active", cause="runner_leaked")
    assert f"Process {leaked.pid} still holds" in observer.container()["summary"]
    assert "of VRAM" in observer.container()["summary"]
    assert [model["placement"] for model in observer.container()["models"]] == ["gpu"]
    observer.stop()

    sidecar = start(*IMPATIENT)
    sidecar.wait_for("remedies_total", remedy="kill_runner", outcome="success")
    sidecar.wait_for_state("ok")
    until(lambda: not leaked.is_running())
    assert all(process.is_running() for process in survivors)
    assert sidecar.container()["moves"] == []


@EACH_SERVER
def test_slow_and_long_work_is_not_stuck(lab, start, server):
    box, sidecar = lab.serve(server, *SMALL_BUFFERS), start(*IMPATIENT)
    box.ask()
    sidecar.wait_for("model_placement", placement="gpu")
    runner = box.runner()
    with deaf_client(box) as deaf, client(box, 100_000):
        assert_is_never_in_doubt(sidecar)

        while deaf.recv(4096):  # to its end, since Ollama may lose the slot of a client that hangs up
            pass
        until(lambda: runner.cpu_percent(0.3) > 10)  # the queued request's long answer
        lab.docker("pause", "box")
        sidecar.wait_for_state("down")
        assert_is_never_in_doubt(sidecar, ["down"])
        lab.docker("unpause", "box")
        sidecar.wait_for_state("ok")
        assert_is_never_in_doubt(sidecar)

    lab.docker("update", "--cpus", "0.02", "box")
    with client(box, 1, "q" * 4000):
        assert_is_never_in_doubt(sidecar, ["ok", "unknown"])
    assert runner.is_running()


@pytest.mark.parametrize("server", ["0.9.0-llamacpp", "0.24.0-own"])
def test_a_slot_that_ollama_never_frees_is_told_of_and_an_unload_cures_it(lab, start, server):
    box, sidecar = lab.serve(server, *SMALL_BUFFERS), start(*IMPATIENT)
    box.load(keep_alive=-1)
    sidecar.wait_for("model_placement", placement="gpu")
    runner = box.runner()
    with deaf_client(box) as deaf:
        until(lambda: runner.cpu_percent(1) == 0)
        deaf.shutdown(socket.SHUT_WR)  # so Ollama sees the client go before its write fails, and leaves a token unsent
        time.sleep(1)
    until(lambda: box.log().count('"/api/generate"') == 2)

    def is_told_after_a_client_gives_up():
        with client(box, 1) as waiting:
            for _ in range(LONG_WAIT + 5):
                box.api("/api/tags")  # as Open WebUI does, so that the server is never silent
                assert not select.select([waiting], [], [], 1)[0]
        time.sleep(3)
        return "gave up waiting for a free slot" in sidecar.container()["summary"]

    until(is_told_after_a_client_gives_up)
    seen = sidecar.container()
    assert (seen["state"], seen["kills"], seen["attempts"]) == ("unknown", [], [])
    lab.docker("exec", "box", "ollama", "stop", "tiny")
    until(lambda: not box.loaded())
    assert box.ask()["done"]
    sidecar.wait_for_state("ok")


def test_nor_is_a_slow_load_a_pull_a_remote_model_or_a_llama_server_that_someone_started(lab, start):
    remotes = ("-e", "OLLAMA_NO_CLOUD=0", "-e", f"OLLAMA_REMOTES={GATEWAY}")
    box, sidecar, released = lab.serve("0.24.0-llamacpp", *remotes), start(*IMPATIENT), threading.Event()
    lab.add_llama_server("box")
    by_hand = "/app/bin/llama-server --model /model/tiny.gguf -t 1 -ngl 0 --port 9000 >/dev/null 2>&1 &"
    lab.docker("exec", "box", "sh", "-c", by_hand)  # its shell ends, so it is an orphan too
    (own,) = until(lambda: box.processes("llama-server"))

    def silent(request):
        released.wait(100)
        respond(request, b'{"done": true}')

    with serving(silent, GATEWAY) as address, clients(lab) as pool:
        box.api("/api/create", {"model": "far", "from": "big", "remote_host": f"http://{address}"})
        pool.submit(box.api, "/api/generate", {"model": "far", "prompt": "a"})
        pool.submit(box.api, "/api/pull", {"model": f"{address}/library/slow", "insecure": True})
        try:
            sidecar.wait_for_state("ok")
            assert_is_never_in_doubt(sidecar)
        finally:
            released.set()
        lab.docker("update", "--cpus", "0.01", "box")
        load = pool.submit(box.load)
        assert_is_never_in_doubt(sidecar, ["ok", "unknown"])
        assert not load.done()
        lab.docker("update", "--cpus", "1", "box")
        assert load.result()["done"]
    assert own.is_running()


def test_nor_is_a_sleeping_llama_server_which_no_check_wakes(lab, start):
    box = LlamaServer(lab, "-m", "/models/tiny.gguf", "--sleep-idle-seconds", "2")
    sidecar = start(*IMPATIENT)
    box.ask()
    with socket.create_connection(box.address()):
        until(lambda: box.log().rpartition("stop processing")[2].count("entering sleeping state"), every=0.5)
        sidecar.wait_for_state("ok")
        assert_is_never_in_doubt(sidecar)
    assert "exiting sleeping state" not in box.log().rpartition("stop processing")[2]


def test_of_two_llama_servers_in_a_container_only_the_one_with_the_api_is_judged(lab, start):
    server = "/app/bin/llama-server -m /model/tiny.gguf -t 1 --port"
    lab.script("image", LLAMA_IMAGE)
    options = (*GPU, "-v", f"{lab.path}/model:/model:ro", "--entrypoint", "sh")
    lab.docker("run", "-d", "--name", "box", *options, LLAMA_IMAGE, "-c", f"{server} 8081 & sleep 1; {server} 8080")
    box = Box(lab, "box", port=8080)
    until(lambda: box.api("/health"))
    older, with_the_api = (box.processes(f"--port {port}")[-1] for port in (8081, 8080))
    older.suspend()
    with_the_api.suspend()
    sidecar = start(*IMPATIENT, "--mode", "observe")
    sidecar.wait_for("fault_active", cause="server_stuck")
    assert f"the server's process (pid {with_the_api.pid})" in sidecar.container()["summary"]
