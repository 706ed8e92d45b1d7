"""Values that are wrong together, or are not among the choices."""

import pytest

from pyinfra_cilium.cilium.checks.combinations import RULES
from pyinfra_cilium.cilium.observed import Observed
from tests.cilium.checks.support import get_single_error, noted, refused, run, running

KPR = {"kubeProxyReplacement": True}
# An empty range is not replaced by a derived one.
NO_RANGE = {"routingMode": "native", "ipv4NativeRoutingCIDR": ""}
STRICT_INGRESS = {"encryption.strictMode.ingress.enabled": True}
ROUTER = {"extraConfig.local-router-ipv4": "169.254.9.1"}
NO_IPTABLES = {"extraConfig.install-iptables-rules": "false"}
ANNOTATION = {"bpf.lbModeAnnotation": True}
IPV6_UNDERLAY = {"ipv6.enabled": True, "underlayProtocol": "ipv6"}
NATIVE = {"routingMode": "native", "ipv4NativeRoutingCIDR": "10.0.0.0/8"}
BPF = KPR | {"bpf.masquerade": True}
DSR = KPR | {"loadBalancer.mode": "dsr"}
GENEVE = {"tunnelProtocol": "geneve", "loadBalancer.dsrDispatch": "geneve"}
IPSEC = {"encryption.enabled": True, "encryption.type": "ipsec"}
WIREGUARD = {"encryption.enabled": True, "encryption.type": "wireguard"}
IPIP = {"loadBalancer.dsrDispatch": "ipip"}
IPV6_ONLY = {"ipv4.enabled": False, "ipv6.enabled": True}
ENI = {"ipam.mode": "eni", "eni.enabled": True}
BBR = {"bandwidthManager.enabled": True, "bandwidthManager.bbr": True}

