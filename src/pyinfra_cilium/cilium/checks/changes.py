"""Changes that a running Cilium does not survive."""

from collections.abc import Iterable, Iterator

from pyinfra_cilium.cilium.chart import get_agent_option
from pyinfra_cilium.cilium.checks.config import Config, get_running_config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_agent_daemon_set
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.addresses import split_words
from pyinfra_cilium.core.findings import Finding, build_notice, format_count, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.kube.health import WorkloadStatus

_NEW_ADDRESSES = "pods keep addresses that no node routes"
_BETWEEN_NODES = "traffic between nodes is interrupted until every agent has restarted"
_TUNNEL_PORTS = {"vxlan": 8472, "geneve": 6081}
# A Helm value, the id of its check, and what a change does.
_FIXED = {
    "ipam.mode": ("ipam-change", _NEW_ADDRESSES),
    "ipam.operator.clusterPoolIPv4MaskSize": ("ipam-change", _NEW_ADDRESSES),
    "ipam.operator.clusterPoolIPv6MaskSize": ("ipam-change", _NEW_ADDRESSES),
    "ipam.operator.clusterPoolIPv4PodCIDRList": ("pod-range-change", f"{_NEW_ADDRESSES}; appending is fine"),
    "ipam.operator.clusterPoolIPv6PodCIDRList": ("pod-range-change", f"{_NEW_ADDRESSES}; appending is fine"),
    "cluster.name": ("identity-change", "every pod must be restarted"),
    "cluster.id": ("identity-change", "every pod must be restarted"),
    "clustermesh.maxConnectedClusters": (
        "identity-change",
        "identities are numbered anew, and policies may misjudge",
    ),
    "routingMode": ("routing-change", "old and new agents cannot reach each other's pods"),
}


# These reach a pod only when it is made.
_FOR_NEW_PODS = "ipv6.enabled", "enableIPv4BIGTCP", "enableIPv6BIGTCP", "bandwidthManager.bbr"


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    yield from _check_immutable_settings(desired, observed)
    yield from _check_interruptions(desired, observed)


def _refused(check: str, path: str, before: str, after: str, harm: str) -> Finding:
    return Finding(
        check,
        f'{path} would go from {before} to {after}: {harm}. Put it back, or set cilium_allow=["{check}"]',
    )


def _check_immutable_settings(desired: Desired, observed: Observed) -> Iterator[Finding]:
    """Settings that are for the first install."""
    agents = get_agent_daemon_set(observed)
    # A Cilium that never gave a node its network has nothing to lose.
    if not get_nested(agents, "status.numberAvailable") and not any(node.ready for node in observed.nodes):
        return
    running = get_running_config(desired, observed)
    wanted = Config(desired)
    for path, (check, harm) in _FIXED.items():
        before, after = split_words(running.get(path)), split_words(wanted.get(path))
        # A key that the agents do not have belongs to a mode or an address family that is off.
        if get_agent_option(path) in observed.config and after[: len(before)] != before:
            yield _refused(check, path, " ".join(before), " ".join(after), harm)
    if observed.deployed or observed.config:
        yield from _check_one_way_settings(running, wanted)


def _check_one_way_settings(running: Config, wanted: Config) -> Iterator[Finding]:
    """Settings of which only some changes do harm."""

    def both(path: str) -> tuple[str, str, str]:
        return path, running.text(path), wanted.text(path)

    _, before, after = mode = both("bpf.datapathMode")
    # On a kernel that has netkit, `auto` means netkit.
    if before != after and (before, after) != ("netkit", "auto"):
        yield _refused("datapath-change", *mode, "agents exit while pods of the other mode exist")
    _, before, after = store = both("identityAllocationMode")
    if {before, after} == {"crd", "kvstore"}:
        yield _refused(
            "identity-change", *store, "old and new agents share no identities; go by the doublewrite modes"
        )
    if running.chained != wanted.chained:
        yield _refused("ipam-change", *both("cni.chainingMode"), _NEW_ADDRESSES)
    if 4 in running.families and 4 not in wanted.families:
        yield _refused("pod-range-change", *both("ipv4.enabled"), _NEW_ADDRESSES)
    if new := [path for path in _FOR_NEW_PODS if wanted.on(path) and not running.on(path)]:
        yield build_notice(
            "restart-pods",
            f"{format_truncated_list(new)}: running pods get this only when they are made anew",
        )


def _check_interruptions(desired: Desired, observed: Observed) -> Iterator[Finding]:
    """Changes during which old and new agents do not understand each other."""
    if not get_nested(get_agent_daemon_set(observed), "status.numberAvailable"):
        return
    running, wanted = get_running_config(desired, observed), Config(desired)
    if not running.tunnel or not wanted.tunnel:
        tunnels = []
    elif running.tunnel != wanted.tunnel:
        tunnels = [("tunnelProtocol", running.tunnel, wanted.tunnel)]
    else:
        tunnels = [
            ("tunnelPort", _get_tunnel_port(running), _get_tunnel_port(wanted)),
            ("underlayProtocol", running.underlay, wanted.underlay),
        ]
    for what, before, after in (
        *tunnels,
        ("encryption", running.encryption or "off", wanted.encryption or "off"),
    ):
        if before != after:
            yield _refused("interruption", what, before, after, _BETWEEN_NODES)


def _get_tunnel_port(config: Config) -> str:
    return str(config.number("tunnelPort") or _TUNNEL_PORTS.get(config.tunnel))


def needs_all_at_once(findings: Iterable[Finding]) -> bool:
    """Whether these findings tell of a change that old and new agents cannot share."""
    return any(finding.id in ("interruption", "routing-change", "identity-change") for finding in findings)


def check_on_delete_workloads(
    desired: Desired, old: list[WorkloadStatus], *, is_changing: bool
) -> Iterator[Finding]:
    """`old` are the workloads whose strategy has left them pods of an earlier revision."""
    if is_changing and get_nested(desired.values, "updateStrategy.type") == "OnDelete":
        yield build_notice(
            "on-delete", "updateStrategy is OnDelete: no agent gets this change until you delete its pod"
        )
    elif not is_changing:
        for state in old:
            pods = format_count(state.outdated, "pod")
            yield build_notice(
                "on-delete", f"{state.ref} is OnDelete, and has {pods} with earlier settings; delete them"
            )
