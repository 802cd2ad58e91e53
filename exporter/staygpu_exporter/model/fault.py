"""What can be wrong with a container. The policy, /status, `doctor` and `diagnose` all read this one value."""

from enum import Enum, StrEnum, auto

from staygpu_exporter.model.value import Value
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.model.work import ProcessId


class Cause(StrEnum):
    GPU_ACCESS_LOST = "gpu_access_lost"
    NO_GPU = "no_gpu"
    DRIVER_FAULT = "driver_fault"
    DRIVER_MISMATCH = "driver_mismatch"
    UNSUPPORTED_GPU = "unsupported_gpu"
    VRAM_EXHAUSTED = "vram_exhausted"
    HOST_MEMORY_EXHAUSTED = "host_memory_exhausted"
    RUNNER_CRASH = "runner_crash"
    STARTED_BEFORE_DRIVER = "started_before_driver"
    CONTEXT_TOO_LARGE = "context_too_large"
    DEVICE_PERMISSION = "device_permission"
    GPU_DISABLED = "gpu_disabled"
    BACKEND_MISSING = "backend_missing"
    SERVER_STUCK = "server_stuck"
    RUNNER_LEAKED = "runner_leaked"
    START_FAILED = "start_failed"
    SERVER_EXITED = "server_exited"
    MODEL_THRASHING = "model_thrashing"
    WRONG_GPU = "wrong_gpu"


MEANING = {
    Cause.GPU_ACCESS_LOST: "The container lost access to its GPU while it was running.",
    Cause.NO_GPU: "The server had no GPU to use.",
    Cause.DRIVER_FAULT: "The GPU's driver or the card is not working.",
    Cause.DRIVER_MISMATCH: "The GPU's driver does not match the libraries that the server uses.",
    Cause.UNSUPPORTED_GPU: "This build of the server does not support the card.",
    Cause.VRAM_EXHAUSTED: "The GPU ran out of memory.",
    Cause.HOST_MEMORY_EXHAUSTED: "The host ran out of RAM.",
    Cause.RUNNER_CRASH: "The process that runs the model failed.",
    Cause.STARTED_BEFORE_DRIVER: "The server started before its GPU was ready, and it looks for one only at its start.",
    Cause.CONTEXT_TOO_LARGE: "The context is so long that the model does not fit on the GPU.",
    Cause.DEVICE_PERMISSION: "The server's user may not open the GPU's device files.",
    Cause.GPU_DISABLED: "A setting keeps the server from using the GPU.",
    Cause.BACKEND_MISSING: "The program did not load its GPU backend, the library that does the work on the card.",
    Cause.SERVER_STUCK: "The server got stuck.",
    Cause.RUNNER_LEAKED: "A runner has outlived its server.",
    Cause.START_FAILED: "The container could not start, because its GPU was not ready.",
    Cause.SERVER_EXITED: "The server ended, and nobody had asked it to.",
    Cause.WRONG_GPU: "A model runs on an integrated GPU, while a faster card is idle.",
    Cause.MODEL_THRASHING: "Clients send different options, and each change loads the model again.",
}
# With one of these the server cannot use the card for any model.
CARD_UNUSABLE = (
    Cause.NO_GPU,
    Cause.DRIVER_FAULT,
    Cause.DRIVER_MISMATCH,
    Cause.UNSUPPORTED_GPU,
    Cause.STARTED_BEFORE_DRIVER,
    Cause.DEVICE_PERMISSION,
    Cause.GPU_DISABLED,
    Cause.BACKEND_MISSING,
)
OF_THE_CARD = (*CARD_UNUSABLE, Cause.VRAM_EXHAUSTED, Cause.CONTEXT_TOO_LARGE)


class Remedy(StrEnum):
    """Mildest first."""

    GUARD = "guard"
    MOVE_BACK = "move_back"
    KILL_RUNNER = "kill_runner"
    START = "start"
    RESTART = "restart"


