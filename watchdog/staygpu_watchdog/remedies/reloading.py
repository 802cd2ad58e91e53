"""Loads models again as they were, after a restart or an unload."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from staygpu_exporter.model.container import Connect, Container
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.snapshot import Assessment, Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import plain

RELOAD_WITHIN = 300
Results = dict[str, SourceError | None]  # each model's error, or None where it was loaded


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


def reload(models: Sequence[Reload], seen: Assessment, connect: Connect) -> Results:
    """A client that came first has chosen the model's options itself. Only its keep-alive is then missing."""
    running = (model for model in seen.models if not model.runner_has_ended)
    loaded = {model.name: {"context": model.reload_context, "options": model.options} for model in running}
    missing = (model for model in models if model.is_kept or model.name not in loaded)
    return load([replace(model, **loaded.get(model.name, {})) for model in missing], seen.container, connect)


def load(models: Sequence[Reload], container: Container, connect: Connect) -> Results:
    """Blocks. Where they do not all fit, a pinned one wins."""
    if not (api := container.engine.api):
        return {}
    call, deadline = connect(container), time.monotonic() + RELOAD_WITHIN

    def load_one(model: Reload) -> SourceError | None:
        first_error = None
        for path, body in api.load_requests(model):
            try:
                call(path, body, max(deadline - time.monotonic(), 0.1))
            except SourceError as error:
                first_error = first_error or error
            else:
                return None
        return first_error

    def pushed_out(*, if_unknown: set[str]) -> set[str]:
        """The room was only an estimate."""
        loaded = {name for name, error in results.items() if not error}
        with suppress(SourceError):
            return loaded - {model.name for model in api.loaded_models(call, {})}
        return if_unknown & loaded

    results = {model.name: load_one(model) for model in models if api.load_requests(model)}
    gone = pushed_out(if_unknown=set()) if len(results) > 1 else set()
    pinned = {model.name: model for model in models if model.pinned}
    in_the_way = {name for name, error in results.items() if not (error or name in gone or name in pinned)}
    if in_the_way and (again := [model for name, model in pinned.items() if name in gone]):
        results |= {model.name: load_one(model) for model in again}
        gone = pushed_out(if_unknown=gone - pinned.keys() | in_the_way)
    return results | dict.fromkeys(gone, SourceError("the server unloaded it for another model"))


def describe_failures(results: Results | SourceError) -> str:
    if isinstance(results, SourceError):
        return f"Could not reload its models: {results}."
    return plain(" ".join(f"Could not reload {name}: {error}." for name, error in results.items() if error), 400)
