"""From events to states and counts, with the time handed in."""

import pickle
from types import SimpleNamespace

import pytest

from staygpu_exporter.assess.view import Surroundings
from staygpu_exporter.checkpoint import Counted
from staygpu_exporter.engines.catalog import engine_named, scanner
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.engine import Engine, Served
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.readings import (
    Access,
    ApiReading,
    Cursor,
    HostReading,
    LogReading,
    LogStatus,
    Probe,
    ProbeReading,
    Runner,
)
from staygpu_exporter.observe.observations import WatchSettings
from staygpu_exporter.watch import Watch
from tests.harness import LOGS

NOW = 1_800_000_000
BOX = Container(name="box", run=RunId("id", "1"), running=True, engine=engine_named("ollama"), wants_gpu=True, id="id")
ANSWERED = HostReading(at=NOW)
TOO_SMALL = (LOGS / "lab-0.9.0-llamacpp-card-too-small.log").read_text()


def tracking(log="", access=Access.OPEN, counted=None):
    """The log's lines are a year old."""
    watch = Watch(BOX, WatchSettings(), counted or Counted(("", "")), SimpleNamespace(now=lambda: NOW, skew=lambda: 0))
    stamped = "".join(f"2026-01-05T10:00:00Z {line}\n" for line in log.splitlines())
    watch.apply(LogReading(BOX.run, tuple(scanner().scan(stamped)), Cursor(1)))
    watch.apply(LogStatus(BOX.run))
    watch.apply(ProbeReading(BOX.run, Probe(access, at=NOW)))
    return watch


def apply_at(now, watch, reading):
    watch._clock.now = lambda: now
    watch.apply(reading)


def serve(watch, *models, at=NOW):
    apply_at(at, watch, ApiReading(BOX.run, at, models))


def state_at(watch, later, *models):
    apply_at(NOW + later, watch, ProbeReading(BOX.run, Probe(Access.OPEN, at=NOW + later)))
    serve(watch, *models, at=NOW + later)
    return watch.assess(Surroundings(host=ANSWERED), NOW + later).state


def test_an_old_fault_lasts_while_its_model_is_loaded_and_15_minutes_more():
    watch = tracking(TOO_SMALL)
    tiny = Served(name="tiny", key=next(iter(watch.observed.log.server.run.loads)))
    assert state_at(watch, 0, tiny) == "degraded"
    assert state_at(watch, 899) == "degraded"
    assert state_at(watch, 901) == "ok"


@pytest.mark.parametrize(
    ("access", "claim", "came_after_the_probe", "state"),
    [
        (Access.OPEN, 0, False, "unknown"),
        (Access.OPEN, 1, False, "fallback"),
        (Access.DENIED, 0, False, "at_risk"),
        (Access.DENIED, 0, True, "fallback"),
        (Access.DENIED, 1, False, "fallback"),
    ],
)
def test_without_its_load_lines_a_model_on_the_cpu_may_be_there_by_request(access, claim, came_after_the_probe, state):
    watch, started_at = tracking(access=access), NOW + 1 if came_after_the_probe else NOW - 100
    serve(watch, Served(name="tiny", key="key", claimed_gpu_ratio=claim), at=NOW + 2)
    host = HostReading(at=NOW + 3, runners={"id": (Runner(7, started_at, RunnerArguments("key"), vram=0),)})
    watch.observed.add_host(host)
    seen = watch.assess(Surroundings(host=host), NOW + 3)
    assert seen.state == state
    assert seen.models[0].placement == "cpu"


@pytest.mark.parametrize("route", ["pull", "create"])
def test_a_download_is_work_until_its_request_ends(route):
    def busy(log):
        serve(watch := tracking(log), at=1_767_607_200)
        return watch.assess(Surroundings(host=ANSWERED), 1_767_607_260).activity.busy

    began = 'level=INFO source=d.go:1 msg="downloading c5ad996bda6e in 16 100 MB part(s)"\n'
    ended = f'[GIN] 2026/01/05 - 10:00:00 | 200 | 9s | ::1 | POST     "/api/{route}"'
    assert (busy(began), busy(began + ended)) == ("it is pulling a model", None)


def test_assessing_writes_nothing_into_what_was_observed(monkeypatch):
    monkeypatch.setattr(Engine, "__reduce__", lambda engine: (str, (engine.name,)))
    watch = tracking(TOO_SMALL + "cuda driver library failed to get device context 800")
    apply_at(NOW + 10**6, watch, ProbeReading(BOX.run, Probe(Access.OPEN, at=NOW + 10**6)))
    serve(watch, at=NOW + 10**6)
    before = pickle.dumps(watch.observed)
    assert watch.assess(Surroundings(host=ANSWERED), NOW + 10**6).state == "ok"
    assert pickle.dumps(watch.observed) == before
    assert watch.observed.log.server.run.loss, "the log's word is kept beside the probe's"
