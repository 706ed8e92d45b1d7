"""The stand-in CLI's way to the API server."""

import base64
import json
import ssl
import threading
from http.client import HTTPResponse, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml


class Kube:
    def __init__(self, kubeconfig: Path, context: str | None, scratch: Path) -> None:
        config = yaml.load(kubeconfig.read_text(), yaml.CSafeLoader)

        def entry(kind: str, name: str) -> Any:
            for item in config[f"{kind}s"]:
                if item["name"] == name:
                    return item[kind]
            raise ValueError(f'{kind} "{name}" does not exist')

        def file(of: dict[str, str], key: str) -> Path | None:
            if f"{key}-data" in of:
                (scratch / key).write_bytes(base64.b64decode(of[f"{key}-data"]))
                return scratch / key
            return kubeconfig.parent / of[key] if key in of else None

        chosen = entry("context", context or config["current-context"])
        cluster, user = entry("cluster", chosen["cluster"]), entry("user", chosen["user"])
        self.cluster_name: str = chosen["cluster"]
        self.server: str = cluster["server"]
        self.tls = ssl.create_default_context(cafile=file(cluster, "certificate-authority"))
        if certificate := file(user, "client-certificate"):
            self.tls.load_cert_chain(certificate, file(user, "client-key"))
        self.headers = {"User-Agent": "cilium"}
        if "token" in user:
            self.headers["Authorization"] = f"Bearer {user['token']}"
        # Each thread keeps one connection, since a TLS handshake costs more than most requests.
        self._own = threading.local()

    def send(
        self, method: str, path: str, body: bytes | None = None, **headers: str
    ) -> tuple[HTTPResponse, bytes]:
        if not hasattr(self._own, "connection"):
            self._own.connection = HTTPSConnection(urlsplit(self.server).netloc, timeout=60, context=self.tls)
        try:
            self._own.connection.request(method, path, body, headers | self.headers)
            answer = self._own.connection.getresponse()
            return answer, answer.read()
        except OSError:
            self._own.connection.close()
            raise

    def get(self, path: str) -> Any:
        """None if not found."""
        answer, content = self.send("GET", path)
        if answer.status not in (200, 404):
            raise OSError(f"GET {path}: {content.decode()}")
        return json.loads(content) if answer.status == 200 else None

    def relay(self) -> str:
        """A loopback URL for Helm.

        Helm's field manager is fixed as `helm`, so it is renamed on the way. And as with the real CLI,
        nothing more reaches the cluster once this process is killed.
        """
        kube = self

        class Relay(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def forward(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
                path = self.path.replace("fieldManager=helm", "fieldManager=cilium")
                headers = {
                    key: self.headers[key] for key in ("Accept", "Content-Type") if key in self.headers
                }
                try:
                    answer, content = kube.send(self.command, path, body, **headers)
                    status, kind = answer.status, answer.headers["Content-Type"]
                except OSError as error:
                    status, kind, content = 502, "text/plain", f"{kube.server}: {error}".lower().encode()
                self.send_response_only(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

        class Server(ThreadingHTTPServer):
            request_queue_size = 128  # Helm sends each kind's objects at once

        server = Server(("127.0.0.1", 0), Relay)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"
