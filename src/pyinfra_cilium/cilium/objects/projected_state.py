"""The objects that a cluster will hold after a run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pyinfra_cilium.cilium.objects.kinds import GROUP, OWNER
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.pruning import get_owner


def _group_by_kind(objects: dict[Ref, Json]) -> dict[str, dict[str, Json]]:
    grouped: dict[str, dict[str, Json]] = defaultdict(dict)
    for ref, obj in objects.items():
        if ref.group == GROUP:
            grouped[ref.kind][ref.name] = obj
    return grouped


@dataclass(frozen=True)
class Incomplete(Manifests):
    """What is left when some objects were refused. The run stops, but the checks still read it."""

    refused_kinds: frozenset[str] = frozenset()


class ProjectedState:
    """The methods give the objects of one of Cilium's cluster-scoped kinds, by name."""

    def __init__(self, manifests: Manifests, observed: Observed) -> None:
        wanted = {Ref.of(obj): obj for obj in manifests.objects}
        staying = {
            ref: obj
            for ref, obj in observed.objects.items()
            if get_owner(obj) != OWNER and ref not in manifests.replaces
        }
        self._refused_kinds = manifests.refused_kinds if isinstance(manifests, Incomplete) else frozenset()
        self.objects = staying | wanted
        self._wanted, self._live, self._after = map(_group_by_kind, (wanted, observed.objects, self.objects))

    def knows(self, *kinds: str) -> bool:
        """False if an object of these kinds was refused: its absence is then no second mistake."""
        return self._refused_kinds.isdisjoint(kinds)

    def wanted(self, kind: str) -> dict[str, Json]:
        return self._wanted[kind]

    def live(self, kind: str) -> dict[str, Json]:
        return self._live[kind]

    def after(self, kind: str) -> dict[str, Json]:
        """Those that the inventory asks for, and those of others, which stay."""
        return self._after[kind]


def list_peers(obj: Json | None, part: str = "spec") -> Iterator[tuple[Json, Json]]:
    """Each instance and peer of a cluster config, an override or a node config."""
    for instance in get_nested(obj, (part, "bgpInstances"), ()):
        for peer in instance.get("peers") or ():
            yield instance, peer


def list_neighbors(policy: Json) -> Iterator[Json]:
    for router in get_nested(policy, "spec.virtualRouters", ()):
        yield from router["neighbors"]


def list_auth_secret_names(obj: Json) -> set[str]:
    """Of a peer config or a peering policy."""
    return {
        holder["authSecretRef"] for holder in (obj["spec"], *list_neighbors(obj)) if "authSecretRef" in holder
    }
