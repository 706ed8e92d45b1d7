"""All nodes' kubelets: start pods, report their status, finish deletions."""

import functools
import ipaddress
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from lab.api import Api, ApiError, Obj
from lab.flavors import ready_condition
from lab.sim.faults import Faults
from lab.sim.informer import Informer
from lab.sim.objects import image, is_agent, now, probe_role

Config = dict[str, str]


@dataclass
class Run:
    """One pod's life on its node."""

    pod: Obj
    seen: float = field(default_factory=time.monotonic)
    since: str = field(default_factory=now)
    started: bool = False
    config: Config = field(default_factory=dict)
    state: str = ""  # as last reported: creating, image_pull, crash, stall, ready or lost
    restarts: int = 0
    log: str = ""

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def node(self) -> str:
        return str(self.pod["spec"]["nodeName"])


class Kubelet:
    def __init__(self, api: Api, faults: Faults, pods: Informer, nodes: Informer) -> None:
        self.faults = faults
        self.runs: dict[str, Run] = {}
        # By pod UID: cilium-config as a pod of a restored snapshot read it when it started.
        self.restored_configs: dict[str, Config] = {}
        self._api, self._pods, self._nodes = api, pods, nodes

    def started(self) -> list[Run]:
        return [run for run in list(self.runs.values()) if run.started]

    def running(self, which: Callable[[Obj], bool]) -> list[Run]:
        return [run for run in self.started() if run.state == "ready" and which(run.pod)]

    def is_dead(self, node: str) -> bool:
        return self._readiness(node) == "Unknown"

    def sync(self, keys: set[str]) -> set[str]:
        """Returns the pods to look at again shortly."""
        # Read afresh for each batch: a cached copy could be older than the pod.
        get = functools.cache(self._api.get)

        def retry(key: str) -> bool:
            try:
                return self._sync(key, get)
            except ApiError:
                return True

        with ThreadPoolExecutor(8) as pool:
            return set(itertools.compress(keys, pool.map(retry, keys)))

    def _sync(self, key: str, get: Callable[[str], Obj | None]) -> bool:
        pod = self._pods.objects.get(key)
        if not pod or "nodeName" not in pod["spec"]:
            self.runs.pop(key, None)
            return False
        meta = pod["metadata"]
        if key not in self.runs or self.runs[key].pod["metadata"]["uid"] != meta["uid"]:
            self.runs[key] = Run(pod)
        run = self.runs[key]
        run.pod = pod
        namespace = f"/api/v1/namespaces/{meta['namespace']}"
        path = f"{namespace}/pods/{run.name}"
        if self.is_dead(run.node):
            if run.state not in ("", "lost"):
                lost = [{"type": "Ready", "status": "False", "lastTransitionTime": now()}]
                self._api.patch(f"{path}/status", {"status": {"conditions": lost}})
                run.state = "lost"
            return False
        if "deletionTimestamp" in meta:
            self._api.delete(path, gracePeriodSeconds=0, preconditions={"uid": meta["uid"]})
            return False
        if not run.started:
            run.config = (get(f"{namespace}/configmaps/cilium-config") or {}).get("data", {})
            run.config = self.restored_configs.get(meta["uid"], run.config)
            run.started = not (blocked := self._blocked(run, lambda name: get(f"{namespace}/secrets/{name}")))
            if blocked:
                self._report(run, path, blocked)
                return blocked == "creating"
        fault = self.faults.find("crash", pod, run.config) or self.faults.find("stall", pod, run.config)
        run.log = fault.text if fault else 'level=info msg="running"'
        self._report(run, path, fault.kind if fault else "ready")
        if not fault and is_agent(pod) and self._readiness(run.node) == "False":
            # With the version seen, so that a node that has just died is not brought back.
            seen = {"resourceVersion": self._nodes.objects[run.node]["metadata"]["resourceVersion"]}
            status = {"conditions": [ready_condition("True")]}
            self._api.patch(f"/api/v1/nodes/{run.node}/status", {"metadata": seen, "status": status})
        return False

    def _blocked(self, run: Run, secret: Callable[[str], object]) -> str | None:
        needed = [volume["secret"] for volume in run.pod["spec"].get("volumes", []) if "secret" in volume]
        delay = self.faults.find("start_delay", run.pod, run.config)
        if (delay and time.monotonic() < run.seen + delay.seconds) or any(
            not volume.get("optional") and not secret(volume["secretName"]) for volume in needed
        ):
            return "creating"
        return "image_pull" if self.faults.find("image_pull", run.pod, run.config) else None

    def _report(self, run: Run, path: str, state: str) -> None:
        if state == run.state:
            return
        run.restarts += 3 if state == "crash" else 0
        addresses = self._nodes.objects.get(run.node, {}).get("status", {}).get("addresses", [{}])
        status = _status(run, state) | {"hostIP": addresses[0].get("address")}
        if state == "ready" and probe_role(run.pod):
            status |= self._as_probe(run, status)
        if state == "ready" and self.faults.find("other_cni", run.pod, run.config):
            address = run.pod["status"].get("podIP") or self._address(run)
            status |= {"podIP": address, "podIPs": [{"ip": address}]}
        # First, since whoever sees the new status may ask at once what runs.
        before, run.state = run.state, state
        try:
            self._api.patch(
                f"{path}/status", {"metadata": {"uid": run.pod["metadata"]["uid"]}, "status": status}
            )
        except Exception:
            run.state = before
            raise

    def _address(self, run: Run) -> str:
        labels = self._api.get(f"/api/v1/nodes/{run.node}")["metadata"]["labels"]
        config = (self._api.get("/api/v1/namespaces/kube-system/configmaps/cilium-config") or {}).get(
            "data", {}
        )
        has_moved = "io.cilium.migration/cilium-default" in labels or config.get("custom-cni-conf") == "false"
        pool = config["cluster-pool-ipv4-cidr"] if has_moved else "10.244.0.0/16"
        return str(ipaddress.ip_network(pool)[1])

    def _as_probe(self, run: Run, status: Obj) -> Obj:
        """No packet moves.

        A client reports each check in its arguments as working, unless a fault drops it.
        """
        [container] = status["containerStatuses"]
        if probe_role(run.pod) == "server":
            return {"podIPs": [{"ip": "127.0.0.2"}], "podIP": "127.0.0.2"}
        checks = (argument.split()[0] for argument in run.pod["spec"]["containers"][0]["command"][4:])
        report = "".join(
            f"{check} {'failed' if self.faults.find(f'drop {check}', run.pod, run.config) else 'ok'}\n"
            for check in checks
        )
        ended = {"terminated": {"exitCode": 0, "reason": "Completed", "message": report}}
        return {"phase": "Succeeded", "containerStatuses": [container | {"state": ended, "ready": False}]}

    def _readiness(self, node: str) -> str | None:
        found = self._nodes.objects.get(node, {}).get("status", {}).get("conditions", [])
        return next((c["status"] for c in found if c["type"] == "Ready"), None)


