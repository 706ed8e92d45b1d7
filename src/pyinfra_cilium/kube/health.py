"""Whether a workload runs its current template, from its status alone."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pyinfra_cilium.core.nested_dict import Json, contains, get_nested
from pyinfra_cilium.kube.objects import Ref

WORKLOAD_KINDS = ("DaemonSet", "Deployment", "StatefulSet")


@dataclass(frozen=True)
class WorkloadStatus:
    """Counts of pods, without those on dead nodes."""

    ref: Ref
    wanted: int = 1
    updated: int = 0
    available: int = 0
    outdated: int = 0
    # Until the controller has seen the newest spec, the counts describe the one before.
    seen: bool = False
    # All of its pods are on dead nodes.
    stranded: bool = False
    # It has old pods, and its update strategy leaves them for someone to delete.
    requires_manual_restart: bool = False
    # What progress lines call it, where that is not its name.
    display_name: str = ""

    @property
    def rolling(self) -> bool:
        return not self.seen or self.outdated > 0 or self.updated < self.wanted

    @property
    def ready(self) -> bool:
        return not self.rolling and self.available >= self.wanted and not self.stranded

    @property
    def done(self) -> int:
        """Pods that are certainly both new and available."""
        return max(0, min(self.wanted, self.updated, self.available - self.outdated)) if self.seen else 0

    def __str__(self) -> str:
        return f"{self.display_name or self.ref.name} {self.done}/{self.wanted}"


def list_workload_refs(objects: Iterable[Json]) -> list[Ref]:
    return [Ref.of(obj) for obj in objects if obj["kind"] in WORKLOAD_KINDS]


def is_unreachable(node: Json) -> bool:
    return get_condition(node, "Ready") == "Unknown"


def get_condition(obj: Json, kind: str) -> str | None:
    return next((c["status"] for c in get_nested(obj, "status.conditions", []) if c["type"] == kind), None)


def select_workload_pods(workload: Json, pods: Iterable[Json]) -> list[Json]:
    labels = get_nested(workload, "spec.selector.matchLabels", {})
    return [pod for pod in pods if contains(get_nested(pod, "metadata.labels"), labels)]


def is_current_generation(daemon_set: Json, pod: Json) -> bool:
    generation = get_nested(
        daemon_set, ("metadata", "annotations", "deprecated.daemonset.template.generation")
    )
    return bool(get_nested(pod, "metadata.labels.pod-template-generation") == generation)


def get_workload_status(
    ref: Ref, workload: Json | None, stranded: Collection[Json], live_nodes: int
) -> WorkloadStatus:
    """`stranded` are the pods on dead nodes, which nothing will start or stop."""
    if workload is None:
        return WorkloadStatus(ref)
    status = workload.get("status", {})
    seen = status.get("observedGeneration", 0) >= workload["metadata"]["generation"]
    lost = select_workload_pods(workload, stranded)
    lost_available = sum(get_condition(pod, "Ready") == "True" for pod in lost)
    if ref.kind == "DaemonSet":
        wanted = status.get("desiredNumberScheduled", 0) - len({pod["spec"]["nodeName"] for pod in lost})
        updated = status.get("updatedNumberScheduled", 0) - sum(
            is_current_generation(workload, p) for p in lost
        )
        outdated = wanted - updated
        available = status.get("numberAvailable", 0)
    else:
        replicas = get_nested(workload, "spec.replicas", 1)
        lost_replicas = sum("deletionTimestamp" not in pod["metadata"] for pod in lost)
        one_per_node = get_nested(
            workload,
            "spec.template.spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution",
        )
        wanted = max(
            min(replicas, 1), min(replicas - lost_replicas, live_nodes if one_per_node else replicas)
        )
        updated = status.get("updatedReplicas", 0)
        outdated = status.get("replicas", 0) - updated
        available = status.get("availableReplicas", 0)
    is_stranded, requires_manual_restart = (
        bool(lost) and not wanted,
        seen and outdated > 0 and is_on_delete(workload),
    )
    return WorkloadStatus(
        ref,
        wanted,
        updated,
        available - lost_available,
        max(outdated, 0),
        seen,
        is_stranded,
        requires_manual_restart,
    )


def is_on_delete(workload: Json) -> bool:
    return bool(get_nested(workload, "spec.updateStrategy.type") == "OnDelete")


def get_max_unavailable(daemon_set: Json, pods: int) -> int:
    """How many of its `pods` a DaemonSet replaces at once."""
    return resolve_budget(
        str(get_nested(daemon_set, "spec.updateStrategy.rollingUpdate.maxUnavailable", 1)), pods
    )


def resolve_budget(budget: str, total: int) -> int:
    """A number or a percentage, rounded up as Kubernetes does, and at least one."""
    return max(1, math.ceil(total * int(budget[:-1]) / 100) if budget.endswith("%") else int(budget))


def is_stuck(state: WorkloadStatus, workload: Json, crashing: int) -> bool:
    """Whether a rollout has nothing left to do but wait for its crashing pods."""
    if not state.rolling:
        return state.available + crashing >= state.wanted
    return state.ref.kind != "DaemonSet" or crashing >= get_max_unavailable(workload, state.wanted)
