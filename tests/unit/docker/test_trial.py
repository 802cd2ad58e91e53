"""What a trial container is given, what it shows, and that it goes away."""

import json

import pytest

from staygpu_exporter.engines import ollama
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_watchdog.policy.decision import DRIVER_UPGRADED
from staygpu_watchdog.remedies.restart.trial import try_discovery, try_starting
from tests.unit.docker.fake import GPUS, IMAGE_ID, FakeDocker, container, details

OPENED = "listed\nopened /dev/nvidiactl\nopened /dev/nvidia0\nprobed\n"
DENIED = "listed\nsh: cannot open /dev/nvidiactl: Operation not permitted\nprobed\n"
NO_NODES = "listed\nprobed\n"
COMPUTE = 'time=2025-07-08T06:05:01.233Z level=INFO source=types.go:130 msg="inference compute" '
A_CARD = COMPUTE + (
    'id=GPU-1b2c3d4e-5f60-7182-93a4-b5c6d7e8f901 library=cuda variant=v12 compute=8.6 driver=12.8 name="RTX 3060" '
    'total="11.6 GiB" available="11.4 GiB"\n'
)
NO_CARD = COMPUTE + 'id=0 library=cpu variant="" compute="" driver=0.0 name="" total="31.2 GiB" available="27.5 GiB"\n'
BIND = {"Type": "bind", "Source": "/srv/app", "Destination": "/app", "RW": True}
VOLUME = {"Type": "volume", "Name": "models", "Source": "/var/lib/docker/volumes/m", "Destination": "/m", "RW": True}
ENV = ["PATH=/bin", "HF_TOKEN=secret", "NVIDIA_VISIBLE_DEVICES=all", "PATH_TOKEN=secret", "MY_NVIDIA_KEY=secret"]


def starting(docker, *, had_nodes=True, **fields):
    return try_starting(docker, details(container(**fields)), had_nodes=had_nodes)


def discovery(docker, **fields):
    return try_discovery(docker, details(container(**fields)), ollama.ENGINE)


either_trial = pytest.mark.parametrize("run", [starting, discovery])


@pytest.fixture
def docker():
    return FakeDocker(container())


def request_of(run, **fields):
    docker = FakeDocker()
    run(docker, **fields)
    return docker.call_to("/create").body


def script_of(**fields):
    docker = FakeDocker()
    starting(docker, **fields)
    return docker.call_to("/exec").body["Cmd"][-1]


def test_a_trial_has_the_servers_user_and_its_image_by_id():
    request = request_of(starting, Config={"User": "1000:44"})
    assert request["Image"] == IMAGE_ID
    assert request["User"] == "1000:44"


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "CapAdd": ["SYS_NICE"],
        "CapDrop": ["ALL"],
        "CgroupParent": "gpu.slice",
        "CgroupnsMode": "host",
        "CpusetCpus": "0-3",
        "CpusetMems": "0",
        "DeviceCgroupRules": ["c 195:* rmw"],
        "DeviceRequests": GPUS,
        "Devices": [{"PathOnHost": "/dev/nvidia1", "PathInContainer": "/dev/nvidia0", "CgroupPermissions": "rwm"}],
        "GroupAdd": ["video"],
        "Privileged": True,
        "Runtime": "nvidia",
        "SecurityOpt": ["no-new-privileges"],
        "Ulimits": [{"Name": "memlock", "Soft": -1, "Hard": -1}],
        "UsernsMode": "host",
    }.items(),
)
def test_a_trial_has_the_servers_devices_and_privileges(key, value):
    assert request_of(starting, HostConfig={key: value})["HostConfig"][key] == value


@either_trial
def test_a_trial_joins_no_network_and_publishes_no_port(run):
    ports = {"11434/tcp": [{"HostIp": "0.0.0.0", "HostPort": "21434"}]}
    request = request_of(
        run,
        HostConfig={"NetworkMode": "backend", "PortBindings": ports, "Links": ["/db:/ollama/db"]},
        NetworkSettings={"Networks": {"backend": {"NetworkID": "n1"}}, "Ports": ports},
    )
    assert request["NetworkDisabled"] is True
    assert request["HostConfig"]["NetworkMode"] == "none"
    assert "Links" not in request["HostConfig"]
    assert "backend" not in json.dumps(request)
    assert "21434" not in json.dumps(request)


