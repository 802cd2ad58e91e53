"""How the host can take a container's GPU away, and the one permanent fix that fits this host."""

import json

from staygpu_exporter.assess.exposure import GPUS_BY_CDI, Protection, hooked_nodes, protection_of
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.grant import CARD_NODE, CONTROL_NODE, Exposure, Grant, Platform
from staygpu_exporter.model.readings import Probe
from staygpu_exporter.text import plain

ASK_DOCTOR = " `staygpu doctor` says how."
_CDI_SINCE = (28, 2)
_USUAL_NODES = (CONTROL_NODE, "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_KUBERNETES = Exposure(
    is_exposed=True,
    verdict="A pod cannot see how its node grants the GPU.",
    permanent_fix="To prevent the loss for good, run NVIDIA's device plugin with CDI, or with PASS_DEVICE_SPECS "
    "(`compatWithCPUManager=true` in its Helm chart).",
)
_WHY_SAFE = {
    Protection.PRIVILEGED: "it is privileged, and so may open every device",
    Protection.NO_HOOK: "it gets its GPU {how}, which neither a reload nor an update undoes",
    Protection.ALSO_NAMED: (
        "each of its GPU's nodes is also named with `--device`, which neither a reload nor an update undoes"
    ),
    Protection.CGROUPFS: "with the cgroupfs driver, systemd does not manage its devices",
}
_WSL = Exposure(
    is_exposed=True,
    verdict="On WSL2 it gets its GPU through /dev/dxg, and staygpu cannot tell whether the host can take that away.",
)
_MAKE_NODES = ("nvidia-smi", "nvidia-modprobe -u -c=0")
_WRITE_CDI_FILE = "nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml"
# Rootless containers start with the users' sessions.
_UNIT = """
  [Unit]
  Before=docker.service snap.docker.dockerd.service
  Before=podman-restart.service systemd-user-sessions.service
  [Service]
  Type=oneshot{}
  [Install]
  WantedBy=multi-user.target docker.service"""
_FIRST = "To prevent the loss for good, first have the host set the GPU up before containers start at boot. Only then"


def exposure_of(container: Container, probe: Probe | None) -> Exposure:
    grant, platform = container.grant, container.platform
    if platform.name == "kubernetes":
        return _KUBERNETES if container.wants_gpu else Exposure()
    if not grant.gives_a_gpu:
        return Exposure()
    if protection := protection_of(container, probe):
        is_named = grant.named and not grant.by_cdi and platform.name == "docker"
        how = "as named devices" if is_named else "through CDI (the Container Device Interface)"
        return Exposure(verdict=f"Not exposed: {_WHY_SAFE[protection].format(how=how)}.")
    if platform.wsl:
        return _WSL

    hooked = hooked_nodes(grant, probe)
    triggers = "`systemctl daemon-reload` or " * (platform.cgroup_driver != "cgroupfs") + "`docker update`"
    unnamed = ", ".join(sorted((hooked or frozenset()) - grant.named))
    what = unnamed if unnamed and CONTROL_NODE in grant.named else "its GPU"
    verdict = f"Exposed: it gets {what} through NVIDIA's hook, so {triggers} can take that away."
    if not hooked:
        verdict = f"Probably exposed: if it gets its GPU through NVIDIA's hook, {triggers} can take that away."
    if probe and probe.has_no_nodes:  # a fix that names them would keep it from starting
        return Exposure(is_exposed=True, verdict=verdict)
    if platform.name == "docker" and platform.version >= GPUS_BY_CDI and grant.driver in ("", "nvidia"):
        fix, steps = _keeping_gpus(platform)
    elif platform.name == "podman" or (_CDI_SINCE <= platform.version < GPUS_BY_CDI and platform.has_cdi_gpus):
        fix, steps = _through_cdi(grant, platform)
    else:
        fix, steps = _by_naming(hooked, platform)
    return Exposure(is_exposed=True, verdict=verdict, permanent_fix=fix + ASK_DOCTOR, steps=steps)


def _keeping_gpus(platform: Platform) -> tuple[str, str]:
    fix = f"{_FIRST} restart the container. Keep `--gpus`, which this Docker serves through CDI once it has a CDI file."
    needs = "That takes NVIDIA's Container Toolkit 1.18 or later, and a Docker that was started after it was installed."
    return fix, f"{_at_boot(platform, *_MAKE_NODES, _WRITE_CDI_FILE)}\n{needs}"


def _through_cdi(grant: Grant, platform: Platform) -> tuple[str, str]:
    names = [f"nvidia.com/gpu={plain(card, 60)}" for card in grant.cards or ["all"]]
    fix = f"{_FIRST} create the container with `{_device_flags(names)}` in place of `--gpus`."
    compose = f"In Compose 2.30 or later, replace the GPU reservation with:\n  devices: {json.dumps(names)}"
    return fix, f"{_at_boot(platform, *_MAKE_NODES, _WRITE_CDI_FILE)}\n{compose}"


def _by_naming(hooked: frozenset[str] | None, platform: Platform) -> tuple[str, str]:
    nodes = sorted(hooked or _USUAL_NODES)
    has_cards = any(map(CARD_NODE.fullmatch, nodes))
    cards = "" if has_cards else ", and a `--device` for every /dev/nvidia0, /dev/nvidia1 and so on that it uses"
    fix = f"{_FIRST} create the container with `{_device_flags(nodes)}`{cards}, and keep `--gpus`."
    commands = [*_MAKE_NODES, *["nvidia-modprobe -m"] * ("/dev/nvidia-modeset" in nodes)]
    commands += ["modprobe nvidia-drm", "udevadm settle"] * any(node.startswith("/dev/dri") for node in nodes)
    compose = f"In Compose, keep the GPU reservation and add{'' if has_cards else ' these, and a node for each card'}:"
    update = "Update the list when you change a card."
    return fix, f"{_at_boot(platform, *commands)}\n{compose}\n  devices: {json.dumps(nodes)}\n{update}"


def _at_boot(platform: Platform, *commands: str) -> str:
    """Not an order after nvidia-cdi-refresh.service, which with toolkit 1.19.0 is a cycle that stops Docker."""
    unit = _UNIT.format("".join(f"\n  ExecStart=-timeout 60 {command}" for command in commands))
    quadlet = " A Quadlet needs `After=gpu-setup.service` in its own file." * (platform.name == "podman")
    return (
        "A container does not start without its GPU's nodes or its CDI file, and just after a boot both can be "
        f"missing. So put this into /etc/systemd/system/gpu-setup.service:{unit}\n"
        "Then run `sudo systemctl enable --no-reload gpu-setup`. Run those commands as root now too, and check that "
        f"each works. Without systemd, put them into the script that starts the containers.{quadlet}"
    )


def _device_flags(devices: list[str]) -> str:
    return " ".join(f"--device {device}" for device in devices)
