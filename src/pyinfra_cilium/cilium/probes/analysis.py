"""Repeat rounds of probes until they give a baseline, or a verdict against one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.observer import workloads
from pyinfra_cilium.cilium.probes import external, paths, running_pods
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.cilium.probes.paths import FailureDebouncer, ProbeKey, Results, select_failures
from pyinfra_cilium.cilium.probes.prober import MAX_PROBED_NODES, Prober
from pyinfra_cilium.core.concurrency import Task
from pyinfra_cilium.core.findings import (
    DeploymentError,
    Finding,
    PreflightError,
    build_notice,
    format_truncated_list,
)
from pyinfra_cilium.core.sampling import sample_in_order
from pyinfra_cilium.kube.read import read_nodes

# A failure of one of these is a normal state of many clusters, so the baseline tries it twice only.
_OFTEN_FAILING = {paths.LOAD_BALANCER, paths.DATAGRAM, paths.DNS, paths.BGP, paths.KUBELETS}
# How many settle periods a comparison with the baseline may take.
_COMPARISON_PERIODS = 6


class ProbesUnavailable(DeploymentError):
    def __init__(self, cause: str) -> None:
        self.finding = Finding(
            "unverified",
            f"the probe pods cannot run {cause}. Let them run in kube-system, or go on without them: "
            'set cilium_allow=["unverified"]',
        )
        super().__init__(str(self.finding))


class Analysis:
    def __init__(self, context: CiliumContext) -> None:
        self._context, self._api, self._note = context, context.api, context.note
        self.prober = Prober(context)
        self.settle_seconds = self.prober.settle_seconds
        # The paths that failed in the last round of `find_regressions`, while that goes on.
        self.unconfirmed_failures: Results = {}
        # Whether a probe pod reported in the last round of `find_regressions`.
        self.has_pod_results = False

    def reconcile_baseline(self, baseline: Baseline, order: Sequence[str]) -> Baseline:
        """Adapt an earlier run's `baseline`: nodes may have been deleted, replaced or powered off since."""
        nodes = read_nodes(self._api)
        dead, reachable = [n.name for n in nodes if n.dead], {n.name for n in nodes if not n.dead}
        kept = [node for node in baseline.nodes if node in reachable]
        others = sample_in_order(
            set(self.prober.list_usable_nodes(nodes)).difference(kept), order, MAX_PROBED_NODES
        )
        baseline = baseline.add_nodes(others[: len(baseline.nodes) - len(kept)])
        return replace(
            baseline, nodes=[node for node in baseline.nodes if node in reachable], dead_nodes=dead
        )

    def measure_baseline(self, order: Sequence[str], updated_node: str = "") -> Baseline:
        """`order` is that of the rollout, if agents are to be replaced. `updated_node` is not measured."""
        api, prober, nodes = self._api, self.prober, read_nodes(self._api)
        sample = sample_in_order(
            set(prober.list_usable_nodes(nodes)) - {updated_node}, order, MAX_PROBED_NODES
        )
        if not sample or not (agents := api.get(AGENTS)):
            return Baseline([])
        degraded, ready_pods = (
            Task(prober.read_degraded_modules, agents, sample),
            Task(workloads.list_ready_pod_ids, api),
        )
        baseline = Baseline(
            sample,
            working=[],
            peers={
                node: [session.peer_address for session in sessions if session.established]
                for node, sessions in prober.read_sessions(nodes).items()
            },
            addresses=external.sample_addresses(api),
            announcers=sorted(external.read_announcers(api)),
            dead_nodes=[node.name for node in nodes if node.dead],
        )
        running = running_pods.sample_pods(api, sample) if order else {}
        results = self._measure_persistently(
            sample, lambda is_retry: prober.measure(baseline, running, ask_agents=False, is_retry=is_retry)
        )
        if ready_pods.result():
            results[ProbeKey(paths.WORKLOADS)] = ""
        return replace(
            baseline,
            working=[
                *(path for path, fault in results.items() if not fault),
                *(ProbeKey(paths.AGENT, node) for node in degraded.result()),
            ],
            ready_pods=ready_pods.result(),
            degraded={node: list(modules) for node, modules in degraded.result().items()},
        )

    def measure_external_baseline(self) -> Baseline:
        """Measure only the LoadBalancer addresses and the URLs."""
        addresses, urls = external.sample_addresses(self._api), self._context.settings.verify_urls
        results = self._measure_persistently(
            [], lambda _: external.probe_addresses(self._api, addresses) | external.probe_urls(urls)
        )
        return Baseline([], [path for path, fault in results.items() if not fault], addresses=addresses)

    def _measure_persistently(self, nodes: list[str], measure: Callable[[bool], Results]) -> Results:
        """A path works if it passes in any round. One that fails is tried for as long as a regression is."""
        results: Results = {}
        deadline, is_retry = 0.0, False
        while True:
            measured = measure(is_retry)
            results |= {path: fault for path, fault in measured.items() if results.get(path) != ""}
            deadline = deadline or time.monotonic() + self.settle_seconds
            unmeasured = _list_unmeasured_nodes(nodes, results)
            # It is normal for a running pod to keep the probe out.
            failures = {
                path: fault
                for path, fault in select_failures(results).items()
                if path.name != paths.RUNNING_POD
            }
            is_settled = not failures or (is_retry and {path.name for path in failures} <= _OFTEN_FAILING)
            if (is_settled and not unmeasured) or (is_retry and time.monotonic() > deadline):
                break
            is_retry = True
            time.sleep(self.settle_seconds / 30)
        if unmeasured:
            cause = self._describe_obstacles(unmeasured)
            if unmeasured == nodes and "unverified" not in self._context.settings.allow:
                raise PreflightError(ProbesUnavailable(cause).finding)
            self._note([build_notice("unverified", f"not probed {cause}")])
        self._note(
            [
                build_notice("traffic", f"not judged, as it fails before the change: {line}")
                for line in paths.describe_failures(failures)
            ]
        )
        return results

    def find_regressions(self, baseline: Baseline, *, watch_until: float = 0) -> Results:
        """Return the paths that stay broken. Before the time `watch_until`, a clean round is not the last.

        A round that could not run is not clean and erases no failure. `ProbesUnavailable` ends a long series.
        """
        settling, must_work = FailureDebouncer(self.settle_seconds), self._list_required_nodes(baseline)
        deadline = max(watch_until, time.monotonic()) + _COMPARISON_PERIODS * self.settle_seconds
        self.unconfirmed_failures = {}
        while True:
            began = time.monotonic()
            results = self.prober.measure(baseline, is_retry=bool(self.unconfirmed_failures))
            unmeasured = _list_unmeasured_nodes(must_work, results) if self.prober.obstacles else []
            self.has_pod_results = any(path.name == paths.API for path in results)
            broken, now = self._select_expected(baseline, select_failures(results)), time.monotonic()
            self.unconfirmed_failures = broken | {
                ProbeKey(paths.NEW_POD, node): "not run" for node in unmeasured
            }
            if lasting := settling.lasting(broken, began, now, unmeasured):
                return lasting
            if not self.unconfirmed_failures and now >= watch_until:
                return {}
            if now > deadline and unmeasured:
                raise ProbesUnavailable(self._describe_obstacles(unmeasured))
            if now > deadline:
                # No round is ever clean, so traffic is broken, even if no one path stays so.
                return {path: f"{fault} (paths take turns at failing)" for path, fault in broken.items()}
            pause = self.settle_seconds / 30
            time.sleep(pause if self.unconfirmed_failures else min(watch_until - now, 10 * pause))

    def _list_required_nodes(self, baseline: Baseline) -> list[str]:
        """Return the nodes on which a probe pod must run for a round to count."""
        if "unverified" in self._context.settings.allow:
            return []
        return [
            n
            for n in baseline.nodes
            if baseline.working is None or ProbeKey(paths.NEW_POD, n) in baseline.working
        ]

    def _describe_obstacles(self, nodes: list[str]) -> str:
        return (
            f"on {format_truncated_list(nodes)}: "
            f"{format_truncated_list(sorted(self.prober.obstacles), 2) or 'the kubelet starts no pod'}"
        )

    def _select_expected(self, baseline: Baseline, results: Results) -> Results:
        """Return those of `results` whose paths must work."""
        if baseline.working is not None:
            working = set(baseline.working)
            return {path: fault for path, fault in results.items() if path in working}
        names = {*paths.POD_NETWORK, paths.SSH, *([paths.DNS] if workloads.has_dns(self._api) else [])}
        return {path: fault for path, fault in results.items() if path.name in names}


def _list_unmeasured_nodes(nodes: Sequence[str], results: Results) -> list[str]:
    """A node is measured if its client has reported, or if its pod was admitted and did not start."""
    return [
        n
        for n in nodes
        if ProbeKey(paths.API, n) not in results and not results.get(ProbeKey(paths.NEW_POD, n))
    ]
