"""Objects that vanish by themselves, even if this process is killed."""

import contextlib
import os
import time

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.nested_dict import Json, get_nested, merge_trees
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.limit_ranges import fit_limit_ranges
from pyinfra_cilium.kube.objects import Ref

# Says what a Job, and each object that it owns, is for.
PURPOSE = "pyinfra-cilium/purpose"


class EphemeralResources:
    """A Job owns the objects. It runs no pod, fails at its deadline, and is then deleted with all it owns."""

    def __init__(self, api: Api, namespace: str, purpose: str, seconds: int, pod: Json) -> None:
        """`pod` is the Job's template. Admission checks it, so it must be like the pods that are added."""
        self.name = f"pyinfra-cilium-{purpose}-{os.urandom(3).hex()}"
        self._api, self._purpose, self._seconds = api, purpose, seconds
        self._job = Ref("batch", "Job", namespace, self.name)
        self._owned: list[Ref] = []
        self._began = time.monotonic()
        self._limit_ranges = list(api.items(make_collection_ref("", "LimitRange", namespace)))
        spec = {
            "parallelism": 0,
            "activeDeadlineSeconds": seconds,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": pod["spec"]},
        }
        metadata = {"name": self.name, "namespace": namespace, "labels": {PURPOSE: purpose}}
        job = api.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
        self._owner = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "name": self.name,
            "uid": job["metadata"]["uid"],
        }

    def add(self, obj: Json, suffix: str = "") -> Json:
        metadata = {
            "name": self.name + suffix,
            "namespace": self._job.namespace,
            "labels": {PURPOSE: self._purpose},
            "ownerReferences": [self._owner],
        }
        obj = fit_limit_ranges(obj, self._limit_ranges) if obj["kind"] == "Pod" else obj
        written = self._api.apply(merge_trees(obj, {"metadata": metadata}))
        self._owned.append(Ref.of(written))
        return written

    def pods(self) -> list[Json]:
        pods = list_by_purpose(self._api, make_collection_ref("", "Pod", self._job.namespace), self._purpose)
        return [pod for pod in pods if self._owner in get_nested(pod, "metadata.ownerReferences", [])]

    def extend_deadline(self) -> None:
        """Count the deadline from now."""
        deadline = int(time.monotonic() - self._began) + self._seconds
        self._api.patch(self._job, {"spec": {"activeDeadlineSeconds": deadline}})

    def remove(self) -> None:
        # What cannot be deleted now goes at the deadline.
        with contextlib.suppress(DeploymentError), self._api.transport.retry_for(0):
            map_concurrently(self._api.delete, [*self._owned, self._job])


def list_by_purpose(api: Api, kind: Ref, purpose: str) -> list[Json]:
    """The objects of every run, this one's and earlier ones'."""
    return list(api.items(kind, labelSelector=f"{PURPOSE}={purpose}"))


UNPRIVILEGED: Json = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "runAsUser": 65534,
    "seccompProfile": {"type": "RuntimeDefault"},
}
