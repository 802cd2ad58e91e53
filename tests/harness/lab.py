"""The lab of tests/lab, from Python."""

import ctypes
import json
import os
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from staygpu import VERSION
from tests.harness import PROJECT, fetch, run, until

CACHE = Path(os.environ.get("LAB_CACHE", "/var/tmp/gpulab-cache"))
os.environ["PATH"] = f"{CACHE}/debian/bin:{os.environ['PATH']}"  # Docker, Prometheus and the peers are unpacked there
GPU = ("--gpus", "all")
LONG = 4000  # tokens: ten seconds or more
GATEWAY = "172.17.0.1"  # where a container finds the test, inside the lab's namespace
IMAGE = f"staygpu:{VERSION}"
LLAMA_IMAGE = "ghcr.io/ggml-org/llama.cpp:server-cuda"
CURRENT_LLAMA_IMAGE = "ghcr.io/ggml-org/llama.cpp:server-vulkan"
BASE_IMAGE = re.search(r"FROM (python\S+)", (PROJECT / "Dockerfile").read_text())[1]
OLLAMA_VERSION = "0.24.0"  # for the shipped files, whose `latest` the lab cannot pull
NEW_ENGINE = ("-e", "OLLAMA_NEW_ENGINE=1")
OLLAMAS = {
    "0.9.0-llamacpp": ("0.9.0", ()),
    "0.9.0-own": ("0.9.0", NEW_ENGINE),
    "0.24.0-llamacpp": ("0.24.0", ()),
    "0.24.0-own": ("0.24.0", NEW_ENGINE),
}
SERVERS = (*OLLAMAS, "llama-server")
_SWITCHES = ("total", "squeeze", "mismatch", "unplugged", "hang", "xid", "badname", "denied", "old", "slowed")


def is_installed():
    return os.geteuid() == 0 and (CACHE / "monitoring.tar").exists()


@contextmanager
def network_namespace(name):
    """Moves this thread, and so the threads and processes that it starts, where no route leads out."""

    def enter(file):
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns")

    with Path("/proc/thread-self/ns/net").open() as outside, Path("/run/netns", name).open() as inside:
        enter(inside)
        try:
            yield
        finally:
            enter(outside)


