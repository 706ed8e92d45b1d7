"""The address at which agents look for the API server."""

import re
from collections.abc import Iterator

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.distributions import get_distribution, is_loopback
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.roles.kubespray_endpoint import get_local_proxy_port
from pyinfra_cilium.core.addresses import get_endpoint_host, join_endpoint, parse_networks, split_endpoint
from pyinfra_cilium.core.findings import Finding, format_truncated_list

_MEND = "set cilium_api_endpoint to a host:port that every node reaches"
_HOST_NAME = re.compile(r"([a-z0-9]([-a-z0-9]*[a-z0-9])?\.)*[a-z]([-a-z0-9]*[a-z0-9])?\.?", re.I)
# What templates leave for the reader to fill in, where that has the form of a host's name.
_PLACEHOLDER = re.compile(r"([0-9]+|x+)(\.([0-9]+|x+)){3}|change-?me|replace-?me|todo|your-.*", re.I)


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    if fault := _find_fault(desired, observed):
        is_from_profile = _is_in_profile(desired) and not desired.written.get("k8sServiceHost")
        source = (
            f"cilium_profile {desired.settings.profile} sets the API endpoint, and "
            if is_from_profile
            else ""
        )
        yield Finding("api-endpoint", source + fault)


def _is_in_profile(desired: Desired) -> bool:
    return bool(desired.settings.api_endpoint or get_local_proxy_port(vars(desired.settings)))


def get_explicit_endpoint(desired: Desired) -> str:
    """The `host:port` that the inventory or its profile gives the agents, if it is well formed."""
    config = Config(desired)
    host, port = config.text("k8sServiceHost"), config.number("k8sServicePort") or 0
    is_stated = (desired.written.get("k8sServiceHost") or _is_in_profile(desired)) and host != "auto"
    return join_endpoint(host, port) if is_stated and _is_host(host) and 0 < port < 2**16 else ""


def _is_host(text: str) -> bool:
    is_address = "/" not in text and bool(parse_networks([text.strip("[]")]))
    return is_address or (
        len(text) < 255 and bool(_HOST_NAME.fullmatch(text)) and not _PLACEHOLDER.fullmatch(text)
    )


def _find_fault(desired: Desired, observed: Observed) -> str:
    config = Config(desired)
    host, port = config.text("k8sServiceHost"), config.number("k8sServicePort") or 0
    if not host:
        return ""
    if host == "auto":
        looks_elsewhere = any(
            map(desired.values.get, ("k8sServiceLookupConfigMapName", "k8sServiceLookupNamespace"))
        )
        if observed.exists and not observed.public_server and not looks_elsewhere:
            lack = "which needs kube-public/cluster-info, and this cluster has none"
            return f'k8sServiceHost is "auto", {lack}; {_MEND}'
        return ""
    if "/" in host or host.count(":") == 1:
        return "k8sServiceHost takes a bare name or address; the port is k8sServicePort"
    if not _is_host(host):
        return f'k8sServiceHost "{host}" is no host\'s name or address, and nothing fills it in; {_MEND}'
    if not 0 < port < 2**16:
        return f"k8sServiceHost needs a port in k8sServicePort; {_MEND}"
    if closed := [name for name, is_open in observed.endpoint_answers.items() if not is_open]:
        return (
            f"k8sServiceHost: nothing answers {format_truncated_list(closed)} at "
            f"{join_endpoint(host, port)}; {_MEND}"
        )
    if is_loopback(host) and (workers := _list_nodes_without_api_server(desired, observed, port)):
        return (
            f"k8sServiceHost: only the control plane serves {join_endpoint(host, port)}, and not "
            f'{format_truncated_list(workers)}; {_MEND}, or cilium_allow=["api-endpoint"] if a proxy runs on '
            "each node"
        )
    return ""


def _list_nodes_without_api_server(desired: Desired, observed: Observed, port: int) -> list[str]:
    """The workers, where the port is the API server's own and nothing shows that they have a proxy for it."""
    running = observed.deployed.values if observed.deployed else {}
    was = running.get("k8sServiceHost"), str(running.get("k8sServicePort"))
    works_already = was == (desired.values.get("k8sServiceHost"), str(port))
    if works_already or not get_explicit_endpoint(desired) or get_distribution(observed) == "rke2":
        return []
    if port not in {6443, *(split_endpoint(server)[1] for server in observed.api_endpoints)}:
        return []
    # Where kubeadm's nodes have joined at a loopback address, each has a proxy.
    if observed.kubeadm and observed.public_server and is_loopback(get_endpoint_host(observed.public_server)):
        return []
    workers = [node.name for node in observed.nodes if not node.is_control_plane and not node.dead]
    was_tried = len(observed.endpoint_answers) > len(observed.nodes) - len(workers)
    return [] if was_tried else workers
