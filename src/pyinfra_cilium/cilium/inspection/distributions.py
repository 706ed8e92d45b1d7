"""What a cluster tells about itself: who made it, and how it was set up."""

import ipaddress
import json
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.roles.kubespray_endpoint import get_load_balancer
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.addresses import join_endpoint, split_endpoint
from pyinfra_cilium.core.arguments import list_option_values
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.placement import select_nodes


class Ranges(NamedTuple):
    pods: str
    services: str


DEFAULT_RANGES = {
    "k3s": Ranges("10.42.0.0/16", "10.43.0.0/16"),
    "rke2": Ranges("10.42.0.0/16", "10.43.0.0/16"),
    "k0s": Ranges("10.244.0.0/16", "10.96.0.0/12"),
}


def get_distribution(observed: Observed) -> str:
    """k3s, rke2 or k0s, which add their name to Kubernetes' version. Empty for any other."""
    signed = " ".join([observed.kubernetes, *(node.kubelet for node in observed.nodes[:1])])
    return next((name for name in DEFAULT_RANGES if f"+{name}" in signed), "")


def get_flavor(observed: Observed) -> str:
    """kind, microk8s or rancher-desktop, by the Cilium CLI's own rules, or talos. Empty for any other."""
    if observed.nodes and all(node.system.startswith("Talos") for node in observed.nodes):
        return "talos"
    names = (observed.cluster_name, observed.context)
    if "rancher-desktop" in names:
        return "rancher-desktop"
    if any(name.startswith("kind-") for name in names):
        return "kind"
    if observed.cluster_name.startswith("microk8s-") or observed.context == "microk8s":
        return "microk8s"
    return ""


def get_cloud(observed: Observed) -> str | None:
    """The cloud that the Cilium CLI would take the cluster to be in: EKS, GKE or AKS."""
    host = urlsplit(observed.server).hostname or ""
    if observed.cluster_name.endswith(".eksctl.io") or host.endswith("eks.amazonaws.com"):
        return "EKS"
    if host.endswith("azmk8s.io"):
        return "AKS"
    labels = {"cloud.google.com/gke-nodepool", "cloud.google.com/gke-os-distribution"}
    if observed.cluster_name.startswith("gke_") or any(
        labels & node.labels.keys() for node in observed.nodes
    ):
        return "GKE"
    return None


def get_node_options(observed: Observed, role: str) -> dict[str, str]:
    """The options of the k3s or RKE2 servers or agents. The annotation includes config.yaml's."""
    if role == "server" and observed.planned_server_options is not None:
        return dict(observed.planned_server_options)
    annotation = f"{get_distribution(observed)}.io/node-args"
    options: dict[str, str] = {}
    for text in dict.fromkeys(node.annotations.get(annotation, "[]") for node in observed.nodes):
        with suppress(ValueError, TypeError):
            command, *arguments = json.loads(text)
            if command == role:
                options = {
                    name: ",".join(given) for name, given in list_option_values(arguments).items()
                } | options
    return options


def runs_kube_proxy(observed: Observed) -> bool:
    for daemons in observed.daemon_sets:
        # A common way to switch kube-proxy off is a nodeSelector that no node meets.
        is_kube_proxy = "kube-proxy" in daemons["metadata"]["name"]
        pod_spec = get_nested(daemons, "spec.template.spec", {})
        if is_kube_proxy and (not observed.nodes or select_nodes(pod_spec, observed.nodes)):
            return True
    if get_distribution(observed) in ("k3s", "rke2"):
        return not get_node_options(observed, "server").get("disable-kube-proxy", "").endswith("true")
    # These run it outside any DaemonSet.
    return get_flavor(observed) == "microk8s" or get_cloud(observed) == "GKE"


def _get_declared(observed: Observed, kubeadm_key: str, option: str) -> list[str]:
    stated = get_nested(observed.kubeadm, ("networking", kubeadm_key)) or get_node_options(
        observed, "server"
    ).get(option)
    return [cidr.strip() for cidr in stated.split(",")] if stated else []


def get_dns_domain(observed: Observed) -> str:
    """Empty where the cluster does not tell."""
    return next(iter(_get_declared(observed, "dnsDomain", "cluster-domain")), "").rstrip(".")


def find_multus(observed: Observed) -> str:
    """The name of Multus's DaemonSet, or empty."""
    names = (daemons["metadata"]["name"] for daemons in observed.daemon_sets)
    return next((name for name in names if "multus" in name), "")


def get_declared_pod_ranges(observed: Observed) -> list[str]:
    return _get_declared(observed, "podSubnet", "cluster-cidr")


def get_service_ranges(settings: Settings, observed: Observed) -> list[str]:
    """The cluster's Service ranges, from the best source that tells. Empty where none does."""
    if told := list(observed.service_cidrs) or _get_declared(observed, "serviceSubnet", "service-cidr"):
        return told
    ipv6 = settings.enable_ipv6 and settings.kube_service_addresses_ipv6
    if stated := [cidr for cidr in (settings.kube_service_addresses, ipv6) if cidr]:
        return stated
    usual = DEFAULT_RANGES.get(get_distribution(observed))
    own = [ipaddress.ip_address(address) for address in observed.api_service_ips[:1]]
    if usual and all(address in ipaddress.ip_network(usual.services) for address in own):
        return [usual.services]
    return []


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def _find_port_on_every_node(observed: Observed) -> str | None:
    """Where k3s and RKE2 offer the API on each node's loopback."""
    if get_distribution(observed) == "rke2":
        return "6443"
    if get_distribution(observed) != "k3s":
        return None
    listening = get_node_options(observed, "server").get("https-listen-port", "6443")
    port = get_node_options(observed, "agent").get("lb-server-port", "6444")
    return port if listening.isdecimal() and str(int(listening) + 1) == port else None


def derive_api_endpoint(settings: Settings, observed: Observed) -> tuple[Json, list[Finding]]:
    """Helm values for an API address that works from every node before Cilium runs, if one is known."""
    if port := _find_port_on_every_node(observed):
        # k3s listens on the loopback address of its first Service range's family.
        first_range = next(iter(get_service_ranges(settings, observed)), "")
        return {"k8sServiceHost": "::1" if ":" in first_range else "127.0.0.1", "k8sServicePort": port}, []
    if get_flavor(observed) == "talos":
        # This is KubePrism, the proxy that Talos runs on each node.
        return {"k8sServiceHost": "localhost", "k8sServicePort": "7445"}, []
    shared = [
        get_load_balancer(vars(settings)),
        observed.kubeadm.get("controlPlaneEndpoint"),
        observed.public_server,
    ]
    # As a DaemonSet, kube-vip itself needs a Service proxy, so its address comes up only after Cilium.
    if any("kube-vip" in get_nested(daemons, "metadata.name", "") for daemons in observed.daemon_sets):
        shared = []
    if get_cloud(observed):
        shared.append(observed.server)
    servers = sorted(observed.api_endpoints)
    for candidate in filter(None, (*shared, *servers, observed.server)):
        with suppress(ValueError):
            host, number = split_endpoint(candidate)
            if is_loopback(host):
                continue
            address = join_endpoint(host, number)
            message = (
                f"agents will reach the API at {address}, one of {len(servers)} API servers; "
                "set cilium_api_endpoint to an address that outlives it"
            )
            notices = (
                [build_notice("single-api-server", message)]
                if len(servers) > 1 and address in servers
                else []
            )
            return {"k8sServiceHost": host, "k8sServicePort": str(number)}, notices
    return {}, []
