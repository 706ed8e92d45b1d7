"""Remove a Helm release through the API.

Helm forgets a release while its pods still run, and overlooks what only the revision before a failed one
had. Here the release's records go last, so an interrupted removal still knows what is left.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import format_count, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.api import METADATA_ONLY, Api, make_collection_ref
from pyinfra_cilium.kube.diff import format_subject
from pyinfra_cilium.kube.health import WORKLOAD_KINDS
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import get_helm_release
from pyinfra_cilium.kube.pruning import NEVER_PRUNED
from pyinfra_cilium.kube.read import read_nodes, read_objects, read_pods
from pyinfra_cilium.kube.waiter import Log, wait_until


@dataclass(frozen=True)
class Removal:
    name: str
    # Helm's Secrets, oldest first.
    records: list[Ref]
    objects: dict[Ref, Json] = field(repr=False)
    kept: list[Ref]
    # As rendered, since a workload may be gone while its pods are not.
    workloads: dict[Ref, Json] = field(repr=False)

    @property
    def lines(self) -> list[PlanEntry]:
        release = [PlanEntry("-", f"release {self.name}", format_count(len(self.records), "revision"))]
        return (release if self.records else []) + [
            PlanEntry("-", format_subject(ref)) for ref in self.objects
        ]

    def stop(self, api: Api, refs: Iterable[Ref], timeout: float, log: Log) -> None:
        """Delete some of the workloads, and wait for their pods to end."""
        workloads = [self.workloads[ref] for ref in refs if ref in self.workloads]
        map_concurrently(api.delete, self.objects.keys() & map(Ref.of, workloads))
        wait_until(lambda: _describe_remaining_pods(api, workloads), timeout, log)

    def delete_objects(self, api: Api, timeout: float, log: Log) -> None:
        # A webhook that has lost its server would refuse other people's requests.
        map_concurrently(
            api.delete, [ref for ref in self.objects if ref.kind.endswith("WebhookConfiguration")]
        )
        self.stop(api, self.workloads, timeout, log)
        map_concurrently(api.delete, self.objects.keys() - self.workloads.keys())

    def forget(self, api: Api) -> None:
        for record in self.records:
            api.delete(record)


def plan_removal(api: Api, name: str, namespace: str, revisions: Iterable[Release | None]) -> Removal:
    """`revisions` are from `storage.revisions`."""
    secrets = api.items(
        make_collection_ref("", "Secret", namespace), METADATA_ONLY, labelSelector=f"owner=helm,name={name}"
    )
    records = sorted(secrets, key=lambda secret: int(secret["metadata"]["labels"]["version"]))
    rendered = {Ref.of(obj): obj for revision in revisions if revision for obj in revision.objects}
    live = read_objects(api, rendered)
    others = {ref for ref, obj in live.items() if get_helm_release(obj) not in (None, (namespace, name))}
    kept = [ref for ref, obj in live.items() if ref not in others and _is_kept(obj)]
    return Removal(
        name,
        [Ref.of(secret) for secret in records],
        {ref: obj for ref, obj in live.items() if ref not in others and ref not in kept},
        kept,
        {
            ref: obj
            for ref, obj in rendered.items()
            if ref.kind in WORKLOAD_KINDS and ref not in others and ref not in kept
        },
    )


def _is_kept(obj: Json) -> bool:
    policy = get_nested(obj, ("metadata", "annotations", "helm.sh/resource-policy"))
    return obj["kind"] in NEVER_PRUNED or policy == "keep"


def _describe_remaining_pods(api: Api, workloads: list[Json]) -> str:
    pods = [
        pod
        for found in map_concurrently(lambda workload: read_pods(api, workload), workloads)
        for pod in found
    ]
    # Nothing ends a pod on a dead node.
    dead = {node.name for node in read_nodes(api) if node.dead} if pods else set()
    left = sorted(Ref.of(pod).name for pod in pods if get_nested(pod, "spec.nodeName") not in dead)
    return f"the end of {format_truncated_list(left)}" if left else ""
