"""The lab's llama-server, made to look like a current one: it is called `llama serve`, and listens on 9931 unasked."""

import psutil

from staygpu_exporter.runtimes.docker.api import DockerApi
from staygpu_exporter.runtimes.docker.runtime import DockerRuntime
from tests.harness import until
from tests.harness.lab import GPU, LLAMA_IMAGE, Box, LlamaServer

SCRIPT = "LLAMA_ARG_PORT=9931 exec -a '/app/llama serve' /app/bin/llama-server -m /model/tiny.gguf -t 1 --alias mine"


def port_of_the_server():
    (container,) = DockerRuntime(DockerApi(), (), {}, watch_all=False).containers().watched
    return container.api_port


def test_it_is_known_as_a_runner_and_as_a_server_on_the_newer_port(lab, start):
    lab.script("image", LLAMA_IMAGE)
    options = (*GPU, "-v", f"{lab.path}/model:/model:ro", "--entrypoint", "bash")
    lab.docker("run", "-d", "--name", "box", *options, LLAMA_IMAGE, "-c", SCRIPT)
    box = Box(lab, "box", port=9931)
    until(lambda: box.api("/health"))
    assert port_of_the_server() == 9931

    sidecar = start("--interval", "1", "--stuck-after", "5", "--mode", "observe")
    sidecar.wait_for("model_placement", model="mine", placement="gpu")  # its log hides that, so the runner's VRAM tells
    psutil.Process(box.inspect()["State"]["Pid"]).suspend()
    sidecar.wait_for("fault_active", cause="server_stuck")


def test_an_older_build_keeps_its_port(lab):
    LlamaServer(lab, "-m", "/models/tiny.gguf")
    assert port_of_the_server() == 8080
