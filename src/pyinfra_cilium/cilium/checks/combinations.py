"""Values that are wrong together: the chart refuses them, the agent exits on them, or they do nothing.

The agent's rules are those of its own start-up validation, for the minors that have each.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pyinfra_cilium.cilium.checks.config import Config, is_guess
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.addresses import parse_networks, split_words
from pyinfra_cilium.core.findings import Finding, build_notice


class Rule(NamedTuple):
    applies: Callable[[Config], object]
    finding: Finding
    # The first and the last minor of Cilium 1.
    since: int = 0
    until: int = 999


def _build_crash_rule(message: str) -> Finding:
    return Finding("combination", f"the agent would exit: {message}")


def _build_chart_rule(message: str) -> Finding:
    return Finding("combination", f"the chart refuses this: {message}")


def _build_no_effect_rule(feature: str) -> Finding:
    return Finding("needs-replacement", f"{feature} does nothing without {REPLACEMENT}", subject=feature)


def _require(
    path: str, needed: str, describe: Callable[[str], Finding] = _build_crash_rule, since: int = 0
) -> Rule:
    return Rule(lambda c: c.on(path) and not c.on(needed), describe(f"{path} needs {needed}"), since)


def _exclude(path: str, other: str, describe: Callable[[str], Finding] = _build_crash_rule) -> Rule:
    return Rule(lambda c: c.on(path, other), describe(f"{path} excludes {other}; unset one"))


def _lacks_native_cidr(config: Config, family: int) -> bool:
    ipam = config.text("ipam.mode")
    found_by_agent = family == 4 and ipam in ("eni", "alibabacloud")
    from_pool = ipam == "cluster-pool" and config.on("nativeRoutingCIDRFromClusterPool")
    given = config.on(f"ipv{family}NativeRoutingCIDR") or config.on("ipMasqAgent.enabled")
    return not config.tunnel and config.masquerades(family) and not (given or found_by_agent or from_pool)


def _lacks_strict_cidr(config: Config, parent: str) -> bool:
    cidr = config.text(f"{parent}.cidr")
    return config.on(f"{parent}.enabled") and not ("/" in cidr and parse_networks([cidr], 4))


def _has_invalid_port_range(config: Config) -> bool:
    ports = [int(port) for port in re.findall("[0-9]{1,9}", config.text("nodePort.range"))]
    return bool(ports) and not (len(ports) == 2 and ports[0] < ports[1] < 2**16)


def _has_oversized_nat_map(config: Config) -> bool:
    nat, tcp, other = (config.number(f"bpf.{name}Max") or 0 for name in ("nat", "ctTcp", "ctAny"))
    return nat != 2**19 and nat > (tcp or 2**19) + (other or 2**18)


def _has_incomplete_vtep(config: Config) -> bool:
    counts = {len(split_words(config.get(f"vtep.{name}"))) for name in ("endpoint", "cidr", "mac")}
    return config.on("vtep.enabled") and (len(counts) > 1 or 0 in counts)


def _has_local_router(config: Config) -> bool:
    return any(config.options.get(f"local-router-ipv{family}") for family in (4, 6))


def _lacks_iptables(config: Config) -> bool:
    return config.options.get("install-iptables-rules") == "false"


def _has_dsr_annotation(config: Config) -> bool:
    is_exempt = config.minor >= (1, 20) and config.dispatch == "ipip"
    return config.on("bpf.lbModeAnnotation") and config.node_port and not is_exempt


def _needs_l7_proxy(config: Config) -> bool:
    envoy_balances = config.text("loadBalancer.l7.backend") == "envoy"
    return envoy_balances or config.on("ingressController.enabled") or config.on("gatewayAPI.enabled")


_GC_INTERVAL, _ZERO = "operator.endpointGCInterval", re.compile("0[0hms]*$")
_STRICT_INGRESS = "encryption.strictMode.ingress.enabled"
_LEAST_IPV4_MTU, _LEAST_IPV6_MTU, _WIREGUARD_BYTES = 576, 1280, 80
REPLACEMENT = "cilium_kube_proxy_replacement: true"
NATIVE = "native routing (cilium_tunnel_mode: disabled)"
BPF_MASQUERADE = "cilium_enable_bpf_masquerade: true"
HOST_ROUTING = f"eBPF host routing: {REPLACEMENT}, {BPF_MASQUERADE} and no legacy routing"

RULES = (
    Rule(lambda c: not c.families, _build_crash_rule("ipv4.enabled and ipv6.enabled are both false")),
    Rule(
        lambda c: c.tunnel and c.on("autoDirectNodeRoutes"),
        _build_crash_rule(f"autoDirectNodeRoutes (cilium_auto_direct_node_routes) needs {NATIVE}"),
    ),
    *(
        Rule(
            partial(_lacks_native_cidr, family=family),
            Finding(
                "native-cidr",
                f"native routing with IPv{family} masquerading needs ipv{family}NativeRoutingCIDR: "
                f"set {setting} to a range that holds the pods",
                subject=family,
            ),
        )
        for family, setting in ((4, "cilium_native_routing_cidr"), (6, "cilium_native_routing_cidr_ipv6"))
    ),
    Rule(
        lambda c: c.dsr and c.tunnel and not (c.tunnel == c.dispatch == "geneve"),
        _build_crash_rule(
            f"loadBalancer.mode dsr or hybrid needs {NATIVE}, or tunnelProtocol and "
            "loadBalancer.dsrDispatch both geneve, never vxlan; or use mode snat"
        ),
    ),
    Rule(
        lambda c: c.dsr and not c.tunnel and c.dispatch == "geneve" and c.text("tunnelProtocol") != "geneve",
        _build_crash_rule(
            "loadBalancer.dsrDispatch geneve needs tunnelProtocol: geneve, with native routing too"
        ),
    ),
    Rule(
        lambda c: c.on("bpf.masquerade") and c.masquerade and not c.node_port,
        _build_crash_rule(f"bpf.masquerade needs {REPLACEMENT} before Cilium 1.19"),
        until=18,
    ),
    Rule(
        lambda c: c.on("bpf.masquerade") and not c.masquerade,
        _build_crash_rule("bpf.masquerade needs enableIPv4Masquerade or enableIPv6Masquerade"),
    ),
    Rule(
        lambda c: c.on("bpf.masquerade", "egressMasqueradeInterfaces"),
        _build_crash_rule("bpf.masquerade takes its links from devices, not from egressMasqueradeInterfaces"),
    ),
    _exclude("bpf.masquerade", "enableMasqueradeRouteSource"),
    Rule(
        lambda c: c.on("ipMasqAgent.enabled") and not c.on("bpf.masquerade"),
        _build_crash_rule(f"ipMasqAgent.enabled (cilium_ip_masq_agent_enable) needs {BPF_MASQUERADE}"),
    ),
    Rule(
        lambda c: c.on("egressGateway.enabled") and not (c.on("bpf.masquerade") and c.masquerades(4)),
        _build_crash_rule(f"egressGateway.enabled needs IPv4 masquerading and {BPF_MASQUERADE}"),
    ),
    Rule(
        lambda c: (
            c.on("egressGateway.enabled")
            and (c.text("identityAllocationMode") != "crd" or c.on("ciliumEndpointSlice.enabled"))
        ),
        _build_crash_rule(
            "egressGateway.enabled needs identityAllocationMode: crd and no ciliumEndpointSlice"
        ),
    ),
    Rule(
        lambda c: c.encryption == "ipsec" and c.on("hostFirewall.enabled"),
        _build_crash_rule(
            "IPsec excludes hostFirewall.enabled; use WireGuard, or turn the host firewall off"
        ),
    ),
    Rule(
        lambda c: (
            c.encryption == "ipsec"
            and c.on("l7Proxy")
            and not c.on("dnsProxy.enableTransparentMode")
            and "dnsproxy-insecure-skip-transparent-mode-check" not in c.options
        ),
        _build_crash_rule("IPsec needs dnsProxy.enableTransparentMode: true, or l7Proxy: false"),
    ),
    Rule(
        lambda c: c.text("ipam.mode") == "multi-pool" and (c.tunnel or c.encryption == "ipsec"),
        _build_crash_rule(f"ipam.mode multi-pool needs {NATIVE} and no IPsec before Cilium 1.18"),
        until=17,
    ),
    Rule(
        lambda c: c.text("ipam.mode") == "eni" and c.tunnel,
        _build_crash_rule(f"ipam.mode eni needs {NATIVE}"),
    ),
    Rule(
        lambda c: c.text("ipam.mode") == "eni" and 6 in c.families,
        _build_crash_rule("ipam.mode eni needs ipv6.enabled: false"),
        until=19,
    ),
    Rule(
        lambda c: (
            c.on("installNoConntrackIptablesRules")
            and (c.tunnel or not c.node_port or (c.masquerade and not c.on("bpf.masquerade")))
        ),
        _build_crash_rule(
            f"installNoConntrackIptablesRules needs {NATIVE}, {REPLACEMENT} and {BPF_MASQUERADE}"
        ),
    ),
    Rule(
        lambda c: c.bbr and not c.bpf_host_routing and not c.on("bandwidthManager.bbrHostNamespaceOnly"),
        _build_crash_rule(f"bandwidthManager.bbr needs {HOST_ROUTING}"),
    ),
    Rule(lambda c: c.big_tcp and c.tunnel, _build_crash_rule(f"BIG TCP needs {NATIVE}"), until=18),
    Rule(lambda c: c.big_tcp and c.encryption == "ipsec", _build_crash_rule("BIG TCP excludes IPsec")),
    Rule(lambda c: c.big_tcp and not c.bpf_host_routing, _build_crash_rule(f"BIG TCP needs {HOST_ROUTING}")),
    Rule(
        lambda c: c.netkit and not c.bpf_host_routing,
        _build_crash_rule(f"netkit needs {HOST_ROUTING}"),
        since=20,
    ),
    Rule(
        lambda c: c.netkit and c.on("bpf.tproxy"),
        _build_chart_rule("netkit needs bpf.tproxy: false"),
        since=19,
    ),
    Rule(
        lambda c: c.netkit and c.on("bpf.tproxy"),
        Finding("combination", "netkit drops the traffic of L7 proxies; unset bpf.tproxy", subject="tproxy"),
        until=18,
    ),
    Rule(
        lambda c: c.dsr and c.dispatch == "ipip" and c.text("bpf.datapathMode") != "lb-only",
        _build_crash_rule(
            "loadBalancer.dsrDispatch ipip needs Cilium 1.18 with XDP acceleration, or 1.19; use opt or "
            "geneve"
        ),
        until=17,
    ),
    Rule(
        lambda c: c.dsr and c.dispatch == "ipip" and not c.xdp,
        _build_crash_rule("loadBalancer.dsrDispatch ipip needs loadBalancer.acceleration before Cilium 1.19"),
        since=18,
        until=18,
    ),
    Rule(
        lambda c: c.tunnel and c.families == [6],
        _build_crash_rule(f"a cluster without IPv4 needs {NATIVE} before Cilium 1.18"),
        until=17,
    ),
    Rule(
        lambda c: (c.tunnel or c.minor >= (1, 20)) and c.families and c.get(f"{c.underlay}.enabled") is False,
        Finding("combination", "the tunnel needs an underlayProtocol of an address family that is on"),
        since=18,
    ),
    Rule(
        lambda c: c.tunnel and c.underlay == "ipv6" and c.encryption == "wireguard",
        _build_crash_rule("WireGuard needs an IPv4 underlay before Cilium 1.19"),
        since=18,
        until=18,
    ),
    Rule(
        lambda c: 0 < (c.number("MTU") or 0) < _LEAST_IPV4_MTU,
        build_notice(
            "mtu", f"MTU is below {_LEAST_IPV4_MTU}, the minimum that IPv4 hosts expect; 1500 is usual"
        ),
    ),
    Rule(
        lambda c: 6 in c.families and 0 < (c.number("MTU") or 0) < _LEAST_IPV6_MTU,
        Finding("mtu", f"MTU is below {_LEAST_IPV6_MTU}, so pods' links get no IPv6", subject="ipv6"),
    ),
    Rule(
        lambda c: (
            6 in c.families
            and c.encryption == "wireguard"
            and _LEAST_IPV6_MTU <= (c.number("MTU") or 0) < _LEAST_IPV6_MTU + _WIREGUARD_BYTES
        ),
        Finding(
            "mtu",
            f"MTU must be {_LEAST_IPV6_MTU + _WIREGUARD_BYTES} or more, or WireGuard's link drops all IPv6",
            subject="wireguard",
        ),
        until=19,
    ),
    Rule(
        lambda c: (
            c.on("hubble.ui.enabled")
            and not (c.on("hubble.relay.enabled") or c.on("hubble.ui.standalone.enabled"))
        ),
        _build_chart_rule("hubble.ui.enabled needs hubble.relay.enabled (cilium_enable_hubble: true)"),
    ),
    _require("hubble.relay.enabled", "hubble.enabled", _build_chart_rule),
    Rule(
        lambda c: _needs_l7_proxy(c) and not c.on("l7Proxy"),
        _build_chart_rule("Ingress, Gateway API and the Envoy load balancer need l7Proxy: true"),
    ),
    _require("authentication.mutual.spire.enabled", "authentication.enabled", _build_chart_rule),
    _exclude("ciliumEndpointSlice.enabled", "disableEndpointCRD", _build_chart_rule),
    Rule(
        lambda c: c.on("k8sServiceHost", "k8sServiceHostRef.name", "k8sServiceHostRef.key"),
        _build_chart_rule("set k8sServiceHost or k8sServiceHostRef, not both"),
    ),
    Rule(
        lambda c: c.text("ipam.mode") == "eni" and not c.on("eni.enabled"),
        _build_chart_rule("ipam.mode eni needs eni.enabled: true"),
        since=20,
    ),
    _require("directRoutingSkipUnreachable", "autoDirectNodeRoutes"),
    _require("bpf.events.default.rateLimit", "bpf.events.default.burstLimit"),
    _require("bpf.events.default.burstLimit", "bpf.events.default.rateLimit"),
    _require("installNoConntrackIptablesRules", "ipv4.enabled"),
    *(_require("nat46x64Gateway.enabled", f"ipv{family}.enabled") for family in (4, 6)),
    _require("l2podAnnouncements.enabled", "l2podAnnouncements.interfacePattern", since=19),
    Rule(
        _has_oversized_nat_map, _build_crash_rule("bpf.natMax must not exceed bpf.ctTcpMax plus bpf.ctAnyMax")
    ),
    Rule(_has_invalid_port_range, _build_crash_rule("nodePort.range needs two ports in ascending order")),
    Rule(
        _has_incomplete_vtep,
        _build_crash_rule("vtep.enabled needs equally many of vtep.endpoint, cidr and mac"),
    ),
    Rule(
        lambda c: _has_local_router(c) and c.tunnel,
        _build_crash_rule(f"a local-router address needs {NATIVE}"),
    ),
    Rule(
        lambda c: _has_local_router(c) and c.encryption == "ipsec",
        _build_crash_rule("local-router excludes IPsec"),
    ),
    Rule(
        lambda c: (
            c.text("ipam.mode") == "delegated-plugin"
            and (not _has_local_router(c) or c.on("endpointHealthChecking.enabled") or _needs_l7_proxy(c))
        ),
        _build_crash_rule(
            "delegated-plugin needs local-router-ipv4, and no endpointHealthChecking, Ingress or Gateway"
        ),
    ),
    Rule(
        lambda c: _lacks_iptables(c) and c.on("l7Proxy") and not (c.minor >= (1, 20) and c.on("bpf.tproxy")),
        _build_crash_rule("install-iptables-rules=false needs l7Proxy: false"),
    ),
    Rule(
        lambda c: _lacks_iptables(c) and (c.replaces_kube_proxy or c.on("bpf.masquerade")),
        _build_crash_rule("kube-proxy replacement and bpf.masquerade need install-iptables-rules=true"),
        since=20,
    ),
    Rule(
        lambda c: c.options.get("enable-remote-node-masquerade") == "true" and not c.on("bpf.masquerade"),
        _build_crash_rule(f"enable-remote-node-masquerade needs {BPF_MASQUERADE}"),
        since=19,
    ),
    Rule(
        lambda c: c.text("ipam.mode") == "multi-pool" and c.encryption == "ipsec" and not c.tunnel,
        _build_crash_rule("ipam.mode multi-pool with IPsec needs routingMode: tunnel"),
        since=18,
        until=18,
    ),
    Rule(
        lambda c: c.on("bpf.lbModeAnnotation") and c.text("loadBalancer.mode") == "hybrid",
        _build_crash_rule("bpf.lbModeAnnotation needs loadBalancer.mode snat or dsr"),
        since=18,
    ),
    Rule(
        lambda c: _has_dsr_annotation(c) and c.tunnel == "vxlan",
        _build_crash_rule(
            f"bpf.lbModeAnnotation needs {NATIVE}; from 1.20, dsrDispatch: ipip also allows vxlan"
        ),
        since=18,
    ),
    Rule(
        lambda c: c.node_port and c.xdp and c.tunnel and c.underlay == "ipv6",
        _build_crash_rule("loadBalancer.acceleration needs underlayProtocol: ipv4"),
    ),
    Rule(
        lambda c: c.on("egressGateway.enabled") and c.underlay == "ipv6",
        _build_crash_rule("egressGateway.enabled needs underlayProtocol: ipv4"),
    ),
    *(
        Rule(
            partial(_lacks_strict_cidr, parent=key),
            _build_crash_rule(f"{key}.enabled needs an IPv4 range in {key}.cidr"),
        )
        for key in ("encryption.strictMode", "encryption.strictMode.egress")
    ),
    Rule(
        lambda c: c.on(_STRICT_INGRESS) and c.encryption == "ipsec",
        _build_crash_rule("strict ingress needs WireGuard"),
    ),
    Rule(
        lambda c: c.on(_STRICT_INGRESS) and (not c.tunnel or c.get("enableIdentityMark") is False),
        _build_crash_rule(
            f"{_STRICT_INGRESS} needs routingMode: tunnel and enableIdentityMark before Cilium 1.20"
        ),
        until=19,
    ),
    Rule(
        lambda c: c.on("bandwidthManager.enabled", "bandwidthManager.bbrHostNamespaceOnly") and not c.bbr,
        _build_crash_rule("bandwidthManager.bbrHostNamespaceOnly needs bandwidthManager.bbr: true"),
    ),
    Rule(
        lambda c: c.big_tcp and c.dispatch == "ipip",
        _build_crash_rule("BIG TCP excludes dsrDispatch ipip"),
        since=19,
    ),
    Rule(
        lambda c: c.big_tcp and (c.tunnel or c.dispatch == "geneve") and c.get("enableTunnelBIGTCP") is False,
        _build_crash_rule("BIG TCP with a tunnel needs enableTunnelBIGTCP: true, and kernel support"),
    ),
    Rule(
        lambda c: c.on("hubble.enabled", "hubble.metrics.enabled", "hubble.metrics.dynamic.enabled"),
        _build_crash_rule("hubble.metrics.dynamic.enabled needs an empty hubble.metrics.enabled"),
        since=18,
    ),
    Rule(
        lambda c: c.text("identityAllocationMode") != "kvstore" and _ZERO.match(c.text(_GC_INTERVAL)),
        Finding("combination", f"the operator would exit: {_GC_INTERVAL} must be above 0"),
    ),
    Rule(
        lambda c: c.on("bandwidthManager.enabled") and c.encryption == "ipsec",
        Finding("combination", "IPsec disables bandwidthManager.enabled; use WireGuard", subject="bandwidth"),
    ),
    Rule(
        lambda c: c.xdp and c.encryption == "wireguard" and c.on("encryption.nodeEncryption"),
        build_notice("no-effect", "encryption.nodeEncryption omits what loadBalancer.acceleration forwards"),
    ),
    Rule(
        lambda c: c.on("l2announcements.enabled") and not c.node_port,
        _build_no_effect_rule("l2announcements.enabled"),
    ),
    Rule(
        lambda c: c.on("ingressController.enabled") and not c.node_port,
        _build_no_effect_rule("ingressController.enabled"),
    ),
    Rule(
        lambda c: c.on("gatewayAPI.enabled") and not c.node_port, _build_no_effect_rule("gatewayAPI.enabled")
    ),
    Rule(
        lambda c: c.text("loadBalancer.mode") in ("dsr", "hybrid") and not c.node_port,
        build_notice("no-effect", f"loadBalancer.mode has no effect without {REPLACEMENT}"),
    ),
    _require("bandwidthManager.bbr", "bandwidthManager.enabled", partial(build_notice, "no-effect")),
)


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    outcomes = [Config(desired)]
    if is_guess(desired, observed, "kubeProxyReplacement", desired.settings.kube_proxy_replacement):
        # It will be on if the cluster comes without kube-proxy, so only what is wrong either way is certain.
        outcomes.append(Config(replace(desired, values=desired.values | {"kubeProxyReplacement": True})))
    for rule in RULES:
        if rule.since <= outcomes[0].minor[1] <= rule.until and all(map(rule.applies, outcomes)):
            yield rule.finding
