"""What reloads and cut prompts cost a server's users: the fault `model_thrashing`, and three hints."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from staygpu_exporter.interpret.reloads import Reloaded, Reloads
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.hint import Hint, HintKind, ReloadReason
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.text import DAY, duration_text, listed, size_text

_OFTEN = 5
THRASHING_WINDOW = 600
_KEEP_ALIVES = (3600, 4 * 3600, DAY)
_MODELS_FOR_EACH_CARD = 3  # Ollama's default
_MOST_VALUES = 4

Names = Mapping[str, str]


def spells_of_thrashing(reloads: Reloads, now: float) -> dict[str | None, list[Reloaded]]:
    """By model."""
    by_model = defaultdict(list)
    for each in reloads.since(now - THRASHING_WINDOW, ReloadReason.OPTIONS):
        by_model[each.stay.load.model].append(each)
    return {key: recent for key, recent in by_model.items() if len(recent) >= _OFTEN}


def thrashing_fault(recent: Sequence[Reloaded], names: Names, clients: Names) -> Fault:
    """`clients` has the names of containers, by address."""
    stays = [stay for each in recent for stay in (each.before, each.stay)]
    changes = Counter(name for each in recent for name in _changed(each))
    option = changes.most_common(1)[0][0]
    senders: dict[int | bool | None, dict[str, None]] = defaultdict(dict)
    for stay in stays:
        senders[stay.options.get(option)] |= {clients.get(stay.client, stay.client): None} if stay.client else {}
    values = [
        f"{'none' if value is None else str(value).lower()}{f' from {listed(list(who), 3)}' if who else ''}"
        for value, who in senders.items()
    ]
    name, others = _name_of(recent[-1], names), [f"`{each}`" for each in changes if each != option]
    detail = f"{name} was loaded {len(recent)} times in ten minutes, for {_wait(recent)} each."
    detail += f" `{option}` was {'; '.join(values[:_MOST_VALUES])}{'; and more' * (len(values) > _MOST_VALUES)}."
    detail += f" They also differ in {listed(others)}." if others else ""
    advice = f"Have every client send the same `{option}`, or none."
    if option == "num_ctx":
        room = recent[-1].stay.load.largest_context
        fitting = [stay.load.context or 0 for stay in stays if stay.load.placement is Placement.GPU or not room]
        best = max(fitting, default=room)
        advice = f"Have every client send `num_ctx` {best}. Or have none send it, and set OLLAMA_CONTEXT_LENGTH={best}."
    return Fault(cause=Cause.MODEL_THRASHING, detail=detail, advice=advice, line=recent[-1].stay.load.line)


def hints_about(reloads: Reloads, names: Names, now: float) -> Iterator[Hint]:
    if len(cold := reloads.since(now - DAY, ReloadReason.EXPIRED)) >= _OFTEN and cold[-1].keep_alive < DAY:
        yield _cold_loads(cold, reloads)
    if len(evicted := reloads.since(now - DAY, ReloadReason.EVICTED)) >= _OFTEN:
        yield _evictions(evicted, reloads, names)
    if hint := _cut_prompts(reloads, now):
        yield hint


def _cold_loads(cold: Sequence[Reloaded], reloads: Reloads) -> Hint:
    """A gap between two loads is at least as long as the model was idle."""
    gaps = sorted(each.stay.began_at - each.before.ended_at for each in cold)
    is_the_clients = not math.isclose(cold[-1].keep_alive, reloads.keep_alive, rel_tol=0.25, abs_tol=15)
    kept = cold[-1].keep_alive if is_the_clients else reloads.keep_alive
    enough = (each for each in _KEEP_ALIVES if each > max(gaps[len(gaps) * 3 // 4], kept))
    longer = duration_text(next(enough, DAY))
    has_room = ", and the card has room" if cold[-1].stay.load.placement is Placement.GPU else ""
    summary = f"{_who_waited(cold, reloads)}, as the keep-alive of {duration_text(kept)} had run out{has_room}."
    if is_the_clients:
        return Hint(HintKind.COLD_LOADS, summary, f"A client sends that `keep_alive`. Set it to {longer} there.")
    return Hint(HintKind.COLD_LOADS, summary, f"Set `OLLAMA_KEEP_ALIVE={longer}`.")


def _evictions(evicted: Sequence[Reloaded], reloads: Reloads, names: Names) -> Hint:
    loads = {stay.load.model: stay.load for each in evicted for stay in (each.evictor, each.stay) if stay}
    models = listed([names.get(key or "") or load.title or key or "" for key, load in loads.items()])
    summary = f"{_who_waited(evicted, reloads)}, as {models} push one another out."
    need = sum(load.need or 0 for load in loads.values())
    evictors = (each.evictor.load for each in evicted if each.evictor)
    lacked_vram = any(load.need and load.free is not None and load.free < load.need for load in evictors)
    if not reloads.fit_together(*loads.values()):
        summary += (
            f" They cannot fit together: they need {size_text(need)}, and the card has {size_text(reloads.cards_size)}."
        )
        advice = "Use one model for both jobs, or smaller models or contexts."
    elif len(loads) > (most := reloads.most_models or _MODELS_FOR_EACH_CARD) and not lacked_vram:
        summary += f" The server keeps at most {most} loaded."
        advice = f"Set `OLLAMA_MAX_LOADED_MODELS={len(loads)}`."
    else:
        summary += f" They need {size_text(need)}, which the card has only while nothing else holds it."
        advice = "Stop whatever else holds the card, or use smaller models or contexts."
    return Hint(HintKind.EVICTIONS, summary, advice)


def _cut_prompts(reloads: Reloads, now: float) -> Hint | None:
    if not (cuts := [cut for cut in reloads.cuts if now - cut.at < DAY]):
        return None
    longest = max(cuts, key=lambda cut: cut.prompt.tokens)
    tokens, context, fitting = longest.prompt.tokens, longest.prompt.context, longest.largest_context
    times = "A prompt was" if len(cuts) == 1 else f"{len(cuts)} prompts were"
    summary = f"{times} cut to fit the context, which spoils answers: {tokens} tokens to {context}."
    if not fitting:
        advice = "Send shorter prompts, or raise `num_ctx` step by step for as long as the model stays on the GPU."
    elif fitting <= tokens:
        advice = f"Send shorter prompts: a context of more than {max(fitting, context)} may not fit on the GPU."
    else:
        enough = min((tokens * 5 // 4 // 1024 + 1) * 1024, fitting)
        advice = f"Set `num_ctx` to {enough} for that model, in the client. It must have been trained for that much."
    return Hint(HintKind.TRUNCATED_PROMPTS, summary, advice)


def _changed(reload: Reloaded) -> list[str]:
    """Ollama cuts the batch down to the context, so where the context changed, that alone is sure."""
    old, new = reload.before.options, reload.stay.options
    changed = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return [name for name in changed if name != "num_batch" or "num_ctx" not in changed] or ["num_ctx"]


def _who_waited(recent: Sequence[Reloaded], reloads: Reloads) -> str:
    requests = reloads.requests - recent[0].requests_before
    who = f"{len(recent)} of the last {requests} requests" if requests >= len(recent) else f"{len(recent)} requests"
    return f"{who} waited {_wait(recent)} for a load"


def _wait(recent: Sequence[Reloaded]) -> str:
    seconds = median(each.stay.seconds for each in recent)
    return f"about {seconds:.{int(seconds < 10)}f} s"


def _name_of(reload: Reloaded, names: Names) -> str:
    load = reload.stay.load
    return names.get(load.model or "") or load.title or load.model or "A model"
