"""Which restarts are sent to Docker, and what follows them."""

import time

import pytest

from staygpu_exporter.model.container import Dependent
from staygpu_exporter.model.errors import ForbiddenError, SourceError
from staygpu_exporter.runtimes.docker.runtime import DockerRuntime
from staygpu_watchdog.remedies.restart.docker import DockerRestarter
from staygpu_watchdog.remedies.restart.restarter import NotSentError, StoppedMeanwhileError
from tests.unit.docker.fake import STARTED, FakeDocker, container, stamp

RESTART, STOP = "POST /containers/ollama/restart", "POST /containers/ollama/stop"
STOPPED_MEANWHILE = ("kill 15", "kill 15", "die", "stop", "start", "restart")


class Host:
    """An Ollama, and what staygpu saw of it before the test changes anything."""

    def __init__(self, **fields):
        self.ollama = container(**fields)
        self.docker = FakeDocker(self.ollama)
        self.runtime = DockerRuntime(self.docker, ["ollama"], {}, watch_all=False)
        (self.seen,) = self.runtime.containers().watched
        self.restarter = DockerRestarter(self.docker, self.runtime)

    def restart(self, *events):
        self.docker.during_restart = lambda: self.docker.emit(self.ollama, *events)
        self.restarter.restart(self.seen)


@pytest.fixture(autouse=True)
def _no_sleep(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.fixture
def host():
    return Host()


def test_a_running_container_gets_one_restart_and_nothing_else(host):
    host.restart("kill 15", "die", "start", "restart")
    assert host.docker.writes == [RESTART]


@pytest.mark.parametrize(("config", "query"), [({"StopTimeout": 0}, {"t": 2}), ({"StopTimeout": 1}, None), ({}, None)])
def test_a_container_with_no_time_to_stop_is_given_some(config, query):
    host = Host(Config=config)
    host.restart()
    host.restarter.restart_dependent(Dependent("ollama", may_restart=True), host.seen, since=0)
    assert [call.query for call in host.docker.calls if call.path.endswith("/restart")] == [query, query]


def test_a_restart_leaves_the_container_its_own_time_to_stop():
    host = Host(Config={"StopTimeout": 300})
    host.restart()
    assert host.docker.call_to("/restart").timeout > 300
    assert not host.docker.call_to("/restart").query


@pytest.mark.parametrize(
    "state",
    [{"Running": False}, {"Paused": True}, {"Restarting": True}, {"StartedAt": stamp(STARTED + 5)}],
    ids=["stopped", "paused", "crashing", "restarted"],
)
def test_a_container_whose_run_has_ended_is_not_restarted(host, state):
    host.ollama["State"] |= state
    with pytest.raises(NotSentError, match="that run has ended"):
        host.restart()
    assert host.docker.writes == []


def test_another_container_under_the_same_name_is_not_restarted(host):
    host.docker.containers = [container(Id="f" * 64)]
    with pytest.raises(NotSentError, match="that run has ended"):
        host.restart()
    assert host.docker.writes == []


def test_the_restart_of_a_removed_container_counts_as_not_sent(host):
    host.docker.containers = []
    with pytest.raises(NotSentError, match="No such container"):
        host.restart()
    assert host.docker.writes == []


def test_a_container_that_is_being_stopped_is_not_restarted(host):
    host.docker.emit(host.ollama, "kill 15")
    list(host.runtime.changes())
    with pytest.raises(NotSentError, match="someone is stopping it"):
        host.restart()
    assert host.docker.writes == []


def test_a_signal_to_reload_does_not_hold_up_a_restart(host):
    host.docker.emit(host.ollama, "kill 1")
    list(host.runtime.changes())
    host.restart()
    assert host.docker.writes == [RESTART]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"HostConfig": {"AutoRemove": True}}, "--rm"),
        ({"labels": {"com.docker.swarm.task.id": "x"}}, "Swarm"),
        ({"labels": {"io.kubernetes.pod.name": "x"}}, "kubelet"),
        ({"labels": {"PODMAN_SYSTEMD_UNIT": "x"}}, "systemd"),
    ],
)
def test_a_container_with_rm_or_another_owner_is_not_restarted(fields, reason):
    host = Host(**fields)
    with pytest.raises(NotSentError, match=reason):
        host.restart()
    assert host.docker.writes == []


def test_a_restart_that_a_proxy_forbids_is_reported_as_forbidden(host):
    host.docker.failures["/restart"] = ForbiddenError("no")
    with pytest.raises(ForbiddenError):
        host.restart()


def test_a_restart_that_times_out_is_not_reported_as_unsent(host):
    host.docker.failures["/restart"] = SourceError("does not answer in time")
    with pytest.raises(SourceError, match="in time") as raised:
        host.restart()
    assert not isinstance(raised.value, NotSentError)


@pytest.mark.parametrize("signal", [15, 2])
def test_a_stop_during_the_restart_is_redone(host, signal):
    with pytest.raises(StoppedMeanwhileError):
        host.restart(f"kill {signal}", f"kill {signal}", "die", "start", "restart")
    assert host.docker.writes == [RESTART, STOP]


