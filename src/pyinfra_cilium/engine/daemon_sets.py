"""Replace the pods of DaemonSets whose update strategy is overridden to OnDelete, node by node."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.engine.rolling_update import NodeStatus, NodeUpdater
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.health import get_condition, get_workload_status, is_unreachable
from pyinfra_cilium.kube.informer import NODES, Informer
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.placement import select_nodes
from pyinfra_cilium.kube.pod_diagnostics import describe_pod, has_terminal_error, read_last_warning
from pyinfra_cilium.kube.read import format_selector, read_nodes
from pyinfra_cilium.kube.waiter import RolloutFailed, poll_until

_HASH = ("metadata", "labels", "controller-revision-hash")


def _get_pods_key(ref: Ref) -> Ref:
    return ref._replace(group="", kind="Pod")


def _get_revisions_key(ref: Ref) -> Ref:
    return ref._replace(kind="ControllerRevision")


class DaemonSetUpdater(NodeUpdater):
    """Use it inside `with updater.informer`, after `observe_availability`. `refs[0]` carries the traffic."""

    subject = "agents"

    def __init__(self, api: Api, refs: Sequence[Ref], timeout: float) -> None:
        self._api, self._refs = api, refs
        self._daemon_sets = {ref: self._wait_until_observed(ref, timeout) for ref in refs}
        nodes, selectors = read_nodes(api), {NODES: ""}
        self._placement: dict[Ref, set[str]] = {}
        for ref, daemon_set in self._daemon_sets.items():
            self._placement[ref] = select_nodes(daemon_set["spec"]["template"]["spec"], nodes)
            selectors |= dict.fromkeys(
                (_get_pods_key(ref), _get_revisions_key(ref)), format_selector(daemon_set)
            )
        self.informer = Informer(api, selectors)
        self._min_ready_seconds = max(
            get_nested(obj, "spec.minReadySeconds", 0) for obj in self._daemon_sets.values()
        )
        # The UIDs of the pods that this run has deleted, which the informer may still list.
        self._deleted: set[str] = set()
        self._unavailable: dict[Ref, set[str]] = {}
        # For each node that was seen updating: since when its new pods are ready, or None.
        self.ready_since: dict[str, float | None] = {}
        self.start_condition: Callable[[str, Collection[str]], bool] = super().can_start

    def _wait_until_observed(self, ref: Ref, timeout: float) -> Json:
        read = partial(self._api.read, self._api.path(ref))
        daemon_set = poll_until(read, lambda obj: get_workload_status(ref, obj, [], 0).seen, timeout)
        if not get_workload_status(ref, daemon_set, [], 0).seen:
            raise RolloutFailed(
                f"{ref}: its controller has not seen the change in {timeout:g} s", is_regression=False
            )
        return daemon_set

    def observe_availability(self, unavailable_counts: Mapping[str, int]) -> None:
        """Find the pods that were unavailable before the change, given their number for each DaemonSet."""
        self._index_pods()
        self.nodes = sorted(filter(self.is_reachable, set().union(*self._placement.values())))
        for ref in self._refs:
            down = [n for n in self.nodes if n in self._placement[ref] and not self.has_ready_pod(ref, n)]
            outdated = {node for node in down if self._list_outdated_pods(ref, node)}
            # An earlier run may have replaced some of them, and then only their number is known.
            replaced_count = max(unavailable_counts.get(str(ref), len(down)) - len(outdated), 0)
            self._unavailable[ref] = outdated.union([n for n in down if n not in outdated][:replaced_count])
        self.previously_unavailable = self._unavailable[self._refs[0]]

    def _index_pods(self) -> None:
        self._pods: dict[tuple[Ref, str], list[Json]] = defaultdict(list)
        self._hashes: dict[Ref, str] = {}
        for ref, daemon_set in self._daemon_sets.items():
            for pod in self.informer.objects[_get_pods_key(ref)].values():
                if "deletionTimestamp" not in pod["metadata"] and pod["metadata"]["uid"] not in self._deleted:
                    self._pods[ref, pod["spec"]["nodeName"]].append(pod)
            # `kubectl rollout restart` adds a revision. A template that comes back has its earlier hash.
            own_revisions = [
                revision
                for revision in self.informer.objects[_get_revisions_key(ref)].values()
                if any(
                    o["uid"] == daemon_set["metadata"]["uid"]
                    for o in get_nested(revision, "metadata.ownerReferences", [])
                )
            ]
            self._hashes[ref] = get_nested(
                max(own_revisions, key=lambda r: r["revision"], default=None), _HASH
            )

    def _list_outdated_pods(self, ref: Ref, node: str) -> list[Json]:
        """A pod on a node that has been tainted since would not be created again, and is left alone."""
        pods = self._pods[ref, node] if node in self._placement[ref] else []
        return [pod for pod in pods if get_nested(pod, _HASH) != self._hashes[ref]]

    def _get_unready_pods(self, node: str) -> dict[Ref, Json | None]:
        awaited = (r for r in self._refs if node in self._placement[r] and node not in self._unavailable[r])
        return {r: next(iter(self._pods[r, node]), None) for r in awaited if not self.has_ready_pod(r, node)}

    def is_reachable(self, node: str) -> bool:
        return node in self.informer.objects[NODES] and not is_unreachable(self.informer.objects[NODES][node])

    def has_ready_pod(self, ref: Ref, node: str) -> bool:
        return any(get_condition(pod, "Ready") == "True" for pod in self._pods[ref, node])

    @property
    def changes_image(self) -> bool:
        ref = self._refs[0]
        image = self._daemon_sets[ref]["spec"]["template"]["spec"]["containers"][0]["image"]
        return any(p["spec"]["image"] != image for n in self.nodes for p in self._list_outdated_pods(ref, n))

    def get_status(self, node: str) -> NodeStatus:
        if not self.is_reachable(node):
            return NodeStatus.UNREACHABLE if node in self.informer.objects[NODES] else NodeStatus.DELETED
        if any(self._list_outdated_pods(ref, node) for ref in self._refs):
            return NodeStatus.OUTDATED
        if unready := self._get_unready_pods(node):
            self.ready_since[node] = None
            has_failed = any(pod and has_terminal_error(pod) for pod in unready.values())
            return NodeStatus.FAILED if has_failed else NodeStatus.UPDATING
        if node not in self.ready_since:
            return NodeStatus.READY
        since = self.ready_since[node] = self.ready_since[node] or time.monotonic()
        return (
            NodeStatus.READY if time.monotonic() - since >= self._min_ready_seconds else NodeStatus.UPDATING
        )

    def start_update(self, nodes: Sequence[str]) -> None:
        pods = [pod for node in nodes for ref in self._refs for pod in self._list_outdated_pods(ref, node)]
        self._deleted.update(pod["metadata"]["uid"] for pod in pods)
        self.ready_since |= dict.fromkeys(nodes)
        map_concurrently(self._api.delete, map(Ref.of, pods))

    def can_start(self, node: str, in_progress: Collection[str]) -> bool:
        return self.start_condition(node, in_progress)

    def describe_failure(self, node: str) -> str:
        unready = sorted(
            self._get_unready_pods(node).items(), key=lambda item: not has_terminal_error(item[1] or {})
        )
        for ref, pod in unready:
            return (
                describe_pod(self._api, pod)
                if pod
                else f"{ref} has no new pod on {node}. {read_last_warning(self._api, ref)}"
            )
        return f"the pods on {node} were not ready for minReadySeconds"

    def wait_for_change(self) -> None:
        self.informer.wait_for_change()
        self._index_pods()

    def wake(self) -> None:
        self.informer.wake()
