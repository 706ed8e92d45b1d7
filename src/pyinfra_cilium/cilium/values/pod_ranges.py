"""Choosing a new cluster's pod range."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from pyinfra_cilium.cilium.inspection.distributions import (
    DEFAULT_RANGES,
    get_declared_pod_ranges,
    get_distribution,
    get_service_ranges,
)
from pyinfra_cilium.cilium.inspection.other_cni import find_coexisting_cni
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.addresses import (
    SUFFIX,
    Network,
    covers,
    get_endpoint_host,
    get_family,
    parse_networks,
)
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import get_nested

# Where to look, in order. The first of each is the customary pod range.
_PRIVATE = {
    4: ("10.244.0.0/14", "10.128.0.0/9", "172.20.0.0/14", "172.24.0.0/13", "100.64.0.0/10", "10.0.0.0/9"),
    6: ("fd00:10:244::/104", "fd00:10:245::/104", "fd00:10:246::/96"),
}
# The chart's share per node, and the smallest pool worth choosing.
NODE_MASKS = {4: 24, 6: 120}
_PREFIXES = {4: 16, 6: 104}


def _scalars(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _scalars(item)
    else:
        yield tree


def _in_use(settings: Settings, observed: Observed) -> Iterator[Any]:
    yield from (address for node in observed.nodes for address in node.addresses)
    yield from (network for host in observed.hosts for network in host.networks)
    yield from (*get_service_ranges(settings, observed), *observed.api_service_ips)
    servers = (observed.server, observed.public_server, observed.kubeadm.get("controlPlaneEndpoint"))
    for server in filter(None, (*servers, *observed.api_endpoints, settings.api_endpoint)):
        with suppress(ValueError):
            yield get_endpoint_host(server)
    yield from _scalars([settings.loadbalancer_ip_pools, settings.loadbalancer_apiserver])
    pools = (obj for obj in settings.manifests or () if get_nested(obj, "kind") == "CiliumLoadBalancerIPPool")
    yield from _scalars([get_nested(pool, "spec.blocks") for pool in pools])
    yield from (
        settings.apiserver_endpoint,
        settings.bgp_peer_address,
        *(settings.bgp_lb_cidr or "").split("-"),
    )
    yield from (neighbor.peer_address for neighbor in settings.bgp_neighbors)


def _guesses(observed: Observed, family: int, mask: int) -> Iterator[Network]:
    # Room for twice today's nodes.
    count = max(len(observed.nodes), len(observed.hosts), 1)
    prefix = max(min(_PREFIXES[family], mask - (2 * count - 1).bit_length()), 1)
    assigned = parse_networks((cidr for node in observed.nodes for cidr in node.pod_cidrs), family)
    defaults = DEFAULT_RANGES.get(get_distribution(observed))
    for usual in parse_networks([defaults.pods] if defaults else [], family):
        if all(covers(usual, network) for network in assigned):
            yield usual
    if assigned:
        around = assigned[0]
        for network in assigned:
            while around.prefixlen > prefix or not covers(around, network):
                around = around.supernet()
        yield around
    for block in parse_networks(_PRIVATE[family], family):
        if block.prefixlen <= prefix:
            yield from block.subnets(new_prefix=prefix)


def cluster_families(observed: Observed) -> set[int]:
    """The address families that the cluster was created with. Empty where it does not tell."""
    ranges = get_declared_pod_ranges(observed) or [cidr for node in observed.nodes for cidr in node.pod_cidrs]
    return {get_family(cidr) for cidr in ranges}


def choose_pod_range(
    settings: Settings, observed: Observed, family: int, mask: int, native: Network | None = None
) -> tuple[list[str], list[Finding]]:
    """The cluster's own pod range, else a private one: the first that overlaps nothing known.

    A range inside `native`, the inventory's native routing range, takes precedence.
    """
    other = find_coexisting_cni(settings, observed)
    theirs = other.ranges if other else []
    taken = parse_networks([*theirs, *_in_use(settings, observed)], family)

    def clash(candidate: Network) -> Network | None:
        return next((network for network in taken if network.overlaps(candidate)), None)

    declared = parse_networks(get_declared_pod_ranges(observed), family)
    if native and not (declared and covers(native, declared[0]) and not clash(declared[0])):
        inside = (guess for guess in _guesses(observed, family, mask) if covers(native, guess))
        node_count = max(len(observed.nodes), len(observed.hosts), 1)
        whole = [native] if native.prefixlen <= mask - (node_count - 1).bit_length() else []
        if found := next((candidate for candidate in chain(inside, whole) if not clash(candidate)), None):
            return [str(found)], [
                build_notice("derived-value", f"pods get {found}, in the native routing range")
            ]
    if declared and not clash(declared[0]):
        return [str(declared[0])], []
    free = next((guess for guess in _guesses(observed, family, mask) if not clash(guess)), None)
    variable = f"kube_pods_subnet{SUFFIX[family]}"
    if not free:
        return [], [Finding("pod-range", f"no private IPv{family} range is free for pods; set {variable}")]
    passed_over = [
        build_notice("pod-range", f"the cluster's pod range {own} overlaps {clash(own)}, so pods get {free}")
        for own in declared[:1]
        if not other
    ]
    return [str(free)], passed_over
