"""Take pods off a node as their disruption budgets allow, and see that their replacements come."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from pyinfra_cilium.core.findings import format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.objects import Ref, get_namespaced_name
from pyinfra_cilium.kube.selectors import LabelIndex
from pyinfra_cilium.kube.transport import ApiError, ApiUnreachableError
from pyinfra_cilium.kube.waiter import Log, wait_until


def get_controller_ref(pod: Json) -> Ref | None:
    """What makes the pod anew when it is gone. For a static pod that is its Node."""
    for owner in get_nested(pod, "metadata.ownerReferences", []):
        if owner.get("controller"):
            return Ref(
                owner["apiVersion"].rpartition("/")[0], owner["kind"], Ref.of(pod).namespace, owner["name"]
            )
    return None


def get_controller_kind(pod: Json) -> str:
    parent = get_controller_ref(pod)
    return parent.kind if parent else ""


def find_budget_overlaps(pods: list[Json], budgets: list[Json]) -> dict[str, list[str]]:
    """Return the names of the budgets, by `namespace/name`, of each pod that more than one selects.

    The eviction API answers HTTP 500 for such a pod. It skips the budgets of one that is not running.
    """
    labels: dict[str, Json] = defaultdict(dict)
    for pod in pods:
        is_exempt = get_nested(pod, "status.phase") in ("Pending", "Succeeded", "Failed")
        if not is_exempt and "deletionTimestamp" not in pod["metadata"]:
            labels[Ref.of(pod).namespace][get_namespaced_name(pod)] = get_nested(pod, "metadata.labels", {})
    indexes = {namespace: LabelIndex(by_pod) for namespace, by_pod in labels.items()}
    selecting: dict[str, list[str]] = defaultdict(list)
    for budget in budgets:
        ref, selector = Ref.of(budget), get_nested(budget, "spec.selector")
        # An empty selector matches every pod of the namespace, and a missing one matches none.
        if selector is not None and ref.namespace in indexes:
            for name in indexes[ref.namespace].select(selector):
                selecting[name].append(ref.name)
    return {name: names for name, names in sorted(selecting.items()) if len(names) > 1}


def evict_pods(api: Api, pods: Iterable[Json], timeout: float, log: Log) -> None:
    """Returns when these very pods are gone."""
    left = {Ref.of(pod): pod for pod in pods}

    def remaining() -> str:
        reasons = []
        for ref, pod in list(left.items()):
            live = api.get(ref)
            if not live or live["metadata"]["uid"] != pod["metadata"]["uid"]:
                del left[ref]
            elif "deletionTimestamp" not in live["metadata"] and not _try_eviction(api, pod):
                reasons.append(f"{get_namespaced_name(pod)} (its disruption budget allows none now)")
            else:
                reasons.append(get_namespaced_name(pod))
        return f"the eviction of {format_truncated_list(reasons)}" if reasons else ""

    wait_until(remaining, timeout, log)


def _try_eviction(api: Api, pod: Json) -> bool:
    ref = Ref.of(pod)
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": ref.name, "namespace": ref.namespace},
        "deleteOptions": {"preconditions": {"uid": pod["metadata"]["uid"]}},
    }
    try:
        # A budget refuses with 429, which would otherwise be waited out as a busy server's.
        with api.transport.retry_for(0), contextlib.suppress(ApiUnreachableError):
            api.transport.call("POST", f"{api.path(ref)}/eviction", None, eviction)
    except ApiError as error:
        if error.code not in (404, 409, 429):
            raise
        return error.code != 429
    return True


def count_unready_pods(api: Api, parents: Collection[Ref]) -> Counter[Ref]:
    """For each of these controllers, how many of its pods are meant to be Ready and are not."""
    found: Counter[Ref] = Counter()
    for namespace in {parent.namespace for parent in parents}:
        for pod in api.items(make_collection_ref("", "Pod", namespace), fieldSelector="status.phase!=Failed"):
            parent = get_controller_ref(pod)
            is_lasting = (
                pod["spec"]["restartPolicy"] == "Always" and "deletionTimestamp" not in pod["metadata"]
            )
            if parent and parent in parents and is_lasting and get_condition(pod, "Ready") != "True":
                found[parent] += 1
    return found


def remove_workload(api: Api, ref: Ref, timeout: float, log: Log) -> None:
    """Returns when its pods are gone. Until then it stays visible, so a run that is cut off waits again."""
    api.delete(ref, pods_first=True)
    wait_until(lambda: f"the end of the pods of {ref}" if api.get(ref) else "", timeout, log)
