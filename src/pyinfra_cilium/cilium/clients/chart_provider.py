"""Find the chart of each Cilium version: in the CLI, in the release, on the control machine, or at a URL."""

import base64
import hashlib
from collections.abc import Mapping
from urllib.parse import urljoin, urlsplit

import yaml

from pyinfra_cilium.cilium.clients.cli import ChartSource
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.versions import get_embedded_patches, is_embedded
from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.masking import mask_url
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.version_data import get_pinned_digest
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.helm import storage
from pyinfra_cilium.helm.chart_file import (
    ChartLocation,
    classify_chart,
    find_archives,
    read_archive_version,
    read_unpacked_chart,
)
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.host.download import build_sibling_url, fetch_bytes
from pyinfra_cilium.host.shell import CommandFailed, Shell


def _build_error(message: str) -> PreflightError:
    return PreflightError(build_invalid("chart", message))


class ChartProvider:
    """Resolves a version once per run, so that the chart that was planned is the chart that is installed.

    URLs are fetched by the host of `shell`, through its proxy, and only when a version is requested.
    """

    def __init__(self, shell: Shell, settings: Settings, cli_version: str) -> None:
        self._shell, self._settings, self._cli_version = shell, settings, cli_version
        self._charts: dict[str, ChartSource] = {}
        self._index: list[Json] | None = None

    def get_chart(self, version: str, deployed: Release | None = None) -> ChartSource:
        """Return the chart of `version`, or raise Refusal. `deployed` supplies the chart of its version."""
        if version not in self._charts:
            try:
                self._charts[version] = self._resolve_chart(version, deployed)
            except CommandFailed as error:
                raise _build_error(
                    f"{self._shell.name} cannot fetch the chart of Cilium {version}: {error}\n"
                    f"    Set cilium_chart to a directory with cilium-{version}.tgz, or to a repository "
                    f"that the host reaches.{self._describe_embedded_charts(version)}"
                ) from None
        return self._charts[version]

    def _resolve_chart(self, version: str, deployed: Release | None) -> ChartSource:
        chart = self._settings.chart or ""
        location = classify_chart(chart)
        match location:
            case ChartLocation.OCI_REPOSITORY:
                return chart
            case ChartLocation.ARCHIVE:
                return yaml_loader.read_file(chart)
            case ChartLocation.UNPACKED:
                return read_unpacked_chart(chart)
            case ChartLocation.ARCHIVE_URL:
                return self._fetch_archive(chart, version, self._get_digest(version))
            case ChartLocation.REPOSITORY:
                return self._fetch_from_index(chart, version)
            case ChartLocation.ARCHIVE_DIRECTORY if path := find_archives(chart).get(version):
                return _check_version(yaml_loader.read_file(path), str(path), version)
        if is_embedded(version, self._cli_version):
            return None
        if deployed and deployed.version == version:
            return _read_stored_chart(deployed)
        if location is ChartLocation.ARCHIVE_DIRECTORY:
            raise _build_error(f"cilium_chart: {chart} has no cilium-{version}.tgz; add that archive")
        repository = self._settings.chart_url
        if digest := self._get_digest(version):
            return self._fetch_archive(
                build_sibling_url(repository, f"/cilium-{version}.tgz"), version, digest
            )
        return self._fetch_from_index(repository, version)

    def _get_digest(self, version: str) -> str | None:
        return self._settings.chart_checksums.get(version) or get_pinned_digest("chart", version)

    def _fetch_from_index(self, repository: str, version: str) -> bytes:
        """Fetch the archive that the index lists. The index's digest counts only if none is pinned."""
        index_url = build_sibling_url(repository, "/index.yaml")
        if self._index is None:
            self._index = _parse_index(fetch_bytes(self._shell, index_url), index_url)
        entry = next((e for e in self._index if str(e.get("version")).removeprefix("v") == version), {})
        urls = entry.get("urls")
        url = urljoin(index_url, str(urls[0])) if isinstance(urls, list) and urls else ""
        if urlsplit(url).scheme not in ("http", "https"):
            raise CommandFailed(f"{mask_url(index_url)} lists no HTTP URL for that version")
        published = str(entry.get("digest") or "").removeprefix("sha256:")
        return self._fetch_archive(url, version, self._get_digest(version) or published)

    def _fetch_archive(self, url: str, version: str, digest: str | None) -> bytes:
        advice = f'set cilium_chart_checksums={{"{version}": "<SHA-256>"}}'
        if not digest:
            raise _build_error(f"no digest is known for {mask_url(url)}; {advice}")
        archive = fetch_bytes(self._shell, url)
        if (actual := hashlib.sha256(archive).hexdigest()) != digest:
            raise _build_error(
                f"{mask_url(url)}: its SHA-256 is {actual}, expected {digest} for Cilium {version}; "
                f"if you have repackaged the chart, {advice}"
            )
        return _check_version(archive, mask_url(url), version)

    def _describe_embedded_charts(self, version: str) -> str:
        if not (patches := get_embedded_patches(self._cli_version)):
            return ""
        same_minor = [patch for patch in patches[:-1] if get_minor(patch) == get_minor(version)]
        newest = ", and ".join([patches[-1], *(f"{patch} in that minor" for patch in same_minor)])
        return f" The newest chart that CLI {self._cli_version} embeds is {newest}."


def _parse_index(content: bytes, url: str) -> list[Json]:
    try:
        entries = get_nested(yaml.load(content, yaml.CBaseLoader), "entries.cilium")
    except yaml.YAMLError:
        entries = None
    if not isinstance(entries, list):
        raise CommandFailed(f"{mask_url(url)} is not a Helm repository index with the chart cilium")
    return [entry for entry in entries if isinstance(entry, dict)]


def _check_version(archive: bytes, name: str, expected: str) -> bytes:
    """The CLI ignores --version for a chart that it is given, so a misnamed archive would be installed."""
    if (actual := read_archive_version(archive, name)) != expected:
        raise _build_error(f"cilium_chart: {name} contains the chart of Cilium {actual}, expected {expected}")
    return archive


def _read_stored_chart(release: Release) -> Mapping[str, bytes]:
    """Return the release's chart with its schema, which validates the new values."""
    schema = release.chart.get("schema")
    return storage.extract_stored_chart(release) | (
        {"values.schema.json": base64.b64decode(schema)} if schema else {}
    )
