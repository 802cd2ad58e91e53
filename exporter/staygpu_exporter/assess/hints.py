"""The hints of a running container, and the detector of `model_thrashing`."""

from collections import Counter
from collections.abc import Iterator

from staygpu_exporter.assess import waiting
from staygpu_exporter.assess.view import View
from staygpu_exporter.model.fault import Fault
from staygpu_exporter.model.hint import Hint, HintKind
from staygpu_exporter.text import listed, size_text

_LEAST_READINGS, _LEAST_SHARE = 3, 0.1
_FULL_FOR = 60
_THROTTLED_BY = {
    "heat": ("Heat", "Clean its fans and give it more air, or lower its power limit with `sudo nvidia-smi -pl WATTS`."),
    "power_supply": (
        "The power supply",
        "Check its power cables, or lower its limit with `sudo nvidia-smi -pl WATTS`.",
    ),
}


def thrashing(view: View) -> Iterator[Fault]:
    """Lines can be forged, so where its processes are in view, a runner of that model must really have ended."""
    observed, runners = view.observed, view.observed.runners
    for key, spell in waiting.spells_of_thrashing(observed.log.reloads, view.now).items():
        is_from_the_backlog = observed.log.load_ended_at.get(key, 0) < observed.first_seen_at
        has_ended = view.now - runners.gone_after.get(key, 0) < waiting.THRASHING_WINDOW
        if runners.all is None or has_ended or is_from_the_backlog:
            yield waiting.thrashing_fault(spell, observed.model_names, view.clients)


def hints_of(view: View) -> tuple[Hint, ...]:
    logged = waiting.hints_about(view.observed.log.reloads, view.observed.model_names, view.now)
    return *logged, *_throttled(view), *_card_full(view)


def _throttled(view: View) -> Iterator[Hint]:
    readings = [card for _, card in view.observed.throttling.under_load]
    slowed = Counter((card.index, reason) for card in readings for reason in card.throttled_by or ())
    for (index, reason), count in slowed.most_common(1):
        share = count / sum(card.index == index for card in readings)
        if count >= _LEAST_READINGS and share >= _LEAST_SHARE:
            what, advice = _THROTTLED_BY[reason]
            yield Hint(
                HintKind.THROTTLED, f"{what} slowed GPU {index} for {share:.0%} of its work in the last hour.", advice
            )


def _card_full(view: View) -> Iterator[Hint]:
    """For a container that holds none of its cards, and so needs a new CUDA context for its next job."""
    room, name = view.observed.room, view.observed.container.name
    held = Counter[str]()
    for (holder, card), size in view.holders.items():
        held[holder] += size * any(card == each.uuid for each in room.cards)
    if room.free is None or held[name] or not +held or view.now - (room.full_since or view.now) < _FULL_FOR:
        return
    largest = [f"{holder} holds {size_text(size)}" for holder, size in (+held).most_common(3)]
    summary = (
        f"Only {size_text(room.free)} of its card is free, so its next job will not get the GPU: {listed(largest)}."
    )
    yield Hint(HintKind.CARD_FULL, summary, f"Have {held.most_common(1)[0][0]} use less VRAM, or stop it.")
