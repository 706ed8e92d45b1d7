"""Write Cilium's release through the CLI, and replace its agents node by node."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.names import AGENTS, DISPLAY_NAMES, ENVOY, NAMESPACE, OPERATOR, RELEASE
from pyinfra_cilium.cilium.observer.sessions import SETTLE_SECONDS
from pyinfra_cilium.cilium.planner.plan import CiliumPlan
from pyinfra_cilium.cilium.steps.bgp_speakers import BgpSpeakers
from pyinfra_cilium.core.nested_dict import KeyPath, merge_trees
from pyinfra_cilium.engine.daemon_sets import DaemonSetUpdater
from pyinfra_cilium.engine.plan import RollbackResult, StepResult, Verifier
from pyinfra_cilium.engine.release import NewRevision, ReleaseManager
from pyinfra_cilium.engine.rolling_update import run_rolling_update
from pyinfra_cilium.engine.state import ChangeState, RollBackRelease
from pyinfra_cilium.engine.strategy import RolloutStrategy
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.release import Release, Revisions
from pyinfra_cilium.helm.update_strategy import apply_on_delete_override
from pyinfra_cilium.kube.health import list_workload_refs
from pyinfra_cilium.kube.waiter import RolloutFailed, wait_for_workloads

# The Helm key of the update strategy of each DaemonSet that is replaced node by node. A node's agent and
# its Envoy go together, since each is built for the other's version.
STRATEGIES: dict[str, KeyPath] = {AGENTS.name: ("updateStrategy",), ENVOY.name: ("envoy", "updateStrategy")}
# The chart's defaults for what `cilium upgrade` would fill in if an old revision's values lack it.
_NOT_INJECTED = {"kubeProxyReplacement": False, "k8sServiceHost": "", "k8sServicePort": ""}


def create_release_manager(context: CiliumContext, plan: CiliumPlan) -> ReleaseManager:
    def write_revision(revision: NewRevision) -> None:
        values = merge_trees(_NOT_INJECTED, revision.values) if revision.stored_chart else revision.values
        if revision.before and not plan.release.quiet:
            values = apply_on_delete_override(values, STRATEGIES)
        context.cli.change(
            "upgrade" if revision.before else "install",
            revision.version,
            record.add_release_metadata(values, revision.record),
            revision.stored_chart or context.charts.get_chart(revision.version),
            revision.record.run,
            revision.history,
        )

    return ReleaseManager(
        context.api,
        context.shell,
        name=RELEASE,
        namespace=NAMESPACE,
        title="Cilium",
        write_revision=write_revision,
        run_id=context.run.run_id,
        log=context.log,
        timeout=context.timeout,
        revisions=Revisions(plan.observed.release, plan.observed.deployed),
        health=plan.health,
        display_names=DISPLAY_NAMES,
        known_nodes={node.name for node in plan.observed.nodes},
    )


def update_agents(
    context: CiliumContext,
    strategy: RolloutStrategy,
    verifier: Verifier,
    release: Release,
    unavailable: Mapping[str, int],
    *,
    is_rollback: bool = False,
) -> StepResult:
    updater = DaemonSetUpdater(context.api, release.held, context.timeout)
    with updater.informer:
        updater.observe_availability(unavailable)
        if not is_rollback and updater.changes_image:
            _wait_for_operator(context, release, unavailable)
            updater.observe_availability(unavailable)
        if not is_rollback and AGENTS in release.held and not strategy.is_all_at_once:
            speakers = BgpSpeakers(
                context.api,
                lambda node: updater.is_reachable(node) and updater.has_ready_pod(AGENTS, node),
                min(SETTLE_SECONDS, context.timeout),
            )
            updater.start_condition = partial(speakers.has_redundant_sessions, restarted=updater.ready_since)
        return run_rolling_update(updater, strategy, verifier, context.timeout, context.log)


def roll_back_release(
    context: CiliumContext, plan: CiliumPlan, action: RollBackRelease, state: ChangeState
) -> RollbackResult:
    strategy = replace(plan.strategy, has_canary=False, pause=False)
    strategy = RolloutStrategy(strategy.order) if action.all_at_once else strategy
    revert_agents = partial(update_agents, context, strategy, Verifier(), is_rollback=True)
    return create_release_manager(context, plan).roll_back(action, state, revert_agents)


def _wait_for_operator(context: CiliumContext, release: Release, unavailable: Mapping[str, int]) -> None:
    """An agent of a new version waits for CRDs that only the new operator registers."""
    try:
        if str(OPERATOR) in unavailable and OPERATOR in list_workload_refs(release.objects):
            wait_for_workloads(context.api, [OPERATOR], context.timeout, context.log, unavailable)
    except RolloutFailed as error:
        # An operator pod that was unavailable before does not hold the agents back.
        if error.is_regression:
            raise
