"""The main stories on Ollama 0.30 and later: the lab's stand-in for its server, in front of a real llama-server."""

from concurrent.futures import ThreadPoolExecutor

from tests.harness import until

QUICK = ("--probe-interval", "1", "--interval", "0.5")
MIB = 2**20


def test_a_loss_is_cured_and_the_pinned_model_comes_back(lab, start):
    box = lab.stand_in()
    box.load()
    box.revoke()
    box.unload()
    box.load(keep_alive=-1, options={"num_ctx": 1536})
    sidecar = start(*QUICK)
    sidecar.wait_for_cure()
    assert (box.starts(), box.placements()) == (2, ["gpu", "cpu", "gpu"])
    assert [attempt["state"] for attempt in sidecar.container()["attempts"]] == ["fallback"]
    (model,) = box.loaded()
    assert (model["context_length"], int(model["expires_at"][:4]) > 2200) == (1536, True)


def test_a_spill_names_a_context_that_fits(lab, start):
    lab.switch("total", 1300 * MIB)
    box, sidecar = lab.stand_in("-e", "OLLAMA_NUM_PARALLEL=16"), start(*QUICK)
    box.load(options={"num_ctx": 8192})
    sidecar.wait_for("fault_active", cause="context_too_large")
    sidecar.wait_for("model_placement", placement="partial")
    (finding,) = sidecar.container()["findings"]
    assert f"`num_ctx` to {finding['fitting_context']}" in finding["advice"]

    box.load(options={"num_ctx": finding["fitting_context"]})
    assert [model["size_vram"] == model["size"] for model in box.loaded()] == [True]
    sidecar.wait_for("model_placement", placement="gpu")
    sidecar.wait_for_state("ok")
    assert box.starts() == 1


def test_a_stranded_model_is_moved_back_as_it_was(lab, start):
    box = lab.stand_in()
    lab.hold_vram("neighbour", 8092 * MIB)
    box.load(keep_alive=-1, options={"num_ctx": 1536})
    sidecar = start(*QUICK, "--container", "box", "--move-back-after", "1")
    sidecar.wait_for("model_placement", placement="cpu")
    until(lambda: "neighbour holds" in sidecar.container()["summary"])
    lab.docker("rm", "-f", "neighbour")
    sidecar.wait_for("remedies_total", remedy="move_back", outcome="success")
    sidecar.wait_for_state("ok")
    (model,) = box.loaded()
    assert (model["size_vram"], model["context_length"]) == (model["size"], 1536)
    assert (box.starts(), int(model["expires_at"][:4]) > 2200) == (1, True)


def test_a_frozen_runner_is_killed_and_its_pinned_model_comes_back(lab, start):
    box, sidecar = lab.stand_in(), start(*QUICK, "--stuck-after", "5")
    box.load(keep_alive=-1)
    sidecar.wait_for("model_placement", placement="gpu")
    with ThreadPoolExecutor() as pool:
        try:
            request, runner = box.begin_a_long_answer(pool)
            runner.suspend()
            sidecar.wait_for("remedies_total", remedy="kill_runner", outcome="success")
        except BaseException:
            lab.docker("kill", "box", check=False)
            raise
        assert request.exception()
    sidecar.wait_for_state("ok")
    until(lambda: [model["pinned"] for model in sidecar.container()["models"]] == [True])
    assert (runner.is_running(), box.starts()) == (False, 1)
    assert [incident["cause"] for incident in sidecar.status()["incidents"]] == ["server_stuck"]


def test_tokens_and_requests_are_counted_once_on_every_route(lab, start):
    box, sidecar = lab.stand_in(), start(*QUICK)
    sidecar.wait_for_state("ok")
    routes = ("/api/generate", "/v1/systemone", "/v1/audio/speech", "/v1/responses/compact")
    answers = [box.api(route, box.request(7, prompt=route)[1]) for route in routes]
    sidecar.wait_for("request_duration_seconds_count", len(routes))
    sidecar.wait_for("generated_tokens_total", sum(each["eval_count"] for each in answers))
    assert sidecar.value("prompt_tokens_total") == sum(each["prompt_eval_count"] for each in answers)


def test_sharded_models_keep_their_names_and_their_own_layers(lab, start):
    box, sidecar = lab.stand_in(), start(*QUICK)
    sidecar.wait_for_state("ok")
    box.load(model="halves")
    box.load(model="thirds", options={"num_gpu": 2})
    sidecar.wait_for("model_gpu_layers_ratio", 0.4, model="thirds:latest")
    sidecar.wait_for_state("ok")
    placed = {model["name"]: model["placement"] for model in sidecar.container()["models"]}
    assert placed == {"halves:latest": "gpu", "thirds:latest": "partial"}

    box.load(model="thirds", options={"num_gpu": 3})  # from another directory
    sidecar.wait_for("model_gpu_layers_ratio", 0.6, model="thirds:latest")
    sidecar.wait_for("model_reloads_total", reason="options")
    assert until(lambda: sidecar.value("model_gpu_memory_bytes", model="halves:latest")) > 10 * MIB
