"""Cards, and who holds them."""

from collections.abc import Sequence
from typing import Protocol

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.readings import HostReading, Usage


class Driver(Protocol):
    def read(self, containers: Sequence[Container]) -> HostReading:
        """Returns within a deadline, whatever the driver does."""

    def read_anew(self) -> HostReading:
        """The cards, through a new session. One that is already open may go on answering after the driver broke."""

    def usage(self, container: Container) -> Usage | None:
        """None where the container's processes are not in view."""

    def sockets(self, pid: int) -> str:
        """The kernel's TCP tables for that process's network namespace."""

    def wants_the_cpu(self, pid: int) -> bool:
        """Whether any of its threads runs, or waits for its turn."""

    def close(self) -> None: ...
