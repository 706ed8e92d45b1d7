"""Real etcd, API server, controller manager and scheduler."""

import base64
import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import urllib3

from lab import audit
from lab.api import Api, ApiError, Obj
from lab.pki import Pki
from lab.process import Child, reserve_port
from lab.sim import informer
from lab.tools import tool

CONTROLLERS = (
    "daemonset,deployment,replicaset,statefulset,job,"
    "ttl-after-finished,serviceaccount,garbagecollector,namespace"
)
# The API server's own bookkeeping, which a wipe must leave alone.
_INTERNAL = (b"/registry/ranges/", b"/registry/masterleases/", b"/registry/leases/kube-system/apiserver-")
_WORKLOADS = "/registry/daemonsets", "/registry/deployments", "/registry/replicasets"
_PODS = "/registry/pods/"


def _below(folder: str) -> dict[str, str]:
    """The range of all keys in a folder of etcd, as its gateway takes it. The character after / is 0."""
    start, end = (base64.b64encode(f"{folder}{last}".encode()).decode() for last in "/0")
    return {"key": start, "range_end": end}


def _dump_go_json(obj: Obj) -> str:
    """As Go encodes it: the DaemonSet controller compares a ControllerRevision's data byte by byte."""
    text = json.dumps(obj, separators=(",", ":"), ensure_ascii=False)
    return text.translate({ord(character): f"\\u{ord(character):04x}" for character in "<>&"})


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = reserve_port()
        self.pki = Pki(folder)
        self.audit_log = folder / "audit.log"
        self.serving = self.pki.issue("server")
        self.api = Api(self.port, self.pki.ca, *self.pki.issue("lab"))
        self.url = f"https://127.0.0.1:{self.port}"
        self.system_kubeconfig = self.pki.kubeconfig("lab-controller", self.url)
        self._etcd_url = f"http://127.0.0.1:{reserve_port()}"
        self._children: dict[str, Child] = {}
        self._baseline: dict[str, str] = {}
        self._clean_revision = 0

    def start(self) -> None:
        peer = f"http://127.0.0.1:{reserve_port()}"
        self._spawn(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=self._etcd_url,
            advertise_client_urls=self._etcd_url,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
            unsafe_no_fsync="true",
            max_txn_ops=100_000,
            max_request_bytes=2**25,
            heartbeat_interval=100,
            election_timeout=500,
        )
        self.start_api()
        # These appear last, and must be part of what a wipe keeps.
        for path in (
            *(f"/api/v1/namespaces/{n}/serviceaccounts/default" for n in self._system_namespaces()),
            "/api/v1/namespaces/default/services/kubernetes",
            "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication",
        ):
            self._children["kube-controller-manager"].wait_until(lambda: self.api.get(path))  # noqa: B023
        self._baseline = {kv["key"]: kv["value"] for kv in self._stored(keys_only=False)}
        self._clean_revision = max(int(kv["mod_revision"]) for kv in self._stored())

    def start_api(self) -> None:
        if "kube-apiserver" in self._children:
            return
        cert, key = self.serving
        policy = self.folder / "audit-policy.json"
        policy.write_text(json.dumps(audit.POLICY))
        self.audit_log.touch()
        self._spawn(
            "kube-apiserver",
            etcd_servers=self._etcd_url,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=self.port,
            tls_cert_file=cert,
            tls_private_key_file=key,
            client_ca_file=self.pki.ca,
            authorization_mode="RBAC",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/12",
            allow_privileged="true",
            disable_admission_plugins="TaintNodesByCondition",
            enable_priority_and_fairness="false",
            # Every node's InternalDNS is localhost, so that one listener serves as all kubelets.
            kubelet_preferred_address_types="InternalDNS",
            feature_gates="TranslateStreamCloseWebsocketRequests=false",
            audit_policy_file=policy,
            audit_log_path=self.audit_log,
            audit_log_maxsize=100_000,
        ).wait_until(self._ready)
        # Restarted with the API server: their reconnection back-off would stall the next half minute.
        self._start_controllers()

    def _start_controllers(self) -> None:
        self._spawn("kube-controller-manager", controllers=CONTROLLERS, **self._client_flags)
        self._spawn("kube-scheduler", **self._client_flags)

    @property
    def _client_flags(self) -> dict[str, object]:
        return {
            "kubeconfig": self.system_kubeconfig,
            "secure_port": 0,
            "leader_elect": "false",
            "kube_api_qps": 2000,
            "kube_api_burst": 4000,
        }

    def stop_api(self) -> None:
        for name in [name for name in self._children if name != "etcd"]:
            self._children.pop(name).stop()

    def stop(self) -> None:
        while self._children:
            self._children.popitem()[1].stop()

    def wipe(self) -> None:
        """Back to the objects of a new cluster. Done in etcd, where no finalizer holds anything up."""
        # The workloads go first, or their controllers would replace the pods.
        self._etcd("txn", success=[{"request_delete_range": _below(kind)} for kind in _WORKLOADS])
        bound = self._bound_pods()
        deleted: set[str] = set()
        # A controller may still write in answer to what it saw a moment ago, so go on until nothing comes.
        while keys := self._restore():
            deleted |= keys
            time.sleep(0.1)
        # The scheduler would go on counting a pod that it was binding when the pod vanished.
        if "kube-scheduler" in self._children and any(key.startswith(_PODS) for key in deleted - bound):
            self._children.pop("kube-scheduler").stop()
            self._spawn("kube-scheduler", **self._client_flags)

    @contextlib.contextmanager
    def stop_controllers(self) -> Iterator[None]:
        """The controller manager and the scheduler are stopped for the duration of the block."""
        for name in ("kube-controller-manager", "kube-scheduler"):
            self._children.pop(name).stop()
        try:
            yield
        finally:
            self._start_controllers()

    def list_modified_keys(self) -> set[str]:
        """The etcd keys, relative to /registry/, that were written since the last wipe."""
        modified = (kv["key"] for kv in self._stored() if int(kv["mod_revision"]) > self._clean_revision)
        return {base64.b64decode(key).decode().removeprefix("/registry/") for key in modified}

    def put_objects(self, objects: Mapping[str, Obj]) -> None:
        """Write `objects` to etcd, by key. Unlike the API, this preserves UIDs and managed fields."""

        def encode(text: str) -> str:
            return base64.b64encode(text.encode()).decode()

        requests = [
            {"request_put": {"key": encode(f"/registry/{key}"), "value": encode(_dump_go_json(obj))}}
            for key, obj in objects.items()
        ]
        self._etcd("txn", success=requests)

    def _bound_pods(self) -> set[str]:
        """The keys of the pods that have their node."""
        if "kube-apiserver" not in self._children:
            return set()
        pods = self.api.items("/api/v1/pods?fieldSelector=spec.nodeName!=")
        return {_PODS + informer.key(pod) for pod in pods}

    def _restore(self) -> set[str]:
        """Returns the keys that it had to delete or write."""
        stored = {kv["key"]: int(kv["mod_revision"]) for kv in self._stored()}
        steps: dict[str, object] = {
            key: {"request_delete_range": {"key": key}} for key in stored if key not in self._baseline
        }
        for key, value in self._baseline.items():
            if key not in stored or stored[key] > self._clean_revision:
                steps[key] = {"request_put": {"key": key, "value": value}}
        if steps:
            self._clean_revision = int(self._etcd("txn", success=list(steps.values()))["header"]["revision"])
        return {base64.b64decode(key).decode() for key in steps}

    def _stored(self, keys_only: bool = True) -> list[dict[str, str]]:
        found = self._etcd("range", **_below("/registry"), keys_only=keys_only)["kvs"]
        return [kv for kv in found if not base64.b64decode(kv["key"]).startswith(_INTERNAL)]

    def _etcd(self, call: str, **body: object) -> Any:
        return urllib3.request("POST", f"{self._etcd_url}/v3/kv/{call}", json=body, timeout=60).json()

    def _system_namespaces(self) -> list[str]:
        return [namespace["metadata"]["name"] for namespace in self.api.items("/api/v1/namespaces")]

    def _ready(self) -> bool:
        try:
            return bool(self.api.get("/readyz"))
        except (ApiError, urllib3.exceptions.HTTPError):
            return False

    def _spawn(self, name: str, **flags: object) -> Child:
        command = [tool(name), *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
        # Memory is cheaper here than CPU. An empty GOMAXPROCS means all cores.
        env = {"PATH": os.defpath, "GOGC": "400", "GOMAXPROCS": os.environ.get("GOMAXPROCS", "")}
        self._children[name] = Child(command, self.folder / f"{name}.log", env=env, cwd=self.folder)
        return self._children[name]
