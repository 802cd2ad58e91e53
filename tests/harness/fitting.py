"""Follows `fitting_context` on a real server. Where each load went is read without staygpu's rules."""

import json
import re
from typing import NamedTuple

from tests.harness import STAYGPU, run
from tests.harness.lab import GPU, LlamaServer


class Result(NamedTuple):
    spilled: bool
    fitting_context: int | None = None
    it_fits: bool | None = None
    twice_as_much_fits: bool | None = None


def try_the_advice(lab, server, mib, slots, context):
    lab.switch("total", mib * 2**20)
    ollama = None if server == "llama-server" else lab.serve(server, "-e", f"OLLAMA_NUM_PARALLEL={slots}")

    def fits(context):
        if ollama:
            ollama.load(options={"num_ctx": context})
            (model,) = ollama.loaded()
            ollama.unload()
            return model["size_vram"] == model["size"]
        lab.docker("rm", "-f", "box", check=False)
        box = LlamaServer(lab, "-m", "/models/tiny.gguf", "-lv", "4", "-c", context, "-np", slots, options=GPU)
        return re.findall(r"offloaded (\d)/5 layers", box.log())[-1] == "5"

    try:
        if fits(context):
            return Result(spilled=False)
        report = run(STAYGPU, "diagnose", "--json", "--container", "box", check=False, env=lab.environment)
        fitting = next((each["fitting_context"] for each in json.loads(report.stdout)["findings"]), None)
        return (
            Result(True, fitting, fits(fitting), 2 * fitting < context and fits(2 * fitting + 1))
            if fitting
            else Result(True)
        )
    finally:
        lab.docker("rm", "-f", "box")
