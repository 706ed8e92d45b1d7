"""LB-IPAM: pool conflicts, counters, and one address for each LoadBalancer Service."""

import contextlib
import ipaddress
from collections.abc import Iterator
from dataclasses import dataclass

from lab.api import Obj
from lab.sim.objects import conditions, labels, selects

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Block:
    first: Address
    last: Address
    margin: int = 0  # addresses held back at each end, which the operator counts as used

    def __str__(self) -> str:
        return f"{self.first} - {self.last}"

    def __contains__(self, address: Address) -> bool:
        return address.version == self.first.version and int(self.first) <= int(address) <= int(self.last)

    @property
    def size(self) -> int:
        return int(self.last) - int(self.first) + 1


def blocks(pool: Obj) -> list[Block]:
    found = []
    for block in pool["spec"].get("blocks", []):
        with contextlib.suppress(ValueError, KeyError):  # the API server takes what the operator cannot parse
            if "cidr" in block:
                network = ipaddress.ip_network(block["cidr"], strict=False)
                skip = int(pool["spec"].get("allowFirstLastIPs") == "No" and network.num_addresses > 2)
                found.append(Block(network[0], network[-1], skip))
            else:
                start = block["start"]
                found.append(
                    Block(ipaddress.ip_address(start), ipaddress.ip_address(block.get("stop", start)))
                )
    return found


def reconcile(pools: list[Obj], services: list[Obj]) -> Iterator[tuple[Obj, Obj]]:
    """Each Service and pool, with the status that it should have."""
    # The newer pool loses. Timestamps are in seconds; the sort keeps the order of arrival within one.
    pools = sorted(pools, key=lambda pool: pool["metadata"]["creationTimestamp"])
    ranges = {pool["metadata"]["name"]: blocks(pool) for pool in pools}
    conflicts = _conflicts(ranges)
    balancers = [
        service
        for service in services
        if service["spec"].get("type") == "LoadBalancer"
        and service["spec"].get("loadBalancerClass", "io.cilium/").startswith("io.cilium/")
    ]

    def offered(service: Obj, new: bool) -> list[Block]:
        meta = service["metadata"]
        have = labels(service) | {f"io.kubernetes.service.{key}": meta[key] for key in ("name", "namespace")}
        return [
            block
            for pool in pools
            if selects(pool["spec"].get("serviceSelector"), have)
            and not (new and (pool["spec"].get("disabled") or pool["metadata"]["name"] in conflicts))
            for block in ranges[pool["metadata"]["name"]]
            if f"IPv{block.first.version}" in service["spec"]["ipFamilies"]
        ]

    held = {
        service["metadata"]["uid"]: address
        for service in balancers
        for ingress in service["status"].get("loadBalancer", {}).get("ingress", [])
        if "ip" in ingress
        for address in [ipaddress.ip_address(ingress["ip"])]
        if any(address in block for block in offered(service, new=False))
    }
    used = set(held.values())
    for service in balancers if pools else [s for s in balancers if s["status"].get("conditions")]:
        choice = offered(service, new=True)
        mine = held.get(service["metadata"]["uid"]) or next(
            (address for address in _candidates(service, choice) if address not in used), None
        )
        used |= {mine} if mine else set()
        reason = "satisfied" if mine else "out_of_ips" if choice else "no_pool"
        satisfied = conditions(service, {"cilium.io/IPAMRequestSatisfied": (bool(mine), reason, "")})
        ingress = [{"ip": str(mine), "ipMode": "VIP"}] if mine else None
        yield service, {"loadBalancer": {"ingress": ingress}, "conditions": satisfied}
    for pool in pools:
        name = pool["metadata"]["name"]
        total = sum(block.size for block in ranges[name])
        taken = 0 if name in conflicts else sum(any(a in block for block in ranges[name]) for a in used)
        taken += sum(2 * block.margin for block in ranges[name])
        counts = {"IPsTotal": total, "IPsAvailable": total - taken, "IPsUsed": taken}
        wanted = {f"cilium.io/{kind}": ("Unknown", "noreason", str(count)) for kind, count in counts.items()}
        wanted["cilium.io/PoolConflict"] = (
            ("True", "cidr_overlap", conflicts[name]) if name in conflicts else ("False", "resolved", "")
        )
        yield pool, {"conditions": conditions(pool, wanted)}


def _conflicts(ranges: dict[str, list[Block]]) -> dict[str, str]:
    every = [(name, block) for name, own in ranges.items() for block in own]
    return {
        name: f"Pool conflicts since range '{block}' overlaps range '{earlier}' from IP Pool '{other}'"
        for index, (name, block) in enumerate(every)
        for other, earlier in every[:index]
        if block.first in earlier or earlier.first in block
    }


def _candidates(service: Obj, choice: list[Block]) -> Iterator[Address]:
    annotations = service["metadata"].get("annotations", {})
    if asked := annotations.get("lbipam.cilium.io/ips") or service["spec"].get("loadBalancerIP"):
        address = ipaddress.ip_address(asked.split(",")[0])
        return (address for block in choice if address in block)
    return (
        block.first + offset for block in choice for offset in range(block.margin, block.size - block.margin)
    )
