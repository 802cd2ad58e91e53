"""Records the loss and its cure on an Ollama release, as a fixture: python -m tests.harness.record VERSION"""

import sys
import time

from tests.harness import LOGS, PROJECT, run
from tests.harness.lab import Lab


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


if __name__ == "__main__":
    run(PROJECT / "tests/lab/install", sys.argv[1])
    with Lab() as lab, lab.network():
        record(lab, sys.argv[1])
