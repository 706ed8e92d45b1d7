"""The transaction that moves one node to Cilium, and its rollback."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from functools import partial
from shlex import quote

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.migration import old_cni, progress
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.observer.workloads import is_cilium_address, list_networked_pods, list_old_pods
from pyinfra_cilium.cilium.probes.node_verifier import NodeVerifier
from pyinfra_cilium.cilium.steps import cleanup
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, RunAborted, format_count, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.engine.plan import RollbackResult, Step, Transaction
from pyinfra_cilium.engine.state import ChangeState, RevertNodeCni
from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.kube.eviction import (
    count_unready_pods,
    evict_pods,
    get_controller_kind,
    get_controller_ref,
)
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.nodes import get_node_ref
from pyinfra_cilium.kube.objects import Node, Ref, get_namespaced_name
from pyinfra_cilium.kube.pod_diagnostics import describe_pod, has_terminal_error
from pyinfra_cilium.kube.read import read_nodes, read_pods
from pyinfra_cilium.kube.waiter import poll_until, wait_until

# A drain leaves the pods of these controllers where they are.
_BOUND_TO_THE_NODE = "DaemonSet", "Node"


def restart_pods(context: CiliumContext, pods: list[Json]) -> None:
    """A pod without a controller may have been created since the plan, which would have named it."""
    bare = [get_namespaced_name(pod) for pod in pods if not get_controller_kind(pod)]
    if bare and "migrate-pods" not in context.settings.allow:
        raise DeploymentError(
            f"no controller would bring {format_truncated_list(bare)} back; delete them, or allow "
            '"migrate-pods"'
        )
    evict_pods(context.api, pods, context.timeout, context.log)


class NodeMigrator:
    """`config` is that of the release as it runs beside the old CNI."""

    def __init__(self, context: CiliumContext, config: Config, name: str) -> None:
        self._context, self._api, self._log, self._config, self._name = (
            context,
            context.api,
            context.log,
            config,
            name,
        )
        self._verifier, self._cni_directory = NodeVerifier(context, config, name), config.text("cni.confPath")
        self._wait_until = partial(wait_until, timeout=context.timeout, log=context.log)
        # The controllers of the node's pods, and how many unready pods each had before the drain.
        self._parents: set[Ref] = set()
        self._unready_before: Counter[Ref] = Counter()

    def build_transaction(self, resumed_state: ChangeState | None) -> Transaction:
        name = self._name
        steps = [
            Step("drain", self._drain_node, lambda: [RevertNodeCni(name)]),
            Step("switch-cni", self._switch_cni, lambda: [RevertNodeCni(name, has_switched=True)]),
            Step("restart-pods", self._restart_remaining_pods),
        ]
        return Transaction(
            steps,
            self._verifier,
            {RevertNodeCni: self._revert_cni},
            scope=f"node/{name}",
            resumed_state=resumed_state,
            after_commit=lambda: progress.set_moved(self._api, name, on=True),
        )

    def _drain_node(self, _: ChangeState) -> None:
        self._parents = set(filter(None, map(get_controller_ref, list_networked_pods(self._api, self._name))))
        self._unready_before = count_unready_pods(self._api, self._parents)
        progress.cordon_node(self._api, self._read_node())
        self._evict_pods(
            pod for pod in self._list_old_pods() if get_controller_kind(pod) not in _BOUND_TO_THE_NODE
        )

    def _switch_cni(self, _: ChangeState) -> None:
        self._log(f"{self._name}: making Cilium its CNI")
        progress.set_label(self._api, self._name, on=True)
        self._restart_agent()
        self._wait_for_agent()
        path, shell = f"{self._cni_directory}/05-cilium.conflist", self._get_shell()
        self._wait_until(
            lambda: f"{path} on {self._name}" if shell.run(f"[ -e {quote(path)} ] || echo missing") else ""
        )
        # The remaining pods still work, so the new network is probed before they are restarted.
        self._verifier.probe_pod_network(is_final=False)

    def _restart_remaining_pods(self, _: ChangeState) -> None:
        def describe_unready() -> str:
            added_counts = count_unready_pods(self._api, self._parents) - self._unready_before
            return (
                f"Ready pods of {format_truncated_list(sorted(map(str, added_counts)))}"
                if added_counts
                else ""
            )

        self._restart_all(self._list_old_pods())
        network_cleanup.remove_stale_state([self._get_shell()], old_cni.build_host_port_cleanup())
        # Some pods can run on this node alone, so they and what depends on them are verified only now.
        progress.uncordon_node(self._api, self._read_node())
        self._wait_until(describe_unready)
        if left := self._list_old_pods():
            raise DeploymentError(
                f"pods are still on the old network: {format_truncated_list(map(get_namespaced_name, left))}"
            )

    def _revert_cni(self, action: RevertNodeCni, _: ChangeState) -> RollbackResult:
        api, name = self._api, self._name
        self._log(f"{name}: going back to the old CNI")
        if action.has_switched:
            progress.cordon_node(api, self._read_node())
            progress.set_label(api, name, on=False)
            self._restart_agent()
            network_cleanup.remove_stale_state(
                [self._get_shell()], cleanup.build_cni_file_cleanup(self._cni_directory)
            )
            pods = list_networked_pods(api, name)
            self._restart_all(
                [pod for pod in pods if is_cilium_address(self._config, pod["status"]["podIP"])]
            )
            # The old CNI works without the agent, whose failure may be the reason for this rollback.
            with contextlib.suppress(DeploymentError):
                self._wait_for_agent()
        progress.uncordon_node(api, self._read_node())
        progress.set_moved(api, name, on=False)
        return RollbackResult()

    def _read_node(self) -> Node:
        for node in read_nodes(self._api, fieldSelector=f"metadata.name={self._name}"):
            return node
        raise RunAborted(f"the node {self._name} was deleted while it moved; run again to go on")

    def _get_shell(self) -> Shell:
        return self._context.run.discovery.map_shells_to_nodes([self._read_node()])[self._name][0]

    def _list_old_pods(self) -> list[Json]:
        return list_old_pods(self._api, self._config, self._name)

    def _evict_pods(self, pods: Iterable[Json]) -> None:
        if listed := list(pods):
            self._log(f"{self._name}: evicting {format_count(len(listed), 'pod')}")
            restart_pods(self._context, listed)

    def _restart_all(self, pods: list[Json]) -> None:
        self._evict_pods(pod for pod in pods if get_controller_kind(pod) != "Node")
        if any(get_controller_kind(pod) == "Node" for pod in pods):
            self._reboot_node()

    def _reboot_node(self) -> None:
        name, timeout = self._name, self._context.timeout
        if "reboot" not in self._context.settings.allow:
            raise DeploymentError(f'a static pod on {name} needs a reboot; set cilium_allow=["reboot"]')
        shell, boot_id = (
            self._get_shell(),
            get_nested(self._api.get(get_node_ref(name)), "status.nodeInfo.bootID"),
        )
        self._log(f"{name}: rebooting, for its static pods")
        # The delay lets this command answer first.
        shell.run("systemd-run --quiet --on-active=1 --timer-property=AccuracySec=100ms systemctl reboot")
        poll_until(lambda: shell.has_lost_connection, bool, timeout)
        shell.reconnect(
            timeout, RunAborted(f"{name} has not come back from its reboot; run again when it has")
        )

        def describe_unmet() -> str:
            live = self._api.get(get_node_ref(name)) or {}
            is_back = (
                get_nested(live, "status.nodeInfo.bootID") != boot_id
                and get_condition(live, "Ready") == "True"
            )
            return "" if is_back else f"{name} to be Ready after its reboot"

        self._wait_until(describe_unmet)

    def _list_agents(self) -> list[Json]:
        return list(
            read_pods(self._api, self._api.get(AGENTS) or {}, fieldSelector=f"spec.nodeName={self._name}")
        )

    def _restart_agent(self) -> None:
        """Return when the old agent is gone, and so writes no more CNI files."""
        old = [Ref.of(pod) for pod in self._list_agents()]
        map_concurrently(self._api.delete, old)
        self._wait_until(
            lambda: f"the end of the agent on {self._name}" if any(map(self._api.get, old)) else ""
        )

    def _wait_for_agent(self) -> None:
        def describe_unmet() -> str:
            for pod in self._list_agents():
                if has_terminal_error(pod):
                    raise DeploymentError(describe_pod(self._api, pod))
                if get_condition(pod, "Ready") == "True":
                    return ""
            return f"the agent on {self._name}"

        self._wait_until(describe_unmet)
