"""The docs, against the program."""

import re

import click
import pytest

from staygpu.commands.run import run_command
from staygpu.main import cli
from staygpu.web.scrape import all_families
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.hint import ReloadReason
from staygpu_exporter.model.vocabulary import State
from staygpu_watchdog.policy.decision import Reason
from tests.harness import PROJECT
from tests.harness.scene import scene


def table(page, heading):
    """Its rows, each cell as the list of what it has in backticks."""
    section = (PROJECT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.*?)`", cell) for cell in row] for row in rows]


def test_the_metrics_and_their_labels():
    real = {
        family.name + "_total" * (family.type == "counter"): sorted(family.samples[0].labels.keys() - {"le"})
        for family in all_families(*scene())
    }
    assert {f"staygpu_{row[0][0]}": sorted(row[1]) for row in table("reference.md", "Metrics")} == real


def test_the_flags_and_their_defaults():
    real = {
        flag.opts[0]: [str(flag.default)] if type(flag.default) in (str, int) else [] for flag in run_command.params
    }
    assert {row[0][0].split()[0]: row[1] for row in table("reference.md", "Flags of `run`")} == real


def test_the_commands():
    documented = [row[0][0].split()[1] for row in table("reference.md", "Commands")]
    assert documented == cli.list_commands(click.Context(cli))


@pytest.mark.parametrize(
    ("page", "heading", "words"),
    [
        ("recovery.md", "States", State),
        ("recovery.md", "Why a restart waits", Reason),
        ("hints.md", "Why a model was loaded again", ReloadReason),
        ("diagnose.md", "Causes and cures", Cause),
    ],
)
def test_every_public_word_is_explained(page, heading, words):
    assert {row[0][0] for row in table(page, heading)} == set(words)


@pytest.mark.parametrize(
    "page",
    [PROJECT / "README.md", *PROJECT.glob("docs/*.md"), *PROJECT.glob("tests/**/*.md")],
    ids=lambda page: str(page.relative_to(PROJECT)),
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
