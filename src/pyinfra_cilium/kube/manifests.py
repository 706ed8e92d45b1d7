"""Whole objects as users write them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.schema import FieldReader, Pattern, parse_string, require_field
from pyinfra_cilium.kube.metadata import ANNOTATIONS, LABELS, NAME
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.secrets import encode_base64

# The identity becomes part of a URL. Some kinds, such as ClusterRole, take more than a DNS name.
_IDENTITY: Json = {
    "apiVersion": require_field(
        Pattern(r"([a-z0-9][-a-z0-9.]*/)?[a-z][-a-z0-9]*", 'such as "v1" or "apps/v1"')
    ),
    "kind": require_field(Pattern(r"[A-Za-z][-A-Za-z0-9]*", 'such as "ConfigMap"')),
    "metadata": {
        "name": require_field(Pattern(r"(?!\.\.?$)[^/%\s]{1,253}", 'a name without spaces, "/" or "%"')),
        "namespace": NAME,
        "labels": LABELS,
        "annotations": ANNOTATIONS,
    },
}
# Others may live in these, and cannot be validated before they exist.
FOUNDATIONS = ("Namespace", "CustomResourceDefinition")


def flatten_lists(manifests: Iterable[Any]) -> list[Any]:
    """With each `kind: List`, as kubectl saves several objects, replaced by its items."""
    flat: list[Any] = []
    for manifest in manifests:
        is_list = str(get_nested(manifest, "kind")).endswith("List") and isinstance(
            get_nested(manifest, "items"), list
        )
        flat += manifest["items"] if is_list else [manifest]
    return flat


def read_manifests(reader: FieldReader, manifests: Iterable[Any], setting: str) -> list[Json]:
    """`setting` is what messages call the list."""
    objects = []
    for index, manifest in enumerate(flatten_lists(manifests)):
        if not isinstance(manifest, Mapping):
            reader.refuse(f"{setting}[{index}]", "must be an object with apiVersion, kind and metadata.name")
            continue
        metadata = {key: get_nested(manifest, ("metadata", key)) for key in _IDENTITY["metadata"]}
        metadata["namespace"] = metadata["namespace"] or None
        given = {"apiVersion": manifest.get("apiVersion"), "kind": manifest.get("kind"), "metadata": metadata}
        if identity := reader.read(given, _IDENTITY, f"{setting}[{index}]"):
            rest = {key: value for key, value in manifest["metadata"].items() if key not in metadata}
            obj = {**manifest, **identity, "metadata": rest | identity["metadata"]}
            objects.append(
                _convert_string_data(reader, obj, setting)
                if (obj["apiVersion"], obj["kind"]) == ("v1", "Secret")
                else obj
            )
    return sorted(objects, key=lambda obj: obj["kind"] not in FOUNDATIONS)


def _convert_string_data(reader: FieldReader, obj: Json, setting: str) -> Json:
    """The server turns stringData into data, so only data can be compared with the live Secret."""
    try:
        data = dict(obj.get("data") or {})
        data |= {
            key: encode_base64(parse_string(value))
            for key, value in (obj.pop("stringData", None) or {}).items()
        }
    except (AttributeError, TypeError, ValueError):
        reader.refuse(
            format_object_path(obj, setting),
            "data and stringData must be maps of text; put each value in quotes",
        )
        return obj
    return obj | {"data": data} if data else obj


@dataclass(frozen=True)
class Manifests:
    """The objects beside the release, in the order in which they are applied."""

    # By the setting that asks for them. An empty list prunes that setting's objects. A missing one does not.
    by_setting: dict[str, list[Json]] = field(default_factory=dict, repr=False)
    # Objects without our label that these replace. They are deleted once the new ones are in.
    replaces: frozenset[Ref] = frozenset()

    @property
    def objects(self) -> list[Json]:
        return [obj for objects in self.by_setting.values() for obj in objects]


def format_object_path(obj: Json, setting: str) -> str:
    return f"{setting}[{obj['kind']}/{obj['metadata']['name']}]"
