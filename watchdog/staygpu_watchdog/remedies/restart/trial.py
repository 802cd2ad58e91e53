"""A throwaway container that starts as the server would, to learn whether the server would come back.

It has the server's image, user, devices, privileges, cgroup parent and mounts. It joins no network or namespace, has
none of its ports, aliases or labels, and mounts everything read-only. Docker refuses a missing source of such a mount,
where `-v` would create it on the host.
"""

import posixpath
import re
import secrets
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from staygpu_exporter.engines.catalog import scanner
from staygpu_exporter.gpus.nvidia.probe import probe_script, read_probe
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.model.facts import GpuDiscovered
from staygpu_exporter.model.readings import Access
from staygpu_exporter.runtimes.docker.answers import Details
from staygpu_exporter.runtimes.docker.api import DockerApi, container_path, why_no_start
from staygpu_exporter.runtimes.docker.container import grant_of
from staygpu_exporter.runtimes.docker.selection import PREFLIGHT_LABEL
from staygpu_exporter.runtimes.docker.throwaway import throwaway
from staygpu_exporter.text import plain
from staygpu_watchdog.policy.decision import DRIVER_UPGRADED, Preflight
from staygpu_watchdog.remedies.restart.restarter import TRIAL_PREFIX

START_TIMEOUT = 60
_DISCOVERY_TIMEOUT = 150
_COPIED = (
    "CapAdd", "CapDrop", "CgroupParent", "CgroupnsMode", "CpusetCpus", "CpusetMems", "DeviceCgroupRules",
    "DeviceRequests", "Devices", "GroupAdd", "Privileged", "Runtime", "SecurityOpt", "Ulimits", "UsernsMode",
)  # fmt: skip
_LOCAL_LOGS = ("", "none", "json-file", "local", "journald", "k8s-file", "passthrough")
_NEEDED_FILE = re.compile(r"[\w./@+-]+\.(?:sh|py|js|gguf)(?![\w.])")
_DENIED_FROM_THE_START = (
    "a new container is denied the GPU too, from its first second. Look for `no-cgroups = true` in "
    "/etc/nvidia-container-runtime/config.toml, or for a device rule around Docker, such as an LXC container's"
)


class _NoAnswerError(SourceError):
    """The trial shows nothing, for better or worse."""


def try_starting(api: DockerApi, details: Details, *, had_nodes: bool) -> Preflight:
    files = "".join(f"[ -e {path} ] || echo missing {path}; " for path in map(shlex.quote, _needed_files(details)))
    try:
        env = [entry for entry in details.config.env if entry.startswith(("NVIDIA_", "PATH="))]
        with trial(api, details, ["sh", "-c", "sleep 30"], env) as name:
            try:
                output = api.execute(name, files + probe_script(every_node=True), 25)
            except SourceError as error:
                return Preflight(None, f"the probe did not run in a trial container: {error}")
    except ForbiddenError:
        raise
    except _NoAnswerError as error:
        return Preflight(None, str(error))
    except SourceError as error:
        return Preflight(False, _why_it_did_not_start(str(error)))

    probe = read_probe(output, 0, grant_of(details).user_mounts)
    if missing := re.search(r"^missing (.*)", output, re.MULTILINE):
        return Preflight(False, f"its command needs {plain(missing[1])}, which is gone")
    if probe.access is Access.OPEN:
        return Preflight(True, "a trial container opened the GPU")
    if probe.has_no_nodes and not had_nodes:
        return Preflight(True, "a trial container started")
    why = _DENIED_FROM_THE_START if probe.access is Access.DENIED else f"in a trial container, {probe.detail}"
    return Preflight(False, why)


def try_discovery(api: DockerApi, details: Details, engine: Engine) -> Preflight:
    """Starts the server itself, so that its own filters decide whether the card counts."""
    assert engine.discovery_script
    try:
        with trial(api, details, ["sh", "-c", f"sleep {_DISCOVERY_TIMEOUT}"], details.config.env) as name:
            try:
                output = api.execute(name, engine.discovery_script, _DISCOVERY_TIMEOUT)
            except SourceError as error:
                return Preflight(None, f"the server did not run in a trial container: {error}")
    except (ForbiddenError, _NoAnswerError) as error:
        return Preflight(None, str(error))
    except SourceError as error:
        return Preflight(False, _why_it_did_not_start(str(error)))
    if any(isinstance(entry.fact, GpuDiscovered) for entry in scanner(engine).scan(output)):
        return Preflight(True, "a trial of the same server found the card")
    return Preflight(False, "a trial of the same server finds no card either")


@contextmanager
def trial(api: DockerApi, details: Details, command: Sequence[str], env: Sequence[str]) -> Iterator[str]:
    """Gives its name while it runs. The command must end by itself, in case the sidecar is not there to remove it."""
    name = TRIAL_PREFIX + secrets.token_hex(4)
    try:
        api.call("POST", "/containers/create", {"name": name}, _request(details, command, env), START_TIMEOUT)
    except NotFoundError as error:
        raise _NoAnswerError(f"no trial container can be made: {error}") from error
    try:
        try:
            api.call("POST", container_path(name, "start"), timeout=START_TIMEOUT)
        except SourceError as error:
            if "executable file not found" in str(error):
                raise _NoAnswerError("its image has no `sh`") from error
            raise
        yield name
    finally:
        remove_trial(api, name)


def remove_trial(api: DockerApi, name: str) -> None:
    with suppress(SourceError):
        api.call("DELETE", container_path(name), {"force": 1, "v": 1})  # a volume that is mounted by its name is kept


def _request(details: Details, command: Sequence[str], env: Sequence[str]) -> dict[str, Any]:
    host = details.host_config
    copied = {key: value for key, value in msgspec.to_builtins(host).items() if key in _COPIED}
    mounts = [
        {"Type": mount.type, "Target": mount.destination, "ReadOnly": True, "Source": mount.source}
        | ({"Source": mount.name, "VolumeOptions": {"NoCopy": True}} if mount.type == "volume" else {})
        for mount in details.mounts
        if mount.type in ("bind", "volume")
    ]
    # A remote log driver that cannot connect stops a start. The trial itself prints nothing.
    log_config = {"Type": "none"} if host.log_config.type in _LOCAL_LOGS else msgspec.to_builtins(host.log_config)
    sysctls = {key: value for key, value in host.sysctls.items() if not key.startswith("net.")}
    host_config = copied | {"Mounts": mounts, "Sysctls": sysctls, "LogConfig": log_config}
    own = {"Labels": {PREFLIGHT_LABEL: "true"}, "NetworkDisabled": True}
    return throwaway(details, command, env, host_config) | own


def _needed_files(details: Details) -> list[str]:
    """The program, scripts and models that its command takes from a mount. Files of the image cannot have gone."""
    named = [*([details.path] if "/" in details.path else []), *_NEEDED_FILE.findall(" ".join(details.args)[:4096])]
    paths = (posixpath.normpath(posixpath.join(details.config.working_dir or "/", path)) for path in named)
    mounted = tuple(f"{mount.destination.rstrip('/')}/" for mount in details.mounts if mount.type in ("bind", "volume"))
    return [path for path in paths if path.startswith(mounted)]


def _why_it_did_not_start(error: str) -> str:
    if "version mismatch" in error:
        return DRIVER_UPGRADED
    if source := re.search(r"bind source path does not exist: (.*)", error):
        return f"the source of one of its mounts, {source[1]}, is gone"
    return f"a trial container did not start ({why_no_start(error)})"
