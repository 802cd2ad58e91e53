"""A diagnosis, written for a person or as JSON."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import click

from staygpu.terminal import paragraph
from staygpu_exporter.diagnose.verdict import Diagnosis, FaultGroup, Verdict
from staygpu_exporter.interpret.load import Load
from staygpu_exporter.model.fault import MEANING, Remedy
from staygpu_exporter.model.value import asdict
from staygpu_exporter.model.vocabulary import Placement, State
from staygpu_exporter.text import listed, size_text, time_text

_MOST_ROWS = 12
_COLOURS = {Verdict.HEALTHY: "green", Verdict.FAULT: "red", Verdict.INCONCLUSIVE: "yellow"}
_MAY_BE_LOST = (
    "Since its last load on the GPU, the server has failed to read the card's free memory. A slow card does that, and "
    "so does a lost one. `staygpu doctor` tells which."
)
_AT_THE_END = {
    State.FALLBACK: "When the log ends, models load on the CPU or not at all.",
    State.AT_RISK: "When the log ends, the next model or job will not get the GPU.",
    State.DEGRADED: "When the log ends, a fault remains.",
    State.OK: "By the end of the log it is over.",
}


def json_report(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "schema_version": 1,
        "verdict": diagnosis.verdict,
        "engine": diagnosis.engine and diagnosis.engine.name,
        "version": diagnosis.version,
        "state": diagnosis.state,
        "restart_helps": diagnosis.restart_helps,
        "cuda_context_errors": diagnosis.context_errors,
        "collect": diagnosis.collect,
        "findings": [_finding_json(found) for found in diagnosis.faults],
        "hints": [asdict(hint) for hint in diagnosis.hints],
        "loads": [_load_json(load, diagnosis.names) for load in diagnosis.loads],
    }


def _load_json(load: Load, names: Mapping[str, str]) -> dict[str, Any]:
    gpu_layers, layers = load.layers or (None, None)
    return {
        "placement": load.placement,
        "model": load.model,
        "line": load.line,
        "at": load.at,
        "name": names.get(load.model or ""),
        "title": load.title,
        "gpu_layers": gpu_layers,
        "layers": layers,
        "cards": load.cards,
        "tokens_per_second": load.tokens_a_second,
        "cpu_requested": load.cpu_requested,
        "cause": None if load.reason_is_missing else load.cause,
    }


def _finding_json(found: FaultGroup) -> dict[str, Any]:
    first = found.examples[0]
    return {
        "cause": first.cause,
        "line": first.line,
        "evidence": first.evidence,
        "summary": first.summary,
        "advice": first.advise(),
        "fitting_context": first.fitting_context,
        "count": found.count,
        "last_line": found.last_line,
    }


def text_report(diagnosis: Diagnosis) -> Iterator[str]:
    heading = paragraph(f"{diagnosis.verdict.upper()}: {_verdict(diagnosis)}")
    yield click.style(heading, fg=_COLOURS[diagnosis.verdict], bold=True)
    if diagnosis.engine and diagnosis.engine.is_known:
        yield f"Server: {diagnosis.engine.name} {diagnosis.version or '(version not shown)'}"
    if diagnosis.may_be_lost:
        yield paragraph(_MAY_BE_LOST)
    if diagnosis.loads:
        yield from _loads(diagnosis.loads, diagnosis.names)
    yield from _faults(diagnosis)
    for hint in diagnosis.hints:
        yield click.style(f"\nHint: {hint.hint}", bold=True)
        yield paragraph(hint.summary, "  ")
        yield paragraph(hint.advice, "  What to do: ")


def _verdict(diagnosis: Diagnosis) -> str:
    placements = {load.placement for load in diagnosis.loads}
    if diagnosis.collect:
        return diagnosis.collect
    if diagnosis.faults:
        causes = dict.fromkeys(found.examples[0].cause for found in diagnosis.faults)
        return " ".join([*(MEANING[cause] for cause in causes), _AT_THE_END[diagnosis.state]])
    if diagnosis.cpu_only:
        return "The server is set up to use the CPU only, by CUDA_VISIBLE_DEVICES=-1 or OLLAMA_LLM_LIBRARY=cpu."
    said = "Each model went to the GPU, or to the CPU by request."
    if Placement.PARTIAL in placements:
        said += " One is partly on the CPU, by request or as it is larger than the card, and so is slower."
    if Placement.CPU in placements and diagnosis.engine and diagnosis.engine.is_runner:
        said += " Older builds of llama-server use the CPU unless they are given `-ngl 99`."
    return said


def _loads(loads: Sequence[Load], names: Mapping[str, str]) -> Iterator[str]:
    """Loads in a row that read the same are one row."""
    rows = [(text, list(same)) for text, same in itertools.groupby(loads, partial(_load_text, names=names))]
    totals = ", ".join(f"{count} {where}" for where, count in Counter(load.placement for load in loads).items())
    yield click.style(f"\nLoads ({totals}{'; the latest follow' if len(rows) > _MOST_ROWS else ''})", bold=True)
    for text, same in rows[-_MOST_ROWS:]:
        when = f"{time_text(same[0].at)}  " if same[0].at else ""
        speeds = [load.tokens_a_second for load in same if load.tokens_a_second]
        speed = f"  {median(speeds):.1f} tokens/s" if speeds else ""
        yield f"  line {same[0].line:<7}{when}{text}{speed}" + (f"  ({len(same)} times)" if len(same) > 1 else "")


def _load_text(load: Load, names: Mapping[str, str]) -> str:
    """The title inside a model's file comes last, since many models share one."""
    text = f"{_where(load):<30} {names.get(load.model or '') or load.model or load.title or ''}".rstrip()
    text += f" on {listed(load.cards, 3)}" if load.cards else ""
    if load.placement is Placement.PARTIAL and load.free is not None:
        text += f"  ({size_text(load.free)} of VRAM was free)"
    return text


def _where(load: Load) -> str:
    if load.placement is Placement.CPU:
        return "CPU, as requested" if load.cpu_requested else "CPU"
    words = {Placement.GPU: "GPU", Placement.PARTIAL: "partly GPU", Placement.FAILED: "failed"}
    layers = f", {load.layers[0]} of {load.layers[1]} layers" if load.layers else ""
    return words.get(load.placement, "not shown") + layers


def _faults(diagnosis: Diagnosis) -> Iterator[str]:
    for found in diagnosis.faults:
        first = found.examples[0]
        repeats = f" ({found.count} times, last on line {found.last_line})" if found.count > 1 else ""
        yield click.style(f"\n{first.cause}{repeats}", bold=True)
        yield paragraph(first.summary, "  ")
        yield from (f"  line {example.line:<7}{example.evidence}" for example in found.examples if example.evidence)
        cured = first.remedy is Remedy.RESTART and diagnosis.state is State.OK
        yield paragraph(first.advise(), "  If it returns: " if cured else "  What to do: ")
