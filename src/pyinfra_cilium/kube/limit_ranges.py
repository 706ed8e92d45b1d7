"""Give a pod resources that the LimitRanges of its namespace admit. No I/O."""

from collections.abc import Iterable

from pyinfra_cilium.core.nested_dict import Json, get_nested, merge_trees

# What a pod gets, as its request and its limit, of a resource that a LimitRange constrains.
_PREFERRED = {"cpu": "100m", "memory": "128Mi"}


def fit_limit_ranges(pod: Json, limit_ranges: Iterable[Json]) -> Json:
    """A request that equals its limit meets every `maxLimitRequestRatio`."""
    from kubernetes.utils import parse_quantity

    rules = [
        r
        for obj in limit_ranges
        for r in get_nested(obj, "spec.limits", [])
        if r["type"] in ("Container", "Pod")
    ]
    amounts = {}
    for resource, preferred in _PREFERRED.items():
        minima, maxima, ratios = (
            [r[key][resource] for r in rules if get_nested(r, (key, resource))]
            for key in ("min", "max", "maxLimitRequestRatio")
        )
        if minima or maxima or ratios:
            amounts[resource] = min(
                [max([preferred, *minima], key=parse_quantity), *maxima], key=parse_quantity
            )
    resources = {"resources": {"requests": amounts, "limits": amounts}}
    lists = {key: pod["spec"][key] for key in ("initContainers", "containers") if key in pod["spec"]}
    return merge_trees(
        pod, {"spec": {key: [merge_trees(one, resources) for one in items] for key, items in lists.items()}}
    )
