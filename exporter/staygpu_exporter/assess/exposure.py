"""Whether the host can take a container's GPU away."""

from enum import Enum, auto

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.grant import GPU_NODES, Grant
from staygpu_exporter.model.readings import Access, Probe

GPUS_BY_CDI = (29, 2)  # from this release, Docker serves --gpus through CDI if it can


class Protection(Enum):
    PRIVILEGED = auto()
    NO_HOOK = auto()  # it has its GPU through CDI, or as named devices
    ALSO_NAMED = auto()
    CGROUPFS = auto()


def hooked_nodes(grant: Grant, probe: Probe | None) -> frozenset[str] | None:
    """The nodes that NVIDIA's hook mounted. None where neither the host's /proc nor a probe has shown them."""
    if grant.mounts is not None:
        return frozenset(each.target for each in grant.mounts if each.target.startswith(GPU_NODES)) - grant.user_mounts
    return probe.mounted - grant.user_mounts if probe and probe.mounted is not None else None


def protection_of(container: Container, probe: Probe | None) -> Protection | None:
    grant, platform = container.grant, container.platform
    hooked = hooked_nodes(grant, probe)
    if grant.privileged:
        return Protection.PRIVILEGED
    if not grant.by_hook or (hooked == frozenset() and _has_its_nodes(container, probe)):
        return Protection.NO_HOOK
    if hooked and hooked <= grant.named:
        return Protection.ALSO_NAMED
    return Protection.CGROUPFS if (platform.cgroup_driver, platform.cgroup_version) == ("cgroupfs", "2") else None


def _has_its_nodes(container: Container, probe: Probe | None) -> bool:
    """Where no probe can tell, they are there if the runtime can serve the request through CDI, which mounts none."""
    if probe and (probe.access is not Access.CANNOT_TELL or probe.has_no_nodes):
        return not probe.has_no_nodes
    platform, grant = container.platform, container.grant
    return platform.name == "docker" and not platform.wsl and (platform.version >= GPUS_BY_CDI or bool(grant.runtime))


def uses_cdi(container: Container, probe: Probe | None) -> bool:
    grant = container.grant
    is_hookless = grant.by_hook and hooked_nodes(grant, probe) == frozenset() and _has_its_nodes(container, probe)
    return grant.by_cdi or (is_hookless and not grant.privileged)


def is_exposed(container: Container, probe: Probe | None) -> bool:
    if container.platform.name == "kubernetes":
        return container.wants_gpu
    return container.grant.gives_a_gpu and not protection_of(container, probe)
