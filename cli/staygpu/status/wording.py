"""Words for the status document, shared by the page and `staygpu status`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from staygpu_exporter.text import DAY, duration_text, listed, size_text, time_text

Entry = Mapping[str, Any]

_SAME_MOMENT, _LONGEST_RESTART = 10, 60
_REMEDIES = {"move_back": "move", "kill_runner": "kill", "start": "start"}
_SOURCES = {
    "logs": "Its log cannot be read",
    "api": "Its API does not answer",
    "probe": "staygpu cannot check whether it has its GPU",
}


def notes(document: Entry) -> Iterator[str]:
    if document["simulated"]:
        yield "This is a simulation: the card, the containers and the server are made up."
    if document["mode"] == "observe":
        yield "Observe mode: staygpu changes nothing, unless a container's label allows it."
    if document["paused"]:
        until = f" until {time_text(document['paused_until'])}" if document["paused_until"] else ""
        yield f"Restarts, kills, moves and the guard are paused{until}. `staygpu resume` allows them."
    if names := document["left_out"]:
        yield left_out(names)


def left_out(names: Sequence[str]) -> str:
    return f"Not watched, though on an NVIDIA GPU: {listed(names, 20)}. `--watch all` guards every such container."


def headline(document: Entry) -> str:
    containers = document["containers"]
    if document["stale"] or not containers:
        return "The readings are old." if document["stale"] else "No container is watched."
    meant = [model for each in containers for model in each["models"] if not model["cpu_requested"]]
    on_the_gpu = sum(model["placement"] == "gpu" for model in meant)
    states = Counter("fault" if each["findings"] else each["state"] for each in containers)
    counts = (
        (states["fault"], "with a fault"),
        (states["unknown"], "unknown"),
        (states["down"], "stopped"),
        (sum(each["guarded"] is False for each in containers), "not guarded"),
    )
    parts = [f"{on_the_gpu} of {counted(len(meant), 'model')} on the GPU"] * bool(meant)
    parts += [f"{counted(count, 'container')} {what}" for count, what in counts if count]
    if not any(count for count, _ in counts):
        parts.append(f"{counted(len(containers), 'container')} ok")
    parts += ["a named container is missing"] * bool(document["missing"])
    hints = sum(len(each["hints"]) for each in containers)
    return ", ".join([*parts, *[counted(hints, "hint")] * bool(hints)])


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def needs_a_look(container: Entry) -> bool:
    is_split = any(model["placement"] == "partial" for model in container["models"])
    return container["state"] != "ok" or container["guarded"] is False or bool(container["hints"]) or is_split


def server(container: Entry) -> str:
    """Without the engine, where the container is named after it."""
    engine = container["engine"] if container["engine"] != container["name"] else None
    return " ".join(filter(None, [engine, container["version"]]))


def models_in_a_line(container: Entry) -> str:
    if models := container["models"]:
        return listed([f"{model['name']} {where(model)}" for model in models], 3)
    return "No model is loaded." if "api" in container["sources"] else str(container["summary"])


def unguarded(containers: Sequence[Entry]) -> Iterator[str]:
    """One line for each reason."""
    by_reason = defaultdict(list)
    for each in (each for each in containers if each["guarded"] is False):
        by_reason[each["guard"]].append(each["name"])
    yield from (f"{listed(names, 20)}: {reason}" for reason, names in by_reason.items())
    if by_reason:
        yield "`staygpu doctor` prints the permanent fix."


def where(model: Entry) -> str:
    share, claimed = model["gpu_layers_ratio"], model["reported_gpu_memory_ratio"]
    if model["placement"] == "cpu":
        lie = f", although the server says {claimed:.0%} GPU" if claimed else ""
        return "on the CPU, by request" if model["cpu_requested"] else f"on the CPU{lie}"
    if model["placement"] == "partial":
        why = ", as it is larger than the card" if model["larger_than_the_card"] else ""
        return (f"{share:.0%} of its layers on the GPU" if share is not None else "partly on the GPU") + why
    return "on the GPU" if model["placement"] == "gpu" else "placement not known"


def what_to_do(container: Entry, fault: Entry) -> str | None:
    """Without the permanent fix, and without the hazard of a restart where the watchdog's own line gives it."""
    advice = fault["advice"].removeprefix(container["watchdog"]["why"]).replace(container["permanent_fix"] or "", "")
    is_in_hand = container["watchdog"]["remedy"] and container["watchdog"]["held"] in (None, "busy", "queued")
    return f"{'To do it yourself' if is_in_hand else 'What to do'}: {advice.strip()}" if advice.strip() else None


