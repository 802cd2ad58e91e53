"""The containers on the host, watched or not."""

from collections.abc import Iterator, Sequence

from staygpu_exporter.model.container import Dependent
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError
from staygpu_exporter.runtimes.docker.answers import Details, Summary
from staygpu_exporter.runtimes.docker.api import DockerApi
from staygpu_exporter.runtimes.docker.container import why_unrestartable


class Inventory:
    """Inspects each container once. Its image, labels, devices and namespaces never change, though its state does."""

    def __init__(self, api: DockerApi) -> None:
        self._api = api
        self._summaries: Sequence[Summary] = ()
        self._details: dict[str, Details] = {}
        self._forbidden = False

    def update(self, summaries: Sequence[Summary], known: Sequence[Details], *, insist: bool) -> None:
        """Unless it must `insist`, it stops asking once a socket proxy has refused."""
        before, self._summaries = self._details | {details.id: details for details in known}, summaries
        self._details = {each.id: before[each.id] for each in summaries if each.id in before}
        for summary in summaries:
            if summary.id not in self._details and (insist or not self._forbidden):
                try:
                    details = self._api.inspect(summary.name)
                    self._details[details.id] = details
                except ForbiddenError:
                    self._forbidden = True
                except NotFoundError:
                    pass

    def __iter__(self) -> Iterator[tuple[Summary, Details]]:
        return ((each, self._details[each.id]) for each in self._summaries if each.id in self._details)

    def dependents_of(self, container_id: str, name: str) -> tuple[Dependent, ...]:
        """The running containers that share its namespaces, and those that share theirs."""
        found: dict[str, Dependent] = {}
        owners = [(container_id, name)]
        for owner_id, owner_name in owners:
            for summary in self._summaries:
                details = self._details.get(summary.id)
                joins = (details or summary).host_config.joins.values()
                if summary.is_up and summary.id not in found and {owner_id, owner_name} & set(joins):
                    is_safe = details is not None and not why_unrestartable(details) and summary.state == "running"
                    may_restart = is_safe and summary.labels.get("staygpu.mode") == "restart"
                    found[summary.id] = Dependent(summary.name, may_restart)
                    owners.append((summary.id, summary.name))
        return tuple(found.values())
