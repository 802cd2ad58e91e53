from functools import partial
from pathlib import Path
from typing import Any

import click
import structlog

from staygpu import settings
from staygpu.app import Tuning, run_sidecar
from staygpu.backends import real_backends
from staygpu.notify.heartbeat import beat
from staygpu.notify.urls import checked
from staygpu.own_log import start_log
from staygpu.state_dir import claim
from staygpu_exporter.model.value import replace
from staygpu_watchdog.policy.decision import Limits


@click.command("run")
@settings.target_flags
@settings.listen_flag
@settings.state_dir_flag
@settings.watch_flags
@settings.recovery_flags
@settings.heartbeat_flag
@settings.log_flags
def run_command(
    listen: tuple[str, int], state_dir: Path, heartbeat: str | None, log_format: str, log_level: str, **flags: Any
) -> int:
    """Keep containers on their GPU, and serve metrics.

    Durations read 90, 90s, 5m or 1h30m. In the environment, commas separate a list.
    """
    backends = real_backends(settings.take_target(flags))
    pace = {name: flags.pop(name) for name in ("interval", "probe_interval", "stuck_after", "preflight")}
    backends = replace(backends, destinations=checked(backends.destinations))
    if url := (heartbeat or "").strip():
        backends = replace(backends, heartbeat=partial(beat, url))
    claim(state_dir)
    start_log(log_format, log_level)
    for name in settings.unknown_variables(run_command):
        structlog.get_logger().warning("This variable sets nothing. See `staygpu run --help`.", variable=name)
    if problem := settings.time_zone_mistake():
        structlog.get_logger().warning(problem)
    return run_sidecar(backends, Tuning(Limits(**flags), **pace), listen, state_dir)
