"""The cluster as a test sees it: a real control plane, simulated nodes, and helpers to look at both."""

import base64
import gzip
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lab import audit, flavors
from lab.api import Api, Obj
from lab.controlplane import ControlPlane
from lab.process import wait_for
from lab.sim import crds
from lab.sim.faults import Faults
from lab.sim.kubelet_server import KubeletServer
from lab.sim.objects import is_agent, is_operator, now
from lab.sim.operator import CRDS, MANAGER
from lab.sim.real_operator import RealOperator
from lab.sim.simulator import Simulator
from lab.snapshot import KUBEADM_CONFIG_KEY, Snapshot, build_stored_objects, read_objects


class Cluster(Api):
    """Its own requests go as the user `lab`, so the audit view shows only what used `.kubeconfig`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._plane = plane = ControlPlane(folder)
        super().__init__(plane.port, plane.pki.ca, *plane.pki.issue("lab-test"))
        self.port, self.pki, self.token_signing_key = plane.port, plane.pki, plane.serving[1]
        self.kubeconfig = plane.pki.kubeconfig(audit.ADMIN, plane.url)
        try:
            plane.start()
        except BaseException:
            plane.stop()
            raise
        self.version: str = self.get("/version")["gitVersion"].split("-")[0].split("+")[0]
        self._sim = Simulator(plane.api)
        self._kubelets = KubeletServer(lambda: self._sim.kubelet, *plane.serving)
        self._flavor, self._nodes, self._start = "bare", 0, 0

    def close(self) -> None:
        self._sim.stop()
        self._kubelets.stop()
        self._plane.stop()

    def reset(self, nodes: int = 3, flavor: str = "kubeadm", kube_proxy: bool = True) -> None:
        self._sim.stop()
        if self._nodes > 50:  # the controllers' backlog would go on making pods for nodes that are gone
            self._plane.stop_api()
        self._plane.wipe()
        self._plane.start_api()
        self._sim = Simulator(self._plane.api)
        self._flavor, self._nodes, self._start = flavor, 0, self.mark()
        self.add_nodes(min(nodes, 1), control_plane=True, kube_proxy=kube_proxy)
        self.add_nodes(nodes - 1)
        if flavor == "kubeadm":
            for obj in flavors.kubeadm(self.version, self._plane.pki.ca.read_bytes(), kube_proxy):
                self.apply(obj, manager="kubeadm")

    def stop_api(self) -> None:
        self._plane.stop_api()

    def start_api(self) -> None:
        self._plane.start_api()

    # Nodes and the simulation

    @property
    def faults(self) -> Faults:
        return self._sim.faults

    def add_nodes(self, count: int, **traits: Any) -> list[str]:
        """`traits` are the keywords of `flavors.node`."""
        numbers = range(self._nodes + 1, self._nodes + count + 1)
        self._nodes += len(numbers)
        nodes = [flavors.node(n, self._flavor, self.version, self._kubelets.port, **traits) for n in numbers]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda node: self.request("POST", "/api/v1/nodes", node), nodes))
        return [node["metadata"]["name"] for node in nodes]

    def set_node(self, name: str, *, dead: bool | None = None, kernel: str | None = None) -> None:
        path = f"/api/v1/nodes/{name}"
        if kernel is not None:
            self.patch(f"{path}/status", {"status": {"nodeInfo": {"kernelVersion": kernel}}})
        if dead is not None:
            key = "node.kubernetes.io/unreachable"
            taints = [taint for taint in self.get(path)["spec"].get("taints", []) if taint["key"] != key]
            taints += [{"key": key, "effect": effect} for effect in ("NoSchedule", "NoExecute") if dead]
            self.patch(path, {"spec": {"taints": taints}})
            condition = flavors.ready_condition("Unknown" if dead else "False")
            self.patch(f"{path}/status", {"status": {"conditions": [condition]}})
            wait_for(lambda: self._sim.kubelet.is_dead(name) == dead)

    def use_real_operator(self) -> None:
        """Until the next reset, operator pods start CILIUM_OPERATOR in place of the simulation."""
        self._sim.operator.real = RealOperator(self._plane.folder, self._plane.system_kubeconfig)

    def running_config(self, pod_name: str) -> dict[str, str]:
        """cilium-config as that pod read it when it started."""
        return {run.name: run.config for run in self._sim.kubelet.started()}[pod_name]

    def agent_configs(self) -> dict[str, dict[str, str]]:
        """By node: cilium-config as its running agent read it."""
        return {run.node: run.config for run in self._sim.kubelet.running(is_agent)}

    def simulator_errors(self) -> list[str]:
        """Bugs in the simulation, or in a test's `when`."""
        return self._sim.errors

    # Cilium

    def config(self, namespace: str = "kube-system") -> dict[str, str]:
        return dict(
            (self.get(f"/api/v1/namespaces/{namespace}/configmaps/cilium-config") or {}).get("data", {})
        )

    def revisions(self, name: str = "cilium", namespace: str = "kube-system") -> list[Obj]:
        """Helm's stored revisions, decoded, oldest first."""
        secrets = self.items(f"/api/v1/namespaces/{namespace}/secrets?labelSelector=owner=helm,name={name}")
        packed = (base64.b64decode(base64.b64decode(secret["data"]["release"])) for secret in secrets)
        return sorted((json.loads(gzip.decompress(data)) for data in packed), key=lambda r: r["version"])

    def release(self, name: str = "cilium", namespace: str = "kube-system") -> Any:
        """The newest revision, or None."""
        return next(reversed(self.revisions(name, namespace)), None)

    def pods(self, label_selector: str = "") -> list[Obj]:
        return self.items(f"/api/v1/pods?labelSelector={quote(label_selector)}")

    def pod_uids(self, label_selector: str = "") -> set[str]:
        return {pod["metadata"]["uid"] for pod in self.pods(label_selector)}

    def wait_for_rollout(self, timeout: float = 60) -> None:
        """Until every DaemonSet and Deployment is ready at its newest generation, and old pods are gone."""

        def done(workload: Obj) -> bool:
            status = workload["status"]
            wanted = workload["spec"].get("replicas", status.get("desiredNumberScheduled"))
            counts = (
                ("replicas", "updatedReplicas", "availableReplicas")
                if "replicas" in workload["spec"]
                else ("updatedNumberScheduled", "numberAvailable")
            )
            current = status.get("observedGeneration") == workload["metadata"]["generation"]
            return current and all(status.get(count, 0) == wanted for count in counts)

        wait_for(
            lambda: (
                all(
                    done(w)
                    for kind in ("daemonsets", "deployments")
                    for w in self.items(f"/apis/apps/v1/{kind}")
                )
                and not any("deletionTimestamp" in run.pod["metadata"] for run in self._sim.kubelet.started())
            ),
            timeout,
            interval=0.05,
        )

    # Snapshots

    def take_snapshot(self) -> Snapshot:
        objects = read_objects(self, self._plane.list_modified_keys)
        current_config = self.config()
        pod_configs = {
            run.pod["metadata"]["uid"]: run.config
            for run in self._sim.kubelet.started()
            if run.config != current_config and (is_agent(run.pod) or is_operator(run.pod))
        }
        crd_names = sorted(crd["metadata"]["name"] for crd in self.items(CRDS))
        return Snapshot(now(), objects, pod_configs, crd_names)

    def restore_snapshot(
        self, snapshot: Snapshot, inject_faults: Callable[[Faults], object], time_offset: timedelta
    ) -> None:
        """Replace the cluster's content. `inject_faults` is called before any pod starts.

        `time_offset` is added to each timestamp.
        """
        self.reset(nodes=0, flavor="bare")
        inject_faults(self.faults)
        self._sim.kubelet.restored_configs = snapshot.pod_configs
        objects = build_stored_objects(snapshot, self._kubelets.port, time_offset)
        self._nodes = sum(obj["kind"] == "Node" for obj in objects.values())
        bound_pods = {
            key.removeprefix("pods/")
            for key, obj in objects.items()
            if obj["kind"] == "Pod" and "nodeName" in obj["spec"]
        }
        # A controller that saw only some of the objects would create or delete pods.
        with self._plane.stop_controllers():
            self._plane.put_objects(objects)
            if KUBEADM_CONFIG_KEY in objects:
                _, cluster_info = flavors.kubeadm(self.version, self.pki.ca.read_bytes(), kube_proxy=False)
                self.apply(cluster_info, manager="kubeadm")
            wait_for(lambda: bound_pods <= {k for k, r in list(self._sim.kubelet.runs.items()) if r.state})
            if not self._sim.kubelet.running(is_operator) and (release := self.release()):
                # The CRDs outlast the operator that registered them, as during an uninstall.
                minor = int(release["chart"]["metadata"]["version"].split(".")[1])
                for crd in crds.for_operator(minor, bgp=True):
                    if crd["metadata"]["name"] in snapshot.crd_names:
                        self.apply(crd, MANAGER)
            for name in snapshot.crd_names:
                wait_for(partial(self._is_crd_served, name))

    def _is_crd_served(self, name: str) -> bool:
        if not (crd := self.get(f"{CRDS}/{name}")):
            return False
        spec = crd["spec"]
        version = next(version["name"] for version in spec["versions"] if version["storage"])
        resources = (self.get(f"/apis/{spec['group']}/{version}") or {}).get("resources", [])
        return any(resource["name"] == spec["names"]["plural"] for resource in resources)

    # Audit

    def mark(self) -> int:
        return self._plane.audit_log.stat().st_size

    def requests(self, since: int | None = None) -> list[audit.Request]:
        """Made with `.kubeconfig` since a mark, or since the reset."""
        return audit.read(self._plane.audit_log, self._start if since is None else since)

    def writes(self, since: int | None = None) -> list[audit.Request]:
        return [request for request in self.requests(since) if request.is_write]
