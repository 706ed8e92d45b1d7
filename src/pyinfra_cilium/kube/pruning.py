"""Which objects to write and which to prune."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import (
    Json,
    compute_digest,
    contains,
    get_nested,
    iter_leaves,
    merge_trees,
)
from pyinfra_cilium.kube.diff import diff_object
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.objects import ApiResource, Ref
from pyinfra_cilium.kube.ownership import (
    MANAGER,
    OWNED,
    get_manager,
    is_hand_edited,
    is_partly_ours,
    select_ownership,
)

OWNER_LABEL = "pyinfra-cilium/owner"
_DIGEST = "pyinfra-cilium/digest"
_SOURCE = "pyinfra-cilium/source"
# Deleting one of these deletes much more than itself.
NEVER_PRUNED = {"Node", "Namespace", "CustomResourceDefinition", "PersistentVolume", "PersistentVolumeClaim"}
_SAYS_NONE = {"cilium_bgp": "False", "kube_vip_enabled": "False"}
# Present in manifests that were saved from a cluster.
SET_BY_SERVER = {"uid", "resourceVersion", "generation", "creationTimestamp"}
_SERVER_METADATA = SET_BY_SERVER | {"namespace", "managedFields"}


@dataclass(frozen=True)
class ObjectPlan:
    writes: list[Json] = field(default_factory=list, repr=False)
    deletes: list[Ref] = field(default_factory=list)
    lines: list[PlanEntry] = field(default_factory=list)
    # Live objects that were there before us and have left the inventory. They lose our fields and stay.
    returns: list[Json] = field(default_factory=list, repr=False)
    # The kinds that must still be searched for our objects after this plan.
    kinds: frozenset[tuple[str, str]] = frozenset()
    # The size, as JSON, of the live objects that it changes.
    live_bytes: int = 0

    def __bool__(self) -> bool:
        return bool(self.writes or self.deletes or self.returns)

    @property
    def touched(self) -> list[Ref]:
        return [*map(Ref.of, [*self.writes, *self.returns]), *self.deletes]

    @property
    def fingerprint(self) -> str:
        return compute_digest([self.writes, self.deletes, [Ref.of(obj) for obj in self.returns]])


def outline_manifests(manifests: Manifests) -> list[PlanEntry]:
    """The objects as lines of a plan, for a cluster that is not there yet."""
    return [line for obj in manifests.objects if (line := diff_object(Ref.of(obj), None, obj))]


def get_owner(obj: Json) -> str | None:
    owner: str | None = get_nested(obj, ("metadata", "labels", OWNER_LABEL))
    return owner


def get_source_setting(obj: Json) -> str | None:
    """The setting that asked for a live object."""
    setting: str | None = get_nested(obj, ("metadata", "annotations", _SOURCE))
    return setting


def _compute_shape_digest(obj: Json) -> str:
    """A Secret's values are left out, since a weak one can be found from its hash by guessing."""
    if obj["kind"] != "Secret":
        return compute_digest(obj)
    # An annotation of kubectl's may hold the whole Secret.
    metadata_keys = sorted(path for path, _ in iter_leaves(obj["metadata"]))
    return compute_digest(obj | {"data": sorted(get_nested(obj, "data", {})), "metadata": metadata_keys})


def add_ownership(obj: Json, live: Json | None) -> Json:
    owned = select_ownership(obj, live)
    return merge_trees(obj, {"metadata": {"annotations": {OWNED: owned}}}) if owned else obj


def label_objects(
    manifests: Manifests, owner: str | None, served: Mapping[tuple[str, str], ApiResource]
) -> list[Json]:
    """The objects as we write them. The digest shows when a field has left the inventory."""
    namespaced = {kind: row.namespaced for kind, row in served.items()} | {
        kind: get_nested(crd, "spec.scope") == "Namespaced"
        for kind, crd in index_crds(manifests.objects).items()
    }
    result = []
    for setting, objects in manifests.by_setting.items():
        for obj in objects:
            ref = Ref.of(obj)
            metadata = {key: value for key, value in obj["metadata"].items() if key not in _SERVER_METADATA}
            if namespaced.get(ref.group_kind, bool(ref.namespace)):
                metadata["namespace"] = ref.namespace or "default"
            plain = {key: value for key, value in obj.items() if key != "status"} | {"metadata": metadata}
            marks: Json = {"annotations": {_DIGEST: _compute_shape_digest(plain), _SOURCE: setting}}
            result.append(
                merge_trees(plain, {"metadata": marks | ({"labels": {OWNER_LABEL: owner}} if owner else {})})
            )
    return result


def index_crds(objects: list[Json]) -> dict[tuple[str, str], Json]:
    """The CRDs among `objects`, by the group and kind that each defines."""
    return {
        (get_nested(obj, "spec.group"), get_nested(obj, "spec.names.kind")): obj
        for obj in objects
        if obj["kind"] == "CustomResourceDefinition"
    }


