"""Which options of Ollama's a runner was started with, as far as its command line or its load request shows."""

import re

from staygpu_exporter.engines.ggml import arguments
from staygpu_exporter.engines.ggml.arguments import option
from staygpu_exporter.model.facts import RunnerArguments, RunnerOptions
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import integer_in

_DEFAULT_BATCH = 512


def read_runner(command: str) -> RunnerArguments | None:
    found = arguments.read_runner(command)
    return with_options(found, command) if found else None


def with_options(found: RunnerArguments, command: str) -> RunnerArguments:
    batch, threads, main_gpu = (
        integer_in(option(command, *names) or "")
        for names in (("--batch-size", "-b"), ("--threads", "-t"), ("--main-gpu",))
    )
    mmap = not re.search(" --no-mmap| --load-mode none", command)
    if " --no-webui" in command:  # from 0.30, which picks the batch by itself and passes the others only if named
        named = {"num_gpu": found.gpu_layers, "num_thread": threads, "main_gpu": main_gpu}
        return replace(found, options=_options(named, {"num_batch": batch}, mmap=mmap))
    options = _of_own_runner(batch, threads, main_gpu, found.context, mmap=mmap)
    return replace(found, options=options) if batch else found  # without one, the options came by a request


def options_in_request(request: str, context: int | None) -> RunnerOptions:
    """From 0.11.5 to 0.24 the server sends them to the runner, and logs that."""
    fields = dict(re.findall(r"\b(BatchSize|NumThreads|MainGPU|UseMmap):(\w{1,9})", request))
    batch, threads, main_gpu = (integer_in(fields.get(name, "")) for name in ("BatchSize", "NumThreads", "MainGPU"))
    return _of_own_runner(batch, threads, main_gpu, context, mmap=fields.get("UseMmap") == "true")


def _of_own_runner(
    batch: int | None, threads: int | None, main_gpu: int | None, context: int | None, *, mmap: bool
) -> RunnerOptions:
    """The server cuts the batch down to the context."""
    named = {"num_batch": None if batch in (_DEFAULT_BATCH, context) else batch, "main_gpu": main_gpu or None}
    return _options(named, {"num_thread": threads}, mmap=mmap)


def _options(named: dict[str, int | None], shown: dict[str, int | None], *, mmap: bool) -> RunnerOptions:
    shown = shown | {"use_mmap": True} if mmap else {"use_mmap": False} | shown
    return RunnerOptions(*({key: value for key, value in each.items() if value is not None} for each in (named, shown)))
