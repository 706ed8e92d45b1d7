"""Migrate a cluster from another CNI: one transaction for each release, each node, and the old CNI."""

from collections.abc import Callable, Iterator

from msgspec import structs

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.clients.context import CiliumContext, CiliumInventory
from pyinfra_cilium.cilium.inspection.other_cni import find_other_cni
from pyinfra_cilium.cilium.migration import old_cni, progress
from pyinfra_cilium.cilium.migration.progress import NODE_CONFIG, Progress
from pyinfra_cilium.cilium.names import MIGRATION
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.observer.cluster import observe_cluster
from pyinfra_cilium.cilium.observer.workloads import list_old_pods
from pyinfra_cilium.cilium.planner.deploy import PlanOptions, plan_deploy
from pyinfra_cilium.cilium.planner.migration import (
    RESUME_ADVICE,
    MigrationPlan,
    describe_manual_removal,
    plan_migration,
)
from pyinfra_cilium.cilium.planner.plan import CiliumPlan
from pyinfra_cilium.cilium.probes.verifier import ConnectivityVerifier
from pyinfra_cilium.cilium.settings.load import is_cluster_setting
from pyinfra_cilium.cilium.steps.deploy import DeploySteps
from pyinfra_cilium.cilium.steps.node_migration import NodeMigrator, restart_pods
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, Finding, PreflightError, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.plan import Paused, Step, Transaction
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.kube.eviction import remove_workload
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.read import read_nodes
from pyinfra_cilium.kube.waiter import wait_for_kinds, wait_until
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions

_OLD_CNI_SCOPE = "old-cni"


class MigrateWorkflow:
    def __init__(self, hosts: dict[str, Json]) -> None:
        self._inventory = CiliumInventory(hosts)
        self.settings = self._inventory.settings
        self.options = WorkflowOptions(
            is_cluster_wide=True,
            is_shared_setting=is_cluster_setting,
            records_name=True,
            is_sequential=True,
            pauses=self.settings.pause,
        )

    def build_plan(self, run: WorkflowContext) -> MigrationPlan:
        plan = plan_migration(self._inventory.get_context(run), run.findings + self._inventory.findings)
        if plan.lines and "migrate" not in self.settings.allow:
            run.show_plan(plan)
            harm = "every pod is restarted with a new address"
            raise PreflightError(Finding("migrate", f'{harm}; set cilium_allow=["migrate"] to do the above'))
        return plan

    def apply_plan(
        self, run: WorkflowContext, plan: MigrationPlan, refresh_plan: Callable[[], MigrationPlan]
    ) -> bool:
        context = self._inventory.get_context(run)

        def list_transactions() -> Iterator[Transaction | Paused]:
            current = refresh_plan()
            if current.hybrid_plan and current.hybrid_plan.is_rolling_back:
                yield from DeploySteps(context, current.hybrid_plan).list_transactions()
                current = refresh_plan()
            if current.progress and current.hybrid_plan:
                context.api.apply(current.progress.build_config_map())
                yield from _move_nodes(context, current, current.hybrid_plan)
                context.api.apply(structs.replace(current.progress, is_finishing=True).build_config_map())
            if current.progress:
                yield from _finish_migration(context, current.progress)

        context.install_cli()
        return context.execute(list_transactions(), plan.observed.lease_holder)


def _move_nodes(
    context: CiliumContext, plan: MigrationPlan, hybrid_plan: CiliumPlan
) -> Iterator[Transaction | Paused]:
    config, is_prepared = Config(hybrid_plan.desired), False

    def prepare_cluster() -> Iterator[Transaction]:
        if hybrid_plan.has_work:
            yield from DeploySteps(context, hybrid_plan).list_transactions()
        wait_for_kinds(context.api, [_build_node_config(config)], context.timeout, context.log)
        context.api.apply(_build_node_config(config))

    for number, node in enumerate(plan.order, 1):
        state = progress.get_node_state(node, plan.observed.pending_state)
        # An interrupted node goes first, since any other transaction would replace its state.
        if not is_prepared and not (state and state is plan.observed.pending_state):
            yield from prepare_cluster()
            is_prepared = True
        context.log(f"moving {node.name} ({number} of {len(plan.order)})")
        yield NodeMigrator(context, config, node.name).build_transaction(state)
    if not is_prepared:
        yield from prepare_cluster()
    if plan.pauses:
        context.log(f"paused; {RESUME_ADVICE}")
        yield Paused()
    if late := [node.name for node in read_nodes(context.api) if not progress.is_moved(node)]:
        raise DeploymentError(
            f"{format_truncated_list(late)} joined during the move; add them to the inventory, and run again"
        )


def _finish_migration(context: CiliumContext, old: Progress) -> Iterator[Transaction | Paused]:
    api = context.api

    def plan_final_release() -> CiliumPlan:
        api.rediscover()
        return plan_deploy(context, observe_cluster(context), [], PlanOptions(overrides={}))

    final = plan_final_release()
    if final.is_rolling_back:
        yield from DeploySteps(context, final).list_transactions()
        final = plan_final_release()
    if final.has_work:
        context.log("every node has moved; going to the inventory's own values")
        yield from DeploySteps(context, final).list_transactions()
    config, other, pending = (
        Config(final.desired),
        find_other_cni(final.observed),
        final.observed.pending_state,
    )
    # A pod may have been starting on the old network just as its node moved.
    restart = Step("restart-pods", lambda _: restart_pods(context, list_old_pods(api, config)))
    if advice := describe_manual_removal(final.observed, other):
        yield Transaction([restart], scope=_OLD_CNI_SCOPE)
        context.warn(f"every pod is on Cilium; {advice}")
        yield Paused()

    def remove_old_cni(_: ChangeState) -> None:
        context.log(f"removing {old.old_cni}")
        for workload in old_cni.list_workloads(api, other):
            remove_workload(api, Ref.of(workload), context.timeout, context.log)
        nodes = read_nodes(api)
        shells = [found[0] for found in context.run.discovery.map_shells_to_nodes(nodes).values()]
        context.note(
            network_cleanup.remove_stale_state(
                shells, old_cni.build_cleanup_script(old.old_cni, old.ranges, config.text("cni.confPath"))
            )
        )
        map_concurrently(lambda node: old_cni.remove_node_annotations(api, node), nodes)
        wait_until(lambda: old_cni.describe_network_taints(read_nodes(api)), context.timeout, context.log)

    yield Transaction(
        [restart, Step("remove-old-cni", remove_old_cni)],
        ConnectivityVerifier(context, irreversible_change=f"{old.old_cni} is removed"),
        scope=_OLD_CNI_SCOPE,
        resumed_state=pending if pending and pending.scope == _OLD_CNI_SCOPE else None,
    )
    api.delete(NODE_CONFIG)
    progress.unmark_nodes(api, read_nodes(api))
    api.delete(MIGRATION)
    context.log(f"the cluster runs on Cilium, and {old.old_cni} is gone")


def _build_node_config(config: Config) -> Json:
    defaults = {
        "write-cni-conf-when-ready": f"{config.text('cni.hostConfDirMountPath')}/05-cilium.conflist",
        "custom-cni-conf": "false",
        "cni-exclusive": config.text("cni.exclusive"),
    }
    return {
        "apiVersion": f"{GROUP}/v2",
        "kind": NODE_CONFIG.kind,
        "metadata": {"name": NODE_CONFIG.name, "namespace": NODE_CONFIG.namespace},
        "spec": {"nodeSelector": {"matchLabels": {progress.LABEL: "true"}}, "defaults": defaults},
    }
