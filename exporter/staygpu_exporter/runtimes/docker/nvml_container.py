"""Runs the NVML child in a container of the sidecar's own image, so that the sidecar itself needs no GPU to start.

That container has no network, no mounts and no capabilities. Docker closes its input when the sidecar's connection
ends, however that happens. The child then exits, and Docker removes the container.
"""

import itertools
import json
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from staygpu_exporter.gpus.nvidia.child import COMMAND, Child
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.runtimes.docker.answers import Details, Summary
from staygpu_exporter.runtimes.docker.api import DockerApi, container_path, why_no_start
from staygpu_exporter.runtimes.docker.frames import Frames
from staygpu_exporter.runtimes.docker.selection import PREFLIGHT_LABEL, PROJECT, SERVICE
from staygpu_exporter.runtimes.docker.throwaway import throwaway

ENVIRONMENT = ("NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=utility")  # for NVIDIA's runtime
_ALL_BY_CDI = "nvidia.com/gpu=all"
_START_TIMEOUT = 60


def gpu_request(like: Container | None) -> dict[str, Any]:
    """The part of a HostConfig that asks for every card, in the way in which that container asks for its own."""
    if like and like.platform.name == "podman":
        return {"Devices": [{"PathOnHost": _ALL_BY_CDI, "PathInContainer": "", "CgroupPermissions": ""}]}
    if like and like.grant.by_cdi:
        return {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": [_ALL_BY_CDI]}]}
    driver, runtime = (like.grant.driver, like.grant.runtime) if like else (None, "")
    requests = [{"Driver": driver or "", "Count": -1, "Capabilities": [["gpu", "utility"]]}]
    if runtime:
        return {"Runtime": runtime, "DeviceRequests": [] if driver is None else requests}
    return {"DeviceRequests": requests}


class NvmlContainers:
    def __init__(self, api: DockerApi, own_id: str) -> None:
        self._api, self._own_id = api, own_id
        self._requests = [gpu_request(None)]
        self._starts, self._starting = itertools.count(), threading.Lock()

    def follow(self, watched: Sequence[Container]) -> bool:
        running_first = sorted(watched, key=lambda each: not each.running)
        requests = [gpu_request(each) for each in running_first if each.grant.gives_a_gpu] or self._requests
        is_new = any(request not in self._requests for request in requests)
        self._requests = [request for index, request in enumerate(requests) if request not in requests[:index]]
        return is_new

    def start(self) -> Child:
        """Where the watched containers ask in several ways, each start tries the next."""
        try:
            with self._starting:
                return self._start(self._requests[next(self._starts) % len(self._requests)])
        except (ForbiddenError, NotFoundError) as error:
            fix = "give staygpu the GPUs, with the `utility` capability"
            raise SourceError(f"staygpu has no GPU, and cannot start a container that has ({error}); {fix}") from error
        except SourceError as error:
            raise SourceError(f"no container with a GPU starts ({why_no_start(str(error))})") from error

    def _start(self, request: dict[str, Any]) -> Child:
        own, name = self._api.inspect(self._own_id), f"staygpu-nvml-{secrets.token_hex(4)}"
        self._remove_unstarted()
        self._api.call("POST", "/containers/create", {"name": name}, _definition(own, request), _START_TIMEOUT)
        child = _ChildContainer(self._api, name)
        try:
            child.start()
        except SourceError:
            child.end()
            raise
        return child

    def _remove_unstarted(self) -> None:
        """A sidecar that was killed between two calls has left one. A new one may be another's, about to start."""
        filters = json.dumps({"label": [f"{PREFLIGHT_LABEL}=nvml"], "status": ["created"]})
        for left in self._api.get("/containers/json", list[Summary], {"all": 1, "filters": filters}):
            if time.time() - left.created > _START_TIMEOUT:
                with suppress(SourceError):
                    self._api.call("DELETE", container_path(left.name))


def _definition(own: Details, request: dict[str, Any]) -> dict[str, Any]:
    host = own.host_config
    host_config = request | {
        "CapDrop": ["ALL"],
        "GroupAdd": host.group_add,
        "LogConfig": {"Type": "none"},
        "PidMode": "host" if host.pid_mode == "host" else "",  # NVML lists only the processes that it can see
        "ReadonlyRootfs": True,
        "SecurityOpt": host.security_opt,
        "UsernsMode": host.userns_mode,
    }
    return throwaway(own, COMMAND, ENVIRONMENT, host_config) | {
        # Compose labels the image that it builds, and would take this container for one of its own.
        "Labels": {PREFLIGHT_LABEL: "nvml", PROJECT: "", SERVICE: ""},
        "AttachStdin": True,
        "AttachStdout": True,
        "OpenStdin": True,
        "StdinOnce": True,
    }


class _ChildContainer:
    def __init__(self, api: DockerApi, name: str) -> None:
        self._api, self._name, self._frames = api, name, Frames(stamped=False)
        self._socket: socket.socket | None = None
        self._wrapper: object = None

    def start(self) -> None:
        self._socket, self._wrapper = self._api.attach(self._name)
        self._api.call("POST", container_path(self._name, "start"), timeout=_START_TIMEOUT)

    def ask(self, line: bytes, deadline: float) -> bytes:
        assert self._socket
        self._socket.settimeout(deadline)
        self._socket.sendall(line)
        while data := self._socket.recv(2**16):
            if answer := self._frames.feed(data):
                return answer
        raise ConnectionError

    def end(self) -> bool:
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        with suppress(SourceError):  # it fails where Docker's own removal has begun
            self._api.call("DELETE", container_path(self._name), {"force": 1}, timeout=3)
        try:
            return not self._api.inspect(self._name).state.running
        except SourceError as error:
            return isinstance(error, NotFoundError)
