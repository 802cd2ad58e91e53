import codecs
import json
import sys
import time
from collections.abc import Iterator
from typing import BinaryIO, cast

import click

from staygpu.commands.diagnose_report import json_report, text_report
from staygpu.terminal import CannotError
from staygpu_exporter.diagnose.decoding import read_text
from staygpu_exporter.diagnose.verdict import Verdict, diagnose
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.text import plain, size_text

_EXIT = {Verdict.HEALTHY: 0, Verdict.FAULT: 1, Verdict.INCONCLUSIVE: 2}


@click.command("diagnose")
@click.argument("file", required=False)
@click.option("--container", metavar="NAME", help="Read this container's log from Docker.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def diagnose_command(file: str | None, container: str | None, as_json: bool) -> int:
    """Explain from a log where each model ran, and why.

    FILE is a log as it was saved or pasted, or - for standard input. The exit status is 0 for a healthy log,
    1 for a fault, and 2 where the log cannot be read or shows too little.
    """
    if file and container:
        raise click.UsageError("Give a file or --container, not both.")
    if not (file or container) and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError("Give a log: a file, - for standard input, or --container NAME.")
    texts = _container_log(container) if container else _file(file or "-")
    diagnosis = diagnose(_with_progress(texts) if sys.stderr.isatty() else texts)
    if as_json:
        click.echo(json.dumps(json_report(diagnosis), indent=2))
    else:
        click.echo("\n".join(text_report(diagnosis)))
    return _EXIT[diagnosis.verdict]


def _file(name: str) -> Iterator[str]:
    try:
        with click.open_file(name, "rb") as file:
            yield from read_text(cast(BinaryIO, file))
    except OSError as error:
        hint = "Give a log file, or use --container for a container."
        raise CannotError(f"cannot read {plain(name)}: {error.strerror}. {hint}") from error


def _container_log(name: str) -> Iterator[str]:
    from staygpu_exporter.runtimes.docker.api import DockerApi

    try:
        yield from codecs.iterdecode(DockerApi().whole_log(name), "utf-8", "replace")
    except SourceError as error:
        raise CannotError(f"cannot read the log of {plain(name)}: {error}") from error


def _with_progress(chunks: Iterator[str]) -> Iterator[str]:
    read, due, shown = 0, time.monotonic() + 0.5, False
    for chunk in chunks:
        read += len(chunk)
        if time.monotonic() > due:
            click.echo(f"\rRead {size_text(read)}\x1b[K", nl=False, err=True)
            due, shown = time.monotonic() + 0.2, True
        yield chunk
    if shown:
        click.echo("\r\x1b[K", nl=False, err=True)
