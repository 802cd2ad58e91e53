"""The words of a notification: what happened, what staygpu did, and what the owner should do."""

import re
from collections.abc import Iterator, Sequence

from staygpu.notify.news import News, began, ended
from staygpu.notify.sender import Kind, Message
from staygpu.status import wording
from staygpu.status.document import incident_document
from staygpu_exporter.explain.summary import describe
from staygpu_exporter.model.fault import OF_THE_CARD, Cause
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.vocabulary import Placement, State
from staygpu_exporter.text import duration_text, listed, plain, time_text
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.policy.decision import Decision
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.history import HistoryEntry

_SAME_TIME = 60
_LONGEST_BODY = 1700  # Discord refuses more than 2,000 characters, the title included
_THE_REST = "... `staygpu status` and `staygpu history` have the rest."
_CAPPED = "This keeps happening, so further messages about it are held back for a while, and then sent as one."
_MARKUP = re.compile(r"[@<]|\](?=\()")  # what begins a mention, or joins a link to its text


def compose(news: Sequence[News], report: Report, now: float, host: str) -> Message:
    title, kind = _headline(news)

    alike: dict[tuple[str, float], list[News]] = {}  # by their story, and the start of the first
    for item in sorted(news, key=lambda item: (item.is_over, not any(e.incident.slow_since for e in item.entries))):
        story, start = "\n".join(filter(None, _story(item, report))), began(item.entries[0].incident)
        together = (key for key in alike if key[0] == story and abs(key[1] - start) <= _SAME_TIME)
        alike.setdefault(next(together, (story, start)), []).append(item)
    stories = (
        f"{listed([each.name for each in items], 20)}: {key[0]}\n{_when(items, now)}" for key, items in alike.items()
    )
    body = "\n\n".join([*stories, *[_CAPPED] * any(item.fills_a_cap for item in news)])
    return inert_message(host, title, body, kind)


def inert_message(host: str, title: str, body: str, kind: Kind) -> Message:
    body = _inert(body)
    return Message(
        _inert(plain(f"staygpu{host and f' on {host}'}: {title}", 130)),
        body if len(body) <= _LONGEST_BODY else body[: _LONGEST_BODY - len(_THE_REST)] + _THE_REST,
        kind,
    )


def _when(news: Sequence[News], now: float) -> str:
    first = min((item.entries[0].incident for item in news), key=began)
    last_end = max(ended(entry.incident, now) for item in news for entry in item.entries)
    lasted = f", and lasted {duration_text(last_end - began(first))}" if all(item.is_over for item in news) else ""
    return f"It began at {time_text(first.began)}{lasted}."


def _headline(news: Sequence[News]) -> tuple[str, Kind]:
    def sentence(items: Sequence[News], of_one: str, of_several: str) -> str:
        return f"{listed([item.name for item in items], 3)} {of_one if len(items) == 1 else of_several}"

    if troubled := [item for item in news if not item.is_over]:
        return sentence(troubled, "needs you", "need you"), "failure"
    if stopped := [item for item in news if not item.seen or item.seen.state is State.DOWN]:
        return sentence(stopped, "has stopped", "have stopped"), "warning"
    if doubtful := [item for item in news if _doubt(item) or _left_undone(item)]:
        return sentence(doubtful, "had an incident, and needs a look", "had incidents, and need a look"), "warning"
    return sentence(news, "is well again", "are well again"), "success"


def _left_undone(item: News) -> list[HistoryEntry]:
    """A later remedy may make up for one that failed, but does not load a model that an earlier one left out."""
    counted = (entry for entry in item.entries if entry.outcome is Outcome.SUCCESS or entry is item.entries[-1])
    return [entry for entry in counted if entry.left_undone and (item.is_over or entry.outcome is Outcome.SUCCESS)]


def _doubt(item: News) -> str | None:
    """Why an incident that is over may not be the end of the matter."""
    seen, last = item.seen, item.entries[-1]
    if seen is None:
        return "The container is gone, or no longer watched."
    if seen.state is not State.OK:
        return f"Now: {describe(seen)}"
    is_cured = last.outcome is Outcome.SUCCESS or seen.container.run != last.incident.run
    is_probed = last.incident.cause in (Cause.GPU_ACCESS_LOST, Cause.SERVER_STUCK, Cause.RUNNER_LEAKED)
    if not (is_cured or is_probed or any(model.placement is Placement.GPU for model in seen.models)):
        return "No model has been loaded on the GPU since, so it may come back with the next load."
    return None


def _story(item: News, report: Report) -> Iterator[str | None]:
    faults = [fault for fault in (item.seen.faults if item.seen else ()) if fault.of_the_host]
    causes = {entry.incident.cause for entry in item.entries if not entry.incident.ended}
    if faults and causes.issubset(OF_THE_CARD):
        # These words are the same for each container of the host, so they are told once.
        yield from (f"{fault.summary}\nWhat to do: {fault.advice}" for fault in faults)
        return
    incidents = [incident_document(entry) for entry in item.entries]
    main = next((each for each in reversed(incidents) if each["remedy"]), incidents[-1])
    harm = {
        "models": list(dict.fromkeys(model for each in incidents for model in each["models"])),
        "requests_on_cpu": sum(each["requests_on_cpu"] for each in incidents),
        "may_have_cut_a_request": any(each["may_have_cut_a_request"] for each in incidents),
    }
    seen, decision = item.seen, report.decisions.get(item.name)
    times = sum(each["cause"] == main["cause"] for each in incidents)
    yield describe(seen) if seen and seen.faults else main["summary"]
    if seen and decision and seen.faults:
        yield _what_to_do(seen, decision)
    yield f"That happened {times} times." if times > 1 else None
    yield wording.harm(main | harm)
    yield wording.cure(main) if item.is_over or main["remedy"] else None
    yield from (entry.detail for entry in _left_undone(item) if entry.detail != main["detail"])
    yield "Check that its models are loaded, and load any that you had pinned." if _left_undone(item) else None
    if seen and decision and seen.faults:
        yield f"{decision.why} `staygpu status` has more."
    elif seen and not item.is_over:
        yield f"Now: {describe(seen)} Check `nvidia-smi` on the host, and that the container runs."
    elif doubt := _doubt(item):
        yield doubt
    elif main["cause"] is Cause.GPU_ACCESS_LOST and (guard := report.guards.get(item.name)) and not guard.holds:
        yield "It can happen again, as the container is not guarded. `staygpu doctor` says how to prevent that."
    elif not _left_undone(item):
        yield "There is nothing for you to do."


def _what_to_do(seen: Assessment, decision: Decision) -> str | None:
    """None where the watchdog's own sentence says it. The permanent fix is too long for a message."""
    advice = " ".join(fault.advise(decision.hazard).removeprefix(decision.why).strip() for fault in seen.faults)
    if fix := seen.exposure.permanent_fix:
        advice = advice.replace(fix, "`staygpu doctor` says how to prevent it.")
    return f"What to do: {advice.strip()}" if advice.strip() else None


def _inert(text: str) -> str:
    """A zero-width space keeps a name from mentioning anyone in a chat, or from hiding a link."""
    return _MARKUP.sub(lambda found: f"{found[0]}\u200b", text)
