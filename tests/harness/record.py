"""Records fixtures: python -m tests.harness.record VERSION | llama.cpp

Of an Ollama release, the loss and its cure. Of Debian unstable's llama.cpp, a few loads.
"""

import os
import re
import sys
import time

from tests.harness import LOGS, PROJECT, run
from tests.harness.lab import CURRENT_LLAMA_IMAGE, CurrentLlamaServer, Lab


def record(lab, version):
    box = lab.ollama("box", version)
    box.ask()
    box.revoke()
    box.unload()
    time.sleep(6)  # the server looks for the freed VRAM for five seconds
    box.ask()
    lab.docker("restart", "box")
    box.wait_until_up()
    box.ask()
    (LOGS / f"lab-{version}-lost-then-restarted.log").write_text(box.log())


def record_llama_cpp(lab):
    def save(story, box):
        build = re.search(r"build (\d+)", log := box.log())[1]
        (LOGS / f"lab-llama-server-b{build}-{story}.log").write_text(log)
        lab.docker("rm", "-f", "box")

    tiny = ("-m", "/models/tiny.gguf", "-lv", "4")
    (box := CurrentLlamaServer(lab, *tiny)).ask()
    save("healthy", box)
    save("router", CurrentLlamaServer.router_with_two_loads_at_once(lab))
    save("no-gpu", CurrentLlamaServer(lab, *tiny, "-ngl", "99", options=("-e", "GGML_VK_VISIBLE_DEVICES")))
    # The software device has all the host's memory, so a margin leaves it 600 MiB for 1 GiB of cache.
    free = int(re.search(r"(\d+) MiB free", lab.docker("run", "--rm", CURRENT_LLAMA_IMAGE, "--list-devices"))[1])
    save("spill", CurrentLlamaServer(lab, *tiny, "-c", 2**18, "--fit-target", free - 600))


if __name__ == "__main__":
    if is_llama_cpp := sys.argv[1] == "llama.cpp":
        run(PROJECT / "tests/lab/install", env=os.environ | {"SUITE": "sid"}, timeout=3600)
    else:
        run(PROJECT / "tests/lab/install", sys.argv[1])
    with Lab() as lab, lab.network():
        record_llama_cpp(lab) if is_llama_cpp else record(lab, sys.argv[1])
