"""What the sources make of what they are given."""

import math
import struct
import subprocess
from contextlib import suppress
from functools import partial
from itertools import dropwhile, pairwise
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.follower import Follower
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.collect.run_sources import RunSources
from staygpu_exporter.collect.server_api import ServerApi
from staygpu_exporter.engines.catalog import engine_named
from staygpu_exporter.gpus.nvidia.nvml import Nvml
from staygpu_exporter.gpus.nvidia.probe import read_probe
from staygpu_exporter.host.family import servers_outside_containers
from staygpu_exporter.logs.cursor import cursor_after
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.errors import ForbiddenError, SourceError
from staygpu_exporter.model.grant import Platform
from staygpu_exporter.model.readings import ApiReading, Cursor, LogReading
from staygpu_exporter.model.value import replace
from staygpu_exporter.observe.log import LogHistory
from staygpu_exporter.observe.served import ServedModels
from staygpu_exporter.runtimes.docker.answers import Details
from staygpu_exporter.runtimes.docker.container import SidecarNetwork, read_container
from staygpu_exporter.runtimes.docker.frames import Frames
from staygpu_exporter.runtimes.docker.runtime import DockerRuntime
from staygpu_exporter.runtimes.kubernetes.pod import PodSettings, read_pod
from staygpu_exporter.text import stamp_ns
from staygpu_watchdog.remedies.restart.preflight import judge_by_nvml
from tests.harness import serving
from tests.harness.scene import scene
from tests.loop.machine import HandedClock

DENIED = "sh: can't open {}: Operation not permitted\n"


@pytest.mark.parametrize(
    ("output", "access"),
    [
        ("opened /dev/nvidiactl\nopened /dev/nvidia0\nprobed", "open"),
        (DENIED.format("/dev/nvidiactl") + "probed", "denied"),
        ("opened /dev/nvidiactl\n" + DENIED.format("/dev/nvidia0") + "probed", "denied"),
        ("opened /dev/nvidiactl\nopened /dev/nvidia0\n" + DENIED.format("/dev/nvidia1") + "probed", "open"),
        ("sh: can't open /dev/nvidiactl: Permission denied\nprobed", "cannot_tell"),
        (
            "mounted /dev/nvidia1\nlisted\nopened /dev/nvidiactl\nopened /dev/nvidia0\n"
            + DENIED.format("/dev/nvidia1")
            + "probed",
            "denied",
        ),
        (
            "mounted /dev/nvidia0\nlisted\nopened /dev/nvidiactl\nopened /dev/nvidia0\n"
            + DENIED.format("/dev/nvidia1")
            + "probed",
            "open",
        ),
        ("opened /dev/nvidiactl\nsh: can't open /dev/nvidia-uvm: Input/output error\nprobed", "broken"),
        ("opened /dev/nvidiactl\nsh: 1: cannot open /dev/nvidia0: No such device\nprobed", "broken"),
        ("opened /dev/nvidiactl\nopened /dev/nvidia0\nsh: /dev/nvidia7: No such device or address\nprobed", "open"),
        ("probed", "cannot_tell"),
        ("OCI runtime exec failed: operation not permitted", "cannot_tell"),
    ],
)
def test_only_eperm_on_the_device_is_a_loss(output, access):
    assert read_probe(output, 0).access == access


def frame(stream, data):
    return struct.pack(">BxxxL", stream, len(data)) + data


@given(st.lists(st.integers(0, 130)))
def test_dockers_stream_gives_whole_lines_wherever_it_is_cut(cuts):
    sent = [frame(2, b"T1 a long "), frame(1, b"T2 between\n"), frame(2, b"T1 line\r\n"), b""]
    whole, frames = b"".join(sent), Frames(stamped=True)
    pieces = (whole[start:end] for start, end in pairwise([0, *sorted(cuts), 999]))
    assert b"".join(map(frames.feed, pieces)) == b"T2 between\nT1 a long line\r\n"


def test_the_daemons_own_error_is_no_line_of_the_log():
    with pytest.raises(SourceError, match="grabbing"):
        Frames(stamped=True).feed(frame(3, b"Error grabbing logs"))


