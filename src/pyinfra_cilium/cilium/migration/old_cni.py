"""What each CNI that can be left has in the cluster and on the hosts."""

from collections.abc import Sequence
from shlex import quote
from typing import NamedTuple

from pyinfra_cilium.cilium.inspection.other_cni import CALICO, CANAL, FLANNEL, K3S_FLANNEL, OtherCni
from pyinfra_cilium.core.addresses import parse_networks
from pyinfra_cilium.core.findings import format_truncated_list
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.nodes import remove_annotations
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.ownership import get_manager

# While its flannel is on, k3s looks for CNI files and plugins in these folders alone.
K3S_DIRECTORIES = {
    "confPath": "/var/lib/rancher/k3s/agent/etc/cni/net.d",
    "binPath": "/var/lib/rancher/k3s/data/cni",
}
_NODE_ANNOTATIONS = "flannel.alpha.coreos.com/", "projectcalico.org/"
_CALICO_DEPLOYMENTS = "calico-kube-controllers", "calico-typha"


class CniArtifacts(NamedTuple):
    # Patterns of the names of its links and its iptables chains, and of its rules in other chains.
    links: str
    chains: str
    rules: str
    # The protocols of the routes that it makes.
    protocols: str
    files: str
    nftables: tuple[str, ...]


# The old CNI is not told when the last of its pods end, so their host ports would stay forwarded.
_HOST_PORTS = "dnat name: ..(cbr0|k8s-pod-network).."
_FLANNEL = CniArtifacts(
    links=r"cni0|flannel(0|(-v6)?\.[0-9]+|\.ipip|-wg(-v6)?)",
    chains="FLANNEL-.*",
    rules=_HOST_PORTS,
    protocols="boot",
    files='"$cni"/10-flannel.conf* /run/flannel /var/lib/cni/flannel /var/lib/cni/networks/cbr0',
    nftables=("ip flannel-ipv4", "ip6 flannel-ipv6"),
)
_CALICO = CniArtifacts(
    links=r"vxlan(-v6)?\.calico|wireguard\.cali|wg-v6\.cali|cali[0-9a-f]{11}",
    chains="cali-.*",
    rules=f'--comment "cali:|{_HOST_PORTS}',
    protocols="bird 80",
    files='"$cni"/10-calico.conf* "$cni"/10-canal.conf* "$cni"/calico-kubeconfig /run/calico /var/lib/calico',
    nftables=("ip calico", "ip6 calico", "arp calico-arp"),
)
# The chains of k3s's own policy controller outlive it too.
_K3S = _FLANNEL._replace(chains="FLANNEL-.*|KUBE-(ROUTER|NWPLCY|POD-FW)-.*")
TRACES = {FLANNEL: [_FLANNEL], K3S_FLANNEL: [_K3S], CALICO: [_CALICO], CANAL: [_FLANNEL, _CALICO]}


def build_host_port_cleanup() -> str:
    return network_cleanup.remove_iptables_rules("the old pods' host ports", "none", _HOST_PORTS)


def build_cleanup_script(name: str, ranges: Sequence[str], cni_directory: str) -> str:
    """The pieces of a script for `host.network_cleanup`."""
    pieces = f"cni={quote(cni_directory)}\n"
    for traces in TRACES[name]:
        pieces += network_cleanup.remove_files(traces.files) + network_cleanup.remove_nftables(
            *traces.nftables
        )
        pieces += network_cleanup.remove_iptables_rules(
            name, traces.chains, traces.rules
        ) + network_cleanup.remove_links(f"^({traces.links})$")
        for network in parse_networks(ranges):
            # The protocol spares the host's own routes, should its LAN lie within the old range.
            routes = f"-{network.version} route $1 root {network} proto $protocol"
            pieces += f"""\
routes() {{ ip {routes}; }}
for protocol in {traces.protocols}; do
  [ -z "$(routes show 2>/dev/null)" ] || step "routes: {network}" routes flush
done
"""
    if _CALICO in TRACES[name]:
        # Felix selects nftables by itself where kube-proxy uses it, and brings its own nft.
        pieces += network_cleanup.report_missing_nft("any nftables tables of Calico")
    return pieces + network_cleanup.remove_ipsets("^cali")


def list_workloads(api: Api, other: OtherCni | None) -> list[Json]:
    """The DaemonSets come last, since they are what shows that the CNI is still there."""
    if not other or not other.daemon_sets:
        return []
    namespace = Ref.of(other.daemon_sets[0]).namespace
    deployments = api.items(make_collection_ref("apps", "Deployment", namespace))
    return [*(obj for obj in deployments if Ref.of(obj).name in _CALICO_DEPLOYMENTS), *other.daemon_sets]


def describe_manual_step(other: OtherCni | None, restarts_needed: Sequence[str]) -> str:
    """What to do about a CNI that would come back if we deleted it. Empty for any other."""
    if other and other.name == K3S_FLANNEL:
        options = {"flannel-backend": "none", "disable-network-policy": True}
        return f"add {options} to k3s_server_config, and run deploys/k3s.py"
    if restarts_needed:
        return f"restart k3s on {format_truncated_list(restarts_needed)}, where flannel still runs"
    for daemon_set in other.daemon_sets if other else ():
        if manager := get_manager(daemon_set):
            return f"remove {Ref.of(daemon_set)} through {manager}, which manages it"
    return ""


def remove_node_annotations(api: Api, node: Node) -> None:
    remove_annotations(api, node.name, [key for key in node.annotations if key.startswith(_NODE_ANNOTATIONS)])


def describe_network_taints(nodes: list[Node]) -> str:
    """Calico marks its node as it stops, which keeps new pods away until Cilium's operator has answered."""
    taint = "node.kubernetes.io/network-unavailable"
    marked = [node.name for node in nodes if any(one["key"] == taint for one in node.taints)]
    return f"the end of the taint {taint} on {format_truncated_list(marked)}" if marked else ""
