"""The entry point. A subcommand's module is imported only when it is needed."""

import errno
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from staygpu import VERSION
from staygpu.terminal import CannotError

_COMMANDS = ("run", "demo", "diagnose", "status", "history", "doctor", "check-card", "notify-test", "pause", "resume")
_URL = re.compile(r"(\w+)://\S*?(?=[':.)]*(?: |$))")
_SHARED_MODULES = {"doctor": "checklist", "check_card": "checklist", "resume": "pause"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        module = f"staygpu.commands.{_SHARED_MODULES.get(name, name)}"
        return getattr(import_module(module), f"{name}_command") if cmd_name in _COMMANDS else None

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _writing():  # --help and --version
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _writing():
            return super().invoke(ctx)


@contextmanager
def _writing() -> Iterator[None]:
    """click would exit with 1, which here means that a fault was found."""
    try:
        yield
    except OSError as error:
        if error.filename or error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail again, flushing at its exit
        if error.errno == errno.EPIPE:
            sys.exit(128 + signal.SIGPIPE)
        raise CannotError(f"cannot write the output: {error.strerror}.") from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="staygpu")
def cli() -> None:
    """Keep containers on their GPU, move slow models back to it, and tell the owner."""


def _without_secrets(url: re.Match[str]) -> str:
    """A URL that went to the wrong flag may be a notification's. Only HTTP is sure to have no secret in its host."""
    origin = re.match(r"(?:https?|tcp)://[\w.:\[\]-]+(?:/|$)", url[0]) if "@" not in url[0] else None
    if origin:
        return origin[0] + "..." * (origin.end() < len(url[0]))
    return url[0] if url[1] == "unix" else f"{url[1]}://..."


def main() -> None:
    """As click would run it, but an error is one line."""
    for name in [name for name, value in os.environ.items() if name.startswith("STAYGPU_") and not value.strip()]:
        del os.environ[name]
    try:
        sys.exit(cli.main(prog_name="staygpu", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(error.exit_code)
    except click.ClickException as error:
        hint = f" See `{error.ctx.command_path} --help`." if isinstance(error, click.UsageError) and error.ctx else ""
        message, *example = " ".join(error.format_message().split()).partition("Write it ")
        if isinstance(error, click.UsageError):  # the rest of a misplaced URL can follow a space
            message = re.sub(r"://.*?(?=' is | cannot |$)", "://...", message)
        click.echo(f"staygpu: {_URL.sub(_without_secrets, message)}{''.join(example)}{hint}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
