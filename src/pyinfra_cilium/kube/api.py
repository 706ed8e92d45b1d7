"""Read and write objects of any kind."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

import urllib3

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.yaml_loader import dump_json
from pyinfra_cilium.kube.credentials import CredentialError
from pyinfra_cilium.kube.kubeconfig import Kubeconfig
from pyinfra_cilium.kube.objects import ApiResource, Ref, get_api_version
from pyinfra_cilium.kube.ownership import MANAGER
from pyinfra_cilium.kube.transport import ApiError, Transport

T = TypeVar("T")
_MAX_CONFLICT_RETRIES = 20
# All kinds in one answer. v2beta1 is for Kubernetes 1.27 to 1.29.
_DISCOVERY = ",".join(
    f"application/json;g=apidiscovery.k8s.io;v={version};as=APIGroupDiscoveryList"
    for version in ("v2", "v2beta1")
)
_JSON = "application/json"
METADATA_ONLY = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadataList"
# Nodes and pods are large, and are read a page at a time.
_PAGES = {"Node": 500, "Pod": 100}
# Kinds that every cluster has, so that asking for them waits for no discovery.
_BUILT_IN = {
    ("", "ConfigMap"): ApiResource("configmaps", True, ("v1",)),
    ("", "Namespace"): ApiResource("namespaces", False, ("v1",)),
    ("", "Node"): ApiResource("nodes", False, ("v1",)),
    ("", "Secret"): ApiResource("secrets", True, ("v1",)),
    ("", "Service"): ApiResource("services", True, ("v1",)),
    ("apps", "DaemonSet"): ApiResource("daemonsets", True, ("v1",)),
    ("apps", "Deployment"): ApiResource("deployments", True, ("v1",)),
}


def make_collection_ref(group: str, kind: str, namespace: str = "") -> Ref:
    """All objects of a kind, for `Api.items`."""
    return Ref(group, kind, namespace, "")


def retry_on_conflict(attempt: Callable[[], T]) -> T:
    """Repeat `attempt`, which reads an object and writes it, while another writer changes it in between."""
    for _ in range(_MAX_CONFLICT_RETRIES):
        try:
            return attempt()
        except ApiError as error:
            if error.code != 409:
                raise
    return attempt()


class Api:
    def __init__(self, config: Kubeconfig, transport: Transport) -> None:
        self.config = config
        self.transport = transport

    def __repr__(self) -> str:
        return f"<API of {self.config.context}>"

    @cached_property
    def served(self) -> dict[tuple[str, str], ApiResource]:
        """Kinds by group and name. A CRD is here once it is established."""
        kinds: dict[tuple[str, str], ApiResource] = {}
        for listing in map_concurrently(lambda path: self.read(path, accept=_DISCOVERY), ("/api", "/apis")):
            for group in listing["items"]:
                for version in group.get("versions", []):
                    for resource in version.get("resources", []):
                        key = (
                            get_nested(group, "metadata.name", ""),
                            get_nested(resource, "responseKind.kind", ""),
                        )
                        versions = (*(kinds[key].versions if key in kinds else ()), version["version"])
                        kinds[key] = ApiResource(
                            resource["resource"], resource["scope"] == "Namespaced", versions
                        )
        return kinds

    def rediscover(self) -> None:
        self.__dict__.pop("served", None)

    def serves(self, ref: Ref) -> bool:
        return ref.group_kind in _BUILT_IN or ref.group_kind in self.served

    def _get_resource(self, ref: Ref) -> ApiResource:
        if not self.serves(ref):
            raise DeploymentError(f"the cluster does not serve {ref.kind}")
        return _BUILT_IN.get(ref.group_kind) or self.served[ref.group_kind]

    def path(self, ref: Ref, version: str | None = None) -> str:
        served = self._get_resource(ref)
        parts = [*(("apis", ref.group) if ref.group else ("api",)), version or served.versions[0]]
        parts += ["namespaces", ref.namespace] if ref.namespace and served.namespaced else []
        return "".join(f"/{quote(part, safe='')}" for part in (*parts, served.plural, ref.name) if part)

    def read(self, path: str, accept: str = _JSON, **query: Any) -> Json:
        answer: Json = json.loads(self.transport.call("GET", path, query, headers={"Accept": accept}))
        return answer

    def get(self, ref: Ref, version: str | None = None) -> Json | None:
        try:
            return self.read(self.path(ref, version)) if self.serves(ref) else None
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    def items(self, ref: Ref, accept: str = _JSON, /, **selectors: str) -> Iterator[Json]:
        """Objects of one kind. A kind that is not served has none."""
        if self.serves(ref):
            for page in self._list_pages(ref, accept, selectors):
                yield from page["items"]

    def _list_pages(self, ref: Ref, accept: str, selectors: dict[str, str]) -> Iterator[Json]:
        path = self.path(ref)
        # Items of built-in kinds do not say what they are.
        api_version = "/".join(filter(None, (ref.group, self._get_resource(ref).versions[0])))
        query: Json = {**selectors, "limit": _PAGES.get(ref.kind, 0)}
        while query.get("continue") != "":
            page = self.read(path, accept, **query)
            page["items"] = [
                item | {"apiVersion": api_version, "kind": ref.kind} for item in page["items"] or []
            ]
            yield page
            query["continue"] = get_nested(page, "metadata.continue", "")

    def apply(self, obj: Json, *, dry_run: bool = False) -> Json:
        """Server-side apply."""
        return self._write_object("PATCH", obj, "application/apply-patch+yaml", dry_run, force="true")

    def replace(self, obj: Json, *, dry_run: bool = False) -> Json:
        return self._write_object("PUT", obj, _JSON, dry_run)

    def create(self, obj: Json) -> Json:
        return self._write_object("POST", obj, _JSON, dry_run=False)

    def _write_object(self, method: str, obj: Json, content_type: str, dry_run: bool, **query: str) -> Json:
        ref = Ref.of(obj)._replace(name="") if method == "POST" else Ref.of(obj)
        query |= {"fieldManager": MANAGER, "fieldValidation": "Strict"} | (
            {"dryRun": "All"} if dry_run else {}
        )
        path = self.path(ref, get_api_version(obj))
        # The server parses an apply patch as YAML, which rejects some of the client's JSON escapes.
        body = obj if content_type == _JSON else dump_json(obj)
        written: Json = json.loads(
            self.transport.call(method, path, query, body, {"Content-Type": content_type})
        )
        return written

    def patch(self, ref: Ref, patch: Json | list[Json]) -> None:
        """A merge patch, or a JSON patch if it is a list."""
        content_type = f"application/{'json' if isinstance(patch, list) else 'merge'}-patch+json"
        self.transport.call(
            "PATCH", self.path(ref), {"fieldManager": MANAGER}, patch, {"Content-Type": content_type}
        )

    def delete(self, ref: Ref, *, as_read: Json | None = None, pods_first: bool = False) -> None:
        """Delete an object, if it is still there. With `as_read`, the server refuses if it has changed.

        With `pods_first`, a workload stays visible until its pods are gone.
        """
        options: Json = {"propagationPolicy": "Foreground" if pods_first else "Background"}
        if as_read:
            options["preconditions"] = {key: as_read["metadata"][key] for key in ("uid", "resourceVersion")}
        try:
            if self.serves(ref):
                self.transport.call("DELETE", self.path(ref), None, options)
        except ApiError as error:
            if error.code != 404:
                raise

    def follow(self, ref: Ref, changed: Callable[[dict[str, Json]], None], **selectors: str) -> NoReturn:
        """Call `changed` with all objects of a kind by name, now and after each event, until cancelled."""
        while True:
            objects: dict[str, Json] = {}
            for page in self._list_pages(ref, _JSON, selectors):
                objects |= {item["metadata"]["name"]: _trim_object(item) for item in page["items"]}
            changed(objects)
            query = {**selectors, "watch": "true", "resourceVersion": page["metadata"]["resourceVersion"]}
            # However a watch ends (expired, cut off, refused), the next list catches up or reports the fault.
            with (
                contextlib.suppress(urllib3.exceptions.HTTPError, CredentialError, OSError, ValueError),
                self.transport.open("GET", self.path(ref), query, None, {}) as stream,
            ):
                for event in map(json.loads, stream):
                    if event.get("type") not in ("ADDED", "MODIFIED", "DELETED"):
                        break
                    name = event["object"]["metadata"]["name"]
                    objects[name] = _trim_object(event["object"])
                    if event["type"] == "DELETED":
                        del objects[name]
                    changed(objects)
            time.sleep(0.2)


def _list_conditions(obj: Json) -> list[Json]:
    return [
        {"type": one["type"], "status": one["status"]} for one in get_nested(obj, "status.conditions", [])
    ]


def _trim_object(obj: Json) -> Json:
    """Drop the bulk of pods and nodes, of which there may be thousands."""
    obj["metadata"].pop("managedFields", None)
    if obj["kind"] == "Pod":
        obj["spec"] = {
            "nodeName": obj["spec"].get("nodeName", ""),
            "image": obj["spec"]["containers"][0]["image"],
        }
        obj["metadata"].pop("annotations", None)
        if {"type": "Ready", "status": "True"} in (ready := _list_conditions(obj)):
            obj["status"] = {"conditions": ready}
    if obj["kind"] == "Node":
        obj["status"] = {"conditions": _list_conditions(obj)}
    if obj["kind"] == "ControllerRevision":
        obj.pop("data", None)
    return obj