class Advice(Enum):
    """Advice that is more particular than that of a cause. `explain.advice` has the words."""

    NONE = auto()  # the remedy is all that there is to say
    CARD_IS_HELD = auto()
    GRAPH_TOO_BIG = auto()
    BAD_ESTIMATE = auto()
    GPU_WENT_UNUSED = auto()
    MAY_BE_LOST_ACCESS = auto()
    GPU_OR_BACKEND_MISSING = auto()
    LOST_OR_NEVER_GIVEN = auto()
    CPU_BUILD = auto()
    DENIED_AT_START = auto()
    LOAD_REFUSED = auto()
    SLOW_LOAD = auto()
    RELOAD_BY_HAND = auto()
    MOVE_FOUND_NO_ROOM = auto()
    MOVE_FOUND_NO_GPU = auto()
    MOVE_COULD_NOT_UNLOAD = auto()
    STALE_FREE_FIGURE = auto()
    ROOT_ERROR = auto()
    WAS_KILLED = auto()
    MEMORY_LIMIT = auto()
    DRIVER_UPGRADED = auto()
    CARD_IS_GONE = auto()
    SERIOUS_XID = auto()
    SERVER_PROCESS_ENDED = auto()


class Fault(Value, kw_only=True):
    cause: Cause
    detail: str = ""  # what is known beyond the meaning of its cause
    held_now: str = ""  # who holds the card at this moment
    advice: str = ""  # what the owner can do. It never suggests a restart: `advise` adds that where it is safe.
    particular: Advice | None = None  # which `advice` to give, where that of its cause does not fit
    because: "Fault | None" = None  # the fault behind it, whose advice it takes
    remedy: Remedy | None = None  # what cures it. For lost access, the guard is tried before a restart.
    models: tuple[str, ...] = ()  # the names of those that it slows
    process: ProcessId | None = None  # the one that hangs or has leaked
    since: float | None = None  # where its proof took time: when it began
    stops_everything: bool = False  # no request to this server can end, so a restart need wait for none
    of_the_host: bool = False  # every container on the card has it
    proof: str | None = None  # a reading that no client can forge. staygpu applies a remedy only with one.
    never_restart: bool = False  # the proof is enough for a move only
    awaits_a_trial: bool = False  # a trial of the same server could show that a restart cures it
    fitting_context: int | None = None  # as the server's own setting takes it
    move_has_failed: bool = False
    room: int = 0  # for a move back: the VRAM that the model can have now,
    room_since: float | None = None  # and since when that has been enough
    worth_a_restart: bool = False  # nothing is known to cure it, but one restart by hand is a fair try
    doubt: str = ""  # why its log cannot tell this cause from others. `diagnose` then names none.
    state: State = State.DEGRADED  # what it makes of its container
    evidence: str = ""  # the line or the reading that shows it; its proof, unless a line says more
    line: int = 0
    repeats: int = 0  # how many of the lines that follow say the same
    restart_step: str = ""  # how to restart it, in words that fit its installation

    @property
    def what_happened(self) -> str:
        return f"{MEANING[self.cause]} {self.detail}".strip()

    @property
    def summary(self) -> str:
        return f"{self.what_happened} {self.held_now}".strip()

    def advise(self, hazard: str | None = None) -> str:
        """`hazard` says why a restart is unsafe, if it is. Nothing that stops the container is then advised."""
        if hazard and self.cause is Cause.GPU_ACCESS_LOST:
            return hazard  # the permanent fix creates the container again
        if self.remedy is Remedy.MOVE_BACK and not self.move_has_failed:
            cure = "Unloading the model and loading it again cures it."
        elif self.remedy is Remedy.RESTART or self.worth_a_restart:
            cure = hazard or f"{self.restart_step}, which {'cures' if self.remedy else 'may cure'} it."
        else:
            cure = ""
        return f"{cure} {self.advice}".strip()