# The minor, the wrong values, a word of the finding, and a change that mends them.
FAULTS = [
    (19, {"ipv4.enabled": False}, "both false", {"ipv6.enabled": True}),
    (17, {"bpf.datapathMode": "netkit", "bpf.tproxy": True}, "drops the traffic", {"bpf.tproxy": False}),
    (17, DSR | NATIVE | IPIP, "needs Cilium 1.18", {"loadBalancer.dsrDispatch": "opt"}),
    (18, DSR | NATIVE | IPIP, "needs loadBalancer.acc", {"loadBalancer.acceleration": "native"}),
    (17, IPV6_ONLY, "without IPv4", NATIVE | {"ipv6NativeRoutingCIDR": "fd00::/8"}),
    (19, IPV6_ONLY | {"underlayProtocol": "ipv4"}, "an underlayProtocol", {"underlayProtocol": None}),
    (18, IPV6_ONLY | WIREGUARD, "IPv4 underlay", {"ipv4.enabled": True}),
    (19, {"MTU": 1279, "ipv6.enabled": True}, "below 1280", {"MTU": 1280}),
    (19, WIREGUARD | {"MTU": 1280, "ipv6.enabled": True}, "1360 or more", {"MTU": 1360}),
    (19, {"autoDirectNodeRoutes": True}, "autoDirectNodeRoutes", NATIVE),
    (
        19,
        {"autoDirectNodeRoutes": True, **NATIVE, "routingMode": "tunnel"},
        "autoDirect",
        {"extraArgs": ["--routing-mode=native"]},
    ),
    (16, NO_RANGE, "needs ipv4NativeRoutingCIDR", {"enableIPv4Masquerade": False}),
    (19, NO_RANGE, "needs ipv4NativeRoutingCIDR", BPF | {"ipMasqAgent.enabled": True}),
    (
        20,
        NO_RANGE,
        "needs ipv4NativeRoutingCIDR",
        {"nativeRoutingCIDRFromClusterPool": True},
    ),
    (
        19,
        NATIVE | {"ipv6.enabled": True, "ipv6NativeRoutingCIDR": ""},
        "needs ipv6NativeRoutingCIDR",
        {"ipv6NativeRoutingCIDR": "fd00::/8"},
    ),
    (19, DSR, "never vxlan", NATIVE),
    (16, KPR | {"loadBalancer.mode": "hybrid"}, "never vxlan", GENEVE),
    (20, DSR | {"tunnelProtocol": "geneve"}, "never vxlan", GENEVE),
    (19, KPR | {"extraConfig": {"bpf-lb-mode": "dsr"}}, "never vxlan", {"extraArgs": ["--bpf-lb-mode=snat"]}),
    (19, DSR | NATIVE | {"loadBalancer.dsrDispatch": "geneve"}, "with native routing too", GENEVE),
    (18, {"bpf.masquerade": True}, "before Cilium 1.19", {"nodePort.enabled": True}),
    (19, BPF | {"enableIPv4Masquerade": False}, "enableIPv4Masquerade or", {"ipv6.enabled": True}),
    (19, BPF | {"egressMasqueradeInterfaces": "eth0"}, "from devices", {"bpf.masquerade": False}),
    (19, BPF | {"enableMasqueradeRouteSource": True}, "RouteSource", {"bpf.masquerade": False}),
    (19, {"ipMasqAgent.enabled": True}, "ipMasqAgent", BPF),
    (19, {"egressGateway.enabled": True}, "IPv4 masquerading", BPF),
    (
        19,
        BPF | {"egressGateway.enabled": True, "ciliumEndpointSlice.enabled": True},
        "no ciliumEndpointSlice",
        {"ciliumEndpointSlice.enabled": False},
    ),
    (19, IPSEC | {"hostFirewall.enabled": True}, "host firewall", {"encryption.type": "wireguard"}),
    (19, IPSEC | {"dnsProxy.enableTransparentMode": False}, "TransparentMode", {"l7Proxy": False}),
    (17, {"ipam.mode": "multi-pool"}, "multi-pool", NATIVE),
    (19, ENI, "eni needs native", NATIVE),
    (
        19,
        ENI | NATIVE | {"ipv6.enabled": True, "enableIPv6Masquerade": False},
        "ipv6.enabled: false",
        {"ipv6.enabled": False},
    ),
    (20, NATIVE | {"ipam.mode": "eni"}, "eni.enabled", ENI),
    (19, BPF | {"installNoConntrackIptablesRules": True}, "installNoConntrack", NATIVE),
    (19, KPR | BBR, "eBPF host routing", BPF),
    (18, BPF | {"enableIPv4BIGTCP": True}, "BIG TCP needs native", NATIVE),
    (19, BPF | NATIVE | IPSEC | {"enableIPv4BIGTCP": True}, "excludes IPsec", {"encryption.enabled": False}),
    (19, NATIVE | {"enableIPv4BIGTCP": True}, "BIG TCP needs eBPF", BPF),
    (20, {"bpf.datapathMode": "netkit"}, "netkit needs eBPF", BPF),
    (19, {"bpf.datapathMode": "netkit", "bpf.tproxy": True}, "tproxy", {"bpf.tproxy": False}),
    (19, {"hubble.ui.enabled": True}, "needs hubble.relay", {"hubble.ui.standalone.enabled": True}),
    (
        19,
        {"hubble.relay.enabled": True, "hubble.enabled": False},
        "needs hubble.enabled",
        {"hubble.enabled": True},
    ),
    (19, KPR | {"ingressController.enabled": True, "l7Proxy": False}, "l7Proxy", {"l7Proxy": True}),
    (19, {"authentication.mutual.spire.enabled": True}, "spire", {"authentication.enabled": True}),
    (
        19,
        {"ciliumEndpointSlice.enabled": True, "disableEndpointCRD": True},
        "EndpointCRD",
        {"disableEndpointCRD": False},
    ),
    (
        19,
        {"k8sServiceHost": "api", "k8sServiceHostRef": {"name": "a", "key": "b"}},
        "not both",
        {"k8sServiceHost": ""},
    ),
    (19, {"l2announcements.enabled": True}, "l2announcements.enabled does nothing", KPR),
    (18, {"ingressController.enabled": True}, "does nothing", {"nodePort.enabled": True}),
    (19, {"gatewayAPI.enabled": True}, "does nothing", KPR),
    (19, NATIVE | {"directRoutingSkipUnreachable": True}, "Skip", {"autoDirectNodeRoutes": True}),
    (19, {"bpf.events.default.rateLimit": 50}, "rateLimit needs", {"bpf.events.default.burstLimit": 90}),
    (19, {"bpf.events.default.burstLimit": 90}, "burstLimit needs", {"bpf.events.default.rateLimit": 50}),
    (
        19,
        BPF | NATIVE | IPV6_ONLY | {"installNoConntrackIptablesRules": True},
        "needs ipv4.enabled",
        {"ipv4.enabled": True},
    ),
    (19, {"nat46x64Gateway.enabled": True}, "needs ipv6.enabled", {"ipv6.enabled": True}),
    (19, IPV6_ONLY | {"nat46x64Gateway.enabled": True}, "needs ipv4.enabled", {"ipv4.enabled": True}),
    (20, {"l2podAnnouncements.enabled": True}, "Pattern", {"l2podAnnouncements.interfacePattern": "^en"}),
    (19, {"bpf.natMax": 2**20}, "must not exceed", {"bpf.ctTcpMax": 2**20}),
    (19, {"nodePort.range": "32767,30000"}, "ascending", {"nodePort.range": "30000,32767"}),
    (
        19,
        {"vtep": {"enabled": True, "endpoint": "192.0.2.9", "cidr": "10.9.0.0/24"}},
        "equally many",
        {"vtep.mac": "02:00:00:00:00:09"},
    ),
    (19, ROUTER, "local-router address", NATIVE),
    (19, ROUTER | NATIVE | IPSEC, "excludes IPsec", WIREGUARD),
    (
        19,
        ROUTER | NATIVE | {"ipam.mode": "delegated-plugin"},
        "delegated",
        {"endpointHealthChecking.enabled": False},
    ),
    (19, NO_IPTABLES, "needs l7Proxy: false", {"l7Proxy": False}),
    (20, NO_IPTABLES | KPR | {"bpf.tproxy": True}, "need install-iptables", {"kubeProxyReplacement": False}),
    (19, {"extraArgs": ["--enable-remote-node-masquerade=true"]}, "remote-node", BPF),
    (18, NATIVE | IPSEC | {"ipam.mode": "multi-pool"}, "with IPsec", {"routingMode": "tunnel"}),
    (19, ANNOTATION | KPR | NATIVE | {"loadBalancer.mode": "hybrid"}, "snat or dsr", DSR),
    (19, ANNOTATION | KPR, "lbModeAnnotation needs native", NATIVE),
    (20, ANNOTATION | KPR, "ipip also allows", IPIP),
    (
        19,
        KPR | IPV6_UNDERLAY | {"loadBalancer.acceleration": "native"},
        "acceleration needs",
        {"underlayProtocol": "ipv4"},
    ),
    (
        19,
        BPF | IPV6_UNDERLAY | {"egressGateway.enabled": True},
        "needs underlay",
        {"underlayProtocol": "ipv4"},
    ),
    (20, NATIVE | {"underlayProtocol": "ipv6"}, "an underlayProtocol", {"underlayProtocol": "auto"}),
    (18, {"encryption.strictMode.enabled": True}, "IPv4 range", {"encryption.strictMode.cidr": "10.0.0.0/8"}),
    (
        20,
        {"encryption.strictMode.egress": {"enabled": True, "cidr": "fd00::/8"}},
        "IPv4 range",
        {"encryption.strictMode.egress.cidr": "10.0.0.0/8"},
    ),
    (20, STRICT_INGRESS | IPSEC, "needs WireGuard", WIREGUARD),
    (19, STRICT_INGRESS | WIREGUARD | NATIVE, "before Cilium 1.20", {"routingMode": "tunnel"}),
    (19, {"bandwidthManager": {"enabled": True, "bbrHostNamespaceOnly": True}}, "Only needs", BBR),
    (
        19,
        BPF | NATIVE | IPIP | {"enableIPv4BIGTCP": True},
        "excludes dsr",
        {"loadBalancer.dsrDispatch": "opt"},
    ),
    (19, BPF | {"enableIPv4BIGTCP": True}, "enableTunnelBIGTCP", {"enableTunnelBIGTCP": True}),
    (
        19,
        {"hubble.metrics": {"enabled": ["dns"], "dynamic": {"enabled": True}}},
        "an empty",
        {"hubble.metrics.enabled": []},
    ),
    (19, {"operator.endpointGCInterval": "0s"}, "operator would exit", {"operator.endpointGCInterval": "1m"}),
    (19, IPSEC | {"bandwidthManager.enabled": True}, "IPsec disables", WIREGUARD),
    (
        19,
        IPSEC | {"cni.chainingMode": "portmap"},
        "TransparentMode",
        {"dnsProxy.enableTransparentMode": True},
    ),
]
# The IPsec key and Gateway API's CRDs have tests of their own.
IDS = (
    "combination",
    "mtu",
    "native-cidr",
    "needs-replacement",
    "value-type",
    "unknown-value",
    "removed-value",
)


