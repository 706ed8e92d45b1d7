"""Clusters change one after another, and none after one that has failed or is unreachable."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyinfra.api import Host

from pyinfra_cilium.adapter.callers import Callers
from pyinfra_cilium.adapter.inventory import Overlay, list_cluster_hosts, list_unreachable_clusters
from pyinfra_cilium.adapter.run_state import Execution
from pyinfra_cilium.core.findings import DeploymentError, Finding, build_invalid, format_truncated_list
from pyinfra_cilium.core.model import load_settings
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.host.settings import get_cluster_name
from pyinfra_cilium.host.shell import log_message
from pyinfra_cilium.workarounds import leave_pool


@dataclass(eq=False)
class ClusterProgress:
    """One cluster in one call of a deploy."""

    cluster: str
    stage: int | None
    first_host: Host
    callers: Callers
    pauses: bool = False
    is_paused: bool = False
    # None until one of its hosts has taken on the work.
    execution: Execution | None = None

    @property
    def sort_key(self) -> tuple[int, int]:
        return self.stage or 0, list(self.first_host.inventory).index(self.first_host)

    @property
    def is_pending(self) -> bool:
        return not self.execution.ended.is_set() if self.execution else self.callers.is_any_pending


def list_predecessors(own: ClusterProgress, others: Sequence[ClusterProgress]) -> list[ClusterProgress]:
    if own.stage is None:
        earlier = [other for other in others if other is not own and other.sort_key[1] < own.sort_key[1]]
    else:
        earlier = [other for other in others if other.stage is not None and other.stage < own.stage]
    return sorted(earlier, key=lambda other: other.sort_key)


def check_stages(clusters: Sequence[ClusterProgress]) -> Iterator[Finding]:
    without = sorted(f'"{one.cluster}"' for one in clusters if one.stage is None)
    if 0 < len(without) < len(clusters):
        yield build_invalid(
            "stage",
            f"cilium_stage is set for some clusters, but not for {format_truncated_list(without)}; set it "
            "for all",
        )


def reject_unreachable_predecessors(own: ClusterProgress, overlay: Overlay) -> None:
    """pyinfra runs no deploy for a cluster that it cannot connect to, so that cluster has no job."""
    unreachable = []
    for host in list_unreachable_clusters(own.callers.state):
        hosts = list_cluster_hosts(host, overlay)
        settings, _ = load_settings(RunSettings, {one.name: data for one, data in hosts.items()})
        if (name := get_cluster_name(hosts[host])) not in ("", own.cluster):
            unreachable.append(ClusterProgress(name, settings.stage, next(iter(hosts)), own.callers))
    for other in list_predecessors(own, unreachable):
        raise DeploymentError(
            f'nothing was changed, since "{other.cluster}" goes before this cluster and none of its hosts is '
            "reachable; repair them, or leave them out with --limit"
        )


def wait_for_predecessors(own: ClusterProgress, clusters: Sequence[ClusterProgress], host: Host) -> str:
    """Return why this cluster is left alone, or an empty string."""
    earlier = list_predecessors(own, clusters)
    # Under --serial, pyinfra starts no other host until this one has ended.
    if len(clusters) > 1 and not leave_pool(host):
        late = [other.cluster for other in earlier if not other.execution and other.is_pending]
        if late and own.stage is not None:
            raise DeploymentError(
                f'nothing was changed: cilium_stage puts "{late[0]}" first, and pyinfra cannot start it '
                "meanwhile. Run without --serial, or one stage at a time with --limit"
            )
        # The order is pyinfra's then, so every cluster that has ended counts as an earlier one.
        earlier = [one for one in clusters if one.execution and (one in earlier or not one.is_pending)]
    for other in earlier:
        if other.is_pending:
            log_message(host, f'waiting for "{other.cluster}"')
        while other.is_pending:
            time.sleep(0.05)
        if other.execution.failed if other.execution else other.callers.has_any_failed:
            raise DeploymentError(
                f'nothing was changed, since "{other.cluster}" has failed before this cluster\'s turn'
            )
        if other.is_paused and not own.pauses:
            return f'left alone, since the rollout on "{other.cluster}" is paused'
    return ""
