"""A cluster's objects as readable data, and their conversion back to what etcd stores."""

import base64
import gzip
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from lab.api import Api, Obj
from lab.process import LabError
from lab.sim import informer
from lab.sim.operator import MANAGER as OPERATOR_MANAGER

KUBEADM_CONFIG_KEY = "configmaps/kube-system/kubeadm-config"
# Key prefixes of what the control plane, the simulator or `restore_snapshot` creates again.
_EXCLUDED_PREFIXES = (
    "apiregistration.k8s.io/",
    "events/",
    "ipaddresses/",
    "configmaps/kube-public/cluster-info",
    "cilium.io/ciliumnodes/",
    "cilium.io/ciliumbgpnodeconfigs/",
)
_KEY_PREFIXES = {"nodes": "minions", "services": "services/specs", "endpoints": "services/endpoints"}
# No deploy reads the managed fields of these kinds.
_CONTROLLER_OWNED_KINDS = "Pod", "ReplicaSet", "ControllerRevision", "Job"
_TIMESTAMP = re.compile(r'"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)((?:\.\d+)?Z)"')


@dataclass(frozen=True)
class Snapshot:
    captured_at: str
    # By etcd key. A Secret has `decodedData` in place of `data`.
    objects: dict[str, Obj]
    # By pod UID: cilium-config as the pod read it, where that differs from the ConfigMap.
    pod_configs: dict[str, dict[str, str]]
    # All CRDs. Those of the simulated operator are not in `objects`, because it registers them again.
    crd_names: list[str]


def read_objects(api: Api, list_keys: Callable[[], set[str]]) -> dict[str, Obj]:
    """The objects whose etcd keys `list_keys` returns."""
    included_keys = {key for key in list_keys() if not key.startswith(_EXCLUDED_PREFIXES)}
    objects = {key: obj for key, obj in _list_objects(api) if key in included_keys}
    # An object may have been deleted during the listing.
    included_keys &= list_keys()
    if missing_keys := included_keys - objects.keys():
        raise LabError(f"the API lists no object for the etcd keys {sorted(missing_keys)}")
    return {key: _simplify_object(obj) for key, obj in sorted(objects.items()) if not _is_operator_crd(obj)}


def _list_objects(api: Api) -> Iterator[tuple[str, Obj]]:
    groups = api.get("/apis")["groups"]
    for version in ["v1", *(version["groupVersion"] for group in groups for version in group["versions"])]:
        base_path, group = "/api/v1" if version == "v1" else f"/apis/{version}", version.rpartition("/")[0]
        for resource in api.get(base_path)["resources"]:
            if "list" not in resource["verbs"] or resource["name"] == "componentstatuses":
                continue
            plural = resource["name"]
            for item in api.items(f"{base_path}/{plural}"):
                obj = {"apiVersion": version, "kind": resource["kind"]} | item
                # Only one of these keys exists: that of a custom resource or a CRD has the group.
                for prefix in (_KEY_PREFIXES.get(plural, plural), f"{group}/{plural}"):
                    yield f"{prefix}/{informer.key(obj)}", obj


def _is_operator_crd(obj: Obj) -> bool:
    managers = {entry["manager"] for entry in obj["metadata"].get("managedFields", [])}
    return obj["kind"] == "CustomResourceDefinition" and OPERATOR_MANAGER in managers


def _simplify_object(obj: Obj) -> Obj:
    metadata, kind = obj["metadata"], obj["kind"]
    del metadata["resourceVersion"]
    managed_fields = [entry for entry in metadata.pop("managedFields", []) if "subresource" not in entry]
    if managed_fields and kind not in _CONTROLLER_OWNED_KINDS:
        metadata["managedFields"] = managed_fields
    if kind == "Pod":
        # The simulated kubelet reports the rest again.
        obj["status"] = {key: obj["status"][key] for key in ("qosClass", "podIP") if key in obj["status"]}
        _remove_token_volume(obj["spec"])
    elif kind == "Node":
        del obj["status"]["daemonEndpoints"]
    elif kind == "Secret":
        obj["decodedData"] = {key: _decode_value(key, value) for key, value in obj.pop("data", {}).items()}
    return obj


def _remove_token_volume(pod_spec: Obj) -> None:
    """Admission adds it to every pod, and it is a third of the pod's size."""
    containers = pod_spec["containers"] + pod_spec.get("initContainers", [])
    for owner, key in [(pod_spec, "volumes"), *((container, "volumeMounts") for container in containers)]:
        if items := [item for item in owner.pop(key, []) if not item["name"].startswith("kube-api-access-")]:
            owner[key] = items


def _decode_value(key: str, value: str) -> Any:
    """Helm's `release` is JSON, gzip and base64, and the `journal` is JSON and gzip."""
    content = base64.b64decode(value)
    if key == "release":
        content = base64.b64decode(content)
    return json.loads(gzip.decompress(content)) if key in ("release", "journal") else content.decode()


def _encode_value(key: str, value: Any) -> str:
    content = gzip.compress(json.dumps(value).encode()) if key in ("release", "journal") else value.encode()
    return base64.b64encode(base64.b64encode(content) if key == "release" else content).decode()


def build_stored_objects(snapshot: Snapshot, kubelet_port: int, offset: timedelta) -> dict[str, Obj]:
    """The objects for etcd, with `offset` added to each timestamp."""

    def shift_timestamp(match: re.Match[str]) -> str:
        if match[1].startswith("0001"):  # Go's zero time
            return match[0]
        return f'"{datetime.fromisoformat(match[1]) + offset:%Y-%m-%dT%H:%M:%S}{match[2]}"'

    objects: dict[str, Obj] = json.loads(_TIMESTAMP.sub(shift_timestamp, json.dumps(snapshot.objects)))
    for obj in objects.values():
        if obj["kind"] == "Node":
            obj["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": kubelet_port}}
        elif obj["kind"] == "Secret":
            obj["data"] = {key: _encode_value(key, value) for key, value in obj.pop("decodedData").items()}
    return objects
