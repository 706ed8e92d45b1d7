"""The address plan: pod ranges against Services, nodes and the API, and against the number of nodes."""

from collections.abc import Iterable, Iterator
from ipaddress import ip_network
from itertools import pairwise
from urllib.parse import urlsplit

from pyinfra_cilium.cilium.checks.config import Config, is_guess
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.distributions import get_declared_pod_ranges, get_service_ranges
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.addresses import SUFFIX, Network, covers, is_overlapping, parse_networks, split_words
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested

POOL = "ipam.operator.clusterPoolIPv{}PodCIDRList"
MASK = "ipam.operator.clusterPoolIPv{}MaskSize"
NATIVE = "ipv{}NativeRoutingCIDR"
BITS = {4: 32, 6: 128}
_NEED_IPV6_ADDRESS = "1.17.0", "1.17.1"


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    services = parse_networks(get_service_ranges(desired.settings, observed))
    for family in BITS:
        has_pool = family in config.families and config.text("ipam.mode") == "cluster-pool"
        pools = split_words(config.get(POOL.format(family))) if has_pool else []
        if has_pool and not pools:
            yield Finding(
                "pod-range", f"{POOL.format(family)} is empty, so the operator would exit; unset it"
            )
        for path, given in (POOL, pools), (NATIVE, split_words(config.get(NATIVE.format(family)))):
            if bad := [word for word in given if "/" not in word or not parse_networks([word], family)]:
                example = "10.244.0.0/16" if family == 4 else "fd00:244::/104"
                message = (
                    f"{path.format(family)}: {format_truncated_list(bad)} is not an IPv{family} range such "
                    f"as {example}"
                )
                yield Finding("address", message)

        subnet = getattr(desired.settings, f"kube_pods_subnet{SUFFIX[family]}")
        named = getattr(desired.settings, f"pool_cidr{SUFFIX[family]}") or subnet
        settled = not is_guess(desired, observed, POOL.format(family), named)
        if config.chained or family not in config.families:
            continue
        if config.text("ipam.mode") == "kubernetes":
            pods = parse_networks((cidr for node in observed.nodes for cidr in node.pod_cidrs), family)
            yield from _check_native_range(config, family, pods, pods)
        elif settled and (pods := parse_networks(pools, family)):
            yield from _check_pool(desired, observed, config, pods, services)
    for service in services:
        if held := [node.name for node in observed.nodes if _contains_address(service, node.addresses)]:
            message = f"the Service range {service} holds the address of {format_truncated_list(held)}"
            yield Finding("address-overlap", message, subject=service)
    if config.text("ipam.mode") == "kubernetes" and not config.chained:
        yield from _check_node_ranges(observed)
        yield from _check_missing_family(config, observed)
    if 6 in config.families:
        yield from _check_ipv6_on_nodes(desired, config, observed)


def _contains_address(network: Network, addresses: Iterable[str]) -> bool:
    return any(is_overlapping(network, address) for address in parse_networks(addresses))


def get_allocation_range(config: Config, observed: Observed, pool: Network) -> Network:
    """Return the part of `pool` that nodes can get: blocks for four times their number, and at least 256."""
    extra_bits = (max(256, 4 * len(observed.nodes or observed.hosts)) - 1).bit_length()
    prefix = min(config.number(MASK.format(pool.version)) or 0, pool.max_prefixlen) - extra_bits
    # The operator allocates blocks in ascending order.
    return ip_network((pool.network_address, max(pool.prefixlen, prefix)))


