"""Real sockets, as a real shell lists them."""

import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from staygpu_exporter.collect.connections import LIST_CONNECTIONS, read_connections


@pytest.fixture
def listed():
    """As if this process, without the sockets that are given, were all that the container has."""

    def list_them(*elsewhere):
        script = LIST_CONNECTIONS.replace("[0-9]*", str(os.getpid()))
        lines = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.splitlines()
        ours = {f"socket:[{os.fstat(each.fileno()).st_ino}]" for each in opened if each not in elsewhere}
        return read_connections("\n".join(line for line in lines if "socket:" not in line or line.split()[-1] in ours))

    def connect():
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        client = stack.enter_context(socket.create_connection(server.getsockname()))
        opened.extend([server, client, stack.enter_context(server.accept()[0])])
        return opened[-3:]

    opened, list_them.connect = [], connect
    with ExitStack() as stack:
        yield list_them


def test_a_connection_to_its_own_runner_is_neither_a_client_nor_an_upstream(listed):
    listed.connect()
    assert (listed().clients, listed().has_upstream) == (frozenset(), False)


def test_a_connection_from_outside_is_a_client(listed):
    _, client, _ = listed.connect()
    assert listed(client).clients == {f"0100007F:{client.getsockname()[1]:04X}"}
    assert not listed(client).has_upstream


def test_a_connection_to_another_program_is_an_upstream_even_on_the_loopback(listed):
    server, _, accepted = listed.connect()
    assert (listed(server, accepted).clients, listed(server, accepted).has_upstream) == (frozenset(), True)
