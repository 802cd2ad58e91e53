"""The page at /, and the runbook that alerts link to. The templates escape every value."""

import re
from collections.abc import Iterator
from functools import cache, partial
from importlib.resources import files

import jinja2

from staygpu.status import wording
from staygpu.status.wording import Entry
from staygpu_exporter.model.vocabulary import WORST_FIRST
from staygpu_exporter.text import DAY, MIB, duration_text, size_text, time_text

_MOST_INCIDENTS = 15
_COLOURS = 7
_UNNOTICED = 300


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("staygpu.web", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"size": size_text, "time": time_text}
    return environment


def render_page(document: Entry) -> str:
    containers = sorted(document["containers"], key=lambda container: WORST_FIRST.index(container["state"]))
    incidents = document["incidents"][::-1]
    return (
        _templates()
        .get_template("page.html")
        .render(
            status=document,
            troubled=[each for each in containers if wording.needs_a_look(each)],
            well=[each for each in containers if not wording.needs_a_look(each)],
            gpus=[(gpu, _shares(gpu)) for gpu in document["gpus"]],
            harmful=[each for each in incidents if not _was_harmless(each)],
            harmless=[each for each in incidents if _was_harmless(each)],
            most=_MOST_INCIDENTS,
            wording=wording,
            last_day=partial(_last_day, document=document),
            code_apart=partial(_code_apart, pattern=_commands_and_names(document)),
        )
    )


@cache
def page_script() -> str:
    return files("staygpu.web").joinpath("page.js").read_text()


def _was_harmless(incident: Entry) -> bool:
    was_quiet = not (incident["slow"] or incident["may_have_cut_a_request"]) and incident["state"] != "down"
    return bool(incident["ended"] and was_quiet and incident["outcome"] != "failure")


def _commands_and_names(document: Entry) -> re.Pattern[str]:
    """A model's name may have backticks of its own."""
    names = {model["name"] for each in document["containers"] for model in each["models"]}
    names |= {name for incident in document["incidents"] for name in incident["models"]}
    return re.compile("|".join([*(re.escape(name) for name in names if "`" in name), "`(?P<code>[^`]+)`"]))


def _code_apart(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, bool]]:
    """Its pieces, and whether each is a command."""
    done = 0
    for found in (found for found in pattern.finditer(text) if found["code"]):
        yield from ((text[done : found.start()], False), (found["code"], True))
        done = found.end()
    yield text[done:], False


@cache
def render_runbook() -> str:
    import markdown

    text = files("staygpu.web").joinpath("runbook.md").read_text()
    return _templates().get_template("runbook.html").render(runbook=markdown.markdown(text, extensions=["toc"]))


def _shares(gpu: Entry) -> list[tuple[str, int, str]]:
    """Each holder's name, bytes and colour."""
    named, others = gpu["holders"][:_COLOURS], gpu["holders"][_COLOURS:]
    shares = [(holder["name"], holder["bytes"], f"c{index}") for index, holder in enumerate(named)]
    shares += [(f"{len(others)} more", sum(holder["bytes"] for holder in others), "others")] * bool(others)
    rest = (gpu["memory_used_bytes"] or 0) - sum(size for _, size, _ in shares)
    return [*shares, ("holder not known", rest, "rest")] if rest >= MIB else shares


def _last_day(name: str, document: Entry) -> tuple[list[tuple[str, float, float]], str]:
    """The strip's pieces, each a kind with its start and width in percent, and the same in a sentence."""
    now = document["at"] or 0
    recent = (each for each in document["incidents"] if (each["ended"] or now) > now - DAY)
    incidents = [each for each in recent if each["container"] == name]
    slow = [span for each in incidents for span in each["slow"]]
    spans = {
        "ok": document["watched"],
        "stopped": document["stopped"].get(name, ()),
        "at_risk": [(each["began"], each["ended"] or now) for each in incidents],
        "fallback": slow,
    }
    pieces = [
        (kind, round(100 * (start - now + DAY) / DAY, 2), round(100 * (end - start) / DAY, 2))
        for kind, times in spans.items()
        for start, end in _joined(times, now)
    ]
    seconds = {kind: sum(end - start for start, end in _joined(times, now)) for kind, times in spans.items()}
    told = wording.counted(len(incidents), "incident") if incidents else "no incident"
    told += f" in the {wording.about(seconds['ok'])} watched" if seconds["ok"] < DAY - _UNNOTICED else ""
    told += f", slow for {duration_text(seconds['fallback'])}" if slow else ", none slow" if incidents else ""
    return pieces, f"{told}, stopped for {wording.about(seconds['stopped'])}" if seconds["stopped"] else told


def _joined(spans: list[tuple[float, float]], now: float) -> list[tuple[float, float]]:
    """Cut to the last day, and with those that overlap made one."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted((max(start, now - DAY), min(end, now)) for start, end in spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif start <= end:
            joined.append((start, end))
    return joined
