"""Advice fits the runtime, and the way in which the container has its GPU."""

import pytest

from staygpu_exporter.engines.catalog import engine_named
from staygpu_exporter.explain.findings import explained
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.grant import Grant, Platform
from staygpu_exporter.model.readings import Gpu, HostReading
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.observe.observations import Observations, WatchSettings

CARD = Gpu(uuid="GPU-1", index=0, name="Card", driver="570")


def advice(fault, runtime="docker", gpus=(CARD,), **grant):
    fields = {"running": True, "wants_gpu": True, "grant": Grant(**grant), "platform": Platform(name=runtime)}
    box = Container(name="box", run=RunId("", ""), engine=engine_named("ollama"), **fields)
    observed = Observations(box, WatchSettings(), 1, 0, False)
    observed.add_host(HostReading(at=1, gpus=gpus))
    return explained(Assessment(container=box, state=fault.state, faults=(fault,)), observed, {}).faults[0].advise()


@pytest.mark.parametrize(
    ("runtime", "command"),
    [
        ("docker", "`docker restart box`"),
        ("podman", "`podman restart box`"),
        ("kubernetes", "`kubectl rollout restart`"),
    ],
)
def test_a_restart_is_advised_in_the_runtimes_own_words(runtime, command):
    assert command in advice(Fault(cause=Cause.GPU_ACCESS_LOST, remedy=Remedy.RESTART), runtime)


@pytest.mark.parametrize("cause", list(Cause))
def test_a_pod_is_told_no_command_or_flag_of_dockers(cause):
    told = advice(Fault(cause=cause, worth_a_restart=True), "kubernetes")
    assert [word for word in ("`docker ", "--gpus", "$") if word in told] == []


@pytest.mark.parametrize(
    ("by_cdi", "gpus", "is_first"), [(True, (CARD,), True), (True, (), False), (False, (CARD,), False)]
)
def test_a_new_cdi_file_is_advised_while_the_driver_answers(by_cdi, gpus, is_first):
    told = advice(Fault(cause=Cause.DRIVER_FAULT), gpus=gpus, by_cdi=by_cdi)
    assert ("nvidia-ctk cdi generate" in told.partition("rmmod")[0]) is is_first
