"""Upstream's versions and digests, from the file that `make update-versions` generates.

| key | content |
|---|---|
| `defaults` | The default version of `cli`, `helm` and `kube_vip`. |
| `cilium` | For each minor: its newest patch, and the kernel, Kubernetes and Gateway API that it needs. |
| `embedded_charts` | For each CLI version: the newest patch of each minor whose chart it embeds. |
| `istio` | For the newest patch of each minor: the oldest Kubernetes that it supports. |
| `digests` | For each artifact, such as `chart` or `cli/amd64`: the SHA-256 of each version. |
"""

import json
from pathlib import Path
from typing import Any

VERSION_DATA: dict[str, Any] = json.loads(Path(__file__).with_suffix(".json").read_bytes())


def get_pinned_digest(artifact: str, version: str) -> str | None:
    digest: str | None = VERSION_DATA["digests"].get(artifact, {}).get(version)
    return digest
