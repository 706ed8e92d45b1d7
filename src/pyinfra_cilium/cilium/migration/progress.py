"""What a migration stores until it ends: the old CNI, and the marks on each node."""

from collections.abc import Iterable

import msgspec
from msgspec import field

from pyinfra_cilium.cilium.names import MIGRATION, NAMESPACE
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.engine.state import ChangeState, Phase, RevertNodeCni
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.nodes import get_node_ref
from pyinfra_cilium.kube.objects import Node, Ref

_FORMAT = 1
# These two names are those of Cilium's guide. The config makes the agent of a labelled node its CNI.
LABEL = "io.cilium.migration/cilium-default"
NODE_CONFIG = Ref("cilium.io", "CiliumNodeConfig", NAMESPACE, "cilium-default")
_STATE, _MOVED = "pyinfra-cilium/migration", "moved"
# f239050 stored a node's progress as further values of `_STATE`.
_RELEASED_PHASES = {"moving": Phase.APPLYING, "returning": Phase.ROLLING_BACK}
# On a node that we have cordoned. One that was cordoned before stays so.
_CORDONED = "pyinfra-cilium/cordoned"


class Progress(msgspec.Struct, frozen=True):
    """It keeps what is known of the old CNI, since that is removed before the migration ends."""

    old_cni: str = field(name="old_cni")
    ranges: list[str] = field(name="ranges")
    # Every node has moved, and the release is being given the inventory's own values.
    is_finishing: bool = field(name="is_finishing", default=False)
    format: int = field(name="format", default=_FORMAT)

    def build_config_map(self) -> Json:
        metadata = {"name": MIGRATION.name, "namespace": MIGRATION.namespace}
        data = {"progress": msgspec.json.encode(self).decode()}
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def parse_progress(observed: Observed) -> Progress | None:
    if not observed.is_migrating:
        return None
    stored = msgspec.json.decode(get_nested(observed.objects[MIGRATION], "data.progress"))
    if stored["format"] > _FORMAT:
        raise PreflightError(
            build_invalid("newer-format", "a newer pyinfra-cilium began a migration; upgrade this package")
        )
    return msgspec.convert(stored, Progress)


def is_moved(node: Node) -> bool:
    return node.annotations.get(_STATE) == _MOVED


def get_node_state(node: Node, pending: ChangeState | None) -> ChangeState | None:
    """Return the state of an interrupted move of `node`."""
    scope = f"node/{node.name}"
    if pending and pending.scope == scope:
        return pending
    if not (phase := _RELEASED_PHASES.get(node.annotations.get(_STATE, ""))):
        return None
    action = RevertNodeCni(node.name, LABEL in node.labels or phase is Phase.ROLLING_BACK)
    return ChangeState(
        scope, phase, rollback_actions=(action,), rollback_reason=f"{node.name} failed on Cilium"
    )


def cordon_node(api: Api, node: Node) -> None:
    if not node.cordoned:
        api.patch(
            get_node_ref(node.name),
            {"metadata": {"annotations": {_CORDONED: "true"}}, "spec": {"unschedulable": True}},
        )


def uncordon_node(api: Api, node: Node) -> None:
    if _CORDONED in node.annotations:
        api.patch(
            get_node_ref(node.name),
            {"metadata": {"annotations": {_CORDONED: None}}, "spec": {"unschedulable": None}},
        )


def set_moved(api: Api, node: str, *, on: bool) -> None:
    api.patch(get_node_ref(node), {"metadata": {"annotations": {_STATE: _MOVED if on else None}}})


def set_label(api: Api, node: str, *, on: bool) -> None:
    api.patch(get_node_ref(node), {"metadata": {"labels": {LABEL: "true" if on else None}}})


def unmark_nodes(api: Api, nodes: Iterable[Node]) -> None:
    def clear(node: Node) -> None:
        uncordon_node(api, node)
        if LABEL in node.labels or _STATE in node.annotations:
            api.patch(
                get_node_ref(node.name),
                {"metadata": {"labels": {LABEL: None}, "annotations": {_STATE: None}}},
            )

    map_concurrently(clear, nodes)
