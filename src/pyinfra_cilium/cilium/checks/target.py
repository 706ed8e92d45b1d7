"""Select the version of a first install, and report a target that is not the newest."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from pyinfra_cilium.cilium.checks import defects, nodes
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_running_version, get_stored_version
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.layers import build_helm_values
from pyinfra_cilium.cilium.versions import KNOWN_VERSIONS, MINORS, get_minor_row
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice
from pyinfra_cilium.core.versions import get_minor, parse_kubernetes_minor, select_newest_patches


def _list_candidates(settings: Settings) -> list[str]:
    """Return the newest available patch of each minor, newest first. A pre-release is a last resort."""
    available = settings.chart_versions or list(KNOWN_VERSIONS)
    minimum = Version(settings.min_version_required or "0")
    eligible = [v for v in available if Version(v) >= minimum and not Version(v).is_prerelease]
    return list(reversed(select_newest_patches(eligible or available).values()))


def _find_kernel_errors(desired: Desired, observed: Observed) -> list[Finding]:
    findings = [*nodes.check_minimum_kernel(desired.version, observed), *defects.check(desired, observed)]
    return [finding for finding in findings if finding.level != "notice"]


def _supports_kubernetes(version: str, observed: Observed) -> bool:
    """A Kubernetes that is newer than the tested range counts as supported: no older minor tests it."""
    actual = parse_kubernetes_minor(observed.kubernetes)
    return actual is None or actual >= get_minor(get_minor_row(version).kubernetes[0])


def select_target_version(settings: Settings, observed: Observed) -> str:
    """Return the version that the inventory names, else the installed one, else that of a first install."""
    named = settings.version or settings.chart_version or settings.chart_url_version
    return (
        named
        or get_stored_version(observed)
        or get_running_version(observed)
        or _select_first_version(settings, observed)
    )


def _select_first_version(settings: Settings, observed: Observed) -> str:
    """Return the newest candidate that supports the cluster's kernels and Kubernetes.

    If Kubernetes is too old for all, it is the oldest that supports the kernels. If none supports the
    kernels, it is the newest, which the checks then reject.
    """
    candidates = _list_candidates(settings)
    selected = candidates[0]
    for version in candidates:
        if not _find_kernel_errors(
            Desired(settings, version, build_helm_values(settings, observed, version)[0]), observed
        ):
            selected = version
            if _supports_kubernetes(version, observed):
                break
    return selected


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    settings, version = desired.settings, desired.version
    if (archive_version := settings.chart_url_version) not in (None, version):
        message = (
            f"cilium_chart is version {archive_version} and cilium_version is {version}; keep one of them"
        )
        yield build_invalid("conflict", message)

    row = MINORS.get(get_minor(version))
    if row and Version(version) < Version(row.patch):
        new_defects = defects.find_new_defects(desired, observed, row.patch)
        if all(finding.level == "notice" for finding in new_defects):
            yield build_notice("newer-patch", f"Cilium {version} has a newer patch, {row.patch}")

    is_selected = not (settings.version or get_stored_version(observed) or get_running_version(observed))
    if is_selected and (newest := _list_candidates(settings)[0]) != version:
        errors = _find_kernel_errors(replace(desired, version=newest), observed)
        reason = errors[0].message if errors else f"it needs Kubernetes {get_minor_row(newest).kubernetes[0]}"
        yield build_notice("default-version", f"Cilium {version} is installed instead of {newest}: {reason}")
