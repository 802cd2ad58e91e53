"""How the host can take a container's GPU away, and the one permanent fix that fits this host."""

import json

from staygpu_exporter.assess.exposure import Protection, hooked_nodes, protection_of
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.grant import CARD_NODE, CONTROL_NODE, Exposure, Grant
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
_KEEP_CDI_FRESH = """\
CDI, the Container Device Interface, describes the GPU in a file that must be rewritten after each driver upgrade, or \
no container starts. So first install NVIDIA's Container Toolkit 1.18 or later, and run:
  sudo systemctl enable --now nvidia-cdi-refresh.path nvidia-cdi-refresh.service"""
_NODES_AT_BOOT = (
    "The container does not start while one of those nodes is missing, as they can be just after a boot. Have the host "
    "run `nvidia-smi` and `nvidia-modprobe -u -c=0` before Docker starts, and `nvidia-modprobe -m` for nvidia-modeset. "
    "Update the list when you change a card."
)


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

    hooked = hooked_nodes(grant, probe)
    triggers = "`systemctl daemon-reload` or " * (platform.cgroup_driver != "cgroupfs") + "`docker update`"
    unnamed = ", ".join(sorted((hooked or frozenset()) - grant.named))
    what = unnamed if unnamed and CONTROL_NODE in grant.named else "its GPU"
    verdict = f"Exposed: it gets {what} through NVIDIA's hook, so {triggers} can take that away."
    if not hooked:
        verdict = f"Probably exposed: if it gets its GPU through NVIDIA's hook, {triggers} can take that away."
    use_cdi = platform.name == "podman" or (platform.version >= _CDI_SINCE and platform.has_cdi_gpus)
    fix, steps = _through_cdi(grant) if use_cdi else _by_naming(hooked)
    return Exposure(is_exposed=True, verdict=verdict, permanent_fix=fix, steps=steps)


def _through_cdi(grant: Grant) -> tuple[str, str]:
    names = [f"nvidia.com/gpu={plain(card, 60)}" for card in grant.cards or ["all"]]
    fix = (
        "To prevent the loss for good, enable nvidia-cdi-refresh (Container Toolkit 1.18), and create the container "
        f"with `{_device_flags(names)}` in place of `--gpus`."
    )
    compose = f"In Compose 2.30 or later, replace the GPU reservation with:\n  devices: {json.dumps(names)}"
    return fix, f"{_KEEP_CDI_FRESH}\n{compose}"


def _by_naming(hooked: frozenset[str] | None) -> tuple[str, str]:
    nodes = sorted(hooked or _USUAL_NODES)
    has_cards = any(map(CARD_NODE.fullmatch, nodes))
    cards = "" if has_cards else ", and a `--device` for every /dev/nvidia0, /dev/nvidia1 and so on that it uses"
    fix = (
        f"To prevent the loss for good, keep `--gpus` and also create the container with `{_device_flags(nodes)}`"
        f"{cards}. Those nodes must then exist at boot.{ASK_DOCTOR}"
    )
    compose = f"In Compose, keep the GPU reservation and add{'' if has_cards else ' these, and a node for each card'}:"
    return fix, f"{compose}\n  devices: {json.dumps(nodes)}\n{_NODES_AT_BOOT}"


def _device_flags(devices: list[str]) -> str:
    return " ".join(f"--device {device}" for device in devices)
