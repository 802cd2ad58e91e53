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

_READ_UPSTREAM = (
    "The reason is in the lines of that upstream server, which llama-swap keeps apart. Read them on its page, or set "
    "`logToStdout: both` in its configuration and ask again."
)


def _exited(model: str, status: str) -> facts.Fact:
    detail = f"The upstream server of {plain(model, 100)} exited with status {status}."
    return facts.GpuError(Cause.RUNNER_CRASH, cure=_READ_UPSTREAM, detail=detail)


_RULES: tuple[Rule, ...] = (
    Line(r"llama-swap listening on", facts.ServerStarted, "llama-swap listening on http://0.0.0.0:8080"),
    # A swap ends a child by a signal, which gives no status.
    Line(r"<([^<>\n]{1,100})> ExitError >> exit status (\d{1,10})", _exited, "<coder> ExitError >> exit status 1,"),
)


def _loaded_models(call: Call, _notes: dict[str, Any]) -> list[Served]:
    """No other route is asked: GET /unload unloads every model, and /upstream/ loads one."""
    return [
        Served(name=each["model"], key=read_arguments(" ".join(each.get("cmd", "").split())).model, busy=is_starting)
        for each in call("/running")["running"] or ()
        if (is_starting := each["state"] == "starting") or each["state"] == "ready"
    ]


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
