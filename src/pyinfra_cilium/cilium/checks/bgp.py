"""BGP objects that the API server accepts, and that would then announce nothing or the wrong thing.

Only what the inventory asks for is judged. Objects of others count as what it may refer to or clash with.
"""

from collections import Counter
from collections.abc import Iterable
from ipaddress import ip_address

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects.kinds import (
    ADVERTISEMENT,
    CLUSTER_CONFIG,
    KINDS,
    OVERRIDE,
    PEER_CONFIG,
    PEERING_POLICY,
    get_auth_secret_ref,
)
from pyinfra_cilium.cilium.objects.projected_state import ProjectedState, list_auth_secret_names, list_peers
from pyinfra_cilium.cilium.objects.status import reports_bgp
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.versions import get_minor_row
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.kube.selectors import LabelIndex

# What old routers put in place of a 32-bit ASN (RFC 6793).
_AS_TRANS = 23456
_ROUTER_ANNOTATION = "cilium.io/bgp-virtual-router."


def check(desired: Desired, observed: Observed) -> Iterable[Finding]:
    outcome = ProjectedState(desired.manifests, observed)
    if not get_minor_row(desired.version).peering_policy and outcome.knows(PEERING_POLICY):
        yield from _check_v1_objects(desired.version, outcome, observed)
    if not any(outcome.wanted(kind) for kind in KINDS if kind.startswith("CiliumBGP")):
        return
    nodes = LabelIndex({node.name: node.labels for node in observed.nodes})
    yield from _check_peers(desired.version, outcome)
    yield from _check_peer_configs(desired.values, outcome, observed)
    yield from _check_advertisements(desired.version, outcome)
    yield from _check_overrides(outcome, observed, nodes)
    if desired.settings.bgp_wait and not reports_bgp(desired.values):
        yield build_invalid(
            "conflict", "cilium_bgp_wait needs the Helm value bgpControlPlane.statusReport.enabled"
        )
    if observed.nodes:
        yield from _check_node_selectors(desired.version, outcome, nodes)


def _check_v1_objects(version: str, outcome: ProjectedState, observed: Observed) -> Iterable[Finding]:
    if names := list(outcome.after(PEERING_POLICY)):
        yield Finding(
            "bgp-v1-policy",
            f"Cilium {version} ignores {PEERING_POLICY} {format_truncated_list(names)}, so its sessions "
            "would end; "
            "list it in cilium_bgp_peering_policies to have it converted, or delete it",
        )
    if outcome.live(PEERING_POLICY) and (
        annotated := [
            node.name
            for node in observed.nodes
            if any(key.startswith(_ROUTER_ANNOTATION) for key in node.annotations)
            and node.name not in outcome.after(OVERRIDE)
        ]
    ):
        yield Finding(
            "bgp-v1-annotation",
            f"Cilium {version} ignores the {_ROUTER_ANNOTATION}<asn> annotation of "
            f"{format_truncated_list(annotated)}; "
            "move its router ID and port to cilium_bgp_node_config_overrides",
        )


def _check_peers(version: str, outcome: ProjectedState) -> Iterable[Finding]:
    overridden = {
        instance["name"]
        for override in outcome.after(OVERRIDE).values()
        for instance in get_nested(override, "spec.bgpInstances", ())
        if "localASN" in instance
    }
    for name, config in outcome.wanted(CLUSTER_CONFIG).items():
        for instance in config["spec"]["bgpInstances"]:
            where, peers = (
                f"{CLUSTER_CONFIG}/{name} bgpInstances[{instance['name']}]",
                instance.get("peers", ()),
            )
            if "localASN" not in instance and instance["name"] not in overridden and outcome.knows(OVERRIDE):
                yield Finding("bgp-asn", f"{where} has no localASN; set the nodes' ASN")
            if _AS_TRANS in (instance.get("localASN"), *(peer.get("peerASN") for peer in peers)):
                yield build_notice(
                    "bgp-asn", f"{where} uses ASN {_AS_TRANS}, a placeholder; set the real ASN"
                )
            addresses = Counter(ip_address(peer["peerAddress"]) for peer in peers if "peerAddress" in peer)
            for address, count in addresses.items():
                if count > 1:
                    yield Finding("bgp-address", f"{where} has {count} peers at {address}; keep one")
                if address.is_unspecified or address.is_multicast or str(address) == "255.255.255.255":
                    yield Finding("bgp-address", f"{where}: {address} is no router's address")
            for peer in peers:
                yield from _check_peer(f"{where}.peers[{peer['name']}]", peer, version, outcome)


