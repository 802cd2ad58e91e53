"""Docker as a Runtime: its containers, and their logs, events and counters."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from staygpu_exporter.host.processes import cgroup_of, device_mounts, own_container_id
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.model.grant import Mount, Platform
from staygpu_exporter.model.readings import ContainerUpdated, Listing, Reading, Usage
from staygpu_exporter.model.value import replace
from staygpu_exporter.runtimes.docker import endings
from staygpu_exporter.runtimes.docker.answers import Actor, Details, Info, Summary, Version
from staygpu_exporter.runtimes.docker.api import DockerApi, container_path
from staygpu_exporter.runtimes.docker.container import SidecarNetwork, engine_in, read_container
from staygpu_exporter.runtimes.docker.recognition import Recognizer
from staygpu_exporter.runtimes.docker.removals import Removals
from staygpu_exporter.runtimes.docker.selection import SERVICE, Selector
from staygpu_exporter.runtimes.ports import listening_ports
from staygpu_exporter.text import NANOSECONDS, version_in

_ACTIONS = [*endings.ACTIONS, "rename", "pause", "unpause", "update"]


def _listening(details: Details) -> frozenset[int]:
    return listening_ports(details.state.pid) if cgroup_of(details.state.pid, details.id) else frozenset()


class DockerRuntime:
    def __init__(self, api: DockerApi, wanted: Sequence[str], api_urls: Mapping[str, str], *, watch_all: bool) -> None:
        self._api, self._wanted, self._api_urls = api, wanted, api_urls
        self._selector = Selector(api, wanted, watch_all=watch_all)
        self._recognizer = Recognizer(api) if watch_all else None
        self._recognised: Mapping[RunId, Engine] = {}
        self._own_id = own_container_id()
        self._platform: Platform | None = None
        self._mounts: dict[RunId, tuple[Mount, ...] | None] = {}
        self.endings = endings.Endings()
        self._removals = Removals(self.endings)

    def containers(self) -> Listing:
        try:
            summaries = self._api.get("/containers/json", list[Summary], {"all": 1})
        except ForbiddenError:
            if not self._wanted:
                raise
            summaries = []
        names = {summary.id: summary.name for summary in summaries}
        own = self._selector.try_inspect(names[self._own_id]) if self._own_id in names else None
        selection = self._selector.select(summaries, own, self._own_id)

        platform = self._platform = self._platform or self._read_platform()
        networks = own.network_settings.networks if own and own.host_config.network_mode != "host" else None
        read = partial(self._read, platform, SidecarNetwork(networks, self._api.address.startswith("unix:")))
        chosen = [*selection.servers, *selection.others, *([own] if own else [])]
        known = self._mounts
        self._mounts = {each.run: known.get(each.run) or device_mounts(each.state.pid, each.id) for each in chosen}
        if self._recognizer:
            unnamed = (each for each in chosen if each is not own and "staygpu.engine" not in each.config.labels)
            self._recognised = self._recognizer.engines_in([each for each in unnamed if not engine_in(each).is_known])
        others = (replace(read(details), only_by_watch_all=True) for details in selection.others)
        watched = (*map(read, selection.servers), *others)
        removable = {details.id for details in selection.servers if details.host_config.auto_remove}
        policy = own.host_config.restart_policy.name if own else ""
        return Listing(
            watched=watched,
            dead_and_removed=self._removals.dead((each for each in watched if each.id in removable), time.monotonic()),
            names=names | {container.id: container.name for container in watched},
            clients={
                net.ip_address: each.name for each in summaries for net in each.network_settings.networks.values()
            },
            own=read(own) if own else None,
            own_comes_back=own is not None and policy not in ("", "no") and "staygpu" in own.command,
            missing=selection.missing,
            left_out=tuple(sorted(selection.left_out)),
            opted_out=tuple(selection.opted_out),
            warnings=tuple(selection.warnings),
        )

    def _read_platform(self) -> Platform:
        version, info = Version(), Info()
        with suppress(ForbiddenError):
            version = self._api.get("/version", Version)
            info = self._api.get("/info", Info)
        return Platform(
            name="podman" if any("Podman" in part.name for part in version.components) else "docker",
            wsl="microsoft" in info.kernel_version.lower(),
            host=info.name,
            version=version_in(version.version),
            cgroup_driver=info.cgroup_driver,
            cgroup_version=info.cgroup_version,
            has_cdi_gpus=any(device.id.startswith("nvidia.com/gpu=") for device in info.discovered_devices),
        )

    def _read(self, platform: Platform, sidecar: SidecarNetwork, details: Details) -> Container:
        recognised = self._recognised.get(details.run)
        kind, _, other = details.host_config.network_mode.partition(":")
        network_owner = (kind == "container" and self._selector.try_inspect(other)) or details
        container = read_container(details, network_owner, platform, sidecar, recognised, partial(_listening, details))
        container = self.endings.added_to(container)
        url = self._api_urls.get(container.name) or self._api_urls.get(details.config.labels.get(SERVICE, ""))
        grant = replace(container.grant, mounts=self._mounts[details.run])
        dependents = self._selector.inventory.dependents_of(container.id, container.name)
        container = replace(container, grant=grant, api_urls=(url,) if url else container.api_urls)
        return replace(container, only_by_watch_all=bool(recognised and recognised.is_known), dependents=dependents)

    def changes(self) -> Iterator[Reading]:
        for event in self._api.events({"filters": json.dumps({"type": ["container"], "event": _ACTIONS})}):
            action, actor = (event.action, event.actor) if event else ("", Actor())
            if event:
                self.endings.note(event)
            else:  # a new stream, so perhaps a new daemon with other settings
                self._platform = None
            yield ContainerUpdated(actor.attributes.get("name", "")) if action == "update" else Reading()

    def log(self, container: Container, since: int, *, follow: bool) -> Iterator[bytes]:
        query = {"timestamps": 1, "follow": int(follow), "since": f"{since // NANOSECONDS}.{since % NANOSECONDS:09}"}
        stream = self._api.log(container.name, query, tty=container.tty)
        opened = next(stream)
        # Check the run after opening. A stream ends when its run does, so it then holds no line of a later run.
        self._check_run(container)
        yield opened
        yield from stream

    def execute(self, container: Container, script: str, timeout: float = 10) -> str:
        output = self._api.execute(container.name, script, timeout)
        self._check_run(container)
        return output

    def _check_run(self, container: Container) -> None:
        """A call by name can reach a later run."""
        if self._api.inspect(container.name).run != container.run:
            raise NotFoundError("that run has ended")

    def usage(self, container: Container) -> Usage:
        stats = self._api.call("GET", container_path(container.name, "stats"), {"stream": 0, "one-shot": 1})
        try:
            networks = (stats.get("networks") or {}).values()
            received, sent = (sum(network[key] for network in networks) for key in ("rx_bytes", "tx_bytes"))
            return Usage({0: stats["cpu_stats"]["cpu_usage"]["total_usage"] / NANOSECONDS}, 0, received, sent)
        except (LookupError, TypeError, AttributeError) as error:
            raise SourceError("Docker gives no CPU time for it") from error
