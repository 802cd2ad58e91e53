"""A container's state in plain words."""

from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.snapshot import Assessment, BlindSpot
from staygpu_exporter.model.vocabulary import Placement, State
from staygpu_exporter.text import listed


def describe(seen: Assessment) -> str:
    match seen.state:
        case State.OK:
            return _all_is_well(seen)
        case State.FALLBACK | State.AT_RISK:
            return f"{stuck.summary} {_lost(seen)}" if (stuck := seen.fault_of(Cause.SERVER_STUCK)) else _lost(seen)
        case State.DEGRADED:
            stall = [seen.stall.text] if seen.stall and Cause.SERVER_STUCK not in seen.causes else []
            return " ".join([*map(_fault_and_its_models, seen.faults), *stall])
        case State.DOWN:
            return " ".join(fault.summary for fault in seen.faults) or "Not running."
    return _what_is_unknown(seen)


def _what_is_unknown(seen: Assessment) -> str:
    """With the change that would let staygpu see."""
    names = listed([model.name for model in seen.models if not (model.is_as_wished or model.is_settling)])
    in_view = "`shareProcessNamespace`" if seen.container.platform.name == "kubernetes" else "`pid: host`"
    log = "a log that shows placement (`-lv 4`)" if seen.container.engine.is_runner else "a log that it can read"
    match seen.blind_spot:
        case BlindSpot.PROGRESS if seen.stall:
            needs = "" if seen.processes else f" To prove one, staygpu needs {in_view}."
            return f"{seen.stall.text} That may be a hang.{needs}"
        case BlindSpot.PLACEMENT if ended := [model.name for model in seen.models if model.runner_has_ended]:
            return f"The server lists {listed(ended)}, but its runner has ended. The next request loads it again."
        case BlindSpot.PLACEMENT if seen.sources.get("api"):
            return f"Cannot tell whether all of {names} is on the GPU. For that, staygpu needs its API (--api-url)."
        case BlindSpot.WISH if not (seen.container.engine.logs_loads or seen.container.engine.api):
            return f"{names} is on the CPU. If that is on purpose, start it with `-ngl 0`, which staygpu can see."
        case BlindSpot.MODELS:
            return "Cannot tell which models it has loaded. For that, staygpu needs its API (--api-url)."
        case BlindSpot.PLACEMENT:
            return (
                f"Cannot tell where {names} runs. For that, staygpu needs VRAM by process, which takes an NVIDIA card "
                f"and {in_view}. Or it needs {log}, and the model loaded again."
            )
        case BlindSpot.WISH:
            return (
                f"Some or all of {names} is on the CPU, and staygpu cannot tell why, or whether by request. "
                f"For that, it needs {log}, and the model loaded again."
            )
        case BlindSpot.ACCESS:
            needs = "a --probe-interval above 0, `sh` in the image, permission to exec, and /dev/nvidiactl"
            return f"Cannot tell whether it has its GPU, until a model runs there. The probe needs {needs}."
    return "Waiting for the container runtime, or for fresh readings."


def _fault_and_its_models(fault: Fault) -> str:
    unnamed = [name for name in fault.models if name not in fault.summary and fault.cause is not Cause.SERVER_STUCK]
    return f"{fault.summary} That slows {listed(unnamed)}." if unnamed else fault.summary


def _all_is_well(seen: Assessment) -> str:
    if not seen.expects_gpu:
        return "Runs on the CPU, as it asks for no GPU."
    if not seen.container.engine.api:
        return "Can open its GPU."
    placements = {model.placement for model in seen.models}
    if large := [model.name for model in seen.models if model.too_large and model.placement is Placement.PARTIAL]:
        return f"Has its GPU. Part of {listed(large)} is on the CPU, as it is larger than the card."
    if Placement.PARTIAL in placements:
        return "Has its GPU. A model is partly on the CPU by request."
    return "Has its GPU. A model is on the CPU by request." if Placement.CPU in placements else "Has its GPU."


def _lost(seen: Assessment) -> str:
    fault = next(fault for fault in seen.faults if fault.cause is Cause.GPU_ACCESS_LOST)
    names = listed(fault.models) or "a model"
    if fault.remedy is Remedy.MOVE_BACK:
        return f"Has its GPU again, but {names} fell back to the CPU meanwhile."
    if not seen.container.engine.api:
        return "Lost its GPU. Work that already uses the GPU goes on, and new work will fail or run on the CPU."
    if seen.state is State.FALLBACK:
        return f"Lost its GPU, and {names} fell back to the CPU."
    return "Lost its GPU. The next model would load on the CPU."
