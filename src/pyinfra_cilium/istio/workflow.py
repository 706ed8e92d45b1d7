"""Bring a cluster's Istio to what the inventory says."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from pyinfra_cilium.core.model import load_settings
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.engine.executor import ExecutionContext, execute_plan, wait_without_writes
from pyinfra_cilium.engine.plan import Transaction
from pyinfra_cilium.engine.store import StateStore
from pyinfra_cilium.istio.plan import JOURNAL, LEASE, IstioPlan, Planner, build_provisional_plan
from pyinfra_cilium.istio.settings import COMMON, IstioSettings, load_istio
from pyinfra_cilium.istio.steps import IstioSteps
from pyinfra_cilium.istio.tools import IstioBinaries
from pyinfra_cilium.kube.lease import acquire_lease
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions


class IstioWorkflow:
    options = WorkflowOptions(
        is_cluster_wide=True,
        is_shared_setting=IstioSettings.by_name.__contains__,
        records_name=True,
        is_sequential=True,
    )

    def __init__(self, hosts: dict[str, Json], keywords: Mapping[str, Any]) -> None:
        self.settings, findings = load_settings(RunSettings, hosts)
        self._istio, more = load_istio(hosts, {k: value for k, value in keywords.items() if k not in COMMON})
        self._findings = findings + more
        self._tools: IstioBinaries | None = None
        # Set once this run is about to write: who held the Lease when it planned, or an empty string.
        self._previous_holder: str | None = None

    def _get_tools(self, context: WorkflowContext) -> IstioBinaries:
        if not self._tools or self._tools.admin is not context.connection:
            self._tools = IstioBinaries(context.require_connection(), self._istio)
        return self._tools

    def build_plan(self, context: WorkflowContext) -> IstioPlan:
        findings, title = context.findings + self._findings, context.format_title("")
        if not context.connection:
            return build_provisional_plan(self._istio, self.settings, findings, title)
        shells, api, tools = context.discovery.shells, context.connection.api, self._get_tools(context)
        planner = Planner(
            shells, api, tools, self._istio, self.settings, context.run_id, self._previous_holder or ""
        )
        render = self._previous_holder is not None or context.is_plan_read
        return planner.plan(findings, title, render=render, cilium_may_change=context.is_deferred)

    def apply_plan(
        self, context: WorkflowContext, plan: IstioPlan, refresh_plan: Callable[[], IstioPlan]
    ) -> bool:
        tools, api = self._get_tools(context), context.require_connection().api
        create_steps = partial(IstioSteps, context, tools, self._istio, self.settings.timeout)

        def list_transactions() -> Iterator[Transaction]:
            current = refresh_plan()
            if current.pending_state and current.pending_state.is_rolling_back:
                yield create_steps(current).build_rollback_transaction(current.pending_state)
                current = refresh_plan()
            if current.steps:
                tools.install(current.mesh.version, with_helm=True)
            yield from create_steps(current).list_transactions()

        if self._istio.present:
            tools.install(plan.mesh.version, with_helm=bool(plan.steps))
        with api.transport.retry_for(self.settings.timeout):
            if not plan.writes_to_cluster:
                wait_without_writes(create_steps(plan).list_transactions())
                return False
            self._previous_holder = plan.other_run
            hold_lease = partial(acquire_lease, api, LEASE, context.run_id, context.log)
            engine = ExecutionContext(hold_lease, StateStore(api, JOURNAL), context.log)
            return execute_plan(engine, list_transactions())
