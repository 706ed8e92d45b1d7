"""Choose the cluster's own pods that a probe connects to, in the middle of a rollout.

Probe pods bring a policy for themselves, so only a pod of the user's shows that new agents shut pods off.
"""

from collections.abc import Collection
from typing import NamedTuple

from pyinfra_cilium.cilium.names import CONFIG
from pyinfra_cilium.cilium.observer.workloads import list_networked_pods
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.core.sampling import sample_evenly
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.objects import get_namespaced_name

_MAX_PER_NODE = 5
# With any of these options, the agents let through what a policy denies.
_NOT_ENFORCING = {"enable-policy": "never", "policy-audit-mode": "true", "enable-k8s-networkpolicy": "false"}


class RunningPod(NamedTuple):
    # As `namespace/name`.
    name: str
    ip: str
    port: int


ByNode = dict[str, list[RunningPod]]


def sample_pods(api: Api, nodes: Collection[str]) -> ByNode:
    """A few of each node. None while policies are not enforced, as the change may rightly begin to."""
    config = get_nested(api.get(CONFIG), "data", {})
    if any(config.get(option) == value for option, value in _NOT_ENFORCING.items()):
        return {}
    return {
        node: [pods[name] for name in sample_evenly(pods, _MAX_PER_NODE)]
        for node, pods in _list_by_node(api, nodes).items()
    }


def find_named_pods(api: Api, nodes: Collection[str], names: Collection[str]) -> ByNode:
    """Those of the named pods that still run on these nodes."""
    if not names:
        return {}
    return {
        node: [pod for name, pod in pods.items() if name in names]
        for node, pods in _list_by_node(api, nodes).items()
    }


def _list_by_node(api: Api, nodes: Collection[str]) -> dict[str, dict[str, RunningPod]]:
    return dict(zip(nodes, map_concurrently(lambda node: _list_on_node(api, node), nodes), strict=True))


def _list_on_node(api: Api, node: str) -> dict[str, RunningPod]:
    """The node's Ready pods that name a TCP port."""
    found = {}
    for pod in list_networked_pods(api, node):
        ports = [
            port["containerPort"]
            for container in pod["spec"]["containers"]
            for port in get_nested(container, "ports", [])
            if port["protocol"] == "TCP"
        ]
        if ports and get_condition(pod, "Ready") == "True" and "deletionTimestamp" not in pod["metadata"]:
            name = get_namespaced_name(pod)
            found[name] = RunningPod(name, pod["status"]["podIP"], ports[0])
    return found
