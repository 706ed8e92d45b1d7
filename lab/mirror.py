"""A loopback stand-in for the CLI's release page and the Helm repository."""

import hashlib
from pathlib import Path

import yaml
from aiohttp import web

from lab.standin import versions
from lab.standin.charts import tgz
from lab.web import Server


class Mirror(Server):
    def __init__(self, cli: str, charts: Path) -> None:
        super().__init__(self._handle)
        self.url = f"http://127.0.0.1:{self.port}"
        self.cli_url, self.chart_repository = f"{self.url}/cli", f"{self.url}/charts"
        self.cli_archive = tgz({"cilium": cli.encode()}, mode=0o755)
        self.cli_sha256 = hashlib.sha256(self.cli_archive).hexdigest()
        self._permanent: dict[str, bytes | Path] = {}
        for asset in ("cilium-linux-amd64.tar.gz", "cilium-linux-arm64.tar.gz"):
            path = f"/cli/{versions.CLI}/{asset}"
            self._permanent[path] = self.cli_archive
            self._permanent[f"{path}.sha256sum"] = f"{self.cli_sha256}  {asset}\n".encode()
        self.chart_checksums: dict[str, str] = {}
        entries: list[dict[str, object]] = []
        for archive in sorted(charts.glob("cilium-*.tgz")):
            self._permanent[f"/charts/{archive.name}"] = archive
            version = archive.stem.removeprefix("cilium-")
            digest = self.chart_checksums[version] = hashlib.sha256(archive.read_bytes()).hexdigest()
            entry = {"apiVersion": "v2", "name": "cilium", "version": version}
            entries.append({**entry, "urls": [archive.name], "digest": digest})
        index = {"apiVersion": "v1", "entries": {"cilium": entries}}
        self._permanent["/charts/index.yaml"] = yaml.safe_dump(index).encode()
        self.reset()

    def reset(self) -> None:
        self.requests: list[str] = []
        self._files = dict(self._permanent)
        self._failures: list[int] = []

    def add(self, path: str, content: bytes | str | Path) -> str:
        """Serves it until the next reset, and returns its URL."""
        path = "/" + path.lstrip("/")
        self._files[path] = content.encode() if isinstance(content, str) else content
        return self.url + path

    def fail_next(self, count: int, status: int = 503) -> None:
        self._failures = [status] * count

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        self.requests.append(request.path)
        if self._failures:
            return web.Response(status=self._failures.pop())
        if (content := self._files.get(request.path)) is None:
            return web.Response(status=404)
        return web.Response(body=content.read_bytes() if isinstance(content, Path) else content)
