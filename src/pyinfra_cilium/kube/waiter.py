"""The one waiter: for workloads, by watch, and for kinds to be served."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, TypeVar

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.health import (
    WorkloadStatus,
    get_condition,
    get_workload_status,
    is_current_generation,
    is_stuck,
    is_unreachable,
    select_workload_pods,
)
from pyinfra_cilium.kube.informer import NODES, Informer
from pyinfra_cilium.kube.objects import Node, Ref, get_api_version
from pyinfra_cilium.kube.pod_diagnostics import describe_pod, has_terminal_error, read_last_warning
from pyinfra_cilium.kube.pruning import index_crds

T = TypeVar("T")
Log = Callable[[str], None]

DisplayNames = Mapping[Ref, str]
_NONE: Mapping[Any, Any] = MappingProxyType({})
_REVISION = ("metadata", "annotations", "deployment.kubernetes.io/revision")
PROGRESS_SECONDS = 2


class RolloutFailed(DeploymentError):
    def __init__(self, message: str, *, is_regression: bool) -> None:
        super().__init__(message)
        # Pods that ran before the change no longer do.
        self.is_regression = is_regression


def get_workload_statuses(
    api: Api,
    workloads: Mapping[Ref, Json | None],
    nodes: Collection[Node],
    display_names: DisplayNames = _NONE,
) -> list[WorkloadStatus]:
    """Health now. No pod is listed, but for those on dead nodes."""
    dead = [node.name for node in nodes if node.dead]
    places = [(namespace, node) for namespace in {ref.namespace for ref in workloads} for node in dead]

    def pods_at(place: tuple[str, str]) -> list[Json]:
        namespace, node = place
        return list(
            api.items(make_collection_ref("", "Pod", namespace), fieldSelector=f"spec.nodeName={node}")
        )

    stranded = [pod for pods in map_concurrently(pods_at, places) for pod in pods]
    return [
        replace(
            get_workload_status(ref, workload, stranded, len(nodes) - len(dead)),
            display_name=display_names.get(ref, ""),
        )
        for ref, workload in workloads.items()
    ]


def wait_until(unmet: Callable[[], str], timeout: float, log: Log) -> None:
    """Wait until `unmet` has nothing left to name. `timeout` counts from its last new answer."""
    answers: set[str] = set()
    since, pause = time.monotonic(), 0.05
    said = since
    while waiting_for := unmet():
        now = time.monotonic()
        if waiting_for not in answers:
            answers.add(waiting_for)
            since = now
        if now - since > timeout:
            raise DeploymentError(f"waited {timeout:g} s for {waiting_for}")
        if now - said > 5 * PROGRESS_SECONDS:
            said = now
            log(f"waiting for {waiting_for}")
        time.sleep(pause)
        pause = min(pause * 1.5, 2)


def poll_until(
    read: Callable[[], T], is_done: Callable[[T], object], seconds: float, *, max_delay: float = 2
) -> T:
    """Read again and again, and return the first answer that will do, or the last one in the time."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while not is_done(answer := read()) and time.monotonic() < deadline:
        time.sleep(pause)
        # A short wait ends promptly, and a long one costs few requests.
        pause = min(pause * 1.15, max_delay)
    return answer


def wait_for_kinds(api: Api, objects: Iterable[Json], timeout: float, log: Log) -> None:
    """Wait until the CRD of each object is established."""
    needed = {(Ref.of(obj).group, get_api_version(obj), obj["kind"]) for obj in objects}

    def unserved() -> str:
        missing = sorted(
            f"{kind} ({group}/{version})"
            for group, version, kind in needed
            if (group, kind) not in api.served or version not in api.served[group, kind].versions
        )
        if missing:
            api.rediscover()
        return f"the CRD of {format_truncated_list(missing)}" if missing else ""

    wait_until(unserved, timeout, log)


def wait_for_definitions(api: Api, objects: list[Json], timeout: float, log: Log) -> None:
    """Wait until the CRDs among `objects` are established."""
    samples = [
        {"apiVersion": f"{group}/{version['name']}", "kind": kind, "metadata": {"name": ""}}
        for (group, kind), crd in index_crds(objects).items()
        for version in crd["spec"]["versions"]
        if version["served"]
    ]
    wait_for_kinds(api, samples, timeout, log)


def wait_for_workloads(
    api: Api,
    refs: Collection[Ref],
    timeout: float,
    log: Log,
    unavailable_before: Mapping[str, int] = _NONE,
    display_names: DisplayNames = _NONE,
    *,
    includes_manual_restarts: bool = True,
    known_nodes: Collection[str] | None = None,
) -> None:
    """Wait until every workload runs its newest template, or raise `RolloutFailed` with the cause.

    `unavailable_before` names the workloads that ran before the change, each with the number of its pods that
    did not. Old pods that only a person replaces are a failure, or without `includes_manual_restarts` are
    passed over.
    A DaemonSet's pod on a node outside `known_nodes`, which has joined since, is not waited for.
    """
    if not refs:
        return
    pods = (make_collection_ref("", "Pod", ref.namespace) for ref in refs)
    with Informer(
        api, dict.fromkeys([NODES, *pods, *(ref._replace(name="") for ref in refs)], "")
    ) as informer:
        _Watcher(api, informer, refs, log, unavailable_before, display_names, known_nodes).wait(
            timeout, includes_manual_restarts
        )


