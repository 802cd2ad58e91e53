import pytest

from staygpu_exporter.engines import ollama
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.errors import SourceError
from staygpu_watchdog.remedies.reloading import load

BOX = Container(name="box", run=RunId("id", "start"), running=True, engine=ollama.ENGINE, wants_gpu=True)
EVICTED = "the server unloaded it for another model"


@pytest.mark.parametrize(
    ("failing", "errors"),
    [
        ((), {"other": EVICTED}),
        (("/api/ps",), {"other": EVICTED}),
        (("/api/generate", "/api/embed"), {"pinned": "out of memory"}),
        (("/api/generate", "/api/embed", "/api/ps"), {"pinned": "out of memory", "other": EVICTED}),
    ],
)
def test_on_a_card_for_one_model_the_pinned_one_is_loaded_again_and_only_what_is_known_counts_as_loaded(
    failing, errors
):
    loaded, listings = [], []

    def call(path, body=None, timeout=0):
        if listings and path.startswith(failing):
            raise SourceError("out of memory")
        if path.startswith("/api/ps"):
            listings.append(path)
            return {"models": [{"name": name, "size": 1, "size_vram": 1} for name in loaded]}
        if path.startswith("/api/generate"):
            loaded[:] = [body["model"]]
        return {"version": "0.9.0", "modelfile": ""}

    results = load([Reload("pinned", pinned=True), Reload("other")], BOX, lambda _: call)
    assert {name: str(error) for name, error in results.items() if error} == errors
