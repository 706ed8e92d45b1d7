"""Which CRDs an operator registers."""

import copy
import functools
import re

import yaml

from lab import upstream
from lab.api import Obj
from lab.standin import crds as standin

SCHEMA_LABEL = "io.cilium.k8s.crd.schema.version"
MINORS = range(16, 21)
_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
# Only a migration writes one of these, and real nodes judge its content.
_NODE_CONFIGS: Obj = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "ciliumnodeconfigs.cilium.io"},
    "spec": {
        "group": "cilium.io",
        "scope": "Namespaced",
        "names": {"kind": "CiliumNodeConfig", "plural": "ciliumnodeconfigs"},
        "versions": [{"name": "v2", "served": True, "storage": True, "schema": _ANYTHING}],
    },
}


def minor_of(image: str) -> int:
    """Of an image's tag, within the minors that we have CRDs for."""
    found = re.search(r":v?1\.(\d+)\.", image)
    return min(max(int(found[1]), MINORS[0]), MINORS[-1]) if found else 19


def schema_version(crd: Obj) -> list[int]:
    return [int(part) for part in crd["metadata"].get("labels", {}).get(SCHEMA_LABEL, "0").split(".")]


def for_operator(minor: int, bgp: bool) -> list[Obj]:
    return [crd for crd in _all(minor) if bgp or not crd["metadata"]["name"].startswith("ciliumbgp")]


@functools.cache
def _all(minor: int) -> list[Obj]:
    if upstream.CRDS:
        files = sorted((upstream.CRDS / f"1.{minor}").glob("*.yaml"))
        crds = [yaml.load(file.read_text(), yaml.CSafeLoader) for file in files]
    else:
        crds = standin.crds(minor)
    crds.append(copy.deepcopy(_NODE_CONFIGS))
    for crd in crds:
        crd["metadata"]["labels"] = {SCHEMA_LABEL: f"1.{minor + 13}.0"}  # 1.19 has schema 1.32
    return crds