@pytest.mark.parametrize("key", ["PidMode", "IpcMode"])
def test_a_trial_shares_no_namespace(key):
    assert key not in request_of(starting, HostConfig={key: "container:other"})["HostConfig"]


@either_trial
def test_a_trial_has_only_its_own_label(run):
    labels = {"staygpu.watch": "true", "com.docker.compose.service": "ollama", "traefik.enable": "true"}
    assert request_of(run, labels=labels)["Labels"] == {"staygpu.preflight": "true"}


@either_trial
def test_a_trial_mounts_everything_read_only(run):
    mounts = [BIND, VOLUME, {"Type": "tmpfs", "Destination": "/tmp"}]
    host = request_of(run, Mounts=mounts, HostConfig={"Binds": ["/srv/app:/app"]})["HostConfig"]
    assert host["Mounts"] == [
        {"Type": "bind", "Source": "/srv/app", "Target": "/app", "ReadOnly": True},
        {"Type": "volume", "Source": "models", "Target": "/m", "ReadOnly": True, "VolumeOptions": {"NoCopy": True}},
    ]
    assert "Binds" not in host


def test_a_trial_of_the_start_gets_no_secret_from_the_environment():
    assert request_of(starting, Config={"Env": ENV})["Env"] == ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"]


def test_a_trial_of_the_search_gets_the_whole_environment():
    assert request_of(discovery, Config={"Env": ENV})["Env"] == ENV


def test_a_trial_has_no_sysctl_that_needs_a_network():
    sysctls = {"net.core.somaxconn": "1024", "kernel.shmmax": "1"}
    assert request_of(starting, HostConfig={"Sysctls": sysctls})["HostConfig"]["Sysctls"] == {"kernel.shmmax": "1"}


def test_a_trial_keeps_no_local_log():
    log = {"Type": "json-file", "Config": {"max-size": "1m"}}
    assert request_of(starting, HostConfig={"LogConfig": log})["HostConfig"]["LogConfig"] == {"Type": "none"}


def test_a_trial_tries_a_remote_log_driver():
    log = {"Type": "fluentd", "Config": {"fluentd-address": "logs.invalid:24224"}}
    assert request_of(starting, HostConfig={"LogConfig": log})["HostConfig"]["LogConfig"] == log


@either_trial
def test_a_trial_ends_and_goes_by_itself(run):
    request = request_of(run, HostConfig={"RestartPolicy": {"Name": "always"}})
    assert request["Entrypoint"] == ["sh"]
    assert request["Cmd"][1].removeprefix("sleep ").isdigit()
    assert request["Healthcheck"] == {"Test": ["NONE"]}
    assert request["HostConfig"]["AutoRemove"] is True
    assert "RestartPolicy" not in request["HostConfig"]


@either_trial
def test_a_trial_touches_only_its_own_container(docker, run):
    run(docker)
    name = docker.call_to("/create").query["name"]
    assert name.startswith("staygpu-preflight-")
    assert docker.writes == [
        "POST /containers/create",
        f"POST /containers/{name}/start",
        f"POST /containers/{name}/exec",
        f"DELETE /containers/{name}",
    ]
    assert docker.call_to(name).query == {"force": 1, "v": 1}


@either_trial
@pytest.mark.parametrize("call", ["/start", "/exec"])
@pytest.mark.parametrize("error", ["it broke", "executable file not found"])
def test_a_trial_that_fails_is_removed(docker, run, call, error):
    docker.failures[call] = SourceError(error)
    run(docker)
    assert docker.names == ["ollama"]


@either_trial
def test_a_trial_is_removed_after_an_unexpected_error(docker, run):
    docker.failures["/exec"] = RuntimeError()
    with pytest.raises(RuntimeError):
        run(docker)
    assert docker.names == ["ollama"]


def test_a_trial_that_opens_the_gpu_passes(docker):
    docker.output = OPENED
    assert starting(docker).passed is True


def test_a_failed_removal_does_not_change_the_outcome(docker):
    docker.output = OPENED
    docker.failures["DELETE"] = SourceError("removal is already in progress")
    assert starting(docker).passed is True


@pytest.mark.parametrize("had_nodes", [True, False])
def test_a_trial_that_is_denied_the_gpu_fails(docker, had_nodes):
    docker.output = DENIED
    outcome = starting(docker, had_nodes=had_nodes)
    assert outcome.passed is False
    assert "no-cgroups" in outcome.detail


