"""Whether a server is working. Ollama has no API for running requests, so its counters have to tell."""

from staygpu_exporter.events import Usage

_BUSY_CORES = 0.05
_REQUEST_BYTES = 1000  # the smallest request puts 1.5 kB between the server and its runner
_DOWNLOAD_BYTES_A_SECOND = 100_000


def why_busy(before: Usage, after: Usage, seconds: float, *, own_network: bool) -> str | None:
    cpu = sum(used - before.cpu_seconds.get(pid, 0) for pid, used in after.cpu_seconds.items())
    if cpu > _BUSY_CORES * seconds:
        return "it is computing"
    if own_network and after.loopback_bytes - before.loopback_bytes > _REQUEST_BYTES:
        return "it is talking to a runner"
    if own_network and after.received_bytes - before.received_bytes > _DOWNLOAD_BYTES_A_SECOND * seconds:
        return "it is downloading"
    return None


def read_interfaces(table: str) -> tuple[int, int]:
    """Bytes on the loopback, and bytes received elsewhere, from /proc/net/dev."""
    loopback = received = 0
    for line in table.splitlines():
        name, _, counters = line.partition(":")
        first = next(iter(counters.split()), "")
        if first.isdecimal():
            loopback += int(first) if name.strip() == "lo" else 0
            received += int(first) if name.strip() != "lo" else 0
    return loopback, received
