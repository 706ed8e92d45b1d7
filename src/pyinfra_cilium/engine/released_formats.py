"""Convert the progress that f239050 and 21d069b stored, in a journal and in Helm's release, to a state."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import field, structs

from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.engine.objects import build_restore_actions
from pyinfra_cilium.engine.state import (
    ChangeState,
    ObjectSnapshot,
    Pause,
    Phase,
    RollbackAction,
    RollBackRelease,
)
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import OWNED
from pyinfra_cilium.kube.pruning import NEVER_PRUNED

_PAUSE_ANNOTATION = "pyinfra-cilium/paused"


class _Journal(msgspec.Struct):
    baseline: dict[str, Any] = field(name="baseline")
    release_rollback: tuple[int, dict[str, int]] = field(name="way_back")
    objects: list[tuple[Ref, dict[str, Any] | None]] = field(name="objects")
    rollback_reason: str = field(name="undoing")


class _Pause(msgspec.Struct):
    canary: str = field(name="node")
    since: datetime = field(name="since")


def convert_progress(journal_json: bytes, release: Release | None, lease_holder: str) -> ChangeState | None:
    """`journal_json` is of format 1, or empty. `release` is the newest revision."""
    stored, is_open = record.parse_release_metadata(release), record.is_in_progress(release, lease_holder)
    if not journal_json and not is_open:
        return None
    state, revision, unavailable = ChangeState(), stored.fallback, stored.unavailable
    actions: list[RollbackAction] = []
    if journal_json:
        journal = msgspec.json.decode(journal_json, type=_Journal)
        revision, unavailable = journal.release_rollback
        actions += build_restore_actions({ref: _convert_object(ref, obj) for ref, obj in journal.objects})
        state = ChangeState(baseline=journal.baseline, rollback_reason=journal.rollback_reason)
    if is_open and stored.undone and not state.rollback_reason:
        revision, unavailable = stored.fallback, stored.unavailable
        reason = "the change broke workloads of the release"
        state = structs.replace(state, desired_digest=stored.undone, rollback_reason=reason)
    if release and revision:
        actions.append(RollBackRelease(release.name, revision, unavailable, is_open and stored.together))
    if state.rollback_reason:
        state = structs.replace(state, phase=Phase.ROLLING_BACK)
    elif release and not journal_json and (text := release.annotations.get(_PAUSE_ANNOTATION)):
        pause = msgspec.json.decode(text, type=_Pause)
        state = structs.replace(state, phase=Phase.PAUSED, pause=Pause(pause.canary, pause.since))
    return structs.replace(state, rollback_actions=tuple(actions))


def _convert_object(ref: Ref, content: dict[str, Any] | None) -> ObjectSnapshot:
    """Format 1 does not say which objects the change deleted, so all that it could have deleted count."""
    is_shared = (
        ref.kind in NEVER_PRUNED or get_nested(content, ("metadata", "annotations", OWNED)) == "partly"
    )
    return ObjectSnapshot(content, is_deleted=bool(content) and not is_shared)
