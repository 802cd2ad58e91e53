"""A server's open TCP connections, from the kernel's tables. No I/O."""

import re
from typing import NamedTuple

from staygpu_exporter.model.work import Connections

# The tables have the whole network namespace, which may be shared. The links say which sockets are its own.
LIST_CONNECTIONS = "ls -l /proc/[0-9]*/fd 2>/dev/null; cat /proc/net/tcp /proc/net/tcp6"
_ESTABLISHED, _LISTENING = "01", "0A"
# An IPv6 socket shows the other end of an IPv4 one with a prefix, so only the last 32 bits of an address are kept.
_END = r"\w*?(\w{8}:[0-9A-F]{4})"
_ROW = re.compile(
    rf"^ *\d+: {_END} {_END} (\w\w) (\w+):\w+(?: +\S+){{4}} +(\d+)(?:(?: +\S+){{3}} +(\d+))?", re.MULTILINE
)
_LOOPBACK = re.compile(r"\w{6}7F:|01000000:")


class _Socket(NamedTuple):
    here: str
    there: str
    state: str
    unsent: str
    inode: str
    ack_timeout: str  # 0 until the first data arrives

    @property
    def port(self) -> int:
        return int(self.here[-4:], 16)


def read_connections(output: str, api_port: int | None = None) -> Connections:
    """From what LIST_CONNECTIONS prints. Without `api_port`, a client is one of any port that it listens on."""
    own = set(re.findall(r"socket:\[(\d+)\]", output))
    sockets = [each for each in map(_Socket._make, _ROW.findall(output)) if each.inode in own]
    pairs = {(each.here, each.there) for each in sockets}
    return _connections([each for each in sockets if (each.there, each.here) not in pairs], api_port)


def read_tables(tables: str, api_port: int | None) -> Connections:
    """Without the links, a client may be in the same container, and an upstream connection another program's."""
    return _connections(list(map(_Socket._make, _ROW.findall(tables))), api_port)


def _connections(sockets: list[_Socket], api_port: int | None) -> Connections:
    listening = {each.port for each in sockets if each.state == _LISTENING}
    established = [each for each in sockets if each.state == _ESTABLISHED]
    clients = [each for each in established if each.port in ({api_port} if api_port else listening)]
    pairs = {(each.here, each.there) for each in established}
    remote = (each for each in clients if not _LOOPBACK.match(each.there))
    return Connections(
        clients=frozenset(each.there for each in clients),
        senders=frozenset(each.there for each in remote if each.ack_timeout != "0"),
        has_a_slow_reader=any(int(each.unsent, 16) for each in clients),
        has_upstream=any(each.port not in listening and (each.there, each.here) not in pairs for each in established),
        ports_in_use=frozenset(each.port for each in established) & listening,
    )
