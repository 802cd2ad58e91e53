"""What a runner's command line says, whether it comes from a log or from the process table."""

import re

from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import integer_in, plain

LLAMA_SERVER = "llama-server|llama serve"
_RUNNER = re.compile(r"^\S*(?:ollama|llama[-_]server|llama serve\b)")
_UNIFIED_CACHE = re.compile(r" (?:--kv-unified|-kvu)(?!\S)")
_TENSORS_IN_RAM = re.compile(r" (?:--(?:n-)?cpu-moe|-n?cmoe|--override-tensor|-ot)\b")
_DIGEST = re.compile(r"sha256[-:/\\]+([0-9a-f]{12})")
_SHARDS = re.compile(r"\.ollama-split-([0-9a-f]{12})-")  # the manifest's digest; the rest differs at each load


def model_key(path: str) -> str:
    """One name for a model file, however a log, an API or a command line spells its path."""
    if shards := _SHARDS.search(path):
        return key_of_shards(shards[1])
    digest = _DIGEST.search(path)
    return f"sha256-{digest[1]}" if digest else plain(path, 200)


def key_of_shards(manifest_digest: str) -> str:
    return f"sha256-{manifest_digest.removeprefix('sha256:')[:12]}"


def option(command: str, *names: str) -> str | None:
    """The last value of an option. Commands are logged unquoted, so a value runs to the next option."""
    after_the_dash = "|".join(name.removeprefix("-") for name in names)  # a fixed first character speeds the search
    values = re.findall(rf"-(?<!\S-)(?:{after_the_dash})[ =](.{{1,500}}?)(?= --?[a-z]|$)", command)
    return values[-1] if values else None


def read_arguments(command: str) -> RunnerArguments:
    model = option(command, "--model", "-m")
    context = integer_in(option(command, "--ctx-size", "-c") or "")
    parallel = integer_in(option(command, "--parallel", "-np") or "") or 1
    caches = 1 if _UNIFIED_CACHE.search(command) else max(parallel, 1)  # one request may fill a cache that all share
    gpu_layers = integer_in(option(command, "--n-gpu-layers", "--gpu-layers", "-ngl") or "")
    return RunnerArguments(
        model=model_key(model) if model else None,
        context=context // caches if context else None,
        slots=caches,
        cpu_requested=gpu_layers == 0 or option(command, "--device", "-dev") == "none",
        gpu_layers=gpu_layers,
        cpu_build=bool(re.search(r"runners[/\\]+cpu", command)),
    )


def read_runner(command: str) -> RunnerArguments | None:
    """None unless the command runs a model. Servers also start runners to search for GPUs."""
    arguments = read_arguments(command)
    downloads_one = re.search(LLAMA_SERVER, command) and "--models-" not in command and " -hf " in f"{command} "
    if not (_RUNNER.match(command) and (arguments.model or downloads_one)):
        return None
    port = integer_in(option(command, "--port") or "")
    return replace(arguments, port=port, keeps_tensors_in_ram=bool(_TENSORS_IN_RAM.search(command)))
