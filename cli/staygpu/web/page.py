"""The page at /, and the runbook that alerts link to. The templates escape every value."""

from functools import cache
from importlib.resources import files

import jinja2

from staygpu.status import wording
from staygpu.status.wording import Entry
from staygpu_exporter.model.vocabulary import WORST_FIRST
from staygpu_exporter.text import MIB, duration_text, size_text, time_text

_MOST_INCIDENTS = 15
_COLOURS = 4
_DAY = 86400


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("staygpu.web", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"size": size_text, "time": time_text}
    return environment


def render_page(document: Entry) -> str:
    containers = sorted(document["containers"], key=lambda container: WORST_FIRST.index(container["state"]))
    days = [(container, *_last_day(container["name"], document)) for container in containers]
    gpus, incidents = [(gpu, _shares(gpu)) for gpu in document["gpus"]], document["incidents"][::-1][:_MOST_INCIDENTS]
    page = _templates().get_template("page.html")
    return page.render(status=document, containers=days, gpus=gpus, incidents=incidents, wording=wording)


@cache
def render_runbook() -> str:
    import markdown

    text = files("staygpu.web").joinpath("runbook.md").read_text()
    return _templates().get_template("runbook.html").render(runbook=markdown.markdown(text, extensions=["toc"]))


def _shares(gpu: Entry) -> list[tuple[str, int, str]]:
    """Each holder's name, bytes and colour."""
    shares = [(holder["name"], holder["bytes"], f"c{index % _COLOURS}") for index, holder in enumerate(gpu["holders"])]
    rest = (gpu["memory_used_bytes"] or 0) - sum(size for _, size, _ in shares)
    return [*shares, ("holder not known", rest, "rest")] if rest >= MIB else shares


def _last_day(name: str, document: Entry) -> tuple[list[tuple[str, float, float]], str]:
    """The strip's pieces, each a kind with its start and width in percent, and the same in a sentence."""
    now = document["at"] or 0
    recent = (each for each in document["incidents"] if (each["ended"] or now) > now - _DAY)
    incidents = [each for each in recent if each["container"] == name]
    slow = [span for each in incidents for span in each["slow"]]
    spans = {
        "ok": document["watched"],
        "at_risk": [(each["began"], each["ended"] or now) for each in incidents],
        "fallback": slow,
    }
    pieces = [
        (kind, round(100 * (start - now + _DAY) / _DAY, 2), round(100 * (end - start) / _DAY, 2))
        for kind, times in spans.items()
        for start, end in _joined(times, now)
    ]
    if not incidents:
        return pieces, "no incident"
    told = f"{len(incidents)} {'incident' if len(incidents) == 1 else 'incidents'}"
    slow_for = sum(end - start for start, end in _joined(slow, now))
    return pieces, f"{told}, slow for {duration_text(slow_for)}" if slow else f"{told}, none slow"


def _joined(spans: list[tuple[float, float]], now: float) -> list[tuple[float, float]]:
    """Cut to the last day, and with those that overlap made one."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted((max(start, now - _DAY), min(end, now)) for start, end in spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif start <= end:
            joined.append((start, end))
    return joined