def _check_pool(
    desired: Desired, observed: Observed, config: Config, pods: list[Network], services: list[Network]
) -> Iterator[Finding]:
    family = pods[0].version
    mend = f"set cilium_pool_cidr{SUFFIX[family]} to a range that nothing else uses"
    for one, other in pairwise(sorted(pods, key=lambda net: (int(net.network_address), net.prefixlen))):
        if is_overlapping(one, other):
            yield Finding("address-overlap", f"pod ranges {one} and {other} overlap", subject=(one, other))

    mask = config.number(MASK.format(family)) or 0
    block = 2 ** (BITS[family] - min(max(mask, 0), BITS[family]))
    taken = _check_addresses_in_use(desired, observed, config)
    for pod in pods:
        faults = [
            ([net], f"overlaps the Service range {net}") for net in services if is_overlapping(pod, net)
        ]
        if held := [net for net in taken if is_overlapping(pod, net)]:
            owners = format_truncated_list(f"{taken[net]} ({net.network_address})" for net in held)
            faults.append((held, f"holds the address of {owners}"))
        for others, fault in faults:
            message = f"pod range {pod} {fault}"
            if others[0] in services and pod in parse_networks(get_declared_pod_ranges(observed)):
                yield build_notice("address-overlap", f"{message}, as in the cluster's own configuration")
            elif any(is_overlapping(get_allocation_range(config, observed, pod), other) for other in others):
                yield Finding("address-overlap", f"{message}; {mend}", subject=(pod, *others))
            else:
                yield build_notice(
                    "address-overlap", f"{message}, though no node's block will reach that far"
                )

    setting, nodes = f"cilium_pool_mask_size{SUFFIX[family]}", len(observed.nodes or observed.hosts)
    for pod in pods:
        # The allocator keeps at most 2**16 blocks of an IPv6 range, and a block needs room for a pod.
        longest = min(BITS[family] - 2, pod.prefixlen + 16 if family == 6 else BITS[family])
        if not pod.prefixlen <= mask <= longest:
            advice = f"widen the range, or set {setting} between {pod.prefixlen} and {longest}"
            message = f"pod range {pod} cannot be cut into /{mask} blocks; {advice}"
            yield Finding("pod-range", message, subject=(pod, mask))
            return
    room = sum(pod.num_addresses // block for pod in pods)
    if room < nodes:
        yield Finding(
            "pod-range",
            f"pod range {format_truncated_list(map(str, pods))} has a /{mask} for {room} of the {nodes} "
            "nodes; "
            f"add a range, or on a new cluster widen it or raise {setting}",
            subject=("capacity", family),
        )
    # Today's nodes hold the first blocks of the first range. This is the smallest range around those.
    prefix = max(pods[0].prefixlen, mask - max(nodes - 1, 0).bit_length())
    in_use = ip_network((pods[0].network_address, prefix))
    yield from _check_native_range(config, family, pods, [in_use])


def _check_addresses_in_use(desired: Desired, observed: Observed, config: Config) -> dict[Network, str]:
    servers = [observed.server, observed.public_server, *(f"//{host}" for host in observed.api_endpoints)]
    owners = [(urlsplit(server).hostname or "", "the API server") for server in servers]
    owners.append((config.text("k8sServiceHost"), "the API server"))
    # Another CNI's links have addresses in the pod range, rightly.
    if not desired.settings.deploy_additionally:
        owners += [(net.partition("/")[0], host.name) for host in observed.hosts for net in host.networks]
    owners += [(address, node.name) for node in observed.nodes for address in node.addresses]
    return {net: owner for text, owner in owners for net in parse_networks([text])}


def _check_native_range(
    config: Config, family: int, pods: list[Network], in_use: list[Network]
) -> Iterator[Finding]:
    """Traffic to anything outside this range is masqueraded, so pods there would lose their identity."""
    path = NATIVE.format(family)
    if config.tunnel or not config.masquerades(family) or config.on("ipMasqAgent.enabled"):
        return
    for native in parse_networks(split_words(config.get(path)), family):
        if missed := [str(pod) for pod in pods if not covers(native, pod)]:
            yield Finding(
                "native-cidr",
                f"{path} {native} does not cover the pod range {format_truncated_list(missed)}, so traffic "
                "between pods "
                f"would be masqueraded; set cilium_native_routing_cidr{SUFFIX[family]} to a range that does",
                "notice" if all(covers(native, blocks) for blocks in in_use) else "problem",
                subject=(native, *missed),
            )


def _check_node_ranges(observed: Observed) -> Iterator[Finding]:
    if bare := [node.name for node in observed.nodes if not node.pod_cidrs]:
        # Elsewhere, a controller that we cannot see may yet hand them out.
        never = observed.kubeadm and not get_nested(observed.kubeadm, "networking.podSubnet")
        yield Finding(
            "pod-range",
            f"ipam.mode kubernetes: {format_truncated_list(bare)} got no podCIDR from Kubernetes, and an "
            "agent waits for one; "
            "give the controller manager a pod range, or set cilium_ipam_mode: cluster-pool",
            "problem" if never and len(bare) == len(observed.nodes) else "notice",
            subject="podCIDR",
        )


def _check_missing_family(config: Config, observed: Observed) -> Iterator[Finding]:
    """A node's podCIDRs never change once it has some. An annotation can stand in for one."""
    for family in config.families:
        lacking = [
            node.name
            for node in observed.nodes
            if node.pod_cidrs and not parse_networks(node.pod_cidrs, family)
            if f"network.cilium.io/ipv{family}-pod-cidr" not in node.annotations
        ]
        if lacking:
            yield Finding(
                "pod-range",
                f"ipam.mode kubernetes: {format_truncated_list(lacking)} got no IPv{family} podCIDR, and an "
                "agent waits for "
                f"one; turn ipv{family}.enabled off, or set cilium_ipam_mode: cluster-pool",
                subject=("podCIDR", family),
            )


def _check_ipv6_on_nodes(desired: Desired, config: Config, observed: Observed) -> Iterator[Finding]:
    """An agent also finds an address that only its host has, and not its Node."""
    on_host = {
        name
        for host in observed.hosts
        if parse_networks(host.networks, 6)
        for name in (host.name, host.hostname)
    }
    lacking = [
        n.name
        for n in observed.nodes
        if n.addresses and not parse_networks(n.addresses, 6) and n.name not in on_host
    ]
    if not lacking or "ipv6-node" in config.options:
        return
    if desired.version in _NEED_IPV6_ADDRESS:
        harm = f"the agents of Cilium {desired.version} exit without one"
    elif config.underlay == "ipv6" if config.tunnel else config.on("autoDirectNodeRoutes"):
        harm = "their pods cannot be reached by IPv6"
    else:
        harm = ""
    yield Finding(
        "node-address",
        f"ipv6.enabled is on, and there is no IPv6 address for {format_truncated_list(lacking)}: "
        f"{harm or 'pods there get no IPv6 beyond the cluster'}; give the kubelet both addresses in "
        "--node-ip",
        "problem" if harm else "notice",
    )
