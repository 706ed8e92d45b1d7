"""Keep a DaemonSet's controller from replacing its pods, so that a run can choose their order.

A held revision is written with `updateStrategy.type: OnDelete`, and with a note of what that has covered.
The rest of the package sees it as it will be once the hold is lifted.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.nested_dict import (
    Json,
    KeyPath,
    build_nested,
    get_nested,
    merge_trees,
    project_fields,
)

_KEY = "pyinfraCiliumHold"
_HELD, ROLLING = "OnDelete", "RollingUpdate"


def apply_on_delete_override(values: Json, strategies: Mapping[str, KeyPath]) -> Json:
    """`strategies` has the Helm key of each DaemonSet's update strategy.

    A user's own OnDelete is not held.
    """
    held = {
        name: [*path, "type"]
        for name, path in strategies.items()
        if get_nested(values, (*path, "type")) != _HELD
    }
    if not held:
        return values
    types = merge_trees(*(build_nested(path, _HELD) for path in held.values()))
    return merge_trees(values, types, {_KEY: {"paths": held, "covered": project_fields(values, types)}})


def remove_on_delete_override(payload: Json) -> list[str]:
    """Take the hold out of a release as Helm stores it. Returns the names of the DaemonSets that it held."""
    note = get_nested(payload, "config", {}).pop(_KEY, None)
    if not note:
        return []
    for path in note["paths"].values():
        _remove_key(payload["config"], path)
    payload["config"] = merge_trees(payload["config"], get_nested(note, "covered", {}))
    parts = re.split(r"(?m)^(?=---)", payload["manifest"])
    payload["manifest"] = "".join(_restore_strategy(document, note["paths"]) for document in parts)
    return list(note["paths"])


def _remove_key(tree: Json, path: Sequence[str]) -> None:
    """Delete a key, and the maps that this leaves empty."""
    first, *rest = path
    if rest and isinstance(tree.get(first), dict):
        _remove_key(tree[first], rest)
    if not rest or not tree.get(first):
        tree.pop(first, None)


def _restore_strategy(document: str, names: Collection[str]) -> str:
    objects = yaml_loader.parse_trusted(document) if _HELD in document else []
    if not any(obj["kind"] == "DaemonSet" and obj["metadata"]["name"] in names for obj in objects):
        return document
    return re.sub(rf"(?s)(\n  updateStrategy:.*?){_HELD}", rf"\g<1>{ROLLING}", document, count=1)