def _check_peer(where: str, peer: Json, version: str, outcome: ProjectedState) -> Iterable[Finding]:
    if "peerAddress" not in peer and "autoDiscovery" not in peer:
        yield Finding("bgp-address", f"{where} has no peerAddress; set the router's address")
    if not peer.get("peerASN") and get_minor(version) < (1, 17):
        yield Finding("bgp-asn", f"{where} has no peerASN, which Cilium {version} needs")
    reference, known = get_nested(peer, "peerConfigRef.name"), outcome.after(PEER_CONFIG)
    if reference is None:
        yield build_notice("bgp-nothing-advertised", f"{where} has no peerConfigRef, so it is sent no route")
    elif reference not in known and outcome.knows(PEER_CONFIG):
        yield Finding(
            "bgp-peer-config",
            f'{where} refers to {PEER_CONFIG} "{reference}", which will not exist; add it to '
            f"cilium_bgp_peer_configs{f', or name one of: {format_truncated_list(known)}' if known else ''}",
            subject=(where, reference),
        )


def _check_peer_configs(values: Json, outcome: ProjectedState, observed: Observed) -> Iterable[Finding]:
    for kind in (PEER_CONFIG, PEERING_POLICY):
        for name, obj in outcome.wanted(kind).items():
            for ref in (get_auth_secret_ref(secret, values) for secret in list_auth_secret_names(obj)):
                if (
                    observed.exists
                    and outcome.knows("Secret")
                    and not get_nested(outcome.objects.get(ref), "data.password")
                ):
                    fault = 'has no key "password"' if ref in outcome.objects else "will not exist"
                    yield Finding(
                        "bgp-auth-secret",
                        f"{kind}/{name} refers to {ref}, which {fault}, so the session would have no "
                        "password; create it, or add it to cilium_manifests",
                    )
    for name, config in outcome.wanted(PEER_CONFIG).items():
        hold = get_nested(config, "spec.timers.holdTimeSeconds", 90)
        if (keepalive := get_nested(config, "spec.timers.keepAliveTimeSeconds", 30)) > hold:
            yield Finding(
                "bgp-timers",
                f"{PEER_CONFIG}/{name} has a keepalive of {keepalive} s, above its hold time of {hold} s; "
                f"set timers.keepAliveTimeSeconds to {hold // 3}",
            )


def _check_advertisements(version: str, outcome: ProjectedState) -> Iterable[Finding]:
    labels = {
        name: get_nested(obj, "metadata.labels", {}) for name, obj in outcome.after(ADVERTISEMENT).items()
    }
    advertisements, selected = LabelIndex(labels), set[str]()
    for name, config in outcome.after(PEER_CONFIG).items():
        families = [
            family for family in get_nested(config, "spec.families", ()) if "advertisements" in family
        ]
        ours = name in outcome.wanted(PEER_CONFIG)
        if ours and not families:
            yield build_notice(
                "bgp-nothing-advertised", f"{PEER_CONFIG}/{name} has no family that selects advertisements"
            )
        matched = [advertisements.select(family["advertisements"]) for family in families]
        selected.update(*matched)
        for family, found in zip(families, matched, strict=True):
            if ours and not found and outcome.knows(ADVERTISEMENT):
                yield Finding(
                    "bgp-advertisement",
                    f"{PEER_CONFIG}/{name} families[{family['afi']}].advertisements matches no "
                    f"{ADVERTISEMENT}; give an item of cilium_bgp_advertisements these labels, "
                    "or remove the selector",
                    "notice" if any(matched) else "problem",
                    subject=(name, family["afi"]),
                )
    unused = [name for name in outcome.wanted(ADVERTISEMENT) if name not in selected]
    if unused and outcome.knows(PEER_CONFIG):
        yield build_notice(
            "bgp-nothing-advertised",
            f"no peer config selects the labels of {ADVERTISEMENT} {format_truncated_list(unused)}",
        )
    for name, obj in outcome.wanted(ADVERTISEMENT).items():
        for index, entry in enumerate(obj["spec"]["advertisements"]):
            yield from _check_advertisement_entry(
                f"{ADVERTISEMENT}/{name} advertisements[{index}]", entry, version
            )


