"""What stands in the way of a migration, or must be agreed to first. No I/O."""

from collections.abc import Collection, Iterator

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.checks.environment import list_conflicts
from pyinfra_cilium.cilium.inspection.distributions import find_multus
from pyinfra_cilium.cilium.inspection.other_cni import FLANNEL, OtherCni
from pyinfra_cilium.cilium.migration.old_cni import TRACES
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.addresses import parse_networks
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.eviction import find_budget_overlaps, get_controller_kind
from pyinfra_cilium.kube.objects import Node, get_namespaced_name


def check_networks(config: Config, other: OtherCni, observed: Observed) -> Iterator[Finding]:
    """`config` has the inventory's own values."""
    families = {network.version for network in parse_networks(other.ranges)}
    uncovered = {
        f"{other.name} is neither flannel nor Calico": other.name not in TRACES,
        "Calico's eBPF dataplane bypasses the routing table that joins the two networks": other.backend
        == "ebpf",
        f"{find_multus(observed)} chooses the CNI of each pod": find_multus(observed),
        "ipam.mode must be cluster-pool": config.text("ipam.mode") != "cluster-pool",
        "Cilium needs a tunnel of its own, so routingMode must be tunnel": not config.tunnel,
        "Cilium cannot be chained to the CNI that it replaces": config.chained,
        "Cilium must write its own CNI file": config.on("cni.customConf") or not config.on("cni.install"),
        "the address families must stay as they are": families and families != set(config.families),
    }
    for reason in (reason for reason, holds in uncovered.items() if holds):
        yield build_invalid("migration", f"Cilium's guide does not cover this move: {reason}")
    yield from (build_invalid("migration", clash) for clash in list_conflicts(config, other))
    if other.backend == "bgp":
        yield Finding(
            "migrate-bgp",
            "Calico spreads its routes by BGP, with which Cilium's guide is untested, and those sessions "
            'end with it; try a copy of the cluster first, and set cilium_allow=["migrate-bgp"]',
        )
    if other.name in TRACES and (other.name, other.backend) != (FLANNEL, "vxlan"):
        yield Finding(
            "migrate-untested",
            f"this package has never moved real nodes from {other.name} with {other.backend}; "
            'try a copy of the cluster first, and set cilium_allow=["migrate-untested"]',
        )


def check_nodes(nodes: list[Node], with_host: Collection[str]) -> Iterator[Finding]:
    if stuck := [node.name for node in nodes if node.dead or not node.is_linux]:
        yield build_invalid(
            "migration",
            f"dead or not Linux, so they cannot move: {format_truncated_list(stuck)}; repair or delete them",
        )
    elif absent := [node.name for node in nodes if node.name not in with_host]:
        yield build_invalid(
            "migration",
            f"this run has no host for {format_truncated_list(absent)}, so it could neither take them back "
            "nor clean them; "
            "put every node into the inventory, and run without --limit",
        )


def check_pods(config: Config, pods: list[Json], budgets: list[Json]) -> Iterator[Finding]:
    """`pods` are those on the old network."""
    if bare := [get_namespaced_name(pod) for pod in pods if not get_controller_kind(pod)]:
        yield Finding(
            "migrate-pods",
            f"no controller would bring these pods back: {format_truncated_list(bare, 40)}; set "
            'cilium_allow=["migrate-pods"] '
            "to lose them",
        )
    if static := [get_namespaced_name(pod) for pod in pods if get_controller_kind(pod) == "Node"]:
        yield Finding(
            "reboot",
            f"the API cannot restart the static pods {format_truncated_list(static)}, so their nodes must "
            "reboot; "
            'set cilium_allow=["reboot"]',
        )
    if overlaps := find_budget_overlaps([pod for pod in pods if get_controller_kind(pod) != "Node"], budgets):
        described = format_truncated_list(
            (f"{pod} ({', '.join(names)})" for pod, names in overlaps.items()), 40
        )
        yield build_invalid(
            "migrate-pods",
            f"the API refuses to evict a pod that several disruption budgets select: {described}; "
            "delete or narrow the budgets until one selects each pod",
        )
    has_host_ports = config.replaces_kube_proxy or config.text("cni.chainingMode") == "portmap"
    if not has_host_ports and (exposed := [get_namespaced_name(pod) for pod in pods if _has_host_port(pod)]):
        yield Finding(
            "host-port",
            f"the host ports of {format_truncated_list(exposed)} would stop answering; "
            "set cilium_kube_proxy_replacement: true, or cilium_enable_portmap: true",
        )
    if scratch := [get_namespaced_name(pod) for pod in pods if _has_empty_dir(pod)]:
        yield build_notice(
            "migrate-pods", f"the emptyDir volumes of {format_truncated_list(scratch)} end with their pods"
        )
    spent = (
        b
        for b in budgets
        if get_nested(b, "status.expectedPods") and not get_nested(b, "status.disruptionsAllowed")
    )
    if names := format_truncated_list(map(get_namespaced_name, spent)):
        message = f"the disruption budgets {names} allow no eviction now; each is given cilium_timeout"
        yield build_notice("migrate-pods", message)


def _has_host_port(pod: Json) -> bool:
    return any(port.get("hostPort") for one in pod["spec"]["containers"] for port in one.get("ports", ()))


def _has_empty_dir(pod: Json) -> bool:
    return any("emptyDir" in volume for volume in pod["spec"].get("volumes", ()))
