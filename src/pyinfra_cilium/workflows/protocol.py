"""What a workflow gives the adapter, and what it gets from it. No workflow knows pyinfra's two passes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from pyinfra_cilium.connection.discovery import ClusterConnection, HostDiscovery
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid, raise_for_findings
from pyinfra_cilium.core.plan import Summary
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.host.settings import HostSettings
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.host.state import PlannedCluster
from pyinfra_cilium.kube.manifests import Manifests


class Preview(Protocol):
    """A plan or a status. `Plan` documents the members."""

    @property
    def fingerprint(self) -> Any: ...
    @property
    def provisional(self) -> bool: ...
    @property
    def has_changes(self) -> bool: ...
    @property
    def has_work(self) -> bool: ...
    def summarize(self) -> Summary: ...


P = TypeVar("P", bound=Preview)


@dataclass(frozen=True)
class WorkflowOptions:
    # Set for an operation: hosts that call it with an equal key, on one cluster, share one execution.
    execution_key: str | None = None
    # It changes the cluster as a whole, with settings from all hosts. `is_shared_setting` names those.
    is_cluster_wide: bool = False
    is_shared_setting: Callable[[str], bool] = lambda name: False
    # It stores `cilium_cluster` in the cluster.
    records_name: bool = False
    # Clusters are changed one after another.
    is_sequential: bool = False
    # `cilium_pause` is set, so a paused earlier cluster does not hold this one back.
    pauses: bool = False
    # It writes nothing, so its preview is its result.
    is_read_only: bool = False
    # It works through one host that reaches the API. Otherwise it opens a shell on every host.
    has_leader: bool = True


@dataclass
class SharedData:
    """What the workflows of one pyinfra run tell each other."""

    # By `cilium_cluster`: what the inventory asks of it, for checks across clusters.
    desired: dict[str, Any] = field(default_factory=dict)
    # By a cluster's UID and an owner: the objects of that set.
    object_sets: dict[tuple[str, str], Manifests] = field(default_factory=dict)
    # By `cilium_cluster`: the clusters that an earlier operation will create, and those that it will start.
    planned: dict[str, PlannedCluster] = field(default_factory=dict)
    starting: set[str] = field(default_factory=set)


@dataclass(frozen=True, kw_only=True)
class WorkflowContext:
    cluster: str
    # Names this run in the Lease, in the release, and in the host's process list.
    run_id: str
    discovery: HostDiscovery
    # None while no host reaches the cluster.
    connection: ClusterConnection | None
    # Those of the hosts and of the cluster's identity.
    findings: list[Finding]
    # Host names: those that call the workflow, whose `_if` is false, that are not active in this run, and
    # that pyinfra tried to connect to and could not.
    callers: Collection[str]
    skipped_hosts: Collection[str]
    inactive_hosts: Collection[str]
    unreachable_hosts: Collection[str]
    has_limit: bool
    # Earlier operations may change something, and with `is_deferred` they have yet to run.
    follows_operations: bool
    is_deferred: bool
    # A person or a report reads the plan, so that it must be complete.
    is_plan_read: bool
    shared: SharedData
    open_shell: Callable[[str, HostSettings], Shell]
    log: Callable[[str], None]
    warn: Callable[[str], None]
    note: Callable[[Collection[Finding]], None]
    show_plan: Callable[[Any], None]

    def format_title(self, subject: str) -> str:
        return f'{subject} on "{self.cluster}"' if self.cluster else subject

    def require_connection(
        self, findings: Collection[Finding] = (), allow: Collection[str] = ()
    ) -> ClusterConnection:
        """Without a connection, raise `PreflightError` for `findings`, or else for the missing connection."""
        if not self.connection:
            raise_for_findings(findings, allow)
            raise PreflightError(
                build_invalid("no-cluster", self.discovery.describe_unreachable(self.discovery.obstacles))
            )
        return self.connection


class Workflow(Protocol[P]):
    @property
    def settings(self) -> RunSettings: ...
    @property
    def options(self) -> WorkflowOptions: ...

    def build_plan(self, context: WorkflowContext) -> P:
        """Plan from the current state. It raises `PreflightError`, and writes nothing."""

    def apply_plan(self, context: WorkflowContext, plan: P, refresh_plan: Callable[[], P]) -> bool:
        """Return whether the run has paused.

        `refresh_plan` plans again, and fails if the result is not the plan that was confirmed.
        """
