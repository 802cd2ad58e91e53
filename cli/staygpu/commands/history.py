import json
from collections.abc import Iterator
from pathlib import Path

import click

from staygpu import settings
from staygpu.status import wording
from staygpu.status.document import incident_document
from staygpu.status.wording import Entry
from staygpu.terminal import CannotError, paragraph
from staygpu_exporter.storage import DamagedError, NewerFormatError
from staygpu_exporter.text import plain, time_text
from staygpu_watchdog.store.history import Spans, history_in

_ELSEWHERE = "For a sidecar in a container, run `docker compose exec staygpu staygpu history`."


@click.command("history")
@click.option("--json", "as_json", is_flag=True, help="Print the incidents as JSON.")
@settings.state_dir_flag
def history_command(as_json: bool, state_dir: Path) -> int:
    """Show the past incidents, oldest first.

    It reads the state directory, and needs no running sidecar.
    """
    file = history_in(state_dir)
    try:
        history = file.read()
    except DamagedError as error:
        raise CannotError(f"{plain(file.path)} is damaged: {error}. `staygpu run` will set it aside.") from error
    except NewerFormatError as error:
        raise CannotError(f"{error}.") from error
    except OSError as error:
        raise CannotError(f"cannot read {plain(file.path)}: {error.strerror}. Set --state-dir.") from error
    incidents = [incident_document(entry) for entry in history.entries] if history else []
    if history is None:
        click.echo(paragraph(f"{plain(state_dir)} has no history. {_ELSEWHERE}"), err=True)
    if as_json:
        click.echo(json.dumps({"schema_version": 1, "incidents": incidents}, indent=2))
    elif history and incidents:
        click.echo("\n\n".join("\n".join(_lines(incident, history.stopped)) for incident in incidents))
    elif history:
        click.echo(f"No incident since {time_text(history.watched[0][0])}." if history.watched else "No incident.")
    return 0


def _lines(incident: Entry, stopped: dict[str, Spans]) -> Iterator[str]:
    heading = f"{incident['container']}: {incident['cause']}, {wording.lasted(incident, stopped)}"
    yield click.style(plain(f"{time_text(incident['began'])}  {heading}"), bold=True)
    yield from (paragraph(plain(text, 2000), "  ") for text in wording.incident(incident))
