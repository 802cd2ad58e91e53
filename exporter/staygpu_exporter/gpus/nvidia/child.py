"""Where the NVML child runs: as a process of the sidecar's, unless the runtime starts it in a container."""

import select
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from staygpu_exporter.model.container import Container

COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("nvml_child.py")))


class Child(Protocol):
    def ask(self, line: bytes, deadline: float) -> bytes:
        """Its line in answer. Raises TimeoutError, or another OSError."""

    def end(self) -> bool:
        """Whether it is gone. One that is inside the driver may not die."""


class ChildContainers(Protocol):
    def follow(self, watched: Sequence[Container]) -> bool:
        """Learns from them how to ask for the GPU. Returns whether that has changed."""

    def start(self) -> Child:
        """Raises SourceError."""


class ChildProcess:
    def __init__(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)

    def ask(self, line: bytes, deadline: float) -> bytes:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin
        assert stdout
        stdin.write(line)
        stdin.flush()
        if not select.select([stdout], [], [], deadline)[0]:
            raise TimeoutError
        return stdout.readline()

    def end(self) -> bool:
        self._process.kill()
        with suppress(OSError, ValueError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=1)
        return self._process.poll() is not None
