"""A measured cost, and the one setting that removes it. A hint is no fault, and leaves the state `ok`."""

from enum import StrEnum

from staygpu_exporter.model.value import Value


class HintKind(StrEnum):
    COLD_LOADS = "cold_loads"
    EVICTIONS = "evictions"
    TRUNCATED_PROMPTS = "truncated_prompts"
    THROTTLED = "throttled"
    CARD_FULL = "card_full"


class Hint(Value):
    hint: HintKind
    summary: str
    advice: str


class ReloadReason(StrEnum):
    OPTIONS = "options"
    EVICTED = "evicted"
    EXPIRED = "expired"
