"""kube-vip, which holds `apiserver_endpoint` on one server at a time."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_address

from packaging.version import Version

from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.templates import render_yaml
from pyinfra_cilium.k3s.changes import Cluster
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.pruning import get_owner

OWNER = "kube-vip"
DAEMONS = Ref("apps", "DaemonSet", "kube-system", "kube-vip")
_SETTING = "kube_vip_enabled"


def _get_prefix_length(endpoint: str) -> int | None:
    try:
        return ip_address(endpoint).max_prefixlen
    except ValueError:
        return None


def build_vip_manifests(cluster: Cluster, others: Sequence[Json]) -> tuple[Manifests, list[Finding]]:
    """`others` are the cluster's DaemonSets, and objects that are about to be applied."""
    settings, endpoint = cluster.settings, cluster.vip_address
    if settings.vip_enabled is False:
        return Manifests({_SETTING: []}), []
    if not endpoint and not settings.vip_enabled:
        return Manifests(), []
    if findings := list(_check_vip(cluster, others)):
        return Manifests(), findings
    port = str(cluster.port(cluster.first))
    environment = {
        "address": endpoint,
        "port": port,
        # Before 0.9, kube-vip joins this to the address as it is, and needs none for a single address.
        **(
            {"vip_subnet": str(_get_prefix_length(endpoint))}
            if Version(settings.vip_version) >= Version("0.9.0")
            else {}
        ),
        **({"vip_interface": settings.vip_iface} if settings.vip_iface not in (None, "auto") else {}),
        "KUBERNETES_SERVICE_PORT": port,
    }
    image = f"{settings.vip_image}:v{settings.vip_version}"
    return Manifests({_SETTING: render_yaml("kube-vip.yaml.j2", image=image, environment=environment)}), []


def _check_vip(cluster: Cluster, others: Sequence[Json]) -> Iterator[Finding]:
    endpoint = cluster.vip_address
    foreign = [
        Ref.of(obj)
        for obj in others
        if obj["kind"] == "DaemonSet" and "kube-vip" in obj["metadata"]["name"] and get_owner(obj) != OWNER
    ]
    if foreign:
        yield build_notice("k3s-vip", f"{foreign[0]} is not ours, so kube-vip is left as it is")
    elif not _get_prefix_length(endpoint) or endpoint in map(cluster.address, cluster.nodes):
        message = "kube-vip needs an IP address that no host has as apiserver_endpoint or kube_vip_endpoint"
        asked = cluster.settings.vip_enabled
        yield (
            build_invalid("k3s-vip", message)
            if asked
            else build_notice("k3s-vip", f"{message}, so it is not installed")
        )
    elif cluster.settings.vip_bgp or not cluster.settings.vip_arp:
        yield build_invalid(
            "k3s-vip",
            "kube-vip is set up for ARP only; remove kube_vip_bgp and kube_vip_arp, or set "
            "kube_vip_enabled=False",
        )