def problems(minor, values):
    return [f for f in run(values, version=f"1.{minor}.0") if f.id in IDS and f.level != "notice"]


@pytest.mark.parametrize(("minor", "values", "word", "mend"), FAULTS, ids=[row[2] for row in FAULTS])
def test_each_combination_is_refused_and_passes_once_mended(minor, values, word, mend):
    assert word in get_single_error(problems(minor, values))
    assert problems(minor, values | mend) == []


def test_the_table_above_reaches_every_refusal():
    reached = {finding.message for minor, values, _, _ in FAULTS for finding in problems(minor, values)}
    expected = [rule.finding.message for rule in RULES if rule.finding.level == "problem"]
    assert [message for message in expected if not any(one.startswith(message) for one in reached)] == []


def test_an_upgrade_is_judged_by_the_rules_of_its_target():
    netkit = {"bpf.datapathMode": "netkit"}
    assert not refused(run(netkit, running(netkit)))
    assert "netkit needs" in get_single_error(run(netkit, running(netkit), "1.20.0"))
    assert problems(18, {"bpf.masquerade": True}) and not problems(19, {"bpf.masquerade": True})


def test_a_fault_that_kills_agents_is_refused_even_when_it_is_stored_already():
    assert "never vxlan" in get_single_error(run(DSR, running(DSR)))


