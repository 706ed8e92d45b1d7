"""Look at the hosts of a cluster, and find those that reach its API."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pyinfra.api import Host

from pyinfra_cilium.connection.connect import connect_api
from pyinfra_cilium.core.concurrency import Task, map_concurrently
from pyinfra_cilium.core.findings import (
    DeploymentError,
    Finding,
    PreflightError,
    build_invalid,
    build_notice,
    format_truncated_list,
)
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.host.connector import is_context
from pyinfra_cilium.host.probe import Probe, probe_host
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.transport import start_client_import

_FIRST_LOOK_SECONDS = 1
# Its UID tells clusters apart, and its annotation holds the name that the inventory gives the cluster.
IDENTITY = Ref("", "Namespace", "", "kube-system")
RECORDED_NAME = ("metadata", "annotations", "pyinfra-cilium/cluster")


@dataclass(frozen=True)
class DiscoveredHost:
    shell: Shell
    probe: Probe


@dataclass(frozen=True)
class ClusterConnection(DiscoveredHost):
    """A host whose kubeconfig reaches a cluster."""

    api: Api
    cluster_uid: str
    # The `cilium_cluster` that the cluster has on record.
    recorded_name: str


@dataclass
class HostDiscovery:
    hosts: dict[Host, DiscoveredHost] = field(default_factory=dict)
    connections: dict[Host, ClusterConnection] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    # Why each of the other hosts does not reach the cluster.
    obstacles: dict[Host, str] = field(default_factory=dict)

    @property
    def shells(self) -> list[Shell]:
        return [discovered.shell for discovered in self.hosts.values()]

    def explain_connection_errors(self, hosts: Collection[Host]) -> str:
        """Why these hosts do not reach the cluster, with each reason said once."""
        names: dict[str, list[str]] = {}
        for host, obstacle in self.obstacles.items():
            if host in hosts:
                names.setdefault(obstacle, []).append(host.name)
        return "; ".join(f"{format_truncated_list(having)}: {obstacle}" for obstacle, having in names.items())

    def describe_unreachable(self, hosts: Collection[Host]) -> str:
        return ": ".join(filter(None, ["no host reaches the cluster", self.explain_connection_errors(hosts)]))

    def list_node_states(self, nodes: Collection[Node], callers: Collection[str]) -> list[HostState]:
        """The hosts to check as nodes: those that called the job or are known to be nodes, not a laptop."""
        known = {mark for node in nodes for mark in get_machine_identifiers(node)}
        return [
            discovered.probe.state
            for host, discovered in self.hosts.items()
            if (host.name in callers and host.name != "@local" and not is_context(host.name))
            or known & get_machine_identifiers(discovered.probe.state)
        ]

    def map_shells_to_nodes(self, nodes: Iterable[Node]) -> dict[str, list[Shell]]:
        """For each of these nodes that is in the inventory, the hosts that are that machine."""
        by_mark = defaultdict(list)
        for discovered in self.hosts.values():
            for mark in get_machine_identifiers(discovered.probe.state):
                by_mark[mark].append(discovered.shell)
        found = {}
        for node in nodes:
            # Cloned machines may share an id, so a name or an address counts first.
            shells = [
                shell for mark in (node.name, *node.addresses, node.machine_id) for shell in by_mark[mark]
            ]
            if shells:
                found[node.name] = list(dict.fromkeys(shells))
        return found


def get_machine_identifiers(machine: Node | HostState) -> set[str]:
    """A host and a node that share one of these are the same machine."""
    more = machine.addresses if isinstance(machine, Node) else (machine.hostname,)
    return {machine.name, machine.machine_id, *more} - {""}


def _discover_host(
    shell: Shell, retry_timeout: float, *, is_first: bool
) -> tuple[DiscoveredHost | None, DeploymentError | None]:
    discovered = None
    try:
        discovered = DiscoveredHost(shell, probe_host(shell))
        api = connect_api(shell, discovered.probe)
        with api.transport.retry_for(retry_timeout):
            # The first host is the likeliest to do the work, which begins with this question.
            discovery = Task(lambda: api.served if is_first else None)
            namespace = api.get(IDENTITY)
            discovery.result()
    except DeploymentError as error:
        return discovered, error
    uid, name = get_nested(namespace, "metadata.uid", ""), get_nested(namespace, RECORDED_NAME, "")
    return ClusterConnection(shell, discovered.probe, api, uid, name), None


def discover_hosts(shells: list[Shell], retry_timeout: float | None) -> HostDiscovery:
    """`retry_timeout` is how long to wait for an API server that is starting."""
    discovery = HostDiscovery()
    start_client_import()
    outcomes = map_concurrently(
        lambda shell: _discover_host(
            shell, retry_timeout or _FIRST_LOOK_SECONDS, is_first=shell is shells[0]
        ),
        shells,
    )
    passed_over = []
    for shell, (discovered, error) in zip(shells, outcomes, strict=True):
        if discovered:
            discovery.hosts[shell.host] = discovered
        if isinstance(discovered, ClusterConnection):
            discovery.connections[shell.host] = discovered
        elif isinstance(error, PreflightError):
            discovery.findings += [
                build_invalid(problem.id, f"{shell.name}: {problem.message}") for problem in error.problems
            ]
        elif not discovered:
            discovery.findings.append(build_invalid("host", f"{shell.name}: {error}"))
        else:
            discovery.obstacles[shell.host] = str(error)
            if discovered.probe.kubeconfig:
                passed_over.append(build_notice("api", f"passing over {shell.name}: {error}"))
    by_cluster: dict[str, list[str]] = {}
    for host, admin in discovery.connections.items():
        by_cluster.setdefault(admin.cluster_uid, []).append(host.name)
    if by_cluster:
        discovery.findings += passed_over
    if len(by_cluster) > 1:
        groups = "; ".join(format_truncated_list(names) for names in by_cluster.values())
        message = f"these hosts reach different clusters: {groups}. Give each its own cilium_cluster"
        discovery.findings.append(build_invalid("several-clusters", message))
    return discovery
