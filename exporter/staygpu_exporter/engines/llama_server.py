"""llama.cpp's server, alone or as a router that starts a child for each model."""

from collections.abc import Mapping
from typing import Any

from staygpu_exporter.engines.ggml.arguments import LLAMA_SERVER, model_key, option, read_arguments, read_runner
from staygpu_exporter.logs.patterns import SIZE
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Api, Call, Engine, Served
from staygpu_exporter.model.errors import ForbiddenError
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.rules import Line, Rule
from staygpu_exporter.text import GIB, integer_in, plain, size_in


def _from_main(text: str, fact: type[facts.Fact], sample: str) -> tuple[Rule, Rule]:
    """The function that logs these was renamed."""
    return (
        Line(f"main: {text}", fact, f"0.00.063.281 I srv          main: {sample}"),
        Line(f"llama_server: {text}", fact, f"srv  llama_server: {sample}"),
    )


def _timing(start: str, sample: str) -> Rule:
    return Line(
        rf"{start} time = +(\d{{1,9}}\.\d{{1,3}}) ms / +(\d{{1,8}}) tokens",
        lambda milliseconds, tokens: facts.Timing(start != "eval", int(tokens), float(milliseconds) / 1000),
        sample,
    )


_RULES: tuple[Rule, ...] = (
    _timing("prompt eval", "prompt eval time =       8.50 ms /    12 tokens"),
    _timing("eval", "       eval time =     750.00 ms /   300 tokens"),
    *_from_main("loading model", facts.ServerStarted, "loading model"),
    *_from_main("model loaded", facts.LoadFinished, "model loaded"),
    *_from_main("exiting due to model loading error", facts.LoadFailed, "exiting due to model loading error"),
    Line(r"llama_server: initializing \.\.\.", facts.ServerStarted, "srv  llama_server: initializing ..."),
    Line(
        r"starting (?:router server|server in router mode)",
        lambda: facts.ServerStarted(routes_to_children=True),
        "srv          main: starting router server, no model will be loaded in this process",
    ),
    Line(
        r"build(?::? |_info: b)(\d{2,6})(?:[ -]\(?[0-9a-f]{7}|, commit )",
        lambda build: facts.VersionShown(f"b{build}"),
        "build: 6153 (3ea913f1c) with cc (Ubuntu 11.4.0) for x86_64-linux-gnu",
    ),
    # It starts ahead of "print_info: ", which would be skipped as text from a model file.
    Line(
        r"common_params_print_info: build (\d{2,6}) \(",
        lambda build: facts.VersionShown(f"b{build}"),
        "cmn  common_param: common_params_print_info: build 11669 (Debian) with GNU 16.2.0 for Linux x86_64",
    ),
    Line(
        r"warning: no usable GPU found",
        lambda: facts.RunnerHasNoGpu(is_final=True),
        "warning: no usable GPU found, --gpu-layers option will be ignored",
    ),
    Line(
        r"system_info: n_threads = [^|\n]{1,60}+\| CPU : ",
        facts.OnlyCpuListed,
        "system_info: n_threads = 4 (n_threads_batch = 4) / 8 | CPU : SSE3 = 1",
    ),
    Line(r"device_info:", facts.RunnerHasNoGpu, "0.00.004.720 I device_info:"),
    Line(
        rf"- (\w{{1,20}}) *: ([^\n]{{1,80}}?) \(({SIZE}), ({SIZE}) free\)",
        lambda device, name, total, free: facts.RunnerCard(device, plain(name), size_in(free), size_in(total)),
        "0.00.004.169 I   - CUDA0   : NVIDIA L4 (22563 MiB, 22370 MiB free)",
    ),
    Line(
        r"load_model: loading model '([^'\n]{1,500})'",
        lambda path: facts.LoadBegan(RunnerArguments(model_key(path)), new_process=False),
        "srv    load_model: loading model '/models/tiny.gguf'",
    ),
    # The only line that ends a load after a sleep.
    Line(
        r"load_model: initializing(?: slots|, n_slots)",
        facts.LoadFinished,
        "srv    load_model: initializing slots, n_slots = 4",
    ),
    Line(
        r"load_model: failed to load model(?:, '([^'\n]{1,500})')?",
        lambda path: facts.LoadFailed(model=path and model_key(path)),
        "srv    load_model: failed to load model, 'a.gguf'",
    ),
    Line(r"failed to reload model after sleeping", facts.LoadFailed, "failed to reload model after sleeping"),
    Line(r"entering sleeping state", facts.ModelUnloaded, "srv  handle_sleep: server is entering sleeping state"),
    Line(r"stopping model instance", facts.ModelUnloaded, "srv        unload: stopping model instance name=tiny"),
    Line(
        r"\| (?:processing task|(stop) processing)",
        lambda stop: facts.RequestSeen(ended=bool(stop)),
        "slot launch_slot_: id  3 | task 0 | processing task, is_child = 0",
    ),
)


def _loaded_models(call: Call, _notes: dict[str, Any]) -> list[Served]:
    """/slots and /metrics would wake a sleeping model, and a `?model=` would load one."""
    models = call("/models")["data"]
    if all("status" in model for model in models):
        return [_routed(model) for model in models if model["status"]["value"] in ("loaded", "loading")]
    try:
        properties = call("/props")
    except ForbiddenError:  # it needs the API key, which /models does not
        properties = {}
    if properties.get("is_sleeping"):
        return []
    path = properties.get("model_path")
    return [Served(name=models[0]["id"], key=model_key(path) if path else None, size=_size(models[0]), permanent=True)]


def _routed(model: Mapping[str, Any]) -> Served:
    key = read_arguments(" ".join(model["status"].get("args", []))).model
    loading = model["status"]["value"] == "loading"
    return Served(name=model["id"], key=key, size=_size(model), busy=loading, loading=loading)


def _size(model: Mapping[str, Any]) -> int | None:
    return integer_in(str((model.get("meta") or {}).get("size")))


def _named_port(command: str, environment: Mapping[str, str]) -> int | None:
    return integer_in(option(command, "--port") or environment.get("LLAMA_ARG_PORT", ""))


def _cpu_only(command: str, environment: Mapping[str, str]) -> bool:
    if option(command, "--n-gpu-layers", "--gpu-layers", "-ngl", "--device", "-dev"):
        return read_arguments(command).cpu_requested
    return environment.get("LLAMA_ARG_N_GPU_LAYERS") == "0" or environment.get("LLAMA_ARG_DEVICE") == "none"


ENGINE = Engine(
    name="llama-server",
    image=r"llama\.cpp:server[\w.-]*",
    program=LLAMA_SERVER,
    rules=_RULES,
    runs_llama_cpp=True,
    is_runner=True,
    reserve=GIB,
    api=Api(
        port=lambda command, environment: _named_port(command, environment) or 8080,
        newer_port=lambda command, environment: None if _named_port(command, environment) else 9931,  # from b11521
        loaded_models=_loaded_models,
        load_requests=lambda model: [("/models/load", {"model": model.name})],
        unload_request=lambda name: ("/models/unload", {"model": name}),
    ),
    runner=read_runner,
    cpu_only=_cpu_only,
    reloads_models=False,
)
