"""Find the hosts that reach a job's cluster, and elect the one through which it works."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyinfra.api import Host

from pyinfra_cilium.adapter import identity
from pyinfra_cilium.adapter.callers import Callers
from pyinfra_cilium.adapter.run_state import get_run_state
from pyinfra_cilium.connection.discovery import (
    IDENTITY,
    RECORDED_NAME,
    ClusterConnection,
    HostDiscovery,
    discover_hosts,
)
from pyinfra_cilium.core.concurrency import Task, yield_to_tasks
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding, build_invalid, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, build_nested
from pyinfra_cilium.host.settings import get_cluster_name, get_explicit_cluster, load_host_data
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.workarounds import while_working
from pyinfra_cilium.workflows.protocol import WorkflowOptions


@dataclass
class LeaderElection:
    hosts: dict[Host, Json]
    callers: Callers
    options: WorkflowOptions
    timeout: float
    # Whether earlier operations may create what is missing now.
    follows_operations: bool = False
    connection: ClusterConnection | None = None
    # The work goes through another host than the plan did.
    has_moved: bool = False
    _discovery: Task[HostDiscovery] | None = None
    _has_recorded_name: bool = False

    def __post_init__(self) -> None:
        self._state, self._probed = self.callers.state, set[Host]()
        data = next(iter(self.hosts.values()))
        # A context's name is its user's own, so only a name that the inventory states is recorded.
        self._cluster, self._explicit_name = get_cluster_name(data), get_explicit_cluster(data)

    @property
    def discovery(self) -> HostDiscovery:
        return self._discovery.result() if self._discovery else HostDiscovery()

    def refresh(self) -> None:
        """The first call probes the hosts. A later one only forgets which kinds the API serves."""
        if not self._discovery:
            self._discovery = Task(self._discover_hosts)
            self.connection = next(iter(self.discovery.connections.values()), None)
        elif self.connection:
            self.connection.api.rediscover()

    def elect(self, *, has_work: bool) -> bool:
        """Make the first arrived host that reaches the cluster the leader. Return whether there is one."""
        # Let the hosts that pyinfra has started together all arrive, so that the inventory's order decides.
        yield_to_tasks()
        assert self._discovery
        if (
            has_work
            and self._discovery.done
            and not self.callers.executing & self.discovery.connections.keys()
        ):
            self._discovery = Task(self._discover_hosts)
        return any(host in self.callers.arrived for host in self.discovery.connections)

    def move_to_elected(self) -> ClusterConnection:
        elected = next(
            one for host, one in self.discovery.connections.items() if host in self.callers.arrived
        )
        self.has_moved, self.connection = elected is not self.connection, elected
        return elected

    def give_up(self) -> None:
        """No host that executes reaches the cluster. The next plan fails, and says why."""
        if skipping := [host.name for host in self.discovery.connections]:
            message = (
                f"the plan was not applied: `_if` is false on {format_truncated_list(skipping)}, and no "
                "other host "
                f"reaches the cluster. {self.discovery.explain_connection_errors(self.callers.arrived)}"
            )
            self.discovery.findings.append(build_invalid("no-cluster", message))
        self.has_moved, self.connection = True, None

    def plan_name(self) -> PlanEntry | None:
        """Return the plan's line for storing `cilium_cluster` in the cluster, if that is needed."""
        if not self.connection or not self.options.records_name or self._has_recorded_name:
            return None
        if self._explicit_name in ("", self.connection.recorded_name):
            return None
        return PlanEntry("~" if self.connection.recorded_name else "+", "the cluster's name", self._cluster)

    def record_name(self) -> None:
        if self.connection and self.plan_name():
            self.connection.api.patch(IDENTITY, build_nested(RECORDED_NAME, self._cluster))
            self._has_recorded_name = True

    def _list_hosts_to_probe(self) -> list[Host]:
        callers = [host for host in self.hosts if host in self.callers.arguments]
        is_operation = self.options.execution_key is not None
        if self._state.is_executing or (is_operation and not self.options.is_cluster_wide):
            return callers
        # The other hosts may not have reached the call yet, and their settings count.
        return list(dict.fromkeys([*callers, *self.hosts])) if is_operation else list(self.hosts)

    def _discover_hosts(self) -> HostDiscovery:
        shells, findings = [], []
        for host in self._list_hosts_to_probe():
            if host in self._state.active_hosts:
                settings, problems = load_host_data(self.hosts[host])
                findings += problems
                shells.append(Shell(host, settings, self.callers.get_arguments(host)))
        with while_working(self._state, [shell.host for shell in shells]):
            # A cluster that this run has just created may still be starting.
            discovery = discover_hosts(shells, self.timeout if self._state.is_executing else None)
        discovery.findings += [*findings, *self._check_cluster(discovery)]
        self._probed.update(shell.host for shell in shells)
        return discovery

    def _check_cluster(self, discovery: HostDiscovery) -> Iterator[Finding]:
        """Check that the hosts reach a cluster, and that it is the one that the inventory means."""
        for host in self.hosts if self.options.execution_key is None else self.callers.arguments:
            yield from identity.check_groups(host)
        inactive = [host for host in self.hosts if host not in self._state.active_hosts]
        if connection := next(iter(discovery.connections.values()), None):
            yield from self._check_identity(discovery, connection)
        elif discovery.findings and not discovery.obstacles:
            # Each host has a finding that says why already.
            return
        elif self._state.is_executing or not self.follows_operations:
            others = ". Other hosts of the cluster are unreachable or outside --limit" if inactive else ""
            yield build_invalid("no-cluster", discovery.describe_unreachable(self.hosts) + others)
        elif self._cluster not in get_run_state(self._state).shared.starting:
            yield from identity.check_cluster_exists(discovery, inactive)

    def _check_identity(self, discovery: HostDiscovery, connection: ClusterConnection) -> Iterator[Finding]:
        options = self.options
        if (self._explicit_name or options.is_cluster_wide) and self._cluster != connection.recorded_name:
            yield from identity.check_cluster_name(self._explicit_name, connection)
        if not options.is_cluster_wide:
            return
        api = connection.api
        yield from identity.check_unconfirmed_hosts(
            self.hosts, discovery, api, self._probed, options.is_shared_setting
        )
        other = get_run_state(self._state).names.setdefault(connection.cluster_uid, self._cluster)
        if other != self._cluster:
            message = f'"{other}" and "{self._cluster}" reach the same cluster; correct the kubeconfig of one'
            yield build_invalid("cluster-name", message)
