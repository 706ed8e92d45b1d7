"""The fields of Cilium's CRDs, for a first install, when no CRD exists yet to judge an object.

tests/cilium/objects/test_fields.py holds this table to the real CRDs of each minor.
"""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_interface
from typing import Any

from pyinfra_cilium.cilium.objects import kinds
from pyinfra_cilium.cilium.objects.spans import get_block_span
from pyinfra_cilium.core.converters import parse_flag
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.schema import Constrained, Field, Labels, Pattern, parse_string, require_field
from pyinfra_cilium.kube.metadata import LABELS, NAME


def _bare(value: Any) -> tuple[str, IPv4Address | IPv6Address]:
    clean = parse_string(value).strip()
    if "/" in clean or "%" in clean:
        raise ValueError("must be a bare address, without a prefix length or zone")
    try:
        return clean, ip_address(clean)
    except ValueError:
        raise ValueError("is not an IP address") from None


def parse_address(value: Any) -> str:
    return _bare(value)[0]


def parse_router_id(value: Any) -> str:
    clean, parsed = _bare(value)
    if parsed.version != 4:
        raise ValueError("must be an IPv4 address")
    return clean


def parse_cidr(value: Any) -> str:
    clean = parse_string(value).strip()
    try:
        if re.fullmatch(r"[^/%]+/(0|[1-9]\d*)", clean) and ip_interface(clean):
            return clean
    except ValueError:
        pass
    raise ValueError("must be an address with a prefix length, such as 192.0.2.0/24 or 192.0.2.1/32")


def parse_boolean(value: Any) -> str:
    return "Yes" if parse_flag(value) else "No"


def parse_community(value: Any) -> str:
    # YAML reads an unquoted 65000:10 as the base-60 number 3900010, which is a valid community too.
    if not isinstance(value, str):
        raise ValueError('must be in quotes, such as "64512:10": YAML reads that as another number')
    parts = value.split(":")
    most = {1: 2**32, 2: 2**16}.get(len(parts), 0)
    if not all(re.fullmatch("0|[1-9][0-9]{0,9}", part) and int(part) < most for part in parts):
        raise ValueError('must be two numbers up to 65535, such as "64512:10", or one 32-bit number')
    return value


def find_block_fault(block: Json) -> str:
    if set(block) not in ({"cidr"}, {"start"}, {"start", "stop"}):
        return "must have either cidr, or start and an optional stop"
    return (
        ""
        if get_block_span(block)
        else f"{block['start']}-{block['stop']} must rise, within one address family"
    )


def _find_term_fault(term: Json) -> str:
    """The CRDs accept such a term, and Cilium then fails to parse the selector."""
    needs_values = term["operator"] in ("In", "NotIn")
    if needs_values == bool(term.get("values")):
        return ""
    return f"the operator {term['operator']} {'needs' if needs_values else 'takes no'} values"


def _find_instances_fault(instances: list[Json]) -> str:
    return "takes at most 16 instances" if len(instances) > 16 else ""


ASN = range(1, 2**32)
# 0 accepts whatever ASN the peer states.
ANY_ASN = range(2**32)
_PORT = range(1, 2**16)
# The CRD sets no limits on an override's port.
_ANY_PORT = range(2**16)

_TERM = {
    "key": require_field(parse_string),
    "operator": require_field(("In", "NotIn", "Exists", "DoesNotExist")),
    "values": [parse_string],
}
_SELECTOR = {
    "matchLabels": Labels(parse_string, LABELS.value),
    "matchExpressions": [Constrained(_TERM, _find_term_fault)],
}
_WELL_KNOWN = """internet planned-shut accept-own route-filter-translated-v4 route-filter-v4
    route-filter-translated-v6 route-filter-v6 llgr-stale no-llgr blackhole no-export no-advertise
    no-export-subconfed no-peer"""
_ATTRIBUTES = {
    "communities": {
        "standard": [parse_community],
        "wellKnown": [tuple(_WELL_KNOWN.split())],
        "large": [Pattern(r"[0-9]{1,10}(:[0-9]{1,10}){2}", 'three numbers in quotes, such as "64512:1:2"')],
    },
    "localPreference": range(2**32),
}
_SAFIS = """unicast multicast mpls_label encapsulation vpls evpn ls sr_policy mup mpls_vpn mpls_vpn_multicast
    route_target_constraints flowspec_unicast flowspec_vpn key_value"""
