"""Read what an earlier run left unfinished, and describe it in a plan."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.released_formats import convert_progress
from pyinfra_cilium.engine.state import ChangeState, Phase
from pyinfra_cilium.engine.store import StateStore
from pyinfra_cilium.helm.record import is_written_by_us
from pyinfra_cilium.helm.release import Release


def load_pending_state(
    store: StateStore, journal: Json | None, releases: Sequence[Release], lease_holder: str
) -> ChangeState | None:
    """Return the stored state, reconciled with `releases`, the newest revision of each release."""
    stored = store.load(journal) if journal else b""
    if isinstance(stored, ChangeState):
        state: ChangeState | None = stored
    else:
        candidates: Sequence[Release | None] = releases or [None]
        converted = (convert_progress(stored, release, lease_holder) for release in candidates)
        state = next(filter(None, converted), None)
    if not state:
        return None
    # Another writer's revision is never superseded. It becomes the target of a later rollback.
    outdated = [state.get_release_rollback(one.name) for one in releases if not is_written_by_us(one)]
    kept = tuple(action for action in state.rollback_actions if action not in outdated)
    if state.pause and not any(release.held and is_written_by_us(release) for release in releases):
        state = structs.replace(state, phase=Phase.APPLYING, pause=None)
    return structs.replace(state, rollback_actions=kept)


def describe_rollback(state: ChangeState) -> list[PlanEntry]:
    """Return the plan's lines for a state that is being rolled back."""
    lines = [action.describe() for action in state.rollback_actions]
    prefixed = [replace(line, summary=f"rollback: {line.summary}") for line in lines]
    return [
        PlanEntry("~", "the last change", "its rollback was interrupted, and is finished first"),
        *prefixed,
    ]


def describe_pending_actions(state: ChangeState | None) -> list[str]:
    """Return the plan's remarks for a state that the run resumes."""
    lines = [action.describe() for action in state.rollback_actions] if state else []
    return [f"if the unfinished change fails: {line.subject}: {line.summary}" for line in lines]
