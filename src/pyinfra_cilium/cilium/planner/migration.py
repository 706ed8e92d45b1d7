"""Plan a migration. It follows "Migrating a cluster to Cilium" in Cilium's documentation."""

from dataclasses import dataclass, field, replace

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.inspection.agents import get_agent_daemon_set
from pyinfra_cilium.cilium.inspection.other_cni import K3S_FLANNEL, OtherCni, find_other_cni
from pyinfra_cilium.cilium.migration import checks, old_cni, policies
from pyinfra_cilium.cilium.migration.progress import Progress, get_node_state, is_moved, parse_progress
from pyinfra_cilium.cilium.names import MIGRATION
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.observer.cluster import observe_cluster
from pyinfra_cilium.cilium.observer.workloads import list_old_pods
from pyinfra_cilium.cilium.planner.deploy import PlanOptions, plan_deploy
from pyinfra_cilium.cilium.planner.plan import CiliumPlan, build_desired_state
from pyinfra_cilium.cilium.planner.strategy import plan_strategy
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import (
    Finding,
    build_invalid,
    format_count,
    format_truncated_list,
    raise_for_findings,
)
from pyinfra_cilium.core.nested_dict import Json, merge_trees
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.engine.resume import describe_pending_actions, describe_rollback
from pyinfra_cilium.helm.changes import diff_values
from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.kube.api import make_collection_ref
from pyinfra_cilium.kube.ephemeral import PURPOSE
from pyinfra_cilium.kube.lease import describe_awaited_run
from pyinfra_cilium.kube.objects import Node, Ref

# With these values Cilium builds its own network beside the old one, and leaves every pod alone.
_BESIDE: Json = {
    "cni": {"customConf": True, "uninstall": False},
    "operator": {"unmanagedPodWatcher": {"restart": False}},
    "policyEnforcementMode": "never",
    "hostFirewall": {"enabled": False},
    "bpf": {"hostLegacyRouting": True},
}
RESUME_ADVICE = "to go on, run without cilium_pause"


@dataclass(frozen=True, kw_only=True)
class MigrationPlan(Plan):
    observed: Observed = field(repr=False)
    progress: Progress | None = None
    # The release as it runs beside the old CNI. None once every node has moved.
    hybrid_plan: CiliumPlan | None = field(default=None, repr=False)
    # The nodes that this run moves, in order, and whether it then stops.
    order: list[Node] = field(default_factory=list)
    pauses: bool = False


def plan_migration(context: CiliumContext, findings: list[Finding]) -> MigrationPlan:
    observed, format_title = observe_cluster(context), context.run.format_title
    other, begun = find_other_cni(observed), parse_progress(observed)
    progress = begun or (Progress(other.name, other.ranges) if other else None)
    if not progress:
        if not get_agent_daemon_set(observed):
            findings = [
                *findings,
                build_invalid("migration", "no other CNI runs here; use deploys/cilium.py"),
            ]
        notices = raise_for_findings(findings, context.settings.allow)
        return MigrationPlan(title=format_title("Migration to Cilium"), notices=notices, observed=observed)
    # The progress is the first thing that a migration writes, so every release is planned with it in place.
    observed = replace(observed, objects={MIGRATION: progress.build_config_map()} | observed.objects)
    findings = findings + _check_migration(context, observed, other, begun)
    # The inventory's own values are checked now, so that a mistake in them changes nothing.
    final = plan_deploy(context, observed, findings, PlanOptions(overrides={}))
    title = format_title(f"Migration from {progress.old_cni} to Cilium {final.desired.version}")
    plan = MigrationPlan(
        title=f"{title} ({format_count(len(observed.nodes), 'node')})",
        lines=final.lines,
        notices=final.notices,
        awaited=final.awaited,
        observed=observed,
        progress=progress,
    )
    if not progress.is_finishing:
        directories = {"cni": old_cni.K3S_DIRECTORIES} if progress.old_cni == K3S_FLANNEL else {}
        options = PlanOptions(with_objects=False, overrides=merge_trees(_BESIDE, directories))
        plan = _add_moves(
            context, replace(plan, hybrid_plan=plan_deploy(context, observed, [], options)), final
        )
    if advice := "" if plan.pauses else describe_manual_removal(observed, other):
        plan = replace(plan, remarks=[*plan.remarks, advice])
    elif not plan.pauses:
        lines = [PlanEntry("-", str(Ref.of(obj))) for obj in old_cni.list_workloads(context.api, other)]
        lines.append(PlanEntry("-", f"{progress.old_cni} on the hosts", "its links, routes, rules and files"))
        plan = replace(plan, lines=plan.lines + lines)
    hybrid, nodes = (
        plan.hybrid_plan and plan.hybrid_plan.fingerprint,
        sorted(node.name for node in plan.order),
    )
    return replace(
        plan, fingerprint=(hybrid, final.fingerprint, nodes, plan.pauses), stays_paused=not plan.has_work
    )


