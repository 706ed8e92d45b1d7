"""A Helm revision that was begun and not finished."""

import time
from collections.abc import Iterable, Iterator

from pyinfra_cilium.core.findings import Finding, build_invalid
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.commands import is_running
from pyinfra_cilium.helm.record import is_written_by_us, parse_release_metadata
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.host.shell import Shell


def is_being_written(shells: Iterable[Shell], release: Release) -> bool | None:
    """Whether the program that began a pending revision is still at work. None if there is no telling."""
    stored = record.parse_release_metadata(release)
    shell = next((s for s in shells if stored.host in (s.name, record.encode_label(s.name))), None)
    return is_running(shell, stored.run) if shell and record.is_written_by_us(release) else None


def check_pending_revision(
    shells: Iterable[Shell],
    release: Release | None,
    timeout: float,
    other_run: str,
    remover: str = "the uninstall deploy",
) -> list[Finding]:
    """Why no new revision may follow `release` yet. `other_run` holds the Lease."""
    # While the Lease is another's, taking it settles whether our own pending revision is alive.
    if not release or (release.pending and other_run and record.is_written_by_us(release)):
        return []
    running = is_being_written(shells, release) if release.pending else None
    return list(check_unfinished_release(release, timeout, still_running=running, remover=remover))


def check_unfinished_release(
    release: Release | None,
    timeout: float,
    *,
    still_running: bool | None,
    remover: str = "the uninstall deploy",
) -> Iterator[Finding]:
    """`still_running`: whether the CLI that wrote our pending revision is at work. None if unknown."""
    if release is None:
        return
    what = f"revision {release.revision} of the release {release.name} is {release.status}"
    age = time.time() - release.written
    if release.status.startswith("uninstall"):
        yield build_invalid("pending-release", f"{what}; finish with {remover}")
    elif release.pending and (still_running or (still_running is None and age < timeout)):
        writer = (
            f"a run on {parse_release_metadata(release).host}"
            if is_written_by_us(release)
            else "something else"
        )
        yield build_invalid(
            "pending-release",
            f"{what}: {writer} began it {age:.0f} s ago and may still be at work; "
            f"run again when it is done, or when it is {timeout:g} s old (cilium_timeout)",
        )
