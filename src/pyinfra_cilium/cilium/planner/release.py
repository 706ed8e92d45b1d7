"""The Helm revisions that take the Cilium release from what it is to what is wanted. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_pinned_version
from pyinfra_cilium.cilium.inspection.certificates import plan_renewals
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.planner.upgrade_path import find_path_start, plan_cilium_path
from pyinfra_cilium.cilium.values.layers import build_helm_values
from pyinfra_cilium.cilium.values.restarts import GATEWAY_STAMP, READERS, STAMPS, SWITCHES
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, merge_trees, remove_paths
from pyinfra_cilium.core.versions import count_minors_between, get_minor
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.changes import diff_values, summarize_revisions
from pyinfra_cilium.helm.drift import Drift, plan_drift_repair
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.diff import format_subject
from pyinfra_cilium.kube.objects import Ref


@dataclass(frozen=True)
class UpgradeStep:
    version: str
    values: Json = field(repr=False)
    # The digest of the inventory's share of the values.
    wanted: str
    # It enters a newer minor, so Cilium's pre-flight runs first.
    preflight: bool = False


@dataclass(frozen=True)
class ReleasePlan:
    # The version that the path starts from: that of the agents which are furthest from the target.
    running: str | None = None
    steps: tuple[UpgradeStep, ...] = ()
    drift: Drift = field(default_factory=Drift)
    # Names the Gateway API CRDs that the operator will start with.
    gateway: str = ""
    # The stored version, where its rollout must end before the first step.
    unfinished_version: str | None = None
    # A step that would do in place of `steps` if the chart renders it to the objects that are there already.
    takeover: UpgradeStep | None = None
    # The one step is that takeover. It only puts our record into a release that something else wrote.
    quiet: bool = False
    # The Secrets that are deleted first, so that the chart makes their certificates anew.
    renewed: tuple[Ref, ...] = ()

    @property
    def versions(self) -> list[str]:
        """Every version on the path, the running one first."""
        stops = [self.running, self.unfinished_version, *(step.version for step in self.steps)]
        return [version for version, _ in groupby(filter(None, stops))]

    def to_takeover(self) -> "ReleasePlan":
        assert self.takeover
        return replace(self, steps=(self.takeover,), quiet=True)


def plan_release(
    desired: Desired, observed: Observed, *, gateway: str, new_gateway: bool, is_open: bool
) -> tuple[ReleasePlan, list[Finding]]:
    """`new_gateway`: this run brings the Gateway API CRDs. `is_open`: a rollout was cut off."""
    release = observed.release
    running, unfinished_version = find_path_start(observed, desired.version, is_open=is_open)
    # Where a pinned image of another version is allowed, the agents stay as they are.
    is_pinned = running == get_pinned_version(desired.values, observed)
    start = running if running and not is_pinned else desired.version
    stored, wanted = record.parse_release_metadata(release), record.compute_values_digest(desired.values)
    drift, findings = plan_drift_repair(release, observed.objects, desired.settings.allow)
    renewed, notices = plan_renewals(desired.values, observed)
    renewals = [
        PlanEntry("~", format_subject(one.ref), f"its certificate ({one}) is renewed") for one in renewed
    ]
    drift, findings = replace(drift, lines=drift.lines + renewals), findings + notices
    kept = record.select_existing_values(release, SWITCHES + STAMPS)

    # The operator looks for Gateway API's CRDs only when it starts.
    needs_new_operator = bool(gateway) and (new_gateway or (bool(stored.sent) and stored.gateway != gateway))
    is_at_version = release and release.status == "deployed" and release.version == desired.version
    is_settled = is_at_version and count_minors_between(start, desired.version) <= 1
    takeover = None
    if release and is_settled and not drift.lines and not needs_new_operator:
        if stored.wanted == wanted and (record.is_written_by_us(release) or record.is_pristine(release)):
            return ReleasePlan(running, gateway=gateway), findings
        # The switches restart pods when they are first set, so they wait for a change that is real.
        if not all(get_nested(kept, switch) for switch in SWITCHES):
            takeover = UpgradeStep(desired.version, merge_trees(desired.values, kept), wanted)

    start = unfinished_version or start
    stops, path_findings = plan_cilium_path(start, desired, observed)
    ours = merge_trees(kept, _build_restart_values(release, drift, gateway))
    steps = []
    for before, version in pairwise([start, *stops]):
        values = desired.values
        if version != desired.version:
            values, _ = build_helm_values(desired.settings, observed, version, intermediate=True)
            values = merge_trees(values, desired.overrides)
        is_new_minor = get_minor(version) > get_minor(before)
        steps.append(
            UpgradeStep(
                version, merge_trees(values, ours), record.compute_values_digest(values), is_new_minor
            )
        )
    if off := [".".join(switch) for switch in SWITCHES if get_nested(desired.values, switch) is False]:
        findings.append(
            build_notice(
                "roll-out", f"{', '.join(off)}: your false is overruled, so that settings reach the pods"
            )
        )
    plan = ReleasePlan(running, tuple(steps), drift, gateway, unfinished_version, takeover)
    return replace(plan, renewed=tuple(one.ref for one in renewed)), findings + path_findings


def _build_restart_values(release: Release | None, drift: Drift, gateway: str) -> Json:
    """The values that restart pods for a changed ConfigMap, for a repaired one, and for new Gateway CRDs."""
    revision = str(release.revision + 1 if release else 1)
    repaired = [ref.name for ref in drift.edited if ref.kind == "ConfigMap"]
    components = [component for name in repaired for component in READERS.get(name, ())]
    return merge_trees(
        *(build_nested(switch, True) for switch in SWITCHES),
        *(build_nested(record.get_restart_annotation_path(component), revision) for component in components),
        build_nested(GATEWAY_STAMP, gateway) if gateway else {},
    )


def describe_release(desired: Desired, observed: Observed, plan: ReleasePlan) -> list[PlanEntry]:
    """What the inventory sets comes first. The values that only restart pods are left to that remark."""
    if not plan.steps:
        return []
    release, base = observed.release, observed.deployed or observed.release
    lines = [
        PlanEntry("~" if release else "+", "release cilium", text) for text in _summarize_steps(release, plan)
    ]
    before = record.remove_release_metadata(base.values) if base else {}
    old, new = (remove_paths(values, SWITCHES + STAMPS) for values in (before, plan.steps[-1].values))
    return [*diff_values(old, new, first=desired.written), *lines, *plan.drift.lines]


def _summarize_steps(release: Release | None, plan: ReleasePlan) -> Iterator[str]:
    if plan.quiet:
        yield "taken over as it is"
        return
    if plan.unfinished_version:
        yield f"the rollout of {plan.unfinished_version} is finished first"
    with_preflight = tuple(step.version for step in plan.steps if step.preflight)
    versions = [plan.unfinished_version or plan.running, *(step.version for step in plan.steps)]
    for summary in summarize_revisions(release, versions):
        yield f"{summary}, after Cilium's pre-flight" if summary.endswith(with_preflight) else summary
