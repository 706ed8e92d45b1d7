"""Load-balancer pools hold addresses that are free to give, and something announces them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from pyinfra_cilium.cilium.checks.addresses import get_allocation_range
from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.distributions import get_service_ranges
from pyinfra_cilium.cilium.objects.kinds import ADVERTISEMENT, CLUSTER_CONFIG, L2_POLICY, PEERING_POLICY, POOL
from pyinfra_cilium.cilium.objects.projected_state import ProjectedState, list_neighbors, list_peers
from pyinfra_cilium.cilium.objects.spans import Span, Spans, get_block_span, list_pool_spans, parse_span
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.addresses import get_endpoint_host, parse_networks, split_words
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.kube.selectors import LabelIndex, matches_selector


def check(desired: Desired, observed: Observed) -> Iterable[Finding]:
    outcome, config = ProjectedState(desired.manifests, observed), Config(desired)
    ours = [span for pool in outcome.wanted(POOL).values() for span in list_pool_spans(pool)]
    if ours:
        yield from _check_overlaps(ours, outcome)
        taken = Spans(_taken(desired, observed, config, outcome))
        for span in ours:
            if other := taken.touching(span):
                yield Finding(
                    "pool-address",
                    f"the pool {span.owner} ({span.text}) overlaps {other.owner} ({other.text}); "
                    "choose free addresses",
                    subject=(span.text, other.text),
                )
    if outcome.knows(POOL):
        yield from _check_lost_addresses(outcome, observed)
    if config.on("l2announcements.enabled"):
        yield from _check_l2(desired.version, outcome, observed, ours)
    elif ours and _bgp_announces_pools(outcome):
        lans = Spans(parse_span(network, host) for host, network in _host_networks(observed))
        for span in ours:
            if lan := lans.touching(span):
                yield build_notice(
                    "pool-in-lan",
                    f"the pool {span.owner} ({span.text}) lies in the network of {lan.owner} ({lan.text}), "
                    "whose machines look for it by ARP; use a range outside it, or L2 announcements",
                )


def _check_overlaps(ours: list[Span], outcome: ProjectedState) -> Iterator[Finding]:
    wanted = outcome.wanted(POOL)
    others = Spans(
        span
        for name, pool in outcome.after(POOL).items()
        if name not in wanted
        for span in list_pool_spans(pool)
    )
    clashes = [(other, span) for span in ours if (other := others.touching(span))]
    for other, span in (*Spans(ours).overlaps(), *clashes):
        whose = "" if other.owner in wanted else ", which is in the cluster but not in the inventory"
        yield Finding(
            "pool-overlap",
            f"the pool {span.owner} ({span.text}) overlaps the pool {other.owner} ({other.text}){whose}; "
            "Cilium would stop allocating from one, so keep the blocks apart",
        )


def _host_networks(observed: Observed) -> Iterator[tuple[str, str]]:
    # kube-proxy in IPVS mode and kube-vip put Service addresses on the hosts, each as a network of one.
    for host in observed.hosts:
        for network in host.networks:
            if not network.endswith("/128" if ":" in network else "/32"):
                yield host.name, network


def _taken(
    desired: Desired, observed: Observed, config: Config, outcome: ProjectedState
) -> Iterator[Span | None]:
    if config.text("ipam.mode") == "cluster-pool":
        # The stated range only: the chart's 10.0.0.0/8 stands in for a range that is yet to be derived.
        for family in config.families:
            ranges = get_nested(desired.values, f"ipam.operator.clusterPoolIPv{family}PodCIDRList", ())
            for pool in parse_networks(split_words(ranges)):
                yield parse_span(str(get_allocation_range(config, observed, pool)), "the pod range")
    elif config.text("ipam.mode") == "kubernetes":
        yield from (
            parse_span(cidr, f"the pod range of {node.name}")
            for node in observed.nodes
            for cidr in node.pod_cidrs
        )
    yield from (
        parse_span(cidr, "the Service range") for cidr in get_service_ranges(desired.settings, observed)
    )
    yield from (
        parse_span(address, f"the node {node.name}") for node in observed.nodes for address in node.addresses
    )
    yield from (
        parse_span(network.partition("/")[0], f"the host {host}")
        for host, network in _host_networks(observed)
    )

    # Some clusters publish their API through a Service of this very pool.
    served = {address for _, address in _list_service_addresses(observed)}
    servers = (
        observed.server,
        observed.public_server,
        desired.settings.apiserver_endpoint,
        *observed.api_endpoints,
    )
    for server in filter(None, (*servers, config.text("k8sServiceHost"))):
        with suppress(ValueError):
            if (host := get_endpoint_host(server)) not in served:
                yield parse_span(host, "the API server")
    for cluster_config in outcome.after(CLUSTER_CONFIG).values():
        yield from (
            parse_span(peer.get("peerAddress", ""), "a BGP peer") for _, peer in list_peers(cluster_config)
        )
    for policy in outcome.after(PEERING_POLICY).values():
        yield from (
            parse_span(peer["peerAddress"].partition("/")[0], "a BGP peer") for peer in list_neighbors(policy)
        )


def _list_service_addresses(observed: Observed) -> Iterator[tuple[Json, str]]:
    for service in observed.list_kind("Service"):
        if get_nested(service, "spec.loadBalancerClass", "io.cilium/").startswith("io.cilium/"):
            for ingress in get_nested(service, "status.loadBalancer.ingress", ()):
                yield service, ingress.get("ip", "")


class _Allocation:
    """Which of some pools lets a Service hold an address."""

    def __init__(self, pools: dict[str, Json]) -> None:
        self._pools = pools
        self._spans = Spans(
            self._usable(name, block)
            for name, pool in pools.items()
            for block in get_nested(pool, "spec.blocks", ())
        )

    def _usable(self, name: str, block: Json) -> Span | None:
        span = get_block_span(block, name)
        reserves_ends = block.get("cidr") and get_nested(self._pools[name], "spec.allowFirstLastIPs") == "No"
        if span and reserves_ends and span.last - span.first > 1:
            return span._replace(first=span.first + 1, last=span.last - 1)
        return span

    def block(self, service: Json, address: Span) -> Span | None:
        metadata = service["metadata"]
        labels = get_nested(metadata, "labels", {}) | {
            f"io.kubernetes.service.{key}": metadata[key] for key in ("name", "namespace")
        }
        span = self._spans.touching(address)
        return (
            span
            if span and matches_selector(get_nested(self._pools[span.owner], "spec.serviceSelector"), labels)
            else None
        )


def _check_lost_addresses(outcome: ProjectedState, observed: Observed) -> Iterator[Finding]:
    before, after = _Allocation(outcome.live(POOL)), _Allocation(outcome.after(POOL))
    lost: dict[str, list[str]] = {}
    for service, text in _list_service_addresses(observed):
        if not (address := parse_span(text)) or not (was := before.block(service, address)):
            continue
        now = after.block(service, address)
        # The operator frees an address with its block, and hands it back only from a pool that is in
        # service at that moment. A new pool is not, while it overlaps the old; nor is a disabled one.
        disabled = now and get_nested(outcome.after(POOL)[now.owner], "spec.disabled")
        if not now or now.owner != was.owner or (disabled and now.text != was.text):
            name = "{namespace}/{name}".format_map(service["metadata"])
            lost.setdefault(was.owner, []).append(f"{name} ({text})")
    for pool, services in lost.items():
        change = "this edit of" if pool in outcome.after(POOL) else "removing or renaming"
        yield Finding(
            "pool-in-use",
            f"{change} the pool {pool} takes the address of the Service "
            f"{format_truncated_list(services, 10)}; "
            'keep those addresses in that pool, or add "pool-in-use" to cilium_allow',
        )


def _bgp_announces_pools(outcome: ProjectedState) -> bool:
    entries = (
        e for obj in outcome.after(ADVERTISEMENT).values() for e in get_nested(obj, "spec.advertisements", ())
    )
    routers = (
        r
        for obj in outcome.after(PEERING_POLICY).values()
        for r in get_nested(obj, "spec.virtualRouters", ())
    )
    return any("LoadBalancerIP" in get_nested(entry, "service.addresses", ()) for entry in entries) or any(
        "serviceSelector" in router for router in routers
    )


def _check_l2(
    version: str, outcome: ProjectedState, observed: Observed, ours: list[Span]
) -> Iterator[Finding]:
    policies, missing = outcome.after(L2_POLICY), []
    external = any(get_nested(policy, "spec.externalIPs") for policy in policies.values())
    if not outcome.after(POOL) and outcome.knows(POOL) and not external:
        missing.append("a pool in cilium_loadbalancer_ip_pools")
    if not policies and outcome.knows(L2_POLICY):
        missing.append(
            'a policy, such as cilium_l2_announcement_policies=[{"name": "lan", "loadBalancerIPs": True}]'
        )
    if missing:
        yield build_notice(
            "l2-idle", f"L2 announcements are on, but nothing is announced without {' and '.join(missing)}"
        )
    if ours and all(span.ipv6 for span in ours) and get_minor(version) < (1, 19):
        yield build_notice(
            "l2-idle", f"the pools are IPv6, and Cilium {version} announces only IPv4 on L2; 1.19 does both"
        )
    nodes = LabelIndex(
        {node.name: node.labels for node in observed.nodes} if outcome.wanted(L2_POLICY) else {}
    )
    for name, policy in outcome.wanted(L2_POLICY).items():
        spec = policy["spec"]
        if not spec.get("loadBalancerIPs") and not spec.get("externalIPs"):
            message = f"{L2_POLICY}/{name} announces nothing; set loadBalancerIPs or externalIPs to true"
            yield Finding("l2-policy", message, subject=name)
        if observed.nodes and not nodes.select(spec.get("nodeSelector")):
            message = f"{L2_POLICY}/{name}: nodeSelector matches no node; label the nodes, or correct it"
            yield Finding("l2-no-node", message, subject=name)
        # The inventory may lack the nodes that have the interface, and Go's syntax differs from Python's.
        known = sorted({interface for host in observed.hosts for interface in host.interfaces})
        with suppress(re.error):
            if known and not any(map(re.compile("|".join(spec.get("interfaces") or ())).search, known)):
                yield build_notice(
                    "device", f"{L2_POLICY}/{name}: interfaces matches none of {format_truncated_list(known)}"
                )
