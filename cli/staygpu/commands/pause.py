"""`staygpu pause` and `staygpu resume`."""

import math
import time
from pathlib import Path

import click

from staygpu import settings
from staygpu.state_dir import is_claimed, unwritable
from staygpu.terminal import CannotError, paragraph
from staygpu_exporter.clock import Clock
from staygpu_exporter.storage import NewerFormatError
from staygpu_exporter.text import plain, time_text
from staygpu_watchdog.store.pause import Pause, read_pause, write_pause


@click.command()
@click.option("--for", "seconds", type=settings.Duration(1), help="End the pause by itself after this long.")
@settings.state_dir_flag
def pause_command(seconds: float | None, state_dir: Path) -> int:
    """Stop every remedy. Watching and metrics go on, and a guarded container stays guarded until it stops."""
    until = Clock().now() + seconds if seconds else math.inf
    end = time_text(time.time() + seconds) if seconds else "`staygpu resume`"
    done = f"Restarts, kills, moves and the guard are paused until {end}."
    return _store(state_dir, Pause(until, read_pause(state_dir, Clock()).resumed_at), done)


@click.command()
@settings.state_dir_flag
def resume_command(state_dir: Path) -> int:
    """End a pause.

    It also lifts a hold that followed a failed or refused remedy, and ends the fault of a death or an Xid.
    It does not refill the budget.
    """
    return _store(state_dir, Pause(resumed_at=Clock().now()), "Restarts, kills, moves and the guard are allowed.")


def _store(state_dir: Path, pause: Pause, done: str) -> int:
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        write_pause(state_dir, pause, Clock())
        in_use = is_claimed(state_dir)
    except NewerFormatError as error:
        raise CannotError(f"{error}, or delete that file.") from error
    except OSError as error:
        raise CannotError(unwritable(state_dir, error)) from error
    click.echo(done)
    if not in_use:
        elsewhere = "For one in a container, run this there: `docker compose exec staygpu staygpu ...`"
        click.echo(paragraph(f"But no sidecar is using {plain(state_dir)} now. {elsewhere}"), err=True)
    return 0
