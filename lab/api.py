"""A small Kubernetes client over plain dicts, independent of the product's."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import urllib3

Obj = dict[str, Any]


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class Api:
    def __init__(self, port: int, ca: Path, cert: Path, key: Path) -> None:
        self.pool = urllib3.HTTPSConnectionPool(
            "127.0.0.1",
            port,
            maxsize=32,
            timeout=60,
            retries=False,
            ca_certs=str(ca),
            cert_file=str(cert),
            key_file=str(key),
        )
        self._resources: dict[tuple[str, str], Obj] = {}

    def request(self, method: str, path: str, body: object = None, media: str = "json") -> Any:
        """The decoded answer; text where it is not JSON, as for logs."""
        send = partial(
            self.pool.request,
            method,
            path,
            body=None if body is None else json.dumps(body),
            headers={"Content-Type": f"application/{media}", "User-Agent": "lab"},
        )
        try:
            response = send()
        except urllib3.exceptions.SSLError:
            # The server has just closed this connection, which had been idle.
            response = send()
        if response.status >= 400:
            raise ApiError(response.status, f"{method} {path}: {response.data.decode()}")
        return (
            response.json() if "json" in response.headers.get("Content-Type", "") else response.data.decode()
        )

    def get(self, path: str) -> Any:
        """None if there is no such object."""
        return self._if_found("GET", path)

    def items(self, path: str) -> list[Obj]:
        """Empty also if the kind is not served."""
        return list((self.get(path) or {}).get("items") or [])

    def apply(self, obj: Obj, manager: str = "lab") -> Any:
        query = f"?fieldManager={manager}&force=true&fieldValidation=Strict"
        return self.request("PATCH", self.path(obj) + query, obj, "apply-patch+yaml")

    def patch(self, path: str, merge_patch: Obj) -> Any:
        return self.request("PATCH", path, merge_patch, "merge-patch+json")

    def delete(self, path: str, **options: object) -> None:
        self._if_found("DELETE", path, options or None)

    def path(self, obj: Obj) -> str:
        version, kind, meta = obj["apiVersion"], obj["kind"], obj["metadata"]
        base = "/api/v1" if version == "v1" else f"/apis/{version}"
        if (base, kind) not in self._resources:
            for resource in (self.get(base) or {}).get("resources", []):
                if "/" not in resource["name"]:
                    self._resources[base, resource["kind"]] = resource
        if not (resource := self._resources.get((base, kind))):
            raise ApiError(404, f"the cluster does not serve {version} {kind}")
        scope = f"/namespaces/{meta.get('namespace', 'default')}" if resource["namespaced"] else ""
        return f"{base}{scope}/{resource['name']}/{meta['name']}"

    def _if_found(self, method: str, path: str, body: object = None) -> Any:
        try:
            return self.request(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None
