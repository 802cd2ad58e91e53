"""Hands a message to the child process that runs Apprise."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from staygpu_exporter.model.value import Value, asdict

Kind = Literal["info", "success", "warning", "failure"]

_TIMEOUT = 30


class Message(Value):
    title: str
    body: str
    kind: Kind = "info"


@dataclass(frozen=True)
class Destination:
    name: str  # for people, such as "URL 2 (ntfy)"
    url: str = field(repr=False)  # a secret


class Failure(Value):
    reason: str
    is_final: bool = False  # another try would not help, and would repeat the message to the targets that took it
    is_unreachable: bool = False


def send(destination: Destination, message: Message | None) -> Failure | None:
    """Blocks. Without a message it only checks the URL."""
    request = {"url": destination.url, "parent": os.getpid(), "timeout": _TIMEOUT}
    request |= asdict(message) if message else {}
    command = [sys.executable, "-P", str(Path(__file__).with_name("apprise_child.py"))]
    try:
        done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, timeout=2 * _TIMEOUT)
        if done.returncode == -signal.SIGALRM:
            return Failure(f"it did not answer within {_TIMEOUT} seconds")
        return Failure(**failure) if (failure := json.loads(done.stdout)) else None
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return Failure("the process that sends it failed")
