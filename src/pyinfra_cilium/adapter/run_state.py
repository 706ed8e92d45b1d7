"""What the jobs of one pyinfra run share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pyinfra.api import Host, State

from pyinfra_cilium.core.concurrency import Event
from pyinfra_cilium.core.report_file import ClusterReport
from pyinfra_cilium.workflows.protocol import SharedData


@dataclass
class Execution:
    """One host's execution of a job, for which the other callers wait."""

    worker: Host
    attempts: int = 0
    changed: bool = False
    failed: bool = False
    # Set once no further attempt will follow.
    ended: Event = field(default_factory=Event)


class Call(NamedTuple):
    """Which call of a deploy this is, the same on every host of a cluster."""

    deploy: str
    cluster: str
    number: int


class SharedJob(NamedTuple):
    job: Any
    first_caller: Host
    keywords: dict[str, Any]


class ExecutionKey(NamedTuple):
    """Hosts that ask the same of the same cluster in one operation leave it to the first."""

    operation: str | None
    cluster_uid: str
    request: str


@dataclass
class RunState:
    jobs: dict[Call, SharedJob] = field(default_factory=dict)
    # How often each host has called each deploy, for each cluster.
    calls: Counter[tuple[str, str, Host]] = field(default_factory=Counter)
    executions: dict[ExecutionKey, Execution] = field(default_factory=dict)
    # By operation name: how many of its calls may change something.
    changing: Counter[str] = field(default_factory=Counter)
    # By a cluster's UID: the `cilium_cluster` that reached it first.
    names: dict[str, str] = field(default_factory=dict)
    shared: SharedData = field(default_factory=SharedData)
    # By a report's path: its entries. And the entries that count for `cilium_detailed_exitcode`.
    reports: dict[str, dict[tuple[str, str, int], ClusterReport]] = field(default_factory=dict)
    counted: list[ClusterReport] = field(default_factory=list)
    # The hosts for which deploys/status.py has run.
    reported: set[Host] = field(default_factory=set)
    # What the generators of each host's operations have printed.
    logged: set[tuple[Host, str]] = field(default_factory=set)

    def list_sibling_jobs(self, job: Any) -> list[Any]:
        """The jobs that the same call of a deploy has made for each cluster, this one among them."""
        own = next((call for call, shared in self.jobs.items() if shared.job is job), None)
        return [s.job for call, s in self.jobs.items() if own and call._replace(cluster=own.cluster) == own]


_RUNS: WeakKeyDictionary[State, RunState] = WeakKeyDictionary()


def get_run_state(state: State) -> RunState:
    return _RUNS.setdefault(state, RunState())
