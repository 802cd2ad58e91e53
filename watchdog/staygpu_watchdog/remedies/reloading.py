"""Loads models again as they were, after a restart or an unload."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from staygpu_exporter.model.container import Connect, Container
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.snapshot import Assessment, Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import plain

RELOAD_WITHIN = 300


def as_they_are(models: Iterable[Model], earlier: Iterable[Reload] = ()) -> tuple[Reload, ...]:
    """An unload clears a keep-alive at once, so those of an `earlier` attempt that failed are carried over."""
    reloads = {model.name: model for model in earlier}
    for model in sorted(models, key=lambda model: model.loaded_at):  # in this order they fitted together
        old = reloads.pop(model.name, Reload(model.name))
        kept = model.pinned or old.pinned, model.keep_alive or old.keep_alive
        reloads[model.name] = Reload(model.name, model.reload_context, *kept, model.options)
    return tuple(reloads.values())


def as_before_a_hang(models: Iterable[Model]) -> list[Model]:
    """A request that waits for a stuck runner clears its pin. One that was on the CPU by request goes there again."""

    def restored(model: Model) -> Model:
        named = model.options.named | ({"num_gpu": 0} if model.cpu_requested and model.logged else {})
        return replace(model, pinned=model.pinned or model.was_pinned, options=replace(model.options, named=named))

    return list(map(restored, models))


def reload(models: Sequence[Reload], seen: Assessment, connect: Connect) -> dict[str, SourceError | None]:
    """A client that came first has chosen the model's options itself. Only its keep-alive is then missing."""
    running = (model for model in seen.models if not model.runner_has_ended)
    loaded = {model.name: {"context": model.reload_context, "options": model.options} for model in running}
    missing = (model for model in models if model.is_kept or model.name not in loaded)
    return load([replace(model, **loaded.get(model.name, {})) for model in missing], seen.container, connect)


def load(models: Sequence[Reload], container: Container, connect: Connect) -> dict[str, SourceError | None]:
    """Blocks. Gives each model's error, or None where it was loaded. Where they do not all fit, a pinned one wins."""
    deadline, results = time.monotonic() + RELOAD_WITHIN, dict[str, SourceError | None]()
    if not (api := container.engine.api):
        return results
    call = connect(container)

    def load_each(chosen: Sequence[Reload]) -> set[str]:
        """Gives those that are missing afterwards, since the room was only an estimate."""
        for model in chosen:
            for path, body in api.load_requests(model):
                try:
                    call(path, body, max(deadline - time.monotonic(), 0.1))
                except SourceError as error:
                    results.setdefault(model.name, error)
                else:
                    results[model.name] = None
                    break
        with suppress(SourceError):
            if len(results) > 1:
                return results.keys() - {model.name for model in api.loaded_models(call, {})}
        return set()

    gone = load_each(models)
    pushed_out = [model for model in models if model.pinned and model.name in gone and not results[model.name]]
    if pushed_out and any(not model.pinned and model.name not in gone for model in models):
        gone = load_each(pushed_out)
    return results | {name: results[name] or SourceError("the server unloaded it for another model") for name in gone}


def describe_failures(results: Mapping[str, SourceError | None] | SourceError) -> str:
    if isinstance(results, SourceError):
        return f"Could not reload its models: {results}."
    return plain(" ".join(f"Could not reload {name}: {error}." for name, error in results.items() if error), 400)
