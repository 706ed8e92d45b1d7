"""The versions that an upgrade passes through."""

from collections.abc import Mapping

from packaging.version import Version

from pyinfra_cilium.core.findings import Finding, build_invalid
from pyinfra_cilium.core.versions import get_minor


def plan_upgrade_path(
    running: str,
    target: str,
    stops: Mapping[tuple[int, int], str],
    *,
    missing_version_reason: str,
    downgrade: str,
) -> tuple[list[str], list[Finding]]:
    """Every version from `running` on, one minor at a time and the target last.

    `stops` has the patch to pass through for each minor. `downgrade` is the id of the finding for one.
    """
    findings = []
    going_down = Version(target) < Version(running)
    if going_down:
        message = f'{running} → {target} is a downgrade; set cilium_allow=["{downgrade}"]'
        findings.append(Finding(downgrade, message))
    (major, first), (target_major, last) = get_minor(running), get_minor(target)
    step = -1 if going_down else 1
    between = [(major, minor) for minor in range(first + step, last, step)]
    if major != target_major or not stops.keys() >= set(between):
        message = f"{running} → {target} skips a minor, and {missing_version_reason}; go a minor at a time"
        return [target], [*findings, build_invalid("upgrade-path", message)]
    path = [stops[minor] for minor in between]
    newest_patch = stops.get((major, first))
    if newest_patch and last > first and Version(newest_patch) > Version(running):
        path.insert(0, newest_patch)
    return [*path, target], findings