def plan_objects(
    manifests: Manifests,
    wanted: list[Json],
    live: Mapping[Ref, Json],
    owner: str | None,
    find_users: Callable[[dict[Ref, Json], list[Json]], dict[Ref, str]],
) -> tuple[ObjectPlan, list[Finding]]:
    """`wanted` comes from `label_objects`. The writes are the objects that may differ; a dry run then tells
    for
    sure.

    `find_users` says which of the objects that would be pruned are in use, given those that stay.
    """
    findings, writes, by_ref = [], [], {}
    for obj in wanted:
        ref = Ref.of(obj)
        if ref in by_ref:
            findings.append(build_invalid("duplicate-object", f"{ref} is given twice"))
        by_ref[ref] = obj
        current = live.get(ref)
        if current and (other := _get_other_owner(current, owner)):
            findings.append(
                Finding("foreign-object", f"{ref} is managed by {other}; rename ours or remove it there")
            )
        if not current or not _contains_manifest(current, obj) or is_hand_edited(current):
            writes.append(obj)

    deletes = {ref: "replaced by the objects above" for ref in sorted(manifests.replaces) if ref in live}
    findings += [
        Finding("foreign-object", f"{ref} would be replaced, but is managed by {other}; remove it there")
        for ref in deletes
        if (other := _get_other_owner(live[ref], owner))
    ]
    unlisted = {
        ref: obj
        for ref, obj in live.items()
        if owner
        and get_owner(obj) == owner
        and ref not in by_ref
        and ref not in deletes
        and _is_ours_to_clear(obj)
    }
    findings += _check_forgotten_data(manifests, unlisted)
    returns = [obj for obj in unlisted.values() if is_partly_ours(obj)]
    leaving = {ref: obj for ref, obj in unlisted.items() if not is_partly_ours(obj)}
    others = [obj for ref, obj in live.items() if not (ref in by_ref or ref in leaving or ref in deletes)]
    users = find_users(leaving, [*wanted, *others]) if leaving else {}
    for ref, user in users.items():
        findings.append(
            build_notice("in-use", f"{ref} has left the inventory, but is kept since {user} refers to it")
        )
    deletes |= {ref: "no longer in the inventory" for ref in leaving if ref not in users}
    lines = [PlanEntry("-", str(ref), why) for ref, why in deletes.items()]
    followed = [
        ref for ref, obj in by_ref.items() if ref.kind not in NEVER_PRUNED or _is_shared(obj, live.get(ref))
    ]
    kinds = frozenset((ref.group, ref.kind) for ref in (*followed, *users))
    return ObjectPlan(writes, list(deletes), lines, returns, kinds), findings


def _check_forgotten_data(manifests: Manifests, unlisted: Mapping[Ref, Json]) -> Iterator[Finding]:
    """Only the setting that asked for an object can have it pruned. A missing one may be misspelt."""
    by_source = defaultdict(list)
    for ref, obj in unlisted.items():
        by_source[get_source_setting(obj) or ""].append(str(ref))
    for source, refs in by_source.items():
        if source not in manifests.by_setting:
            yield build_invalid(
                "forgotten-data",
                f"{format_truncated_list(refs)} came from {source}, which the inventory no longer has; "
                f"put it back, or write {source}={_SAYS_NONE.get(source, '[]')} to delete",
            )


def _is_shared(obj: Json, live: Json | None) -> bool:
    return bool(live) and is_partly_ours(
        merge_trees(live or {}, {"metadata": {"annotations": obj["metadata"]["annotations"]}})
    )


def build_identity_manifest(obj: Json) -> Json:
    """Applied in our name, this takes every field of ours off the object, and never makes a new one."""
    metadata = {key: obj["metadata"][key] for key in ("name", "namespace", "uid") if key in obj["metadata"]}
    return {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "metadata": metadata}


# A merge patch that takes only our label and annotations off an object.
WITHOUT_MARKS: Json = {
    "metadata": {"labels": {OWNER_LABEL: None}, "annotations": dict.fromkeys((_DIGEST, _SOURCE, OWNED))}
}


def _contains_manifest(current: Json, obj: Json) -> bool:
    # A live object may have been read in another version of its API.
    return contains(current, {key: value for key, value in obj.items() if key != "apiVersion"})


def _get_other_owner(obj: Json, owner: str | None) -> str | None:
    other = get_owner(obj)
    return (
        f'another operation of this package (owner "{other}")'
        if other not in (None, owner)
        else get_manager(obj)
    )


def _is_ours_to_clear(obj: Json) -> bool:
    # Controllers copy labels to what they create, as from a Service to its Endpoints.
    written_by_us = any(
        entry.get("manager") == MANAGER for entry in get_nested(obj, "metadata.managedFields", [])
    )
    if not written_by_us or get_nested(obj, "metadata.deletionTimestamp"):
        return False
    return is_partly_ours(obj) or (not get_manager(obj) and obj["kind"] not in NEVER_PRUNED)
