"""The shipped Compose files, run in the lab."""

import json
import os
import re
import shutil
import urllib.error
import urllib.request

from tests.harness import PROJECT, fetch, run
from tests.harness.lab import BASE_IMAGE, CACHE, OLLAMA_VERSION, Box, Ollama
from tests.harness.sidecar import Endpoint

_SHIPPED = ("compose.yaml", "Dockerfile", ".dockerignore", "pyproject.toml", "requirements.txt", "README.md")


class Compose:
    own, sidecar = "staygpu-staygpu-1", Endpoint("http://127.0.0.1:11487/")

    def __init__(self, lab, directory):
        self.lab, self.directory, self.options = lab, directory, []
        self.variables = {"DOCKER_SOCKET": str(lab.socket), "HOST_RUN": str(lab.path / "run")}
        self.variables["OLLAMA_VERSION"] = OLLAMA_VERSION
        for name in ("cli", "exporter", "watchdog", "deploy", "dashboards"):
            shutil.copytree(PROJECT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in _SHIPPED:
            shutil.copy(PROJECT / name, directory)
        lab.script("image", f"ollama/ollama:{OLLAMA_VERSION}")

    def __call__(self, *arguments, check=True):
        program, variables = CACHE / "compose/bin/docker-compose", os.environ | self.lab.variables | self.variables
        return run(program, *self.options, *arguments, cwd=self.directory, env=variables, check=check)

    def up(self, *arguments, proxy=None):
        if proxy:
            self._stand_in_for_the_proxy(f"deploy/proxy/{proxy}.yaml")
        self("up", "-d", *arguments)
        ollama = Ollama(self.lab, "staygpu-ollama-1")
        ollama.add_model()
        return ollama

    def nvml_containers(self):
        return [name for name in self.lab.names() if name.startswith("staygpu-nvml-")]

    def as_released(self):
        """With the GPU reserved, as the Compose files of 0.1.0 and 0.2.0 have it."""
        reservation = {"devices": [{"driver": "nvidia", "count": "all", "capabilities": ["gpu", "utility"]}]}
        override = {"services": {"staygpu": {"deploy": {"resources": {"reservations": reservation}}}}}
        (self.directory / "compose.override.yaml").write_text(json.dumps(override))

    def staygpu(self, *arguments, check=True):
        return self("exec", "-T", "staygpu", "staygpu", *arguments, check=check)

    def _stand_in_for_the_proxy(self, override):
        """The proxy's image cannot be pulled, so the filter gets its name, and the shipped flags."""
        (line,) = re.findall(rf"COMPOSE_FILE=\S*{override}.*", (PROJECT / "docs/security.md").read_text())
        (self.directory / ".env").write_text(line)
        image, context = re.search(r"image: (\S+)", (PROJECT / override).read_text())[1], self.directory / "proxy"
        context.mkdir()
        shutil.copy(PROJECT / "tests/harness/socket_filter.py", context)
        (context / "Dockerfile").write_text(
            f'FROM {BASE_IMAGE}\nCOPY *.py /\nENTRYPOINT ["python", "/socket_filter.py"]'
        )
        self.lab.docker("build", "-q", "-t", image, context)

    def refused(self):
        log = Box(self.lab, "staygpu-socket-proxy-1").log()
        assert "allowed GET" in log
        return {" ".join(call) for call in re.findall(r"refused (\w+) /v[\d.]+/(\S+)", log)}

    def proxy_answers(self, method, path):
        url = Box(self.lab, "staygpu-socket-proxy-1", port=2375).url(f"/v1.41/{path}")
        try:
            fetch(urllib.request.Request(url, method=method))
        except urllib.error.HTTPError as error:
            return error.code
        return 200
