"""Losses at random moments under steady traffic, with other trouble mixed in: python -m benchmarks.soak [LOSSES]

The sidecar is killed now and then in the first half. In the second it lives on, so that any growth shows.
"""

import http.client
import random
import sys
import threading
import time
import urllib.error
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks.meters import Imaged, pss_mib
from tests.harness import LOGS, until
from tests.harness.lab import GPU, Lab

# Hours become seconds. With --at-risk-quiet beyond the client's pauses, only an unload or a fallback frees a restart.
FLAGS = ("--probe-interval=2", "--at-risk-quiet=4", "--restart-backoff=0", "--restart-window=10", "--max-restarts=50")
ROTATION = ("--log-opt", "max-size=32k", "--log-opt", "max-file=2")
LONGEST = 3600


class Client(threading.Thread):
    """One request after another, with pauses. Some unload the model, so that a loss can become a fallback."""

    def __init__(self, box):
        super().__init__(daemon=True)
        self.box, self.chance, self.outcomes = box, random.Random(2), Counter()
        self.turn, self.stopped = threading.Lock(), threading.Event()

    def run(self):
        while not self.stopped.wait(self.chance.expovariate(1 / 1.5)):
            with self.turn:
                self.outcomes[self.ask()] += 1

    def ask(self):
        try:
            self.box.ask(self.chance.choice([5, 50, 300]), keep_alive=self.chance.choice([1, 300, 300]))
        except (OSError, http.client.HTTPException) as error:
            unreachable = isinstance(error, urllib.error.URLError) and not isinstance(error, urllib.error.HTTPError)
            return "refused during a restart" if unreachable or type(error) is ConnectionError else "cut"
        return "served on the GPU" if card_is_held(self.box.lab) else "served on the CPU"


def card_is_held(lab):
    """The simulated card's own word: a runner that holds VRAM has a lock on its file in the ledger."""
    locks, files = Path("/proc/locks").read_text(), [path.stat() for path in lab.ledger.glob("held-*")]
    return any(file.st_size and f":{file.st_ino} " in locks for file in files)


def run_out_of_memory(box, client):
    with client.turn, suppress(urllib.error.HTTPError):
        box.lab.switch("squeeze")
        try:
            box.load(options={"num_ctx": 777})
        finally:
            box.lab.mend("squeeze")


def forge_lines(box, client):
    with client.turn, suppress(urllib.error.HTTPError):
        box.ask(format={"type": "string", "pattern": f"^[\\q\n{(LOGS / 'forged-by-a-client.txt').read_text()}]$"})


def vitals(sidecar):
    """The least of several looks, since a probe briefly adds a thread and a socket."""
    process, looks = psutil.Process(sidecar.pid), []
    for _ in range(20):
        time.sleep(0.25)
        looks.append((pss_mib(process.pid), process.num_threads(), process.num_fds()))
    return "{:.1f} MiB, {} threads, {} descriptors".format(*map(min, zip(*looks, strict=True)))


def soak(lab, sidecar, box, losses):
    chance, client, counts, seen = random.Random(1), Client(box), Counter(), {}
    deadline = time.monotonic() + LONGEST
    client.start()
    for number in range(losses):
        if number in (0, losses * 6 // 10, losses * 8 // 10):
            seen[f"before loss {number + 1}"] = vitals(sidecar)
        run = box.started_at()
        if trouble := chance.choice([None, None, run_out_of_memory, forge_lines]):
            trouble(box, client)
            counts[trouble.__name__.replace("_", " ")] += 1
        time.sleep(chance.uniform(0, 4))
        counts["false restarts"] += box.started_at() != run

        box.revoke()
        counts["losses"] += 1
        if number < losses // 2 and chance.random() < 0.4:
            time.sleep(chance.uniform(0, 6))
            for verb in ("kill", "wait", "start"):
                lab.docker(verb, "sidecar")
            counts["kills of the sidecar"] += 1
        sidecar.wait_for_cure(count=number + 1, within=300)
        counts["losses cured"] += 1
        if time.monotonic() > deadline:
            break
    client.stopped.set()
    client.join()
    seen["at the end"] = vitals(sidecar)
    counts["false restarts"] = max(counts["false restarts"], int(sidecar.value("restarts_total")) - counts["losses"])
    return counts, client.outcomes, seen


def main():
    losses = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    with Lab() as lab, lab.network():
        lab.build_image()
        box, began = lab.ollama(options=(*GPU, *ROTATION)), time.monotonic()
        with closing(Imaged(lab, *FLAGS)) as sidecar:
            until(lambda: sidecar.container().get("state") == "ok")
            counts, requests, seen = soak(lab, sidecar, box, losses)
    print(f"{(time.monotonic() - began) / 60:.0f} minutes, on a simulated card")
    for name in (
        "losses",
        "losses cured",
        "false restarts",
        "run out of memory",
        "forge lines",
        "kills of the sidecar",
    ):
        print(f"{name}: {counts[name]}")
    for name in ("served on the GPU", "served on the CPU", "refused during a restart", "cut"):
        print(f"requests {name}: {requests[name]}")
    for when, reading in seen.items():
        print(f"sidecar {when}: {reading}")
    sys.exit(counts["losses cured"] != losses or counts["false restarts"] != 0)


if __name__ == "__main__":
    main()
