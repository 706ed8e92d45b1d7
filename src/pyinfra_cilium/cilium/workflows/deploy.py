"""Bring a cluster's Cilium to what the inventory says."""

from collections.abc import Callable, Iterator

from pyinfra_cilium.cilium.clients.context import CiliumInventory
from pyinfra_cilium.cilium.inspection.pause import RESUME_ADVICE
from pyinfra_cilium.cilium.observer.cluster import observe_cluster
from pyinfra_cilium.cilium.planner.deploy import PlanOptions, plan_deploy
from pyinfra_cilium.cilium.planner.plan import CiliumPlan, build_provisional_plan
from pyinfra_cilium.cilium.settings.load import is_cluster_setting
from pyinfra_cilium.cilium.steps.deploy import DeploySteps
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.executor import wait_without_writes
from pyinfra_cilium.engine.plan import Paused, Transaction
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions


class DeployWorkflow:
    def __init__(self, hosts: dict[str, Json], execution_key: str | None = None) -> None:
        """With `execution_key` it is the operation, which changes the release and no other object."""
        self._inventory, self._is_deploy = CiliumInventory(hosts), execution_key is None
        self.settings = self._inventory.settings
        self.options = WorkflowOptions(
            execution_key,
            is_cluster_wide=True,
            is_shared_setting=is_cluster_setting,
            records_name=True,
            is_sequential=self._is_deploy,
            pauses=self.settings.pause,
        )

    def build_plan(self, run: WorkflowContext) -> CiliumPlan:
        findings, title = run.findings + self._inventory.findings, run.format_title("")
        if not run.connection:
            hosts = run.discovery.list_node_states([], run.callers)
            return build_provisional_plan(
                self.settings, hosts, findings, title, run.shared.planned.get(run.cluster)
            )
        context = self._inventory.get_context(run)
        options = PlanOptions(title, with_objects=self._is_deploy, is_read=run.is_plan_read)
        return plan_deploy(context, observe_cluster(context), findings, options)

    def apply_plan(
        self, run: WorkflowContext, plan: CiliumPlan, refresh_plan: Callable[[], CiliumPlan]
    ) -> bool:
        context = self._inventory.get_context(run)

        def list_transactions() -> Iterator[Transaction | Paused]:
            current = refresh_plan()
            if current.is_rolling_back:
                yield from DeploySteps(context, current).list_transactions()
                current = refresh_plan()
            yield from (
                [Paused()] if current.stays_paused else DeploySteps(context, current).list_transactions()
            )

        # A plan that only records the cluster's name, as with `cilium_install_only`, needs no CLI.
        if plan.needs_cli:
            context.install_cli()
        if not plan.writes_to_cluster:
            with context.api.transport.retry_for(context.timeout):
                wait_without_writes(DeploySteps(context, plan).list_transactions() if plan.awaited else [])
            return plan.stays_paused
        if is_paused := context.execute(list_transactions(), plan.observed.lease_holder):
            run.log(RESUME_ADVICE)
        return is_paused
