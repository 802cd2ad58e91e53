"""What the guard would grant, and how it fares with a bus that does not answer."""

import socket
import threading

import pytest

from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.grant import Grant, Mount
from staygpu_exporter.model.value import replace
from staygpu_watchdog.remedies.guard import systemd
from staygpu_watchdog.remedies.guard.devices import BusError, CannotGuardError, devices_to_allow

MAJORS = {"nvidia-uvm": 511}
USUAL = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia1")


def grant(*more, nodes=USUAL, **fields):
    mounts = (
        Mount("/", "/dev/pts"),
        Mount("/", "/dev/shm"),
        *(Mount(f"/{node}", f"/dev/{node}") for node in (*nodes, *more)),
    )
    return Grant(by_hook=True, mounts=mounts, **fields)


def test_it_grants_each_node_that_the_hook_mounted_and_no_other():
    given = grant(
        "nvidia-modeset",
        "dri/card1",
        "dri/renderD128",
        "snd",
        user_mounts=frozenset({"/dev/snd"}),
        cards=("0",),
        cgroup_rules=("c 189:* rwm",),
    )
    numbers = ["195:1", "195:254", "195:255", "226:1", "226:128", "511:0", "511:1"]
    assert devices_to_allow(given, MAJORS) == [f"/dev/char/{number}" for number in numbers]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (grant("nvidia-caps"), "does not know /dev/nvidia-caps"),
        (grant("nvidia-caps-imex-channels/channel0"), "does not know"),
        (grant("gdrdrv"), "does not know"),
        (grant("dri"), "does not know /dev/dri"),
        (replace(grant(), mounts=(*grant().mounts, Mount("/nvidia0", "/dev/nvidia2"))), "does not know"),
        (grant("nvidia0", user_mounts=frozenset({"/dev/nvidia0"})), "mounted as a volume"),
        (grant(user_mounts=frozenset({"/dev"})), "mounted as a volume"),
        (grant("nvidia0", cards=("1",)), "more cards"),
        (grant(cards=("1",), can_mount=True), "SYS_ADMIN"),
        (grant(cgroup_rules=("c *:* rwm",)), "device rule"),
        (grant(nodes=("nvidiactl",)), "no card"),
    ],
)
def test_in_doubt_it_grants_nothing_and_says_why(given, words):
    with pytest.raises(CannotGuardError, match=words):
        devices_to_allow(given, MAJORS)


def test_without_the_major_of_nvidia_uvm_it_sends_no_partial_list():
    with pytest.raises(CannotGuardError, match="nvidia-uvm"):
        devices_to_allow(grant(), {})


@pytest.fixture
def guard(monkeypatch):
    monkeypatch.setattr(systemd, "_DEADLINE", 0.3)
    monkeypatch.setattr(systemd, "_majors", lambda: MAJORS)
    monkeypatch.setattr(systemd, "cgroup_of", lambda *_: "0::/../docker-abc.scope")
    monkeypatch.setattr(systemd.os, "geteuid", lambda: 0)
    box = Container(
        name="box", run=RunId("abc", "1"), running=True, engine=GENERIC, wants_gpu=True, id="abc", grant=grant()
    )
    return lambda **changes: systemd.guard_through_systemd(replace(box, **changes), apply=True)


@pytest.mark.parametrize("behaviour", ["silent", "silent after login", "hangs up", "rejects"])
def test_a_bus_that_hangs_or_dies_is_an_error_that_may_pass(guard, tmp_path, behaviour):
    def serve():
        with bus.accept()[0] as client:
            client.recv(99)
            client.sendall({"silent": b"", "rejects": b"REJECTED\r\n"}.get(behaviour, b"OK 1234\r\n"))
            done.wait(0 if behaviour == "hangs up" else 30)

    done = threading.Event()
    with socket.create_server(str(tmp_path / "no-bus"), family=socket.AF_UNIX) as bus:
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(SourceError, match="systemd does not answer") as raised:
            guard()
    done.set()
    assert raised.type is BusError


def test_each_missing_precondition_names_its_change(guard, monkeypatch):
    with pytest.raises(SourceError, match="mount /run/dbus"):
        guard()
    with pytest.raises(CannotGuardError, match="pid: host"):
        guard(grant=Grant(by_hook=True))
    with pytest.raises(CannotGuardError, match="no systemd scope"):
        guard(id="other")
    monkeypatch.setattr(systemd.os, "geteuid", lambda: 65534)
    with pytest.raises(CannotGuardError, match='user: "0:0"'):
        guard()
