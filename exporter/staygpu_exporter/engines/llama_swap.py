"""llama-swap, which starts a server for each model on demand. Its children's lines are not in its log by default."""

import re
from collections.abc import Mapping
from typing import Any

from staygpu_exporter.engines.ggml.arguments import option, read_arguments, read_runner
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Api, Call, Engine, Served
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.rules import Line, Rule
from staygpu_exporter.text import plain

_CHILD = r"<([^<>\n]{1,100})>"
_READ_UPSTREAM = (
    "The reason is in the lines of that upstream server, which llama-swap keeps apart. Read them on its page, or set "
    "`logToStdout: both` in its configuration and ask again."
)


def _exited(model: str, status: str = "") -> facts.Fact:
    detail = f"The upstream server of {plain(model, 100)} exited {f'with status {status}' if status else 'unasked'}."
    return facts.GpuError(Cause.RUNNER_CRASH, cure=_READ_UPSTREAM, detail=detail)


_RULES: tuple[Rule, ...] = (
    Line(r"llama-swap listening on", facts.ServerStarted, "llama-swap listening on http://0.0.0.0:8080"),
    Line(r'Request \S{1,60} "POST /', lambda: facts.RequestSeen(ended=True), '[INFO] Request 10.0.0.4 "POST /v1/x'),
    # A swap ends a child by a signal, which gives no status or, through a wrapper, one of these three.
    Line(rf"{_CHILD} ExitError >> exit status (?!130|137|143)(\d{{1,10}})", _exited, "<a> ExitError >> exit status 1,"),
    Line(f"{_CHILD} process exited but not StateStopping", _exited, "<a> process exited but not StateStopping"),
)


def _loaded_models(call: Call, _notes: dict[str, Any]) -> list[Served]:
    """No other route is asked: GET /unload unloads every model, and /upstream/ loads one."""
    return [_served(each) for each in call("/running")["running"] or () if each["state"] in ("starting", "ready")]


def _served(child: dict[str, str]) -> Served:
    key, is_starting = read_arguments(" ".join(child.get("cmd", "").split())).model, child["state"] == "starting"
    return Served(name=child["model"], key=key, busy=is_starting, loading=is_starting)


def _port(command: str, _environment: Mapping[str, str]) -> int:
    port = re.search(r":(\d{1,5})$", option(command, "--listen", "-listen") or "")
    return int(port[1]) if port else 8080


ENGINE = Engine(
    name="llama-swap",
    image="llama-swap",
    program="llama-swap",
    rules=_RULES,
    runs_llama_cpp=True,
    api=Api(port=_port, loaded_models=_loaded_models),
    runner=read_runner,
    restarts_only_by_label=True,
)
