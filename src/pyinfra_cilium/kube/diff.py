"""How an object changes, as a line of a plan."""

from pyinfra_cilium.core.diff import PlanEntry, diff_fields, summarize_fields
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import get_content

_BOOKKEEPING = ("pyinfra-cilium/", "kubectl.kubernetes.io/last-applied-configuration")


def format_subject(ref: Ref) -> str:
    """Most of what a plan lists is in kube-system, and `cilium-config` says by itself what kind it is."""
    if ref.namespace != "kube-system":
        return str(ref)
    return ref.name if is_main_config(ref) else str(ref._replace(namespace=""))


def is_main_config(ref: Ref) -> bool:
    """Whether this is the ConfigMap `<program>-config`."""
    return ref.kind == "ConfigMap" and ref.name.partition("-")[2] == "config"


def diff_object(ref: Ref, old: Json | None, new: Json) -> PlanEntry | None:
    """How an object changes, or None if it does not."""
    before = None if old is None else _get_content(old, ref)
    found = tuple(diff_fields(before, _get_content(new, ref), hide=ref.kind == "Secret"))
    if old is None:
        return PlanEntry("+", format_subject(ref), fields=found)
    return PlanEntry("~", format_subject(ref), summarize_fields(found), found) if found else None


def _get_content(obj: Json, ref: Ref) -> Json:
    """What a person wrote, without what servers and tools keep in an object."""
    content = get_content(obj)
    if ref.kind == "ConfigMap":
        content = {key: value or "" for key, value in (content.pop("data", None) or {}).items()} | content
    for section in ("labels", "annotations"):
        entries = get_nested(obj, ("metadata", section), {})
        content[f"metadata.{section}"] = {k: v for k, v in entries.items() if not k.startswith(_BOOKKEEPING)}
    return content