class BrittleRuntime:
    """Resumes a log at the first line of that time, and breaks each connection after the next number of bytes."""

    def __init__(self, lines, breaks):
        self.lines, self.breaks = lines, breaks

    def log(self, container, since, *, follow):
        data = "".join(dropwhile(lambda line: stamp_ns(line) < since, self.lines)).encode()
        yield data[: self.breaks[-1]] if self.breaks else data
        if self.breaks:
            raise SourceError(self.breaks.pop())


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=12),
    st.lists(st.integers(0, 999), max_size=5),
    st.data(),
)
def test_each_line_is_counted_once_across_broken_connections_and_a_saved_cursor(seconds, breaks, data):
    lines = [
        f"2026-01-05T10:00:0{s}.000000000Z cuda driver library failed to get device context {n}\n"
        for n, s in enumerate(seconds)
    ]
    counted_before = data.draw(st.integers(0, len(lines)))
    cursor, events = cursor_after("".join(lines[:counted_before]), Cursor()), []
    box = Container(name="box", run=RunId("id", "1"), running=True, engine=engine_named("ollama"), wants_gpu=True)
    follower = Follower(BrittleRuntime(lines, breaks), box, 0, cursor, events.append)
    for _ in range(len(breaks) + 1):
        with suppress(SourceError):
            follower.read()
    read = [
        (r.fact.code, bool(event.cursor)) for event in events if isinstance(event, LogReading) for r in event.entries
    ]
    assert read == [(number, number >= counted_before) for number in range(len(lines))]


def container(host=(), env=(), labels=(), image="ollama/ollama:0.9.0"):
    details = {
        "Id": "id",
        "Name": "/box",
        "State": {"Running": True, "StartedAt": "2026-01-05T10:00:00Z", "FinishedAt": "0001-01-01T00:00:00Z"},
        "Config": {"Image": image, "Env": ["NVIDIA_VISIBLE_DEVICES=all", *env], "Labels": dict(labels)},
        "HostConfig": dict(host),
    }
    details = msgspec.convert(details, Details)
    return read_container(details, details, Platform(cgroup_driver="systemd"), SidecarNetwork())


HOOK = {"DeviceRequests": [{"Driver": "", "Count": -1, "Capabilities": [["gpu"]]}]}


