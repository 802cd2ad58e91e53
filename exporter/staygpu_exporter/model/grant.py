"""How a container gets its NVIDIA GPU, and what runs it."""

import re
from typing import Literal

from staygpu_exporter.model.value import Value

CONTROL_NODE = "/dev/nvidiactl"
GPU_NODES = ("/dev/nvidia", "/dev/dri")  # how their paths start
CARD_NODE = re.compile(r"/dev/nvidia(\d{1,3})")


class Platform(Value, kw_only=True):
    """What runs the containers. A field is empty where the runtime does not say."""

    name: Literal["docker", "podman", "kubernetes"] = "docker"
    host: str = ""  # its name
    version: tuple[int, ...] = ()
    cgroup_driver: str = ""
    cgroup_version: str = ""
    has_cdi_gpus: bool = False  # the daemon has found NVIDIA's CDI file
    wsl: bool = False


class Mount(Value):
    """A mount under /dev in a container."""

    source: str  # its path within its own file system, so /nvidia0 for the host's /dev/nvidia0
    target: str


class Grant(Value, kw_only=True):
    """NVIDIA's hook grants nodes behind the runtime's back. Only those can be lost, and only it mounts them."""

    by_hook: bool = False  # it asks with --gpus or NVIDIA's runtime, which a newer Docker may serve through CDI
    by_cdi: bool = False
    driver: str | None = None  # that its device request names, which may be ""; None without such a request
    runtime: str = ""  # NVIDIA's, if it runs under that
    privileged: bool = False
    cards: tuple[str, ...] | None = None  # the indices or UUIDs that it asks for; None for all
    named: frozenset[str] = frozenset()  # the host's paths that it has as --device
    cgroup_rules: tuple[str, ...] = ()  # its --device-cgroup-rule
    user_mounts: frozenset[str] = frozenset()  # the sources and targets under /dev of its own volumes
    can_mount: bool = False  # it has CAP_SYS_ADMIN, or is unconfined and so can get that in a user namespace
    mounts: tuple[Mount, ...] | None = None  # read from the host's /proc; None without `pid: host`

    @property
    def gives_a_gpu(self) -> bool:
        return self.by_hook or self.by_cdi or CONTROL_NODE in self.named


class Exposure(Value, kw_only=True):
    """Whether the host can take a container's GPU away, and how to stop that for good."""

    is_exposed: bool = False
    verdict: str = ""
    permanent_fix: str | None = None
    steps: str = ""  # more about the fix, for `doctor`. Lines that start with a space are to be copied.
