"""Where the guard stands with one run of a container."""

from staygpu_exporter.model.change import Notice
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.value import Value

WITHDRAWN = (
    "someone has withdrawn a GPU device from its DeviceAllow list in systemd, so staygpu neither grants it again nor "
    "restarts this run. A restart by hand gives it back"
)


class Guarding(Value, kw_only=True):
    holds: bool = False  # systemd lists its devices, and no probe since has been denied
    under_way: bool = False  # it may yet give a lost GPU back, so a restart waits
    problem: str | None = None  # why it is not guarded, and what would change that
    is_withdrawn: bool = False

    @property
    def refusal(self) -> str | None:
        """A restart would grant the card again."""
        return f"{WITHDRAWN[0].upper()}{WITHDRAWN[1:]}." if self.is_withdrawn else None

    @property
    def sentence(self) -> str:
        if self.holds:
            return "Guarded: systemd knows its GPU devices, so a reload or an update cannot take them away."
        return f"Not guarded: {self.problem}." if self.problem else "Not guarded yet."


class GuardChange(Notice, kw_only=True):
    """The guard has given a lost GPU back, or has failed to."""

    run: RunId
    worked: bool