def test_a_trial_with_a_broken_card_fails(docker):
    docker.output = "listed\nopened /dev/nvidiactl\nsh: cannot open /dev/nvidia0: Input/output error\nprobed\n"
    outcome = starting(docker)
    assert outcome.passed is False
    assert "/dev/nvidia0 gives 'Input/output error'" in outcome.detail


@pytest.mark.parametrize(("had_nodes", "passed"), [(True, False), (False, True)])
def test_a_trial_without_nodes_passes_only_if_the_server_had_none(docker, had_nodes, passed):
    docker.output = NO_NODES
    assert starting(docker, had_nodes=had_nodes).passed is passed


def test_a_missing_script_fails_the_trial_although_the_gpu_opens(docker):
    docker.output = "missing /app/run.sh\n" + OPENED
    outcome = starting(docker)
    assert outcome.passed is False
    assert "needs /app/run.sh" in outcome.detail


@pytest.mark.parametrize(
    ("command", "path"),
    [("/app/server", "/app/server"), ("sh run.sh", "/app/run.sh"), ("llama-server --model=/m/a.gguf", "/m/a.gguf")],
)
def test_a_trial_looks_for_the_files_that_the_command_takes_from_a_mount(command, path):
    script = script_of(command=command, Mounts=[BIND, VOLUME], Config={"WorkingDir": "/app"})
    assert f"[ -e {path} ] || echo missing {path};" in script


@pytest.mark.parametrize("command", ["/bin/ollama serve", "sh /application/run.sh", "server --out /app/state.json"])
def test_a_trial_looks_for_no_other_file(command):
    assert "echo missing" not in script_of(command=command, Mounts=[BIND])


def test_an_odd_file_name_is_quoted_for_the_shell():
    assert "[ -e '/app/my server' ]" in script_of(Path="/app/my server", Mounts=[BIND])


@either_trial
@pytest.mark.parametrize(
    ("call", "error", "detail"),
    [
        ("/start", "nvml error: driver/library version mismatch: unknown", DRIVER_UPGRADED),
        ("/create", "invalid mount config: bind source path does not exist: /srv/app", "mounts, /srv/app, is gone"),
        ("/start", "error running hook: stdout: , stderr: driver not loaded: unknown", "(driver not loaded)"),
    ],
    ids=["an upgraded driver", "a missing mount", "a failing hook"],
)
def test_a_trial_that_does_not_start_fails_and_says_why(docker, run, call, error, detail):
    docker.failures[call] = SourceError(error)
    outcome = run(docker)
    assert outcome.passed is False
    assert detail in outcome.detail


@either_trial
@pytest.mark.parametrize(
    ("call", "error", "detail"),
    [
        ("/create", NotFoundError("No such image"), "No such image"),
        ("/start", SourceError('exec: "sh": executable file not found in $PATH'), "no `sh`"),
        ("/exec", ForbiddenError("the socket proxy does not allow it"), "socket proxy"),
    ],
    ids=["no image", "no shell", "no exec"],
)
def test_a_trial_that_cannot_be_run_shows_nothing(docker, run, call, error, detail):
    docker.failures[call] = error
    outcome = run(docker)
    assert outcome.passed is None
    assert detail in outcome.detail


def test_a_probe_that_times_out_shows_nothing(docker):
    docker.failures["/exec"] = SourceError("does not answer in time")
    assert starting(docker).passed is None


def test_a_proxys_refusal_of_a_trial_of_the_start_reaches_the_caller(docker):
    docker.failures["/create"] = ForbiddenError("no")
    with pytest.raises(ForbiddenError):
        starting(docker)


def test_a_proxys_refusal_of_a_trial_of_the_search_shows_nothing(docker):
    docker.failures["/create"] = ForbiddenError("no")
    assert discovery(docker).passed is None


@pytest.mark.parametrize(("output", "passed"), [(A_CARD, True), (NO_CARD, False)], ids=["a card", "the CPU"])
def test_a_trial_of_the_search_passes_only_if_the_server_finds_a_card(docker, output, passed):
    docker.output = output
    assert discovery(docker).passed is passed
    assert docker.call_to("/exec").body["Cmd"][-1] == ollama.ENGINE.discovery_script


@either_trial
def test_a_trial_whose_exec_times_out_shows_nothing(run):
    def execute(*_):
        raise SourceError("does not answer in time")

    docker = FakeDocker()
    docker.execute = execute
    assert run(docker).passed is None
