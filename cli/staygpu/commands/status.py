import json
from collections.abc import Iterator

import click
import requests

from staygpu import settings
from staygpu.healthcheck import own_address
from staygpu.status import wording
from staygpu.status.wording import Entry
from staygpu.terminal import CannotError, paragraph
from staygpu_exporter.model.vocabulary import WORST_FIRST
from staygpu_exporter.text import plain, size_text
from staygpu_exporter.web_client import fetch, reason_for, url_of

_COLOURS = {"ok": "green", "fallback": "red", "at_risk": "yellow", "degraded": "yellow"}


@click.command("status")
@settings.flag("--url", "The sidecar's address.", metavar="URL", show_default=f"http://{settings.DEFAULT_LISTEN}")
@click.option("--json", "as_json", is_flag=True, help="Print /status as it is.")
def status_command(url: str | None, as_json: bool) -> int:
    """Show what a running sidecar sees.

    The exit status is 0 if every container is ok, 1 if one is not or is missing, none is watched or the readings are
    old, and 2 if the sidecar cannot be reached.
    """
    url = (url or _own_url()).rstrip("/").removesuffix("/status")
    url = url if "://" in url else f"http://{url}"
    if not settings.is_http_url(url):
        raise click.UsageError(f"'{plain(url, 80)}' is not an address. Write it like http://{settings.DEFAULT_LISTEN}.")
    try:
        document = json.loads(fetch(f"{url}/status", None, 5)[1])
        lines, ok = list(status_lines(document)), document["ok"]
    except requests.RequestException as error:
        problem = reason_for(error)
        raise CannotError(f"cannot reach staygpu at {plain(url)}: {problem}. Start it, or set --url.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CannotError(f"what answers at {plain(url)} is not staygpu. Set --url.") from error
    click.echo(json.dumps(document, indent=2) if as_json else "\n".join(lines).strip("\n"))
    return 0 if ok else 1


def _own_url() -> str:
    try:
        return url_of(*own_address())
    except ValueError as error:
        raise click.UsageError("STAYGPU_LISTEN is not HOST:PORT. Correct it, or set --url.") from error


def status_lines(document: Entry) -> Iterator[str]:
    yield click.style(_text(wording.headline(document)), bold=True)
    yield from (_text(note) for note in (*document["warnings"], *wording.notes(document)))
    for container in sorted(document["containers"], key=lambda each: WORST_FIRST.index(each["state"])):
        heading = f"\n{plain(container['name'])}: {plain(container['state'])}"
        yield click.style(heading, fg=_COLOURS.get(container["state"]), bold=True)
        details = (
            container["summary"],
            wording.watchdog(container),
            wording.countdown(container, document["at"]),
            *(wording.what_to_do(container, found) for found in container["findings"]),
            *map(_model_text, container["models"]),
            "No model is loaded." if container["state"] == "ok" and _is_idle(container) else None,
            *(f"Hint: {hint['summary']} {hint['advice']}" for hint in container["hints"]),
            "Guarded." if container["guarded"] else None,
            *wording.blind_spots(container),
            wording.restarts(container, document["at"]),
        )
        yield from (_text(detail, "  ") for detail in details if detail)
    if unguarded := list(wording.unguarded(document["containers"])):
        yield from ("", *map(_text, unguarded))
    for gpu in document["gpus"]:
        yield click.style("\n" + plain(f"GPU {gpu['index']}: {gpu['name']}, {wording.memory(gpu)}"), bold=True)
        yield from (_text(f"{holder['name']}: {size_text(holder['bytes'])}", "  ") for holder in gpu["holders"])


def _is_idle(container: Entry) -> bool:
    return "api" in container["sources"] and not container["models"]


def _text(text: str, indent: str = "") -> str:
    return paragraph(plain(text, 2000), indent)


def _model_text(model: Entry) -> str:
    figures = ", ".join(wording.model_figures(model))
    return f"{model['name']}: {wording.where(model)}{figures and f' ({figures})'}"
