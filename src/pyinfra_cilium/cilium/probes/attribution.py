"""Decide whether a change has caused pods to become unready. No I/O."""

from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime

from pyinfra_cilium.cilium.observer.workloads import get_short_uid
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.eviction import get_controller_ref
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.objects import Ref, get_namespaced_name

# In a large cluster, some pods fail for reasons of their own during any rollout.
_TOLERATED_SHARE = 0.01
# SIGKILL and SIGTERM, with which the kubelet ends a container whose liveness probe fails.
_KILLED_EXIT_CODES = 137, 143
# A container that has run for less than this is taken to be in the crash loop of its last run.
_RESTART_SECONDS = 30


def attribute_unready_pods(
    pods: list[Json], baseline: Baseline, silent_nodes: Collection[str], ignored: Collection[str]
) -> tuple[list[str], dict[str, bool]]:
    """Return the names of the pods that count as a regression, and those of the other lost pods.

    A lost pod was Ready in `baseline` and no longer is. The second result says for each whether the
    evidence is final, so that the caller can pass it in `ignored` from then on.
    """
    ready_before = set(baseline.ready_pods)
    has_ready_pod = {_get_application(pod) for pod in pods if get_condition(pod, "Ready") == "True"}
    unrelated: dict[str, bool] = {}
    lost_by_application: dict[Ref, list[Json]] = defaultdict(list)
    for pod in pods:
        name, node, end = get_namespaced_name(pod), pod["spec"]["nodeName"], _get_termination(pod)
        if get_short_uid(pod) not in ready_before or get_condition(pod, "Ready") == "True":
            continue
        if node in silent_nodes or name in ignored:
            continue
        is_unreached = (
            baseline.is_mid_rollout
            and baseline.affected_nodes is not None
            and node not in baseline.affected_nodes
        )
        if end.get("reason") == "OOMKilled" or (is_unreached and _has_crashed(pod)):
            unrelated[name] = True
        else:
            lost_by_application[_get_application(pod)].append(pod)
    lost = [pod for application_pods in lost_by_application.values() for pod in application_pods]
    is_lone_crash = len(lost) == 1 and _has_crashed(lost[0]) and not baseline.has_new_policies
    has_outage = bool(lost_by_application.keys() - has_ready_pod) and not is_lone_crash
    if has_outage or len(lost) > max(1, _TOLERATED_SHARE * len(ready_before)):
        return list(map(get_namespaced_name, lost)), unrelated
    return [], unrelated | dict.fromkeys(map(get_namespaced_name, lost), False)


def _get_application(pod: Json) -> Ref:
    return get_controller_ref(pod) or Ref.of(pod)


def _get_termination(pod: Json) -> Json:
    """Return how the last run of an unready container ended. That of a running one counts only if recent."""
    for status in get_nested(pod, "status.containerStatuses", []):
        end: Json = get_nested(status, "state.terminated") or get_nested(status, "lastState.terminated", {})
        running_seconds = _get_age_seconds(get_nested(status, "state.running.startedAt"))
        if end and not status.get("ready") and running_seconds < _RESTART_SECONDS:
            return end
    return {}


def _get_age_seconds(timestamp: str | None) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0


def _has_crashed(pod: Json) -> bool:
    """Whether a container has exited by itself."""
    end = _get_termination(pod)
    return bool(end) and end["exitCode"] not in _KILLED_EXIT_CODES
