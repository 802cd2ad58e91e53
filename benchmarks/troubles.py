"""Each trouble that has a remedy in the lab, under traffic: python -m benchmarks.troubles [ROUNDS [SEED]]

Each round has a server with a new name, since the budget of kills belongs to a name.
"""

import random
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing

from benchmarks.client import Client
from benchmarks.meters import Imaged
from benchmarks.soak import FLAGS, card_is_held, vitals
from staygpu_exporter.text import MIB
from tests.harness import until
from tests.harness.lab import GPU, LONG, Lab, Ollama

STUCK_AFTER = 5
REMEDIES = ("move_back", "restart", "kill_runner", "start")


def lose_the_gpu(box):
    box.revoke()
    box.unload()
    box.load(keep_alive=-1)
    yield "restart"


def take_the_card(box):
    box.unload()
    box.lab.hold_vram("neighbour", (8192 - 300) * MIB)
    box.load(keep_alive=-1)
    yield "move_back"
    box.lab.docker("rm", "-f", "neighbour")


def freeze_the_runner(box):
    box.runner().suspend()
    yield "kill_runner"


def freeze_the_server(box):
    box.processes("ollama serve")[-1].suspend()
    yield "restart"


def leak_a_runner(box):
    box.processes("ollama serve")[-1].kill()
    until(lambda: box.load(keep_alive=-1))
    yield "kill_runner"


def fail_to_start(box):
    box.lab.docker("stop", "-t", "0", box.name)
    box.lab.switch("mismatch")
    box.lab.docker("start", box.name, check=False)
    yield "start"
    box.lab.mend("mismatch")


def answer_at_length(box):
    answer = box.ask(LONG // 4, keep_alive=-1)
    print(f"an answer took {answer['total_duration'] / 1e9:.1f} s", flush=True)
    yield None


TROUBLES = (
    lose_the_gpu, take_the_card, freeze_the_runner, freeze_the_server, leak_a_runner, fail_to_start, answer_at_length
)  # fmt: skip


def remedies(sidecar, box):
    def made(remedy):
        return sum(each.value for each in sidecar.samples("remedies_total", container_name=box.name, remedy=remedy))

    return Counter({remedy: int(made(remedy)) for remedy in REMEDIES})


def endure(trouble, sidecar, box, client):
    """Gives the seconds until staygpu stopped saying ok and until a good answer, and what went wrong."""
    before, steps = remedies(sidecar, box), trouble(box)
    with client.turn:
        remedy = next(steps)
    began, noticed = time.monotonic(), 0
    if remedy:
        until(lambda: sidecar.container(box.name)["state"] != "ok", within=60)
        noticed = time.monotonic() - began
        next(steps, None)
        until(lambda: remedies(sidecar, box)[remedy] > before[remedy], within=180, every=0.5)
    has_its_pin = remedy == "start" or [model["expires_at"] > "2100" for model in box.loaded()] == [True]
    until(lambda: box.ask(keep_alive=-1)["done"] and card_is_held(box.lab))
    answered = time.monotonic() - began
    until(lambda: sidecar.container(box.name)["state"] == "ok", within=180, every=0.5)
    needless = remedies(sidecar, box) - before - Counter([remedy])
    return noticed, answered, Counter({"needless remedies": needless.total(), "pins lost": not has_its_pin})


def start_a_server(lab, name):
    wrapper = ("--entrypoint", "sh", "ollama/ollama:0.24.0", "-c", "while :; do ollama serve; done")
    lab.docker("run", "-d", "--name", name, "--restart", "always", "--stop-signal", "KILL", *GPU, *wrapper)
    (box := Ollama(lab, name)).add_model()
    box.load(keep_alive=-1)
    return box


def main(rounds=50, seed=1):
    chance, faults, requests, times = random.Random(seed), Counter(), Counter(), defaultdict(list)
    with Lab() as lab, lab.network():
        lab.build_image()
        lab.script("image", "ollama/ollama:0.24.0")
        with closing(Imaged(lab, *FLAGS, f"--stuck-after={STUCK_AFTER}", "--move-back-after=2")) as sidecar:
            for number in range(rounds):
                box = start_a_server(lab, f"box-{number}")
                sidecar.wait_for_state("ok", box.name)
                (client := Client(box, lambda: card_is_held(lab), seed + number, keep_alives=(-1,))).start()
                for trouble in chance.sample(TROUBLES, len(TROUBLES)):
                    try:
                        *seconds, found = endure(trouble, sidecar, box, client)
                    except AssertionError:
                        sys.exit(f"Not cured: {trouble.__name__}\n{Ollama(lab, 'sidecar').log()[-4000:]}")
                    times[trouble.__name__.replace("_", " ")].append(seconds)
                    faults.update(found)
                    print(number, trouble.__name__, *(f"{each:.1f}" for each in seconds), dict(+found), flush=True)
                client.finish()
                requests += client.outcomes
                lab.docker("rm", "-f", box.name)
                if number % 8 == 0 or number == rounds - 1:
                    print(f"sidecar after {number + 1} rounds: {vitals(sidecar)}", flush=True)
    for name, pairs in times.items():
        noticed, answered = map(max, zip(*pairs, strict=True))
        print(f"{name}: {len(pairs)} times; at worst ok for {noticed:.1f} s, and a good answer after {answered:.1f} s")
    print(f"{dict(faults)}; requests: {dict(requests)}")
    sys.exit(faults.total() > 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
