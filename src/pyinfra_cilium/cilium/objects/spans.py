"""Stretches of addresses, and overlaps among many of them in n log n."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from itertools import accumulate
from typing import NamedTuple

from pyinfra_cilium.core.nested_dict import Json

# Both families share one number line, with IPv6 above all of IPv4.
_IPV6 = 2**32


class Span(NamedTuple):
    first: int
    last: int
    text: str
    # Whose addresses these are, as a message names it.
    owner: str

    @property
    def ipv6(self) -> bool:
        return self.first >= _IPV6


def _number(address: IPv4Address | IPv6Address) -> int:
    return int(address) + _IPV6 if address.version == 6 else int(address)


def parse_span(text: str, owner: str = "") -> Span | None:
    """A CIDR, `first-last` or one address. None for anything else, such as a host name."""
    try:
        if "/" in text:
            network = ip_network(text, strict=False)
            first, last = network.network_address, network.broadcast_address
        else:
            start, _, stop = text.partition("-")
            first, last = ip_address(start), ip_address(stop or start)
    except ValueError:
        return None
    if first.version != last.version or int(first) > int(last):
        return None
    return Span(_number(first), _number(last), text, owner)


def get_block_span(block: Json, owner: str = "") -> Span | None:
    ends = dict.fromkeys(filter(None, (block.get("start"), block.get("stop"))))
    return parse_span(block.get("cidr") or "-".join(ends), owner)


def list_pool_spans(pool: Json) -> list[Span]:
    blocks = (pool.get("spec") or {}).get("blocks") or ()
    return [span for block in blocks if (span := get_block_span(block, pool["metadata"]["name"]))]


def _further(a: Span, b: Span) -> Span:
    return b if b.last > a.last else a


class Spans:
    def __init__(self, spans: Iterable[Span | None]) -> None:
        self._sorted = sorted(filter(None, spans))
        # For each span, the one that reaches furthest among it and those before it.
        self._reach: list[Span] = list(accumulate(self._sorted, _further))

    def touching(self, span: Span) -> Span | None:
        """One span that shares an address with `span`, if any does."""
        before = bisect_right(self._sorted, span.last, key=lambda other: other.first)
        return self._reach[before - 1] if before and self._reach[before - 1].last >= span.first else None

    def overlaps(self) -> Iterator[tuple[Span, Span]]:
        """Each span that starts inside an earlier one, after that one."""
        pairs = zip(self._reach, self._sorted[1:], strict=False)
        return ((earlier, span) for earlier, span in pairs if span.first <= earlier.last)


def build_slug(address: str) -> str:
    """An address as part of an object's name."""
    return ip_address(address).exploded.replace(".", "-").replace(":", "-")
