"""A busy server's log: a recorded run with two loads and a loss, then a thousand access lines, over and over."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from tests.harness import LOGS

_RUN = (LOGS / "lab-0.9.0-llamacpp-lost.log").read_text()
_VARIES = re.compile(r'(--port \d|started in 0\.|free="2|memory\.available="\[)([\d.]+)')
_ROUTES = ('POST     "/api/chat"', 'POST     "/api/embed"', 'GET      "/api/tags"', 'GET      "/api/ps"')


@dataclass(frozen=True)
class Workload:
    path: Path
    context_errors: int
    loads: int
    requests: int


def write_log(path, megabytes):
    chance, rounds, requests = random.Random(1), 0, 0
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            lines = [_varied_run(chance), *(_access_line(chance) for _ in range(1000))]
            file.write(text := "".join(lines))
            rounds += 1
            requests += sum(text.count(f'"/api/{route}"') for route in ("chat", "embed", "generate"))
    return Workload(path, rounds * _RUN.count("device context 800"), rounds * 2, requests)


def _varied_run(chance):
    """As on a real server, each load has its own port, free memory and duration, so no cache can answer for those."""
    return _VARIES.sub(lambda found: found[1] + re.sub(r"\d", lambda _: chance.choice("123456789"), found[2]), _RUN)


def _access_line(chance):
    took = chance.choice([f"{chance.uniform(1, 30):.9f}s", f"{chance.uniform(1, 999):.6f}ms"])
    (route,) = chance.choices(_ROUTES, (5, 3, 1, 1))
    return f"[GIN] 2026/02/10 - 08:30:00 | 200 | {took:>13} |      172.18.0.{chance.randrange(2, 9)} | {route}\n"