def blind_spots(container: Entry) -> Iterator[str]:
    for name, source in container["sources"].items():
        if source["problem"]:
            yield f"{_SOURCES[name]}: {source['problem']}."


def watchdog(container: Entry) -> str | None:
    """None where it has nothing to do."""
    held, why, remedy = (container["watchdog"][key] for key in ("held", "why", "remedy"))
    what = _REMEDIES.get(remedy, "restart")
    if held == "observe_mode":  # no wait ends that
        return f"There will be no {what}. {why}"
    if held:
        return f"A {what} is due. {why}" if held == "busy" else f"The {what} waits. {why}"
    return why if remedy or container["findings"] else None


def countdown(container: Entry, now: float) -> str | None:
    held, until, remedy = (container["watchdog"][key] for key in ("held", "until", "remedy"))
    if not (until and held):
        return None
    what, left = (
        "Move back" if remedy == "move_back" else _REMEDIES.get(remedy, "restart").capitalize(),
        duration_text(until - now),
    )
    if held != "busy":
        return f"{what} allowed again in {left}"
    is_a_deadline = remedy == "restart" and container["state"] == "fallback"
    return f"{what} in {left} at the latest" if is_a_deadline else f"{what} in about {left}"


def model_figures(model: Entry) -> list[str]:
    share, vram, speed = (model[key] for key in ("gpu_layers_ratio", "gpu_memory_bytes", "tokens_per_second"))
    figures = (
        share is not None and f"{share:.0%} GPU",
        vram and f"{size_text(vram)} VRAM",
        speed and f"{speed:.{int(speed < 10)}f} tokens/s",
    )
    return [str(figure) for figure in figures if figure]


def incident(entry: Entry) -> list[str]:
    held = ", ".join(f"{holder['name']} {size_text(holder['bytes'])}" for holder in entry["holders"])
    told = (entry["summary"], harm(entry), cure(entry), held and f"VRAM in use at its start: {held}.")
    return [text for text in told if text]


def lasted(entry: Entry, stopped: Mapping[str, Sequence[Sequence[float]]]) -> str:
    """An incident also ends when its container stops."""
    for start, end in stopped.get(entry["container"], ()) if entry["ended"] else ():
        if abs(start - entry["ended"]) < _SAME_MOMENT and end - start > _LONGEST_RESTART:
            return f"and then the container was stopped for {about(end - start)}"
    return f"over after {duration_text(entry['ended'] - entry['began'])}" if entry["ended"] else "still going on"


def harm(entry: Entry) -> str:
    count = entry["requests_on_cpu"]
    told = (
        entry["models"] and f"{'Held up' if entry['cause'] == 'server_stuck' else 'Slow'}: {listed(entry['models'])}.",
        count and f"At least {count} {'request' if count == 1 else 'requests'} ran on the CPU.",
        entry["may_have_cut_a_request"] and "A request may still have been open, which the restart cut.",
    )
    return " ".join(filter(None, told))


def cure(entry: Entry) -> str:
    if entry["remedy"] == "restart" and entry["outcome"] in ("success", "failure"):
        lead = "staygpu restarted it." if entry["outcome"] == "success" else "A restart by staygpu did not cure it."
        return f"{lead} {entry['detail']}"
    return str(entry["detail"] or ("It ended without any action by staygpu." if entry["ended"] else ""))


def restarts(container: Entry, now: float) -> str | None:
    if not container["last_restart_at"]:
        return None
    times = "once," if container["restarts"] == 1 else f"{container['restarts']} times, last"
    return f"Restarted by staygpu {times} {ago(container['last_restart_at'], now)}."


def memory(gpu: Entry) -> str:
    used, total = gpu["memory_used_bytes"], gpu["memory_total_bytes"]
    return "memory not reported" if used is None or not total else f"{size_text(used)} of {size_text(total)} in use"


def ago(at: float, now: float) -> str:
    seconds = now - at
    if seconds >= 2 * DAY:
        return f"{seconds // DAY:.0f} days ago"
    return f"{about(seconds)} ago"


def about(seconds: float) -> str:
    return duration_text(seconds if seconds < 120 else seconds // 60 * 60)
