"""Snapshot objects before a write, and restore the fields that this package wrote.

The API server's `managedFields` say who wrote each field last. A field of another manager is never touched.
"""

from collections.abc import Iterable, Mapping
from functools import partial

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested, iter_leaves, merge_trees, remove_paths
from pyinfra_cilium.engine.plan import RollbackResult
from pyinfra_cilium.engine.state import ObjectSnapshot, RestoreObject
from pyinfra_cilium.kube import ownership
from pyinfra_cilium.kube.api import Api, retry_on_conflict
from pyinfra_cilium.kube.applier import describe_rejection
from pyinfra_cilium.kube.objects import Ref, get_api_version
from pyinfra_cilium.kube.ownership import MANAGER, get_content, get_field_set, select_fields
from pyinfra_cilium.kube.pruning import NEVER_PRUNED, SET_BY_SERVER, build_identity_manifest
from pyinfra_cilium.kube.transport import ApiError, ApiUnreachableError

# A write that fails for longer, as at a webhook that the change has cut off, must not delay other actions.
_WRITE_RETRY_SECONDS = 2


def snapshot_objects(api: Api, writes: Mapping[Ref, Json], deletes: Iterable[Ref]) -> list[RestoreObject]:
    """Return the actions that roll back `writes`, which has the fields to be set, and `deletes`."""

    def take_snapshot(ref: Ref) -> tuple[Ref, ObjectSnapshot]:
        live = api.get(ref)
        # Without what controllers keep changing, the snapshot of a resumed change equals the first one.
        content = live and {key: value for key, value in live.items() if key != "status"}
        if content:
            del content["metadata"]["resourceVersion"]
            entries = get_nested(content, "metadata.managedFields", [])
            content["metadata"]["managedFields"] = [entry for entry in entries if "subresource" not in entry]
        paths = tuple(
            path for path, value in iter_leaves(writes.get(ref, {})) if value and path != ("apiVersion",)
        )
        return ref, ObjectSnapshot(content, paths if content else (), is_deleted=ref not in writes)

    return build_restore_actions(dict(map_concurrently(take_snapshot, [*deletes, *writes])))


def build_restore_actions(snapshots: Mapping[Ref, ObjectSnapshot]) -> list[RestoreObject]:
    def is_restorable(ref: Ref, snapshot: ObjectSnapshot) -> bool:
        if not snapshot.content:
            return not snapshot.is_deleted and ref.kind not in NEVER_PRUNED
        # A CRD cannot lose a version that has stored an object.
        return ref.kind != "CustomResourceDefinition" and not _is_terminating(snapshot.content)

    return [RestoreObject(ref, (one,)) for ref, one in snapshots.items() if is_restorable(ref, one)]


def restore_object(api: Api, action: RestoreObject, _: object = None) -> RollbackResult:
    """Raises `DeploymentError` where a retry may succeed."""

    def restore(snapshot: ObjectSnapshot) -> str:
        live = api.get(action.ref, get_api_version(snapshot.content) if snapshot.content else None)
        with api.transport.retry_for(_WRITE_RETRY_SECONDS):
            try:
                return _restore_snapshot(api, snapshot, live)
            except ApiUnreachableError as error:
                raise DeploymentError(str(error)) from None

    try:
        problems = [retry_on_conflict(partial(restore, one)) for one in reversed(action.snapshots)]
    except ApiError as error:
        problem = describe_rejection(action.ref, error).removeprefix(f"{action.ref}: ")
        if error.code >= 500 or error.code == 429:
            raise DeploymentError(problem) from None
        return RollbackResult(problem=problem)
    return RollbackResult(problem=problems[-1])


def _is_terminating(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def _restore_snapshot(api: Api, snapshot: ObjectSnapshot, live: Json | None) -> str:
    """Return why the object differs from `snapshot` afterwards, or an empty string."""
    before = snapshot.content
    if not before:
        return _delete_created(api, live) if live and not _is_terminating(live) else ""
    if not live or _is_terminating(live):
        if not snapshot.is_deleted:
            return "another writer deleted it"
        if live:
            finalizers = format_truncated_list(get_nested(live, "metadata.finalizers", []))
            raise DeploymentError(
                f"it was pruned, and is lost as soon as its finalizers are removed: {finalizers}"
            )
        metadata = {key: value for key, value in before["metadata"].items() if key not in SET_BY_SERVER}
        live = api.create(before | {"metadata": metadata})
    # Under another UID, fields of ours mean that a rollback has recreated it.
    elif live["metadata"]["uid"] != before["metadata"]["uid"] and not get_field_set(live, ours=True):
        return "" if get_content(live) == get_content(before) else "another writer deleted and recreated it"
    live = _restore_fields(api, before, snapshot, live)
    _restore_managers(api, before, live)
    changed = [
        ".".join(path)
        for path in snapshot.written_paths
        if get_nested(live, path) != get_nested(before, path)
    ]
    return f"another writer changed {format_truncated_list(changed)}" if changed else ""


def _delete_created(api: Api, live: Json) -> str:
    if not get_field_set(live, ours=True):
        return "another writer created it"
    if not ownership.has_foreign_content(live):
        api.delete(Ref.of(live), as_read=live)
        return ""
    # Part of a policy may deny more than the whole.
    if Ref.of(live).group == "cilium.io" or live["kind"].endswith("NetworkPolicy"):
        return "another writer changed it, so it stays"
    api.apply(build_identity_manifest(live))
    return "another writer changed it, so it stays, without this package's fields"


def _restore_fields(api: Api, before: Json, snapshot: ObjectSnapshot, live: Json) -> Json:
    """Apply the earlier value of each field that we own or have removed. The server removes our others."""
    ours, foreign = get_field_set(live, ours=True), get_field_set(live, ours=False)
    # The applier removes hand edits from an object that is wholly ours.
    hand_edits = (
        ownership.get_hand_edited_fields(before) if ours and not ownership.is_partly_ours(live) else {}
    )
    included = merge_trees(ours, get_field_set(before, ours=True), hand_edits)
    removed_by_others = [path for path in snapshot.written_paths if get_nested(live, path) is None]
    restored = remove_paths(select_fields(before, included, foreign), removed_by_others)
    if restored == select_fields(live, included, foreign):
        return live
    precondition = {"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}}
    return api.apply(merge_trees(restored, build_identity_manifest(live), precondition))


def _restore_managers(api: Api, before: Json, live: Json) -> None:
    """Restoring a field has made us its manager, and pruning needs the earlier one."""
    if get_field_set(live, ours=True) == get_field_set(before, ours=True):
        return
    foreign = [
        entry for entry in get_nested(live, "metadata.managedFields", []) if entry["manager"] != MANAGER
    ]
    entries: dict[object, Json] = {}
    for entry in (*get_nested(before, "metadata.managedFields", []), *foreign):
        key = tuple(entry.get(name) for name in ("manager", "operation", "apiVersion", "subresource"))
        entries[key] = merge_trees(entries.get(key, {}), entry)
    # The server ignores an empty list, and clears the field for `[{}]`.
    metadata = {
        "managedFields": [*entries.values()] or [{}],
        "resourceVersion": live["metadata"]["resourceVersion"],
    }
    api.patch(Ref.of(live), {"metadata": metadata})
