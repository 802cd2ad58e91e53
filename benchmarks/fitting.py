"""Holds `fitting_context` against real servers, over a grid of cards, slots and contexts."""

import sys
from itertools import product

from tests.harness.fitting import try_the_advice
from tests.harness.lab import SERVERS, Lab

OF_OLLAMA = list(product((540, 700, 860, 1300), (1, 4, 16), (3000, 8192)))
OF_LLAMA_SERVER = list(product((1100, 1150, 1200, 1300), (1, 4), (32768, 65536)))


def main():
    with Lab() as lab, lab.network():
        for server in sys.argv[1:] or SERVERS:
            for mib, slots, context in OF_LLAMA_SERVER if server == "llama-server" else OF_OLLAMA:
                print(
                    server,
                    f"{mib} MiB, {slots} slots, context {context}:",
                    try_the_advice(lab, server, mib, slots, context),
                    flush=True,
                )


if __name__ == "__main__":
    main()