def test_a_fault_that_agents_live_with_blocks_only_the_change_that_brings_it():
    ingress = {"ingressController.enabled": True}
    assert "[needs-replacement] already so:" in noted(
        run(ingress | {"debug.enabled": True}, running(ingress))
    )
    assert refused(run(ingress, running()))
    assert refused(run(ingress, running(ingress, ready=0)))


def test_replacement_that_is_yet_to_be_derived_is_no_reason_to_refuse():
    ingress = {"ingressController.enabled": True}
    assert not refused(run(ingress, Observed()))
    assert refused(run(ingress, Observed(), cilium_kube_proxy_replacement=False))
    assert refused(run({"autoDirectNodeRoutes": True}, Observed()))


@pytest.mark.parametrize("values", [{"loadBalancer.mode": "dsr"}, {"bandwidthManager.bbr": True}])
def test_a_switch_that_is_idle_and_harmless_is_a_notice(values):
    assert [(finding.id, finding.level) for finding in run(values)] == [("no-effect", "notice")]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kubeProxyReplacement": "strict"}, 'has no "strict"; write true'),
        ({"kubeProxyReplacement": "partial"}, "it takes true, false"),
        ({"tunnelProtocol": "disabled"}, "write routingMode: native"),
        ({"routingMode": "hybrid"}, "it takes tunnel, native"),
        ({"identityAllocationMode": "etcd"}, "it takes crd, kvstore"),
        ({"identityAllocationMode": "kvstore"}, "needs etcd.enabled"),
        ({"encryption.enabled": True, "encryption.type": "WireGuard"}, "it takes ipsec, wireguard"),
        ({"hubble.eventBufferCapacity": 4096}, "2047, 4095, 8191"),
        ({"bpf.datapathMode": "lb-only"}, "it takes veth, netkit, netkit-l2"),
        ({"bpf.monitorAggregation": "high"}, "lowest, low, medium"),
        ({"bpf.monitorFlags": "syn nak"}, 'has no "nak"'),
        ({"loadBalancer.acceleration": "xdp"}, "native, best-effort"),
        ({"policyCIDRMatchMode": ["nodes", "pods"]}, 'has no "pods"'),
        ({"serviceNoBackendResponse": "deny"}, "reject, drop"),
        ({"underlayProtocol": "auto"}, "it takes ipv4, ipv6"),
        ({"bpf.ctAnyMax": 1023}, "1024 to 16777216"),
        ({"bpf.mapDynamicSizeRatio": 2.5}, "0 to 1"),
        ({"bpf.vlanBypass": [10, "all"]}, "VLAN ids"),
        ({"maglev.hashSeed": "c2hvcnQ="}, "12 bytes"),
        ({"nodePort.range": "30000-32767"}, '"30000,32767"'),
        ({"tunnelSourcePortRange": "1000"}, '"32768-60999"'),
        ({"hubble.export.static": {"enabled": True, "fieldMask": ["time", "src"]}}, 'exits on "src"'),
        ({"ipv6NativeRoutingCIDR": "fd00:::/8"}, "not an IPv6 range"),
        ({"cluster.id": 256}, "1 to 255"),
        ({"cluster.id": -1}, "1 to 255"),
        ({"cluster.id": 1, "cluster.name": "default"}, "set cilium_cluster_name"),
        ({"cluster.name": "Prod_1"}, "a-z, 0-9"),
        ({"cluster.name": "x" * 33}, "at most 32"),
    ],
)
def test_a_value_outside_its_choices_is_refused(values, message):
    assert message in get_single_error(run(values))


