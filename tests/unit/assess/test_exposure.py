"""The verdict and the fix on hosts that the guest cannot be."""

import pytest

from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.explain.exposure import exposure_of
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.grant import Grant, Mount, Platform
from staygpu_exporter.model.readings import Access, Probe

HOOKED = tuple(Mount(f"/{node}", f"/dev/{node}") for node in ("nvidiactl", "nvidia0", "nvidia3"))
OPENS = Probe(Access.OPEN)


def exposure(mounts=HOOKED, probe=OPENS, cards=None, driver="", **platform):
    grant = Grant(by_hook=True, mounts=mounts, cards=cards, driver=driver)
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


def test_with_cdi_the_fix_keeps_its_cards_and_writes_the_file_before_docker_starts():
    found = exposure(cards=("1",), version=(28, 2), has_cdi_gpus=True)
    assert "`--device nvidia.com/gpu=1`" in found.permanent_fix
    assert "ExecStart=-timeout 60 nvidia-ctk cdi generate" in found.steps


def test_from_docker_29_2_gpus_stays_so_that_a_missing_cdi_file_stops_nothing():
    found = exposure(version=(29, 2), has_cdi_gpus=True)
    assert "Keep `--gpus`" in found.permanent_fix
    assert "--device" not in found.permanent_fix + found.steps


def test_a_request_for_the_hook_by_name_gets_its_nodes_named():
    found = exposure(version=(29, 2), driver="nvidia.runtime-hook")
    assert "--device /dev/nvidiactl" in found.permanent_fix


@pytest.mark.parametrize("facts", [{"wsl": True}, {"probe": Probe(Access.CANNOT_TELL, has_no_nodes=True)}])
def test_no_fix_names_a_node_that_the_host_lacks(facts):
    assert exposure(mounts=(), version=(29, 2), **facts).permanent_fix is None


@pytest.mark.parametrize("probe", [None, Probe(Access.CANNOT_TELL)])
def test_cdi_is_known_without_a_shell(probe):
    assert not exposure(mounts=(), probe=probe, version=(29, 2)).is_exposed


def test_gpus_all_that_docker_serves_through_cdi_is_not_exposed():
    assert exposure(mounts=(), version=(29, 2)).verdict.startswith("Not exposed: it gets its GPU through CDI")


def test_a_container_that_got_no_node_is_not_said_to_use_cdi():
    assert "CDI" not in exposure(mounts=(), probe=Probe(Access.CANNOT_TELL)).verdict


def test_where_no_mounts_can_be_seen_the_verdict_is_hedged():
    assert exposure(mounts=None).verdict.startswith("Probably exposed")
