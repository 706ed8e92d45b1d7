"""Istio's and Helm's release archives on the mirror. `istioctl` is a script that only tells its version."""

import functools
import hashlib
import json
import os
import re
import shlex
from pathlib import Path

from lab.hosts import Host
from lab.mirror import Mirror
from lab.standin.charts import tgz
from lab.tools import tool

# manifests/charts of an Istio checkout, and a Helm 3 to try beside the lab's own Helm.
CHARTS = os.environ.get("ISTIO_CHARTS")
HELM_3 = os.environ.get("HELM_3")
HUB = "registry.istio.io/release"

_FOLDERS = {
    "base": "base",
    "istiod": "istio-control/istio-discovery",
    "cni": "istio-cni",
    "ztunnel": "ztunnel",
    "gateway": "gateway",
}
_STAND_INS = Path(__file__).with_name("standin") / "istio"
_HELM = """printf '%s\\n' "$*" >>"$LAB_HOST/helm.log"
[ ! -f "$LAB_HOST/before-helm" ] || . "$LAB_HOST/before-helm"
exec {helm} "$@"
"""


def _stand_in(name: str, version: str) -> dict[str, bytes]:
    everywhere = {"hub": HUB, "tag": version, "istioNamespace": "istio-system"}
    values = {"global": everywhere, "profile": "", "env": {}, "podAnnotations": {}}
    files: dict[str, object] = {
        "Chart.yaml": {"apiVersion": "v2", "name": name, "version": version, "appVersion": version},
        "values.yaml": values,
    }
    if name == "gateway":
        files["values.schema.json"] = {
            "additionalProperties": False,
            "properties": dict.fromkeys(values, True),
        }
    templates = {f"templates/{f}": (_STAND_INS / f).read_bytes() for f in (f"{name}.yaml", "_workload.tpl")}
    return {file: json.dumps(content).encode() for file, content in files.items()} | templates


def _released(folder: Path, version: str) -> dict[str, bytes]:
    """A checkout's chart with the fields that Istio's release builder replaces."""
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    files["Chart.yaml"] = re.sub(
        rb"(?m)^(version|appVersion): .*", rb"\1: " + version.encode(), files["Chart.yaml"]
    )
    values = files["values.yaml"].replace(b"hub: registry.istio.io/testing", f"hub: {HUB}".encode())
    return files | {"values.yaml": values.replace(b"tag: latest", f"tag: {version}".encode())}


@functools.cache
def archive(version: str, real: bool = False) -> bytes:
    files = {"bin/istioctl": f"#!/bin/sh\necho 'client version: {version}'\n".encode()}
    for name, folder in _FOLDERS.items():
        chart = _released(Path(CHARTS, folder), version) if real and CHARTS else _stand_in(name, version)
        files |= {f"manifests/charts/{folder}/{file}": content for file, content in chart.items()}
    return tgz({f"istio-{version}/{file}": content for file, content in files.items()}, mode=0o755)


def publish(mirror: Mirror, *versions: str, real: bool = False) -> dict[str, object]:
    """Serves these releases, and returns host data that downloads nothing from anywhere else.

    With `real`, the charts are those of ISTIO_CHARTS, if that is set.
    """
    for version in versions:
        name, content = f"istio-{version}-linux-amd64.tar.gz", archive(version, real)
        mirror.add(f"istio/{name}", content)
        mirror.add(f"istio/{name}.sha256", f"{hashlib.sha256(content).hexdigest()} {name}\n")
    return {
        "istio_download_url": mirror.url + "/istio/istio-{version}-linux-{arch}.tar.gz",
        "istio_helm_url": f"{mirror.url}/helm",
    }


def publish_helm(mirror: Mirror, version: str) -> str:
    """Serves the lab's Helm under another version number, and returns the archive's digest."""
    script = f'#!/bin/sh\n[ "$1" != version ] || exec printf v{version}\n' + _launcher(tool("helm"))
    content = tgz({"linux-amd64/helm": script.encode()}, mode=0o755)
    path, digest = f"helm/helm-v{version}-linux-amd64.tar.gz", hashlib.sha256(content).hexdigest()
    mirror.add(path, content)
    mirror.add(f"{path}.sha256", digest)
    return digest


def _launcher(helm: Path | str) -> str:
    return _HELM.format(helm=shlex.quote(str(helm)))


def give_helm(host: Host, helm: Path | str | None = None) -> None:
    host.shim("helm", _launcher(helm or tool("helm")))


def before_helm(host: Host, script: str) -> None:
    """Shell that runs at the start of each `helm` call, with its arguments."""
    (host.folder / "before-helm").write_text(script)


def helm_calls(host: Host) -> list[str]:
    """The arguments of each call since this was last asked."""
    log = host.folder / "helm.log"
    calls = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return calls
