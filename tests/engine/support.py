"""An in-memory cluster for the engine: server-side apply for maps, Helm's records, and nodes."""

import base64
import contextlib
import copy
import gzip
import itertools
import json
from types import SimpleNamespace

import gevent

from pyinfra_cilium.core.nested_dict import build_nested, get_nested, iter_leaves, merge_trees, remove_paths
from pyinfra_cilium.engine.plan import Regression, Verifier
from pyinfra_cilium.engine.rolling_update import NodeStatus, NodeUpdater
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import MANAGER
from pyinfra_cilium.kube.transport import ApiError

JOURNAL = Ref("", "Secret", "default", "journal")
HARMFUL = "harmful"
_UNOWNED = {
    ("apiVersion",),
    ("kind",),
    *(("metadata", k) for k in ("name", "namespace", "uid", "resourceVersion")),
}


class Killed(Exception):
    """The process has ended. Every later write raises this too."""


def build_config_map(name, **data):
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def _list_fields(obj):
    fields = {path: value for path, value in iter_leaves(obj) if path not in _UNOWNED and value != {}}
    return {path: value for path, value in fields.items() if path != ("metadata", "managedFields")}


class MemoryApi:
    """Each field has the managers that last set it. A ConfigMap shows them in `managedFields`."""

    def __init__(self):
        self.objects, self._managers, self._counter = {}, {}, itertools.count(1)
        self.transport = SimpleNamespace(retry_for=lambda seconds: contextlib.nullcontext())
        # The number of writes that succeed before the process is killed, or None.
        self.remaining_writes = None
        # By ref: the HTTP status with which every write is rejected.
        self.rejections = {}

    def count_write(self, ref=None):
        if self.remaining_writes == 0:
            raise Killed
        if self.remaining_writes:
            self.remaining_writes -= 1
        if ref in self.rejections:
            raise ApiError(self.rejections[ref], {"message": "rejected"})

    def get(self, ref, version=None):
        if ref not in self.objects:
            return None
        if ref.kind != "ConfigMap":
            return copy.deepcopy(self.objects[ref])
        entries = [
            {
                "manager": name,
                "fieldsV1": merge_trees(
                    *(build_nested([f"f:{key}" for key in p], {}) for p in sorted(paths))
                ),
            }
            for name, paths in sorted(self._managers[ref].items())
            if paths
        ]
        return merge_trees(copy.deepcopy(self.objects[ref]), {"metadata": {"managedFields": entries}})

    def items(self, kind, accept=None, /, labelSelector=""):
        def is_selected(obj, term):
            key, _, value = term.partition("=")
            return (get_nested(obj, ("metadata", "labels", key.rstrip("!"))) == value) != key.endswith("!")

        listed = {ref: obj for ref, obj in self.objects.items() if ref.kind == kind.kind}
        terms = labelSelector.split(",")
        return [copy.deepcopy(obj) for obj in listed.values() if all(is_selected(obj, t) for t in terms)]

    def put(self, obj, manager):
        """Set the fields of `obj` as `manager`, which takes those that it changes from the others."""
        ref = Ref.of(obj)
        identity = {"name": ref.name, "namespace": ref.namespace, "creationTimestamp": "2027-01-01T00:00:00Z"}
        live = self.objects.get(ref) or {"metadata": identity | {"uid": str(next(self._counter))}}
        fields, managers = _list_fields(obj), self._managers.setdefault(ref, {})
        for paths in managers.values():
            paths -= {path for path, value in fields.items() if get_nested(live, path) != value}
        managers.setdefault(manager, set()).update(fields)
        version = {"metadata": {"resourceVersion": str(next(self._counter))}}
        kind = {key: obj[key] for key in ("apiVersion", "kind")}
        self.objects[ref] = merge_trees(
            live, kind, *(build_nested(p, value) for p, value in fields.items()), version
        )

    def apply(self, obj):
        self.count_write(ref := Ref.of(obj))
        managers = self._managers.get(ref, {})
        dropped = managers.pop(MANAGER, set()).difference(_list_fields(obj), *managers.values())
        if ref in self.objects:
            self.objects[ref] = remove_paths(self.objects[ref], dropped)
        self.put(obj, MANAGER)
        return self.get(ref)

    def create(self, obj):
        return self.apply(obj)

    def replace(self, obj):
        self.count_write(Ref.of(obj))
        self.put(obj, MANAGER)

    def patch(self, ref, patch):
        self.count_write(ref)
        if entries := get_nested(patch, "metadata.managedFields"):
            self._managers[ref] = {
                entry["manager"]: {
                    tuple(key[2:] for key in path) for path, _ in iter_leaves(entry["fieldsV1"])
                }
                for entry in filter(None, entries)
            }
        else:
            self.put(merge_trees(self.objects[ref], patch), MANAGER)

    def delete(self, ref, as_read=None):
        self.count_write(ref)
        self.remove(ref)

    def remove(self, ref):
        self.objects.pop(ref, None)
        self._managers.pop(ref, None)


def pack_release(payload):
    return base64.b64encode(base64.b64encode(gzip.compress(json.dumps(payload).encode()))).decode()


def unpack_release(secret):
    return gzip.decompress(base64.b64decode(base64.b64decode(secret["data"]["release"]))).decode()


class MemoryUpdater(NodeUpdater):
    """`versions` has what each node runs. A node is ready one poll after its update has started."""

    def __init__(self, versions, target, before_update=lambda nodes: None):
        self.versions, self.target, self.nodes = versions, target, list(versions)
        # By node: a status that overrides the computed one.
        self.statuses = {}
        self.in_progress, self.batches, self._before_update = set(), [], before_update

    def get_status(self, node):
        if node not in self.versions:
            return NodeStatus.DELETED
        if self.versions[node] != self.target:
            return NodeStatus.OUTDATED
        return self.statuses.get(node, NodeStatus.UPDATING if node in self.in_progress else NodeStatus.READY)

    def start_update(self, nodes):
        if nodes:
            self._before_update(nodes)
            self.batches.append(list(nodes))
            self.versions.update({node: self.target for node in nodes if node in self.versions})
            self.in_progress.update(nodes)

    def wait_for_change(self):
        gevent.sleep(0)
        self.in_progress.clear()


class PredicateVerifier(Verifier):
    def __init__(self, is_harmed):
        self._is_harmed = is_harmed

    def verify_nodes(self, new, updated):
        return Regression("the probe fails") if self._is_harmed() else None

    def verify_change(self, *, is_paused, has_failed):
        return self.verify_nodes((), ())
