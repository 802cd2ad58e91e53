"""The llama.cpp of Debian's unstable suite, on Mesa's software Vulkan device. NVML knows nothing of that."""

import json
import re

import pytest

from tests.harness import STAYGPU, run, until
from tests.harness.lab import CACHE, CurrentLlamaServer

pytestmark = [
    pytest.mark.current,
    pytest.mark.skipif(not (CACHE / "llama-server-current.tar").exists(), reason="run `make test-current`"),
]
QUICK = ("--probe-interval", "1", "--interval", "1")


def test_it_is_found_on_its_default_port_with_its_version_placement_and_tokens(lab, start):
    box, sidecar = CurrentLlamaServer(lab, "-m", "/models/tiny.gguf", "-lv", "4", "--alias", "mine"), start(*QUICK)
    sidecar.wait_for("model_placement", model="mine", placement="gpu")  # only the API has the alias
    sidecar.wait_for("generated_tokens_total", box.ask()["timings"]["predicted_n"])
    sidecar.wait_for_state("ok")
    diagnosis = json.loads(run(STAYGPU, "diagnose", "--json", "--container", "box").stdout)
    assert diagnosis["version"] == re.match(r"b\d+", box.api("/props")["build_info"])[0]


def test_two_loads_at_once_keep_their_own_layers(lab, start):
    CurrentLlamaServer.router_with_two_loads_at_once(lab)
    sidecar = start(*QUICK)
    until(lambda: len(sidecar.samples("model_gpu_layers_ratio")) == 2)
    ratios = {sample.labels["model"]: sample.value for sample in sidecar.samples("model_gpu_layers_ratio")}
    assert ratios == {"whole": 1, "part": 0.4}
    sidecar.assert_leaves_alone()
