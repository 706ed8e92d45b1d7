"""The stand-in CLI's `status -o json`."""

import json
import sys
from collections import Counter
from typing import Any

import websocket

from lab.standin.kube import Kube

WORKLOADS = {
    "cilium": "DaemonSet",
    "cilium-envoy": "DaemonSet",
    "cilium-operator": "Deployment",
    "hubble-relay": "Deployment",
    "hubble-ui": "Deployment",
    "clustermesh-apiserver": "Deployment",
}
COUNTS = {  # the status fields for Desired, Ready, Available and Unavailable
    "DaemonSet": ["desiredNumberScheduled", "numberReady", "numberAvailable", "numberUnavailable"],
    "Deployment": ["replicas", "readyReplicas", "availableReplicas", "unavailableReplicas"],
}


def status(kube: Kube, namespace: str) -> None:
    report: dict[str, Any] = {"pod_state": {}, "errors": {}, "cilium_status": {}}

    def note(workload: str, about: str, *errors: str, disabled: bool = False) -> None:
        entry = {"Errors": list(errors), "Warnings": [], "Disabled": disabled}
        report["errors"].setdefault(workload, {})[about] = entry

    for name, kind in WORKLOADS.items():
        if not (workload := kube.get(f"/apis/apps/v1/namespaces/{namespace}/{kind.lower()}s/{name}")):
            note(name, name, disabled=True)
            continue
        counts = [workload["status"].get(field, 0) for field in COUNTS[kind]]
        state = dict(zip(["Desired", "Ready", "Available", "Unavailable"], counts, strict=True))
        report["pod_state"][name] = {"Type": kind, **state}
        if (behind := counts[0] - counts[1]) > 0:
            note(name, name, f"{behind} pods of {kind} {name} are not ready")
    pods = kube.get(f"/api/v1/namespaces/{namespace}/pods?labelSelector=k8s-app=cilium")["items"]
    report["phase_count"] = {"cilium": Counter(pod["status"]["phase"] for pod in pods)}
    report["image_count"] = {"cilium": Counter(pod["spec"]["containers"][0]["image"] for pod in pods)}
    for pod in (pod for pod in pods if pod["status"]["phase"] == "Running"):
        name = pod["metadata"]["name"]
        try:
            answer = report["cilium_status"][name] = _ask(kube, pod)
        except (OSError, websocket.WebSocketException) as error:
            report["cilium_status"][name] = None
            note("cilium", name, f"unable to retrieve cilium status: {error}")
        else:
            if answer["cilium"]["state"] == "Failure":
                note("cilium", name, f"Cilium: {answer['cilium']['msg']}")
    print(json.dumps(report, indent=1))
    # Like the real one: unhealthy pods exit 0, and only what could not be collected does not.
    if "cilium" not in report["pod_state"]:
        sys.exit('Error: status check failed: [daemonsets.apps "cilium" not found]')


def _ask(kube: Kube, pod: dict[str, Any]) -> Any:
    container = pod["status"]["containerStatuses"][0]
    if "running" not in container["state"]:
        raise OSError(f"container cilium-agent is in {container['state']['waiting']['reason']}")
    meta = pod["metadata"]
    command = "".join(f"&command={word}" for word in ("cilium", "status", "-o", "json"))
    path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}/exec"
    socket = websocket.create_connection(
        f"{kube.server.replace('https', 'wss', 1)}{path}?container=cilium-agent&stdout=true{command}",
        sslopt={"context": kube.tls},
        header=kube.headers,
        subprotocols=["v5.channel.k8s.io"],
        http_proxy_host="unused",  # without one, the next line is ignored and HTTPS_PROXY is used
        http_no_proxy=["*"],
        timeout=30,
    )
    try:
        return json.loads(socket.recv()[1:])
    finally:
        socket.close()
