"""The shipped Compose files, run in the lab."""

import os
import shutil

from tests.harness import PROJECT, run
from tests.harness.lab import CACHE, Ollama
from tests.harness.sidecar import Endpoint

_SHIPPED = ("compose.yaml", "Dockerfile", ".dockerignore", "pyproject.toml", "requirements.txt", "README.md")


class Compose:
    server, sidecar = "staygpu-ollama-1", Endpoint("http://127.0.0.1:11487/")

    def __init__(self, lab, directory):
        self.lab, self.directory, self.options = lab, directory, []
        self.variables = {"DOCKER_SOCKET": str(lab.socket)}
        for name in ("cli", "exporter", "watchdog", "deploy", "dashboards"):
            shutil.copytree(PROJECT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in _SHIPPED:
            shutil.copy(PROJECT / name, directory)
        lab.script("image", "ollama/ollama:0.24.0")

    def __call__(self, *arguments, check=True):
        program, variables = CACHE / "compose/bin/docker-compose", os.environ | self.lab.variables | self.variables
        return run(program, *self.options, *arguments, cwd=self.directory, env=variables, check=check)

    def up(self, *arguments):
        self("up", "-d", *arguments)
        ollama = Ollama(self.lab, self.server)
        ollama.add_model()
        return ollama
