"""Describe a rollout that `cilium_pause` has stopped after its canary."""

from datetime import UTC, datetime

from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import format_count

RESUME_ADVICE = "to go on, run without cilium_pause; to go back, run with the earlier inventory"


def describe_pause(observed: Observed) -> str:
    """Return an empty string unless a rollout is paused."""
    release, pause = observed.release, observed.pending_state and observed.pending_state.pause
    if not release or not pause:
        return ""
    days = (datetime.now(UTC) - pause.since).days
    age = f" ({format_count(days, 'day')} ago)" if days > 0 else ""
    revision = f"revision {release.revision} (Cilium {release.version})"
    return f"{revision} has been paused on {pause.canary} since {pause.since:%Y-%m-%d %H:%M} UTC{age}"
