"""Each fault and hint that names a setting, on real servers: the test applies that setting and sees the trouble go."""

import json
import re

import pytest

from tests.harness import STAYGPU, fetch, run, until
from tests.harness.fitting import try_the_advice
from tests.harness.lab import BASE_IMAGE, LlamaServer

QUICK = ("--interval", "1")
BOTH_VERSIONS = pytest.mark.parametrize("server", ["0.9.0-llamacpp", "0.24.0-own"])


def hint(sidecar, kind):
    return until(lambda: next((each for each in sidecar.container().get("hints", ()) if each["hint"] == kind), None))


def finding(sidecar, cause):
    return until(
        lambda: next((each for each in sidecar.container().get("findings", ()) if each["cause"] == cause), None)
    )


def created_again(lab, sidecar, server, advice, variable):
    lab.docker("rm", "-f", "box")
    box = lab.serve(server, "-e", re.search(rf"{variable}=\w+", advice)[0])
    until(lambda: sidecar.container().get("state") == "ok" and not sidecar.container()["models"])
    return box


def diagnosis():
    return json.loads(run(STAYGPU, "diagnose", "--json", "--container", "box", check=False).stdout)


@BOTH_VERSIONS
def test_two_clients_with_different_contexts_are_named_and_one_context_ends_the_reloads(lab, start, server):
    box, sidecar = lab.serve(server), start(*QUICK)
    lab.script("image", BASE_IMAGE)
    lab.docker("run", "-d", "--name", "webui", BASE_IMAGE, "sleep", "999")
    sidecar.wait_for_state("ok")

    def ask_from_both(webui_context, own_context):
        body = json.dumps({"model": "tiny", "prompt": "a", "options": {"num_ctx": webui_context, "num_predict": 2}})
        script = f"import urllib.request as u; u.urlopen({box.url('/api/generate')!r}, {body.encode()!r}).read()"
        lab.docker("exec", "webui", "python", "-c", script)
        box.ask(options={"num_ctx": own_context, "num_predict": 2})

    for _ in range(3):
        ask_from_both(2048, 1024)
    sidecar.wait_for("model_reloads_total", 5, reason="options")
    until(lambda: "2048 from webui; 1024 from 172.17.0.1" in finding(sidecar, "model_thrashing")["summary"])
    assert sidecar.value("model_load_seconds_total") > 0
    assert [each["cause"] for each in diagnosis()["findings"]] == ["model_thrashing"]

    context = int(re.search(r"send `num_ctx` (\d+)", finding(sidecar, "model_thrashing")["advice"])[1])
    for _ in range(3):
        ask_from_both(context, context)
    sidecar.wait_for("request_duration_seconds_count", 12)
    assert sidecar.value("model_reloads_total", reason="options") == 6


@BOTH_VERSIONS
def test_cold_loads_end_with_the_keep_alive_that_is_advised(lab, start, server):
    box, sidecar = lab.serve(server, "-e", "OLLAMA_KEEP_ALIVE=3s"), start(*QUICK)
    sidecar.wait_for_state("ok")
    for _ in range(6):
        box.ask()
        until(lambda: not box.loaded(), every=0.5)
    found = hint(sidecar, "cold_loads")
    assert "keep-alive of 3s had run out, and the card has room" in found["summary"]
    assert sidecar.container()["state"] == "ok"
    assert found["advice"] in " ".join(run(STAYGPU, "status", "--url", sidecar.url).stdout.split())
    assert found["advice"] in " ".join(run(STAYGPU, "doctor", check=False).stdout.split())
    assert "OLLAMA_KEEP_ALIVE=1h" in fetch(sidecar.url)
    assert [each["advice"] for each in diagnosis()["hints"]] == [found["advice"]]

    box = created_again(lab, sidecar, server, found["advice"], "OLLAMA_KEEP_ALIVE")
    box.ask()
    assert sidecar.wait_for_probes(count=1)["hints"] == []
    box.ask()
    assert box.placements() == ["gpu"]


