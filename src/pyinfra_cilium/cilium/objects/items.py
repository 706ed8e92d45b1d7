"""The long form: the items of the list settings, checked and brought to one shape."""

from collections.abc import Mapping
from typing import Any

from pyinfra_cilium.cilium.objects.fields import SPECS, find_block_fault, parse_address, parse_cidr
from pyinfra_cilium.cilium.objects.kinds import GROUP, KINDS, L2_POLICY, POOL
from pyinfra_cilium.cilium.objects.reader import VersionedReader
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.schema import Constrained, require_field
from pyinfra_cilium.kube.metadata import ANNOTATIONS, LABELS, NAME

_METADATA = {"name": require_field(NAME), "labels": LABELS, "annotations": ANNOTATIONS}
# Keys that an item may carry in place of a `spec`.
_SHORTHAND: dict[str, Json] = {
    POOL: {
        "cidrs": [parse_cidr],
        "ranges": [
            Constrained({"start": require_field(parse_address), "stop": parse_address}, find_block_fault)
        ],
        **SPECS[POOL],
    },
    L2_POLICY: SPECS[L2_POLICY],
}
_ITEMS = {
    kind: {**_METADATA, "spec": SPECS[kind], **_SHORTHAND[kind]}
    if kind in _SHORTHAND
    else {**_METADATA, "spec": require_field(SPECS[kind])}
    for kind in KINDS
}


def read_item(reader: VersionedReader, kind: str, raw: Any, path: str) -> Json | None:
    """An item as name, labels, annotations and spec. None if it is wrong: the reader then says why."""
    if isinstance(raw, Mapping) and "apiVersion" in raw:
        reader.refuse(path, "is a whole manifest; list it in cilium_manifests, or keep only name and spec")
        return None
    item: Json | None = reader.read(raw, _ITEMS[kind], path)
    if item is None:
        return None
    short = {key: item.pop(key) for key in _SHORTHAND.get(kind, ()) if key in item}
    if short and "spec" in item:
        reader.refuse(path, f"has both spec and {', '.join(short)}; use one form")
        return None
    if kind == POOL and short:
        short["blocks"] = [
            *({"cidr": block} for block in short.pop("cidrs", ())),
            *({"stop": block["start"], **block} for block in short.pop("ranges", ())),
            *short.get("blocks", ()),
        ]
    item.setdefault("spec", short)
    if kind == POOL and not item["spec"].get("blocks"):
        reader.refuse(path, "has no addresses; give it cidrs, ranges or blocks")
        return None
    return item


def is_known_kind(obj: Json) -> bool:
    return obj["kind"] in KINDS and obj["apiVersion"].startswith(f"{GROUP}/")


def convert_to_item(obj: Json) -> Json:
    """An object of one of KINDS as its list setting would have it. Unknown keys stay, to be refused."""
    metadata = {key: obj["metadata"].get(key) for key in ("name", "labels", "annotations")}
    return {
        key: obj[key] for key in obj if key not in ("apiVersion", "kind", "metadata", "status")
    } | metadata


def convert_to_object(kind: str, item: Json, version: str) -> Json:
    """The object for a checked item of a list setting."""
    metadata = {key: item[key] for key in ("labels", "annotations", "name") if item.get(key)}
    return {
        "apiVersion": KINDS[kind].api_version(version),
        "kind": kind,
        "metadata": metadata,
        "spec": item["spec"],
    }