def _check_advertisement_entry(where: str, entry: Json, version: str) -> Iterable[Finding]:
    kind = entry["advertisementType"]
    if kind in ("Service", "CiliumPodIPPool") and "selector" not in entry:
        yield Finding(
            "bgp-no-selector",
            f"{where} has no selector, so it announces no {kind}; for all of them write selector: "
            "{matchExpressions: [{key: somekey, operator: NotIn, values: [never-used-value]}]}",
            subject=(where, kind),
        )
    # The CRDs have these rules too, but there is no CRD before the first install.
    if kind == "PodCIDR" and "selector" in entry and get_minor(version) >= (1, 18):
        yield Finding("bgp-advertisement", f"{where}: the type PodCIDR takes no selector; remove it")
    for owner in ("Service", "Interface"):
        if kind == owner and owner.lower() not in entry:
            yield Finding("bgp-advertisement", f'{where}: the type {kind} needs the field "{owner.lower()}"')
        elif kind != owner and owner.lower() in entry and get_minor(version) >= (1, 19):
            yield Finding(
                "bgp-advertisement", f'{where}: the type {kind} takes no "{owner.lower()}"; remove it'
            )


def _check_overrides(outcome: ProjectedState, observed: Observed, nodes: LabelIndex) -> Iterable[Finding]:
    overrides = outcome.wanted(OVERRIDE)
    if not overrides or not observed.nodes or not outcome.knows(CLUSTER_CONFIG, PEERING_POLICY):
        return
    # The names of the instances and peers that each node will run.
    running: dict[str, dict[str, set[str]]] = {node.name: {} for node in observed.nodes}
    for config in outcome.after(CLUSTER_CONFIG).values():
        instances = {
            instance["name"]: {peer["name"] for peer in instance.get("peers") or ()}
            for instance in get_nested(config, "spec.bgpInstances", ())
        }
        running |= dict.fromkeys(nodes.select(get_nested(config, "spec.nodeSelector")), instances)
    joining = {name for host in observed.hosts for name in (host.name, host.hostname)}
    if strays := [name for name in overrides if name not in running and name not in joining]:
        yield Finding(
            "bgp-override",
            f"{OVERRIDE} {format_truncated_list(strays)}: no node has that name; name an override after its "
            "node",
            subject=tuple(sorted(strays)),
        )
    # Grouped, since one slip in a loop repeats on every node.
    unmatched: dict[str, list[str]] = {}
    for name in [name for name in overrides if name in running]:
        for instance in overrides[name]["spec"]["bgpInstances"]:
            if instance["name"] not in running[name]:
                unmatched.setdefault(f'the instance "{instance["name"]}"', []).append(name)
        for instance, peer in list_peers(overrides[name]):
            if peer["name"] not in running[name].get(instance["name"], (peer["name"],)):
                unmatched.setdefault(f'the peer "{peer["name"]}" of "{instance["name"]}"', []).append(name)
    for what, names in list(unmatched.items())[:10]:
        yield Finding(
            "bgp-override",
            f"{OVERRIDE} {format_truncated_list(names)}: no cluster config gives that node {what}; "
            "use the cluster config's names",
        )


def _check_node_selectors(version: str, outcome: ProjectedState, nodes: LabelIndex) -> Iterable[Finding]:
    # Before 1.19 a node runs either a policy or a cluster config: the policy silently wins.
    kinds = (PEERING_POLICY, CLUSTER_CONFIG) if get_minor_row(version).peering_policy else (CLUSTER_CONFIG,)
    claims = [
        (name in outcome.wanted(kind), f"{kind}/{name}", nodes.select(get_nested(obj, "spec.nodeSelector")))
        for kind in kinds
        for name, obj in outcome.after(kind).items()
    ]
    holders: dict[str, str] = {}
    # Those of others claim first, so that each clash reported has one of ours in it.
    for ours, name, selected in sorted(claims, key=lambda claim: claim[0]):
        if ours and not selected:
            message = f"{name}: nodeSelector matches no node; label the nodes, or correct it"
            yield Finding("bgp-no-node", message, subject=name)
        if ours and (shared := sorted(node for node in selected if node in holders)):
            rivals = format_truncated_list(dict.fromkeys(holders[node] for node in shared))
            yield Finding(
                "bgp-node-conflict",
                f"{name} and {rivals} both select {format_truncated_list(shared)}, "
                "and a node runs only one; narrow a nodeSelector",
            )
        holders |= {node: name for node in selected if node not in holders}
