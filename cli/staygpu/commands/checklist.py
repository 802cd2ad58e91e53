"""`staygpu doctor` and `staygpu check-card`, which each print a list of checks."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from staygpu import settings
from staygpu.backends import real_backends, runtime_name
from staygpu.own_log import start_log
from staygpu.status.card_check import check_card
from staygpu.status.checks import Check, Mark, check_all
from staygpu.terminal import paragraph

_COLOURS = {Mark.HINT: "cyan", Mark.OK: "green", Mark.WARN: "yellow", Mark.FAIL: "red"}
_INDENT = " " * 25


@click.command("doctor")
@settings.target_flags
@settings.patience_flags  # so that it takes the same command line as `run`
@settings.state_dir_flag
def doctor_command(state_dir: Path, **flags: Any) -> int:
    """Check the set-up, and say how to stop the loss for good.

    Run it where the sidecar runs. The exit status is 1 if a check fails.
    """
    start_log("console", "error")
    target = settings.take_target(flags)
    return _print(check_all(real_backends(target), runtime_name(target), state_dir))


@click.command("check-card")
@settings.target_flags
def check_card_command(**flags: Any) -> int:
    """Check staygpu against this host's real card, for a report.

    It compares its readings with nvidia-smi, and tries the loss and the guard on a throwaway container. It changes
    no other container, and prints no name, path or address. The exit status is 1 if a check fails.
    """
    start_log("console", "error")
    backends = real_backends(settings.take_target(flags | {"watch": "all"}))
    return _print([("staygpu check-card", check_card(backends))])


def _print(sections: Iterable[tuple[str, Iterable[Check]]]) -> int:
    """Returns the exit status."""
    marks: Counter[Mark] = Counter()
    for heading, checks in sections:
        click.secho(heading, bold=True)
        for check in checks:
            mark = click.style(f"{check.mark:<4}", fg=_COLOURS[check.mark])
            first, *verbatim = check.text.split("\n")
            click.echo(f"  {mark}  {check.subject:<16} {paragraph(first, _INDENT).lstrip()}")
            for line in verbatim:
                click.echo(_INDENT + line if line.startswith(" ") else paragraph(line, _INDENT))
            marks[check.mark] += 1
        click.echo()
    click.echo(f"{marks[Mark.FAIL]} failed, {marks[Mark.WARN]} with a warning, {marks[Mark.OK]} ok.")
    return int(marks[Mark.FAIL] > 0)
