"""Reads that many jobs need."""

from collections.abc import Iterable, Iterator

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.health import get_condition, is_unreachable
from pyinfra_cilium.kube.objects import Node, Ref


def read_nodes(api: Api, **selectors: str) -> list[Node]:
    return [
        Node(
            name=node["metadata"]["name"],
            kernel=get_nested(node, "status.nodeInfo.kernelVersion", ""),
            kubelet=get_nested(node, "status.nodeInfo.kubeletVersion", ""),
            system=get_nested(node, "status.nodeInfo.osImage", ""),
            machine_id=get_nested(node, "status.nodeInfo.machineID", ""),
            addresses=tuple(
                a["address"] for a in get_nested(node, "status.addresses", []) if a["type"].endswith("IP")
            ),
            pod_cidrs=tuple(get_nested(node, "spec.podCIDRs", ())),
            labels=get_nested(node, "metadata.labels", {}),
            annotations=get_nested(node, "metadata.annotations", {}),
            taints=tuple(get_nested(node, "spec.taints", ())),
            dead=is_unreachable(node),
            ready=get_condition(node, "Ready") == "True",
            cordoned=get_nested(node, "spec.unschedulable", False),
        )
        for node in api.items(make_collection_ref("", "Node"), **selectors)
    ]


def read_objects(api: Api, refs: Iterable[Ref]) -> dict[Ref, Json]:
    """Those of `refs` that exist."""
    asked = list(dict.fromkeys(refs))
    return {ref: obj for ref, obj in zip(asked, map_concurrently(api.get, asked), strict=True) if obj}


def format_selector(workload: Json) -> str:
    return ",".join(map("=".join, get_nested(workload, "spec.selector.matchLabels", {}).items()))


def read_pods(api: Api, workload: Json, **selectors: str) -> Iterator[Json]:
    pods, selector = make_collection_ref("", "Pod", Ref.of(workload).namespace), format_selector(workload)
    return api.items(pods, labelSelector=selector, **selectors) if selector else iter(())
