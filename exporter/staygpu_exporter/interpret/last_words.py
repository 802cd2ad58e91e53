"""What a server's last lines say about its end."""

import re

from staygpu_exporter.engines.catalog import scanner
from staygpu_exporter.interpret.server_log import ServerLog
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.fault import Fault
from staygpu_exporter.text import plain, stamp_seconds

_LAST_SECONDS = 5
_COMPLAINT = re.compile(r"(?i)error\b(?!=)|panic|fatal")


def last_words(log: str, engine: Engine, exit_at: float) -> tuple[Fault | None, str]:
    """The last fault that they show, and the last that reads as a complaint. Each line starts with its time."""
    lines = [line for line in log.split("\n") if (stamp_seconds(line) or exit_at + 1) <= exit_at]
    server, events = ServerLog(engine), []
    for entry in scanner(engine).scan("\n".join([*lines, ""])):
        found = server.read(entry)
        events += found if (entry.at or 0) >= exit_at - _LAST_SECONDS else []
    faults = [event for event in (*events, *server.end()) if isinstance(event, Fault)]
    recent = (line for line in reversed(lines) if (stamp_seconds(line) or 0) >= exit_at - _LAST_SECONDS)
    complaint = next(filter(_COMPLAINT.search, recent), "")
    return faults[-1] if faults else None, plain(complaint.partition(" ")[2], 200)
