"""Probe a cluster's traffic on demand."""

import math
from collections.abc import Callable

from pyinfra_cilium.cilium.clients.context import CiliumInventory
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.observer import workloads
from pyinfra_cilium.cilium.probes import external, paths
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.cilium.probes.paths import ProbeKey, Results, select_failures
from pyinfra_cilium.cilium.probes.prober import MAX_PROBED_NODES, Prober
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import (
    DeploymentError,
    build_notice,
    format_truncated_list,
    raise_for_findings,
)
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.kube.read import read_nodes
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions

_ONLY_NOTED = paths.LOAD_BALANCER, paths.AGENT, paths.DATAGRAM


class VerifyWorkflow:
    options = WorkflowOptions()

    def __init__(self, hosts: dict[str, Json]) -> None:
        self._inventory = CiliumInventory(hosts)
        self.settings = self._inventory.settings

    def build_plan(self, run: WorkflowContext) -> Plan:
        return Plan(
            title=run.format_title("Traffic"),
            lines=[PlanEntry("+", "probe pods", "two on each node, for a few seconds")],
            notices=raise_for_findings(run.findings + self._inventory.findings, self.settings.allow),
            provisional=not run.connection,
        )

    def apply_plan(self, run: WorkflowContext, plan: Plan, refresh_plan: Callable[[], Plan]) -> bool:
        context = self._inventory.get_context(run)
        # An earlier operation may have installed Cilium since the plan was made.
        context.api.rediscover()
        prober, agents = Prober(context), context.api.get(AGENTS)
        if not agents:
            raise DeploymentError(f"there is no {AGENTS}, so there is nothing to probe")
        nodes = read_nodes(context.api)
        usable, linux = prober.list_usable_nodes(nodes), [node for node in nodes if node.is_linux]
        dead = [node.name for node in linux if node.dead]
        results: Results = {}
        groups = math.ceil(len(usable) / MAX_PROBED_NODES)
        for start in range(groups):
            addresses = {} if start else external.sample_addresses(context.api)
            results |= self._measure_twice(
                prober, Baseline(usable[start::groups], addresses=addresses, dead_nodes=dead)
            )
        run.log(
            "\n      ".join([plan.title, *paths.format_result_table(results, [node.name for node in linux])])
        )
        # The control machine may have no route to a LoadBalancer address, and with no earlier state to
        # compare, a degraded module may be one that carries no traffic, and fragments may be filtered on
        # purpose.
        broken = {p: fault for p, fault in select_failures(results).items() if p.name not in _ONLY_NOTED}
        noted = {path: fault for path, fault in select_failures(results).items() if path.name == paths.AGENT}
        run.note([build_notice("traffic", line) for line in paths.describe_failures(noted)])
        unmanaged = workloads.find_unmanaged_pods(context.api, agents).earlier
        problems = [*paths.describe_failures(broken), *workloads.format_restart_advice(unmanaged)]
        unusable = [node.name for node in linux if not node.dead and node.name not in usable]
        if unusable and "no-agent" not in self.settings.allow:
            problems.append(f"the node or its agent is not ready: {format_truncated_list(unusable)}")
        if untried := [node for node in usable if ProbeKey(paths.API, node) not in results]:
            problems.append(f"the probes did not run to their end on {format_truncated_list(untried)}")
            problems += sorted(prober.obstacles)
        if problems:
            raise DeploymentError("\n  ".join(["[traffic] not all traffic flows:", *problems]))
        return False

    def _measure_twice(self, prober: Prober, baseline: Baseline) -> Results:
        """A fault gets a second try."""
        results = prober.measure(baseline)
        return prober.measure(baseline, is_retry=True) if select_failures(results) else results
