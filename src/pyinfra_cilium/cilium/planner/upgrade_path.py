"""Where an upgrade of Cilium starts, and the versions that it passes through."""

from collections.abc import Sequence

from packaging.version import Version

from pyinfra_cilium.cilium.checks.defects import find_new_defects
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_agent_container, list_running_versions
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.versions import KNOWN_VERSIONS
from pyinfra_cilium.core.findings import Finding, build_notice, get_blocking_findings
from pyinfra_cilium.core.versions import count_minors_between, get_minor
from pyinfra_cilium.helm.chart_file import ChartLocation, classify_chart
from pyinfra_cilium.helm.path import plan_upgrade_path


def find_path_start(observed: Observed, target: str, *, is_open: bool) -> tuple[str | None, str | None]:
    """The version to start from, and the stored version if its rollout has to be finished first.

    `is_open` says that no run has seen the end of that rollout.
    """
    versions = list_running_versions(observed)
    if not versions:
        return None, None
    oldest, newest = versions[0], versions[-1]
    going_up = Version(target) >= Version(newest) or get_minor(target)[1] - get_minor(oldest)[1] > 1
    start = oldest if going_up else newest
    release = observed.release
    if not release or release.status != "deployed" or count_minors_between(start, release.version) > 1:
        return start, None
    stored = release.version
    if going_up:
        on_the_way = Version(start) <= Version(stored) < Version(target)
    else:
        on_the_way = Version(start) > Version(stored) > Version(target)
    outdated_pods = observed.agent_images - {get_agent_container(observed).get("image")}
    return start, stored if on_the_way and (is_open or outdated_pods) else None


def plan_cilium_path(running: str, desired: Desired, observed: Observed) -> tuple[list[str], list[Finding]]:
    """Return the versions from `running` to the target. Cilium supports one minor at a time, up or down.

    Each intermediate version is the newest available patch of its minor without a fatal defect.
    """
    settings, target = desired.settings, desired.version
    location = classify_chart(settings.chart)
    available: Sequence[str] = KNOWN_VERSIONS
    reason = "no known patch of a minor in between runs on this cluster"
    if location is ChartLocation.ARCHIVE_DIRECTORY:
        available = settings.chart_versions
        reason = "cilium_chart has no archive of a minor in between that runs on this cluster"
    elif location in (ChartLocation.ARCHIVE, ChartLocation.UNPACKED, ChartLocation.ARCHIVE_URL):
        available, reason = [], "cilium_chart holds one version, unlike a directory of archives"

    lowest, highest = sorted(map(get_minor, (running, target)))
    stops: dict[tuple[int, int], str] = {}
    stop_defects: dict[str, list[Finding]] = {}
    for version in sorted(available, key=Version, reverse=True) if lowest != highest else ():
        minor = get_minor(version)
        if lowest <= minor < highest and minor not in stops and not Version(version).is_prerelease:
            stop_defects[version] = find_new_defects(desired, observed, version)
            if not get_blocking_findings(stop_defects[version], settings.allow):
                stops[minor] = version

    path, findings = plan_upgrade_path(
        running, target, stops, missing_version_reason=reason, downgrade="downgrade"
    )
    return path, findings + [
        build_notice(defect.id, f"intermediate version {version}: {defect.message}")
        for version in path[:-1]
        for defect in stop_defects[version]
    ]