@BOTH_VERSIONS
def test_evictions_end_with_the_limit_that_is_advised_and_keep_alive_0_is_none(lab, start, server):
    box, sidecar = lab.serve(server, "-e", "OLLAMA_MAX_LOADED_MODELS=1"), start(*QUICK)

    request = {"prompt": "a", "input": "a", "options": {"num_predict": 1}}

    def take_turns(times, **body):
        for _ in range(times):
            for model, route in (("tiny", "generate"), ("embed", "embed")):
                box.api(f"/api/{route}", {"model": model, **request, **body})
                if not body:
                    sidecar.wait_for("model_reported_gpu_memory_ratio", model=f"{model}:latest")

    box.add_model("embed", "Embedfile")
    sidecar.wait_for_state("ok")
    take_turns(3, keep_alive=0)
    assert {sample.value for sample in sidecar.samples("model_reloads_total")} == {0}
    take_turns(4)
    found = hint(sidecar, "evictions")
    assert "keeps at most 1 loaded" in found["summary"]

    box = created_again(lab, sidecar, server, found["advice"], "OLLAMA_MAX_LOADED_MODELS")
    box.add_model("embed", "Embedfile")
    take_turns(2)
    assert len(box.placements()) == 2
    assert sidecar.container()["hints"] == []


@BOTH_VERSIONS
def test_a_cut_prompt_is_whole_with_the_context_that_is_advised(lab, start, server):
    box, sidecar = lab.serve(server), start(*QUICK)
    sidecar.wait_for_state("ok")
    assert box.ask(prompt="q" * 900, options={"num_ctx": 256, "num_predict": 1})["prompt_eval_count"] <= 256
    context = int(re.search(r"`num_ctx` to (\d+)", hint(sidecar, "truncated_prompts")["advice"])[1])
    assert box.ask(prompt="q" * 900, options={"num_ctx": context, "num_predict": 1})["prompt_eval_count"] > 900
    sidecar.wait_for("hint_active", 0, hint="truncated_prompts")
    assert sidecar.value("prompts_truncated_total") == 1


def test_slots_that_multiply_the_need_are_named_and_fewer_fit(lab, start):
    lab.switch("total", 860 * 2**20)
    box, sidecar = lab.serve("0.24.0-llamacpp", "-e", "OLLAMA_NUM_PARALLEL=16"), start(*QUICK)
    box.load(options={"num_ctx": 8192})
    found = finding(sidecar, "context_too_large")
    assert "10 MiB of weights, 512 MiB of KV cache, 1.4 GiB of compute graph" in found["summary"]

    box = created_again(lab, sidecar, "0.24.0-llamacpp", found["advice"], "OLLAMA_NUM_PARALLEL")
    box.load(options={"num_ctx": 8192})
    sidecar.wait_for("model_placement", placement="gpu")
    assert sidecar.container()["state"] == "ok"


@pytest.mark.parametrize(
    ("server", "mib", "slots", "context"),
    [
        ("0.9.0-llamacpp", 860, 16, 8192),
        ("0.9.0-own", 700, 4, 8192),
        ("0.24.0-llamacpp", 540, 16, 3000),
        ("0.24.0-own", 700, 4, 8192),
        ("llama-server", 1200, 4, 131072),
    ],
)
def test_the_fitting_context_fits_and_is_at_least_half_of_the_largest_that_does(lab, server, mib, slots, context):
    result = try_the_advice(lab, server, mib, slots, context)
    assert result.it_fits
    assert not result.twice_as_much_fits


def test_llama_cpps_own_sum_shows_a_spill_live(lab, start):
    lab.switch("total", 1400 * 2**20)
    LlamaServer(lab, "-m", "/models/tiny.gguf", "-lv", "4", "-c", "131072")
    found = finding(start(*QUICK), "context_too_large")
    assert f"`-c {found['fitting_context']}`" in found["advice"]


def test_heat_is_a_hint_and_the_power_cap_is_none(lab, start):
    box, sidecar = lab.ollama(), start(*QUICK)
    box.load()
    lab.switch("slowed", 0x4)
    sidecar.wait_for("gpu_utilization_ratio", 0.99)
    assert [sample.value for sample in sidecar.samples("gpu_throttled")] == [0, 0]
    lab.switch("slowed", 0x24)
    sidecar.wait_for("gpu_throttled", reason="heat")
    assert "Heat slowed GPU 0" in hint(sidecar, "throttled")["summary"]
