"""Run one round of every probe, and leave out the failures that the change cannot have caused."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from pyinfra_cilium.cilium.clients.agent_health import MAX_CONCURRENCY, read_degraded_modules
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.names import AGENTS, CONFIG
from pyinfra_cilium.cilium.objects.kinds import NODE_CONFIG
from pyinfra_cilium.cilium.objects.status import Session, list_sessions
from pyinfra_cilium.cilium.observer import workloads
from pyinfra_cilium.cilium.observer.sessions import (
    SETTLE_SECONDS,
    list_cilium_objects,
    read_live_sessions,
    read_nodes_with_ready_agent,
)
from pyinfra_cilium.cilium.probes import external, paths, running_pods
from pyinfra_cilium.cilium.probes.attribution import attribute_unready_pods
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.cilium.probes.paths import ProbeKey, Results, select_failures
from pyinfra_cilium.cilium.probes.pods import PodProbe
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, RunAborted, build_notice, format_truncated_list
from pyinfra_cilium.core.masking import mask_text
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.kube.health import get_workload_status
from pyinfra_cilium.kube.objects import Node
from pyinfra_cilium.kube.placement import select_nodes
from pyinfra_cilium.kube.read import read_nodes, read_pods

MAX_PROBED_NODES = 20
# How long a pod may take to start. A node that is merely busy gets longer once a fault is suspected.
_START_SECONDS, _SLOW_START_SECONDS = 20, 60
# After a first install, a Ready agent has yet to compile its datapath, which takes long on a small machine.
_FIRST_START_SECONDS = 150


def _run_concurrently(*parts: Callable[[], Results]) -> Results:
    """Try all parts at the same time."""
    return {
        path: fault for found in map_concurrently(lambda part: part(), parts) for path, fault in found.items()
    }


class Prober:
    def __init__(self, context: CiliumContext) -> None:
        self._settings, self._api, self._note = context.settings, context.api, context.note
        self.settle_seconds = min(SETTLE_SECONDS, context.timeout)
        # The hosts that must take a new SSH connection.
        self.hosts: Sequence[Shell] = ()
        # Of the last round: by node, the address that its probe pod got, and why some pods could not run.
        self.pod_addresses: dict[str, str] = {}
        self.obstacles: set[str] = set()
        # The nodes and pods whose failure was found to be unrelated. They stay so for the rest of the run.
        self._unrelated_nodes: set[str] = set()
        self._unrelated_pods: set[str] = set()

    def list_usable_nodes(self, nodes: list[Node], *, also_unready: bool = False) -> list[str]:
        """Those with a ready agent. At a first install, a node becomes ready some seconds after its agent."""
        names = {node.name for node in nodes if node.ready or (also_unready and not node.dead)}
        return sorted(names & read_nodes_with_ready_agent(self._api, nodes))

    def measure(
        self,
        baseline: Baseline,
        running: running_pods.ByNode | None = None,
        *,
        ask_agents: bool = True,
        is_retry: bool = False,
    ) -> Results:
        api, nodes = self._api, read_nodes(self._api)
        agents = api.get(AGENTS)
        if not agents:
            return {ProbeKey(paths.NEW_POD, node): "the agents' DaemonSet is gone" for node in baseline.nodes}
        dead = {node.name for node in nodes if node.dead}
        placed = select_nodes(agents["spec"]["template"]["spec"], nodes) - dead
        sample = [node for node in baseline.nodes if node in placed]
        slow = _FIRST_START_SECONDS if baseline.working is None else _SLOW_START_SECONDS
        retry_timeout = slow if is_retry else _START_SECONDS
        running = running or running_pods.find_named_pods(api, sample, baseline.running_pods())
        # A node that still has the old agent may need minutes to pull the new image.
        outdated = (
            self._read_agents(agents, sample)
            if get_workload_status(AGENTS, agents, [], len(nodes)).rolling
            else []
        )
        images = {pod["spec"]["nodeName"]: pod["spec"]["containers"][0]["image"] for pod in outdated}
        pods = PodProbe(api, agents, sample, min(retry_timeout, self._settings.timeout), running, images)
        # The pods go first, which gives the rest a few seconds to show what a change has done.
        with pods.serving():
            # A pod starts only after its agent has built the datapath, so the agent can be asked from now on.
            asked = [node for node in sample if node not in pods.silent] if ask_agents else []
            results = _run_concurrently(pods.run_clients, lambda: self._probe_agents(baseline, agents, asked))
        self.pod_addresses, self.obstacles = pods.addresses, pods.obstacles
        silent = (dead - set(baseline.dead_nodes)) | pods.silent
        return results | _run_concurrently(
            lambda: self._probe_kubelets(baseline, silent, len(nodes)),
            lambda: self._probe_sessions(baseline, nodes, silent),
            lambda: self._probe_addresses(baseline),
            lambda: external.probe_urls(self._settings.verify_urls),
            lambda: self._probe_workloads(baseline, dead | silent),
            self._probe_ssh,
        )

    def _probe_kubelets(self, baseline: Baseline, silent: set[str], node_count: int) -> Results:
        """Only a node that the change has reached counts, and one of those may die during any change."""
        if baseline.affected_nodes is not None:
            self._unrelated_nodes |= silent - baseline.affected_nodes
        suspects = silent - self._unrelated_nodes
        was_just_updated = baseline.is_mid_rollout and suspects.intersection(baseline.nodes)
        if len(suspects) > 1 or (suspects and node_count <= 2) or was_just_updated:
            return {
                ProbeKey(
                    paths.KUBELETS
                ): f"no longer heard by the API: {format_truncated_list(sorted(suspects))}"
            }
        if silent:
            self._note(
                [
                    build_notice(
                        "dead-node",
                        f"not probed, as their kubelets are silent: {format_truncated_list(sorted(silent))}",
                    )
                ]
            )
        return {ProbeKey(paths.KUBELETS): ""}

    def _read_agents(self, agents: Json, nodes: Collection[str]) -> list[Json]:
        found = map_concurrently(
            lambda node: list(read_pods(self._api, agents, fieldSelector=f"spec.nodeName={node}")), nodes
        )
        return [pod for pods in found for pod in pods]

    def read_degraded_modules(self, agents: Json, nodes: Collection[str]) -> dict[str, dict[str, str]]:
        """For each of these nodes whose agent can be asked, its degraded modules with their messages."""

        def ask(pod: Json) -> dict[str, str] | None:
            try:
                return read_degraded_modules(self._api, pod)
            except RunAborted:
                raise
            except DeploymentError:
                self._note(
                    [build_notice("traffic", "some agents could not be asked for their modules' health")]
                )
                return None

        pods = self._read_agents(agents, nodes)
        answers = zip(pods, map_concurrently(ask, pods, max_concurrency=MAX_CONCURRENCY), strict=True)
        return {pod["spec"]["nodeName"]: modules for pod, modules in answers if modules is not None}

    def _probe_agents(self, baseline: Baseline, agents: Json, nodes: Collection[str]) -> Results:
        results = {}
        for node, modules in self.read_degraded_modules(agents, nodes).items():
            new = [name for name in modules if name not in baseline.degraded.get(node, ())]
            # A job on a timer counts as healthy until its first run, which may have come after the baseline.
            timers = [name for name in new if name.startswith("timer-job-")]
            self._note(
                [build_notice("traffic", f"not judged: the agents' {name} is degraded") for name in timers]
            )
            new = [name for name in new if name not in timers]
            results[ProbeKey(paths.AGENT, node)] = format_truncated_list(
                (f"{n} is degraded: {mask_text(modules[n])}" for n in new), 2
            )
        return results

    def read_sessions(self, nodes: list[Node], *, is_mid_rollout: bool = False) -> dict[str, list[Session]]:
        by_node = defaultdict(list)
        if get_nested(self._api.get(CONFIG), "data.enable-bgp-control-plane-status-report") != "false":
            for session in (
                list_sessions(list_cilium_objects(self._api, NODE_CONFIG))
                if is_mid_rollout
                else read_live_sessions(self._api, nodes)
            ):
                by_node[session.node].append(session)
        return by_node

    def _probe_sessions(self, baseline: Baseline, nodes: list[Node], silent: Collection[str]) -> Results:
        """A peer that has left the inventory is not missed, and a new one need not be up while another is."""
        results = {}
        for node, sessions in self.read_sessions(nodes, is_mid_rollout=baseline.is_mid_rollout).items():
            down = [session for session in sessions if not session.established]
            if len(down) < len(sessions) and node in baseline.peers:
                down = [session for session in down if session.peer_address in baseline.peers[node]]
            if node not in silent:
                results[ProbeKey(paths.BGP, node)] = format_truncated_list(
                    f"no session with {s.peer_address} (AS {s.peer_asn or '?'}): {s.state}" for s in down
                )
        return results

    def _probe_addresses(self, baseline: Baseline) -> Results:
        results = external.probe_addresses(self._api, baseline.addresses)
        broken = select_failures(results)
        if broken and not external.read_announcers(self._api).issuperset(baseline.announcers):
            why = "not judged, as the inventory has removed a router or an L2 policy"
            self._note(
                [build_notice("traffic", f"{why}: {line}") for line in paths.describe_failures(broken)]
            )
            return {}
        return results

    def _probe_workloads(self, baseline: Baseline, silent: Collection[str]) -> Results:
        if not baseline.ready_pods:
            return {}
        pods = list(workloads.list_application_pods(self._api))
        related, unrelated = attribute_unready_pods(
            pods, baseline, {*silent, *self._unrelated_nodes}, self._unrelated_pods
        )
        self._unrelated_pods.update(name for name, is_final in unrelated.items() if is_final)
        if unrelated:
            self._note(
                [
                    build_notice(
                        "traffic",
                        "no longer Ready, with no sign that the change caused it: "
                        f"{format_truncated_list(unrelated)}",
                    )
                ]
            )
        return {
            ProbeKey(paths.WORKLOADS): f"no longer Ready: {format_truncated_list(related)}" if related else ""
        }

    def _probe_ssh(self) -> Results:
        found = map_concurrently(lambda shell: shell.try_new_connection(), self.hosts)
        return {
            ProbeKey(paths.SSH, shell.name): fault for shell, fault in zip(self.hosts, found, strict=True)
        }
