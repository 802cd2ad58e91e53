"""The entry point. A subcommand's module is imported only when it is needed."""

import sys
from importlib import import_module

import click

from staygpu import VERSION

_COMMANDS = ("run", "demo", "diagnose", "status", "doctor", "pause", "resume")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"staygpu.commands.{cmd_name}").command if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="staygpu")
def cli() -> None:
    """See when an inference server's container loses its GPU, and get the GPU back."""


def main() -> None:
    """As click would run it, but an error is one line."""
    try:
        sys.exit(cli.main(prog_name="staygpu", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(error.exit_code)
    except click.ClickException as error:
        hint = f" See `{error.ctx.command_path} --help`." if isinstance(error, click.UsageError) and error.ctx else ""
        click.echo(f"staygpu: {' '.join(error.format_message().split())}{hint}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
