"""A Snapshot as Prometheus samples. They are made anew for each scrape, so no dead series needs removing."""

from collections.abc import Iterator

from staygpu_exporter.families import CONTAINER, Sample, Table
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.hint import HintKind, ReloadReason
from staygpu_exporter.model.readings import THROTTLE_BITS
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.vocabulary import Placement, State

_MODEL = (CONTAINER, "model")
METRICS: Table = {
    "source_up": ("1 if the source answers.", "source"),
    "watched_containers": ("Containers that are watched.",),
    "snapshot_timestamp_seconds": ("When these readings were put together.",),
    "gpu_info": ("Names a GPU. Always 1.", "uuid", "index", "name", "driver"),
    "gpu_memory_used_bytes": ("VRAM in use.", "uuid"),
    "gpu_memory_free_bytes": ("VRAM that is free.", "uuid"),
    "gpu_memory_total_bytes": ("VRAM installed.", "uuid"),
    "gpu_utilization_ratio": ("Share of the last sample period in which the GPU ran a kernel.", "uuid"),
    "gpu_temperature_celsius": ("Temperature of the GPU.", "uuid"),
    "gpu_power_watts": ("Power that the card draws.", "uuid"),
    "gpu_throttled": ("1 while this slows the card under load.", "uuid", "reason"),
    "gpu_xid_errors_total": ("Xid errors that the driver reported.", "uuid", "xid"),
    "host_fault_active": ("1 while NVML shows this fault of the driver or of a card.", "cause"),
    "container_gpu_memory_bytes": ("VRAM that any container holds. (host) is all outside them.", CONTAINER, "uuid"),
    "container_state": ("1 for the container's present state, and 0 for the rest.", CONTAINER, "state"),
    "container_gpu_accessible": ("1 if the probe opened the GPU, and 0 if that was not permitted.", CONTAINER),
    "container_source_up": ("1 if this source of evidence about the container works.", CONTAINER, "source"),
    "fault_active": ("1 while the container has a fault with this cause.", CONTAINER, "cause"),
    "model_placement": ("1 for where a loaded model really runs, and 0 for the rest.", *_MODEL, "placement"),
    "model_gpu_layers_ratio": ("Share of the model's layers that really are on a GPU.", *_MODEL),
    "model_gpu_memory_bytes": ("VRAM that the model's runner holds.", *_MODEL),
    "model_fault_active": ("1 for a loaded model that a fault with this cause slows.", *_MODEL, "cause"),
    "model_reported_gpu_memory_ratio": ("Share of the model that the server claims is in VRAM.", *_MODEL),
    "cuda_context_errors_total": ("Times that the log said 'failed to get device context'.", CONTAINER, "code"),
    "cuda_init_failures_total": ("Times that the log said 'failed to initialize CUDA'.", CONTAINER),
    "faults_total": ("Incidents, by cause.", CONTAINER, "cause"),
    "container_exits_total": ("Times that the container ended though nobody asked it to.", CONTAINER),
    "model_loads_total": ("Model loads, by where the log put the model.", CONTAINER, "placement"),
    "model_reloads_total": ("Loads of a model that had been loaded before, by why it had left.", CONTAINER, "reason"),
    "model_load_seconds_total": ("Time in which the server loaded models.", CONTAINER),
    "prompts_truncated_total": ("Prompts that the server cut to fit the context.", CONTAINER),
    "hint_active": ("1 while the container has this hint.", CONTAINER, "hint"),
    "request_duration_seconds": ("Duration of inference requests, from Ollama's access log.", CONTAINER),
    "requests_on_cpu_total": ("Requests that only a model which missed the GPU can have answered.", CONTAINER),
    "prompt_tokens_total": ("Tokens that the server read.", CONTAINER),
    "prompt_seconds_total": ("Time in which it read them.", CONTAINER),
    "generated_tokens_total": ("Tokens that the server wrote.", CONTAINER),
    "generation_seconds_total": ("Time in which it wrote them.", CONTAINER),
}