_FAMILY = {
    "afi": require_field(("ipv4", "ipv6", "l2vpn", "ls", "opaque")),
    "safi": require_field(tuple(_SAFIS.split())),
}
TIMERS = {
    "connectRetryTimeSeconds": range(1, 2**31),
    "holdTimeSeconds": range(3, 2**16),
    "keepAliveTimeSeconds": range(1, 2**16),
}
_GRACEFUL_RESTART = {"enabled": require_field(parse_flag), "restartTimeSeconds": range(1, 4096)}
_SERVICE_ADDRESSES = [("LoadBalancerIP", "ClusterIP", "ExternalIP")]

_ADVERTISEMENT = {
    "advertisementType": require_field(("PodCIDR", "CiliumPodIPPool", "Service", "Interface")),
    "attributes": _ATTRIBUTES,
    "interface": Field({"name": require_field(parse_string)}, since=(1, 19)),
    "selector": _SELECTOR,
    "service": {
        "addresses": require_field(_SERVICE_ADDRESSES),
        "aggregationLengthIPv4": Field(range(32), since=(1, 18)),
        "aggregationLengthIPv6": Field(range(128), since=(1, 18)),
    },
}
_PEER = {
    "name": require_field(parse_string),
    "peerASN": ANY_ASN,
    "peerAddress": parse_address,
    "autoDiscovery": Field(
        {
            "mode": require_field(("DefaultGateway",)),
            "defaultGateway": {"addressFamily": require_field(("ipv4", "ipv6"))},
        },
        since=(1, 18),
    ),
    "peerConfigRef": {
        "name": require_field(parse_string),
        "group": Field(parse_string, until=(1, 17), harmless=kinds.GROUP),
        "kind": Field(parse_string, until=(1, 17), harmless=kinds.PEER_CONFIG),
    },
}
_INSTANCE = {
    "name": require_field(parse_string),
    "localASN": ASN,
    "localPort": Field(_PORT, since=(1, 18)),
    "peers": [_PEER],
}
_OVERRIDDEN_INSTANCE = {
    "name": require_field(parse_string),
    "localASN": Field(ASN, since=(1, 18)),
    "localPort": _ANY_PORT,
    "routerID": parse_router_id,
    "peers": [{"name": require_field(parse_string), "localAddress": parse_address, "localPort": _ANY_PORT}],
}
_NEIGHBOR = {
    "peerAddress": require_field(parse_cidr),
    "peerASN": require_field(ANY_ASN),
    "peerPort": _PORT,
    "authSecretRef": NAME,
    "eBGPMultihopTTL": range(1, 256),
    **TIMERS,
    "gracefulRestart": _GRACEFUL_RESTART,
    "families": [_FAMILY],
    "advertisedPathAttributes": [
        {
            "selectorType": require_field(("PodCIDR", kinds.POOL, "CiliumPodIPPool")),
            "selector": _SELECTOR,
            **_ATTRIBUTES,
        }
    ],
}
_VIRTUAL_ROUTER = {
    "localASN": require_field(ANY_ASN),
    "exportPodCIDR": parse_flag,
    "podIPPoolSelector": _SELECTOR,
    "serviceSelector": _SELECTOR,
    "serviceAdvertisements": _SERVICE_ADDRESSES,
    "neighbors": require_field([_NEIGHBOR]),
}

SPECS: dict[str, Json] = {
    kinds.POOL: {
        "blocks": [
            Constrained({"cidr": parse_cidr, "start": parse_address, "stop": parse_address}, find_block_fault)
        ],
        "serviceSelector": _SELECTOR,
        "disabled": parse_flag,
        "allowFirstLastIPs": parse_boolean,
    },
    kinds.ADVERTISEMENT: {"advertisements": require_field([_ADVERTISEMENT])},
    kinds.PEER_CONFIG: {
        "authSecretRef": NAME,
        "ebgpMultihop": range(1, 256),
        "families": [{**_FAMILY, "advertisements": _SELECTOR}],
        "gracefulRestart": _GRACEFUL_RESTART,
        "timers": TIMERS,
        "transport": {
            "localPort": Field(_PORT, until=(1, 17)),
            "peerPort": _PORT,
            "sourceInterface": Field(parse_string, since=(1, 19)),
        },
    },
    kinds.OVERRIDE: {"bgpInstances": require_field([_OVERRIDDEN_INSTANCE])},
    kinds.CLUSTER_CONFIG: {
        "nodeSelector": _SELECTOR,
        "bgpInstances": require_field(Constrained([_INSTANCE], _find_instances_fault)),
    },
    kinds.PEERING_POLICY: {"nodeSelector": _SELECTOR, "virtualRouters": require_field([_VIRTUAL_ROUTER])},
    kinds.L2_POLICY: {
        "nodeSelector": _SELECTOR,
        "serviceSelector": _SELECTOR,
        "interfaces": [parse_string],
        "externalIPs": parse_flag,
        "loadBalancerIPs": parse_flag,
    },
}
