"""Picks the container runtime, and builds both halves of it: the one that looks and the one that acts."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from staygpu.notify.outbox import Send
from staygpu.notify.sender import send
from staygpu.notify.urls import Destinations
from staygpu.settings import Target
from staygpu.terminal import CannotError
from staygpu_exporter.collect.run_sources import Sources
from staygpu_exporter.collect.server_api import ServerApi
from staygpu_exporter.gpus import Driver
from staygpu_exporter.gpus.nvidia.driver import NvidiaDriver
from staygpu_exporter.host.processes import own_container_id
from staygpu_exporter.runtimes import Runtime
from staygpu_watchdog.remedies.guard.guards import Guard
from staygpu_watchdog.remedies.guard.systemd import guard_through_systemd
from staygpu_watchdog.remedies.restart.restarter import Restarter


def runtime_name(target: Target) -> str:
    if target.runtime != "auto":
        return target.runtime
    has_docker = os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()
    in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    return "kubernetes" if in_a_pod and (target.restart_marker or not has_docker) else "docker"


class Backends(Sources, kw_only=True):
    """Everything outside the process."""

    restarter: Restarter
    guard: Guard | None = None
    destinations: Destinations = Destinations()
    send: Send = send
    heartbeat: Callable[[], None] | None = None
    simulated: bool = False


def real_backends(target: Target) -> Backends:
    runtime, restarter, driver = {"docker": _docker, "kubernetes": _kubernetes}[runtime_name(target)](target)
    return Backends(
        runtime=runtime,
        restarter=restarter,
        driver=driver,
        connect=partial(ServerApi, runtime),
        guard=guard_through_systemd if target.guard else None,
        destinations=target.destinations,
    )


def _docker(target: Target) -> tuple[Runtime, Restarter, Driver]:
    from staygpu_exporter.runtimes.docker.api import DockerApi
    from staygpu_exporter.runtimes.docker.nvml_container import NvmlContainers
    from staygpu_exporter.runtimes.docker.runtime import DockerRuntime
    from staygpu_watchdog.remedies.restart.docker import DockerRestarter

    api, own_id = DockerApi(), own_container_id()
    runtime = DockerRuntime(api, target.container, target.api_urls, watch_all=target.watch_all)
    return runtime, DockerRestarter(api, runtime), NvidiaDriver(NvmlContainers(api, own_id) if own_id else None)


def _kubernetes(target: Target) -> tuple[Runtime, Restarter, Driver]:
    from staygpu_watchdog.remedies.restart.kubernetes import MarkerRestarter

    try:
        from staygpu_exporter.runtimes.kubernetes.runtime import KubernetesRuntime
    except ModuleNotFoundError as error:
        raise CannotError("Kubernetes needs an extra: pip install 'staygpu[kubernetes]'") from error
    runtime = KubernetesRuntime(target.container, target.api_urls, target.restart_marker)
    return runtime, MarkerRestarter(target.restart_marker, runtime.is_current), NvidiaDriver()