def samples(snapshot: Snapshot) -> Iterator[Sample]:
    yield from (("source_up", (name,), not problem) for name, problem in snapshot.sources.items())
    yield "watched_containers", (), len(snapshot.assessments) if snapshot.listing else None
    yield "snapshot_timestamp_seconds", (), snapshot.wall(snapshot.at)
    for gpu in snapshot.host.gpus if snapshot.host else ():
        yield "gpu_info", (gpu.uuid, str(gpu.index), gpu.name, gpu.driver), 1
        yield "gpu_memory_used_bytes", (gpu.uuid,), gpu.memory_used
        yield "gpu_memory_free_bytes", (gpu.uuid,), gpu.memory_free
        yield "gpu_memory_total_bytes", (gpu.uuid,), gpu.memory_total
        yield "gpu_utilization_ratio", (gpu.uuid,), gpu.utilization
        yield "gpu_temperature_celsius", (gpu.uuid,), gpu.temperature
        yield "gpu_power_watts", (gpu.uuid,), gpu.power
        if (reasons := gpu.throttled_by) is not None:
            yield from (("gpu_throttled", (gpu.uuid, reason), reason in reasons) for reason in THROTTLE_BITS)
    yield from (("gpu_xid_errors_total", (uuid, str(xid)), count) for (uuid, xid), count in snapshot.xids.items())
    for cause in (Cause.DRIVER_FAULT, Cause.DRIVER_MISMATCH) if snapshot.host else ():
        yield "host_fault_active", (cause,), cause in snapshot.host_faults
    yield from (("container_gpu_memory_bytes", holder, size) for holder, size in snapshot.holders.items())
    for seen in snapshot.assessments:
        if counts := snapshot.counts.get(seen.container.name):
            yield from _of_a_container(seen.container.name, seen)
            yield from _counted(seen.container.name, counts)


def _of_a_container(name: str, seen: Assessment) -> Iterator[Sample]:
    yield from (("container_state", (name, state), seen.state is state) for state in State)
    yield "container_gpu_accessible", (name,), seen.probe.opens if seen.probe else None
    yield from (("container_source_up", (name, source), not problem) for source, problem in seen.sources.items())
    yield from (("fault_active", (name, cause), cause in seen.causes) for cause in Cause)
    yield from (("hint_active", (name, kind), any(each.hint is kind for each in seen.hints)) for kind in HintKind)
    for key, model in {(name, model.name): model for model in seen.models}.items():
        for place in (Placement.GPU, Placement.PARTIAL, Placement.CPU, Placement.UNKNOWN):
            yield "model_placement", (*key, place), model.placement is place
        yield "model_gpu_layers_ratio", key, model.gpu_layers_ratio
        yield "model_gpu_memory_bytes", key, model.vram
        yield "model_reported_gpu_memory_ratio", key, model.claimed_gpu_ratio
    for fault in seen.faults:
        yield from (("model_fault_active", (name, model, fault.cause), 1) for model in set(fault.models))


def _counted(name: str, counts: Counts) -> Iterator[Sample]:
    yield from (("cuda_context_errors_total", (name, code), count) for code, count in counts.context_errors.items())
    yield "cuda_init_failures_total", (name,), counts.init_failures
    yield from (("faults_total", (name, cause), counts.faults[cause]) for cause in Cause)
    yield "container_exits_total", (name,), counts.exits
    yield from (("model_loads_total", (name, place), counts.loads[place]) for place in Placement)
    yield from (("model_reloads_total", (name, reason), counts.reloads[reason]) for reason in ReloadReason)
    yield "model_load_seconds_total", (name,), counts.load_seconds
    yield "prompts_truncated_total", (name,), counts.prompts_cut
    yield "request_duration_seconds", (name,), counts.requests
    yield "requests_on_cpu_total", (name,), counts.requests_on_cpu
    if counts.prompt:
        yield "prompt_tokens_total", (name,), counts.prompt.count
        yield "prompt_seconds_total", (name,), counts.prompt.seconds
    if counts.generated:
        yield "generated_tokens_total", (name,), counts.generated.count
        yield "generation_seconds_total", (name,), counts.generated.seconds
