"""Docker Model Runner. It wraps each line of its llama.cpp backend in a record of its own."""

from typing import Any

from staygpu_exporter.engines.ggml.arguments import model_key, read_runner
from staygpu_exporter.model import facts
from staygpu_exporter.model.engine import Api, Call, Engine, Served
from staygpu_exporter.model.facts import RunnerArguments
from staygpu_exporter.model.rules import Fields, Line, Record, Rule
from staygpu_exporter.text import integer_in


def _load_began(fields: Fields) -> facts.Fact:
    model = fields["model"] or fields["msg"].partition(" with model ")[2].partition(" ")[0]
    return facts.LoadBegan(RunnerArguments(model_key(model)))


def _load_failed(fields: Fields) -> facts.Fact:
    error = fields["error"] or fields["msg"]
    return facts.LoadAbandoned() if "context canceled" in error else facts.LoadFailed(error)


# Up to 1.1.5 the values stand inside the message.
_RULES: tuple[Rule, ...] = (
    Record("Listening on TCP port", lambda _: facts.ServerStarted(), 'msg="Listening on TCP port" port=12434'),
    Record("installed llama-server", lambda _: facts.Fact(), 'msg="installed llama-server" gpuSupport=true'),
    Record(
        r"Loading (?:\S+ )?backend runner",
        _load_began,
        'msg="Loading backend runner" backend=llama.cpp model=ai/example mode=completion',
    ),
    Record(
        r"Evicting (?:\S+ )?backend runner",
        lambda _: facts.ModelUnloaded(),
        'msg="Evicting backend runner" backend=llama.cpp model=ai/example mode=completion',
    ),
    Record(
        r"Backend runner initialization failed|Initialization for \S+ backend runner",
        _load_failed,
        'msg="Backend runner initialization failed" error="not enough GPU memory to load the model (CUDA)"',
    ),
    Record(
        r"Backend (?:\S+ )?running model (?:\S+ )?exited with error",
        lambda _: facts.RunnerDied(),
        'msg="Backend running model exited with error" backend=llama.cpp error="exit status 139"',
    ),
    # What `docker model run` prints, ahead of the backend's last lines.
    Line(
        r"llama\.cpp terminated unexpectedly",
        lambda: facts.LoadBegan(RunnerArguments(), has_failed=True),
        "unable to load runner: error waiting for runner to be ready: llama.cpp terminated unexpectedly",
    ),
    Line(
        r"not enough GPU memory to load the model \(CUDA\)",
        lambda: facts.LoadFailed("not enough GPU memory"),
        "llama.cpp failed: not enough GPU memory to load the model (CUDA)",
    ),
)


def _loaded_models(call: Call, notes: dict[str, Any]) -> list[Served]:
    """Its imitation of Ollama's /api/ps reports no VRAM, which would read as a fallback, so it is never asked."""
    running = call("/engines/ps") or []
    if any(entry["model_name"] not in notes for entry in running):
        tags = {tag: model_key(model["id"]) for model in call("/models") or [] for tag in model.get("tags") or []}
        for name in (entry["model_name"] for entry in running):
            spellings = (f"/{name}", f"/{name}:latest")
            notes[name] = next((key for tag, key in tags.items() if f"/{tag}".endswith(spellings)), None)
    is_busy = [(entry["model_name"], bool(entry.get("in_use") or entry.get("loading"))) for entry in running]
    return [Served(name=name, key=notes[name], busy=busy) for name, busy in is_busy]


ENGINE = Engine(
    name="model-runner",
    image="docker/model-runner",
    program="model-runner",
    rules=_RULES,
    runs_llama_cpp=True,
    api=Api(
        port=lambda _, env: integer_in(env.get("MODEL_RUNNER_PORT", "")) or 12434,
        loaded_models=_loaded_models,
        unload_request=lambda name: ("/engines/unload", {"models": [name]}),
    ),
    runner=read_runner,
)
