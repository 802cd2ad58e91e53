import pytest

from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.container import Container, Exit, Platform, RunId
from staygpu_exporter.observe.exits import Exits


def listed(platform, *exits):
    fields = {"name": "box", "run": RunId("id", "start"), "running": True, "engine": GENERIC, "wants_gpu": True}
    return Container(**fields, platform=Platform(name=platform), exits=exits)


@pytest.mark.parametrize(("platform", "deaths"), [("docker", 0), ("kubernetes", 1)])
def test_an_exit_that_is_listed_only_briefly_was_taken_back_by_docker_but_forgotten_by_kubernetes(platform, deaths):
    exits = Exits((), skew=0)
    assert exits.add(listed(platform, Exit(100, 137)), now=100, skew=0) == 0
    assert sum(exits.add(listed(platform), now=now, skew=0) for now in range(101, 110)) == deaths


def test_each_of_many_exits_on_kubernetes_counts_once():
    exits = Exits((), skew=0)
    counts = [exits.add(listed("kubernetes", Exit(now // 10 * 10, 1)), now, skew=0) for now in range(100, 600)]
    assert sum(counts) == 50
