"""The network policies of a cluster under migration, and the traffic that they would drop. No I/O."""

from collections.abc import Iterator

from pyinfra_cilium.cilium.inspection import calico
from pyinfra_cilium.cilium.inspection.distributions import get_node_options
from pyinfra_cilium.cilium.inspection.other_cni import CALICO, CANAL, K3S_FLANNEL, OtherCni
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.addresses import Network, is_overlapping, parse_networks
from pyinfra_cilium.core.findings import Finding, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import GroupKind, Ref

_NETWORK_POLICY = "networking.k8s.io", "NetworkPolicy"
_ADMIN_KINDS = "ClusterNetworkPolicy", "AdminNetworkPolicy", "BaselineAdminNetworkPolicy"
# The keys of an ingress peer that select pods, in Kubernetes' kinds and in Calico's.
_POD_SELECTORS = {
    "podSelector",
    "namespaceSelector",
    "namespaces",
    "pods",
    "selector",
    "serviceAccounts",
    "services",
}


def get_policy_kinds(other: OtherCni, observed: Observed) -> list[GroupKind]:
    calico_group = calico.get_api_group(other.daemon_sets, observed.served)
    return [
        _NETWORK_POLICY,
        *(("policy.networking.k8s.io", kind) for kind in _ADMIN_KINDS),
        (calico_group, "NetworkPolicy"),
        (calico_group, "GlobalNetworkPolicy"),
        (GROUP, "CiliumNetworkPolicy"),
        (GROUP, "CiliumClusterwideNetworkPolicy"),
    ]


def check_policies(policies: list[Json], other: OtherCni, observed: Observed) -> Iterator[Finding]:
    """Report both risks: moved nodes enforce nothing, and unmoved nodes do not recognize moved pods."""
    if policies:
        yield Finding(
            "migrate-policies",
            "network policies are not enforced on a moved node until all have moved, and the "
            f'cluster has {_format_names(policies)}; set cilium_allow=["migrate-policies"] to accept that',
        )
    if not (enforcer := _get_enforcer(other, observed)):
        return
    open_namespaces = {Ref.of(policy).namespace for policy in policies if _allows_all_ingress(policy)}
    old_ranges = parse_networks(other.ranges)
    affected = [p for p in policies if Ref.of(p).group != GROUP and _matches_source_pods(p, old_ranges)]
    standard = [p for p in affected if _is_standard(p) and Ref.of(p).namespace not in open_namespaces]
    namespaces = format_truncated_list(sorted({Ref.of(policy).namespace for policy in standard}), 40)
    remedies = (
        (
            standard,
            f"until the move ends, add a NetworkPolicy with the spec {{podSelector: {{}}, ingress: [{{}}]}} "
            f"to each of the namespaces {namespaces}",
        ),
        (
            [policy for policy in affected if not _is_standard(policy)],
            "save and delete them, with the policies that deny what they allow",
        ),
    )
    for dropping, remedy in remedies:
        if dropping:
            yield Finding(
                "migrate-policy-drops",
                f"{enforcer} still enforces {_format_names(dropping)} on unmoved nodes, where traffic from "
                f"moved pods has a node's source address and matches no rule for pods; {remedy}, "
                'or set cilium_allow=["migrate-policy-drops"] to lose that traffic during the move',
            )


def _format_names(policies: list[Json]) -> str:
    return format_truncated_list(
        "/".join(filter(None, (ref.namespace, ref.name))) for ref in map(Ref.of, policies)
    )


def _get_enforcer(other: OtherCni, observed: Observed) -> str:
    """Return the name of the old policy engine. flannel has none."""
    if other.name in (CALICO, CANAL):
        return other.name
    is_disabled = get_node_options(observed, "server").get("disable-network-policy", "").endswith("true")
    if other.name == K3S_FLANNEL and not is_disabled:
        return "k3s's policy controller"
    return next(
        (name for obj in observed.daemon_sets if "kube-router" in (name := obj["metadata"]["name"])), ""
    )


def _is_standard(policy: Json) -> bool:
    return Ref.of(policy).group_kind == _NETWORK_POLICY


def _get_ingress_rules(policy: Json) -> list[Json]:
    types = get_nested(policy, "spec.policyTypes") or get_nested(policy, "spec.types") or ["Ingress"]
    return get_nested(policy, "spec.ingress", []) if "Ingress" in types else []


def _allows_all_ingress(policy: Json) -> bool:
    selects_all_pods = _is_standard(policy) and not any(get_nested(policy, "spec.podSelector", {}).values())
    return selects_all_pods and any(not any(rule.values()) for rule in _get_ingress_rules(policy))


def _matches_source_pods(policy: Json, old_ranges: list[Network]) -> bool:
    """Whether a rule admits pods by their labels or by the old pod range, and not every address."""
    for rule in _get_ingress_rules(policy):
        if rule.get("action") in ("Deny", "Log"):
            continue
        peers = rule.get("from") or [get_nested(rule, "source", {})]
        blocks = parse_networks(
            cidr
            for peer in peers
            for cidr in (get_nested(peer, "ipBlock.cidr", ""), *get_nested(peer, "nets", []))
            if cidr
        )
        admits_every_address = any(block.prefixlen == 0 for block in blocks) and not any(
            get_nested(peer, "ipBlock.except") or (peer.keys() & _POD_SELECTORS and "nets" in peer)
            for peer in peers
        )
        by_range = any(is_overlapping(block, old) for block in blocks for old in old_ranges)
        if not admits_every_address and (by_range or any(peer.keys() & _POD_SELECTORS for peer in peers)):
            return True
    return False
