"""Remove kube-proxy from a cluster whose agents have replaced it."""

from collections.abc import Sequence

import yaml

from pyinfra_cilium.cilium.clients.agent_health import MAX_CONCURRENCY, read_agent_status
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.planner.kube_proxy import (
    DAEMON_SET,
    KUBEADM_CONFIG,
    LEFTOVERS,
    PROXY_CONFIG,
    KubeProxyPlan,
)
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.engine.objects import snapshot_objects
from pyinfra_cilium.engine.plan import Step, StepResult, Verifier
from pyinfra_cilium.engine.rolling_update import NodeStatus, NodeUpdater, run_rolling_update
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.engine.strategy import RolloutStrategy
from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.eviction import remove_workload
from pyinfra_cilium.kube.read import read_nodes, read_pods


class _RuleCleaner(NodeUpdater):
    def __init__(self, context: CiliumContext, plan: KubeProxyPlan) -> None:
        self._context, self._shells, self.nodes = context, plan.shells, plan.shells.keys()
        self._cleaned: set[str] = set()

    def get_status(self, node: str) -> NodeStatus:
        return NodeStatus.READY if node in self._cleaned else NodeStatus.OUTDATED

    def start_update(self, nodes: Sequence[str]) -> None:
        self._context.note(
            network_cleanup.remove_stale_state([self._shells[node] for node in nodes], LEFTOVERS)
        )
        self._cleaned.update(nodes)


def list_removal_steps(
    context: CiliumContext, plan: KubeProxyPlan, order: Sequence[str], verifier: Verifier
) -> list[Step]:
    api = context.api
    writes = (
        {KUBEADM_CONFIG: {"data": {"ClusterConfiguration": yaml.safe_dump(plan.kubeadm)}}}
        if plan.kubeadm
        else {}
    )

    def delete_objects(_: ChangeState) -> None:
        context.log("every agent has replaced kube-proxy; removing it")
        for ref, patch in writes.items():
            api.patch(ref, patch)
        remove_workload(api, DAEMON_SET, context.timeout, context.log)
        api.delete(PROXY_CONFIG)

    def clean_nodes(_: ChangeState) -> StepResult:
        # Its rules outlive it and still carry traffic, so a regression shows only where they are removed.
        strategy = RolloutStrategy(order, has_canary=True)
        return run_rolling_update(
            _RuleCleaner(context, plan), strategy, verifier, context.timeout, context.log
        )

    return [
        Step("kube-proxy/check", lambda _: _require_replacement(api)),
        Step(
            "kube-proxy/objects",
            delete_objects,
            lambda: snapshot_objects(api, writes, [DAEMON_SET, PROXY_CONFIG]),
        ),
        Step("kube-proxy/rules", clean_nodes),
    ]


def _require_replacement(api: Api) -> None:
    """Each agent is asked, since a CiliumNodeConfig or an old pod may differ from the release."""

    def node_if_replaced(pod: Json) -> str:
        mode = get_nested(read_agent_status(api, pod), "kube-proxy-replacement.mode")
        return str(pod["spec"]["nodeName"]) if mode == "True" else ""

    alive = {node.name for node in read_nodes(api) if not node.dead and node.is_linux}
    pods = (pod for pod in read_pods(api, api.get(AGENTS) or {}) if pod["spec"].get("nodeName") in alive)
    if lacking := alive - set(map_concurrently(node_if_replaced, pods, max_concurrency=MAX_CONCURRENCY)):
        raise DeploymentError(
            f"kube-proxy stays, since no agent replaces it on {format_truncated_list(sorted(lacking))}"
        )
