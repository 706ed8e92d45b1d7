"""Nested dicts, as Helm values and Kubernetes objects are."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

Json = dict[str, Any]
KeyPath = tuple[str, ...]


def _split_path(path: str | Sequence[str]) -> Sequence[str]:
    return path.split(".") if isinstance(path, str) else path


def get_nested(tree: Any, path: str | Sequence[str], default: Any = None) -> Any:
    """The value at `"a.b"` or `("a", "b")`; `default` where it is missing or null."""
    for key in _split_path(path):
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return default if tree is None else tree


def build_nested(path: str | Sequence[str], value: Any) -> Json:
    """`nest("a.b", 1)` is `{"a": {"b": 1}}`."""
    first, *rest = _split_path(path)
    return {first: build_nested(rest, value) if rest else value}


def merge_trees(*trees: Mapping[str, Any]) -> Json:
    """Merge as Helm merges values files: later trees win, maps combine, lists replace."""
    merged: Json = {}
    for tree in trees:
        for key, value in tree.items():
            if isinstance(value, Mapping):
                below = merged.get(key)
                value = merge_trees(below if isinstance(below, Mapping) else {}, value)
            merged[key] = value
    return merged


def iter_leaves(tree: Mapping[str, Any], above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that is not a filled map, with its path. Lists are leaves."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from iter_leaves(value, (*above, key))
        else:
            yield (*above, key), value


def contains(whole: Any, part: Any) -> bool:
    """Whether `whole` is `part` plus further map keys, such as a server's defaults."""
    if isinstance(part, Mapping):
        whole = whole or {}
        return isinstance(whole, Mapping) and all(contains(whole.get(k), v) for k, v in part.items())
    if isinstance(part, list):
        whole = whole or []
        return isinstance(whole, list) and len(whole) == len(part) and all(map(contains, whole, part))
    return bool(whole == part) or (part in (None, "") and whole in (None, ""))


def project_fields(whole: Any, part: Any) -> Any:
    """`whole` without the map keys that `part` lacks, such as a server's defaults."""
    if isinstance(whole, Mapping) and isinstance(part, Mapping):
        return {key: project_fields(whole[key], value) for key, value in part.items() if key in whole}
    if isinstance(whole, list) and isinstance(part, list) and len(whole) == len(part):
        return list(map(project_fields, whole, part))
    return whole


def compute_digest(tree: Any) -> str:
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()[:32]


def remove_paths(tree: Mapping[str, Any], paths: Collection[KeyPath]) -> Json:
    """`tree` without the values at these paths, and without the maps that only they filled."""
    return merge_trees(*(build_nested(path, value) for path, value in iter_leaves(tree) if path not in paths))
