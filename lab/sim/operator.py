"""What running operator and agent pods do to the API: CRDs, CiliumNodes, BGP node configs and status."""

import functools
from collections.abc import Callable

from lab.api import Api, Obj
from lab.sim import bgp, crds, pools
from lab.sim.informer import Informer
from lab.sim.kubelet import Kubelet, Run
from lab.sim.objects import conditions, image, is_agent, is_operator, labels
from lab.sim.real_operator import RealOperator

GATEWAY = "gateway.networking.k8s.io"
GATEWAY_KINDS = ["gatewayclasses", "gateways", "httproutes", "grpcroutes", "referencegrants"]
BGP_KINDS = ["clusterconfigs", "peerconfigs", "nodeconfigs", "nodeconfigoverrides"]
WATCHED = {
    "nodes": "ciliumnodes.cilium.io",
    "pools": "ciliumloadbalancerippools.cilium.io",
    "classes": f"gatewayclasses.{GATEWAY}",
    **{kind: f"ciliumbgp{kind}.cilium.io" for kind in BGP_KINDS},
}
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
MANAGER = "cilium-operator-generic"


class Operator:
    def __init__(self, api: Api, kubelet: Kubelet, nodes: Informer, changed: Callable[[str], None]) -> None:
        self.real: RealOperator | None = None
        self._api, self._kubelet, self._nodes = api, kubelet, nodes
        self._of: dict[str, Informer] = {}

        def crd_changed(name: str) -> None:
            for informer in self._of.values():
                informer.wake()
            changed(name)

        self._crds = Informer(api, lambda: CRDS, crd_changed)
        self._services = Informer(api, lambda: "/api/v1/services", changed)
        self._secrets = Informer(api, lambda: "/api/v1/secrets", changed, "type!=helm.sh/release.v1")
        self._of = {
            kind: Informer(api, functools.partial(self._path, crd), changed) for kind, crd in WATCHED.items()
        }
        # A CRD may have come while those were being made.
        crd_changed("")
        self._saw_gateway: dict[str, bool] = {}  # by operator pod, as of its start

    def stop(self) -> None:
        for informer in (self._crds, self._services, self._secrets, *self._of.values()):
            informer.stop()
        if self.real:
            self.real.stop()

    def sync(self) -> None:
        operators = sorted(self._kubelet.running(is_operator), key=lambda run: run.seen)
        if self.real:
            self.real.follow(operators[-1] if operators else None)
        elif operators:
            for run in operators:
                self._start(run)
            self._operate(operators[-1])
        for run in self._kubelet.running(is_agent):
            self._agent(run)

    def _start(self, run: Run) -> None:
        if (uid := run.pod["metadata"]["uid"]) in self._saw_gateway:
            return
        present = {crd["metadata"]["name"]: crd for crd in self._api.items(CRDS)}
        for crd in crds.for_operator(crds.minor_of(image(run.pod)), _on(run, "enable-bgp-control-plane")):
            old = present.get(crd["metadata"]["name"])
            if not old or crds.schema_version(old) < crds.schema_version(crd):
                self._api.apply(crd, MANAGER)
        self._saw_gateway[uid] = all(f"{kind}.{GATEWAY}" in present for kind in GATEWAY_KINDS)

    def _operate(self, run: Run) -> None:
        if self._of["pools"].synced:
            for obj, status in pools.reconcile(self._of["pools"].all(), self._services.all()):
                self._set_status(obj, status)
        if _on(run, "enable-bgp-control-plane") and all(self._of[kind].synced for kind in BGP_KINDS):
            self._bgp(run)
        if _on(run, "enable-gateway-api") and self._saw_gateway[run.pod["metadata"]["uid"]]:
            for obj in self._of["classes"].all():
                if obj["spec"]["controllerName"] == "io.cilium/gateway-controller":
                    accepted = {"Accepted": (True, "Accepted", "Valid GatewayClass")}
                    self._set_status(obj, {"conditions": conditions(obj, accepted)})

    def _bgp(self, run: Run) -> None:
        nodes, configs, peers = (self._of[kind].all() for kind in ("nodes", "clusterconfigs", "peerconfigs"))
        existing = dict(self._of["nodeconfigs"].objects)
        owners = bgp.assign(configs, nodes, existing)
        for node, owner in owners.items():
            wanted = bgp.node_config(node, owner, self._of["nodeconfigoverrides"].objects.get(node))
            if not _holds(existing.get(node), wanted):
                self._api.apply(wanted, MANAGER)
        for node in existing.keys() - owners.keys():
            if existing[node]["metadata"].get("ownerReferences"):
                self._api.delete(self._api.path(existing[node]))
        if crds.minor_of(image(run.pod)) < 17 or not _reports(run):
            return
        names = {peer["metadata"]["name"] for peer in peers}
        for config in configs:
            self._set_status(config, bgp.cluster_status(config, nodes, owners, names))
        prefix = run.config.get("bgp-secrets-namespace", "kube-system") + "/"
        secrets = {key.removeprefix(prefix) for key in list(self._secrets.objects) if key.startswith(prefix)}
        for peer in peers:
            self._set_status(peer, bgp.peer_status(peer, secrets))

    def _agent(self, run: Run) -> None:
        node, mine = self._nodes.objects.get(run.node), self._of["nodes"].objects.get(run.node)
        if node and self._of["nodes"].synced and (not mine or labels(mine) != labels(node)):
            owner = {"apiVersion": "v1", "kind": "Node", "name": run.node, "uid": node["metadata"]["uid"]}
            meta = {"name": run.node, "labels": labels(node), "ownerReferences": [owner]}
            spec = {"addresses": [{"type": "InternalIP", "ip": node["status"]["addresses"][0]["address"]}]}
            obj = {"apiVersion": "cilium.io/v2", "kind": "CiliumNode", "metadata": meta, "spec": spec}
            self._api.apply(obj, "cilium-agent")
        config = self._of["nodeconfigs"].objects.get(run.node)
        if config and _on(run, "enable-bgp-control-plane") and _reports(run):
            self._set_status(config, bgp.sessions(config, self._kubelet.faults.down_peers, run.since))

    def _set_status(self, obj: Obj, status: Obj) -> None:
        if not _holds(obj.get("status"), status):
            path = self._api.path(
                {"apiVersion": "v1", "kind": "Service"} | obj
            )  # a list's items name no kind
            self._api.patch(f"{path}/status?fieldManager={MANAGER}", {"status": status})

    def _path(self, name: str) -> str | None:
        """In the storage version: another one could drop fields."""
        if not (crd := self._crds.objects.get(name)):
            return None
        version = next(version["name"] for version in crd["spec"]["versions"] if version["storage"])
        return f"/apis/{crd['spec']['group']}/{version}/{crd['spec']['names']['plural']}"


def _on(run: Run, key: str) -> bool:
    return run.config.get(key) == "true"


def _reports(run: Run) -> bool:
    return run.config.get("enable-bgp-control-plane-status-report") != "false"


def _holds(live: object, wanted: object) -> bool:
    """Whether `live` has all that is wanted; the server adds defaults and drops what is empty."""
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(_holds(live.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(_holds, live, wanted))
    return live == wanted or not (live or wanted)
