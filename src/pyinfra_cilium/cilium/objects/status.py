"""What the operator and the agents report about live objects."""

from collections.abc import Iterable
from typing import NamedTuple

from pyinfra_cilium.cilium.objects.kinds import (
    CLUSTER_CONFIG,
    GROUP,
    L2_POLICY,
    NODE_CONFIG,
    PEER_CONFIG,
    POOL,
)
from pyinfra_cilium.cilium.objects.projected_state import list_peers
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.kube.objects import Ref

# The conditions that mean a fault when they are True.
_FAULTS = {
    POOL: ("cilium.io/PoolConflict",),
    CLUSTER_CONFIG: (
        "cilium.io/NoMatchingNode",
        "cilium.io/MissingPeerConfigs",
        "cilium.io/ConflictingClusterConfig",
    ),
    PEER_CONFIG: ("cilium.io/MissingAuthSecret",),
    NODE_CONFIG: ("cilium.io/BGPReconcileError",),
    L2_POLICY: (
        "io.cilium/bad-service-selector",
        "io.cilium/bad-node-selector",
        "io.cilium/bad-interface-regex",
    ),
}
_TOTAL = "cilium.io/IPsTotal"
_BGP_CONDITIONS_SINCE = (1, 17)


class ConditionResult(NamedTuple):
    ref: Ref
    message: str
    # False: the operator has not judged this generation yet.
    settled: bool
    # Such as NoMatchingNode. Empty while unsettled.
    condition: str = ""


class Session(NamedTuple):
    node: str
    peer_address: str
    # None where the config takes any ASN and the peer has not stated one.
    peer_asn: int | None
    state: str
    established: bool
    # When it was established, as the agent writes it.
    since: str = ""


class PoolUse(NamedTuple):
    name: str
    # None until the operator has counted.
    total: int | None
    used: int | None


def reports_bgp(values: Json) -> bool:
    """Whether the release writes BGP conditions and session states at all."""
    return bool(get_nested(values, "bgpControlPlane.statusReport.enabled", True))


def _list_conditions(obj: Json) -> list[Json]:
    return list(get_nested(obj, "status.conditions", ()))


def evaluate_conditions(objects: Iterable[Json], version: str, values: Json) -> list[ConditionResult]:
    """Each fault that live objects report, and each object yet to be judged. Empty when all is well."""
    always_judged = {POOL} if get_nested(values, "enableLBIPAM", True) else set()
    if reports_bgp(values) and get_minor(version) >= _BGP_CONDITIONS_SINCE:
        always_judged |= {CLUSTER_CONFIG, PEER_CONFIG}
    found = []
    for obj in objects:
        ref, generation = Ref.of(obj), get_nested(obj, "metadata.generation")
        if ref.group != GROUP:
            continue
        current = [c for c in _list_conditions(obj) if c.get("observedGeneration", generation) == generation]
        # A new pool is first marked free of conflicts, then checked for them, and counted last.
        judged = [c for c in current if ref.kind != POOL or c["type"] == _TOTAL or c["status"] == "True"]
        if ref.kind in always_judged and not judged:
            found.append(ConditionResult(ref, "the operator has not reported on it yet", settled=False))
            continue
        # An edit renews a pool's counters, while PoolConflict keeps the generation at which it was set.
        for condition in _list_conditions(obj) if ref.kind == POOL else current:
            if condition["status"] == "True" and condition["type"] in _FAULTS.get(ref.kind, ()):
                name = condition["type"].rpartition("/")[2]
                found.append(
                    ConditionResult(ref, f"{name}: {condition.get('message', '')}".rstrip(": "), True, name)
                )
    return found


def _list_peers(node_config: Json, part: str) -> dict[tuple[str, str], Json]:
    return {(instance["name"], peer["name"]): peer for instance, peer in list_peers(node_config, part)}


def list_sessions(node_configs: Iterable[Json]) -> list[Session]:
    """A row for each peer that a CiliumBGPNodeConfig asks for."""
    rows = []
    for config in node_configs:
        reported = _list_peers(config, "status")
        for key, peer in _list_peers(config, "spec").items():
            status = reported.get(key, {})
            address = peer.get("peerAddress") or status.get("peerAddress") or "(default gateway)"
            asn = peer.get("peerASN") or status.get("peerASN") or None
            # After an edit, the status still describes the former peer of that name.
            stale = status.get("peerAddress") != address or (status.get("peerASN") or asn) != asn
            state = "not reported" if stale else status.get("peeringState") or "not reported"
            node, since = config["metadata"]["name"], get_nested(status, "establishedTime", "")
            rows.append(Session(node, address, asn, state, state == "established", since))
    return rows


def get_pool_usage(pools: Iterable[Json]) -> list[PoolUse]:
    rows = []
    for pool in pools:
        counts = {
            c["type"]: int(c["message"]) for c in _list_conditions(pool) if c.get("message", "").isdecimal()
        }
        total, used = counts.get(_TOTAL), counts.get("cilium.io/IPsUsed")
        rows.append(PoolUse(pool["metadata"]["name"], total, used))
    return rows
