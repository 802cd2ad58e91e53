import tempfile
import threading
from pathlib import Path

import click

from staygpu import settings
from staygpu.app import Tuning, run_sidecar
from staygpu.backends import Backends
from staygpu.demo.simulation import Simulation
from staygpu.demo.story import play
from staygpu.own_log import start_log
from staygpu_watchdog.policy.decision import Limits


@click.command("demo")
@settings.listen_flag
def demo_command(listen: tuple[str, int]) -> int:
    """Play a simulated guard, move back, restart, hang and hint, again and again.

    The card, the container and the server are made up, and everything that watches them is real. It needs no GPU
    and no Docker. Open the page that it names, and stop it with Ctrl-C.
    """
    start_log("console", "info")
    simulation = Simulation()
    backends = Backends(
        runtime=simulation,
        restarter=simulation,
        driver=simulation.host,
        connect=lambda _: simulation.call,
        guard=simulation.guard,
        simulated=True,
    )
    limits = Limits(
        restart_window=10,
        restart_backoff=0,
        relapse_window=0,
        move_back_after=7,
        moves_an_hour=1000,
        kills_an_hour=1000,
    )
    tuning = Tuning(limits, interval=1, probe_interval=1, stuck_after=7)
    threading.Thread(target=play, args=[simulation], daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="staygpu-demo-") as state_dir:
        return run_sidecar(backends, tuning, listen, Path(state_dir))