@pytest.mark.parametrize(
    "values",
    [
        {"cluster.id": 511, "clustermesh.maxConnectedClusters": 511},
        {"cluster.name": "x" * 32},
        {"bpf.monitorAggregation": "Maximum", "bpf.monitorFlags": "SYN fin", "bpf.vlanBypass": [0, 20]},
        {"bpf.ctAnyMax": 1024, "bpf.mapDynamicSizeRatio": 1, "maglev.hashSeed": "AAECAwQFBgcICQoL"},
        {"hubble.export.static": {"enabled": True, "fieldMask": ["source.pod_name", "egress_denied_by"]}},
        {"hubble.export.static": {"enabled": False, "fieldMask": ["src"]}},
        {"encryption.type": "unused", "encryption.enabled": False},
        {"hubble.eventBufferCapacity": 65535},
        {"kubeProxyReplacement": "false"},
    ],
)
def test_the_edges_of_the_choices_pass(values):
    assert run(values) == []


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ({"cilium_encryption_enabled": True, "cilium_tunnel_mode": "geneve"}, "cilium_ipsec_key"),
        ({"cilium_ipsec_enabled": True, "cilium_encryption_type": "wireguard"}, "cilium_ipsec_enabled"),
        ({"cilium_identity_allocation_mode": "etcd"}, "cilium_identity_allocation_mode"),
        ({"cilium_cluster_id": 256}, "cilium_cluster_id"),
        ({"cilium_encryption_enabled": True, "cilium_encryption_type": "tls"}, "cilium_encryption_type"),
        ({"cilium_version": "1.15.9"}, "1.16"),
        ({"cilium_min_version_required": "1.20"}, "cilium_min_version_required"),
        ({"cilium_hubble_event_buffer_capacity": 4096}, "4095"),
        ({"cilium_kube_proxy_replacement": "probe"}, "true"),
        ({"cilium_tunnel_mode": "disabled"}, "cilium_native_routing_cidr"),
    ],
)
def test_kubesprays_own_assertions_hold_for_its_variables(data, name):
    assert name in "\n".join(refused(run(**data)))
