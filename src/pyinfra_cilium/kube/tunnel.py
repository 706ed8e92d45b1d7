"""Carry the API's TLS connections over an open SSH connection, with no local listener."""

import contextlib
import shlex
import socket
from collections.abc import Callable
from typing import Any

from paramiko import Channel, ChannelException, SSHException, Transport
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED

from pyinfra_cilium.core.concurrency import Task
from pyinfra_cilium.core.findings import ConnectionLost, DeploymentError

Dial = Callable[[str, int], socket.socket]

CONNECT_SECONDS = 10
# Prints one byte once it is connected, then copies both ways until either side closes.
_RELAY = 'exec 3<>"/dev/tcp/$0/$1" || exit; printf +; cat <&3 & a=$!; cat <&0 >&3 & wait -n; kill $a $!'


def _open_forwarded_channel(transport: Transport, host: str, port: int) -> Channel:
    try:
        return transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=CONNECT_SECONDS)
    except ChannelException as error:
        if error.code == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
            raise DeploymentError(
                'sshd forbids port forwarding; set cilium_api_route="relay" or "direct"'
            ) from None
        raise


def _open_relay_channel(transport: Transport, host: str, port: int) -> Channel:
    channel = transport.open_session(timeout=CONNECT_SECONDS)
    channel.exec_command(shlex.join(["bash", "-c", _RELAY, host, str(port)]))
    channel.settimeout(CONNECT_SECONDS)
    if channel.recv(1) != b"+":
        with channel:
            raise OSError(channel.recv_stderr(500).decode(errors="replace").partition("\n")[0])
    channel.settimeout(None)
    return channel


def dial_directly(host: str, port: int) -> socket.socket:
    return socket.create_connection((host, port), CONNECT_SECONDS)


def build_dialer(current_transport: Callable[[], Transport | None], route: str) -> Dial:
    """The host may be connected to anew, so its transport is asked for each time."""
    open_channel = {"ssh": _open_forwarded_channel, "relay": _open_relay_channel}[route]

    def dial(host: str, port: int) -> socket.socket:
        transport = current_transport()
        try:
            if not transport:
                raise EOFError
            channel = open_channel(transport, host, port)
        except (SSHException, EOFError) as error:
            if not transport or not transport.is_active():
                raise ConnectionLost("lost the SSH connection; run again to finish") from None
            # paramiko keeps one error for all channels, so a refused port may read as any of these.
            raise ConnectionRefusedError("no connection from the host to that port") from error
        # TLS needs a real socket, which a channel is not.
        ours, theirs = socket.socketpair()
        Task(_copy_stream, channel, ours)
        Task(_copy_stream, ours, channel)
        theirs.settimeout(CONNECT_SECONDS)
        return theirs

    return dial


def _copy_stream(source: Any, sink: Any) -> None:
    with contextlib.suppress(OSError, EOFError, SSHException), source, sink:
        while data := source.recv(1 << 16):
            sink.sendall(data)