@dataclass
class _Watcher:
    _api: Api
    _informer: Informer
    _refs: Collection[Ref]
    _log: Log
    _unavailable_before: Mapping[str, int]
    _display_names: DisplayNames
    _known_nodes: Collection[str] | None
    _dead: Collection[str] = frozenset()

    def wait(self, timeout: float, includes_manual_restarts: bool) -> None:
        best: dict[Ref, int] = {}
        progressed_at = logged_at = time.monotonic()
        logged = ""
        while True:
            states, now = self._get_statuses(), time.monotonic()
            unready = [
                s
                for s in states
                if not s.ready and (includes_manual_restarts or not s.requires_manual_restart)
            ]
            progress = ", ".join(map(str, states))
            if progress != logged and (not unready or now - logged_at > PROGRESS_SECONDS):
                logged, logged_at = progress, now
                self._log(progress)
            if not unready:
                return
            self._raise_for_terminal_errors(unready)
            for state in states:
                if state.seen and state.done + state.updated > best.get(state.ref, -1):
                    best[state.ref], progressed_at = state.done + state.updated, now
            if now - progressed_at > timeout:
                causes = [self._describe_cause(state) for state in unready]
                message = "\n  ".join([f"no progress for {timeout:g} s (cilium_timeout):", *causes])
                raise RolloutFailed(message, is_regression=any(map(self._is_regression, unready)))
            self._informer.wait_for_change()

    def _get_workload(self, ref: Ref) -> Json | None:
        return self._informer.objects[ref._replace(name="")].get(ref.name)

    def _list_pods(self, ref: Ref, *, stranded: bool) -> list[Json]:
        pods = self._informer.objects[make_collection_ref("", "Pod", ref.namespace)].values()
        return [pod for pod in pods if self._is_ignored(ref, pod["spec"]["nodeName"]) == stranded]

    def _is_ignored(self, ref: Ref, node: str) -> bool:
        has_joined = bool(node) and self._known_nodes is not None and node not in self._known_nodes
        return node in self._dead or (has_joined and ref.kind == "DaemonSet")

    def _get_statuses(self) -> list[WorkloadStatus]:
        dead = {name for name, node in self._informer.objects[NODES].items() if is_unreachable(node)}
        if dead.difference(self._dead):
            self._log(f"not waiting for dead nodes (Ready=Unknown): {format_truncated_list(sorted(dead))}")
        self._dead = dead
        alive = len(self._informer.objects[NODES]) - len(dead)
        states = (
            get_workload_status(ref, self._get_workload(ref), self._list_pods(ref, stranded=True), alive)
            for ref in self._refs
        )
        return [replace(state, display_name=self._display_names.get(state.ref, "")) for state in states]

    def _list_unready_pods(self, ref: Ref) -> list[Json]:
        workload = self._get_workload(ref)
        pods = select_workload_pods(workload, self._list_pods(ref, stranded=False)) if workload else []
        return [pod for pod in pods if get_condition(pod, "Ready") != "True"]

    def _raise_for_terminal_errors(self, unready: list[WorkloadStatus]) -> None:
        # Pods that need the pod network may crash for as long as it is not up.
        network = [
            s for s in unready if get_nested(self._get_workload(s.ref), "spec.template.spec.hostNetwork")
        ]
        given_up, undecided = [], False
        for state in network or unready:
            workload, before = self._get_workload(state.ref), self._unavailable_before.get(str(state.ref))
            crashing = self._list_crashing_pods(state, workload) if workload and state.seen else []
            if before is not None and len(crashing) > before:
                raise RolloutFailed(describe_pod(self._api, crashing[0]), is_regression=True)
            if workload and crashing and (before is None or is_stuck(state, workload, len(crashing))):
                given_up.append(crashing[0])
            elif before is not None:
                undecided = True
        # What was running must first show whether it survives the change.
        if given_up and not undecided:
            raise RolloutFailed(describe_pod(self._api, given_up[0]), is_regression=False)

    def _list_crashing_pods(self, state: WorkloadStatus, workload: Json) -> list[Json]:
        if state.requires_manual_restart:
            raise DeploymentError(
                f"{state.ref} has updateStrategy OnDelete; delete its {state.outdated} old pods"
            )
        pods = (pod for pod in self._list_unready_pods(state.ref) if has_terminal_error(pod))
        # After a rollback, a DaemonSet's pods that never changed are up to date and have an old generation.
        is_whole = workload["kind"] == "DaemonSet" and not state.rolling
        return [pod for pod in pods if is_whole or self._is_current(workload, pod)]

    def _is_regression(self, state: WorkloadStatus) -> bool:
        before = self._unavailable_before.get(str(state.ref))
        return before is not None and (not before or state.wanted - state.available > before)

    def _is_current(self, workload: Json, pod: Json) -> bool:
        """An old pod that crashes is no verdict on the change, which may be its cure."""
        if "deletionTimestamp" in pod["metadata"]:
            return False
        if workload["kind"] == "DaemonSet":
            return is_current_generation(workload, pod)
        if workload["kind"] == "StatefulSet":
            return bool(
                get_nested(pod, "metadata.labels.controller-revision-hash")
                == get_nested(workload, "status.updateRevision")
            )
        parents = [
            o["name"] for o in get_nested(pod, "metadata.ownerReferences", []) if o["kind"] == "ReplicaSet"
        ]
        sets = (self._api.get(Ref("apps", "ReplicaSet", Ref.of(pod).namespace, name)) for name in parents)
        return any(
            get_nested(replica_set, _REVISION) == get_nested(workload, _REVISION) for replica_set in sets
        )

    def _describe_cause(self, state: WorkloadStatus) -> str:
        if pods := self._list_unready_pods(state.ref):
            return f"{state}: {describe_pod(self._api, pods[0])}"
        if not self._get_workload(state.ref):
            return f"{state.ref} does not exist"
        return f"{state}: {read_last_warning(self._api, state.ref) or 'its controller replaces no more pods'}"
