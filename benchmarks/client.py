"""A client that keeps asking, and notes what became of each request."""

import http.client
import random
import threading
import time
import urllib.error
from collections import Counter


class Client(threading.Thread):
    """One request after another, with pauses. Some unload the model, so that a loss can become a fallback."""

    def __init__(self, box, is_on_the_gpu, seed, lengths=(5, 50, 300), keep_alives=(1, 300, 300)):
        super().__init__(daemon=True)
        self.box, self.is_on_the_gpu, self.chance, self.lengths = box, is_on_the_gpu, random.Random(seed), lengths
        self.keep_alives, self.outcomes, self.cuts = keep_alives, Counter(), []
        self.turn, self.stopped = threading.Lock(), threading.Event()

    def run(self):
        while not self.stopped.wait(self.chance.expovariate(1 / 1.5)):
            with self.turn:
                self.outcomes[self.ask()] += 1

    def ask(self):
        began = time.time()
        try:
            self.box.ask(self.chance.choice(self.lengths), keep_alive=self.chance.choice(self.keep_alives))
        except (OSError, http.client.HTTPException) as error:
            unreachable = isinstance(error, urllib.error.URLError) and not isinstance(error, urllib.error.HTTPError)
            if unreachable or type(error) is ConnectionError:
                return "refused"
            self.cuts.append((began, time.time() - began, repr(error)))
            return "cut"
        return "served on the GPU" if self.is_on_the_gpu() else "served on the CPU"

    def finish(self):
        self.stopped.set()
        self.join()
