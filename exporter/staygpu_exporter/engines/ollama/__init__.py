"""Ollama, from 0.1.45 on. No rule depends on the version, so a newer release gets them all."""

import re

from staygpu_exporter.engines.ollama import discovery, loading
from staygpu_exporter.engines.ollama.api import API
from staygpu_exporter.engines.ollama.options import read_runner
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.text import MIB

# With a home and models of its own, it touches nothing of the user's. It ends with its container.
_DISCOVERY_SCRIPT = (
    "export HOME=/dev/shm OLLAMA_MODELS=/dev/shm/models OLLAMA_HOST=127.0.0.1:11434; (ollama serve 2>&1 &) | "
    """while read -r line; do case $line in *'msg="inference compute"'*) echo "$line"; break;; esac; done"""
)
# A llama-server that someone starts by hand does not have these flags in this order.
_OWN_RUNNER = (
    r"\S*/(?:ollama runner |ollama_llama_server |llama-server --model \S+ --port \d+ --host \S+ --no-webui --offline )"
)


def _serves(command: str) -> bool:
    """A script that names no verb is taken for a server."""
    client = r" (pull|push|run|create|list|ls|ps|show|cp|rm|stop|--version|--help)( |$)|\b(ba)?sh$(?<!\.sh)"
    return bool(re.search(r"\b(serve|start)\b", command)) or not re.search(client, command)


ENGINE = Engine(
    name="ollama",
    image="ollama/ollama",
    program="ollama (serve|start)",
    rules=(*discovery.RULES, *loading.RULES),
    runs_llama_cpp=True,
    searches_at_start=True,
    picks_layers=True,
    reserve=457 * MIB,
    reloads_by_itself=True,
    logs_requests=True,
    api=API,
    discovery_script=_DISCOVERY_SCRIPT,
    runner=read_runner,
    own_runner=_OWN_RUNNER,
    serves=_serves,
    cpu_only=lambda _, environment: environment.get("OLLAMA_LLM_LIBRARY", "").startswith("cpu"),
)
