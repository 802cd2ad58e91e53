"""Kubernetes as a Runtime, for a sidecar in the server's own pod."""

import math
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import lightkube
from lightkube.resources.core_v1 import Pod

from staygpu_exporter.host.processes import read_interfaces
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.model.readings import Listing, Reading, Usage
from staygpu_exporter.runtimes.kubernetes.pod import PodSettings, read_pod
from staygpu_exporter.runtimes.ports import listening_ports
from staygpu_exporter.text import NANOSECONDS, plain, stamp_ns

_TIMEOUT = 10.0
_LOG_OVERLAP = 60  # seconds
_BATCH_LINES = 2000
_CPU_TICKS = re.compile(r"^(\d+) \(.*\) \S(?: -?\d+){10} (\d+) (\d+) ", re.MULTILINE)


class KubernetesRuntime:
    def __init__(self, wanted: Sequence[str], api_urls: Mapping[str, str], marker: Path | None) -> None:
        has_gpu = Path("/dev/nvidiactl").exists()
        self._sidecar = PodSettings(wanted, api_urls, marker, has_gpu, lambda: listening_ports("self"))
        self._pod = os.environ.get("POD_NAME") or socket.gethostname()
        self._client: lightkube.Client | None = None

    def containers(self) -> Listing:
        with self._calling("`get` on pods") as client:
            pod = client.get(Pod, self._pod).to_dict()
        return read_pod(pod, self._sidecar)

    def changes(self) -> Iterator[Reading]:
        """Watching the pod would need a wider Role, and the end of the log shows a restart just as early."""
        return iter(())

    def is_current(self, container: Container) -> bool:
        return any(other.run == container.run and other.running for other in self.containers().watched)

    def log(self, container: Container, since: int, *, follow: bool) -> Iterator[bytes]:
        asked_at = time.time()
        seconds = max(math.ceil(asked_at - since / NANOSECONDS), 0) + _LOG_OVERLAP if since else None
        with self._calling("`get` on pods/log") as client:
            lines = client.log(self._pod, container=container.name, follow=follow, since=seconds, timestamps=True)
            # The kubelet counts those seconds back from when the request reaches it, so a late one would skip lines.
            if since and time.time() - asked_at > _LOG_OVERLAP:
                raise SourceError(f"the Kubernetes API took more than {_LOG_OVERLAP} seconds to open the log")
            if not self.is_current(container):
                raise NotFoundError("that run has ended")
            yield b""
            batch = []
            for line in lines:
                # The client also breaks lines at characters that a client of the server can send, such as CR.
                batch.append(line if (stamp_ns(line) or 0) <= time.time_ns() else f" {line}")
                if follow or len(batch) == _BATCH_LINES:
                    yield "".join(batch).encode(errors="replace")
                    batch.clear()
            yield "".join(batch).encode(errors="replace")

    def execute(self, container: Container, script: str, timeout: float = _TIMEOUT) -> str:
        with self._calling("`get` and `create` on pods/exec") as client:
            command = ["sh", "-c", script]
            result = client.exec(
                self._pod, container=container.name, command=command, stdout=True, stderr=True, timeout=timeout
            )
        return f"{result.stderr!s}{result.stdout!s}"

    def usage(self, container: Container) -> Usage:
        output = self.execute(container, "cat /proc/[0-9]*/stat /proc/net/dev")
        cpu = {int(pid): (int(user) + int(system)) / 100 for pid, user, system in _CPU_TICKS.findall(output)}
        if not cpu:
            raise SourceError("its /proc cannot be read; set shareProcessNamespace on the pod")
        return Usage(cpu, *read_interfaces(output))

    @contextmanager
    def _calling(self, permission: str) -> Iterator[lightkube.Client]:
        try:
            self._client = self._client or lightkube.Client(lightkube.KubeConfig.from_env(), trust_env=False)
            yield self._client
        except SourceError:
            raise
        except lightkube.ConfigError as error:
            raise SourceError("the pod has no service account token; set automountServiceAccountToken") from error
        except Exception as error:  # the client's HTTP and WebSocket layers share no base class
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status == 403:
                raise ForbiddenError(f"the pod's service account needs {permission}; add it to the Role") from error
            raise SourceError(f"the Kubernetes API failed: {plain(error) or type(error).__name__}") from error
