"""A Node's labels and taints. k3s sets them only when the node registers, so later changes go by the API."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pyinfra_cilium.core.diff import PlanEntry, diff_fields, summarize_fields
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.k3s import options
from pyinfra_cilium.k3s.changes import MARKS, Change
from pyinfra_cilium.k3s.checks import get_node_name
from pyinfra_cilium.kube.api import Api, retry_on_conflict
from pyinfra_cilium.kube.nodes import get_node_ref
from pyinfra_cilium.kube.objects import Node

# What the inventory last asked for. A taint that something else has lifted since is not put back.
_ASKED = "pyinfra-cilium/k3s-marks"


class NodeMetadataPatch(NamedTuple):
    """How one Node changes."""

    node: str
    # The entries of `node-label` and `node-taint`, as they were asked for before and are now.
    before: dict[str, list[str]]
    after: dict[str, list[str]]

    @property
    def line(self) -> PlanEntry:
        changed = tuple(diff_fields(self.before, self.after))
        return PlanEntry("~", f"Node/{self.node}", summarize_fields(changed), changed)

    def apply(self, api: Api) -> None:
        ref = get_node_ref(self.node)
        labels: Json = {entry.partition("=")[0]: None for entry in self.before["node-label"]}
        labels |= dict(entry.partition("=")[::2] for entry in self.after["node-label"])
        old, new = (list(map(_parse_taint, marks["node-taint"])) for marks in (self.before, self.after))
        added = [taint for taint in new if taint not in old]
        replaced = {(taint["key"], taint["effect"]) for taint in (*added, *(t for t in old if t not in new))}

        def patch_node() -> None:
            if not (node := api.get(ref)):
                return
            kept = [t for t in get_nested(node, "spec.taints", []) if (t["key"], t["effect"]) not in replaced]
            metadata = {
                "labels": labels,
                "annotations": {_ASKED: json.dumps(self.after)},
                # The list of taints is replaced whole, so another writer's must not be lost.
                "resourceVersion": node["metadata"]["resourceVersion"],
            }
            api.patch(ref, {"metadata": metadata, "spec": {"taints": kept + added}})

        retry_on_conflict(patch_node)


def _parse_taint(entry: str) -> Json:
    pair, _, effect = entry.rpartition(":")
    key, _, value = pair.partition("=")
    return {"key": key, "value": value, "effect": effect}


def _list_entries(config: Json) -> dict[str, list[str]]:
    return {
        key: sorted(entry for text in options.list_values(config, key) for entry in text.split(","))
        for key in MARKS
    }


def plan_metadata_patches(changes: Sequence[Change], registered: Sequence[Node]) -> list[NodeMetadataPatch]:
    nodes, found = {node.name: node for node in registered}, []
    for change in changes:
        if change.node.is_member and (node := nodes.get(get_node_name(change) or "")):
            asked = node.annotations.get(_ASKED)
            before = json.loads(asked) if asked else _list_entries(change.node.running)
            after = _list_entries(change.node.effective(change.config))
            if before != after:
                found.append(NodeMetadataPatch(node.name, before, after))
    return found
