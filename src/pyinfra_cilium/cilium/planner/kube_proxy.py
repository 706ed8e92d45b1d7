"""Plan the removal of kube-proxy from a cluster whose agents have replaced it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.inspection.distributions import get_distribution, get_flavor, runs_kube_proxy
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested, merge_trees
from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import get_manager

DAEMON_SET = Ref("apps", "DaemonSet", "kube-system", "kube-proxy")
# `kubeadm upgrade` skips kube-proxy when this is missing. From 1.31 it also has a switch for that.
PROXY_CONFIG = Ref("", "ConfigMap", "kube-system", "kube-proxy")
KUBEADM_CONFIG = Ref("", "ConfigMap", "kube-system", "kubeadm-config")
# KUBE-FIREWALL, KUBE-KUBELET-CANARY and KUBE-IPTABLES-HINT are the kubelet's.
_CHAINS = (
    "KUBE-((SVC|SVL|SEP|EXT|FW|XLB|IPVS|PROXY)-.*|(EXTERNAL-)?SERVICES|NODEPORTS|NODE-PORT|LOAD-BALANCER"
    "|SOURCE-RANGES-FIREWALL|FORWARD|POSTROUTING|MARK-MASQ)"
)
# Only a kube-proxy in IPVS mode has this link, and it then owns the whole IPVS table.
_IPVS = f"""\
if echo "$links" | grep -qx kube-ipvs0; then
  if has ipvsadm; then step "IPVS: all virtual servers" ipvsadm --clear
  else echo "{network_cleanup.LEFT}: kube-proxy's IPVS servers, as there is no ipvsadm"; fi
fi
"""
_NO_NFT = network_cleanup.report_missing_nft("kube-proxy's nftables tables")
# The distributions that create a deleted kube-proxy again, with the setting that stops them.
_RECREATED_BY = {
    "talos": "cluster.proxy.disabled: true in the machine configuration of every control-plane node",
    "k0s": "spec.network.kubeProxy.disabled: true in the configuration of every controller",
}
LEFTOVERS = (
    network_cleanup.remove_iptables_rules("kube-proxy's", _CHAINS)
    + network_cleanup.remove_nftables("ip kube-proxy", "ip6 kube-proxy")
    + _IPVS
    + network_cleanup.remove_links("^kube-ipvs0$")
    + network_cleanup.remove_ipsets(
        "^KUBE-(6-)?(CLUSTER-IP|EXTERNAL-IP|LOAD-BALANCER|LOOP-BACK|NODE-PORT|HEALTH-CHECK|IPVS-IPS)"
    )
)


@dataclass(frozen=True)
class KubeProxyPlan:
    lines: list[PlanEntry] = field(default_factory=list)
    # The hosts to clean, by node.
    shells: dict[str, Shell] = field(default_factory=dict, repr=False)
    kubeadm: Json = field(default_factory=dict, repr=False)


def plan_removal(context: CiliumContext, observed: Observed) -> tuple[KubeProxyPlan, list[Finding]]:
    daemon_set = observed.objects.get(DAEMON_SET)
    is_begun = observed.pending_state and DAEMON_SET in observed.pending_state.object_refs
    if not context.settings.remove_kube_proxy or not (daemon_set or is_begun or runs_kube_proxy(observed)):
        return KubeProxyPlan(), []
    if obstacle := "" if is_begun else _find_obstacle(daemon_set, context.settings.verify):
        return KubeProxyPlan(), [build_invalid("kube-proxy", f"cilium_remove_kube_proxy: {obstacle}")]
    alive = [node for node in observed.nodes if not node.dead]
    shells = {node: found[0] for node, found in context.run.discovery.map_shells_to_nodes(alive).items()}
    has_nftables = "mode: nftables" in str(get_nested(context.api.get(PROXY_CONFIG), "data"))
    _, findings = network_cleanup.find_stale_state(
        list(shells.values()), LEFTOVERS + (_NO_NFT if has_nftables else "")
    )
    if missed := [node.name for node in observed.nodes if node.name not in shells]:
        message = (
            f"this run has no host for {format_truncated_list(missed)}, where kube-proxy's rules stay until "
            "a reboot"
        )
        findings.append(build_notice("not-cleaned", message))
    if not is_begun:
        findings += check_recreation(observed)
    lines = [PlanEntry("-", "kube-proxy", "its DaemonSet and ConfigMap, and its rules on the nodes")]
    kubeadm = {}
    if observed.kubeadm.get("apiVersion") not in (None, "kubeadm.k8s.io/v1beta3"):
        kubeadm = merge_trees(observed.kubeadm, {"proxy": {"disabled": True}})
        lines.append(PlanEntry("~", "kubeadm-config", "proxy.disabled: true"))
    return KubeProxyPlan(lines, shells, kubeadm), findings


def check_recreation(observed: Observed) -> Iterator[Finding]:
    """The API does not show the distribution's setting, so the user confirms it with `cilium_allow`."""
    for name in _RECREATED_BY.keys() & {get_flavor(observed), get_distribution(observed)}:
        yield Finding(
            "kube-proxy-recreated",
            f"cilium_remove_kube_proxy: {name} creates kube-proxy again after it is deleted. Once Cilium "
            f"runs with cilium_kube_proxy_replacement, set {_RECREATED_BY[name]}; "
            'then set cilium_allow=["kube-proxy-recreated"]',
        )


def _find_obstacle(daemon_set: Json | None, is_probed: bool) -> str:
    if not daemon_set:
        return f"there is no {DAEMON_SET}; turn kube-proxy off where it starts, as by disable-kube-proxy"
    if manager := get_manager(daemon_set):
        return f"{manager} manages kube-proxy; remove it there"
    return "" if is_probed else "only the probes show that it can go; unset cilium_verify=False"
