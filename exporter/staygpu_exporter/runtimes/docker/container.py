"""What `docker inspect` says about a container, as a Container. No I/O."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping

from staygpu_exporter.engines.catalog import engine_named, engine_of, is_set_to_the_cpu, names_a_server, only_waits
from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.grant import Grant, Platform
from staygpu_exporter.model.value import Value
from staygpu_exporter.runtimes.docker.answers import Details, DeviceRequest, Network
from staygpu_exporter.runtimes.docker.api import why_no_start
from staygpu_exporter.runtimes.labels import doubtful_value
from staygpu_exporter.runtimes.ports import narrowed, possible_ports
from staygpu_exporter.text import DAY, NANOSECONDS, stamp_ns, stamp_seconds

_OTHER_GPUS = ("/dev/kfd", "/dev/dri", "/dev/dxg", "amd.com/gpu", "intel.com/gpu")
_NVIDIA_DRIVERS = ("nvidia", "nvidia.cdi", "nvidia.runtime-hook")
_NVIDIA_CAPABILITIES = {"gpu", "nvidia", "compute", "compat32", "graphics", "utility", "video", "display"}
_GPU_IN_AN_ERROR = re.compile(
    r"nvidia-c(?:ontainer|di|tk)|nvml error|CDI device|could not select device driver|/dev/nvidia|nvidia-persistenced"
)
_LEFT_OVER_AFTER = DAY  # a first start that failed so long ago was given up
_OWNERS = {
    "com.docker.swarm.task.id": "Swarm owns it and would fight a restart; run `docker service update --force`",
    "io.kubernetes.pod.name": "the kubelet owns it; run staygpu in its pod instead",
    "PODMAN_SYSTEMD_UNIT": "systemd owns it; restart its unit",
}


class SidecarNetwork(Value):
    """Where the sidecar stands, which decides the addresses at which it can reach a server."""

    networks: Mapping[str, Network] | None = None  # None where the sidecar shares the host's network
    same_machine: bool = True  # as the daemon


def engine_in(details: Details) -> Engine:
    if (named := details.config.labels.get("staygpu.engine")) is not None:
        return engine_named(named)
    return GENERIC if only_waits(details.command) else engine_of(details.config.image, details.command)


def grant_of(details: Details) -> Grant:
    """Ollama's image sets NVIDIA_VISIBLE_DEVICES even for containers that get no GPU."""
    host = details.host_config
    requests = list(filter(_asks_for_nvidia, host.device_requests))
    visible = details.environment.get("NVIDIA_VISIBLE_DEVICES", "")
    by_variable = host.runtime.startswith("nvidia") and visible not in ("", "void", "none")
    cards = None if visible in ("all", "") else tuple(visible.split(","))
    if requests:
        ids = (card for each in requests for card in each.device_ids or map(str, range(min(each.count, 64))))
        listed = tuple(card.strip() for each in ids for card in each.split(","))  # the hook gets them joined by commas
        cards = None if "all" in listed or any(request.count < 0 for request in requests) else listed or cards
    by_cdi = [name.partition("=")[2] for name in _devices_of(details) if name.startswith("nvidia.com/")]
    if by_cdi and not (requests or by_variable):
        cards = None if "all" in by_cdi else tuple(by_cdi)
    paths = (path for mount in details.mounts for path in (mount.source, mount.destination))
    is_admin = any(name.upper().removeprefix("CAP_") in ("ALL", "SYS_ADMIN") for name in host.cap_add)
    return Grant(
        by_hook=bool(requests) or by_variable,
        by_cdi=bool(by_cdi),
        driver=requests[0].driver if requests else None,
        runtime=host.runtime if host.runtime.startswith("nvidia") else "",
        privileged=host.privileged,
        cards=cards,
        named=frozenset(device.path_on_host for device in host.devices),
        cgroup_rules=host.device_cgroup_rules,
        user_mounts=frozenset(path.rstrip("/") for path in paths if f"{path}/".startswith("/dev/")),
        can_mount=is_admin or any(re.fullmatch("seccomp[=:]unconfined", each) for each in host.security_opt),
    )


def _devices_of(details: Details) -> list[str]:
    """The paths and the CDI names of the devices that it asks for."""
    host = details.host_config
    names = (name for request in host.device_requests for name in request.device_ids)
    return [*(device.path_on_host for device in host.devices), *names]


