"""A line costs time and memory in proportion to its length. `python -m benchmarks.fuzz` is the long form."""

import tracemalloc

import pytest

from staygpu_exporter.diagnose.verdict import diagnose
from staygpu_exporter.engines.catalog import scanner
from tests.harness.fuzz import KNOWN, line_of, slow_lines

LENGTH = 300_000  # a quadratic rule would take hours on this, and so run into the test's timeout


@pytest.mark.parametrize(("start", "piece"), KNOWN)
def test_memory_stays_within_a_few_times_the_line(start, piece):
    line, scan = line_of(start, piece, LENGTH), scanner().scan
    tracemalloc.start()
    entries = list(scan(line))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 10 * LENGTH, all(len(entry.text) <= 2400 for entry in entries)) == (True, True)


@pytest.mark.parametrize("seed", range(len(KNOWN)))
def test_no_line_hides_the_loss_that_follows_it(seed):
    for start, piece in [KNOWN[seed], *slow_lines(seed, 20)]:
        text = line_of(start, piece, LENGTH) + "\ncuda driver library failed to get device context 800\n"
        assert diagnose(iter([text])).context_errors["800"], (start, piece)
