"""A server's open TCP connections, which a shell in its container lists. No I/O."""

import re

from staygpu_exporter.model.readings import Connections

# The tables have the whole network namespace, which may be shared. The links say which sockets are its own.
LIST_CONNECTIONS = "ls -l /proc/[0-9]*/fd 2>/dev/null; cat /proc/net/tcp /proc/net/tcp6"
_ESTABLISHED, _LISTENING = "01", "0A"
_ROW = re.compile(r"^ *\d+: (\w+:(\w+)) (\w+:\w+) (\w\w)(?: +\S+){5} +(\d+)", re.MULTILINE)


def read_connections(output: str, api_port: int | None = None) -> Connections:
    """Without `api_port`, a client is one of any port that it listens on."""
    own = set(re.findall(r"socket:\[(\d+)\]", output))
    rows = [row for row in _ROW.findall(output) if row[4] in own]
    listening = {port for _, port, _, state, _ in rows if state == _LISTENING}
    # An IPv6 socket shows the other end of an IPv4 one with a prefix, so ends are compared without it.
    ends = {(here[-13:], there[-13:]): port for here, port, there, state, _ in rows if state == _ESTABLISHED}
    outside = {pair: port for pair, port in ends.items() if pair[::-1] not in ends}
    served = {f"{api_port:04X}"} if api_port else listening
    clients = frozenset(there for (_, there), port in outside.items() if port in served)
    return Connections(clients, has_upstream=not listening.issuperset(outside.values()))
