"""What a runner's command line says, whether it comes from a log or from the process table."""

import re

from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import integer_in, plain

_RUNNER = re.compile(r"^\S*(?:ollama|llama[-_]server)")
_TENSORS_IN_RAM = re.compile(r" (?:--(?:n-)?cpu-moe|-n?cmoe|--override-tensor|-ot)\b")
_DIGEST = re.compile(r"sha256[-:/\\]+([0-9a-f]{12})")


def model_key(path: str) -> str:
    """One name for a model file, however a log, an API or a command line spells its path."""
    digest = _DIGEST.search(path)
    return f"sha256-{digest[1]}" if digest else plain(path, 200)


def option(command: str, *names: str) -> str | None:
    """The last value of an option. Commands are logged unquoted, so a value runs to the next option."""
    after_the_dash = "|".join(name.removeprefix("-") for name in names)  # a fixed first character speeds the search
    values = re.findall(rf"-(?<!\S-)(?:{after_the_dash})[ =](.{{1,500}}?)(?= --?[a-z]|$)", command)
    return values[-1] if values else None


def read_arguments(command: str) -> RunnerArguments:
    model = option(command, "--model", "-m")
    context = integer_in(option(command, "--ctx-size", "-c") or "")
    parallel = integer_in(option(command, "--parallel", "-np") or "") or 1
    gpu_layers = integer_in(option(command, "--n-gpu-layers", "--gpu-layers", "-ngl") or "")
    return RunnerArguments(
        model=model_key(model) if model else None,
        context=context // max(parallel, 1) if context else None,
        slots=max(parallel, 1),
        cpu_requested=gpu_layers == 0 or option(command, "--device", "-dev") == "none",
        gpu_layers=gpu_layers,
        cpu_build=bool(re.search(r"runners[/\\]+cpu", command)),
    )


def read_runner(command: str) -> RunnerArguments | None:
    """None unless the command runs a model. Servers also start runners to search for GPUs."""
    arguments = read_arguments(command)
    downloads_one = "llama-server" in command and "--models-" not in command and " -hf " in f"{command} "
    if not (_RUNNER.match(command) and (arguments.model or downloads_one)):
        return None
    port = integer_in(option(command, "--port") or "")
    return replace(arguments, port=port, keeps_tensors_in_ram=bool(_TENSORS_IN_RAM.search(command)))
