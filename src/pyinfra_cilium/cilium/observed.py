"""What the hosts and the cluster have now. Plain data: checks and plans read nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pyinfra_cilium.cilium.names import MIGRATION
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.host.state import HostState, PlannedCluster
from pyinfra_cilium.kube.objects import ApiResource, Node, Ref


@dataclass(frozen=True)
class Observed:
    """A cluster. The defaults describe one that is not there yet."""

    # From the kubeconfig in use: the API's URL, the names of its cluster and context, and its path.
    server: str = ""
    cluster_name: str = ""
    context: str = ""
    kubeconfig: str = ""
    # The server's gitVersion, such as v1.34.3+k3s1.
    kubernetes: str = ""
    served: dict[tuple[str, str], ApiResource] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    hosts: list[HostState] = field(default_factory=list)
    # For each host that has tried a new API endpoint of the agents, whether anything answered there.
    endpoint_answers: dict[str, bool] = field(default_factory=dict)
    # The ports on which we reach the inventory's hosts by SSH.
    ssh_ports: frozenset[int] = frozenset()
    # Those of every namespace.
    daemon_sets: list[Json] = field(default_factory=list)
    # The images of the agents on live nodes. Pods are read only while some are out of date; else it is empty.
    agent_images: frozenset[str] = frozenset()
    # For a cluster that the k3s deploy has yet to make: the options that its servers will have.
    planned_server_options: Mapping[str, str] | None = None
    # kubeadm's ClusterConfiguration, and the server URL in kube-public/cluster-info.
    kubeadm: Json = field(default_factory=dict)
    public_server: str = ""
    # The `kubernetes` Service: its own addresses, and the `host:port` of each API server behind it.
    api_service_ips: tuple[str, ...] = ()
    api_endpoints: tuple[str, ...] = ()
    # From ServiceCIDR objects, which Kubernetes has from 1.33.
    service_cidrs: tuple[str, ...] = ()
    # The newest revision, whatever its status, and the newest that Helm finished.
    release: Release | None = None
    deployed: Release | None = None
    # The data of the live cilium-config.
    config: dict[str, str] = field(default_factory=dict)
    # Live objects: the release's, all of the BGP, pool and L2 kinds, those that we own or that the
    # inventory names, the Secrets that it refers to, Gateway API's CRDs (metadata only), HelmCharts,
    # another CNI's settings,
    # LoadBalancer Services (only when there is a pool), host policies (only with the host firewall), and
    # what an upgrade note or a known defect looks at (only for the versions concerned).
    objects: dict[Ref, Json] = field(default_factory=dict, repr=False)
    # What an earlier run has left unfinished or paused.
    pending_state: ChangeState | None = None
    # Who holds the Lease, unless this run does.
    lease_holder: str = ""

    @classmethod
    def from_planned(cls, planned: PlannedCluster) -> "Observed":
        return cls(
            kubernetes=planned.kubernetes,
            nodes=[Node(host.name) for host in planned.hosts],
            hosts=planned.hosts,
            planned_server_options=planned.server_options,
        )

    @property
    def exists(self) -> bool:
        return bool(self.kubernetes)

    @property
    def is_migrating(self) -> bool:
        return MIGRATION in self.objects

    def list_kind(self, kind: str) -> list[Json]:
        return [obj for ref, obj in self.objects.items() if ref.kind == kind]
