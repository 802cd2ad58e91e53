"""Which port a server has, where nothing names one and its builds differ in their default."""

import re
from collections.abc import Callable, Mapping

from staygpu_exporter.host.processes import tcp_tables
from staygpu_exporter.model.engine import Api

_LISTENING = re.compile(r"^ *\d+: \w+:([0-9A-F]{4}) \S+ 0A ", re.MULTILINE)


def listening_ports(pid: int | str) -> frozenset[int]:
    return frozenset(int(port, 16) for port in _LISTENING.findall(tcp_tables(pid)))


def possible_ports(api: Api | None, command: str, environment: Mapping[str, str]) -> tuple[int, ...]:
    """The older default comes first, so that a newer server on a shared network is not taken for an older one."""
    ports = (api.port(command, environment), api.newer_port(command, environment)) if api else ()
    return tuple(filter(None, ports))


def narrowed(ports: tuple[int, ...], listening: Callable[[], frozenset[int]]) -> tuple[int, ...]:
    """All of them until one is seen to listen."""
    seen = listening() if len(ports) > 1 else frozenset()
    return next(((port,) for port in ports if port in seen), ports)
