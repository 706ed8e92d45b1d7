"""Who else has a hand in an object."""

import json
from collections.abc import Iterable
from typing import Any

from pyinfra_cilium.core.nested_dict import Json, contains, get_nested, iter_leaves, merge_trees

MANAGER = "pyinfra-cilium"
# A label or annotation, and the tool that leaves it.
_MARKS = {
    "helm.toolkit.fluxcd.io/name": "Flux",
    "kustomize.toolkit.fluxcd.io/name": "Flux",
    "argocd.argoproj.io/tracking-id": "Argo CD",
    "argocd.argoproj.io/instance": "Argo CD",
    "objectset.rio.cattle.io/id": "a k3s or RKE2 manifest",
}
_FIELD_MANAGERS = {"argocd-controller": "Argo CD", "argocd-application-controller": "Argo CD"}
_BY_HAND = {
    "kubectl",
    *(f"kubectl-{verb}" for verb in ("client-side-apply", "create", "edit", "patch", "replace")),
}
_NOT_CONTENT = {"f:metadata", "f:status"}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"

# On each object that we write. The value says whether all of it is ours, or only the fields that we set.
OWNED = "pyinfra-cilium/owned"
_WHOLLY, _PARTLY = "wholly", "partly"


def get_controller(obj: Json) -> str | None:
    """The tool that keeps putting this object back as it wants it."""
    marks = {*get_nested(obj, "metadata.labels", {}), *get_nested(obj, "metadata.annotations", {})}
    managers = {entry.get("manager") for entry in get_nested(obj, "metadata.managedFields", [])}
    return next((tool for mark, tool in (_MARKS | _FIELD_MANAGERS).items() if mark in marks | managers), None)


def get_helm_release(obj: Json) -> tuple[str, str] | None:
    """The namespace and name of the Helm release that has written this object."""
    annotations = get_nested(obj, "metadata.annotations", {})
    name = annotations.get("meta.helm.sh/release-name")
    return (annotations.get("meta.helm.sh/release-namespace", ""), name) if name else None


def get_manager(obj: Json) -> str | None:
    """As `get_controller`, and also a Helm release or a parent object."""
    release = get_helm_release(obj)
    parents = [
        f"{o['kind']}/{o['name']}"
        for o in get_nested(obj, "metadata.ownerReferences", [])
        if o.get("controller")
    ]
    return get_controller(obj) or (
        f'the Helm release "{release[1]}"' if release else next(iter(parents), None)
    )


def _is_hand_edit(obj: Json, entry: Json) -> bool:
    if entry.get("subresource") or not set(entry.get("fieldsV1", {})) - _NOT_CONTENT:
        return False
    # No controller writes the spec of Cilium's kinds. Elsewhere one may, as an autoscaler sets replicas.
    is_cilium = obj["apiVersion"].startswith("cilium.io/")
    return entry.get("manager") != MANAGER if is_cilium else entry.get("manager") in _BY_HAND


def is_hand_edited(obj: Json) -> bool:
    """Whether a person, or one of the Ansible roles, owns fields that an apply of ours would leave."""
    entries = get_nested(obj, "metadata.managedFields", [])
    return any(_is_hand_edit(obj, entry) for entry in entries) and not is_partly_ours(obj)


def get_content(obj: Json) -> Json:
    return {key: obj[key] for key in obj if key not in ("apiVersion", "kind", "metadata", "status")}


def _list_manager_entries(obj: Json, *, ours: bool) -> list[Json]:
    entries = (
        entry for entry in get_nested(obj, "metadata.managedFields", []) if not entry.get("subresource")
    )
    return [entry for entry in entries if (entry.get("manager") == MANAGER) == ours]


def _list_content_fields(entries: list[Json]) -> set[tuple[str, ...]]:
    paths = (path for entry in entries for path, _ in iter_leaves(entry.get("fieldsV1", {})))
    return {path for path in paths if path[0] not in _NOT_CONTENT and path[-1] != "."}


def _has_cilium_spec(obj: Json, keys: Iterable[str]) -> bool:
    """Whoever writes the spec of one of Cilium's kinds writes all of it. Only agents write a CiliumNode's."""
    is_cilium = obj["apiVersion"].startswith("cilium.io/") and obj["kind"] != "CiliumNode"
    return is_cilium and any(key.removeprefix("f:") in ("spec", "specs") for key in keys)


def select_ownership(manifest: Json, live: Json | None) -> str | None:
    """The value of `OWNED` for a manifest. None for an object from before there was such an annotation."""
    if live is None:
        return _WHOLLY
    stored: str | None = get_nested(live, ("metadata", "annotations", OWNED))
    if not stored and _list_manager_entries(live, ours=True):
        return None
    if (
        stored == _WHOLLY
        or _has_cilium_spec(live, manifest)
        or (not stored and _restates_object(manifest, live))
    ):
        return _WHOLLY
    return _PARTLY


