"""Which containers to watch: those that are named, labelled or known by their image, and then those with a GPU."""

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from staygpu_exporter.engines.catalog import engine_named, engine_of, is_a_server
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError
from staygpu_exporter.runtimes.docker.answers import Details, Summary
from staygpu_exporter.runtimes.docker.api import DockerApi
from staygpu_exporter.runtimes.docker.container import engine_in, grant_of
from staygpu_exporter.runtimes.docker.inventory import Inventory
from staygpu_exporter.runtimes.labels import narrows_the_search, opts_in, opts_out
from staygpu_exporter.text import plain

PREFLIGHT_LABEL = "staygpu.preflight"
PROJECT, SERVICE, _ONE_OFF = (f"com.docker.compose.{key}" for key in ("project", "service", "oneoff"))
_IMAGE_ID = re.compile(r"(sha256:)?[0-9a-f]{12,64}")
_NOTHING_FOUND = (
    "no container has the label staygpu.watch=true or serves from a known engine's image; start one, "
    "or name one with --container"
)


class Selection(Struct, kw_only=True):
    servers: list[Details]
    missing: str | None = None  # what was asked for and not found
    others: list[Details] = []  # those that only --watch all brings in
    left_out: list[str] = []
    opted_out: list[str] = []
    warnings: list[str] = []


class Selector:
    def __init__(self, api: DockerApi, wanted: Sequence[str], *, watch_all: bool) -> None:
        self._api, self._wanted, self._watch_all = api, wanted, watch_all
        self.inventory = Inventory(api)

    def select(self, summaries: Sequence[Summary], own: Details | None, own_id: str | None) -> Selection:
        summaries = [each for each in summaries if PREFLIGHT_LABEL not in each.labels]
        lasting = [each for each in summaries if each.labels.get(_ONE_OFF) != "True" and each.id != own_id]
        selection = self._named(lasting, own) if self._wanted else self._discovered(lasting)
        taken = {own_id, *(details.id for details in selection.servers)}
        self.inventory.update(summaries, known=[*selection.servers, *([own] if own else [])], insist=self._watch_all)
        for summary, details in self.inventory:
            if summary.id in taken:
                continue
            if not opts_out(summary.labels):
                self._consider(summary, details, selection)
            elif summary.is_up and grant_of(details).gives_a_gpu:
                selection.opted_out.append(summary.name)
        if selection.others and not self._wanted:
            selection.missing = None
        return selection

    def try_inspect(self, name: str) -> Details | None:
        with suppress(NotFoundError, ForbiddenError):
            return self._api.inspect(name)
        return None

    def _consider(self, summary: Summary, details: Details, selection: Selection) -> None:
        """For a container that is neither named nor found."""
        is_up, has_gpu = summary.is_up, grant_of(details).gives_a_gpu
        if has_gpu and self._watch_all:
            # One that staygpu may restart stays in view while it is stopped, so that a failed start is tried again.
            if (is_up or summary.labels.get("staygpu.mode") == "restart") and (fresh := self.try_inspect(summary.name)):
                selection.others.append(fresh)
            return
        if is_up and has_gpu:
            selection.left_out.append(summary.name)
        if is_up and not self._wanted and _serves(details) and summary.labels.get(_ONE_OFF) != "True":
            selection.warnings.append(
                f"{summary.name} is not watched, because another container has the label staygpu.watch=true. "
                "Give it that label too."
            )

    def _named(self, summaries: Sequence[Summary], own: Details | None) -> Selection:
        project = own.config.labels.get(PROJECT) if own else None
        chosen: dict[str, Details] = {}
        missing = []
        for wanted in self._wanted:
            service = {PROJECT: project, SERVICE: wanted}.items()
            replicas = [each.name for each in summaries if project and service <= each.labels.items()]
            found = []
            for name in replicas or [wanted]:
                with suppress(NotFoundError):
                    found.append(self._api.inspect(name))
            # Docker also answers to the start of an id, which a name such as "db" can be by chance.
            found = [d for d in found if replicas or d.name == f"/{wanted}" or _IMAGE_ID.fullmatch(wanted)]
            chosen |= {details.id: details for details in found}
            missing += [] if found else [plain(wanted)]
        problem = f"there is no container or Compose service named {', '.join(missing)}; check --container"
        return Selection(servers=[*chosen.values()], missing=problem if missing else None)

    def _discovered(self, summaries: Sequence[Summary]) -> Selection:
        narrowed = any(narrows_the_search(summary.labels) for summary in summaries)
        chosen = []
        for summary in summaries:
            # Once a tag has moved on, the list shows the image's id, and only `inspect` still has its name.
            likely = engine_of(summary.image).is_known or _IMAGE_ID.fullmatch(summary.image)
            is_declared = engine_named(summary.labels.get("staygpu.engine", "")).is_known
            if opts_in(summary.labels) or ((likely or is_declared) and not narrowed and not opts_out(summary.labels)):
                details = self.try_inspect(summary.name)
                chosen += [details] if details and (opts_in(summary.labels) or _serves(details)) else []
        return Selection(servers=chosen, missing=None if chosen else _NOTHING_FOUND)


def _serves(details: Details) -> bool:
    if "staygpu.engine" in details.config.labels:
        return (engine := engine_in(details)).is_known and engine.serves(details.command)
    return is_a_server(details.config.image, details.command)
