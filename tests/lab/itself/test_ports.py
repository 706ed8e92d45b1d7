"""Several labs start at once, and must not take each other's ports."""

import socket

import pytest

from lab.process import reserve_port


def test_a_reserved_port_is_not_free_and_still_takes_its_server():
    port = reserve_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    with socket.create_server(("127.0.0.1", port)):
        socket.create_connection(("127.0.0.1", port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
