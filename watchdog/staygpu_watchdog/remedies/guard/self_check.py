"""For `staygpu check-card`: takes the GPU from a throwaway container, and has the guard give it back."""

from collections.abc import Iterator

import msgspec

from staygpu_exporter.gpus.nvidia.probe import probe_script, read_probe
from staygpu_exporter.host.processes import device_mounts
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.readings import Access
from staygpu_exporter.model.value import replace
from staygpu_exporter.runtimes.docker.answers import HostConfig
from staygpu_exporter.runtimes.docker.api import DockerApi, container_path
from staygpu_exporter.runtimes.docker.container import SidecarNetwork, read_container
from staygpu_exporter.runtimes.docker.nvml_container import ENVIRONMENT, gpu_request
from staygpu_watchdog.remedies.guard.devices import CannotGuardError
from staygpu_watchdog.remedies.guard.guards import Guard
from staygpu_watchdog.remedies.restart.trial import trial


def check_the_guard(
    api: DockerApi, own: Container, like: Container | None, guard: Guard
) -> Iterator[tuple[bool | None, str]]:
    """Each step's result: whether it went as it must, or None where either way is right. Raises SourceError."""
    template = api.inspect(own.name)
    template.host_config = msgspec.convert(gpu_request(like), HostConfig)
    template.mounts = ()
    with trial(api, template, ["sh", "-c", "sleep 300"], ENVIRONMENT) as name:

        def opens() -> bool:
            return read_probe(api.execute(name, probe_script(every_node=True), 60), 0).access is Access.OPEN

        def survives_an_update(shares: int) -> bool:
            api.call("POST", container_path(name, "update"), body={"CpuShares": shares}, timeout=60)
            return opens()

        yield opens(), "A throwaway container opens the GPU."
        if survives_an_update(1000):
            yield None, "`docker update` does not take its GPU on this host, so there is no loss to cure."
            return
        yield True, "`docker update` takes its GPU, and the probe sees that."
        details = api.inspect(name)
        container = read_container(details, details, own.platform, SidecarNetwork())
        grant = replace(container.grant, mounts=device_mounts(container.pid, container.id))
        try:
            yield guard(replace(container, grant=grant), (), apply=True) and opens(), "The guard gives the GPU back."
        except CannotGuardError as error:
            yield None, f"The guard cannot work here: {error}."
            return
        yield survives_an_update(1001), "The GPU survives a second update."