def _status(run: Run, state: str) -> Obj:
    ready, spec = state == "ready", run.pod["spec"]
    running = {"running": {"startedAt": run.since}}
    ended = {"startedAt": run.since, "finishedAt": now()}
    crashed = {"terminated": {"exitCode": 1, "reason": "Error", "message": run.log, **ended}}
    waiting = {
        "creating": ("ContainerCreating", ""),
        "image_pull": ("ImagePullBackOff", f'Back-off pulling image "{image(run.pod)}"'),
        "crash": ("CrashLoopBackOff", f"back-off 40s restarting failed container in pod {run.name}"),
    }.get(state)

    def container(of: Obj, current: Obj, **more: object) -> Obj:
        base = {"name": of["name"], "image": of["image"], "imageID": "", "ready": ready, "restartCount": 0}
        return {**base, "state": current, **more}

    main: Obj = {"waiting": {"reason": waiting[0], "message": waiting[1]}} if waiting else running
    init, starting = spec.get("initContainers", []), {"waiting": {"reason": "PodInitializing"}}
    if init and init[0]["name"] == "listen" and state != "image_pull":
        # The product's way back in waits in its init container, and a simulated node is never cut off.
        listening = [container(init[0], running, ready=False)]
        return {"phase": "Pending", "startTime": run.since, "initContainerStatuses": listening}
    if run.started:
        init_states: list[Obj] = [{"terminated": {"exitCode": 0, "reason": "Completed", **ended}}] * len(init)
    else:
        # With init containers, as the real agent has, the reason shows on the first of them.
        init_states = [starting if index else main for index in range(len(init))]
        main = starting if init and state == "image_pull" else main
    truths = {
        "PodScheduled": True,
        "Initialized": run.started or not init,
        "ContainersReady": ready,
        "Ready": ready,
    }
    return {
        "phase": "Running" if run.started else "Pending",
        "startTime": run.since,
        "conditions": [
            {"type": t, "status": str(holds), "lastTransitionTime": now()} for t, holds in truths.items()
        ],
        "initContainerStatuses": [container(*pair) for pair in zip(init, init_states, strict=True)],
        "containerStatuses": [
            container(c, main, restartCount=run.restarts, lastState=crashed if state == "crash" else {})
            for c in spec["containers"]
        ],
    }
