"""Seeded random histories, held to the invariants in referee.py. `make simulate` runs many more."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, seed, settings

from tests.loop.histories import histories, hosts
from tests.loop.simulation import Simulation

SEEDS = 2
HISTORIES = int(os.environ.get("HISTORIES", "12"))
FIRST_SEED = int(os.environ.get("SEED", "1"))


@pytest.mark.timeout(0)
@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize("number", range(FIRST_SEED, FIRST_SEED + SEEDS))
def test_no_history_breaks_an_invariant(number):
    @seed(number)
    @settings(max_examples=HISTORIES // SEEDS, derandomize=False)
    @given(hosts, histories)
    def play(host, history):
        with tempfile.TemporaryDirectory() as directory:
            Simulation(host, Path(directory)).play(history)

    play()
