"""From events to states and counts, with the time handed in."""

import pickle

import pytest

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
from staygpu_exporter.watch import Watch, WatchSettings
from tests.harness import LOGS

NOW = 1_800_000_000
BOX = Container(name="box", run=RunId("id", "1"), running=True, engine=engine_named("ollama"), wants_gpu=True, id="id")
ANSWERED = HostReading(at=NOW)
TOO_SMALL = (LOGS / "lab-0.9.0-llamacpp-card-too-small.log").read_text()


def tracking(log="", access=Access.OPEN, counted=None):
    """The log's lines are a year old."""
    watch = Watch(BOX, WatchSettings(), counted, NOW)
    stamped = "".join(f"2026-01-05T10:00:00Z {line}\n" for line in log.splitlines())
    watch.apply(LogReading(BOX.run, tuple(scanner().scan(stamped)), Cursor(1)), NOW)
    watch.apply(LogStatus(BOX.run), NOW)
    watch.apply(ProbeReading(BOX.run, Probe(access), watch.observed.suspicions), NOW)
    return watch


def serve(watch, *models, at=NOW):
    watch.apply(ApiReading(BOX.run, at, models), at)


def test_an_old_fault_lasts_while_its_model_is_loaded_and_15_minutes_more():
    watch = tracking(TOO_SMALL)
    watch.assess(ANSWERED, {}, NOW)
    serve(watch, Served(name="tiny", key=next(iter(watch.observed.log.run.loads))))
    assert watch.assess(ANSWERED, {}, NOW).state == "degraded"
    serve(watch)
    assert [watch.assess(ANSWERED, {}, NOW + later).state for later in (899, 901)] == ["degraded", "ok"]


@pytest.mark.parametrize(
    ("access", "claim", "came_after_the_probe", "state"),
    [
        (Access.OPEN, 0, False, "unknown"),
        (Access.OPEN, 1, False, "degraded"),
        (Access.DENIED, 0, False, "at_risk"),
        (Access.DENIED, 0, True, "fallback"),
        (Access.DENIED, 1, False, "fallback"),
    ],
)
def test_without_its_load_lines_a_model_on_the_cpu_may_be_there_by_request(access, claim, came_after_the_probe, state):
    watch = tracking(access=access)
    if came_after_the_probe:
        serve(watch)
    serve(watch, Served(name="tiny", key="key", claimed_gpu_ratio=claim))
    seen = watch.assess(HostReading(at=NOW, runners={"id": (Runner(7, RunnerArguments("key"), vram=0),)}), {}, NOW)
    assert (seen.state, seen.models[0].placement) == (state, "cpu")


@pytest.mark.parametrize("route", ["pull", "create"])
def test_a_download_is_work_until_its_request_ends(route):
    def busy(log):
        return tracking(log).assess(ANSWERED, {}, 1_767_607_260).activity.busy

    began = 'level=INFO source=d.go:1 msg="downloading c5ad996bda6e in 16 100 MB part(s)"\n'
    ended = f'[GIN] 2026/01/05 - 10:00:00 | 200 | 9s | ::1 | POST     "/api/{route}"'
    assert (busy(began), busy(began + ended)) == ("it is pulling a model", None)


def test_assessing_writes_nothing_into_what_was_observed(monkeypatch):
    monkeypatch.setattr(Engine, "__reduce__", lambda engine: (str, (engine.name,)))
    watch = tracking(TOO_SMALL + "cuda driver library failed to get device context 800")
    serve(watch)
    before = pickle.dumps({**vars(watch.observed), "container": None})
    assert watch.assess(ANSWERED, {}, NOW + 10**6).state == "ok"
    assert pickle.dumps({**vars(watch.observed), "container": None}) == before
    assert watch.observed.log.run.loss, "the log's word is kept beside the probe's"
