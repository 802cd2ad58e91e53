"""The host's systemd, over D-Bus. Every call has a deadline."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jeepney import DBusAddress, HeaderFields, Message, MessageType, Parser, Properties, message_bus, new_method_call
from jeepney.io.blocking import prep_socket

from staygpu_exporter.host.processes import cgroup_of, own_container_id
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.errors import ForbiddenError, SourceError
from staygpu_exporter.model.readings import Gpu
from staygpu_exporter.text import plain
from staygpu_exporter.web_client import reason_for
from staygpu_watchdog.remedies.guard.devices import BusError, CannotGuardError, devices_to_allow, is_listed

_BUS = "/run/dbus/system_bus_socket"
_PRIVATE = "/run/systemd/private"  # systemd's own socket, for hosts without a bus or whose AppArmor denies it
_SYSTEMD = "org.freedesktop.systemd1"
_MANAGER = DBusAddress("/org/freedesktop/systemd1", _SYSTEMD, f"{_SYSTEMD}.Manager")
_DEADLINE = 20.0  # systemd answers nothing during a reload
# While it authenticates, systemd reads up to 256 bytes ahead, and does not wake for a call that lies wholly in those.
_LONG_PING = new_method_call(DBusAddress("/" + "x" * 512, _SYSTEMD, "org.freedesktop.DBus.Peer"), "Ping")


def guard_through_systemd(container: Container, gpus: Sequence[Gpu], *, apply: bool) -> bool:
    """Whether systemd lists the container's devices. With `apply` it is told of them first. Blocks."""
    if container.grant.mounts is None:
        raise CannotGuardError("staygpu cannot see the container's processes; give staygpu `pid: host`")
    scope, devices = _scope_of(container), devices_to_allow(container.grant, _majors(), gpus) if apply else []
    if os.geteuid() != 0:
        raise CannotGuardError('systemd obeys only root; run staygpu as `user: "0:0"`')
    refusals = []
    for path in _sockets():
        try:
            with _Connection(path) as systemd:
                return is_listed(_allow(systemd, scope, devices), container.grant, gpus)
        except FileNotFoundError:
            pass
        except (ForbiddenError, ValueError, OSError) as error:  # jeepney's failed authentication is a ValueError
            refusals.append((path, reason_for(error)))
    if refusals:
        told = "; ".join(f"{path}: {reason}" for path, reason in refusals)
        fix = "" if refusals[-1][0].endswith("/private") else "; mount /run/systemd into staygpu, read-only"
        raise BusError(f"systemd does not answer ({told}){fix}")
    raise SourceError("staygpu has no socket to systemd; mount /run/dbus and /run/systemd into it, read-only")


def _allow(systemd: "_Connection", scope: str, devices: Sequence[str]) -> set[str]:
    """Adds them to the scope's list, and gives that list."""
    unit = Properties(
        DBusAddress(systemd.call(new_method_call(_MANAGER, "GetUnit", "s", (scope,))), _SYSTEMD, f"{_SYSTEMD}.Scope")
    )
    # The first entry in the list of an unrestricted unit would take every other device away.
    if (policy := systemd.call(unit.get("DevicePolicy"))[1]) not in ("strict", "closed"):
        raise CannotGuardError(
            f"systemd does not restrict its devices (DevicePolicy is {plain(policy)}); use the permanent fix"
        )
    if devices:
        rules = [("DeviceAllow", ("a(ss)", [(device, "rw") for device in devices]))]
        systemd.call(new_method_call(_MANAGER, "SetUnitProperties", "sba(sv)", (scope, True, rules)))
    return {device for device, access in systemd.call(unit.get("DeviceAllow"))[1] if "r" in access and "w" in access}


def _majors() -> dict[str, int]:
    characters = Path("/proc/devices").read_text().partition("Block devices")[0]
    return {name: int(major) for major, name in re.findall(r"(\d+) (\S+)", characters)}


def _scope_of(container: Container) -> str:
    cgroup = cgroup_of(container.pid, container.id) or ""
    scope = f"{'libpod' if container.platform.name == 'podman' else 'docker'}-{container.id}.scope"
    if "user@" in cgroup:
        raise CannotGuardError("it is rootless, so the host's systemd does not own it; use the permanent fix")
    if scope in cgroup or (container.id == own_container_id() and container.platform.cgroup_driver == "systemd"):
        return scope
    raise CannotGuardError(
        "it is in no systemd scope. The guard needs Docker's systemd cgroup driver; use the permanent fix"
    )


def _sockets() -> list[str]:
    address = os.environ.get("DBUS_SYSTEM_BUS_ADDRESS")
    return re.findall(r"unix:path=([^,;]+)", address) if address else [_BUS, _PRIVATE]


class _Connection:
    """jeepney's own connection greets the bus with no timeout, and systemd's private socket takes no Hello."""

    def __init__(self, path: str) -> None:
        self._deadline, self._parser, self._serial = time.monotonic() + _DEADLINE, Parser(), 0
        self._socket = prep_socket(path, timeout=_DEADLINE)
        self._greeting: Message | None = _LONG_PING if path.endswith("/private") else message_bus.Hello()

    def __enter__(self) -> "_Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def call(self, message: Message) -> Any:
        """The first value of its reply."""
        if greeting := self._greeting:
            self._greeting = None
            self.call(greeting)
        self._serial += 1
        self._socket.sendall(message.serialise(self._serial))
        while (reply := self._receive()).header.fields.get(HeaderFields.reply_serial) != self._serial:
            pass  # a signal
        if reply.header.message_type is MessageType.error:
            no_unit = reply.header.fields[HeaderFields.error_name] == f"{_SYSTEMD}.NoSuchUnit"
            raise (SourceError if no_unit else ForbiddenError)(plain(next(iter(reply.body), "it refused")))
        return next(iter(reply.body), None)

    def _receive(self) -> Message:
        while (message := self._parser.get_next_message()) is None:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._socket.settimeout(left)
            if not (data := self._socket.recv(2**16)):
                raise ConnectionError("it hung up")
            self._parser.add_data(data)
        return message
