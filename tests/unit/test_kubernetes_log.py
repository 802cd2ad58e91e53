"""The kubelet resumes a log only from so many seconds ago, however long the request took to reach it."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.runtimes.kubernetes import runtime
from staygpu_exporter.text import NANOSECONDS
from tests.loop.machine import HandedClock


@pytest.mark.parametrize(
    ("delay", "outcome"), [(0, nullcontext()), (15, nullcontext()), (90, pytest.raises(SourceError, match="took more"))]
)
def test_a_slow_api_server_loses_no_line_silently(monkeypatch, delay, outcome):
    def log(*_, since, **__):
        clock.sleep(delay)
        return [line] if clock.wall() - since <= written_at else []

    clock, kubernetes = HandedClock(), runtime.KubernetesRuntime([], {}, None)
    written_at, line = clock.wall(), f"{clock.stamp()} hello\n"
    clock.sleep(20)
    monkeypatch.setattr(runtime, "time", SimpleNamespace(time=clock.wall, time_ns=lambda: clock.wall() * NANOSECONDS))
    monkeypatch.setattr(kubernetes, "_client", SimpleNamespace(log=log))
    monkeypatch.setattr(kubernetes, "is_current", lambda _: True)
    with outcome:
        read = kubernetes.log(SimpleNamespace(name="ollama"), int(written_at * NANOSECONDS), follow=True)
        assert b"".join(read).decode() == line
