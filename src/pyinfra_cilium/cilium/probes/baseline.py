"""What worked before a change, and the part of it that applies during a rolling update."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import msgspec

from pyinfra_cilium.cilium.probes import paths
from pyinfra_cilium.cilium.probes.external import Address
from pyinfra_cilium.cilium.probes.paths import ProbeKey
from pyinfra_cilium.core.nested_dict import Json

# The key in the journal for each stored field. The names of the paths are stored too.
_STORED_KEYS = {
    "nodes": "nodes",
    "working": "working",
    "degraded": "degraded",
    "peers": "peers",
    "addresses": "addresses",
    "announcers": "announcers",
    "ready_pods": "ready_pods",
    "dead_nodes": "dead_nodes",
}


@dataclass(frozen=True)
class Baseline:
    """What worked before a change."""

    # The nodes that pods are started on.
    nodes: list[str]
    # The paths that must work. None before a first install, after which the pod network must work.
    working: list[ProbeKey] | None = None
    # By node: the agent's modules that were degraded already, and the peers that had a session.
    degraded: dict[str, list[str]] = field(default_factory=dict)
    peers: dict[str, list[str]] = field(default_factory=dict)
    addresses: dict[str, Address] = field(default_factory=dict)
    announcers: list[str] = field(default_factory=list)
    ready_pods: list[str] = field(default_factory=list)
    dead_nodes: list[str] = field(default_factory=list)
    # Some agents are being replaced. Only nodes whose agent runs are judged then.
    is_mid_rollout: bool = False
    # The nodes whose own traffic the change can have affected so far. None means all.
    affected_nodes: frozenset[str] | None = None
    has_new_policies: bool = False

    @classmethod
    def decode(cls, stored: Json) -> "Baseline":
        return msgspec.convert({name: stored[key] for name, key in _STORED_KEYS.items()}, cls)

    def encode(self) -> Json:
        return {key: msgspec.to_builtins(getattr(self, name)) for name, key in _STORED_KEYS.items()}

    def add_nodes(self, nodes: list[str]) -> "Baseline":
        """Expect of `nodes`, which were not measured, what worked on every node that was."""
        working = set(self.working or ())
        # A new node may be unknown to its BGP peers.
        names = [
            n
            for n in paths.BY_NODE
            if n != paths.BGP and all(ProbeKey(n, node) in working for node in self.nodes)
        ]
        degraded = sorted(set().union(*self.degraded.values()))
        return replace(
            self,
            nodes=[*nodes, *self.nodes],
            working=self.working
            and [*self.working, *(ProbeKey(name, node) for name in names for node in nodes)],
            degraded=self.degraded | dict.fromkeys(nodes, degraded),
        )

    def restrict_to_ring(self, ring: list[str], done: Collection[str]) -> "Baseline":
        """What must work in the middle of a rollout, with pods on `ring` and new agents on the nodes in
        `done`.

        Large UDP is left for the end, since it may fail between nodes that have different MTUs.
        """
        judged, left_out = {*ring, *done}, {paths.DATAGRAM}
        if ring != self.nodes and not set(ring) <= set(self.list_healthy_nodes()):
            # A node that could not be reached before would now be blamed on its new neighbour.
            left_out |= {paths.POD, paths.POD6, paths.FULL_SIZE}
        working = [
            path
            for path in self.working or ()
            if path.name not in left_out and (path.name not in paths.BY_NODE or path.place in judged)
        ]
        return replace(self, nodes=ring, working=working, is_mid_rollout=True)

    def running_pods(self) -> set[str]:
        """Those that took a connection before the change.

        They are tried only while agents are replaced. Later, a new policy may rightly keep the probe out.
        """
        if not self.is_mid_rollout:
            return set()
        return {path.place for path in self.working or () if path.name == paths.RUNNING_POD}

    def exclude_probes(self, names: Collection[str]) -> "Baseline":
        return replace(
            self, working=self.working and [path for path in self.working if path.name not in names]
        )

    def require_pod_network(self) -> "Baseline":
        """The pod network must work on each node, whether it did before or not."""
        needed = [ProbeKey(name, node) for name in paths.POD_NETWORK for node in self.nodes]
        return replace(self, working=[*(self.working or ()), *needed])

    def list_healthy_nodes(self) -> list[str]:
        """Those that reached the next node's pod, and were reached from the node before."""
        working = set(self.working or ())
        before = dict(zip(self.nodes, [*self.nodes[-1:], *self.nodes[:-1]], strict=True))
        return [n for n in self.nodes if {ProbeKey(paths.POD, n), ProbeKey(paths.POD, before[n])} <= working]
