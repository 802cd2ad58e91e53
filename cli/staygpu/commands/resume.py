from pathlib import Path

import click

from staygpu import settings
from staygpu.commands.pausing import store
from staygpu_exporter.clock import Clock
from staygpu_watchdog.store.pause import Pause


@click.command("resume")
@settings.state_dir_flag
def command(state_dir: Path) -> int:
    """End a pause.

    It also lifts a hold that followed failed or refused restarts. It does not refill the budget.
    """
    return store(state_dir, Pause(resumed_at=Clock().now()), "Restarts, moves and the guard are allowed.")
