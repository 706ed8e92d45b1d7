"""The chart provider's use of a repository's index, with the host's download replaced."""

import hashlib
from types import SimpleNamespace

import pytest
import yaml

from lab.standin.charts import tgz
from pyinfra_cilium.cilium.clients import chart_provider
from pyinfra_cilium.cilium.versions import CLI_VERSION, is_embedded
from pyinfra_cilium.core.findings import PreflightError
from tests.cilium.settings.support import load, only_finding

VERSION = "1.99.0"
REPOSITORY = "https://example.com/helm"
ARCHIVE = tgz({"cilium/Chart.yaml": f"version: {VERSION}".encode()})
DIGEST = hashlib.sha256(ARCHIVE).hexdigest()


def build_index(url="charts/one.tgz", digest=DIGEST):
    return yaml.safe_dump({"entries": {"cilium": [{"version": VERSION, "urls": [url], "digest": digest}]}})


def get_chart(monkeypatch, index, **data):
    files = {f"{REPOSITORY}/index.yaml": index.encode(), f"{REPOSITORY}/charts/one.tgz": ARCHIVE}
    monkeypatch.setattr(chart_provider, "fetch_bytes", lambda shell, url: files[url])
    provider = chart_provider.ChartProvider(SimpleNamespace(name="cp1"), load(**data), CLI_VERSION)
    return provider.get_chart(VERSION)


@pytest.mark.parametrize("setting", ["cilium_chart", "cilium_chart_url"])
def test_unknown_version_is_verified_against_the_index(monkeypatch, setting):
    assert get_chart(monkeypatch, build_index(), **{setting: REPOSITORY}) == ARCHIVE
    with pytest.raises(PreflightError, match=f"its SHA-256 is {DIGEST}, expected 000"):
        get_chart(monkeypatch, build_index(digest="0" * 64), **{setting: REPOSITORY})


def test_configured_checksum_overrides_the_index(monkeypatch):
    checksums = {"no_arch": {VERSION: f"sha256:{'1' * 64}"}}
    with pytest.raises(PreflightError, match="expected 111"):
        get_chart(monkeypatch, build_index(), cilium_chart=REPOSITORY, cilium_chart_checksums=checksums)


@pytest.mark.parametrize(
    ("index", "expected_message"),
    [
        ("<html>: [", "is not a Helm repository index"),
        ("entries: {cilium: []}", "lists no HTTP URL"),
        (build_index(url="file:///one.tgz"), "lists no HTTP URL"),
        (build_index(digest=""), "no digest is known"),
    ],
)
def test_unusable_index_is_rejected(monkeypatch, index, expected_message):
    with pytest.raises(PreflightError, match=expected_message):
        get_chart(monkeypatch, index, cilium_chart=REPOSITORY)


def test_directory_without_charts_is_rejected(tmp_path):
    assert (
        "neither Chart.yaml nor any cilium-<version>.tgz" in only_finding({"cilium_chart": tmp_path}).message
    )


@pytest.mark.parametrize(
    ("version", "cli_version", "expected"),
    [
        ("1.20.3", "0.20.3", True),
        ("1.20.4", "0.20.3", False),
        ("1.19.6", "0.19.7", False),
        ("1.20.3", "9.0.0", True),
        ("1.16.0", "0.15.0", False),
    ],
)
def test_embedded_charts_depend_on_the_cli_version(version, cli_version, expected):
    assert is_embedded(version, cli_version) == expected
