"""The admin kubeconfig, on the control machine."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.addresses import join_endpoint, split_endpoint
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import DeploymentError, Finding, build_invalid
from pyinfra_cilium.core.nested_dict import get_nested


def rewrite_server(content: str, host: str) -> str:
    """A server's k3s.yaml with `host` in place of its loopback address."""
    document = yaml_loader.parse_documents(content, "k3s.yaml")[0]
    cluster = document["clusters"][0]["cluster"]
    _, port = split_endpoint(cluster["server"])
    cluster["server"] = f"https://{join_endpoint(host, port)}"
    return yaml.dump(document, Dumper=yaml.CSafeDumper)


def _list_authorities(content: str | bytes, source: str) -> list[object]:
    clusters = get_nested(next(iter(yaml_loader.parse_documents(content, source)), None), "clusters", [])
    return [get_nested(entry, "cluster.certificate-authority-data") for entry in clusters]


@dataclass(frozen=True)
class LocalKubeconfig:
    path: Path
    host: str
    # Empty while the cluster is not there yet.
    content: str = field(repr=False)

    def findings(self) -> Iterator[Finding]:
        if self.path.is_dir():
            yield build_invalid(
                "k3s-kubeconfig", f"{self.path} is a folder; name a file in k3s_fetch_kubeconfig"
            )
        elif self.path.exists() and (old := yaml_loader.read_file(self.path)).strip():
            ours = _list_authorities(self.content, "k3s.yaml")
            if not ours or _list_authorities(old, str(self.path)) != ours:
                message = f"{self.path} is not this cluster's; move it, or change k3s_fetch_kubeconfig"
                yield Finding("k3s-kubeconfig", message)

    def lines(self) -> list[PlanEntry]:
        exists = self.path.is_file()
        private = exists and not self.path.stat().st_mode & 0o077
        if private and self.content and yaml_loader.read_file(self.path) == self.content.encode():
            return []
        return [PlanEntry("~" if exists else "+", str(self.path), f"the admin kubeconfig, for {self.host}")]

    def write(self) -> None:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, staged = tempfile.mkstemp(dir=self.path.parent)
            with os.fdopen(descriptor, "w") as file:
                file.write(self.content)
            Path(staged).replace(self.path)
        except OSError as error:
            raise DeploymentError(f"k3s_fetch_kubeconfig: {self.path}: {error.strerror}") from None
