"""vLLM. It loads one model at its start, never falls back to the CPU, and counts its own work at /metrics."""

import math
import re
from collections import Counter, defaultdict
from typing import Any

from staygpu_exporter.engines.ggml.arguments import option
from staygpu_exporter.logs.patterns import SIZE
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Api, Call, Engine, Served, Tally
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.rules import Line, Rule
from staygpu_exporter.text import integer_in, plain, size_in

_PROGRAM = r"(?:python[\d.]* (?:\S*/)?)?vllm serve|python[\d.]* -m vllm\.entrypoints\.\S+"
_VERSION = r"(\d[\w.+-]{0,40})"
_RULES: tuple[Rule, ...] = (
    Line(f"vLLM API server version {_VERSION}", facts.ServerStarted, "vLLM API server version 0.13.0"),
    Line(f"\u2588  version {_VERSION}", facts.ServerStarted, "\u2588  version 0.23.0"),  # beside its logo
    Line(rf"LLM engine \(v{_VERSION}\)", facts.VersionShown, "Initializing a V1 LLM engine (v0.9.2) with config"),
    Line(
        r"Starting to load model ([^\n]{1,200}?)\.\.\.",
        lambda name: facts.LoadBegan(RunnerArguments(plain(name, 200))),
        "Starting to load model acme/helper-8b...",
    ),
    Line(
        rf"Model loading took ({SIZE})",
        lambda size: facts.Weights("GPU", size_in(size) or 0),
        "Model loading took 15.0 GiB memory and 7.4 seconds",
    ),
    Line(r"Starting vLLM (?:API )?server", facts.LoadFinished, "Starting vLLM API server 0 on http://0.0.0.0:8000"),
    Line(
        # The error's own text is left for the rules of PyTorch, which may know it.
        r"core\.py:\d{1,5}\] (?=([\w.]{0,80}(?:Error|Exception)(?:: [^\n]{1,200}|(?!\S))))",
        lambda error: facts.RootError(plain(error, 200)),
        "[core.py:1195] RuntimeError: Could not find nvcc",
    ),
    Line(
        r"Engine core proc \S{1,40} died unexpectedly",
        lambda: facts.RootError("Engine core proc died unexpectedly"),
        "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.",
    ),
    Line(
        r"Engine(?: core initialization failed|Core failed to start|DeadError)",
        facts.LoadAbandoned,
        "RuntimeError: Engine core initialization failed. See root cause above.",
    ),
)


def _loaded_models(call: Call, _notes: dict[str, Any]) -> list[Served]:
    """/metrics needs no API key. With --disable-log-stats it names no model."""
    from prometheus_client.parser import text_string_to_metric_families  # slow to import, and `diagnose` needs none

    lines = (line for line in call("/metrics").splitlines() if line.startswith("vllm:") and "_bucket{" not in line)
    by_model: dict[str, Counter[str]] = defaultdict(Counter)
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in (each for each in family.samples if "model_name" in each.labels and math.isfinite(each.value)):
            by_model[sample.labels["model_name"]].update({sample.name.removeprefix("vllm:"): sample.value})
    if not by_model:
        return [Served(name=model["id"], permanent=True) for model in call("/v1/models")["data"][:1]]
    tallies = {name: _tally(sums) for name, sums in by_model.items()}
    return [Served(name=name, permanent=True, busy=tally.open > 0, tally=tally) for name, tally in tallies.items()]


def _tally(sums: Counter[str]) -> Tally:
    moving = ("prompt_tokens_total", "generation_tokens_total", "kv_cache_usage_perc", "gpu_cache_usage_perc")
    return Tally(
        open=int(sums["num_requests_running"] + sums["num_requests_waiting"]),
        requests=(sums["e2e_request_latency_seconds_count"], sums["e2e_request_latency_seconds_sum"]),
        prompt=(sums["request_prompt_tokens_sum"], sums["request_prefill_time_seconds_sum"]),
        generated=(sums["request_generation_tokens_sum"], sums["request_decode_time_seconds_sum"]),
        progress=sum(sums[name] for name in moving),
    )


ENGINE = Engine(
    name="vllm",
    image=r"vllm/vllm-openai[\w-]*",
    program=_PROGRAM,
    serves=lambda command: (not command or bool(re.search(_PROGRAM, command))) and "--headless" not in command,
    rules=_RULES,
    api=Api(port=lambda command, _: integer_in(option(command, "--port") or "") or 8000, loaded_models=_loaded_models),
    has_workers=True,
    restarts_only_by_label=True,
    reloads_models=False,
)
