"""Addresses and ranges of both families, and `host:port`."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from urllib.parse import urlsplit

Network = IPv4Network | IPv6Network
# What the name of a setting ends with, for each family.
SUFFIX = {4: "", 6: "_ipv6"}


def parse_networks(texts: Iterable[object], family: int | None = None) -> list[Network]:
    """Those that are ranges or addresses. Host bits are dropped, as Cilium drops them."""
    found = []
    for text in texts:
        if isinstance(text, str):
            with suppress(ValueError):
                found.append(ip_network(text, strict=False))
    return [network for network in found if family in (None, network.version)]


def is_overlapping(one: Network, other: Network) -> bool:
    return one.version == other.version and one.overlaps(other)


def covers(outer: Network, inner: Network) -> bool:
    return is_overlapping(outer, inner) and outer.prefixlen <= inner.prefixlen


def split_words(value: object) -> list[str]:
    """The chart takes ranges as a list, or as one string with spaces."""
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items if item is not None for word in str(item).split()]


def split_endpoint(address: str) -> tuple[str, int]:
    """The host and port of a URL, `host:port` or bare host."""
    scheme, _, rest = address.rpartition("://")
    if rest.count(":") > 1 and "[" not in rest:
        return str(ipaddress.IPv6Address(rest)), 6443
    url = urlsplit(f"//{rest}")
    if not re.fullmatch(r"[\w.:-]+", url.hostname or "", re.ASCII):
        raise ValueError("no host")
    return url.hostname or "", url.port or (443 if scheme else 6443)


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def get_endpoint_host(address: str) -> str:
    """The host of a URL or of `host:port`."""
    host, _ = split_endpoint(address)
    return host


def get_family(cidr: str) -> int:
    """4 or 6, for an address or a range."""
    return 6 if ":" in cidr else 4
