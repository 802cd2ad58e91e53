"""What `doctor` says of each way to grant a GPU, against what the real triggers then do."""

import json
import os
import re
from contextlib import contextmanager

import pytest

from tests.harness import STAYGPU, run
from tests.harness.guest import NODES
from tests.harness.lab import GPU

pytestmark = pytest.mark.timeout(1500)
NAMED = [part for node in ("nvidiactl", "nvidia-uvm", "nvidia0") for part in ("--device", f"/dev/{node}")]
GRANTS = {
    "hook": GPU,
    "card-0-named": (*GPU, *NAMED),
    "cdi": ("--device", "nvidia.com/gpu=all"),
    "privileged": (*GPU, "--privileged"),
}


def doctor(guest, *names):
    """Each container's section, as one line."""
    flags = [part for name in names for part in ("--container", name)]
    report = run(STAYGPU, "doctor", *flags, env=os.environ | guest.variables, check=False).stdout
    print(report)
    sections = (" ".join(section.split()).split(" ", 1) for section in report.split("\nContainer ")[1:])
    return dict(sections)


def survivors(guest, *names):
    guest.reload()
    guest.update(*names)
    return {name for name in names if not guest.denied(name)}


@contextmanager
def docker_with(guest, settings):
    def restart(more):
        text = json.dumps({"features": {"cdi": True}} | more)
        guest.run("sh", "-c", 'echo "$0" >/etc/docker/daemon.json && systemctl restart docker', text)

    restart(settings)
    try:
        yield
    finally:
        guest.clear()
        restart({})


def assert_verdicts_are_measured(guest, grants, exposed):
    for name, options in grants.items():
        guest.start_box(name, *options)
    said = doctor(guest, *grants)
    assert (
        {name for name, text in said.items() if "Not exposed" in text}
        == survivors(guest, *grants)
        == grants.keys() - exposed
    )
    assert all("Exposed" in said[name] for name in exposed)
    return said


def test_on_docker_with_systemd_each_verdict_is_right_and_each_fix_holds(guest, tmp_path):
    exposed = {"hook", "card-0-named"}
    said = assert_verdicts_are_measured(guest, GRANTS, exposed)
    after = doctor(guest, "card-0-named")["card-0-named"]
    assert "It has lost its GPU: opening /dev/nvidia" in after

    guest.clear()
    (flags,) = {re.search(r"`(--device .*?)`", said[name])[1] for name in exposed}
    keeps_gpus = "keep `--gpus`" in said["hook"]
    guest.start_box("fixed", "--restart", "always", *GPU * keeps_gpus, *flags.split())
    service = {"image": "busybox", "command": "sleep 1d", "restart": "always", "stop_signal": "KILL"}
    service |= {"network_mode": "none", "container_name": "composed", **({"gpus": "all"} if keeps_gpus else {})}
    service["devices"] = json.loads(re.search(r"devices: (\[.*?\])", said["hook"])[1])
    (tmp_path / "fixed.yaml").write_text(json.dumps({"services": {"fixed": service}}))
    guest.compose("-f", tmp_path / "fixed.yaml", "up", "-d", "fixed")
    assert survivors(guest, "fixed", "composed") == {"fixed", "composed"}
    assert ["Not exposed" in text for text in doctor(guest, "fixed", "composed").values()] == [True, True]

    path = re.search(r"/etc/systemd/\S+\.service", said["hook"])[0]
    unit = re.sub(r" (?=\[|[A-Z]\w+=)", "\n", re.search(r"\[Unit\].*?(?= Then run)", said["hook"])[0])
    enable = re.search(r"`sudo (systemctl enable .*?)`", said["hook"])[1]
    try:
        assert running_after_a_boot(guest) == [], "without its first step, the fix keeps the server down"
        guest.run("sh", "-c", f'echo "$1" >"$0" && {enable} && systemctl daemon-reload', path, unit)  # as a boot does
        assert running_after_a_boot(guest) == ["composed", "fixed"]
        assert survivors(guest, "fixed", "composed") == {"fixed", "composed"}
    finally:
        guest.run("sh", "-c", 'systemctl disable gpu-setup; rm -f "$0"; systemctl restart card', path)


def running_after_a_boot(guest):
    """Docker starts with no CDI file and no node, as it can at boot."""
    guest.run("sh", "-ec", "systemctl stop docker.socket docker; rm -rf /run/cdi /dev/nvidia*; systemctl start docker")
    return sorted(guest.docker("ps", "--format", "{{.Names}}", "-f", "status=running").split())


def test_on_docker_with_cgroupfs_nothing_is_exposed(guest):
    with docker_with(guest, {"exec-opts": ["native.cgroupdriver=cgroupfs"]}):
        assert_verdicts_are_measured(guest, GRANTS, exposed=set())


def test_on_podman_gpus_all_gives_nothing_and_the_advice_is_cdi(guest, monkeypatch):
    monkeypatch.setitem(guest.variables, "DOCKER_HOST", f"unix://{guest.path}/podman.sock")
    guest.run("podman", "import", "/root/busybox.tar", "docker.io/library/busybox")
    try:
        for name in ("hook", "cdi", "privileged"):
            guest.start_box(name, *GRANTS[name])
        said = doctor(guest, "hook", "cdi", "privileged")
        assert (guest.denied("hook"), "--gpus all" in said["hook"]) == (list(NODES), False)
        guest.start_box("fixed", *re.search(r"`(--device .*?)`", said["hook"])[1].split())
        guest.reload()
        assert guest.denied("cdi") == guest.denied("fixed") == guest.denied("privileged") == []
        assert ("Not exposed" in said["cdi"], "Exposed" in said["privileged"]) == (True, False)
    finally:
        guest.clear()
