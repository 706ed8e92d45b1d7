"""A kubeconfig's `proxy-url`.

The proxy is reached as the API would be: from the host that has the kubeconfig.
"""

import socket
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3

from pyinfra_cilium.core.addresses import join_endpoint
from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.kube.kubeconfig import Kubeconfig
from pyinfra_cilium.kube.tunnel import Dial

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080}
# The numbers of SOCKS 5 (RFC 1928), and of its login (RFC 1929).
_SOCKS, _LOGIN_VERSION, _NO_LOGIN, _LOGIN, _CONNECT, _GRANTED = 5, 1, 0, 2, 1, 0
_IPV4, _NAME, _IPV6 = 1, 3, 4


def get_proxy_url(config: Kubeconfig) -> SplitResult | None:
    if not (url := config.cluster.get("proxy-url")):
        return None
    try:
        proxy = urlsplit(str(url))
        if proxy.scheme in _DEFAULT_PORTS and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        pass
    raise DeploymentError(f"the proxy-url of {config.path} must be an http://, https:// or socks5:// URL")


def _get_login(proxy: SplitResult) -> tuple[str, str]:
    return unquote(proxy.username or ""), unquote(proxy.password or "")


def _get_address(proxy: SplitResult) -> tuple[str, int]:
    return proxy.hostname or "", proxy.port or _DEFAULT_PORTS[proxy.scheme]


def get_http_proxy(proxy: SplitResult) -> tuple[str, dict[str, str] | None]:
    """Return the proxy's URL without its login, and the headers that carry the login."""
    headers = urllib3.make_headers(proxy_basic_auth=":".join(_get_login(proxy))) if proxy.username else None
    return f"{proxy.scheme}://{join_endpoint(*_get_address(proxy))}", headers


def build_socks_dialer(proxy: SplitResult, dial: Dial) -> Dial:
    """SOCKS libraries open their own sockets, and so cannot start from an SSH channel."""

    def dial_through(host: str, port: int) -> socket.socket:
        connection = dial(*_get_address(proxy))
        try:
            _request_connection(connection, proxy, host, port)
        except OSError:
            connection.close()
            raise
        return connection

    return dial_through


def _prefix_length(text: str) -> bytes:
    return bytes([len(text.encode())]) + text.encode()


def _receive_bytes(connection: socket.socket, count: int) -> bytes:
    received = b""
    while len(received) < count:
        if not (more := connection.recv(count - len(received))):
            raise ConnectionError("the SOCKS proxy closed the connection")
        received += more
    return received


def _request_connection(connection: socket.socket, proxy: SplitResult, host: str, port: int) -> None:
    methods = [_NO_LOGIN, _LOGIN] if proxy.username else [_NO_LOGIN]
    connection.sendall(bytes([_SOCKS, len(methods), *methods]))
    _, method = _receive_bytes(connection, 2)
    if method == _LOGIN:
        connection.sendall(bytes([_LOGIN_VERSION]) + b"".join(map(_prefix_length, _get_login(proxy))))
        _, verdict = _receive_bytes(connection, 2)
    if method not in methods or (method == _LOGIN and verdict != _GRANTED):
        raise ConnectionError("the SOCKS proxy wants another login")
    connection.sendall(bytes([_SOCKS, _CONNECT, 0, _NAME]) + _prefix_length(host) + port.to_bytes(2))
    _, verdict, _, address_type = _receive_bytes(connection, 4)
    if verdict != _GRANTED:
        raise ConnectionError(f"the SOCKS proxy could not connect (code {verdict})")
    # The answer ends with the proxy's own address and port.
    length = {_IPV4: 4, _IPV6: 16}.get(address_type) or _receive_bytes(connection, 1)[0]
    _receive_bytes(connection, length + 2)
