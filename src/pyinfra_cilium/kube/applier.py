"""The one applier: validate everything, write what differs, then prune."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from pyinfra_cilium.core.concurrency import Task, map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import DeploymentError, Finding, build_invalid
from pyinfra_cilium.core.nested_dict import Json, compute_digest, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref, retry_on_conflict
from pyinfra_cilium.kube.diff import diff_object, format_subject
from pyinfra_cilium.kube.manifests import FOUNDATIONS, Manifests
from pyinfra_cilium.kube.objects import GroupKind, Ref, get_api_version
from pyinfra_cilium.kube.ownership import is_hand_edited, remove_hand_edits, would_be_emptied
from pyinfra_cilium.kube.pruning import (
    OWNER_LABEL,
    WITHOUT_MARKS,
    ObjectPlan,
    add_ownership,
    build_identity_manifest,
    index_crds,
    label_objects,
    plan_objects,
)
from pyinfra_cilium.kube.references import NEEDED_FIRST, find_users_of
from pyinfra_cilium.kube.transport import ApiError
from pyinfra_cilium.kube.waiter import wait_for_definitions, wait_for_kinds

FindUsers = Callable[[dict[Ref, Json], list[Json]], dict[Ref, str]]
# What an object may need that an earlier step is yet to bring, and how the server says that it is missing.
_MISSING = {
    "kind": "the cluster does not serve",
    "namespace": '^namespaces ".*" not found',
    "schema": "not declared in schema|Unsupported value",
    "network": "failed calling webhook",
}
_LATER = "the server validates it when it is applied"


class Applier:
    """The objects of one owner. Without an owner, nothing is labelled or pruned.

    `listed` are kinds that are read whole. For any other kind that the owner has, a ConfigMap
    remembers where to look, since an object that left the inventory no longer says.
    """

    def __init__(self, api: Api, owner: str | None, listed: Collection[GroupKind] = ()) -> None:
        self.api = api
        self.owner = owner
        self._listed = set(listed)
        self.record = Ref("", "ConfigMap", "kube-system", f"pyinfra-cilium-{owner}")
        self._recorded: set[GroupKind] = set()
        # The server's dry runs, by object and the live version that each was tried against.
        self._tried: dict[tuple[str, str], Json] = {}

    def read(self) -> dict[Ref, Json]:
        """All objects of the listed kinds, and the owner's of other kinds."""

        def recorded() -> list[Json]:
            record = self.api.get(self.record) if self.owner else None
            self._recorded = {
                (group, kind) for group, kind in json.loads(get_nested(record, "data.kinds", "[]"))
            }
            return self._list_kinds(self._recorded, labelSelector=f"{OWNER_LABEL}={self.owner}")

        owned = Task(recorded)
        return {Ref.of(obj): obj for obj in (*self._list_kinds(self._listed), *owned.result())}

    def _list_kinds(self, kinds: Iterable[GroupKind], **selectors: str) -> list[Json]:
        lists = map_concurrently(
            lambda kind: list(self.api.items(make_collection_ref(*kind), **selectors)), sorted(kinds)
        )
        return [obj for objects in lists for obj in objects]

    def plan(
        self,
        manifests: Manifests,
        live: Mapping[Ref, Json],
        coming: Callable[[Ref, str], bool] = lambda ref, missing: False,
        find_users: FindUsers = lambda leaving, staying: find_users_of(leaving, staying, {}),
    ) -> tuple[ObjectPlan, list[Finding]]:
        """`live` is from `read`.

        `coming` says if an earlier step brings what an object needs (`_MISSING`).
        """
        wanted = label_objects(manifests, self.owner, self.api.served)
        unread = [
            obj for obj in wanted if Ref.of(obj) not in live and Ref.of(obj).group_kind not in self._listed
        ]
        live = {
            **live,
            **{
                Ref.of(obj): obj for obj in map_concurrently(lambda o: self.api.get(Ref.of(o)), unread) if obj
            },
        }
        wanted = [add_ownership(obj, live.get(Ref.of(obj))) for obj in wanted]
        plan, findings = plan_objects(manifests, wanted, live, self.owner, find_users)

        defined = index_crds(plan.writes)
        namespaces = {Ref.of(obj).name for obj in plan.writes if obj["kind"] == "Namespace"}

        def preview(obj: Json) -> PlanEntry | Finding | None:
            ref = Ref.of(obj)
            current = live.get(ref)
            try:
                result = self._dry_run(obj, current)
            except ApiError as error:
                missing = next((name for name, sign in _MISSING.items() if re.search(sign, str(error))), "")
                among_these = (
                    ref.namespace in namespaces if missing == "namespace" else ref.group_kind in defined
                )
                if missing and (among_these or coming(ref, missing)):
                    unchecked = diff_object(ref, current, obj) or PlanEntry("~", format_subject(ref))
                    return replace(unchecked, summary=_LATER, fields=(*unchecked.fields, f"({_LATER})"))
                return build_invalid("invalid-object", describe_rejection(ref, error))
            line = diff_object(ref, current, result)
            marks = "metadata.labels", "metadata.annotations"
            if not line and any(get_nested(result, mark) != get_nested(current, mark) for mark in marks):
                is_ours = get_nested(current, ("metadata", "labels", OWNER_LABEL)) == self.owner
                marking = "our notes on it are renewed" if is_ours else "is marked as ours"
                return PlanEntry("~", format_subject(ref), f"keeps its content, and {marking}")
            return line

        outcomes = map_concurrently(preview, plan.writes)
        writes = [
            obj for obj, outcome in zip(plan.writes, outcomes, strict=True) if isinstance(outcome, PlanEntry)
        ]
        lines = [outcome for outcome in outcomes if isinstance(outcome, PlanEntry)]
        findings += [outcome for outcome in outcomes if isinstance(outcome, Finding)]
        lines += map_concurrently(self._describe_release, plan.returns)
        plan = replace(plan, writes=writes, lines=lines + plan.lines)
        return replace(plan, live_bytes=len(json.dumps([live.get(ref) for ref in plan.touched]))), findings

    def _remove_our_fields(self, obj: Json, *, dry_run: bool) -> Json | None:
        """None for an object that cannot do without our fields, such as one whose content we replaced."""
        if would_be_emptied(obj):
            return None
        try:
            return self.api.apply(build_identity_manifest(obj), dry_run=dry_run)
        except ApiError as error:
            if error.code not in (400, 409, 422):
                raise
            return None

    def _describe_release(self, obj: Json) -> PlanEntry:
        ref, why = Ref.of(obj), "no longer in the inventory; it was there before us, so it stays"
        if (left := self._remove_our_fields(obj, dry_run=True)) is None:
            return PlanEntry("~", format_subject(ref), f"{why}, with our fields, which it needs")
        change = diff_object(ref, obj, left) or PlanEntry("~", format_subject(ref))
        return replace(change, summary=f"{why}, without our fields")

    def _release_object(self, obj: Json) -> None:
        if self._remove_our_fields(obj, dry_run=False) is None and self.api.get(Ref.of(obj)):
            self.api.patch(Ref.of(obj), WITHOUT_MARKS)

    def _dry_run(self, obj: Json, current: Json | None) -> Json:
        served = self.api.served.get(Ref.of(obj).group_kind)
        if not served or get_api_version(obj) not in served.versions:
            raise ApiError(
                404, {"message": f"the cluster does not serve {obj['kind']} in {obj['apiVersion']}"}
            )
        key = compute_digest(obj), get_nested(current, "metadata.resourceVersion", "")
        if key not in self._tried:
            self._tried[key] = self._write_object(obj, dry_run=True)
        return self._tried[key]

    def _write_object(self, obj: Json, *, dry_run: bool = False) -> Json:
        def write() -> Json:
            written = self.api.apply(obj, dry_run=dry_run)
            if not is_hand_edited(written):
                return written
            return self.api.replace(remove_hand_edits(written), dry_run=dry_run)

        return retry_on_conflict(write)

    def invalidate_schemas(self) -> None:
        """Forget what the server said before a release brought new CRDs."""
        self._tried.clear()
        self.api.rediscover()

    def apply(self, plan: ObjectPlan, timeout: float, log: Callable[[str], None]) -> None:
        self.write(plan, timeout, log)
        self.forget_unused_kinds(plan)

    def forget_unused_kinds(self, plan: ObjectPlan) -> None:
        """Call this once `plan` can no longer be rolled back, since a rollback recreates pruned objects."""
        self._record_kinds(set(plan.kinds))

    def write(self, plan: ObjectPlan, timeout: float, log: Callable[[str], None]) -> None:
        """Write the objects of `plan`, and then prune."""
        self._record_kinds(self._recorded | plan.kinds)
        foundations = [obj for obj in plan.writes if obj["kind"] in FOUNDATIONS]
        others = [obj for obj in plan.writes if obj["kind"] not in FOUNDATIONS]
        others.sort(key=lambda obj: obj["kind"] not in NEEDED_FIRST)
        for wave in (foundations, others):
            wait_for_kinds(self.api, wave, timeout, log)
            validated = {key for key, _ in self._tried}
            self._send_all(
                lambda obj: self._dry_run(obj, None), [o for o in wave if compute_digest(o) not in validated]
            )
            # GroupKind by kind, so that an object follows those that it refers to.
            for kind in dict.fromkeys(obj["kind"] for obj in wave):
                self._send_all(self._write_object, [obj for obj in wave if obj["kind"] == kind])
        wait_for_definitions(self.api, foundations, timeout, log)
        map_concurrently(self.api.delete, plan.deletes)
        map_concurrently(self._release_object, plan.returns)

    def _send_all(self, send: Callable[[Json], Json], objects: list[Json]) -> None:
        def attempt(obj: Json) -> str:
            try:
                send(obj)
            except ApiError as error:
                return describe_rejection(Ref.of(obj), error)
            return ""

        if rejections := [text for text in map_concurrently(attempt, objects) if text]:
            raise DeploymentError("\n  ".join(["the API server rejects:", *rejections]))

    def _record_kinds(self, kinds: set[GroupKind]) -> None:
        kinds = kinds - self._listed
        if not self.owner or kinds == self._recorded:
            return
        if kinds:
            metadata = {"name": self.record.name, "namespace": self.record.namespace}
            data = {"format": "1", "kinds": json.dumps(sorted(kinds))}
            self.api.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
        else:
            self.api.delete(self.record)
        self._recorded = kinds


def describe_rejection(ref: Ref, error: ApiError) -> str:
    if ref.kind == "Secret" and error.code not in (403, 404):
        # The server quotes what it rejects.
        paths = [cause.get("field", "") for cause in get_nested(error.status, "details.causes", [])]
        return (
            f"{ref}: the API server rejects {', '.join(paths) or 'it'} ({error.code}); is `data` base64 text?"
        )
    return f"{ref}: {re.sub(r'^failed to create typed patch object [(].*?[)]: ', '', str(error))}"
