"""Values whose words, range or format the agent validates and the chart's schema leaves open."""

import re
from collections.abc import Iterator

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.addresses import split_words
from pyinfra_cilium.core.findings import Finding

CHOICES = {
    "bpf.datapathMode": "veth netkit netkit-l2 auto lb-only",
    "bpf.monitorAggregation": "none disabled lowest low medium max maximum 0 1 2 3 4",
    "bpf.monitorFlags": "none all fin syn rst psh ack urg ece cwr",
    "clustermesh.maxConnectedClusters": "255 511",
    "encryption.type": "ipsec wireguard ztunnel",
    "envoy.xdsMode": "split ads strict-ads",
    "gatewayAPI.externalTrafficPolicy": "Cluster Local",
    "hubble.eventBufferCapacity": " ".join(str(2**bits - 1) for bits in range(1, 17)),
    "identityAllocationMode": "crd kvstore doublewrite-readcrd doublewrite-readkvstore",
    "ipam.mode": "cluster-pool kubernetes multi-pool crd eni azure alibabacloud delegated-plugin",
    "kubeProxyReplacement": "true false",
    "loadBalancer.acceleration": "disabled native best-effort testing-only",
    "loadBalancer.algorithm": "random maglev",
    "loadBalancer.dsrDispatch": "opt ipip geneve",
    "loadBalancer.mode": "snat dsr hybrid",
    "maglev.tableSize": "251 509 1021 2039 4093 8191 16381 32749 65521 131071",
    "pmtuDiscovery.packetizationLayerPMTUDMode": "always blackhole disabled unset",
    "policyCIDRMatchMode": "nodes pods",
    "policyDenyResponse": "none icmp",
    "policyEnforcementMode": "default always never",
    "routingMode": "tunnel native",
    "serviceNoBackendResponse": "reject drop",
    "tunnelProtocol": "vxlan geneve",
    "underlayProtocol": "ipv4 ipv6 auto",
}
# These take several words, or words in any case.
_LISTS = "bpf.monitorFlags", "policyCIDRMatchMode"
_CASE_INSENSITIVE = "bpf.monitorAggregation", "bpf.monitorFlags", "policyEnforcementMode"
# The minor that brought a choice, where it is not in all, and the last minor that has one.
SINCE = {
    ("bpf.datapathMode", "auto"): (1, 20),
    ("encryption.type", "ztunnel"): (1, 19),
    ("identityAllocationMode", "doublewrite-readcrd"): (1, 17),
    ("identityAllocationMode", "doublewrite-readkvstore"): (1, 17),
    ("policyCIDRMatchMode", "pods"): (1, 20),
    ("underlayProtocol", "auto"): (1, 20),
}
_UNTIL = {("bpf.datapathMode", "lb-only"): (1, 17)}
# The inclusive bounds of a number. The chart omits a 0.
RANGES = {
    **dict.fromkeys(("bpf.ctTcpMax", "bpf.ctAnyMax", "bpf.natMax"), (2**10, 2**24)),
    "bpf.authMapMax": (2**8, 2**24),
    "bpf.mapDynamicSizeRatio": (0, 1),
}
_FLOW_FIELDS = (
    "time uuid emitter verdict drop_reason auth_type ethernet IP l4 tunnel source destination Type node_name "
    "node_labels source_names destination_names l7 reply event_type source_service destination_service file "
    "traffic_direction policy_match_type trace_observation_point trace_reason ip_trace_id drop_reason_desc "
    "is_reply debug_capture_point interface proxy_port trace_context sock_xlate_point socket_cookie Summary "
    "cgroup_id extensions (e|in)gress_(allowed|denied)_by policy_log aggregate"
)
_FLOW_FIELD = rf"({_FLOW_FIELDS.replace(' ', '|')})(\.\w+)*", "fields of a flow, such as source.namespace"
# The pattern of each word of a value, and its description.
FORMATS = {
    "bpf.vlanBypass": (r"-?[0-9]+", "VLAN ids"),
    "hubble.export.static.fieldAggregate": _FLOW_FIELD,
    "hubble.export.static.fieldMask": _FLOW_FIELD,
    "maglev.hashSeed": (r"[A-Za-z0-9+/]{16}", "12 bytes in base64: head -c12 /dev/urandom | base64"),
    "nodePort.range": (r"[0-9]{1,5}", 'two ports, as in "30000,32767"'),
    "tunnelSourcePortRange": (r"[0-9]{1,5}-[0-9]{1,5}", 'two ports, as in "32768-60999"'),
}
# What people mean by the words of older versions.
MEANT = {
    ("kubeProxyReplacement", "disabled"): "false",
    ("kubeProxyReplacement", "strict"): "true",
    ("routingMode", "disabled"): "native",
    ("tunnelProtocol", "disabled"): "routingMode: native",
}


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    for path, choices in CHOICES.items():
        allowed = [w for w in choices.split() if SINCE.get((path, w), ()) <= config.minor]
        allowed = [w for w in allowed if config.minor <= _UNTIL.get((path, w), config.minor)]
        for given in _read_words(config, path):
            if (given.lower() if path in _CASE_INSENSITIVE else given) not in allowed:
                meant = MEANT.get((path, given))
                advice = f"write {meant}" if meant else f"it takes {', '.join(allowed)}"
                yield Finding("value-choice", f'{path}: Cilium {desired.version} has no "{given}"; {advice}')
    for path, (low, high) in RANGES.items():
        for given in _read_words(config, path):
            if re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", given) and not low <= float(given) <= high:
                yield Finding("value-choice", f"{path}: the agent exits on {given}; it takes {low} to {high}")
    for path, (pattern, expected) in FORMATS.items():
        if bad := [given for given in _read_words(config, path) if not re.fullmatch(pattern, given)]:
            yield Finding("value-choice", f'{path}: the agent exits on "{bad[0]}"; it takes {expected}')
    yield from _check_cluster_identity(config)


def _read_words(config: Config, path: str) -> list[str]:
    """Return the words that Cilium validates for `path`. Empty if it is unset or not read."""
    is_unvalidated = path == "loadBalancer.dsrDispatch" and config.minor < (1, 19) and not config.dsr
    is_unused = path == "encryption.type" and not config.on("encryption.enabled")
    if is_unvalidated or is_unused or not config.on(path) or config.is_under_disabled_feature(path):
        return []
    if path in _LISTS or path in FORMATS:
        return [word for item in split_words(config.get(path)) for word in item.split(",")]
    return [config.text(path).removesuffix(".0")]


def _check_cluster_identity(config: Config) -> Iterator[Finding]:
    name, number = config.text("cluster.name"), config.number("cluster.id") or 0
    most = config.number("clustermesh.maxConnectedClusters") or 255
    if not 0 <= number <= most:
        yield Finding(
            "cluster-id", f"cluster.id is {number}; set cilium_cluster_id to 0 (none) or 1 to {most}"
        )
    if number and name == "default":
        yield Finding(
            "cluster-id", 'a cluster with an id cannot be called "default"; set cilium_cluster_name'
        )
    waived = config.minor == (1, 16) and config.on("upgradeCompatibility")
    if not waived and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,30}[a-z0-9])?", name):
        yield Finding(
            "cluster-id",
            f'cluster.name "{name}": set cilium_cluster_name to at most 32 of a-z, 0-9 and inner dashes',
        )