@pytest.mark.parametrize(
    ("host", "env", "wants_gpu"),
    [
        ({}, (), False),
        (HOOK, (), True),
        ({"Runtime": "nvidia"}, (), True),
        ({"Runtime": "nvidia"}, ["NVIDIA_VISIBLE_DEVICES=void"], False),
        ({"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}]}, (), True),
        ({"DeviceRequests": [{"Driver": "nvidia.cdi", "Count": -1}]}, (), True),
        ({"DeviceRequests": [{"Driver": "nvidia.runtime-hook", "Count": -1}]}, (), True),
        ({"DeviceRequests": [{"Count": -1, "Capabilities": [["compute", "utility"]]}]}, (), True),
        ({"DeviceRequests": [{"Count": -1, "Capabilities": [["tpu"]]}]}, (), False),
        ({"Devices": [{"PathOnHost": "/dev/nvidiactl"}]}, (), True),
        ({"Devices": [{"PathOnHost": "/dev/kfd"}]}, (), False),
        (HOOK, ["CUDA_VISIBLE_DEVICES=-1"], False),
        (HOOK, ["OLLAMA_LLM_LIBRARY=cpu"], False),
    ],
)
def test_each_way_to_ask_for_a_gpu(host, env, wants_gpu):
    assert container(host, env).wants_gpu == wants_gpu


@pytest.mark.parametrize(
    ("request_", "env", "cards"),
    [
        ({"Count": -1}, (), None),
        ({"Count": 2}, (), ("0", "1")),
        ({"DeviceIDs": ["1"]}, (), ("1",)),
        ({"DeviceIDs": ["0,1"]}, (), ("0", "1")),
        ({"DeviceIDs": ["all"]}, (), None),
        (None, ["NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b"], ("GPU-a", "GPU-b")),
    ],
)
def test_the_cards_that_a_request_covers(request_, env, cards):
    host = {"DeviceRequests": [{"Driver": "nvidia"} | request_]} if request_ else {"Runtime": "nvidia"}
    assert container(host, env).grant.cards == cards


@pytest.mark.parametrize(
    ("host", "can_mount"),
    [
        ({"CapAdd": ["CAP_SYS_ADMIN"]}, True),
        ({"SecurityOpt": ["seccomp=unconfined"]}, True),
        ({"SecurityOpt": ["seccomp:unconfined"]}, True),
        ({"SecurityOpt": ["no-new-privileges:true"]}, False),
    ],
)
def test_who_could_have_made_its_own_mounts(host, can_mount):
    assert container(HOOK | host).grant.can_mount is can_mount


@pytest.mark.parametrize(("value", "seconds"), [("", 300), ("24h", 86400), ("'90'", 90), ("-1", math.inf), ("?", 300)])
def test_ollamas_default_keep_alive(value, seconds):
    assert container(env=[f"OLLAMA_KEEP_ALIVE={value}"]).keep_alive == seconds


@pytest.mark.parametrize("label", ["com.docker.swarm.task.id", "io.kubernetes.pod.name", "PODMAN_SYSTEMD_UNIT"])
def test_what_an_orchestrator_owns_is_not_restarted(label):
    assert "owns it" in container(labels={label: "x"}).unrestartable


@pytest.mark.parametrize(
    ("image", "engine"),
    [
        ("docker.io/ollama/ollama@sha256:5e", "ollama"),
        ("ghcr.io/ggml-org/llama.cpp:server-cuda-b9222", "llama-server"),
        ("docker/model-runner:latest-cuda", "model-runner"),
        ("ghcr.io/open-webui/open-webui:ollama", "generic"),
        ("someone/ollama-exporter", "generic"),
    ],
)
def test_an_image_names_its_engine(image, engine):
    assert container(image=image).engine.name == engine


def test_a_post_that_a_server_may_have_received_goes_to_no_second_address():
    def hang_up(request):
        posts.append(request.path)
        request.close_connection = True

    posts = []
    with serving(hang_up) as address, pytest.raises(SourceError):
        ServerApi(None, replace(container(), api_urls=(f"http://{address}",) * 2))("/api/generate", {})
    assert len(posts) == 1


def test_what_a_probe_finds_in_a_later_run_is_not_put_down_to_this_one():
    api = SimpleNamespace(execute=lambda *_: "probed", inspect=lambda _: SimpleNamespace(run=RunId("id", "later")))
    with pytest.raises(SourceError, match="that run has ended"):
        DockerRuntime(api, (), {}, watch_all=False).execute(container(), "true")


CARD = {"uuid": "GPU-1", "index": 0, "name": "", "driver": ""}


@pytest.mark.parametrize(
    ("gpus", "error", "passed"),
    [([CARD], None, True), ([CARD], 4, True), ([CARD], 15, False), ([], 18, False), ([], 999, None), ([], 12, None)],
)
def test_nvml_vouches_only_for_a_driver_with_all_its_cards(gpus, error, passed):
    nvml = Nvml()
    nvml._ask = lambda: {"gpus": gpus, "error": error, "own_access_lost": False, "xids": [], "processes": {}}
    assert judge_by_nvml(nvml.read().host).passed is passed


@pytest.mark.parametrize(("error", "most_tries"), [(ForbiddenError, 10), (SourceError, 240)])
def test_in_an_hour_a_forbidden_probe_is_tried_only_a_few_times(error, most_tries):
    def execute(*_):
        tries.append(error)
        raise error("no")

    tries, clock = [], HandedClock()
    sources = RunSources(SimpleNamespace(runtime=SimpleNamespace(execute=execute)), clock)
    for _ in range(240):
        clock.sleep(15)
        with pytest.raises(SourceError, match="no"):
            sources.probe(container(), every_node=False)
    assert most_tries / 2 < len(tries) <= most_tries


@pytest.mark.parametrize(
    ("spec", "limits", "sidecar_has_gpu", "wants_gpu"),
    [
        ({}, {}, False, False),
        ({}, {}, True, True),
        ({"runtimeClassName": "nvidia"}, {}, False, True),
        ({}, {"nvidia.com/gpu": 1}, False, True),
    ],
)
def test_each_way_that_a_pod_gets_a_gpu(spec, limits, sidecar_has_gpu, wants_gpu):
    server = {"name": "ollama", "image": "ollama/ollama", "resources": {"limits": limits}}
    pod = {"metadata": {"uid": "1"}, "spec": spec | {"containers": [server]}}
    assert read_pod(pod, PodSettings((), {}, None, sidecar_has_gpu)).watched[0].wants_gpu == wants_gpu


def test_a_server_outside_any_container_is_found_by_its_command():
    with subprocess.Popen(["/usr/local/bin/ollama serve"], executable="cat", stdin=subprocess.PIPE) as native:
        assert servers_outside_containers([engine_named("ollama")]) == {"ollama": native.pid}


def test_a_load_is_known_to_be_over_only_when_the_poll_that_shows_it_has_been_answered():
    served, container = ServedModels(), scene()[0].assessments[0].container
    served.add(ApiReading(container.run, 100, (Served(name="m"),), took=3), LogHistory(container), lambda _: 0, 0)
    assert served.models["m"].settled_by == 103


def test_a_rest_takes_in_what_jobs_post_and_ends_with_a_job_that_a_remedy_waits_for():
    jobs, seen = Jobs(Clock()), []
    jobs.start(("log",), lambda: [jobs.post(partial(seen.append, line)) for line in range(100)], lambda _: None)
    jobs.gather(3600, until_a_job_ends=True)
    assert seen == list(range(100))
    assert not jobs.is_running("log")