class Lab:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="lab-", dir="/var/tmp"))
        self.path.chmod(0o755)
        self.socket, self.ledger = self.path / "docker.sock", self.path / "ledger"
        self.variables = {"LAB": str(self.path), "DOCKER_HOST": f"unix://{self.socket}", "DOCKER_BUILDKIT": "0"}
        self.nvml = {"LD_LIBRARY_PATH": str(self.path / "host-driver")}
        self._built = False

    def __enter__(self):
        self.script("up")
        return self

    def __exit__(self, *_):
        self.script("down")
        shutil.rmtree(self.path, ignore_errors=True)

    @property
    def environment(self):
        return os.environ | self.variables

    def script(self, *arguments, name="lab", **options):
        return run(PROJECT / "tests/lab" / name, *arguments, env=self.environment, **options)

    def docker(self, *arguments, **options):
        return run("docker", *arguments, env=self.environment, **options).stdout.strip()

    def network(self):
        return network_namespace(self.path.name)

    def names(self):
        return sorted(self.docker("ps", "-a", "--format", "{{.Names}}").split())

    def clear(self):
        for switch in _SWITCHES:
            (self.ledger / switch).unlink(missing_ok=True)
        self.script("start")
        if names := self.names():
            self.docker("rm", "-fv", *names, check=False)
        self.docker("volume", "prune", "-f")

    def switch(self, name, size=0):
        with (self.ledger / name).open("w") as file:
            file.truncate(size)

    def mend(self, name):
        (self.ledger / name).unlink()

    def reinstall_the_driver(self):
        """As a package manager does, which leaves running containers with a deleted library."""
        library = self.path / "driver/libnvidia-ml.so.1"
        copy = shutil.copy(library, self.path)
        library.unlink()
        shutil.move(copy, library)

    def ollama(self, name="box", version="0.9.0", options=GPU):
        self.script("ollama", name, version, *options)
        return Ollama(self, name)

    def stand_in(self, *options):
        """For Ollama 0.30 and later. Its models are tiny, and the same in shards as halves and thirds."""
        self.script("image", image := "ollama/ollama:stand-in")
        self.docker("run", "-d", "--name", "box", *GPU, *options, image)
        (box := Ollama(self, "box")).wait_until_up()
        return box

    def serve(self, server, *options):
        """One of SERVERS or the stand-in, by default with one slot."""
        if server == "stand-in":
            return self.stand_in(*options)
        if server == "llama-server":
            return LlamaServer(self, "-m", "/models/tiny.gguf", "-np", "1", options=(*GPU, *options))
        version, engine = OLLAMAS[server]
        return self.ollama("box", version, (*GPU, *engine, "-e", "OLLAMA_NUM_PARALLEL=1", *options))

    def wrapped_ollama(self, script, version="0.24.0", options=GPU):
        """Under a shell that runs this script."""
        self.script("image", image := f"ollama/ollama:{version}")
        self.docker("run", "-d", "--name", "box", *options, "--entrypoint", "sh", image, "-c", script)
        (box := Ollama(self, "box")).add_model()
        return box

    def add_llama_server(self, name):
        """Copies the real one into that container, as /app/bin/llama-server."""
        if not (self.path / "app").exists():
            self.script("image", LLAMA_IMAGE)
            source = self.docker("create", LLAMA_IMAGE)
            self.docker("cp", f"{source}:/app", self.path / "app")
            self.docker("rm", source)
        self.docker("cp", f"{self.path}/app/.", f"{name}:/app")

    def hold_vram(self, name, size):
        """Starts a container that holds that much of the card, as a locked file in the ledger."""
        script = f"import fcntl, time; f = open('/run/simgpu/held-{name}', 'w')\n"
        script += f"fcntl.lockf(f, fcntl.LOCK_EX); f.truncate({size}); time.sleep(999)"
        (self.ledger / f"held-{name}").unlink(missing_ok=True)
        self.script("image", BASE_IMAGE)
        self.docker("run", "-d", "--name", name, *GPU, "--stop-signal", "KILL", BASE_IMAGE, "python", "-c", script)
        until(lambda: (self.ledger / f"held-{name}").stat().st_size == size)

    def build_image(self):
        if not self._built:
            self.script("image", BASE_IMAGE)
            self.docker("build", "-q", "--network", "none", "-t", IMAGE, PROJECT)
            self._built = True


class Box:
    def __init__(self, lab, name, port=11434):
        self.lab, self.name, self.port = lab, name, port

    def inspect(self):
        return json.loads(self.lab.docker("inspect", self.name))[0]

    def container_id(self):
        return self.inspect()["Id"]

    def started_at(self):
        return self.inspect()["State"]["StartedAt"]

    def is_running(self):
        return self.inspect()["State"]["Running"]

    def url(self, path=""):
        networks = self.inspect()["NetworkSettings"]["Networks"].values()
        if not (address := next((network["IPAddress"] for network in networks), None)):
            raise ConnectionError(f"{self.name} has no address")
        return f"http://{address}:{self.port}{path}"

    def address(self):
        return urlsplit(self.url()).hostname, self.port

    def api(self, path, body=None):
        answer = fetch(self.url(path), body and json.dumps(body).encode(), timeout=300)
        return json.loads(answer.splitlines()[-1])

    def log(self):
        return run(
            "sh", "-c", 'docker logs "$0" 2>&1', self.name, env=os.environ | self.lab.variables, errors="replace"
        ).stdout

    def revoke(self):
        self.lab.script("revoke", self.name)

    def processes(self, words):
        """Those whose command has these words, oldest first."""
        found, container_id = [], self.container_id()
        for each in psutil.process_iter(["cmdline", "create_time"]):
            with suppress(OSError):
                is_own = container_id in Path(f"/proc/{each.pid}/cgroup").read_text()
                found += [each] * (is_own and words in " ".join(each.info["cmdline"] or ()))
        return sorted(found, key=lambda each: (each.info["create_time"], each.pid))

    def runner(self):
        return until(lambda: self.processes(" --model ") or self.processes(" -m /"))[-1]

    def begin_a_long_answer(self, pool):
        """Gives the request's future and the runner, once that is working."""
        request, runner = pool.submit(self.ask, 100_000), self.runner()
        until(lambda: runner.cpu_percent(0.3) > 10)
        return request, runner