def _has_other_gpu(details: Details) -> bool:
    return any(name.startswith(_OTHER_GPUS) for name in _devices_of(details)) or details.host_config.runtime == "amd"


def _asks_for_nvidia(request: DeviceRequest) -> bool:
    for_gpu = any(each and _NVIDIA_CAPABILITIES.issuperset(each) for each in request.capabilities)
    return request.driver in _NVIDIA_DRIVERS or (not request.driver and for_gpu)


def read_container(
    details: Details,
    network_owner: Details,
    platform: Platform,
    sidecar: SidecarNetwork,
    engine: Engine | None = None,
    listening: Callable[[], frozenset[int]] = frozenset,
) -> Container:
    """`network_owner` is the container itself, unless it shares another's network."""
    state, engine, grant = details.state, engine or engine_in(details), grant_of(details)
    command, environment = details.command, details.environment
    started, finished = (max(stamp_ns(stamp) or 0, 0) for stamp in (state.started_at, state.finished_at))
    cpu_only = is_set_to_the_cpu(engine, command, environment)
    ports = narrowed(possible_ports(engine.api, command, environment), listening)
    alive = state.running and not state.restarting
    return Container(
        name=details.name.removeprefix("/"),
        run=details.run,
        running=alive and not state.paused,
        engine=engine,
        wants_gpu=grant.gives_a_gpu and not cpu_only,
        id=details.id,
        other_gpu=_has_other_gpu(details),
        cpu_only=cpu_only,
        started_at=started / NANOSECONDS,
        stopped_at=None if alive else finished / NANOSECONDS,
        start_error=_start_error(details),
        memory_limit=details.host_config.memory,
        # A server can print its first lines before Docker notes the start, and its last ones just after the end.
        log_since=max(started - NANOSECONDS, (min(finished, started) + started) // 2),
        tty=details.config.tty,
        own_network=network_owner is details and details.host_config.network_mode != "host",
        api_urls=tuple(url for port in ports for url in _api_urls(network_owner, port, sidecar)),
        api_port=ports[0] if ports else None,
        keep_alive=engine.api.keep_alive(environment) if engine.api else math.inf,
        most_models=engine.api.most_models(environment) if engine.api else 0,
        names_its_server=names_a_server(details.path and command),
        mode=details.config.labels.get("staygpu.mode"),
        unrestartable=why_unrestartable(details),
        stops_within=max(details.config.stop_timeout, 10) + 15,
        grant=grant,
        platform=platform,
        pid=state.pid,
        doubtful_label=doubtful_value(details.config.labels),
    )


def _start_error(details: Details) -> str | None:
    """Docker's restart policy does not try a failed start again."""
    state, is_meant_to_run = details.state, details.host_config.restart_policy.name in ("always", "unless-stopped")
    has_never_run = (stamp_ns(state.started_at) or 0) <= 0
    if has_never_run and time.time() - (stamp_seconds(details.created) or 0) > _LEFT_OVER_AFTER:
        return None
    is_about_the_gpu = _GPU_IN_AN_ERROR.search(state.error[:4096])
    return why_no_start(state.error) if is_meant_to_run and is_about_the_gpu and not state.running else None


def why_unrestartable(details: Details) -> str | None:
    if details.host_config.auto_remove:
        return "it was started with --rm, so a failed restart would delete it; create it without that flag"
    return next((why for label, why in _OWNERS.items() if label in details.config.labels), None)


def _api_urls(details: Details, port: int, sidecar: SidecarNetwork) -> Iterator[str]:
    """Shared networks come first. The host is the loopback or, from a container, the gateway."""
    own, networks = sidecar.networks, details.network_settings.networks
    gateways = [network.gateway for network in (own or {}).values() if network.gateway]
    host = gateways[:1] if own is not None else ["127.0.0.1"] if sidecar.same_machine else []
    if details.host_config.network_mode == "host":
        yield from (f"http://{address}:{port}" for address in host)
    for name in sorted(networks, key=lambda name: name not in (own or {})):
        if address := networks[name].ip_address:
            yield f"http://{address}:{port}"
    for published in details.network_settings.ports.get(f"{port}/tcp", ()):
        if published.host_ip in ("", "0.0.0.0") or (published.host_ip == "127.0.0.1" and own is None):
            yield from (f"http://{address}:{published.host_port}" for address in host)
