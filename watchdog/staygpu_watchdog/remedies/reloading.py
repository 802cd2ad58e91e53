"""Loads models again as they were, after a restart or an unload."""

import time
from collections.abc import Iterable, Mapping, Sequence

from staygpu_exporter.model.container import Connect
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.snapshot import Assessment, Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import plain

RELOAD_WITHIN = 300


def as_they_are(models: Iterable[Model], earlier: Iterable[Reload] = ()) -> tuple[Reload, ...]:
    """An unload clears a pin at once, so the pins of an `earlier` attempt that failed are carried over."""
    reloads = {model.name: model for model in earlier}
    for model in models:
        pinned = model.pinned or (model.name in reloads and reloads[model.name].pinned)
        reloads[model.name] = Reload(model.name, model.reload_context, pinned)
    return tuple(reloads.values())


def _still_to_load(wanted: Sequence[Reload], loaded: Sequence[Model]) -> list[Reload]:
    """A client that came first has chosen the model's context itself. Only its pin is then missing."""
    contexts = {model.name: model.reload_context for model in loaded}
    missing = (model for model in wanted if model.pinned or model.name not in contexts)
    return [replace(model, context=contexts.get(model.name, model.context)) for model in missing]


def reload(models: Sequence[Reload], seen: Assessment, connect: Connect) -> dict[str, SourceError | None]:
    """Blocks. Gives each model's error, or None where it was loaded."""
    deadline, results = time.monotonic() + RELOAD_WITHIN, dict[str, SourceError | None]()
    api, call = seen.container.engine.api, connect(seen.container)
    for model in _still_to_load(models, seen.models):
        for path, body in api.load_requests(model) if api else ():
            try:
                call(path, body, max(deadline - time.monotonic(), 0.1))
            except SourceError as error:
                results.setdefault(model.name, error)
            else:
                results[model.name] = None
                break
    return results


def describe_failures(results: Mapping[str, SourceError | None] | SourceError) -> str:
    if isinstance(results, SourceError):
        return f"Could not reload its models: {results}."
    return plain(" ".join(f"Could not reload {name}: {error}." for name, error in results.items() if error), 400)
