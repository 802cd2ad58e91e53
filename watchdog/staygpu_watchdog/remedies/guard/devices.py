"""Which devices the guard may grant a container. No I/O.

Invariant: the list is exactly what NVIDIA's hook granted, or there is none. systemd replaces the hook's filter with its
own list, so a device that is left out is lost, and one too many gives the container a card that is not its own.
"""

import re
from collections.abc import Mapping, Sequence, Set

from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.grant import CARD_NODE, CONTROL_NODE, GPU_NODES, Grant, Mount
from staygpu_exporter.model.readings import Gpu
from staygpu_exporter.text import plain

_NVIDIA_MAJOR, _DRI_MAJOR, _LEAST_DYNAMIC_MAJOR = 195, 226, 234
_DRI_NODE = re.compile(r"/dev/dri/(?:card|renderD)(\d{1,3})")
_OF_THE_RUNTIME = re.compile(r"/dev/((pts|shm|mqueue)(/.*)?|console|ptmx|null|zero|full|u?random|tty|termination-log)")
_MAY_HAVE_MOUNTED = "it could have mounted {} itself; drop its SYS_ADMIN and its `unconfined` options"
_RULE_THAT_SYSTEMD_KEEPS = re.compile(r"[cb] \d+:(\d+|\*) [rwm]{1,3}")


class CannotGuardError(SourceError):
    """Trying again will not help while the container runs. The message names the change that would."""


class BusError(SourceError):
    """systemd is there and did not answer, which may pass."""


def devices_to_allow(grant: Grant, majors: Mapping[str, int], gpus: Sequence[Gpu] = ()) -> list[str]:
    """As systemd's DeviceAllow names them. `majors` has the host's character devices, by their driver's name."""
    if by_user := sorted(path for path in grant.user_mounts if path == "/dev" or path.startswith(GPU_NODES)):
        raise CannotGuardError(
            f"{plain(by_user[0])} is mounted as a volume, which hides what NVIDIA's hook gave it; "
            "pass devices with `--device` instead"
        )
    for rule in grant.cgroup_rules:
        if not _RULE_THAT_SYSTEMD_KEEPS.fullmatch(rule):
            raise CannotGuardError(f"systemd would drop its device rule '{plain(rule)}'; give that rule a major number")
    hooked = [mount for mount in grant.mounts or () if not _is_someone_elses(mount, grant)]
    devices = {mount.target: _numbers_of(mount, majors) for mount in hooked}
    cards = list(filter(CARD_NODE.fullmatch, devices))
    if CONTROL_NODE not in devices or not cards:
        raise CannotGuardError("NVIDIA's hook gave it no card; check `nvidia-smi` on the host")
    if grant.cards is not None:
        _check_cards(set(cards), grant.cards, gpus, can_mount=grant.can_mount)
    if grant.can_mount and any(map(_DRI_NODE.fullmatch, devices)):
        raise CannotGuardError(f"{_MAY_HAVE_MOUNTED.format('a node of /dev/dri')}, or use the permanent fix")
    return sorted(f"/dev/char/{major}:{minor}" for major, minor in devices.values())


def is_listed(allowed: Set[str], grant: Grant, gpus: Sequence[Gpu]) -> bool:
    """Whether systemd's list has all of them. nvidia-uvm may have got another major since, which takes none off it."""
    numbers = (int(found[1]) for device in allowed if (found := re.fullmatch(r"/dev/char/(\d+):0", device)))
    majors = {max(major, _LEAST_DYNAMIC_MAJOR) for major in (0, *numbers)}
    return any(set(devices_to_allow(grant, {"nvidia-uvm": major}, gpus)) <= allowed for major in majors)


def _check_cards(mounted: Set[str], asked: Sequence[str], gpus: Sequence[Gpu], *, can_mount: bool) -> None:
    """A request names a card by its index or UUID, and its node has another number, which only NVML gives."""
    minors = [next((gpu.minor for gpu in gpus if gpu.is_named(name)), None) for name in asked]
    if len(mounted) > len(asked) or (None not in minors and mounted != {f"/dev/nvidia{minor}" for minor in minors}):
        raise CannotGuardError("other cards are mounted in it than it asks for; make its GPU request name them all")
    if None in minors and can_mount:  # NVML may yet answer
        raise SourceError(f"NVML does not say which cards are its own, and {_MAY_HAVE_MOUNTED.format('another')}")


def _is_someone_elses(mount: Mount, grant: Grant) -> bool:
    by_user = any(f"{mount.target}/".startswith(f"{path}/") for path in grant.user_mounts)
    is_a_file_system = mount.source == "/" and not mount.target.startswith(GPU_NODES)  # as a tmpfs is
    return by_user or is_a_file_system or bool(_OF_THE_RUNTIME.fullmatch(mount.target))


def _numbers_of(mount: Mount, majors: Mapping[str, int]) -> tuple[int, int]:
    """From the node's name, since a sidecar without capabilities cannot stat another container's files."""
    target = mount.target
    if mount.source.endswith(target.removeprefix("/dev")):
        if card := CARD_NODE.fullmatch(target):
            return _NVIDIA_MAJOR, int(card[1])
        if dri := _DRI_NODE.fullmatch(target):
            return _DRI_MAJOR, int(dri[1])
        if target in (CONTROL_NODE, "/dev/nvidia-modeset"):
            return _NVIDIA_MAJOR, 255 if target == CONTROL_NODE else 254
        if target in ("/dev/nvidia-uvm", "/dev/nvidia-uvm-tools") and "nvidia-uvm" in majors:
            return majors["nvidia-uvm"], int(target.endswith("tools"))
    raise CannotGuardError(f"the guard does not know {plain(target)}, which it would take away; use the permanent fix")
