"""Ollama's HTTP API."""

import math
import re
from collections.abc import Mapping
from typing import Any

from staygpu_exporter.engines.ggml.arguments import key_of_shards, model_key
from staygpu_exporter.engines.gin import OWN_REQUEST
from staygpu_exporter.model.engine import Api, Call, Reload, Request, Served
from staygpu_exporter.model.errors import NotFoundError
from staygpu_exporter.text import duration_in, integer_in, stamp_seconds, version_in

_LLAMA_SERVER_ERA = (0, 30)
_AUTOMATIC_CONTEXTS = (4096, 32768, 262144)  # by the size of the cards
_PINNED_AFTER = stamp_seconds("2200-01-01T00:00:00Z") or 0  # "forever" is 292 years from now


def _loaded_models(call: Call, notes: dict[str, Any]) -> list[Served]:
    if "version" not in notes:
        notes["version"] = version_in(call(f"/api/version{OWN_REQUEST}")["version"])
    served, shown = [], {}
    for model in call(f"/api/ps{OWN_REQUEST}")["models"] or []:
        identity = (model["name"], model.get("digest"))
        key, longest, embeds_only = shown[identity] = notes.get("shown", {}).get(identity) or _show(call, model["name"])
        expires_at = stamp_seconds(model.get("expires_at") or "")
        automatic = _AUTOMATIC_CONTEXTS if notes["version"] >= _LLAMA_SERVER_ERA else ()
        served.append(
            Served(
                name=model["name"],
                key=key,
                key_if_sharded=key_of_shards(model["digest"]) if model.get("digest") else None,
                need=integer_in(str(model.get("size"))),
                embeds_only=embeds_only,
                claimed_gpu_ratio=min(model.get("size_vram", 0) / model["size"], 1.0) if model.get("size") else None,
                context=integer_in(str(model.get("context_length"))),
                automatic_contexts=tuple(min(context, longest or context) for context in automatic),
                expires_at=expires_at,
                pinned=expires_at is not None and expires_at > _PINNED_AFTER,
            )
        )
    notes["shown"] = shown
    return served


def _show(call: Call, name: str) -> tuple[str, int | None, bool]:
    """Its blob, by which the log names it, the longest context that it was trained for, and whether it only embeds."""
    try:
        shown = call(f"/api/show{OWN_REQUEST}", {"model": name})
    except NotFoundError:  # removed while it was loaded
        return model_key(name), None, False
    source, info = re.search(r"^FROM (.*sha256.*)", shown["modelfile"], re.MULTILINE), shown.get("model_info") or {}
    longest = integer_in(str(info.get(f"{info.get('general.architecture')}.context_length")))
    return model_key(source[1] if source else name), longest, shown.get("capabilities") == ["embedding"]


def _load_requests(model: Reload) -> list[Request]:
    guessed = {name: value for bit, (name, value) in enumerate(model.options.shown.items()) if model.guess >> bit & 1}
    options = ({"num_ctx": model.context} if model.context else {}) | model.options.named | guessed
    body: dict[str, Any] = {"model": model.name} | ({"options": options} if options else {})
    if model.is_kept:
        body["keep_alive"] = -1 if model.pinned else model.keep_alive
    # An embedding model refuses the first, and the oldest servers lack the second.
    return [(f"/api/{route}{OWN_REQUEST}", body) for route in ("generate", "embed", "embeddings")]


def _port(_command: str, environment: Mapping[str, str]) -> int:
    port = re.search(r"(?:^|[^:]):(\d{1,5})/?$", environment.get("OLLAMA_HOST", "").strip("\"' "))
    return int(port[1]) if port else 11434


def _keep_alive(environment: Mapping[str, str]) -> float:
    text = environment.get("OLLAMA_KEEP_ALIVE", "").strip("\"' ")
    seconds = math.inf if text.startswith("-") else duration_in(text)
    return 300 if seconds is None else seconds


API = Api(
    port=_port,
    loaded_models=_loaded_models,
    load_requests=_load_requests,
    unload_request=lambda name: (f"/api/generate{OWN_REQUEST}", {"model": name, "keep_alive": 0}),
    unload_waits=True,
    keep_alive=_keep_alive,
    most_models=lambda environment: max(
        integer_in(environment.get("OLLAMA_MAX_LOADED_MODELS", "").strip("\"' ")) or 0, 0
    ),
    forwards=True,
    health_path=f"/api/version{OWN_REQUEST}",
)
