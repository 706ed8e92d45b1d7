"""Files on the control machine that settings name. Each reader raises Refusal."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json, merge_trees


def resolve_path(path: str) -> str:
    """Expand `~`, `..` and symbolic links. `Path.expanduser` would raise for an unknown user."""
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111


def is_same_file(first_path: str, second_path: str) -> bool:
    """Also true for hard links, and for names that a case-insensitive file system treats as one."""
    try:
        first, second = resolve_path(first_path), resolve_path(second_path)
        return first == second or Path(first).samefile(second)
    except (OSError, ValueError):
        return False


def _build_error(message: str) -> PreflightError:
    return PreflightError(build_invalid("file", message))


def _build_empty_error(path: str, nothing: str) -> PreflightError:
    return _build_error(
        f"{path} is empty, as after a failed download; if that is meant, write {nothing} into it"
    )


def _read_documents(path: str, nothing: str) -> list[Any]:
    """`nothing` is how such a file says that it is empty on purpose."""
    if parts := yaml_loader.parse_documents(yaml_loader.read_file(path), path):
        return parts
    raise _build_empty_error(path, nothing)


def read_values(path: str) -> Json:
    parts = _read_documents(path, "{}")
    if not all(isinstance(part, dict) for part in parts):
        raise _build_error(f"{path}: a values file must be a map of Helm keys, as in `key: value`")
    return merge_trees(*parts)


def _render_template(path: str, data: Mapping[str, Any]) -> str:
    # Few runs have templates.
    from pyinfra_cilium.core.jinja import render_file

    source = yaml_loader.decode_text(yaml_loader.read_file(path), path)
    if not source.strip():
        raise _build_empty_error(path, "[]")
    return render_file(source, path, data)


def read_manifest(item: Any, data: Mapping[str, Any]) -> list[Json]:
    """The objects of one item of `cilium_manifests`."""
    if isinstance(item, dict):
        return [item]
    if not isinstance(item, str):
        raise PreflightError(build_invalid("setting", "cilium_manifests must list maps and file names"))
    if item.endswith(".j2"):
        parts = yaml_loader.parse_documents(_render_template(item, data), f"{item}, once rendered")
    else:
        parts = _read_documents(item, "[]")
    objects = [obj for part in parts for obj in (part if isinstance(part, list) else [part])]
    if not all(isinstance(obj, dict) for obj in objects):
        raise _build_error(f"{item}: each document must be a Kubernetes object, with apiVersion and kind")
    return objects
