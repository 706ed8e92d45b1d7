"""A kubeconfig's `proxy-url`, with small proxies on loopback."""

import base64
import contextlib
import socket
import socketserver
import threading

import pytest
import yaml

from tests.lab.support import assert_rejected, run_expecting_success


def accept_http_handshake(client):
    lines = list(iter(client.rfile.readline, b"\r\n"))
    assert any(base64.b64encode(b"ops:p@ss") in line for line in lines)
    client.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
    return lines[0].split()[1].decode()


def accept_socks_handshake(client):
    read, write = client.rfile.read, client.wfile.write

    def text():
        return read(read(1)[0])

    assert (read(1), text()) == (b"\5", b"\0\2")
    write(b"\5\2")
    assert (read(1), text(), text()) == (b"\1", b"ops", b"p@ss")
    write(b"\1\0")
    assert read(4) == b"\5\1\0\3"
    target = f"{text().decode()}:{int.from_bytes(read(2))}"
    write(b"\5\0\0\1" + bytes(6))
    return target


def copy_stream(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def use_proxy(lab, url):
    """The API's own address becomes one where nothing listens."""
    config = yaml.safe_load(lab.host().kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= {"proxy-url": url, "server": f"https://127.0.0.1:{lab.dead_port}"}
    lab.host().kubeconfig.write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("scheme", "handshake"), [("http", accept_http_handshake), ("socks5", accept_socks_handshake)]
)
def test_the_api_is_reached_through_the_proxy(lab, scheme, handshake):
    targets = set()

    class Proxy(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            targets.add(handshake(self))
            with socket.create_connection(("127.0.0.1", lab.cluster.port)) as api:
                threading.Thread(target=copy_stream, args=(self.request, api), daemon=True).start()
                copy_stream(api, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        use_proxy(lab, f"{scheme}://ops:p%40ss@127.0.0.1:{server.server_address[1]}")
        output = run_expecting_success(lab, {}, "--dry", "-y")
        server.shutdown()
    assert "(3 nodes)" in output
    assert targets == {f"127.0.0.1:{lab.dead_port}"}


def test_a_proxy_of_another_kind_is_refused_without_its_password(lab):
    use_proxy(lab, f"ftp://ops:hunter2@127.0.0.1:{lab.dead_port}")
    output = assert_rejected(lab)
    assert "must be an http://, https:// or socks5:// URL" in output
    assert "hunter2" not in output