def _restates_object(manifest: Json, live: Json) -> bool:
    """Whether a person made this object, and the manifest holds all that they wrote into it."""
    if any(entry.get("manager") not in _BY_HAND for entry in _list_manager_entries(live, ours=False)):
        return False
    applied = get_nested(live, ("metadata", "annotations", _LAST_APPLIED))
    written = get_content(json.loads(applied) if applied else live)
    return bool(written) and contains(manifest, written)


def is_partly_ours(obj: Json) -> bool:
    """Whether the object was there before us, and has more to it than the fields that we set."""
    if stored := get_nested(obj, ("metadata", "annotations", OWNED)):
        return bool(stored == _PARTLY)
    # Format 1 has no annotation, so the server's account of who wrote what has to tell.
    ours, others = _list_manager_entries(obj, ours=True), _list_manager_entries(obj, ours=False)
    our_fields = _list_content_fields(ours)
    created = get_nested(obj, "metadata.creationTimestamp")
    if any(entry.get("time") == created for entry in ours) or _has_cilium_spec(
        obj, (f[0] for f in our_fields)
    ):
        return False
    if not our_fields:
        return bool(others)
    # Format 1 has removed what a person wrote into an object whose content it set.
    return bool(
        _list_content_fields([entry for entry in others if entry.get("manager") not in _BY_HAND]) - our_fields
    )


def would_be_emptied(obj: Json) -> bool:
    """Whether all of the object's content is in fields that only we hold."""
    ours, others = (_list_content_fields(_list_manager_entries(obj, ours=which)) for which in (True, False))
    parents = {path[:depth] for path in ours for depth in range(len(path))}
    return bool(ours) and not others - parents


def remove_hand_edits(obj: Json) -> Json:
    """`obj`, just applied by us, less the fields that only a hand edit holds."""
    entries = obj["metadata"]["managedFields"]
    kept = [entry for entry in entries if not _is_hand_edit(obj, entry)]
    kept_fields = merge_trees(*(entry.get("fieldsV1", {}) for entry in kept))
    pruned: Json = _prune_fields(obj, get_hand_edited_fields(obj), kept_fields)
    return pruned | {"metadata": obj["metadata"] | {"managedFields": kept}}


def _list_children(value: Any, fields: Json) -> list[tuple[Any, str, Any]]:
    """Return each child's name or index, its key in the field set `fields`, and the child.

    The keys of a field set are `f:<field>`, `k:<keys of an item>` or `v:<item>`.
    """
    if isinstance(value, dict):
        return [(name, f"f:{name}", item) for name, item in value.items()]
    return [
        (index, next((key for key in fields if _matches_item(key, item)), ""), item)
        for index, item in enumerate(value)
    ]


def _prune_fields(value: Any, drop: Json, keep: Json) -> Any:
    if not isinstance(value, dict | list):
        return value
    left = {}
    for index, key, item in _list_children(value, drop):
        if key not in drop:
            left[index] = item
        # An empty set or a "." means that the hand owns the field itself, not only fields below it.
        elif key in keep or (drop[key] and "." not in drop[key]):
            left[index] = _prune_fields(item, drop[key], keep.get(key, {}))
    return left if isinstance(value, dict) else list(left.values())


def select_fields(value: Any, included: Json, excluded: Json) -> Any:
    """Return the part of `value` that is in the field set `included` and not in `excluded`."""
    selected = {}
    for index, key, item in _list_children(value, included):
        if included.get(key, {}).keys() - {"."} and isinstance(item, dict | list):
            part = select_fields(item, included[key], excluded.get(key, {}))
            if part or not item:
                selected[index] = part | json.loads(key[2:]) if key.startswith("k:") else part
        elif key in included and key not in excluded:
            selected[index] = item
    return selected if isinstance(value, dict) else list(selected.values())


def get_field_set(obj: Json, *, ours: bool) -> Json:
    """Return the union of the fields that this package owns, or of those that other managers own."""
    return merge_trees(*(entry.get("fieldsV1", {}) for entry in _list_manager_entries(obj, ours=ours)))


def get_hand_edited_fields(obj: Json) -> Json:
    entries = get_nested(obj, "metadata.managedFields", [])
    fields = merge_trees(*(entry["fieldsV1"] for entry in entries if _is_hand_edit(obj, entry)))
    return {key: value for key, value in fields.items() if key not in _NOT_CONTENT}


def has_foreign_content(obj: Json) -> bool:
    return bool(_list_content_fields(_list_manager_entries(obj, ours=False)))


def _matches_item(key: str, item: Any) -> bool:
    if key.startswith("k:"):
        return isinstance(item, dict) and json.loads(key[2:]).items() <= item.items()
    return key.startswith("v:") and json.loads(key[2:]) == item
