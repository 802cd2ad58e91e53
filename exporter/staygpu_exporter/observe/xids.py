"""The errors that the driver has reported, and which cards are still broken by a serious one."""

from collections import Counter
from collections.abc import Sequence

from staygpu_exporter.model.readings import HostReading
from staygpu_exporter.model.value import Count, Seconds, Value

SERIOUS = {
    48: "a double-bit memory error",
    62: "a halt of the card's controller",
    64: "a failure to retire bad memory",
    74: "an NVLink error",
    79: "the card has fallen off the bus",
    95: "an uncontained memory error",
    119: "a timeout of the card's firmware",
    120: "an error of the card's firmware",
    140: "an unrecovered memory error",
}
_MOST_KINDS = 256


class SeriousXid(Value):
    uuid: str
    index: Count | None  # of its card
    code: Count
    at: Seconds  # in loop time, which holds for one boot


class Xids:
    def __init__(self, standing: Sequence[SeriousXid]) -> None:
        self.standing = tuple(standing)
        self.counts = Counter((each.uuid, each.code) for each in standing)
        self._indexes: dict[str, int] = {}  # a card that has fallen off the bus is no longer listed

    def add(self, host: HostReading, loaded_at: dict[str, float]) -> None:
        """`loaded_at` has, for each card, the start of the newest runner whose model is on it."""
        self._indexes |= {gpu.uuid: gpu.index for gpu in host.gpus}
        self.counts += Counter(xid for xid in host.xids if xid in self.counts or len(self.counts) < _MOST_KINDS)
        serious = ((uuid, code) for uuid, code in host.xids if code in SERIOUS)
        new = {(uuid, code): SeriousXid(uuid, self._indexes.get(uuid), code, host.at) for uuid, code in serious}
        self.standing = (*(each for each in self.standing if (each.uuid, each.code) not in new), *new.values())
        self._end([each for each in self.standing if each.at < loaded_at.get(each.uuid, 0)])

    def forgive(self, resumed_at: float) -> None:
        self._end([each for each in self.standing if each.at < resumed_at])

    def _end(self, ended: Sequence[SeriousXid]) -> None:
        """Its series goes too, and with it the alert."""
        self.standing = tuple(each for each in self.standing if each not in ended)
        for each in ended:
            del self.counts[each.uuid, each.code]
