"""What a start needs, as far as inspection shows."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from staygpu_exporter.model.errors import ForbiddenError, SourceError
from staygpu_watchdog.remedies.restart.needs import missing_needs
from tests.unit.docker.fake import PID, FakeDocker, container, details

VPN = container("vpn")["Id"]
BACKEND = {"Networks": {"backend": {"NetworkID": "n1"}}}
CGROUP = f"/proc/{PID}/cgroup"
ROUTES = """Local:
  +-- 192.0.2.0/24 2 0 2
     |-- 192.0.2.0
        /24 link UNICAST
     |-- 192.0.2.7
        /32 host LOCAL
     |-- 192.0.2.255
        /32 link BROADCAST
"""

each_tie = pytest.mark.parametrize(
    ("tie", "role"),
    [
        ({"NetworkMode": f"container:{VPN}"}, "whose network namespace it shares"),
        ({"PidMode": f"container:{VPN}"}, "whose PID namespace it shares"),
        ({"IpcMode": "container:vpn"}, "whose IPC namespace it shares"),
        ({"Links": ["/vpn:/ollama/alias"]}, "that it is linked to"),
    ],
)


def needs(docker, **fields):
    return list(missing_needs(docker, details(container(**fields))))


def needs_of_a_port_on(address):
    return needs(FakeDocker(), NetworkSettings={"Ports": {"11434/tcp": [{"HostIp": address, "HostPort": "11434"}]}})


@pytest.fixture
def proc(monkeypatch):
    """The files under /proc as they look with `pid: host`."""
    files = {CGROUP: f"0::/system.slice/docker-{container()['Id']}.scope\n", f"/proc/{PID + 1}/net/fib_trie": ROUTES}
    read = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path, *args, **kw: files.get(str(path)) or read(path, *args, **kw))
    monkeypatch.setattr(psutil, "Process", lambda pid: SimpleNamespace(ppid=lambda: pid + 1))
    return files


@each_tie
def test_a_needed_container_is_missing_only_once_it_has_stopped(tie, role):
    assert needs(FakeDocker(container("vpn")), HostConfig=tie) == []
    (need,) = needs(FakeDocker(container("vpn", State={"Running": False})), HostConfig=tie)
    assert need.startswith(f"vpn, the container {role}, is not running")


def test_a_needed_container_that_keeps_crashing_is_missing():
    docker = FakeDocker(container("vpn", State={"Restarting": True}))
    (need,) = needs(docker, HostConfig={"NetworkMode": "container:vpn"})
    assert "is not running" in need


@each_tie
def test_a_needed_container_that_was_removed_is_missing(tie, role):
    (need,) = needs(FakeDocker(), HostConfig=tie)
    assert role in need
    assert "no longer exists" in need


def test_a_needed_container_that_was_created_again_is_missing():
    (need,) = needs(FakeDocker(container("vpn", Id="f" * 64)), HostConfig={"NetworkMode": f"container:{VPN}"})
    assert f"({VPN[:12]}) no longer exists" in need


def test_a_network_that_exists_is_not_missing():
    docker = FakeDocker()
    docker.networks = ["n1"]
    assert needs(docker, NetworkSettings=BACKEND) == []


def test_a_network_that_was_removed_is_missing():
    (need,) = needs(FakeDocker(), NetworkSettings=BACKEND)
    assert need.startswith("its network backend no longer exists")


@pytest.mark.parametrize("name", ["bridge", "host", "none", "podman"])
def test_a_built_in_network_is_never_missing(name):
    assert needs(FakeDocker(), NetworkSettings={"Networks": {name: {"NetworkID": "stale"}}}) == []


def test_a_question_that_a_proxy_refuses_counts_as_passed():
    docker = FakeDocker()
    docker.failures["GET"] = ForbiddenError("no")
    assert needs(docker, HostConfig={"PidMode": "container:vpn"}, NetworkSettings=BACKEND) == []


def test_one_refusal_does_not_hide_another_need():
    docker = FakeDocker()
    docker.failures["/vpn/json"] = ForbiddenError("no")
    (need,) = needs(docker, HostConfig={"PidMode": "container:vpn"}, NetworkSettings=BACKEND)
    assert "network backend" in need


@pytest.mark.parametrize("fields", [{"HostConfig": {"PidMode": "container:vpn"}}, {"NetworkSettings": BACKEND}])
def test_a_question_that_docker_does_not_answer_does_not_count_as_passed(fields):
    docker = FakeDocker()
    docker.failures["GET"] = SourceError("does not answer in time")
    with pytest.raises(SourceError):
        needs(docker, **fields)


@pytest.mark.parametrize("address", ["192.0.2.8", "192.0.2.255"])
def test_an_address_that_the_host_does_not_have_is_missing(proc, address):
    assert needs_of_a_port_on(address) == [f"it publishes a port on {address}, which the host no longer has"]


@pytest.mark.parametrize("address", ["192.0.2.7", "", "0.0.0.0", "127.0.0.2", "::"])
def test_the_hosts_own_addresses_and_wildcards_are_not_missing(proc, address):
    assert needs_of_a_port_on(address) == []


@pytest.mark.parametrize(
    "cgroup",
    ["", "0::/init.scope", f"0::/user.slice/user@1000.service/docker-{container()['Id']}.scope"],
    ids=["no process in view", "another process", "rootless"],
)
def test_an_address_is_not_judged_where_the_hosts_are_out_of_view(proc, cgroup):
    proc[CGROUP] = cgroup
    assert needs_of_a_port_on("192.0.2.8") == []
