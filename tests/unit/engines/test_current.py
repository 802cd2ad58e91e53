"""What changed with llama.cpp 0.7 and Ollama 0.40."""

import os
import socket

import pytest

from staygpu_exporter.diagnose.verdict import diagnose
from staygpu_exporter.engines.catalog import engine_of, scanner
from staygpu_exporter.engines.ggml.arguments import read_runner
from staygpu_exporter.model import facts
from staygpu_exporter.model.grant import Platform
from staygpu_exporter.runtimes.docker.container import SidecarNetwork, read_container
from staygpu_exporter.runtimes.kubernetes.pod import PodSettings, read_pod
from staygpu_exporter.runtimes.ports import listening_ports
from tests.harness import LOGS
from tests.unit.docker.fake import container, details

ROUTER = (LOGS / "lab-llama-server-b11669-router.log").read_text()
IMAGE = "ghcr.io/ggml-org/llama.cpp:server-cuda"


@pytest.mark.parametrize("starts", [1, 2])
def test_a_routers_loads_at_once_keep_their_own_layers(starts):
    assert ROUTER.rindex("load_model: loading model '") < ROUTER.index("offloaded"), "the recorded loads must overlap"
    diagnosis = diagnose(iter([ROUTER * starts]))
    layers = [(load.model, load.layers) for load in diagnosis.loads]
    assert layers == [("/models/embed.gguf", (2, 5)), ("/models/tiny.gguf", (5, 5))] * starts
    assert diagnosis.version == "b11669"


def test_the_version_of_a_numbered_release():
    (entry,) = scanner().scan("version: 0.7.0-dev (build 11719, commit 5aeac37a3)\n")
    assert entry.fact == facts.VersionShown("b11719")


@pytest.mark.parametrize(
    ("command", "engine"),
    [
        ("/app/llama serve -m /a.gguf", "llama-server"),
        ("llama serve -hf someone/model", "llama-server"),
        ("/bin/ollama serve", "ollama"),
        ("llama cli -m /a.gguf", None),
        ("llama server-notes -m /a.gguf", None),
    ],
)
def test_llama_serve_is_llama_server(command, engine):
    found = engine_of(command=command)
    assert (found.name if found.is_known else None) == engine
    assert bool(read_runner(command)) == (engine == "llama-server")


@pytest.mark.parametrize(
    ("flag", "context"), [("", 512), ("--kv-unified", 8192), ("-kvu", 8192), ("--no-kv-unified", 512)]
)
def test_a_cache_that_all_slots_share_is_not_divided(flag, context):
    arguments = read_runner(f"llama-server --model /m -c 8192 -np 16 {flag} --port 1")
    assert (arguments.context, arguments.context * arguments.slots) == (context, 8192)


@pytest.mark.parametrize(
    ("arguments", "variables", "listening", "asked", "port"),
    [
        ("", {}, {9931}, [9931], 9931),
        ("", {}, {8080}, [8080], 8080),
        ("", {}, {8080, 9931}, [8080], 8080),
        ("", {}, set(), [8080, 9931], 8080),
        ("", {"LLAMA_ARG_PORT": "8080"}, {9931}, [8080], 8080),
        ("--port 81", {"LLAMA_ARG_PORT": "8080"}, {9931}, [81], 81),
    ],
)
def test_a_port_that_is_not_named_is_the_default_that_listens(arguments, variables, listening, asked, port):
    fields = {"Config": {"Env": list(map("=".join, variables.items()))}, "HostConfig": {"NetworkMode": "host"}}
    box = details(container(image=IMAGE, command=f"/app/llama-server {arguments}", **fields))
    on_docker = read_container(box, box, Platform(name="docker"), SidecarNetwork(), None, lambda: listening)

    environment = [{"name": name, "value": value} for name, value in variables.items()]
    spec = {"name": "box", "image": IMAGE, "args": arguments.split(), "env": environment}
    pod = {"metadata": {"uid": "1"}, "spec": {"containers": [spec]}}
    (in_a_pod,) = read_pod(pod, PodSettings((), {}, None, has_gpu=False, listening=lambda: listening)).watched
    for seen in (on_docker, in_a_pod):
        assert (seen.api_urls, seen.api_port) == (tuple(f"http://127.0.0.1:{each}" for each in asked), port)


def test_only_a_socket_that_listens_counts():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        ports = listening_ports(os.getpid())
        assert (server.getsockname()[1] in ports, client.getsockname()[1] in ports) == (True, False)
