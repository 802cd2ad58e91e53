import math
import time
from pathlib import Path

import click

from staygpu import settings
from staygpu.commands.pausing import store
from staygpu_exporter.clock import Clock
from staygpu_exporter.text import time_text
from staygpu_watchdog.store.pause import Pause, read_pause


@click.command("pause")
@click.option("--for", "seconds", type=settings.Duration(1), help="End the pause by itself after this long.")
@settings.state_dir_flag
def command(seconds: float | None, state_dir: Path) -> int:
    """Stop every remedy. Watching and metrics go on, and a guarded container stays guarded until it stops."""
    until = Clock().now() + seconds if seconds else math.inf
    end = time_text(time.time() + seconds) if seconds else "`staygpu resume`"
    done = f"Restarts, moves and the guard are paused until {end}."
    return store(state_dir, Pause(until, read_pause(state_dir, Clock()).resumed_at), done)
