"""tests/fixtures/scrape.txt holds the names and labels that users depend on. REGENERATE=1 writes it anew."""

import os

from prometheus_client.parser import text_string_to_metric_families

from staygpu import VERSION
from staygpu.web.scrape import scrape
from tests.harness import PROJECT, fetch, run, until
from tests.harness.fixtures import needs
from tests.harness.scene import scene

GOLDEN = PROJECT / "tests/fixtures/scrape.txt"


def test_the_scrape_is_the_golden_one():
    text = scrape(*scene()).replace(f'version="{VERSION}"', 'version="x"')
    if os.environ.get("REGENERATE"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()


def test_promtool_passes_it_and_that_of_the_real_program(start):
    needs("promtool")
    sidecar = start()
    until(lambda: sidecar.samples("source_up"))
    for text in (GOLDEN.read_text(), fetch(f"{sidecar.url}metrics")):
        assert run("promtool", "check", "metrics", input=text).stderr == ""


def test_a_name_stays_one_label_value():
    name = 'a"} 1\nstaygpu_forged{x="\\'
    families = text_string_to_metric_families(scrape(*scene(model=name)))
    assert {sample.labels.get("model") for family in families for sample in family.samples} == {name, None}


def test_every_series_of_the_last_release_is_still_there():
    series = {line.rpartition(" ")[0] for line in GOLDEN.read_text().splitlines()}
    assert set(GOLDEN.with_name("series-0.1.0.txt").read_text().splitlines()) - series == set()
