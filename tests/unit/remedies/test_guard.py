"""What the guard would grant, and how it fares with a bus that does not answer."""

import socket
import threading

import pytest

from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.grant import Grant, Mount
from staygpu_exporter.model.readings import Gpu
from staygpu_exporter.model.value import replace
from staygpu_watchdog.remedies.guard import systemd
from staygpu_watchdog.remedies.guard.devices import BusError, CannotGuardError, devices_to_allow, is_listed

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
        (grant("nvidia0", cards=("1",)), "other cards"),
        (grant("dri/renderD128", can_mount=True), "SYS_ADMIN"),
        (grant(cgroup_rules=("c *:* rwm",)), "device rule"),
        (grant(nodes=("nvidiactl",)), "no card"),
    ],
)
def test_in_doubt_it_grants_nothing_and_says_why(given, words):
    with pytest.raises(CannotGuardError, match=words):
        devices_to_allow(given, MAJORS)


CARDS = [Gpu(uuid=f"GPU-{name}", index=index, name="", driver="", minor=1 - index) for index, name in enumerate("ab")]


@pytest.mark.parametrize("can_mount", [False, True])
@pytest.mark.parametrize("asked", ["0", "GPU-a"])
def test_a_card_is_known_by_the_number_of_its_node(asked, can_mount):
    assert "/dev/char/195:1" in devices_to_allow(grant(cards=(asked,), can_mount=can_mount), MAJORS, CARDS)


@pytest.mark.parametrize("asked", [("1",), ("GPU-b",), ("0", "1")])
def test_cards_that_are_not_the_ones_asked_for_are_not_granted(asked):
    with pytest.raises(CannotGuardError, match="other cards"):
        devices_to_allow(grant(cards=asked), MAJORS, CARDS)


def test_a_container_that_can_mount_waits_for_nvml_to_name_its_cards():
    with pytest.raises(SourceError, match="SYS_ADMIN") as raised:
        devices_to_allow(grant(cards=("0",), can_mount=True), MAJORS)
    assert raised.type is SourceError


@pytest.mark.parametrize(
    "mount", [Mount("/", "/dev/shm/cache"), Mount("/a", "/dev/shm/a"), Mount("/", "/dev/hugepages")]
)
def test_a_file_system_under_dev_is_no_device(mount):
    given = replace(grant(), mounts=(*grant().mounts, mount))
    assert devices_to_allow(given, MAJORS) == devices_to_allow(grant(), MAJORS)


@pytest.mark.parametrize(("gone", "is_whole"), [(None, True), ("195:1", False), ("236:0", False)])
def test_a_list_stays_whole_when_nvidia_uvm_gets_another_major(gone, is_whole):
    allowed = {"/dev/char/5:0", *devices_to_allow(grant(), {"nvidia-uvm": 236})} - {f"/dev/char/{gone}"}
    assert is_listed(allowed, grant(), ()) is is_whole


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
    return lambda **changes: systemd.guard_through_systemd(replace(box, **changes), (), apply=True)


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


def test_each_socket_is_named_with_its_own_error(guard, tmp_path, monkeypatch):
    def serve():
        with bus.accept()[0] as client:
            client.recv(99)
            client.sendall(b"REJECTED\r\n")

    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", f"unix:path={tmp_path}/bus;unix:path={tmp_path}/private")
    socket.create_server(str(tmp_path / "private"), family=socket.AF_UNIX).close()
    with socket.create_server(str(tmp_path / "bus"), family=socket.AF_UNIX) as bus:
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(BusError, match=r"/bus: \w.*; .*/private: Connection refused\)$"):
            guard()


def test_the_first_call_on_the_private_socket_is_longer_than_systemd_reads_ahead(guard, tmp_path, monkeypatch):
    def serve():
        with private.accept()[0] as client:
            client.recv(99)
            client.sendall(b"OK 1234\r\n")
            received.extend(iter(lambda: client.recv(4096), b""))

    received, server = [], threading.Thread(target=serve)
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", f"unix:path={tmp_path}/private")
    with socket.create_server(str(tmp_path / "private"), family=socket.AF_UNIX) as private:
        server.start()
        with pytest.raises(BusError):
            guard()
        server.join()
    assert len(b"".join(received).partition(b"BEGIN\r\n")[2]) > 2 * 256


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
