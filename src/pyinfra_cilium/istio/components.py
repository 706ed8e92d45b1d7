"""Istio's charts, in the order in which they are installed."""

from dataclasses import dataclass

from pyinfra_cilium.core.version_data import VERSION_DATA
from pyinfra_cilium.core.versions import get_minor

# For the newest patch of each minor, in ascending order: the oldest Kubernetes that it supports.
MINIMUM_KUBERNETES = {version: get_minor(oldest) for version, oldest in VERSION_DATA["istio"].items()}
DEFAULT_VERSION: str = list(MINIMUM_KUBERNETES)[-1]
# From here on the base chart upgrades the CRDs.
OLDEST_MINOR = (1, 24)

HELM_VERSION: str = VERSION_DATA["defaults"]["helm"]
# The first with --labels.
OLDEST_HELM = (3, 13)


def select_default_version(kubernetes: tuple[int, int] | None) -> str:
    """Return the newest Istio that supports this Kubernetes minor. If none does, the checks reject it."""
    supported = [v for v, minimum in MINIMUM_KUBERNETES.items() if kubernetes and minimum <= kubernetes]
    return supported[-1] if supported else DEFAULT_VERSION


@dataclass(frozen=True)
class Component:
    # The key in `istio_values`.
    name: str
    release: str
    # Under manifests/charts in the archive.
    folder: str


BASE, ISTIOD, CNI, ZTUNNEL, GATEWAY = COMPONENTS = (
    Component("base", "istio-base", "base"),
    Component("istiod", "istiod", "istio-control/istio-discovery"),
    Component("cni", "istio-cni", "istio-cni"),
    Component("ztunnel", "ztunnel", "ztunnel"),
    Component("gateway", "istio-ingress", "gateway"),
)
