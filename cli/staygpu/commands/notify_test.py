from concurrent.futures import ThreadPoolExecutor

import click

from staygpu import settings
from staygpu.notify.sender import Message, send
from staygpu.notify.urls import read_destinations
from staygpu.terminal import CannotError

_MESSAGE = Message(
    "staygpu: a test", "Notifications work. staygpu writes here when an incident needs you, and when it is over."
)


@click.command("notify-test")
@settings.notify_flags
def notify_test_command(notify: tuple[str, ...], notify_file: str | None) -> int:
    """Send a test message to each URL.

    The exit status is 1 if any of them fails.
    """
    given = read_destinations(notify, notify_file)
    if given.problems and not given.usable:
        raise CannotError(given.problems[0])
    if not (destinations := given.usable):
        raise click.UsageError("There is no URL to notify. Set STAYGPU_NOTIFY, --notify or --notify-file.")
    with ThreadPoolExecutor(4) as pool:
        failures = list(pool.map(lambda destination: send(destination, _MESSAGE), destinations))
    for destination, failure in zip(destinations, failures, strict=True):
        click.echo(f"{destination.name}: " + (f"FAILED, as {failure.reason}." if failure else "sent."))
    for problem in given.problems:
        click.echo(f"FAILED, as {problem}")
    if any(failure and failure.is_unreachable for failure in failures):
        click.echo("Inside a container, localhost is that container and not the host. Use the host's own address.")
    refused = (each for each, failure in zip(destinations, failures, strict=True) if failure and failure.is_final)
    if any(each.url.startswith("http") for each in refused):
        click.echo("For a webhook of your own, write json:// in place of http://, or jsons:// in place of https://.")
    return int(any((*failures, *given.problems)))
