"""What a container's start needs and a trial container must not touch. These are checked by inspection."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from staygpu_exporter.host.processes import cgroup_of
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError
from staygpu_exporter.runtimes.docker.answers import Details
from staygpu_exporter.runtimes.docker.api import DockerApi
from staygpu_exporter.text import plain

_BUILT_IN_NETWORKS = ("bridge", "host", "none", "podman")
_LOCAL_ADDRESS = re.compile(r"([\d.]+)\n +/32 host LOCAL")


def missing_needs(api: DockerApi, details: Details) -> Iterator[str]:
    """A question that a socket proxy refuses counts as passed."""
    host = details.host_config
    others = [(f"whose {kind} namespace it shares", other) for kind, other in host.joins.items()]
    others += [("that it is linked to", link.partition(":")[0].removeprefix("/")) for link in host.links]
    for role, other in others:
        with suppress(ForbiddenError):
            try:
                if not (found := api.inspect(other)).state.running or found.state.restarting:
                    yield f"{found.name.removeprefix('/')}, the container {role}, is not running; start that first"
            except NotFoundError:
                yield f"the container {role} ({plain(other[:12])}) no longer exists; create this one again"
    for name, network in details.network_settings.networks.items():
        if network.network_id and name not in _BUILT_IN_NETWORKS:
            with suppress(ForbiddenError):
                try:
                    api.call("GET", f"/networks/{network.network_id}")
                except NotFoundError:
                    yield f"its network {plain(name)} no longer exists; create the container again"
    bound = {binding.host_ip for bindings in details.network_settings.ports.values() for binding in bindings}
    specific = {address for address in bound if "." in address and not address.startswith(("0.", "127."))}
    if specific and (addresses := _host_addresses(details)) is not None:
        for gone in specific - addresses:
            yield f"it publishes a port on {plain(gone)}, which the host no longer has"


def _host_addresses(details: Details) -> set[str] | None:
    """The container's parent process is in the daemon's network namespace. None without `pid: host`."""
    cgroup = cgroup_of(details.state.pid, details.id)
    if cgroup and "user@" not in cgroup:  # rootless Docker publishes ports from outside that namespace
        with suppress(OSError, psutil.Error):
            routes = Path(f"/proc/{psutil.Process(details.state.pid).ppid()}/net/fib_trie").read_text()
            return set(_LOCAL_ADDRESS.findall(routes))
    return None
