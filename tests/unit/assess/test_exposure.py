"""The verdict and the fix on hosts that the guest cannot be."""

import pytest

from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.explain.exposure import exposure_of
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.grant import Grant, Mount, Platform
from staygpu_exporter.model.readings import Access, Probe

HOOKED = tuple(Mount(f"/{node}", f"/dev/{node}") for node in ("nvidiactl", "nvidia0", "nvidia3"))
OPENS = Probe(Access.OPEN)


def exposure(mounts=HOOKED, probe=OPENS, cards=None, **platform):
    grant = Grant(by_hook=True, mounts=mounts, cards=cards)
    box = Container(
        name="box",
        run=RunId("", ""),
        running=True,
        engine=GENERIC,
        wants_gpu=True,
        grant=grant,
        platform=Platform(**platform),
    )
    return exposure_of(box, probe)


@pytest.mark.parametrize("platform", [{"version": (28, 1), "has_cdi_gpus": True}, {"version": (29, 0)}, {}])
def test_without_a_working_cdi_the_fix_names_every_card(platform):
    assert "`--device /dev/nvidia0 --device /dev/nvidia3 --device /dev/nvidiactl`" in exposure(**platform).permanent_fix


def test_with_cdi_the_fix_keeps_its_cards_and_a_file_that_stays_fresh():
    found = exposure(cards=("1",), version=(28, 2), has_cdi_gpus=True)
    assert "`--device nvidia.com/gpu=1`" in found.permanent_fix
    assert ("nvidia-cdi-refresh" in found.permanent_fix, "cdi generate" in found.steps) == (True, False)


def test_gpus_all_that_docker_serves_through_cdi_is_not_exposed():
    assert exposure(mounts=(), version=(29, 2)).verdict.startswith("Not exposed: it gets its GPU through CDI")


def test_a_container_that_got_no_node_is_not_said_to_use_cdi():
    assert "CDI" not in exposure(mounts=(), probe=Probe(Access.CANNOT_TELL)).verdict


def test_where_no_mounts_can_be_seen_the_verdict_is_hedged():
    assert exposure(mounts=None).verdict.startswith("Probably exposed")
