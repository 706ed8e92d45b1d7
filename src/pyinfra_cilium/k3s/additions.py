"""What the deploy does through the API once the nodes run: kube-vip, the takeover, the kubeconfig."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pyinfra_cilium.connection.connect import connect_api
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import DeploymentError, Finding
from pyinfra_cilium.host.probe import Probe
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.k3s import vip
from pyinfra_cilium.k3s.changes import Cluster
from pyinfra_cilium.k3s.handover import Handover, hand_over, plan_handover
from pyinfra_cilium.k3s.kubeconfig import LocalKubeconfig, rewrite_server
from pyinfra_cilium.k3s.state import KUBECONFIG, NodeState
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.applier import Applier
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.pruning import ObjectPlan, outline_manifests
from pyinfra_cilium.kube.read import read_nodes
from pyinfra_cilium.kube.waiter import get_workload_statuses, wait_for_workloads, wait_until


def connect_server_api(shell: Shell, server: NodeState, at: str = "") -> Api:
    """The server's own API, or with `at` whichever answers at that address."""
    if not server.kubeconfig:
        raise DeploymentError(f"{server.name} runs k3s, and has no {KUBECONFIG}")
    content = rewrite_server(server.kubeconfig, at) if at else server.kubeconfig
    return connect_api(shell, Probe(HostState(server.name), KUBECONFIG, content.encode()))


@dataclass
class Additions:
    """`api` is None where the cluster does not answer yet. The lines are then an outline."""

    cluster: Cluster
    shells: Mapping[str, Shell]
    api: Api | None
    lines: list[PlanEntry] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    registered: list[Node] = field(default_factory=list)
    _objects: ObjectPlan = field(default_factory=ObjectPlan)
    _handover: Handover = field(default_factory=Handover)
    _local: LocalKubeconfig | None = None
    _applier: Applier | None = None
    _holds_vip: bool = False

    def plan(self, first_manifests: Manifests, *, takeover: bool) -> None:
        api, cluster = self.api, self.cluster
        self.registered = read_nodes(api) if api else []
        daemons = list(api.items(make_collection_ref("apps", "DaemonSet"))) if api else []
        manifests, findings = vip.build_vip_manifests(cluster, [*daemons, *first_manifests.objects])
        self.findings += findings
        self._holds_vip = bool(manifests.objects)
        self.lines += outline_manifests(first_manifests)
        if api:
            self._applier = Applier(api, vip.OWNER)
            self._objects, findings = self._applier.plan(manifests, self._applier.read())
            self.findings += findings
            self.lines += self._objects.lines
        else:
            self.lines += outline_manifests(manifests)
        if api and self._holds_vip and not self._objects:
            live = {vip.DAEMONS: next((obj for obj in daemons if Ref.of(obj) == vip.DAEMONS), None)}
            unready = [
                str(state) for state in get_workload_statuses(api, live, self.registered) if not state.ready
            ]
            self.awaited += unready or filter(None, [self._describe_unreachable_vip()])
        if api and takeover:
            self._handover, findings = plan_handover(api, cluster)
            self.findings += findings
            self.lines += self._handover.lines()
        if path := cluster.settings.fetch_kubeconfig:
            first = cluster.first
            host = cluster.network.endpoint or cluster.address(first)
            content = rewrite_server(first.kubeconfig, host) if first.is_member and first.kubeconfig else ""
            self._local = LocalKubeconfig(Path(path).expanduser().resolve(), host, content)
            self.findings += self._local.findings()
            self.lines += self._local.lines()

    def _describe_unreachable_vip(self) -> str:
        first, endpoint = self.cluster.first, self.cluster.network.endpoint
        through_vip = connect_server_api(self.shells[first.name], first, endpoint)
        try:
            with through_vip.transport.retry_for(0):
                through_vip.read("/version")
        except DeploymentError as error:
            return f"the API at apiserver_endpoint ({error})"
        return ""

    def apply(self, timeout: float, log: Callable[[str], None]) -> None:
        assert self.api and self._applier
        hand_over(self.api, self._handover, self.shells, timeout, log)
        if self._objects:
            self._applier.apply(self._objects, timeout, log)
        if self._holds_vip:
            wait_for_workloads(self.api, [vip.DAEMONS], timeout, log)
            wait_until(self._describe_unreachable_vip, timeout, log)
        if self._local and self._local.lines():
            self._local.write()