class Ollama(Box):
    def add_model(self, name="tiny", recipe="Modelfile"):
        if not self.lab.docker("exec", self.name, "ls", "/model", check=False):
            self.lab.docker("cp", self.lab.path / "model", f"{self.name}:/")
        self.wait_until_up()
        self.lab.docker("exec", self.name, "ollama", "create", name, "-f", f"/model/{recipe}")

    def wait_until_up(self):
        until(lambda: self.api("/api/version"))

    def load(self, **body):
        return self.api("/api/generate", {"model": "tiny", **body})

    def ask(self, tokens=5, **body):
        return self.load(**{"prompt": "hello", "stream": False, "options": {"num_predict": tokens}} | body)

    def request(self, tokens, prompt="a", *, stream=False):
        return "/api/generate", {
            "model": "tiny",
            "prompt": prompt,
            "stream": stream,
            "options": {"num_predict": tokens},
        }

    def loaded(self):
        return self.api("/api/ps")["models"]

    def unload(self):
        self.load(keep_alive=0)
        until(lambda: not self.loaded(), every=0.3)

    def fall_back(self):
        """The whole fault: the loss, an unload, and the next load."""
        self.revoke()
        self.unload()
        self.load()

    def starts(self):
        return self.log().count('msg="Listening on')

    def placements(self):
        return placements_in(self.log())


class LlamaServer(Box):
    def __init__(self, lab, *arguments, options=GPU):
        super().__init__(lab, "box", port=8080)
        lab.script("image", LLAMA_IMAGE)
        mount = f"{lab.path}/model/tiny.gguf:/models/tiny.gguf:ro"
        lab.docker(
            "run", "-d", "--name", "box", "-v", mount, *options, LLAMA_IMAGE, "-t", "1", "-c", "8192", *arguments
        )
        until(lambda: self.api("/health"))

    def request(self, tokens, prompt="a", *, stream=False):
        body = {"model": "tiny", "prompt": prompt, "n_predict": tokens, "stream": stream}
        return "/completion", body | {"grammar": "root ::= [a-z]+", "ignore_eos": True}

    def ask(self, tokens=3):
        return self.api(*self.request(tokens))


class CurrentLlamaServer(LlamaServer):
    """Debian unstable's, on its own default port. A load takes a minute or so, to compile shaders on the CPU."""

    def __init__(self, lab, *arguments, options=()):
        Box.__init__(self, lab, "box", port=9931)
        lab.script("image", CURRENT_LLAMA_IMAGE)
        options = ("-v", f"{lab.path}/model:/models:ro", *options)
        lab.docker("run", "-d", "--name", "box", *options, CURRENT_LLAMA_IMAGE, "-t", "1", "--no-warmup", *arguments)
        until(lambda: self.api("/health"), within=300, every=0.5)

    @classmethod
    def router_with_two_loads_at_once(cls, lab):
        """`whole` has all five layers on the GPU, and `part` two."""
        presets = "[whole]\nmodel = /models/tiny.gguf\n[part]\nmodel = /models/embed.gguf\nn-gpu-layers = 2\n"
        (lab.path / "model/presets.ini").write_text(presets)
        box = cls(lab, "--models-preset", "/models/presets.ini", "-lv", "4")
        url = box.url("/models/load")
        for name in ("whole", "part"):
            fetch(url, json.dumps({"model": name}).encode())
        until(lambda: {model["status"]["value"] for model in box.api("/models")["data"]} == {"loaded"}, 300, 0.5)
        return box


def placements_in(log):
    """Where each finished load went, read without staygpu's own rules."""
    found = []
    for load in log.split(" --model ")[1:]:
        said, *finished = re.split('msg="llama(?: runner|-server) started', load)
        weights = re.search(r'CUDA0 model buffer size|"model weights" (buffer|device)=CUDA0', said)
        if finished:
            found.append("gpu" if weights and "failed to initialize CUDA" not in said else "cpu")
    return found
