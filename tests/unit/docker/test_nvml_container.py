"""How the container that reads NVML asks for the GPU, and what its failure to start says."""

import json
import time
from types import SimpleNamespace

import pytest

from staygpu_exporter.gpus.nvidia.driver import NvidiaDriver
from staygpu_exporter.gpus.nvidia.nvml import Nvml
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.grant import Platform
from staygpu_exporter.runtimes.docker.answers import Summary
from staygpu_exporter.runtimes.docker.container import SidecarNetwork, read_container
from staygpu_exporter.runtimes.docker.nvml_container import NvmlContainers, gpu_request
from tests.unit.docker.fake import container, details

ALL = {"Count": -1, "Capabilities": [["gpu", "utility"]]}
BY_CDI = {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {"DeviceRequests": [{"DeviceIDs": ["1"], "Capabilities": [["gpu"]]}]},
            {"DeviceRequests": [{"Driver": ""} | ALL]},
        ),
        (
            {"DeviceRequests": [{"Driver": "nvidia.runtime-hook"}]},
            {"DeviceRequests": [{"Driver": "nvidia.runtime-hook"} | ALL]},
        ),
        ({"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=1"]}]}, BY_CDI),
        ({"DeviceRequests": [], "Runtime": "nvidia"}, {"DeviceRequests": [], "Runtime": "nvidia"}),
    ],
)
def test_it_asks_for_every_card_in_the_way_of_the_watched_container(theirs, ours):
    found = details(container(HostConfig=theirs))
    assert gpu_request(read_container(found, found, Platform(), SidecarNetwork())) == ours


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("nvml error: driver/library version mismatch", "driver_mismatch"),
        ("nvml error: driver not loaded", "driver_fault"),
        ('could not select device driver "" with capabilities: [[gpu]]', None),
    ],
)
def test_a_failure_to_start_is_a_reading_and_is_not_tried_again_at_once(error, cause):
    def start():
        tries.append(error)
        raise SourceError(error)

    tries, nvml = [], Nvml(start)
    assert [nvml.read().host.driver_fault for _ in range(3)] == [cause] * 3
    assert len(tries) == 1


def test_containers_that_each_answer_only_once_are_started_ever_more_seldom(monkeypatch):
    class AnswersOnce:
        def __init__(self):
            starts.append(self)
            self.answers = [json.dumps(answer)]

        def ask(self, *_):
            if not self.answers:
                raise TimeoutError
            return self.answers.pop()

        def end(self):
            return True

    card = {"uuid": "GPU-1", "index": 0, "name": "Card", "driver": "570"}
    answer = {"gpus": [card], "error": None, "own_access_lost": False, "xids": [], "processes": {}}
    answer["library_was_replaced"] = False
    starts, nvml = [], Nvml(AnswersOnce)
    for now in range(0, 3600, 5):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        nvml.read()
    assert 10 < len(starts) < 20


@pytest.mark.parametrize(("is_replaced", "most_starts"), [(False, 2), (True, 18)])
def test_a_new_container_is_seldom_started_and_one_that_cannot_after_an_upgrade_is_a_fault(
    monkeypatch, is_replaced, most_starts
):
    def start():
        starts.append(time.monotonic())
        if len(starts) > 1:
            raise SourceError("no container with a GPU starts (open /usr/lib/libcuda.so.570.1: no such file)")
        return SimpleNamespace(ask=lambda *_: json.dumps(answer), end=lambda: True)

    card = {"uuid": "GPU-1", "index": 0, "name": "Card", "driver": "570"}
    answer = {"gpus": [card], "error": None, "own_access_lost": False, "xids": [], "processes": {}}
    answer["library_was_replaced"], starts, faults = is_replaced, [], {}
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    driver = NvidiaDriver()
    driver.nvml, driver._fresh_nvml = Nvml(start), Nvml(start)
    for now in range(0, 3700, 20):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        faults[now] = driver.read(()).driver_fault
    assert 1 < len(starts) <= most_starts
    assert faults[200] is None
    assert faults[260] == ("driver_mismatch" if is_replaced else None)


def test_only_an_old_container_that_never_started_is_removed():
    left = [Summary(id=name, created=time.time() - age) for name, age in (("old", 100), ("about-to-start", 1))]
    calls = []
    NvmlContainers(SimpleNamespace(get=lambda *_: left, call=lambda *call: calls.append(call)), "")._remove_unstarted()
    assert calls == [("DELETE", "/containers/old")]
