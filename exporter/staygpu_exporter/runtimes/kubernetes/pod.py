"""What a pod's description says about its containers, as Containers. No I/O."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from staygpu_exporter.engines.catalog import engine_named, engine_of, is_a_server, is_set_to_the_cpu, names_a_server
from staygpu_exporter.model.container import Container, Exit, RunId, is_a_death
from staygpu_exporter.model.grant import Platform
from staygpu_exporter.model.readings import Listing
from staygpu_exporter.model.value import Value
from staygpu_exporter.runtimes.labels import doubtful_value, opts_out
from staygpu_exporter.runtimes.ports import narrowed, possible_ports
from staygpu_exporter.text import plain, size_in, stamp_seconds

Object = Mapping[str, Any]


class PodSettings(Value):
    wanted: Sequence[str]
    api_urls: Mapping[str, str]
    marker: PurePath | None
    has_gpu: bool  # the sidecar requests none, so if it has one, the node grants GPUs by NVIDIA_VISIBLE_DEVICES
    listening: Callable[[], frozenset[int]] = frozenset  # the ports that are open in the pod


def read_pod(pod: Object, sidecar: PodSettings) -> Listing:
    specs = [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]
    status = pod.get("status", {})
    statuses = {s["name"]: s for s in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", []))}
    labels = pod["metadata"].get("labels", {})
    containers = {spec["name"]: _read(pod, spec, statuses.get(spec["name"], {}), sidecar) for spec in specs}

    if wanted := sidecar.wanted:
        names = [name for name in wanted if name in containers]
        unknown = ", ".join(plain(name) for name in wanted if name not in containers)
        missing = f"this pod has no container named {unknown}; check --container" if unknown else None
    else:
        servers = (spec for spec in pod["spec"]["containers"] if is_a_server(spec["image"], _command(spec)))
        names = [] if opts_out(labels) else [spec["name"] for spec in servers]
        missing = None if names else "no container of this pod serves from a known image; name one with --container"
    own, watched = containers.get("staygpu"), tuple(containers[name] for name in names)
    ids = {container.id: name for name, container in containers.items() if container.id}
    return Listing(watched=watched, names=ids, own=own, own_comes_back=own is not None, missing=missing)


def _command(spec: Object) -> str:
    return " ".join(["", *spec.get("command", []), *spec.get("args", [])])


def _environment(spec: Object) -> dict[str, str]:
    return {entry["name"]: entry.get("value", "") for entry in spec.get("env", [])}


def _read(pod: Object, spec: Object, status: Object, sidecar: PodSettings) -> Container:
    name, command, environment = spec["name"], _command(spec), _environment(spec)
    labels = pod["metadata"].get("labels", {})
    engine = engine_of(spec["image"], command)
    engine = engine if engine.is_known else engine_named(labels.get("staygpu.engine", ""))
    state = status.get("state", {})
    # While the kubelet backs off, the run that ended is found under the last state.
    ended = state.get("terminated") or ({} if "running" in state else status.get("lastState", {}).get("terminated", {}))
    container_id = (status.get("containerID") or ended.get("containerID") or "").rpartition("/")[2]
    resources = spec.get("resources", {})
    asks = any(key.startswith("nvidia.com/") for key in resources.get("limits", {})) or bool(resources.get("claims"))
    other_gpu = any(key.startswith(("amd.com/gpu", "gpu.intel.com/")) for key in resources.get("limits", {}))
    has_runtime = sidecar.has_gpu or "nvidia" in pod["spec"].get("runtimeClassName", "")
    by_variable = has_runtime and environment.get("NVIDIA_VISIBLE_DEVICES") not in ("void", "none")
    cpu_only = is_set_to_the_cpu(engine, command, environment)
    probe = spec.get("livenessProbe", {})
    noticed_within = probe.get("periodSeconds", 10) * (probe.get("failureThreshold", 3) + 1)
    noticed_within += probe.get("initialDelaySeconds", 0)
    ports = narrowed(possible_ports(engine.api, command, environment), sidecar.listening)
    urls = (url,) if ports and (url := sidecar.api_urls.get(name)) else tuple(f"http://127.0.0.1:{n}" for n in ports)
    last = (
        {} if pod["metadata"].get("deletionTimestamp") else ended or status.get("lastState", {}).get("terminated", {})
    )
    ended_at = (stamp_seconds(last.get("finishedAt") or "") or 0) + 0.999  # it is cut to the second
    return Container(
        name=name,
        run=RunId(f"{pod['metadata']['uid']}/{name}", container_id),
        running="running" in state,
        engine=engine,
        wants_gpu=(asks or (by_variable and not other_gpu)) and not cpu_only,
        id=container_id,
        other_gpu=other_gpu,
        cpu_only=cpu_only,
        started_at=stamp_seconds((state.get("running") or ended).get("startedAt") or "") or 0,
        stopped_at=None if "running" in state else stamp_seconds(ended.get("finishedAt") or "") or 0,
        exits=(Exit(ended_at, last["exitCode"]),) if is_a_death(last.get("exitCode", 0)) else (),
        memory_limit=_bytes_in(str(resources.get("limits", {}).get("memory", ""))),
        oom_killed_at=ended_at if last.get("reason") == "OOMKilled" else 0,
        own_network=not pod["spec"].get("hostNetwork"),
        api_urls=urls,
        api_port=ports[0] if ports else None,
        keep_alive=engine.api.keep_alive(environment) if engine.api else math.inf,
        most_models=engine.api.most_models(environment) if engine.api else 0,
        names_its_server=names_a_server(command if spec.get("command") else ""),
        mode=labels.get("staygpu.mode"),
        doubtful_label=doubtful_value(labels),
        unrestartable=_why_unrestartable(pod, spec, sidecar.marker),
        stops_within=noticed_within + pod["spec"].get("terminationGracePeriodSeconds", 30) + 15,
        platform=Platform(name="kubernetes"),
    )


def _bytes_in(quantity: str) -> int:
    """100Mi, 2G, or a plain number."""
    return size_in(f"{quantity.replace('k', 'K')}B") or 0


def _why_unrestartable(pod: Object, spec: Object, marker: PurePath | None) -> str | None:
    if pod["metadata"].get("deletionTimestamp"):
        return "its pod is being deleted"
    if pod["spec"].get("restartPolicy") == "Never":
        return "its pod has restartPolicy Never, so it would not start again"
    if marker is None:
        return "staygpu has no --restart-marker; add one in a volume that both containers mount"
    testers = [other["name"] for other in pod["spec"]["containers"] if _tests_for(other, marker)]
    if spec["name"] not in testers:
        return (
            f"it has no liveness probe that tests for the marker. Mount the marker's volume in it, and add "
            f'livenessProbe: {{exec: {{command: [sh, -c, "test ! -e {marker}"]}}}} and, so that it restarts once, '
            f'lifecycle: {{postStart: {{exec: {{command: [sh, -c, "rm -f {marker}"]}}}}}}'
        )
    return "another container tests for the same marker, and would restart too" if len(testers) > 1 else None


def _tests_for(spec: Object, marker: PurePath) -> bool:
    """The volume may be mounted at another path there."""
    return f"/{marker.name}" in " ".join(spec.get("livenessProbe", {}).get("exec", {}).get("command", []))
