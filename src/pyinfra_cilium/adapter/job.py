"""Run a workflow for one cluster in pyinfra's two passes.

pyinfra runs an operation's generator once to detect changes, again to execute, and not at all under
`--dry -y`. So a job plans when it is called, which happens under every flag and before any write, and its
generator only applies that plan. One of the hosts that execute does the work, and the others share its
outcome.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pyinfra.api import FunctionCommand, Host, State

from pyinfra_cilium.adapter import cluster_order
from pyinfra_cilium.adapter.callers import Callers
from pyinfra_cilium.adapter.commands import (
    build_command,
    build_failing_command,
    build_noop_change,
    report_failure,
)
from pyinfra_cilium.adapter.inventory import Overlay, list_cluster_hosts
from pyinfra_cilium.adapter.leader import LeaderElection
from pyinfra_cilium.adapter.reporter import Reporter
from pyinfra_cilium.adapter.run_state import Execution, ExecutionKey, get_run_state
from pyinfra_cilium.core.concurrency import Task
from pyinfra_cilium.core.findings import DeploymentError, Finding, PreflightError, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.core.report_file import APPLIED, INTERRUPTED, PAUSED
from pyinfra_cilium.host.settings import get_cluster_name
from pyinfra_cilium.host.shell import Shell, log_message, log_warning
from pyinfra_cilium.workarounds import leave_pool, require_gevent_patches, while_working
from pyinfra_cilium.workflows.protocol import Preview, Workflow, WorkflowContext

# It gets the data of each host of the cluster, by host name.
WorkflowFactory = Callable[[dict[str, Json]], Workflow[Any]]


class PlanChanged(DeploymentError):
    """The plan is no longer the one that a person confirmed."""


class Job:
    def __init__(self, host: Host, overlay: Overlay, create_workflow: WorkflowFactory) -> None:
        require_gevent_patches()
        self._caller, self._overlay, self._state = host, overlay, host.state
        self._hosts = list_cluster_hosts(host, overlay)
        self.workflow = create_workflow({one.name: data for one, data in self._hosts.items()})
        self._options, settings = self.workflow.options, self.workflow.settings
        self.callers = Callers(self._state)
        self.progress = cluster_order.ClusterProgress(
            get_cluster_name(self._hosts[host]),
            settings.stage,
            next(iter(self._hosts)),
            self.callers,
            self._options.pauses,
        )
        # Operations with this name do not count as earlier work.
        self.operation_name = ""
        # A deploy has one, and an operation has none.
        self.reporter: Reporter | None = None
        self._leader = LeaderElection(self._hosts, self.callers, self._options, settings.timeout)
        self._run_state, self._run_id = get_run_state(self._state), os.urandom(6).hex()
        self._preview: Task[Preview] | None = None
        self._shown: Preview | None = None
        self._is_confirmed = False
        self._notices: set[Finding] = set()

    @property
    def asks_first(self) -> bool:
        """Whether a person sees the plan before it is applied, as in any run without -y."""
        return bool(self._state.should_check_for_changes())

    @property
    def _host(self) -> Host:
        """The host under whose name the job prints."""
        return self._leader.connection.shell.host if self._leader.connection else self._caller

    @property
    def _siblings(self) -> list[cluster_order.ClusterProgress]:
        """All clusters of the same call of the deploy."""
        return (
            [job.progress for job in self._run_state.list_sibling_jobs(self)]
            if self._options.is_sequential
            else []
        )

    @contextmanager
    def _patch_and_report(self) -> Iterator[None]:
        is_local = self._options.execution_key is not None and not self._options.is_cluster_wide
        try:
            with while_working(self._state, [self._caller] if is_local else self._hosts):
                yield
        except DeploymentError as error:
            if self.reporter and not self._options.is_read_only:
                self.reporter.failed(error)
            raise

    # Planning

    def _build_context(self) -> WorkflowContext:
        state, leader, by_name = self._state, self._leader, {host.name: host for host in self._hosts}
        is_shown = not state.is_executing and (self.asks_first or state.config.DIFF)
        return WorkflowContext(
            cluster=self.progress.cluster,
            run_id=self._run_id,
            discovery=leader.discovery,
            connection=leader.connection,
            findings=[*leader.discovery.findings, *cluster_order.check_stages(self._siblings)],
            callers={host.name for host in self.callers.arguments},
            skipped_hosts=sorted(host.name for host in self.callers.skipped),
            inactive_hosts=[host.name for host in self._hosts if host not in state.active_hosts],
            unreachable_hosts=[h.name for h in self._hosts if not h.connected and state.is_host_in_limit(h)],
            has_limit=state.limit_hosts is not None,
            follows_operations=leader.follows_operations,
            is_deferred=leader.follows_operations and not state.is_executing,
            is_plan_read=is_shown or bool(self.reporter and self.reporter.is_read),
            shared=self._run_state.shared,
            open_shell=lambda name, settings: Shell(
                by_name[name], settings, self.callers.get_arguments(by_name[name])
            ),
            log=lambda message: log_message(self._host, message),
            warn=lambda message: log_warning(self._host, message),
            note=self._print_notices,
            show_plan=self._show_plan,
        )

    def _build_plan(self) -> Preview:
        if not self._state.is_executing:
            # With -y, any earlier operation may change something.
            total = sum(
                meta.ops_change if self.asks_first else meta.ops for meta in self._state.meta.values()
            )
            self._leader.follows_operations |= total > self._run_state.changing[self.operation_name]
        if self._options.has_leader:
            self._leader.refresh()
        plan: Preview = self.workflow.build_plan(self._build_context())
        if isinstance(plan, Plan):
            self.progress.is_paused = plan.stays_paused
            earlier = cluster_order.list_predecessors(self.progress, self._siblings) if plan.has_work else []
            remarks = (
                ["goes after: " + format_truncated_list(f'"{one.cluster}"' for one in earlier)]
                if earlier
                else []
            )
            lines = [*plan.lines, *filter(None, [self._leader.plan_name()])]
            return replace(plan, lines=lines, remarks=plan.remarks + remarks)
        if plan.has_work and not plan.provisional and not self._state.is_executing:
            # A failing status makes pyinfra exit non-zero even if it never gets to executing.
            self._state.failed_hosts.add(self._host)
        return plan

    def get_preview(self) -> Preview:
        """Plan and print, once for all callers."""

        def build_preview() -> Preview:
            with self._patch_and_report():
                self._show_plan(plan := self._build_plan())
                is_saved = (
                    self.reporter
                    and not self._options.is_read_only
                    and self.reporter.enforce_saved_plan(plan)
                )
            self._is_confirmed = bool(is_saved) or (
                self.asks_first and not plan.provisional and not self._state.is_executing
            )
            return plan

        # Later callers wait for a greenlet that is already running, never for a slot in pyinfra's pool.
        self._preview = self._preview or Task(build_preview)
        return self._preview.result()

    def _refresh_plan(self) -> Preview:
        plan = self._build_plan()
        if self._is_confirmed and plan.has_changes and plan.fingerprint != self.get_preview().fingerprint:
            raise PlanChanged(
                "the cluster changed after the plan was confirmed, so nothing was changed. "
                f"Run again for the new plan:\n{plan.summarize().format_text(detailed=False)}"
            )
        self._show_plan(plan)
        return plan

    def _show_plan(self, plan: Preview) -> None:
        summary, connection = plan.summarize(), self._leader.connection
        if not self._shown or self._shown.provisional or plan.fingerprint != self._shown.fingerprint:
            log_message(
                self._host, summary.format_text(detailed=self._state.config.DIFF).replace("\n", "\n    ")
            )
        self._print_notices(summary.notices)
        self._shown = plan
        if self.reporter:
            self.reporter.planned(
                plan, connection.cluster_uid if connection else getattr(plan, "cluster_uid", "")
            )

    def _print_notices(self, notices: Collection[Finding]) -> None:
        for finding in notices:
            if finding not in self._notices:
                self._notices.add(finding)
                log_warning(self._host, f"note: {finding}")
                if self.reporter:
                    self.reporter.noted(finding)

    # Executing

    def skip_host(self, host: Host) -> bool:
        """Record that the `_if` of `host` is false. True makes it execute after all, to report a failure."""
        self.callers.skipped.add(host)
        return not self.progress.execution and self.callers.have_all_declined and self.get_preview().has_work

    def _claim_execution(self, host: Host) -> Execution | None:
        """Return None to leave the work to a later host.

        The worker is always a host that has begun to execute, so that waiting for it cannot block the pool.
        """
        callers, has_work, has_leader = self.callers, self.get_preview().has_work, self._options.has_leader
        if host not in callers.skipped:
            callers.arrived.add(host)
        is_elected = has_leader and not self.progress.execution and self._leader.elect(has_work=has_work)
        if self.progress.execution:
            return self.progress.execution
        if is_elected:
            connection = self._leader.move_to_elected()
            execution = Execution(host if self._host in callers.declined else self._host)
            if self._options.execution_key is not None:
                key = ExecutionKey(
                    execution.worker.current_op_hash, connection.cluster_uid, self._options.execution_key
                )
                execution = self._run_state.executions.setdefault(key, execution)
        # Without a leader and with `_if`, only the last host knows which hosts are left out.
        elif not callers.have_all_arrived and (
            has_leader or any(one["_if"] for one in callers.arguments.values())
        ):
            callers.declined.add(host)
            return None
        else:
            if has_leader and has_work:
                self._leader.give_up()
            execution = Execution(host)
        self.progress.execution = execution
        return execution

    def generate_commands(self, host: Host) -> Iterator[FunctionCommand]:
        """The body of the job's operation on `host`."""
        try:
            plan = self.get_preview()
            execution = self._claim_execution(host) if self._state.is_executing else None
        except DeploymentError as error:
            yield from report_failure(host, error)
            return
        if execution and execution.worker is host and not execution.ended.is_set():
            yield from self._attempt_execution(execution, plan)
            return
        if execution:
            if len(self._siblings) > 1:
                leave_pool(execution.worker)
            execution.ended.wait()
        if execution and execution.failed:
            yield build_failing_command(DeploymentError(f"failed on {execution.worker}"))
        elif execution.changed if execution else plan.has_work:
            yield build_noop_change()
        else:
            host.noop(f"{plan.summarize().title} is up to date")

    def _attempt_execution(self, execution: Execution, plan: Preview) -> Iterator[FunctionCommand]:
        """Under `_retries`, pyinfra runs the generator again after a failure."""
        execution.attempts += 1
        execution.failed = True
        will_be_retried = execution.attempts <= (
            self.callers.arguments[execution.worker].get("_retries") or 0
        )
        # A workflow that has changes plans again by itself, under its Lease.
        may_be_stale = not plan.has_changes and (self.asks_first or _has_any_operation_changed(self._state))
        skip_reason = ""
        try:
            try:
                with self._patch_and_report():
                    if execution.attempts > 1 or plan.provisional or may_be_stale or self._leader.has_moved:
                        plan = self._refresh_plan()
                    if plan.has_work and self._options.is_sequential:
                        cluster_order.reject_unreachable_predecessors(self.progress, self._overlay)
                        skip_reason = cluster_order.wait_for_predecessors(
                            self.progress, self._siblings, execution.worker
                        )
            except DeploymentError as error:
                yield build_failing_command(error, ends_run=not will_be_retried)
                return
            if plan.has_work and not skip_reason:
                yield build_command(lambda: self._apply_plan(execution, plan), ends_run=not will_be_retried)
                return
            execution.failed = False
            if skip_reason:
                log_warning(self._host, skip_reason)
            else:
                execution.worker.noop(f"{plan.summarize().title} is up to date")
        except Exception:
            # pyinfra does not retry a generator that raises.
            will_be_retried = False
            raise
        finally:
            if not execution.failed or not will_be_retried:
                execution.ended.set()

    def _apply_plan(self, execution: Execution, plan: Preview) -> None:
        reporter = None if self._options.is_read_only else self.reporter
        with self._patch_and_report():
            if reporter:
                reporter.ended(INTERRUPTED)
            try:
                self._leader.record_name()
                self.progress.is_paused = self.workflow.apply_plan(
                    self._build_context(), plan, self._refresh_plan
                )
            except DeploymentError as failure:
                # What a failed attempt has left needs no confirmation. Another writer's change still does.
                self._is_confirmed &= isinstance(failure, PreflightError | PlanChanged)
                raise
        if reporter:
            reporter.ended(PAUSED if self.progress.is_paused else APPLIED)
        execution.changed, execution.failed = True, False


def _has_any_operation_changed(state: State) -> bool:
    metas = (data.operation_meta for operations in state.ops.values() for data in operations.values())
    return any(meta.is_complete() and meta.did_change() for meta in metas)
