"""What the commands share in writing for a person."""

import shutil
import textwrap

import click


class CannotError(click.ClickException):
    """The command could not do its job at all. Exit status 1 is kept for a fault that it found."""

    exit_code = 2


def paragraph(text: str, indent: str = "") -> str:
    """Wrapped for the terminal, but never inside a `command`, which must stay whole to be copied."""
    parts = text.split("`")
    parts[1::2] = [part.replace(" ", "\0") for part in parts[1::2]]
    wrapped = textwrap.fill(
        "`".join(parts),
        width=min(shutil.get_terminal_size((100, 24)).columns, 100),
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace("\0", " ")
