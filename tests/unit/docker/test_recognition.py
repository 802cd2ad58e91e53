"""Knowing a server inside another program's image."""

import time
from types import SimpleNamespace

import pytest

from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.errors import ForbiddenError
from staygpu_exporter.runtimes.docker.recognition import Recognizer
from tests.unit.docker.fake import STARTED, FakeDocker, container, details, stamp

OTHER = GENERIC.name
OLLAMA_STARTS = (
    'time=2025-07-08T06:00:00.270Z level=INFO source=routes.go:1235 msg="server config" '
    'env="map[CUDA_VISIBLE_DEVICES: OLLAMA_DEBUG:INFO]"\n'
    'time=2025-07-08T06:00:00.274Z level=INFO source=routes.go:1288 msg="Listening on [::]:11434 (version 0.9.5)"\n'
)


@pytest.fixture
def docker():
    return FakeDocker(container("app", image="someone/app", command="/start.sh"))


@pytest.fixture
def look(docker, monkeypatch):
    """Gives the engine's name, `at` seconds after the first start."""
    recognizer, clock = Recognizer(docker), SimpleNamespace(now=STARTED)
    monkeypatch.setattr(time, "time", lambda: clock.now)

    def look(at=10):
        clock.now, current = STARTED + at, details(docker.containers[0])
        return recognizer.engines_in([current])[current.run].name

    return look


@pytest.mark.parametrize(
    ("commands", "engine"),
    [
        (["python3 -m open_webui", "/usr/local/bin/ollama serve"], "ollama"),
        (["ollama serve", "/usr/lib/ollama/llama-server --port 4000"], "ollama"),
        (["/sbin/tini -- /start.sh", "/bin/bash /start.sh", "/app/llama-server -m a.gguf"], "llama-server"),
    ],
)
def test_a_server_is_known_by_its_process(docker, look, commands, engine):
    docker.processes["app"] = commands
    assert look() == engine


@pytest.mark.parametrize(
    "commands",
    [
        pytest.param(["/app/switcher", "/app/llama-server -m a.gguf"], id="another program's runner"),
        pytest.param(["sh -c sleep 60; ollama serve", "sleep 60"], id="a shell that only names it"),
        pytest.param(["ollama pull llama3"], id="a client"),
        pytest.param([], id="no process"),
    ],
)
def test_other_processes_are_not_taken_for_a_server(docker, look, commands):
    docker.processes["app"] = commands
    assert look() == OTHER


def test_ollama_is_known_by_its_log_under_another_name(docker, look):
    docker.processes["app"] = ["/opt/renamed"]
    docker.logs["app"] = "starting\n" + OLLAMA_STARTS
    assert look() == "ollama"


def test_the_log_is_read_where_a_proxy_hides_the_processes(docker, look):
    docker.failures["/top"] = ForbiddenError("no")
    docker.logs["app"] = OLLAMA_STARTS
    assert look() == "ollama"


def test_nothing_is_known_where_a_proxy_hides_both(docker, look):
    docker.failures["GET"] = ForbiddenError("no")
    assert look() == OTHER


def test_the_start_of_a_runner_in_the_log_does_not_count(docker, look):
    docker.logs["app"] = "0.00.063.281 I srv          main: loading model\n"
    assert look() == OTHER


def test_a_start_far_down_the_log_does_not_count(docker, look):
    docker.logs["app"] = ("x" * 99 + "\n") * 700 + OLLAMA_STARTS
    assert look() == OTHER


def test_only_the_first_two_minutes_of_the_runs_log_are_asked_for(docker, look):
    look(at=3600)
    assert docker.call_to("/logs").query == {"since": STARTED, "until": STARTED + 120}


def test_a_server_that_starts_late_in_a_young_run_is_found(docker, look):
    assert look(at=1) == OTHER
    docker.processes["app"] = ["ollama serve"]
    assert look(at=60) == "ollama"


@pytest.mark.parametrize(("first", "second"), [(10, 11), (3600, 7200)], ids=["a moment later", "an old run"])
def test_docker_is_not_asked_again_without_need(docker, look, first, second):
    look(at=first)
    docker.calls.clear()
    look(at=second)
    assert docker.calls == []


def test_a_stopped_container_is_not_looked_into(docker, look):
    docker.containers[0]["State"]["Running"] = False
    look()
    assert docker.calls == []


def test_an_engine_is_remembered_for_its_run_and_no_longer(docker, look):
    docker.processes["app"] = ["ollama serve"]
    assert look(at=10) == "ollama"
    docker.processes["app"] = ["python3 app.py"]
    assert look(at=20) == "ollama"
    docker.containers[0]["State"]["StartedAt"] = stamp(STARTED + 25)
    assert look(at=30) == OTHER
