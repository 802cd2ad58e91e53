"""A Snapshot as Prometheus families. They are built fresh, so no dead series needs removing."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from staygpu_exporter.families import CONTAINER, counter, gauge, histogram
from staygpu_exporter.model.counts import Tokens
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_exporter.model.vocabulary import Placement, State

_GPU_READINGS = (
    ("gpu_memory_used_bytes", "VRAM in use.", "memory_used"),
    ("gpu_memory_free_bytes", "VRAM that is free.", "memory_free"),
    ("gpu_memory_total_bytes", "VRAM installed.", "memory_total"),
    ("gpu_utilization_ratio", "Share of the last sample period in which the GPU ran a kernel.", "utilization"),
    ("gpu_temperature_celsius", "Temperature of the GPU.", "temperature"),
    ("gpu_power_watts", "Power that the card draws.", "power"),
)
_OF_A_LOADED_MODEL = (Placement.GPU, Placement.PARTIAL, Placement.CPU, Placement.UNKNOWN)


def families(snapshot: Snapshot) -> Iterator[Metric]:
    yield from _sidecar(snapshot)
    yield from _gpus(snapshot)
    yield from _containers(snapshot)
    yield from _models(snapshot)
    yield from _counts(snapshot)


def _sidecar(snapshot: Snapshot) -> Iterator[Metric]:
    sources = {"nvml": snapshot.host, "runtime": snapshot.listing}
    yield gauge(
        "source_up",
        "1 if the source answers.",
        ["source"],
        (([name], not answer.problem) for name, answer in sources.items() if answer),
    )
    watched = len(snapshot.assessments) if snapshot.listing else None
    yield gauge("watched_containers", "Containers that are watched.", [], [([], watched)])
    yield gauge(
        "snapshot_timestamp_seconds", "When these readings were put together.", [], [([], snapshot.wall(snapshot.at))]
    )


def _gpus(snapshot: Snapshot) -> Iterator[Metric]:
    gpus = snapshot.host.gpus if snapshot.host else ()
    yield gauge(
        "gpu_info",
        "Names a GPU. Always 1.",
        ["uuid", "index", "name", "driver"],
        (([gpu.uuid, str(gpu.index), gpu.name, gpu.driver], 1) for gpu in gpus),
    )
    for name, meaning, reading in _GPU_READINGS:
        yield gauge(name, meaning, ["uuid"], (([gpu.uuid], getattr(gpu, reading)) for gpu in gpus))
    yield counter(
        "gpu_xid_errors_total",
        "Xid errors that the driver reported.",
        ["uuid", "xid"],
        (([uuid, str(xid)], count) for (uuid, xid), count in snapshot.xids.items()),
    )
    yield gauge(
        "container_gpu_memory_bytes",
        "VRAM that a container holds, watched or not. (host) stands for processes outside containers.",
        [CONTAINER, "uuid"],
        snapshot.holders.items(),
    )


def _containers(snapshot: Snapshot) -> Iterator[Metric]:
    ready = {seen.container.name: seen for seen in snapshot.assessments if seen.container.name in snapshot.counts}
    yield gauge(
        "container_state",
        "1 for the container's present state, and 0 for the rest.",
        [CONTAINER, "state"],
        (([name, state], seen.state is state) for name, seen in ready.items() for state in State),
    )
    yield gauge(
        "container_gpu_accessible",
        "1 if the probe opened the GPU in the container, and 0 if that was not permitted.",
        [CONTAINER],
        (([name], seen.probe.opens) for name, seen in ready.items() if seen.probe),
    )
    yield gauge(
        "container_source_up",
        "1 if this source of evidence about the container works.",
        [CONTAINER, "source"],
        (([name, source], not problem) for name, seen in ready.items() for source, problem in seen.sources.items()),
    )
    yield gauge(
        "fault_active",
        "1 while the container has a fault with this cause.",
        [CONTAINER, "cause"],
        (([name, cause], cause in seen.causes) for name, seen in ready.items() for cause in Cause),
    )


def _models(snapshot: Snapshot) -> Iterator[Metric]:
    models = {(seen.container.name, model.name): model for seen in snapshot.assessments for model in seen.models}
    yield gauge(
        "model_placement",
        "1 for where a loaded model really runs, and 0 for the rest.",
        [CONTAINER, "model", "placement"],
        (([*key, place], model.placement is place) for key, model in models.items() for place in _OF_A_LOADED_MODEL),
    )
    yield gauge(
        "model_gpu_layers_ratio",
        "Share of the model's layers that really are on a GPU.",
        [CONTAINER, "model"],
        ((key, model.gpu_layers_ratio) for key, model in models.items()),
    )
    yield gauge(
        "model_gpu_memory_bytes",
        "VRAM that the model's runner holds.",
        [CONTAINER, "model"],
        ((key, model.vram) for key, model in models.items()),
    )
    yield gauge(
        "model_fault_active",
        "1 for a loaded model that a fault with this cause slows.",
        [CONTAINER, "model", "cause"],
        (
            ([seen.container.name, name, fault.cause], 1)
            for seen in snapshot.assessments
            for fault in seen.faults
            for name in set(fault.models)
        ),
    )
    yield gauge(
        "model_reported_gpu_memory_ratio",
        "Share of the model that the server claims is in VRAM.",
        [CONTAINER, "model"],
        ((key, model.claimed_gpu_ratio) for key, model in models.items()),
    )


def _counts(snapshot: Snapshot) -> Iterator[Metric]:
    counted = snapshot.counts.items()
    yield counter(
        "cuda_context_errors_total",
        "Times that the log said 'failed to get device context'.",
        [CONTAINER, "code"],
        (([name, code], count) for name, counts in counted for code, count in counts.context_errors.items()),
    )
    yield counter(
        "cuda_init_failures_total",
        "Times that the log said 'failed to initialize CUDA'.",
        [CONTAINER],
        (([name], counts.init_failures) for name, counts in counted),
    )
    yield counter(
        "faults_total",
        "Incidents, by cause.",
        [CONTAINER, "cause"],
        (([name, cause], counts.faults[cause]) for name, counts in counted for cause in Cause),
    )
    yield counter(
        "model_loads_total",
        "Model loads, by where the log put the model.",
        [CONTAINER, "placement"],
        (([name, place], counts.loads[place]) for name, counts in counted for place in Placement),
    )
    yield histogram(
        "request_duration_seconds",
        "Duration of inference requests, from Ollama's access log.",
        ((name, counts.requests) for name, counts in counted),
    )
    yield counter(
        "requests_on_cpu_total",
        "Inference requests that only a model on the CPU, though meant for the GPU, can have answered.",
        [CONTAINER],
        (([name], counts.requests_on_cpu) for name, counts in counted),
    )
    yield from _speed({name: counts.prompt for name, counts in counted}, "prompt_tokens", "prompt_seconds", "read")
    yield from _speed(
        {name: counts.generated for name, counts in counted}, "generated_tokens", "generation_seconds", "wrote"
    )


def _speed(tokens: Mapping[str, Tokens | None], count: str, seconds: str, verb: str) -> Iterator[Metric]:
    known = [([name], each) for name, each in tokens.items() if each]
    yield counter(
        f"{count}_total", f"Tokens that the server {verb}.", [CONTAINER], ((key, each.count) for key, each in known)
    )
    yield counter(
        f"{seconds}_total", f"Time in which it {verb} them.", [CONTAINER], ((key, each.seconds) for key, each in known)
    )
