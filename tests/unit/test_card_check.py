"""When `check-card` dares to start its trial container."""

import pytest

from staygpu.status import card_check
from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.grant import Grant, Mount
from staygpu_exporter.model.readings import Access, Listing, Probe
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_watchdog.remedies.guard import self_check


def container(**grant):
    return Container(name="box", run=RunId("", ""), running=True, engine=GENERIC, wants_gpu=True, grant=Grant(**grant))


@pytest.mark.parametrize(("mounts", "mark"), [((), "ok"), ((Mount("/nvidiactl", "/dev/nvidiactl"),), "WARN")])
def test_gpus_that_went_through_cdi_needs_no_guard_first(monkeypatch, mounts, mark):
    monkeypatch.setattr(self_check, "check_the_guard", lambda *_: [(True, "Tried.")])
    box = container(by_hook=True, mounts=mounts)
    seen = Assessment(container=box, state="ok", probe=Probe(Access.OPEN))
    snapshot = Snapshot(listing=Listing(watched=(box,), own=container()), assessments=(seen,))
    assert [check.mark for check in card_check._loss_and_guard(snapshot, lambda *_, apply: False)] == [mark]
