"""Another CNI that runs in the cluster: which it is, and the ranges and the port that it uses."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from pyinfra_cilium.cilium.inspection import calico
from pyinfra_cilium.cilium.inspection.distributions import (
    DEFAULT_RANGES,
    get_declared_pod_ranges,
    get_distribution,
    get_node_options,
)
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import Ref

FLANNEL, K3S_FLANNEL, CALICO, CANAL = "flannel", "k3s's flannel", "Calico", "Canal"
# By DaemonSet. kube-router and Multus are missing on purpose: both also run beside Cilium.
_NAMES = {
    r"kube-flannel(-ds.*)?": FLANNEL,
    "calico-node": CALICO,
    "(rke2-)?canal": CANAL,
    "antrea-agent": "Antrea",
    "aws-node": "the AWS CNI",
    "kindnet": "kindnet",
    "kube-ovn-cni": "Kube-OVN",
    "ovnkube-node": "OVN-Kubernetes",
    "weave-net": "Weave",
}
_FLANNEL_PORT, _CALICO_PORT = 8472, 4789


@dataclass(frozen=True)
class OtherCni:
    name: str
    # Empty for the flannel inside k3s.
    daemon_sets: list[Json]
    ranges: list[str]
    # How it carries packets between nodes, such as `vxlan`, `host-gw`, `bgp` or `ebpf`.
    backend: str = ""
    vxlan_port: int | None = None


def _get_cni_name(daemon_set: Json) -> str:
    own = daemon_set["metadata"]["name"]
    return next((name for pattern, name in _NAMES.items() if re.fullmatch(pattern, own)), "")


def list_other_cni_daemon_sets(daemon_sets: list[Json]) -> list[Json]:
    return [
        daemon_set
        for daemon_set in daemon_sets
        if _get_cni_name(daemon_set) and get_nested(daemon_set, "status.desiredNumberScheduled") != 0
    ]


def list_config_map_refs(daemon_sets: list[Json]) -> list[Ref]:
    """The ConfigMaps that their pods mount. flannel's settings are in one."""
    return [
        Ref("", "ConfigMap", daemon_set["metadata"]["namespace"], volume["configMap"]["name"])
        for daemon_set in daemon_sets
        for volume in get_nested(daemon_set, "spec.template.spec.volumes", [])
        if "configMap" in volume
    ]


def runs_k3s_flannel(observed: Observed) -> bool:
    """Flannel's annotations outlive it, so the servers' arguments count first."""
    if any(node.annotations.get("k3s.io/node-args", "").startswith('["server"') for node in observed.nodes):
        return not get_node_options(observed, "server").get("flannel-backend", "").endswith("none")
    marked = any("flannel.alpha.coreos.com/backend-type" in node.annotations for node in observed.nodes)
    return marked and "k3s" in observed.kubernetes


def find_other_cni(observed: Observed) -> OtherCni | None:
    daemon_sets = list_other_cni_daemon_sets(observed.daemon_sets)
    if not daemon_sets and not runs_k3s_flannel(observed):
        return None
    ranges = _get_cluster_ranges(observed)
    if not daemon_sets:
        backend = get_node_options(observed, "server").get("flannel-backend", "vxlan")
        return OtherCni(K3S_FLANNEL, [], ranges, backend, _FLANNEL_PORT)
    name = " and ".join(sorted(set(map(_get_cni_name, daemon_sets))))
    if name in (FLANNEL, CANAL):
        return _inspect_flannel(name, daemon_sets, ranges, observed)
    if name == CALICO:
        return _inspect_calico(daemon_sets, ranges, observed)
    return OtherCni(name, daemon_sets, ranges)


def find_coexisting_cni(settings: Settings, observed: Observed) -> OtherCni | None:
    """The other CNI, where Cilium is meant to run beside it."""
    return find_other_cni(observed) if settings.deploy_additionally or observed.is_migrating else None


def _get_cluster_ranges(observed: Observed) -> list[str]:
    """The pod ranges that the cluster was made with."""
    defaults = DEFAULT_RANGES.get(get_distribution(observed))
    assigned = [cidr for node in observed.nodes for cidr in node.pod_cidrs]
    return get_declared_pod_ranges(observed) or ([defaults.pods] if defaults else assigned)


def _inspect_flannel(name: str, daemon_sets: list[Json], ranges: list[str], observed: Observed) -> OtherCni:
    config: Json = {}
    for ref in list_config_map_refs(daemon_sets):
        with suppress(ValueError, TypeError):
            config |= json.loads(get_nested(observed.objects.get(ref), ("data", "net-conf.json")))
    stated = [config.get("Network"), config.get("IPv6Network") if config.get("EnableIPv6") else None]
    backend, port = (
        get_nested(config, "Backend.Type", "vxlan"),
        get_nested(config, "Backend.Port") or _FLANNEL_PORT,
    )
    return OtherCni(name, daemon_sets, list(dict.fromkeys([*filter(None, stated), *ranges])), backend, port)


def _inspect_calico(daemon_sets: list[Json], ranges: list[str], observed: Observed) -> OtherCni:
    group, environment = (
        calico.get_api_group(daemon_sets, observed.served),
        calico.get_environment(daemon_sets),
    )
    specs = {ref: get_nested(obj, "spec", {}) for ref, obj in observed.objects.items() if ref.group == group}
    pools = [spec for ref, spec in specs.items() if ref.kind == "IPPool"]
    # A FelixConfiguration other than `default` applies to some of the nodes.
    felix = {ref.name: spec for ref, spec in specs.items() if ref.kind == "FelixConfiguration"}
    is_ebpf_in_environment = environment.get("FELIX_BPFENABLED", "").lower() in ("true", "1", "yes", "y", "t")
    if is_ebpf_in_environment or any(spec.get("bpfEnabled") for spec in felix.values()):
        backend = "ebpf"
    elif pools and all(pool.get("vxlanMode", "Never") != "Never" for pool in pools):
        backend = "vxlan"
    else:
        # The routes of an IP-in-IP pool are spread by BGP too. It is also Calico's default.
        backend = "bgp"
    own = [pool["cidr"] for pool in pools]
    return OtherCni(
        CALICO, daemon_sets, own + ranges, backend, get_nested(felix, "default.vxlanPort") or _CALICO_PORT
    )
