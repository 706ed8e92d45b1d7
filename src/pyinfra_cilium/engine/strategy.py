"""The order in which a rolling update takes the nodes, and how many at a time. No I/O."""

import bisect
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyinfra_cilium.core.findings import format_count
from pyinfra_cilium.core.nested_dict import Json, compute_digest, get_nested
from pyinfra_cilium.kube.health import resolve_budget
from pyinfra_cilium.kube.objects import Node

_DEFAULT_SHARE, _MIN_WAVE, _MAX_WAVE = "10%", 2, 50
_TRAIT_LABELS = "kubernetes.io/arch", "topology.kubernetes.io/zone"


@dataclass(frozen=True)
class RolloutStrategy:
    # Every reachable node. The canary, if there is one, is first.
    order: Sequence[str] = ()
    has_canary: bool = False
    max_unavailable: int = sys.maxsize
    pause: bool = False

    @property
    def is_all_at_once(self) -> bool:
        return self == RolloutStrategy(self.order)

    def get_window_size(self, verified_count: int) -> int:
        """Return how many nodes may be updated at once. With a canary, it doubles with each wave."""
        return min(self.max_unavailable, verified_count + 1) if self.has_canary else self.max_unavailable

    def list_wave_sizes(self, node_count: int) -> list[int]:
        """Assumes that all nodes take equally long."""
        sizes, done = [], 0
        while done < node_count:
            sizes.append(min(self.get_window_size(done), node_count - done))
            done += sizes[-1]
        return sizes

    def get_wave_number(self, updated_count: int, node_count: int) -> int:
        """Return the number of the wave that is in progress, counted from 1."""
        ends = list(itertools.accumulate(self.list_wave_sizes(node_count)))
        return min(bisect.bisect_right(ends, updated_count) + 1, len(ends))

    def describe(self) -> str:
        sizes = self.list_wave_sizes(len(self.order))
        if not self.has_canary:
            return "all nodes at once" if len(sizes) == 1 else f"{self.max_unavailable} nodes at a time"
        first = f"{self.order[0]} first"
        if len(sizes) < 2:
            return first
        rest = f"{format_count(len(sizes) - 1, 'wave')} of up to {format_count(max(sizes), 'node')}"
        return f"{first}, then a pause; {rest} in a later run" if self.pause else f"{first}, then {rest}"


def compute_max_unavailable(explicit: str | None, values: Json, node_count: int) -> int:
    own = str(get_nested(values, "updateStrategy.rollingUpdate.maxUnavailable", ""))
    # A value of another form is for the API server to reject.
    if budget := explicit or (own if re.fullmatch(r"[0-9]{1,9}%?", own) else None):
        return resolve_budget(budget, node_count)
    return max(_MIN_WAVE, min(resolve_budget(_DEFAULT_SHARE, node_count), _MAX_WAVE))


def order_nodes(nodes: Iterable[Node], canary: str | None) -> list[str]:
    """Return the canary, a node of each other kernel, architecture and zone, the rest, and the control plane.

    The rest are shuffled deterministically, since neighbouring names often share a rack.
    """
    early: list[str] = []
    late: list[str] = []
    seen: set[tuple[str, str | None]] = set()
    for node in sorted(nodes, key=lambda n: (n.name != canary, n.is_control_plane, compute_digest(n.name))):
        traits = {("kernel", node.kernel), *((label, node.labels.get(label)) for label in _TRAIT_LABELS)}
        (late if traits <= seen else early).append(node.name)
        seen |= traits
    return early + late
