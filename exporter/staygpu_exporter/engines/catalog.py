"""Every engine that staygpu knows. A short one can be written right here, and a long one gets a module."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import chain

from staygpu_exporter.engines import llama_server, llama_swap, model_runner, ollama, vllm
from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.engines.ggml.rules import MODEL_METADATA, RULES
from staygpu_exporter.logs.scanner import Scanner
from staygpu_exporter.model.engine import Engine, Environment
from staygpu_exporter.model.rules import Rule

ENGINES: tuple[Engine, ...] = (
    ollama.ENGINE,
    llama_server.ENGINE,
    model_runner.ENGINE,
    llama_swap.ENGINE,
    vllm.ENGINE,
    GENERIC,
)
_WAITS = re.compile(r"(?:(?:\S*/)?(?:ba)?sh -c )?(?:\S*/)?(?:sleep|tail|cat)(?: [^;&|\n]*)?")


@cache
def scanner(*engines: Engine) -> Scanner:
    """For the log of these engines or, without any, for a saved log that could be anyone's."""
    engines = engines or ENGINES
    speakers = [one for each in engines for one in (llama_server.ENGINE if each.runs_llama_cpp else GENERIC, each)]
    tables: dict[Engine | None, Sequence[Rule]] = {None: RULES if llama_server.ENGINE in speakers else ()}
    return Scanner(tables | {speaker: speaker.rules for speaker in speakers}, MODEL_METADATA)


def engine_named(name: str) -> Engine:
    return next((engine for engine in ENGINES if engine.name == name), GENERIC)


def engine_of(image: str = "", command: str = "") -> Engine:
    by_image = (each for each in ENGINES if each.image and re.search(rf"(^|/)(?:{each.image})($|[:@])", image))
    by_command = (each for each in ENGINES if each.program and re.search(rf"(^|[/ ])(?:{each.program})( |$)", command))
    return next(chain(by_image, by_command), GENERIC)


def is_a_server(image: str, command: str) -> bool:
    """Whether it runs a known engine's own image, and not as a one-off client."""
    engine = engine_of(image)
    return engine.is_known and engine.serves(command) and not only_waits(command)


def only_waits(command: str) -> bool:
    """As in a container that is kept running for exec."""
    return bool(_WAITS.fullmatch(command.strip()))


def names_a_server(command: str) -> bool:
    """An empty command stands for the image's own."""
    return not command or engine_of(command=command).is_known


def is_set_to_the_cpu(engine: Engine, command: str, environment: Environment) -> bool:
    return environment.get("CUDA_VISIBLE_DEVICES") == "-1" or engine.cpu_only(command, environment)
