"""The stored progress of a change. Every key is explicit, since later releases must read it."""

from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar, Self

from msgspec import Struct, field, structs

from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.nested_dict import KeyPath
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.references import NEEDED_FIRST

CLUSTER_SCOPE = "cluster"


class Phase(StrEnum):
    APPLYING = "applying"
    VERIFYING = "verifying"
    PAUSED = "paused"
    ROLLING_BACK = "rolling-back"


class _Action(Struct, frozen=True, tag_field="type"):
    # Whether a failed attempt stays in the state for the next run. Otherwise it is reported once.
    is_required: ClassVar[bool] = True

    @property
    def subject(self) -> str:
        """What the action restores. A state has one action for each subject."""
        raise NotImplementedError


class ObjectSnapshot(Struct, frozen=True):
    """An object before one write."""

    # None if it did not exist.
    content: dict[str, Any] | None = field(name="content")
    # The paths at which the write sets a non-empty value.
    written_paths: tuple[KeyPath, ...] = field(name="writtenPaths", default=())
    is_deleted: bool = field(name="deleted", default=False)


class RestoreObject(_Action, frozen=True, tag="restore-object"):
    is_required: ClassVar[bool] = False
    ref: Ref = field(name="ref")
    # Oldest first. A resumed change may write an object again, after another writer has changed it.
    snapshots: tuple[ObjectSnapshot, ...] = field(name="snapshots")

    @property
    def subject(self) -> str:
        return str(self.ref)

    @property
    def priority(self) -> int:
        """Deletions come last, so that a policy which admits traffic is never missing."""
        return int(self.ref.kind not in NEEDED_FIRST) if self.snapshots[0].content else 2

    def merge(self, later: Self) -> Self:
        added = tuple(snapshot for snapshot in later.snapshots if snapshot != self.snapshots[-1])
        return structs.replace(self, snapshots=self.snapshots + added)

    def describe(self) -> PlanEntry:
        if self.snapshots[0].content:
            return PlanEntry("~", self.subject, "restore the fields that the change wrote")
        return PlanEntry("-", self.subject, "delete it, if the change created it")


class RollBackRelease(_Action, frozen=True, tag="roll-back-release"):
    # After the objects, so that the old pods find their old Secrets.
    priority: ClassVar[int] = 3
    name: str = field(name="name")
    revision: int = field(name="revision")
    # For each workload that ran in `revision`, the number of its pods that were unavailable.
    unavailable: dict[str, int] = field(name="unavailable")
    # Old and new pods cannot interoperate, so all are replaced at once.
    all_at_once: bool = field(name="allAtOnce", default=False)

    @property
    def subject(self) -> str:
        return f"release {self.name}"

    def merge(self, later: Self) -> Self:
        return structs.replace(self, all_at_once=self.all_at_once or later.all_at_once)

    def describe(self) -> PlanEntry:
        return PlanEntry("~", self.subject, f"restore the chart and values of revision {self.revision}")


class RevertNodeCni(_Action, frozen=True, tag="revert-node-cni"):
    priority: ClassVar[int] = 4
    node: str = field(name="node")
    # False while the node is only cordoned and drained.
    has_switched: bool = field(name="switched", default=False)

    @property
    def subject(self) -> str:
        return f"Node/{self.node}"

    def merge(self, later: Self) -> Self:
        return later if later.has_switched else self

    def describe(self) -> PlanEntry:
        return PlanEntry("~", self.subject, "restore the old CNI, and uncordon")


RollbackAction = RestoreObject | RollBackRelease | RevertNodeCni


class Pause(Struct, frozen=True):
    canary: str = field(name="canary")
    since: datetime = field(name="since")


class ChangeState(Struct, frozen=True):
    """The one record of a transaction's progress. A cluster without one is idle."""

    # `CLUSTER_SCOPE`, or the part that the transaction changes, such as `node/<name>`.
    scope: str = field(name="scope", default=CLUSTER_SCOPE)
    phase: Phase = field(name="phase", default=Phase.APPLYING)
    # The step that was started last.
    step_id: str = field(name="step", default="")
    # The digest of the inventory's request. An earlier release stored only its start, or nothing.
    desired_digest: str = field(name="desiredDigest", default="")
    # What the verifier measured before the first write.
    baseline: dict[str, Any] | None = field(name="baseline", default=None)
    rollback_actions: tuple[RollbackAction, ...] = field(name="rollbackActions", default=())
    rollback_reason: str = field(name="rollbackReason", default="")
    pause: Pause | None = field(name="pause", default=None)

    def __repr__(self) -> str:
        """The snapshots may hold Secrets."""
        return f"<{self.scope}: {self.phase}>"

    @property
    def is_rolling_back(self) -> bool:
        return self.phase is Phase.ROLLING_BACK

    @property
    def object_refs(self) -> list[Ref]:
        return [action.ref for action in self.rollback_actions if isinstance(action, RestoreObject)]

    def get_release_rollback(self, name: str) -> RollBackRelease | None:
        releases = (action for action in self.rollback_actions if isinstance(action, RollBackRelease))
        return next((action for action in releases if action.name == name), None)
