"""Whether a container can lose its GPU at all, and how to stop that for good."""

from enum import Enum, auto


class Grant(Enum):
    """How a container gets the device nodes."""

    HOOK = auto()  # behind the runtime's back, so that applying its settings again takes them away
    CDI = auto()
    NAMED_NODES = auto()


CDI_FIX = "request the GPU through CDI: `--device nvidia.com/gpu=all` in place of `--gpus all`"
CGROUP_FIX = '`"exec-opts": ["native.cgroupdriver=cgroupfs"]` in /etc/docker/daemon.json'
KUBERNETES_FIX = (
    "To stop it for good, run NVIDIA's device plugin with CDI, or with PASS_DEVICE_SPECS "
    "(`compatWithCPUManager=true` in its Helm chart)."
)


def triggers(cgroup_driver: str | None) -> str:
    return "`docker update`" if cgroup_driver == "cgroupfs" else "`systemctl daemon-reload` or `docker update`"


def docker_fix(grant: Grant | None, cgroup_driver: str | None) -> str | None:
    if grant is not Grant.HOOK:
        return None
    lesser = f" Or put {CGROUP_FIX}, which stops the first trigger only." if cgroup_driver == "systemd" else ""
    return f"On this host {triggers(cgroup_driver)} can take the GPU away. To stop that for good, {CDI_FIX}.{lesser}"
