"""The guest of tests/guest, from Python: real systemd, cgroup v2, Docker and Podman."""

import json
import os
import shutil
import socket
import tempfile
from pathlib import Path

from tests.harness import PROJECT, run, until
from tests.harness.lab import CACHE, IMAGE, OLLAMA_VERSION, Ollama
from tests.harness.sidecar import Endpoint

NODES = ("nvidiactl", "nvidia0", "nvidia1", "nvidia-uvm")
SIDECAR = "staygpu-staygpu-1"


class Guest:
    def __init__(self, lab):
        self.lab, self.path = lab, Path(tempfile.mkdtemp(prefix="guest-", dir="/var/tmp"))
        self.variables = {"GUEST": str(self.path), "DOCKER_HOST": f"unix://{self.path}/docker.sock"}

    def __enter__(self):
        self.script("up", timeout=900)
        try:
            self._furnish()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.script("down")
        shutil.rmtree(self.path, ignore_errors=True)

    def _furnish(self):
        """The lab's simulated driver, and the shipped image, flattened so that there is less to unpack."""
        self.run("sh", "-c", "mkdir -pm 1777 /root/card/ledger && docker import /root/busybox.tar busybox")
        self.script("put", self.lab.path / "driver", "/root/card")
        self.script("put", self.lab.path / "model", "/root")
        self.run("systemctl", "restart", "card")  # so that the CDI file has the driver's libraries
        with self.lab.network():
            self.lab.build_image()
        self.lab.script("image", f"ollama/ollama:{OLLAMA_VERSION}")
        for image in (IMAGE, f"ollama/ollama:{OLLAMA_VERSION}"):
            self._copy_image(image)
        self.sidecar, self._ollama_url = Endpoint(self._forward(11487) + "/"), self._forward(11434)

    def _copy_image(self, image):
        config = json.loads(self.lab.docker("inspect", image))[0]["Config"]
        changes = [f"ENTRYPOINT {json.dumps(config['Entrypoint'])}", f"CMD {json.dumps(config['Cmd'])}"]
        changes += [f"ENV {entry}" for entry in config["Env"]] + [f"USER {config['User'] or 0}"]
        source, archive, root = self.lab.docker("create", image), self.path / "image.tar", self.path / "root"
        self.lab.docker("export", "-o", archive, source)
        self.lab.docker("rm", source)
        unused = (
            "wheels",
            "usr/local/lib/*.a",
            "usr/local/lib/libicu*",
            "usr/local/lib/python*/site-packages/pip",
            "usr/lib/ollama/libggml-cpu-[!x]*",
        )
        root.mkdir()
        run("tar", "-C", root, "--anchored", *(f"--exclude={path}" for path in unused), "-xf", archive)
        run("tar", "-C", root, "--numeric-owner", "-cf", archive, ".")
        shutil.rmtree(root)
        self.docker("import", *(part for change in changes for part in ("-c", change)), archive, image, timeout=900)
        archive.unlink()

    def _forward(self, port):
        with socket.create_server(("127.0.0.1", 0)) as free:
            local = free.getsockname()[1]
        self.script("forward", local, port)
        return f"http://127.0.0.1:{local}"

    def script(self, *arguments, **options):
        return run(PROJECT / "tests/guest/guest", *arguments, env=os.environ | self.variables, **options)

    def run(self, *command, **options):
        return self.script("run", *command, **options).stdout.strip()

    def docker(self, *arguments, **options):
        return run("docker", *arguments, env=os.environ | self.variables, **options).stdout.strip()

    def clear(self):
        if ids := self.docker("ps", "-aq").split():
            self.docker("rm", "-fv", *ids, check=False)
        self.docker("volume", "rm", "-f", "staygpu_staygpu")

    def start_sidecar(self, *, reserves_the_gpu=False, bus="", **variables):
        """From the shipped Compose file. Its health check is left out, as each one takes seconds here."""
        settings = {f"STAYGPU_{name.upper()}": value for name, value in variables.items()}
        settings["DBUS_SYSTEM_BUS_ADDRESS"] = bus
        service = {"environment": settings, "healthcheck": {"disable": True}}
        override = {"services": {"staygpu": service | ({"gpus": "all"} if reserves_the_gpu else {})}}
        (self.path / "override.yaml").write_text(json.dumps(override))
        self.compose("-f", self.path / "override.yaml", "up", "-d", "--no-build", "staygpu")
        until(lambda: self.sidecar.status()["sources"].get("runtime", {}).get("up"), within=300, every=1)
        return self.sidecar

    def compose(self, *arguments):
        program = CACHE / "compose/bin/docker-compose"
        variables = os.environ | self.variables | {"OLLAMA_VERSION": OLLAMA_VERSION}
        return run(program, "-f", PROJECT / "compose.yaml", *arguments, env=variables)

    def start_ollama(self, **service):
        (self.path / "ollama.yaml").write_text(json.dumps({"services": {"ollama": service}}))
        self.compose("-f", self.path / "ollama.yaml", "up", "-d", "ollama")
        ollama = Ollama(self, "staygpu-ollama-1")
        ollama.url = lambda path="": self._ollama_url + path
        self.run("docker", "cp", "/root/model", f"{ollama.name}:/")
        ollama.add_model()
        return ollama

    def start_box(self, name, *options, script="sleep 1d"):
        """With the guest's own client, since the lab's is too old for CDI."""
        socket = "podman/podman.sock" if "podman" in self.variables["DOCKER_HOST"] else "docker.sock"
        options = ("--name", name, "--network", "none", "--stop-signal", "KILL", *options)
        self.run("docker", "-H", f"unix:///run/{socket}", "run", "-d", *options, "busybox", "sh", "-c", script)

    def started_at(self, *names):
        return self.docker("inspect", "-f", "{{.State.StartedAt}}", *names)

    def denied(self, name, nodes=NODES):
        """The nodes that do not open, found without staygpu."""
        script = 'for node; do (true <"/dev/$node") 2>/dev/null || echo "$node"; done'
        return self.docker("exec", name, "sh", "-c", script, "sh", *nodes).split()

    def reload(self, times=1):
        """A reload only arms the loss. The next start of any unit sets it off."""
        self.run(
            "sh",
            "-ec",
            f"for _ in $(seq {times}); do systemctl daemon-reload; systemd-run -q --wait true; done",
            timeout=900,
        )

    def update(self, *names, times=1):
        for turn in range(times):
            self.docker("update", "--cpu-shares", 1000 + turn, *names)
