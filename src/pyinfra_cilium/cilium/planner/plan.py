"""What the Cilium deploy will do, and its outline for a cluster that is not there yet."""

from dataclasses import dataclass, field, replace

from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.checks.target import select_target_version
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects.assemble import build_manifests
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.planner.adoption import Adoption
from pyinfra_cilium.cilium.planner.kube_proxy import KubeProxyPlan
from pyinfra_cilium.cilium.planner.release import ReleasePlan
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.layers import build_helm_layers, build_helm_values
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding, raise_for_findings
from pyinfra_cilium.core.nested_dict import Json, merge_trees
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.engine.strategy import RolloutStrategy
from pyinfra_cilium.helm.changes import diff_values
from pyinfra_cilium.host.state import HostState, PlannedCluster
from pyinfra_cilium.kube.health import WorkloadStatus
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.pruning import ObjectPlan, outline_manifests


@dataclass(frozen=True, kw_only=True)
class CiliumPlan(Plan):
    desired: Desired = field(repr=False)
    observed: Observed = field(repr=False)
    needs_cli: bool = False
    release: ReleasePlan = field(default_factory=ReleasePlan)
    adoption: Adoption = field(default_factory=Adoption)
    prerequisites: ObjectPlan = field(default_factory=ObjectPlan)
    objects: ObjectPlan = field(default_factory=ObjectPlan)
    kube_proxy: KubeProxyPlan = field(default_factory=KubeProxyPlan)
    health: list[WorkloadStatus] = field(default_factory=list)
    # What an earlier run has left unfinished, and this plan resumes.
    pending_state: ChangeState | None = None
    # The newest revision's rollout has not ended.
    is_rollout_pending: bool = False
    strategy: RolloutStrategy = field(default_factory=RolloutStrategy, repr=False)
    # Old and new agents cannot interoperate, so the first step replaces all at once.
    all_at_once: bool = False
    with_objects: bool = True

    @property
    def is_rolling_back(self) -> bool:
        return bool(self.pending_state and self.pending_state.is_rolling_back)

    @property
    def writes_to_cluster(self) -> bool:
        is_unfinished = (
            self.pending_state or self.is_rollout_pending or (self.observed.lease_holder and self.awaited)
        )
        has_changes = self.release.steps or self.prerequisites or self.objects or self.kube_proxy.lines
        return bool(has_changes or (is_unfinished and not self.stays_paused))


def build_desired_state(
    settings: Settings, observed: Observed, *, with_objects: bool, overrides: Json | None = None
) -> tuple[Desired, list[Finding]]:
    version = select_target_version(settings, observed)
    values, derived, findings = build_helm_layers(settings, observed, version)
    values = merge_trees(values, overrides or {})
    objects, more = build_manifests(settings, version, values) if with_objects else (Manifests(), [])
    return Desired(settings, version, values, objects, derived, overrides or {}), findings + more


def build_provisional_plan(
    settings: Settings,
    hosts: list[HostState],
    findings: list[Finding],
    title: str,
    planned: PlannedCluster | None,
) -> CiliumPlan:
    """For a cluster that is not there yet: what can be checked and shown without it."""
    observed = Observed(hosts=hosts)
    desired, more = build_desired_state(settings, observed, with_objects=True)
    if planned:
        values, _ = build_helm_values(settings, Observed.from_planned(planned), desired.version)
        desired = replace(desired, values=values)
    return CiliumPlan(
        title=f"Cilium {desired.version}{title}: the cluster is not there yet; it is checked later",
        lines=[
            PlanEntry("+", "release cilium"),
            *diff_values({}, desired.values),
            *outline_manifests(desired.manifests),
        ],
        notices=raise_for_findings(findings + more + run_preflight_checks(desired, observed), settings.allow),
        provisional=True,
        desired=desired,
        observed=observed,
    )
