"""Whether the host can take a container's GPU away, and the one permanent fix that fits this host."""

import json

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.grant import CARD_NODE, CONTROL_NODE, GPU_NODES, Exposure, Grant, Platform
from staygpu_exporter.model.readings import Access, Probe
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
_KEEP_CDI_FRESH = """\
CDI, the Container Device Interface, describes the GPU in a file that must be rewritten after each driver upgrade, or \
no container starts. So first install NVIDIA's Container Toolkit 1.18 or later, and run:
  sudo systemctl enable --now nvidia-cdi-refresh.path nvidia-cdi-refresh.service"""
_NODES_AT_BOOT = (
    "The container does not start while one of those nodes is missing, as they can be just after a boot. Have the host "
    "run `nvidia-smi` and `nvidia-modprobe -u -c=0` before Docker starts, and `nvidia-modprobe -m` for nvidia-modeset. "
    "Update the list when you change a card."
)


def hooked_nodes(grant: Grant, probe: Probe | None) -> frozenset[str] | None:
    """The nodes that NVIDIA's hook mounted. None where neither the host's /proc nor a probe has shown them."""
    if grant.mounts is not None:
        mounted = frozenset(mount.target for mount in grant.mounts if mount.target.startswith(GPU_NODES))
    elif probe and probe.mounted is not None:
        mounted = probe.mounted
    else:
        return None
    return mounted - grant.user_mounts


def exposure_of(container: Container, probe: Probe | None) -> Exposure:
    grant, platform = container.grant, container.platform
    if platform.name == "kubernetes":
        return _KUBERNETES if container.wants_gpu else Exposure()
    if not grant.gives_a_gpu:
        return Exposure()
    hooked = hooked_nodes(grant, probe) if grant.by_hook else frozenset()
    if safe := _why_safe(grant, platform, hooked, probe):
        return Exposure(verdict=f"Not exposed: {safe}.")

    triggers = (
        "`docker update`" if platform.cgroup_driver == "cgroupfs" else "`systemctl daemon-reload` or `docker update`"
    )
    unnamed = ", ".join(sorted((hooked or frozenset()) - grant.named))
    what = unnamed if unnamed and CONTROL_NODE in grant.named else "its GPU"
    verdict = f"Exposed: it gets {what} through NVIDIA's hook, so {triggers} can take that away."
    if not hooked:
        verdict = f"Probably exposed: if it gets its GPU through NVIDIA's hook, {triggers} can take that away."
    use_cdi = platform.name == "podman" or (platform.version >= _CDI_SINCE and platform.has_cdi_gpus)
    fix, steps = _through_cdi(grant) if use_cdi else _by_naming(hooked)
    return Exposure(is_exposed=True, verdict=verdict, permanent_fix=fix, steps=steps)


def _why_safe(grant: Grant, platform: Platform, hooked: frozenset[str] | None, probe: Probe | None) -> str | None:
    if grant.privileged:
        return "it is privileged, and so may open every device"
    if hooked is not None and not hooked and (not grant.by_hook or (probe and probe.access is not Access.CANNOT_TELL)):
        how = (
            "as named devices"
            if grant.named and not grant.by_cdi and platform.name == "docker"
            else "through CDI (the Container Device Interface)"
        )
        return f"it gets its GPU {how}, which neither a reload nor an update undoes"
    if hooked and hooked <= grant.named:
        return "each of its GPU's nodes is also named with `--device`, which neither a reload nor an update undoes"
    if (platform.cgroup_driver, platform.cgroup_version) == ("cgroupfs", "2"):
        return "with the cgroupfs driver, systemd does not manage its devices"
    return None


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
