"""The manifests that a new cluster gets once."""

from collections.abc import Mapping
from typing import Any

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.files import read_manifest
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid
from pyinfra_cilium.core.masking import mask_url
from pyinfra_cilium.core.schema import FieldReader
from pyinfra_cilium.host.download import Download, run_with_download
from pyinfra_cilium.host.shell import CommandFailed, Shell
from pyinfra_cilium.k3s.settings import ClusterSettings
from pyinfra_cilium.kube.manifests import Manifests, read_manifests


def load_bootstrap_manifests(
    settings: ClusterSettings, shell: Shell, data: Mapping[str, Any]
) -> tuple[Manifests, list[Finding]]:
    """URLs are fetched by `shell`'s host, and templates see `data`."""
    objects, findings = [], []
    try:
        for url, sha256 in settings.server_manifests_urls:
            if not sha256 and not url.startswith("https://"):
                findings.append(
                    Finding("k3s-unverified", f"{mask_url(url)} has neither https nor a sha256; give one")
                )
            text = run_with_download(
                shell, Download(url, sha256, unverified=not sha256), 'cat "$work/download"'
            )
            parts = yaml_loader.parse_documents(text, mask_url(url))
            if not all(isinstance(part, dict) for part in parts):
                raise PreflightError(
                    build_invalid("file", f"{mask_url(url)} does not hold Kubernetes objects")
                )
            objects += parts
        objects += [obj for item in settings.server_manifests_templates for obj in read_manifest(item, data)]
    except CommandFailed as error:
        findings.append(build_invalid("file", str(error)))
    except PreflightError as refusal:
        findings += refusal.problems
    reader = FieldReader()
    return Manifests(
        {"k3s_server_manifests": read_manifests(reader, objects, "k3s_server_manifests")}
    ), findings + reader.findings
