"""Which nodes a DaemonSet puts a pod on. The pod's spec may come from a user, so any shape is accepted."""

from collections.abc import Iterable

from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import OS_LABEL, Node
from pyinfra_cilium.kube.selectors import LabelIndex, list_maps

_REQUIRED = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms"
# The controller adds tolerations for these to each pod of a DaemonSet.
_ALWAYS_TOLERATED = {
    f"node.kubernetes.io/{name}"
    for name in (
        *("not-ready", "unreachable", "unschedulable", "network-unavailable"),
        *("disk-pressure", "memory-pressure", "pid-pressure"),
    )
}


def select_nodes(pod_spec: Json, nodes: Iterable[Node]) -> set[str]:
    tolerated = [node for node in nodes if _is_tolerated(pod_spec, node)]
    by_label = LabelIndex({node.name: {OS_LABEL: "linux"} | node.labels for node in tolerated})
    by_field = LabelIndex({node.name: {"metadata.name": node.name} for node in tolerated})
    selector = pod_spec.get("nodeSelector")
    # YAML's true and 1 are meant as text here. A null removes a key that the chart sets.
    requirements = [
        {"key": key, "operator": "In", "values": [value, str(value).lower()]}
        for key, value in (selector.items() if isinstance(selector, dict) else ())
        if value is not None
    ]

    def select_term(term: Json) -> frozenset[str]:
        labels, fields = (list_maps(term.get(key)) for key in ("matchExpressions", "matchFields"))
        names = by_label.select({"matchExpressions": labels}) & by_field.select({"matchExpressions": fields})
        # An empty term selects no node.
        return names if labels or fields else frozenset()

    selected, terms = (
        by_label.select({"matchExpressions": requirements}),
        list_maps(get_nested(pod_spec, _REQUIRED)),
    )
    return set(selected & frozenset().union(*map(select_term, terms)) if terms else selected)


def _is_tolerated(pod_spec: Json, node: Node) -> bool:
    tolerations = list_maps(pod_spec.get("tolerations"))
    return all(
        any(_tolerates_taint(toleration, taint) for toleration in tolerations)
        for taint in node.taints
        if taint["effect"] != "PreferNoSchedule" and taint["key"] not in _ALWAYS_TOLERATED
    )


def _tolerates_taint(toleration: Json, taint: Json) -> bool:
    if any(toleration.get(field) not in (None, "", taint[field]) for field in ("key", "effect")):
        return False
    return toleration.get("operator") == "Exists" or get_nested(toleration, "value", "") == get_nested(
        taint, "value", ""
    )
