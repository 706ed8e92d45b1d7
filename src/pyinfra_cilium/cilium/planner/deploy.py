"""The one function that makes the Cilium plan, for a dry run and for a real one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyinfra_cilium.cilium.checks import changes, mesh, takeover
from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.clients.renderer import Rendering
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_running_version, list_running_versions
from pyinfra_cilium.cilium.inspection.pause import RESUME_ADVICE, describe_pause
from pyinfra_cilium.cilium.names import AGENTS, DISPLAY_NAMES, ENVOY, RELEASE
from pyinfra_cilium.cilium.objects.gateway import (
    GATEWAY_GROUP,
    Bundle,
    compute_gateway_stamp,
    select_gateway_bundle,
)
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.objects.resets import describe_session_resets
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.observer.references import observe_references
from pyinfra_cilium.cilium.observer.sessions import describe_down_sessions, evaluate_desired_conditions
from pyinfra_cilium.cilium.planner.adoption import Adoption, may_need_adoption, plan_adoption
from pyinfra_cilium.cilium.planner.defaults import find_changed_defaults, set_options
from pyinfra_cilium.cilium.planner.kube_proxy import KubeProxyPlan, plan_removal
from pyinfra_cilium.cilium.planner.plan import CiliumPlan, build_desired_state
from pyinfra_cilium.cilium.planner.prerequisites import plan_prerequisites
from pyinfra_cilium.cilium.planner.release import ReleasePlan, UpgradeStep, describe_release, plan_release
from pyinfra_cilium.cilium.planner.strategy import plan_strategy
from pyinfra_cilium.cilium.values.restarts import remove_restart_annotations
from pyinfra_cilium.cilium.values.written import add_variable_names
from pyinfra_cilium.core.diff import PlanEntry, diff_fields
from pyinfra_cilium.core.findings import (
    Finding,
    PreflightError,
    build_invalid,
    build_notice,
    format_count,
    format_truncated_list,
    get_blocking_findings,
    raise_for_findings,
)
from pyinfra_cilium.core.nested_dict import Json, get_nested, project_fields
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.engine.resume import describe_pending_actions, describe_rollback
from pyinfra_cilium.engine.state import CLUSTER_SCOPE, ChangeState
from pyinfra_cilium.engine.store import check_snapshot_size
from pyinfra_cilium.engine.strategy import RolloutStrategy
from pyinfra_cilium.helm import record, storage
from pyinfra_cilium.helm.changes import diff_chart_objects, get_pod_templates, list_images, list_restarts
from pyinfra_cilium.helm.pending import check_pending_revision
from pyinfra_cilium.kube.health import WorkloadStatus, list_workload_refs
from pyinfra_cilium.kube.lease import describe_awaited_run
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.pruning import ObjectPlan
from pyinfra_cilium.kube.references import find_users_of, list_names_in_values
from pyinfra_cilium.kube.waiter import get_workload_statuses


@dataclass(frozen=True)
class PlanOptions:
    title: str = ""
    with_objects: bool = True
    # A person reads the plan, so that even the chart of a first install is rendered.
    is_read: bool = False
    # Set by a migration: the values that it lays over the inventory's, which are empty in its last phase.
    # `cilium_install_only` and `cilium_pause` then do not apply, and with overrides kube-proxy stays.
    overrides: Json | None = None


def plan_deploy(
    context: CiliumContext, observed: Observed, findings: list[Finding], options: PlanOptions
) -> CiliumPlan:
    settings, run, is_migration = context.settings, context.run, options.overrides is not None
    findings = [*findings, *context.cli_findings]
    # An earlier operation of this run is yet to take the release from its HelmChart.
    is_handed_over = bool(
        run.is_deferred and "takeover" in settings.allow and takeover.find_other_manager(observed)
    )
    if is_handed_over:
        kept = {r: obj for r, obj in observed.objects.items() if (r.kind, r.name) != ("HelmChart", RELEASE)}
        observed = replace(observed, objects=kept)
    desired, more = build_desired_state(
        settings, observed, with_objects=options.with_objects, overrides=options.overrides
    )
    observed = observe_references(context, observed, desired)
    run.shared.desired[run.cluster] = desired
    more += mesh.check(desired, {name: one for name, one in run.shared.desired.items() if one is not desired})
    title, manager = (
        f"{options.title} ({format_count(len(observed.nodes), 'node')})",
        takeover.find_other_manager(observed),
    )
    if settings.install_only and not is_migration and (manager or _is_installed(observed)):
        title = f"Cilium{title} is left alone, as cilium_install_only says"
        return CiliumPlan(
            title=title,
            notices=raise_for_findings(findings, settings.allow),
            desired=desired,
            observed=observed,
        )
    if manager:
        raise_for_findings([*findings, takeover.build_managed_elsewhere_error(manager)], settings.allow)
    if observed.is_migrating and not is_migration:
        more.append(
            build_invalid("migration", "a move to Cilium is half done; finish it with deploys/migrate.py")
        )
    planner = _Planner(context, desired, observed, findings + more, replace(options, title=title))
    if planner.pending and planner.pending.is_rolling_back:
        return planner.plan_rollback(planner.pending)
    return replace(planner.plan_changes(), provisional=is_handed_over)


def _is_installed(observed: Observed) -> bool:
    """A first install of ours that never gave a node its network, or is not verified yet, does not count."""
    has_failed = record.parse_release_metadata(observed.release).sent and not any(
        node.ready for node in observed.nodes
    )
    baseline = observed.pending_state and observed.pending_state.baseline
    return (
        bool(get_running_version(observed))
        and not has_failed
        and not (baseline and baseline["working"] is None)
    )


class _Planner:
    """It collects the findings and remarks of each part of one plan."""

    def __init__(
        self,
        context: CiliumContext,
        desired: Desired,
        observed: Observed,
        findings: list[Finding],
        options: PlanOptions,
    ) -> None:
        self.context, self.desired, self.observed, self.findings = context, desired, observed, findings
        self.options, self.allow, release, state = (
            options,
            desired.settings.allow,
            observed.release,
            observed.pending_state,
        )
        self.pending = state if state and state.scope == CLUSTER_SCOPE else None
        self.rollback = self.pending and self.pending.get_release_rollback(RELEASE)
        self.held = release.held if release else ()
        self.is_open = bool(
            self.held or (release and self.rollback and self.rollback.revision < release.revision)
        )
        self.pauses = desired.settings.pause and options.overrides is None
        self.remarks: list[str] = []
        workloads = {
            ref: observed.objects.get(ref) for ref in list_workload_refs(release.objects if release else [])
        }
        self.health = get_workload_statuses(context.api, workloads, observed.nodes, DISPLAY_NAMES)
        self.findings += check_pending_revision(
            context.run.discovery.shells, release, context.timeout, observed.lease_holder
        )
        self._may_render = True
        self._restarts_agents = False

    def _build_plan(self, versions: Iterable[str], **fields: Any) -> CiliumPlan:
        return CiliumPlan(
            title=f"Cilium {' → '.join(versions)}{self.options.title}",
            notices=raise_for_findings(self.findings, self.allow),
            desired=self.desired,
            observed=self.observed,
            health=self.health,
            needs_cli=not fields.get("stays_paused"),
            pending_state=self.pending,
            is_rollout_pending=self.is_open,
            with_objects=self.options.with_objects,
            **fields,
        )

    def plan_rollback(self, state: ChangeState) -> CiliumPlan:
        lines, strategy = [*self.context.plan_cli(), *describe_rollback(state)], self._plan_strategy()
        return self._build_plan(
            list_running_versions(self.observed)[-1:], lines=lines, fingerprint="rollback", strategy=strategy
        )

    def plan_changes(self) -> CiliumPlan:
        context, desired, observed, settings = (
            self.context,
            self.desired,
            self.observed,
            self.desired.settings,
        )
        self._run_checks()
        cli_lines = context.plan_cli()
        bundle = select_gateway_bundle(settings, observed, desired.version, desired.values)
        prerequisites, more = plan_prerequisites(context, desired, observed, bundle)
        self.findings += more
        release = self._plan_release(bundle)
        pause = describe_pause(observed)
        if observed.release and pause and self.pauses and (release.unfinished_version or not release.steps):
            remarks = [f"{pause}, and nothing else changes meanwhile", RESUME_ADVICE]
            return self._build_plan([observed.release.version], remarks=remarks, stays_paused=True)
        self._resolve_charts(release.steps)
        all_at_once = bool(
            self.held and self.rollback and self.rollback.all_at_once
        ) or changes.needs_all_at_once(self.findings)
        objects = self._plan_objects(release, bundle) if self.options.with_objects else ObjectPlan()
        kube_proxy, more = (KubeProxyPlan(), []) if desired.overrides else plan_removal(context, observed)
        self.findings += [*more, *check_snapshot_size(objects.live_bytes)]
        adoption, rendered_lines = self._plan_chart(
            release, shown=self.options.is_read, needed=bool(prerequisites)
        )
        is_rolling = self.held or (release.running and release.steps and not release.quiet)
        strategy = self._plan_strategy() if is_rolling else RolloutStrategy()
        self.remarks += [f"{pause}; this run ends that pause"] if pause else []
        self._explain_rollout(release, strategy, all_at_once=all_at_once)
        awaited = self._list_awaited(release)
        if settings.list_images:
            self._list_images(release)
        return self._build_plan(
            release.versions,
            lines=[
                *describe_release(desired, observed, release),
                *prerequisites.lines,
                *adoption.lines,
                *rendered_lines,
                *objects.lines,
                *kube_proxy.lines,
                *cli_lines,
            ],
            remarks=self.remarks + describe_pending_actions(self.pending),
            awaited=awaited,
            fingerprint=(
                observed.release and observed.release.revision,
                [(step.version, step.wanted) for step in release.steps],
                release.drift.lines,
                prerequisites.fingerprint,
                objects.fingerprint,
                kube_proxy.lines,
                (settings.canary, settings.max_unavailable, self.pauses),
            ),
            release=release,
            adoption=adoption,
            prerequisites=prerequisites,
            objects=objects,
            kube_proxy=kube_proxy,
            strategy=strategy,
            all_at_once=all_at_once,
        )

    def _plan_strategy(self) -> RolloutStrategy:
        state = self.pending or ChangeState()
        earlier = (
            state.pause.canary if state.pause else next(iter(get_nested(state.baseline, "nodes", [])), None)
        )
        strategy, findings = plan_strategy(self.context, self.observed, self.desired.values, earlier)
        self.findings += findings
        return replace(strategy, pause=self.pauses)

    def _explain_rollout(self, release: ReleasePlan, strategy: RolloutStrategy, *, all_at_once: bool) -> None:
        if self.held or self._restarts_agents:
            self.remarks.append(
                f"rollout: {(RolloutStrategy(strategy.order) if all_at_once else strategy).describe()}"
            )
        if all_at_once and strategy.pause:
            message = "old and new agents cannot share this change, so it cannot pause; unset cilium_pause"
            self.findings.append(build_invalid("canary", message))
        self.findings += changes.check_on_delete_workloads(
            self.desired, self._by_hand, is_changing=bool(release.steps)
        )

    @property
    def _by_hand(self) -> list[WorkloadStatus]:
        """The workloads with old pods that the user's own OnDelete leaves alone."""
        return [
            state for state in self.health if state.requires_manual_restart and state.ref not in self.held
        ]

    def _run_checks(self) -> None:
        # A plan made from settings that were not understood would only add false findings.
        understood = not any(f.level == "invalid" and f.id != "pending-release" for f in self.findings)
        self.findings += run_preflight_checks(self.desired, self.observed)
        if not understood:
            raise_for_findings(self.findings, self.allow)
        # With a problem known, the chart would only repeat it in its own words.
        self._may_render = not get_blocking_findings(self.findings, self.allow)
        self.findings += add_variable_names(self.desired.settings, changes.check(self.desired, self.observed))
        if dead := [node.name for node in self.observed.nodes if node.dead]:
            message = f"not waited for, as their kubelets are silent: {format_truncated_list(dead)}"
            self.findings.append(build_notice("dead-node", message))

    def _resolve_charts(self, steps: Iterable[UpgradeStep]) -> None:
        """Get each chart before the first write. A missing one is reported once, and nothing is rendered."""
        try:
            for step in steps if self._may_render else ():
                self.context.charts.get_chart(step.version, self.observed.deployed)
        except PreflightError as refusal:
            self.findings += refusal.problems
            self._may_render = False

    def _render_chart(self, step: UpgradeStep) -> Rendering:
        self._resolve_charts([step])
        installed = self.context.get_rendering_cli_version() if self._may_render else None
        rendering = self.context.renderer.attempt(step.version, step.values, self.observed, installed)
        if rendering.problem:
            self.findings.append(rendering.problem)
        return rendering

    def _plan_release(self, bundle: Bundle | None) -> ReleasePlan:
        desired, observed = self.desired, self.observed
        gateway = (
            compute_gateway_stamp(observed, bundle)
            if get_nested(desired.values, "gatewayAPI.enabled")
            else ""
        )
        release, findings = plan_release(
            desired, observed, gateway=gateway, new_gateway=bool(bundle), is_open=self.is_open
        )
        # Without a valid upgrade path, the charts of its steps are not worth a second error.
        self._may_render &= not any(finding.level == "invalid" for finding in findings)
        if release.takeover and observed.release:
            rendered = self._render_chart(release.takeover).objects
            if rendered is not None and not diff_chart_objects(observed.release.objects, rendered):
                release = release.to_takeover()
                findings = [finding for finding in findings if finding.id != "roll-out"]
        if self.held and desired.version in list_running_versions(observed):
            # Going back from a rollout that has not ended is no downgrade.
            findings = [finding for finding in findings if finding.id != "downgrade"]
        self.findings += findings
        if release.steps:
            self.findings += takeover.check_lost_values(desired, observed, is_metadata_only=release.quiet)
        return release

    def _plan_objects(self, release: ReleasePlan, bundle: Bundle | None) -> ObjectPlan:
        manifests = self.desired.manifests
        objects, findings = self.context.applier.plan(
            manifests,
            self.observed.objects,
            partial(self._is_coming, release, bundle),
            partial(self._find_users, release),
        )
        self.findings += findings
        if objects:
            self.remarks += describe_session_resets(manifests, self.observed)
        return objects

    def _find_users(self, plan: ReleasePlan, leaving: dict[Ref, Json], staying: list[Json]) -> dict[Ref, str]:
        """Pruning comes after the release has changed, so it is the new chart's objects that count."""
        release, named = self.observed.release, {"the release": list_names_in_values(self.desired.values)}
        users = find_users_of(leaving, staying, named)
        if not release or not plan.steps or users.keys() <= find_users_of(leaving, [], named).keys():
            return users
        if (rendered := self._render_chart(plan.steps[-1]).objects) is None:
            return users
        old = {Ref.of(obj) for obj in release.objects}
        return find_users_of(leaving, [*rendered, *(obj for obj in staying if Ref.of(obj) not in old)], named)

    def _is_coming(self, release: ReleasePlan, bundle: Bundle | None, ref: Ref, missing: str) -> bool:
        """Whether this run may yet bring what the server needs to validate an object."""
        is_under_way = bool(release.steps or self.observed.lease_holder) or not all(
            state.ready for state in self.health
        )
        if missing == "network":
            return is_under_way
        if missing == "namespace":
            # The chart's own namespaces are cilium-secrets and cilium-spire.
            return is_under_way and ref.namespace.startswith("cilium-")
        if ref.group == GATEWAY_GROUP:
            return bool(bundle)
        is_same_minor = release.running and get_minor(release.running) == get_minor(self.desired.version)
        may_bring_schema = bool(self.observed.lease_holder) or not is_same_minor
        return ref.group == GROUP and is_under_way and (missing == "kind" or may_bring_schema)

    def _plan_chart(
        self, release: ReleasePlan, *, shown: bool, needed: bool
    ) -> tuple[Adoption, list[PlanEntry]]:
        """What happens to the chart's objects. The CLI renders before its own first write, so the chart is
        rendered here only to tell what restarts, for a reader, or where something else is written before
        that.
        """
        observed, settings, steps = self.observed, self.desired.settings, release.steps
        adopting = may_need_adoption(settings, observed)
        has_earlier_writes = adopting or len(steps) > 1 or any(step.preflight for step in steps)
        if not steps and self.held and observed.release:
            self._explain_restarts(
                observed.release.objects, observed.release.objects, release, observed.objects
            )
        if not steps or not (shown or needed or has_earlier_writes or release.running):
            return Adoption(), []
        *_, (rendered, obstacle, _) = map(self._render_chart, steps)
        adoption, findings = (
            plan_adoption(self.context.api, settings, rendered) if adopting else (Adoption(), [])
        )
        self.findings += findings
        if rendered is None:
            self._restarts_agents = bool(release.running) and not release.quiet
            self.remarks.append(f"the chart's objects and restarts could not be rendered: {obstacle}")
            return adoption, []
        if base := observed.deployed or observed.release:
            old = base.objects
        else:
            old = [
                project_fields(adoption.live[Ref.of(obj)], obj)
                for obj in rendered
                if Ref.of(obj) in adoption.live
            ]
        self._explain_restarts(old, rendered, release, adoption.live | observed.objects)
        old, rendered = remove_restart_annotations(old), remove_restart_annotations(rendered)
        if not base or base.version == steps[-1].version:
            return adoption, diff_chart_objects(old, rendered)
        defaults = find_changed_defaults(
            old, rendered, record.remove_release_metadata(base.values), steps[-1].values
        )
        lines = [
            PlanEntry("~", "new default", text)
            for key, (was, now) in defaults.items()
            for text in diff_fields({key: was}, {key: now})
        ]
        old = set_options(old, {key: now for key, (_, now) in defaults.items()})
        return adoption, lines + diff_chart_objects(old, rendered)

    def _explain_restarts(
        self, old: list[Json], new: list[Json], release: ReleasePlan, live: dict[Ref, Json]
    ) -> None:
        restarted = list_restarts(old, new, live, release.drift.edited, self._read_previous_templates())
        if release.running:
            self.remarks.append(f"restarts: {', '.join(restarted.values()) or 'nothing'}")
        self._restarts_agents = AGENTS in restarted or ENVOY in restarted

    def _read_previous_templates(self) -> dict[Ref, Json | None]:
        """After several unfinished revisions in a row, the old pods may be of any of them."""
        newest, earlier = self.observed.release, None
        if newest and self.held and self.rollback and self.rollback.revision == newest.revision - 1:
            earlier = storage.read_revision(
                self.context.api, newest.name, newest.namespace, newest.revision - 1
            )
        templates = get_pod_templates(earlier.objects if earlier else [])
        return {ref: templates.get(ref) for ref in self.held}

    def _list_awaited(self, release: ReleasePlan) -> list[str]:
        """What keeps a cluster from being green, though it may need no write."""
        awaited = describe_awaited_run(self.observed.lease_holder)
        if release.steps:
            return awaited
        awaited += [str(state) for state in self.health if not state.ready and state not in self._by_hand]
        if self.is_open and not awaited:
            awaited.append("the end of a rollout that an earlier run began")
        if self.pending:
            awaited.append("the probes of a change that an earlier run began")
        if self.options.with_objects:
            judged = evaluate_desired_conditions(self.desired, self.observed.objects)
            awaited += [f"{verdict.ref} ({verdict.message})" for verdict in judged if verdict.settled]
            if self.desired.settings.bgp_wait and (
                down := describe_down_sessions(self.context.api, self.observed.nodes)
            ):
                awaited.append(down)
        return awaited

    def _list_images(self, release: ReleasePlan) -> None:
        steps = release.steps or [UpgradeStep(self.desired.version, self.desired.values, "")]
        renderings = [self._render_chart(step) for step in steps]
        obstacles = {rendering.obstacle for rendering in renderings} if self._may_render else set()
        for obstacle in obstacles - {""}:
            self.findings.append(build_invalid("images", f"the images cannot be listed: {obstacle}"))
        found = list_images([rendering.objects for rendering in renderings])
        self.remarks += [f"image: {image}" for image in sorted(set(found))]
