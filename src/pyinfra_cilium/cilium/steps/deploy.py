"""The transactions of a Cilium plan: one for each Helm revision, and one for the removal of kube-proxy."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.objects.ipsec import get_ipsec_ref
from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, PEERING_POLICY
from pyinfra_cilium.cilium.planner.kube_proxy import DAEMON_SET
from pyinfra_cilium.cilium.planner.plan import CiliumPlan
from pyinfra_cilium.cilium.planner.prerequisites import select_release_dependencies
from pyinfra_cilium.cilium.planner.release import UpgradeStep
from pyinfra_cilium.cilium.probes.verifier import ConnectivityVerifier
from pyinfra_cilium.cilium.steps import health_checks
from pyinfra_cilium.cilium.steps.kube_proxy import list_removal_steps
from pyinfra_cilium.cilium.steps.release import create_release_manager, roll_back_release, update_agents
from pyinfra_cilium.cilium.steps.upgrade_preflight import remove_preflight, run_preflight
from pyinfra_cilium.cilium.versions import get_minor_row
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.objects import restore_object, snapshot_objects
from pyinfra_cilium.engine.plan import Step, StepResult, Transaction, Verifier
from pyinfra_cilium.engine.state import ChangeState, RestoreObject, RollBackRelease
from pyinfra_cilium.engine.strategy import RolloutStrategy
from pyinfra_cilium.helm.record import ReleaseMetadata
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.pruning import ObjectPlan

# The kinds that can say what the host firewall admits.
_HOST_RULE_KINDS = "CiliumClusterwideNetworkPolicy", "CiliumCIDRGroup", "CiliumNodeConfig", "Node"


class DeploySteps:
    def __init__(self, context: CiliumContext, plan: CiliumPlan) -> None:
        self._context, self._plan, self._manager = context, plan, create_release_manager(context, plan)
        has_host_rules = any(ref.kind in _HOST_RULE_KINDS for ref in plan.objects.touched)
        is_risky = plan.release.steps or plan.is_rollout_pending or plan.pending_state or has_host_rules
        self._verifier = ConnectivityVerifier(
            context,
            plan.strategy.order,
            may_lock_out=bool(is_risky) and Config(plan.desired).on("hostFirewall.enabled"),
            is_migration=plan.observed.is_migrating,
        )

    def list_transactions(self) -> list[Transaction]:
        context, plan = self._context, self._plan
        template = Transaction(
            verifier=self._verifier,
            rollback_handlers={
                RestoreObject: partial(restore_object, context.api),
                RollBackRelease: partial(roll_back_release, context, plan),
            },
            desired_digest=plan.desired.digest,
        )
        if plan.is_rolling_back:
            return [replace(template, resumed_state=plan.pending_state)]
        resumes_removal = bool(
            plan.kube_proxy.lines and plan.pending_state and DAEMON_SET in plan.pending_state.object_refs
        )
        # A takeover that restarts nothing cannot harm traffic.
        changes_release = plan.is_rollout_pending or (plan.release.steps and not plan.release.quiet)
        is_probed = changes_release or plan.objects or (plan.pending_state and not resumes_removal)
        verifier = self._verifier if is_probed else Verifier()
        transactions = [replace(template, steps=steps, verifier=verifier) for steps in self._group_steps()]
        if plan.kube_proxy.lines:
            order = sorted(
                (n.name for n in plan.observed.nodes), key=lambda n: (n not in plan.kube_proxy.shells, n)
            )
            # It has a baseline of its own, with the paths that the earlier transactions have brought.
            verifier = ConnectivityVerifier(context, order)
            steps = list_removal_steps(context, plan.kube_proxy, order, verifier)
            transactions.insert(
                0 if resumes_removal else len(transactions), replace(template, steps=steps, verifier=verifier)
            )
        transactions[0] = replace(transactions[0], resumed_state=plan.pending_state)
        transactions[-1] = replace(transactions[-1], after_commit=self._check_and_report)
        return transactions

    def _group_steps(self) -> Iterator[list[Step]]:
        """Cilium can be rolled back by one minor only, so each revision is committed before the next."""
        context, plan, release = self._context, self._plan, self._plan.release
        steps = [Step("prerequisites", self._apply_prerequisites)] if plan.writes_to_cluster else []
        if release.steps:
            steps += self._build_object_steps(select_release_dependencies(plan.objects, plan.desired.values))
        if release.unfinished_version and release.steps:
            steps.append(
                Step(
                    "finish",
                    lambda _: context.log(f"finishing the rollout of Cilium {release.unfinished_version}"),
                )
            )
            yield [*steps, self._build_rollout_step(is_first=True, is_last=False)]
            steps = []
        elif not release.steps and (
            plan.pending_state or plan.is_rollout_pending or not all(s.ready for s in plan.health)
        ):
            steps.append(self._build_rollout_step(is_first=True, is_last=True))
        has_old_policies = plan.with_objects and bool(plan.observed.list_kind(PEERING_POLICY))
        for upgrade in release.steps:
            if has_old_policies and not get_minor_row(upgrade.version).peering_policy:
                # The next agents ignore these policies, so what replaces them is applied first.
                steps += self._build_object_steps(plan.objects)
                has_old_policies = False
            steps += self._list_revision_steps(upgrade)
            if upgrade is not release.steps[-1]:
                yield steps
                steps = []
        if plan.with_objects:
            steps += self._build_object_steps(plan.objects)
            steps.append(Step("conditions", lambda _: health_checks.check_conditions(context, plan.desired)))
        yield steps

    def _apply_prerequisites(self, _: ChangeState) -> None:
        """These have no rollback: a CRD cannot lose a stored version, and the IPsec key only advances."""
        context = self._context
        if context.previous_holder or self._plan.pending_state:
            remove_preflight(context.api)
        context.unowned_applier.apply(self._plan.prerequisites, context.timeout, context.log)

    def _build_object_steps(self, objects: ObjectPlan) -> list[Step]:
        context, key_ref = self._context, get_ipsec_ref(self._plan.desired.values)

        def prepare_rollback() -> list[RestoreObject]:
            if self._plan.release.steps:
                # The release may have brought new CRDs, against which nothing is validated yet.
                context.applier.invalidate_schemas()
            writes = dict.fromkeys(map(Ref.of, objects.returns), Json())
            writes |= {Ref.of(obj): obj for obj in objects.writes}
            return [
                one for one in snapshot_objects(context.api, writes, objects.deletes) if one.ref != key_ref
            ]

        def apply_changes(_: ChangeState) -> None:
            with self._verifier.watch_writes(objects.touched):
                context.applier.write(objects, context.timeout, context.log)

        return [Step("objects", apply_changes, prepare_rollback)] if objects else []

    def _list_revision_steps(self, upgrade: UpgradeStep) -> Iterator[Step]:
        context, plan, release = self._context, self._plan, self._plan.release
        is_first, is_last = upgrade is release.steps[0], upgrade is release.steps[-1]

        def deploy(state: ChangeState) -> StepResult:
            if is_first:
                plan.adoption.apply(context.api)
                map_concurrently(context.api.delete, release.renewed)
            metadata = ReleaseMetadata(
                wanted=upgrade.wanted, gateway=release.gateway, written=plan.desired.derivable_paths
            )
            return self._manager.deploy_revision(upgrade.version, upgrade.values, metadata, state)

        if upgrade.preflight:
            yield Step(
                f"preflight/{upgrade.version}", lambda _: run_preflight(context, upgrade, plan.observed)
            )
        prepare_rollback = partial(self._manager.prepare_rollback, all_at_once=plan.all_at_once and is_first)
        yield Step(f"helm/cilium/{upgrade.version}", deploy, prepare_rollback)
        yield self._build_rollout_step(is_first=is_first, is_last=is_last)

    def _build_rollout_step(self, *, is_first: bool, is_last: bool) -> Step:
        plan = self._plan
        strategy = RolloutStrategy(plan.strategy.order) if plan.all_at_once and is_first else plan.strategy
        update_pods = (
            partial(update_agents, self._context, strategy, self._verifier)
            if plan.writes_to_cluster
            else None
        )
        return Step(
            "rollout", partial(self._manager.wait_for_rollout, update_pods=update_pods, is_last=is_last)
        )

    def _check_and_report(self) -> None:
        context, plan = self._context, self._plan
        if plan.with_objects and plan.writes_to_cluster:
            context.applier.forget_unused_kinds(plan.objects)
        joined_pods = (
            health_checks.list_agents_on_joined_nodes(context, plan.observed.nodes)
            if plan.release.running and plan.release.steps
            else []
        )
        if context.settings.status_check:
            health_checks.check_agents(context, joined_pods)
        if plan.with_objects:
            is_new = not plan.observed.list_kind(CLUSTER_CONFIG)
            health_checks.report_sessions(context, plan.desired, plan.observed.nodes, is_new=is_new)