def test_a_stop_is_redone_even_if_the_restart_timed_out(host):
    def time_out():
        host.docker.emit(host.ollama, *STOPPED_MEANWHILE)
        raise SourceError("does not answer in time")

    host.docker.during_restart = time_out
    with pytest.raises(StoppedMeanwhileError):
        host.restarter.restart(host.seen)
    assert host.docker.writes == [RESTART, STOP]


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(["kill 15", "kill 9", "die", "start", "restart"], id="a slow stop"),
        pytest.param(["kill 9", "kill 9", "die", "start", "restart"], id="only SIGKILL"),
        pytest.param(["kill 15", "kill 15", "die", "start", "restart", "restart"], id="another restart"),
        pytest.param(["kill 15", "kill 15", "die", "start", "kill 15", "die", "start"], id="another start"),
        pytest.param(["kill 15", "die", "start", "restart", "kill 15"], id="a signal to the new run"),
    ],
)
def test_other_signals_during_the_restart_leave_the_container_up(host, events):
    host.restart(*events)
    assert host.docker.writes == [RESTART]


def test_another_restart_that_ends_a_moment_later_is_not_taken_for_a_stop(host, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: host.docker.emit(host.ollama, "restart"))
    host.restart(*STOPPED_MEANWHILE)
    assert host.docker.writes == [RESTART]


def test_the_stop_of_another_container_leaves_this_one_up(host):
    host.docker.emit(container("other"), *STOPPED_MEANWHILE)
    host.restart()
    assert host.docker.writes == [RESTART]


def test_only_events_from_the_time_of_the_restart_are_asked_for(host, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 100.0)
    host.docker.during_restart = lambda: monkeypatch.setattr(time, "time", lambda: 107.0)
    host.restarter.restart(host.seen)
    assert float(host.docker.call_to("/events").query["since"]) == 100
    assert float(host.docker.call_to("/events").query["until"]) == 107


def test_a_container_that_was_created_again_during_the_restart_is_not_stopped(host):
    def create_again():
        host.docker.emit(host.ollama, *STOPPED_MEANWHILE)
        host.docker.containers = [container(Id="f" * 64)]

    host.docker.during_restart = create_again
    host.restarter.restart(host.seen)
    assert host.docker.writes == [RESTART]


@pytest.mark.parametrize("call", ["/stop", "/events"])
def test_the_restart_stands_where_a_proxy_keeps_a_stop_from_being_redone(host, call):
    host.docker.failures[call] = ForbiddenError("no")
    host.restart(*STOPPED_MEANWHILE)
    assert host.ollama["State"]["Running"]


def test_a_container_that_the_restart_left_stopped_is_started(host):
    host.ollama["State"]["Running"] = False
    host.restarter.start(host.seen)
    assert host.docker.writes == ["POST /containers/ollama/start"]


def test_a_container_that_has_run_since_and_was_stopped_is_not_started(host):
    host.ollama["State"] |= {"Running": False, "StartedAt": stamp(STARTED + 5)}
    host.restarter.start(host.seen)
    assert host.docker.writes == []


def writes_for_a_dependent(host, *, started, finished=None):
    """Times count from the server's new start. Its restart was asked for at -10."""
    state = {"StartedAt": stamp(STARTED + started)}
    if finished is not None:
        state |= {"Running": False, "FinishedAt": stamp(STARTED + finished)}
    host.docker.containers.append(container("webui", State=state))
    host.restarter.restart_dependent(Dependent("webui", may_restart=True), host.seen, STARTED - 10)
    return host.docker.writes


def test_a_dependent_of_the_old_run_is_restarted(host):
    assert writes_for_a_dependent(host, started=-100) == ["POST /containers/webui/restart"]


def test_a_dependent_that_was_paused_meanwhile_stays_paused(host):
    host.docker.containers.append(container("webui", State={"StartedAt": stamp(STARTED - 100), "Paused": True}))
    host.restarter.restart_dependent(Dependent("webui", may_restart=True), host.seen, STARTED - 10)
    assert host.docker.writes == []


def test_a_dependent_that_has_joined_the_new_run_is_left_alone(host):
    assert writes_for_a_dependent(host, started=1) == []


@pytest.mark.parametrize("finished", [-9, 0.5])
def test_a_dependent_that_died_with_the_server_is_brought_back(host, finished):
    assert writes_for_a_dependent(host, started=-100, finished=finished) == ["POST /containers/webui/restart"]


@pytest.mark.parametrize("finished", [-11, 5])
def test_a_dependent_that_was_stopped_at_another_time_stays_stopped(host, finished):
    assert writes_for_a_dependent(host, started=-100, finished=finished) == []


def test_only_trials_that_have_ended_are_cleared_away(host):
    label, stopped = {"staygpu.preflight": "true"}, {"Running": False}
    host.docker.containers = [
        container("staygpu-preflight-running", labels=label),
        container("staygpu-preflight-unlabelled", State=stopped),
        container("staygpu-preflight-ended", labels=label, State=stopped),
    ]
    host.restarter.remove_trials(["staygpu-preflight-gone", *host.docker.names])
    assert host.docker.names == ["staygpu-preflight-running", "staygpu-preflight-unlabelled"]


def test_a_need_is_looked_up_afresh_each_time():
    host = Host(NetworkSettings={"Networks": {"backend": {"NetworkID": "n1"}}})
    assert "network backend" in host.restarter.missing_need(host.seen)
    host.docker.networks = ["n1"]
    assert host.restarter.missing_need(host.seen) is None