def _check_migration(
    context: CiliumContext, observed: Observed, other: OtherCni | None, begun: Progress | None
) -> list[Finding]:
    api, config = context.api, Config(build_desired_state(context.settings, observed, with_objects=False)[0])
    shells = context.run.discovery.map_shells_to_nodes(observed.nodes)
    findings = list(checks.check_nodes(observed.nodes, shells))
    findings += network_cleanup.find_stale_state([found[0] for found in shells.values()], "")[1]
    if not context.settings.verify:
        findings.append(
            build_invalid("migration", "each node is judged by the probes; unset cilium_verify=False")
        )
    if not begun and get_agent_daemon_set(observed) and observed.config.get("custom-cni-conf") != "true":
        message = "Cilium is a CNI here already; restart the other one's pods, and then remove it"
        findings.append(build_invalid("migration", message))
    if other and not (begun and begun.is_finishing):
        findings += checks.check_networks(config, other, observed)
        kinds = policies.get_policy_kinds(other, observed)
        listed = map_concurrently(
            lambda kind: list(api.items(make_collection_ref(*kind), labelSelector=f"!{PURPOSE}")), kinds
        )
        findings += policies.check_policies([obj for found in listed for obj in found], other, observed)
    budgets = list(api.items(make_collection_ref("policy", "PodDisruptionBudget")))
    return [*findings, *checks.check_pods(config, list_old_pods(api, config), budgets)]


def _add_moves(context: CiliumContext, plan: MigrationPlan, final: CiliumPlan) -> MigrationPlan:
    """The order is: an interrupted node, the canary, the workers, and the control plane."""
    hybrid, nodes = plan.hybrid_plan, plan.observed.nodes
    assert hybrid
    strategy, findings = plan_strategy(context, plan.observed, hybrid.desired.values, None, is_migration=True)
    raise_for_findings(findings, context.settings.allow)
    states = {n.name: state for n in nodes if (state := get_node_state(n, plan.observed.pending_state))}
    index = {name: position for position, name in enumerate(strategy.order)}
    order = sorted(
        (node for node in nodes if not is_moved(node)),
        key=lambda n: (
            n.name not in states,
            index.get(n.name) != 0,
            n.is_control_plane,
            index.get(n.name, len(index)),
        ),
    )
    moved_count = len(nodes) - len(order)
    if pauses := context.settings.pause and bool(order) and len(nodes) > 1:
        # An interrupted node is finished even so.
        order = order[:1] if states or not moved_count else []
    lines = list(hybrid.lines)
    remarks = [f"{moved_count} of {format_count(len(nodes), 'node')} moved so far"] if moved_count else []
    for state in states.values():
        lines += describe_rollback(state) if state.is_rolling_back else []
        remarks += [] if state.is_rolling_back else describe_pending_actions(state)
    if order:
        lines.append(
            PlanEntry(
                "~",
                "nodes",
                f"drained and moved one by one: {format_truncated_list(node.name for node in order)}",
            )
        )
    remarks.append("network policies are not enforced on a moved node until all have moved")
    if pauses:
        remarks.append(f"it pauses with one node moved; {RESUME_ADVICE}")
    else:
        lines += diff_values(hybrid.desired.values, final.desired.values, "values, at the end")
        lines += [*final.objects.lines, *final.kube_proxy.lines]
    awaited = list(dict.fromkeys(describe_awaited_run(plan.observed.lease_holder) + hybrid.awaited))
    return replace(plan, lines=lines, remarks=remarks, awaited=awaited, order=order, pauses=pauses)


def describe_manual_removal(observed: Observed, other: OtherCni | None) -> str:
    advice = old_cni.describe_manual_step(
        other, [host.name for host in observed.hosts if host.runs_k3s_flannel]
    )
    return f"the last step is yours: {advice}. Then run this again, to clean the hosts" if advice else ""
