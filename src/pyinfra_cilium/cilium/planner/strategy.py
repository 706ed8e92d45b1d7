"""Choose the node that goes first, and with it the strategy of a rollout."""

from collections.abc import Sequence

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.observer.sessions import read_nodes_with_ready_agent
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.sampling import sample_evenly
from pyinfra_cilium.engine.strategy import RolloutStrategy, compute_max_unavailable, order_nodes
from pyinfra_cilium.kube.api import METADATA_ONLY, Api, make_collection_ref
from pyinfra_cilium.kube.ephemeral import PURPOSE
from pyinfra_cilium.kube.eviction import get_controller_kind
from pyinfra_cilium.kube.objects import Node
from pyinfra_cilium.kube.transport import ApiError

# Pods are counted on no more than this many nodes.
_MAX_CANDIDATES = 20
# The Cluster Autoscaler and Karpenter put these on a node that they are about to remove.
_REMOVAL_TAINTS = {
    "ToBeDeletedByClusterAutoscaler",
    "DeletionCandidateOfClusterAutoscaler",
    "karpenter.sh/disrupted",
}


def plan_strategy(
    context: CiliumContext,
    observed: Observed,
    values: Json,
    earlier: str | None,
    *,
    is_migration: bool = False,
) -> tuple[RolloutStrategy, list[Finding]]:
    """`earlier` is the canary of a paused or interrupted rollout. It stays the canary.

    A migration is planned before any node has an agent.
    """
    settings = context.settings
    nodes = [node for node in observed.nodes if node.is_linux and not node.dead]
    canary = None
    findings: list[Finding] = []
    if settings.canary is not False:
        with_agent = read_nodes_with_ready_agent(context.api, observed.nodes)
        sound = [node for node in nodes if node.name in with_agent or is_migration]
        if settings.canary:
            sound, findings = _select_named_nodes(context.api, settings.canary, observed.nodes, sound)
        canary = (
            earlier
            if any(node.name == earlier for node in sound)
            else _select_least_loaded_node(context, sound)
        )
    elif settings.pause:
        findings = [
            build_invalid("canary", "cilium_pause stops after the canary, and cilium_canary is False")
        ]
    max_unavailable = compute_max_unavailable(settings.max_unavailable, values, len(nodes))
    return RolloutStrategy(
        order_nodes(nodes, canary), bool(canary), max_unavailable, settings.pause
    ), findings


def _select_named_nodes(
    api: Api, canary: str, nodes: Sequence[Node], sound: list[Node]
) -> tuple[list[Node], list[Finding]]:
    """Those of the sound nodes that `cilium_canary` names."""
    names = {node.name for node in nodes if node.name == canary}
    try:
        if not names:
            selected = api.items(make_collection_ref("", "Node"), METADATA_ONLY, labelSelector=canary)
            names = {node["metadata"]["name"] for node in selected}
    except ApiError as error:
        if error.code != 400:
            raise
        return sound, [
            build_invalid("canary", f"cilium_canary is neither a node nor a label selector: {error}")
        ]
    if not names:
        known = format_truncated_list(sorted(node.name for node in nodes))
        return sound, [
            build_invalid("canary", f'cilium_canary "{canary}" matches no node; there are {known}')
        ]
    if chosen := [node for node in sound if node.name in names]:
        return chosen, []
    # A change may be the cure for agents that are down, so this must not stop it.
    return sound, [
        build_notice("canary", f'no node of cilium_canary "{canary}" has a ready agent, so it is not used')
    ]


def _select_least_loaded_node(context: CiliumContext, nodes: list[Node]) -> str | None:
    """Prefer a schedulable worker with application pods, since an empty node would show no harm to them."""

    def count_pods(node: str) -> tuple[str, int]:
        pods = context.api.items(
            make_collection_ref("", "Pod"),
            METADATA_ONLY,
            fieldSelector=f"spec.nodeName={node},status.phase=Running",
            labelSelector=f"app.kubernetes.io/part-of!=cilium,!{PURPOSE}",
        )
        return node, sum(get_controller_kind(pod) not in ("DaemonSet", "Node") for pod in pods)

    staying = [
        n for n in nodes if not n.cordoned and not any(t["key"] in _REMOVAL_TAINTS for t in n.taints)
    ] or nodes
    workers = [node for node in staying if not node.is_control_plane] or staying
    candidates, counts = sample_evenly([node.name for node in workers], _MAX_CANDIDATES), context.pod_counts
    counts.update(map_concurrently(count_pods, set(candidates) - counts.keys()))
    return min(candidates, key=lambda node: (not counts[node], counts[node]), default=None)
