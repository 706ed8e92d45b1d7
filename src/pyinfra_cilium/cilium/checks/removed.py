"""Helm keys that the target chart has dropped, and what took their place."""

from collections.abc import Mapping
from typing import Any

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import get_nested, iter_leaves

# Gone before the oldest chart in the table, or kept only to fail. Empty where nothing replaces the key.
LONG_GONE = {
    "clustermesh.apiserver.tls.ca": "tls.ca",
    "containerRuntime": "",
    "enableCnpStatusUpdates": "",
    "enableK8sEventHandover": "",
    "encryption.interface": "encryption.ipsec.interface",
    "encryption.keyFile": "encryption.ipsec.keyFile",
    "encryption.mountPath": "encryption.ipsec.mountPath",
    "encryption.secretName": "encryption.ipsec.secretName",
    "endpointStatus": "",
    "etcd.managed": "",
    "hostServices": "socketLB",
    "ipam.operator.clusterPoolIPv4PodCIDR": "ipam.operator.clusterPoolIPv4PodCIDRList",
    "ipam.operator.clusterPoolIPv6PodCIDR": "ipam.operator.clusterPoolIPv6PodCIDRList",
    "nativeRoutingCIDR": "ipv4NativeRoutingCIDR",
    "proxy": "envoy",
    "remoteNodeIdentity": "",
    "tunnel": "routingMode and tunnelProtocol",
    # MetalLB's speaker. Chart 1.16 still reads the key, and its pods then wait for a ConfigMap.
    "bgp": "bgpControlPlane.enabled",
}
# The table knows when these went.
REPLACED = {
    "clustermesh.enableMCSAPISupport": "clustermesh.mcsapi.enabled",
    "enableCiliumEndpointSlice": "ciliumEndpointSlice.enabled",
    **{
        f"encryption.strictMode.{key}": f"encryption.strictMode.egress.{key}"
        for key in ("allowRemoteNodeIdentities", "cidr", "enabled")
    },
    "externalIPs": "kubeProxyReplacement",
    "hostPort": "kubeProxyReplacement",
    "l2podAnnouncements.interface": "l2podAnnouncements.interfacePattern",
    "nodePort.enabled": "kubeProxyReplacement",
}
# Switches whose feature is now always on.
ALWAYS_ON = {"enableK8sEndpointSlice", "loadBalancer.experimental", "sessionAffinity"}
ALWAYS_ON |= {"loadBalancer.protocolDifferentiation"}
# The chart fails when these are set, whatever else is.
REFUSED_BY_CHART = {"ciliumEndpointSlice.sliceMode", "enableCiliumEndpointSlice", "endpointStatus"}
# The chart fails on the other keys of LONG_GONE, and on these only while it reads them.
_IGNORED_BY_CHART = {"bgp", "hostServices", "nativeRoutingCIDR", *(key for key in LONG_GONE if "Pool" in key)}


def removed_key(config: Config, path: str, value: Any, where: str) -> Finding | None:
    """A problem where dropping the key loses what it asks for; else a notice. None if it is not removed."""
    earlier = None if path in config.chart.keys else config.chart.earlier(path)
    if not earlier and path not in LONG_GONE:
        return None
    given = dict(iter_leaves(value, (path,))) if isinstance(value, Mapping) else {(path,): value}
    asks = any(_asks_for_something(config, ".".join(map(str, below)), v) for below, v in given.items())
    if path in config.chart.keys and not asks:
        return None

    replacement = LONG_GONE.get(path) or REPLACED.get(path)
    when = f"removed after chart {earlier.last_chart}" if earlier else "obsolete"
    successor = get_nested(config.values, replacement) if replacement else None
    is_equivalent = path in REPLACED or not isinstance(value, str) or value in str(successor)
    moved = successor not in (None, False, "", "false") and is_equivalent
    is_unread = config.is_under_disabled_feature(path)
    covered = moved or is_unread or (path in ALWAYS_ON and all(leaf is True for leaf in given.values()))
    is_read = path in config.chart.keys and not is_unread
    is_rejected = path in LONG_GONE and (path not in _IGNORED_BY_CHART or is_read)
    is_fatal = bool(value) and (path in REFUSED_BY_CHART or (asks and is_rejected))
    if (asks and not covered) or is_fatal:
        advice = f"use {replacement}" if replacement else "delete it"
        return Finding("removed-value", f"{where}: {when}; {advice}", subject=(path, is_fatal))
    return build_notice("ignored-value", f"{where}: {when}, and not needed; delete it")


def _asks_for_something(config: Config, path: str, value: Any) -> bool:
    """Whether the value differs from what the key's last chart did without it."""
    key = config.chart.keys.get(path) or config.chart.earlier(path)
    default = key and key.default
    return value is not None and value != default and bool(value or default)
