"""The upstream parts that the environment names. Each one that is missing has a stand-in."""

import os
from pathlib import Path


def _path(variable: str) -> Path | None:
    return Path(value).absolute() if (value := os.environ.get(variable)) else None


CLI = _path("CILIUM_CLI")
CHARTS = _path("CILIUM_CHARTS")
CRDS = _path("CILIUM_CRDS")
IMAGES = _path("CILIUM_IMAGES")
OPERATOR = _path("CILIUM_OPERATOR")
GATEWAY_API_CRDS = _path("GATEWAY_API_CRDS")
KUBESPRAY_DIR = _path("KUBESPRAY_DIR")
K3S_ANSIBLE_DIR = _path("K3S_ANSIBLE_DIR")
ANSIBLE_PLAYBOOK = _path("ANSIBLE_PLAYBOOK")
KUBECTL = _path("KUBECTL")


def describe() -> str:
    parts = {"CLI": CLI, "charts": CHARTS, "CRDs": CRDS}
    return "lab: " + ", ".join(f"{'upstream' if path else 'stand-in'} {part}" for part, path in parts.items())
