"""The k3s workflow. One host's turn brings up all nodes of the cluster, in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.connection.discovery import IDENTITY
from pyinfra_cilium.core import converters
from pyinfra_cilium.core.addresses import get_endpoint_host
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import (
    DeploymentError,
    Finding,
    PreflightError,
    build_invalid,
    build_notice,
    format_count,
    format_truncated_list,
    raise_for_findings,
)
from pyinfra_cilium.core.nested_dict import Json, compute_digest, get_nested
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.host.connector import is_context
from pyinfra_cilium.host.shell import Shell, log_message
from pyinfra_cilium.k3s import checks, service, settings
from pyinfra_cilium.k3s.additions import Additions, connect_server_api
from pyinfra_cilium.k3s.bootstrap import load_bootstrap_manifests
from pyinfra_cilium.k3s.changes import Change, Cluster
from pyinfra_cilium.k3s.network import build_planned_cluster, derive_network
from pyinfra_cilium.k3s.node_metadata import NodeMetadataPatch, plan_metadata_patches
from pyinfra_cilium.k3s.settings import AGENT, SERVER, DesiredNode
from pyinfra_cilium.k3s.state import UNBOOTSTRAPPED, NodeState, read_state
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.applier import Applier
from pyinfra_cilium.kube.lease import acquire_lease
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.read import read_nodes
from pyinfra_cilium.kube.waiter import Log, wait_until
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions

_LEASE = Ref("coordination.k8s.io", "Lease", "kube-system", "pyinfra-cilium-k3s")
# The Lease must outlast a restart of the server through which it is renewed.
_LEASE_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class K3sPlan(Plan):
    cluster: Cluster = field(repr=False)
    changes: list[Change] = field(repr=False)
    marks: list[NodeMetadataPatch] = field(repr=False)
    # None while no server answers.
    api: Api | None = field(repr=False)
    # Empty unless the plan is read.
    cluster_uid: str = field(repr=False)


class K3sWorkflow:
    options = WorkflowOptions(has_leader=False)

    def __init__(self, hosts: dict[str, Json], keywords: Mapping[str, Any]) -> None:
        self._data = {name: settings.apply_keywords(data, keywords) for name, data in hosts.items()}
        self._settings, self._desired_nodes, self._findings = settings.load_k3s(self._data)
        self._cilium, findings = load_cluster(self._data)
        self._findings += [finding for finding in findings if finding.level != "notice"]
        self.settings = self._cilium
        if contexts := list(filter(is_context, hosts)):
            self._findings.append(
                build_invalid(
                    "k3s-host",
                    f"{format_truncated_list(contexts)} would install k3s on this machine; use SSH hosts",
                )
            )
        self._endpoint = ""
        try:
            if endpoint := self._cilium.apiserver_endpoint:
                self._endpoint = get_endpoint_host(converters.parse_endpoint(endpoint))
        except ValueError as error:
            self._findings.append(build_invalid("setting", f"apiserver_endpoint {error}"))
        raise_for_findings(self._findings, self._cilium.allow)
        self._shells: dict[str, Shell] = {}
        self._first_manifests: tuple[Manifests, list[Finding]] | None = None

    # Planning

    def build_plan(self, context: WorkflowContext) -> K3sPlan:
        cluster, findings = self._read_cluster(context)
        changes = [cluster.change(node) for node in cluster.nodes]
        for change in (change for change in changes if change.new_binary):
            try:
                service.get_download(change)
            except PreflightError as refusal:
                findings += refusal.problems
        manifests, more = self._load_manifests(cluster)
        api, unanswered = self._connect_api(cluster)
        additions = self._plan_additions(cluster, api, manifests)
        findings += [
            *more,
            *additions.findings,
            *checks.check_cluster(cluster, changes, additions.registered),
        ]
        if any(change.restarts for change in changes):
            context.shared.starting.add(context.cluster)
        if not cluster.members:
            context.shared.planned[context.cluster] = build_planned_cluster(cluster.nodes, changes[0].config)

        releases = sorted(
            {*(node.release for node in cluster.members if node.release)} - {changes[0].release}
        )
        sizes = (
            format_count(sum(node.role == role for node in cluster.nodes), role) for role in (SERVER, AGENT)
        )
        title = context.format_title("k3s " + " → ".join(map(str, [*releases[:1], changes[0].release])))
        marks = plan_metadata_patches(changes, additions.registered)
        lines = [*_describe_nodes(changes), *(one.line for one in marks), *additions.lines]
        restarted = [change.node.name for change in changes if change.restarts and change.node.active]
        behind = [] if lines or not api else _list_unregistered(changes, additions.registered)
        return K3sPlan(
            title=f"{title} ({', '.join(sizes)})",
            lines=lines,
            remarks=[f"restarts, servers one at a time: {format_truncated_list(restarted)}"]
            if restarted
            else [],
            awaited=unanswered + additions.awaited + behind,
            notices=raise_for_findings(findings, self._cilium.allow),
            fingerprint=compute_digest([str(lines), [change.text for change in changes]]),
            cluster=cluster,
            changes=changes,
            marks=marks,
            api=api,
            cluster_uid=get_nested(api.get(IDENTITY), "metadata.uid", "")
            if api and context.is_plan_read
            else "",
        )

    def _read_cluster(self, context: WorkflowContext) -> tuple[Cluster, list[Finding]]:
        inactive = set(context.inactive_hosts)
        desired_nodes = [desired for desired in self._desired_nodes if desired.name not in inactive]
        findings = list(self._findings)

        def read(desired: DesiredNode) -> NodeState | Sequence[Finding]:
            self._shells[desired.name] = context.open_shell(desired.name, desired.host)
            try:
                return read_state(self._shells[desired.name], desired)
            except DeploymentError as error:
                return (
                    error.problems
                    if isinstance(error, PreflightError)
                    else [build_invalid("host", f"{desired.name}: {error}")]
                )

        outcomes = map_concurrently(read, desired_nodes)
        nodes = [outcome for outcome in outcomes if isinstance(outcome, NodeState)]
        findings += [
            problem for outcome in outcomes if not isinstance(outcome, NodeState) for problem in outcome
        ]
        if not any(desired.role == SERVER for desired in desired_nodes):
            findings.append(
                build_invalid("k3s-role", "agents need a server in the same run; add one to --limit")
            )
        raise_for_findings(findings, self._cilium.allow)
        if absent := [desired.name for desired in self._desired_nodes if desired.name not in self._shells]:
            findings.append(
                build_notice("k3s-absent", f"unreachable or outside --limit: {format_truncated_list(absent)}")
            )
        member = next((node.running for node in nodes if node.datastore), {})
        network = derive_network(
            self._cilium, build_planned_cluster(nodes, member | nodes[0].desired.options), self._endpoint
        )
        return Cluster(self._settings, network, self._desired_nodes, nodes).mark_agents_to_restart(), findings

    def _load_manifests(self, cluster: Cluster) -> tuple[Manifests, list[Finding]]:
        if cluster.members and not any(UNBOOTSTRAPPED in node.files for node in cluster.servers):
            return Manifests(), []
        name = cluster.first.name
        self._first_manifests = self._first_manifests or load_bootstrap_manifests(
            self._settings, self._shells[name], self._data[name]
        )
        return self._first_manifests

    def _connect_api(self, cluster: Cluster) -> tuple[Api | None, list[str]]:
        """The API of the first server that answers, or what to wait for."""
        faults = []
        for server in (server for server in cluster.members if server.active):
            try:
                api = connect_server_api(self._shells[server.name], server)
                with api.transport.retry_for(1):
                    api.read("/version")
                return api, []
            except DeploymentError as error:
                faults.append(f"the API of {server.name} ({error})")
        return None, faults[:1]

    def _plan_additions(self, cluster: Cluster, api: Api | None, manifests: Manifests) -> Additions:
        additions = Additions(cluster, self._shells, api)
        additions.plan(manifests, takeover="takeover" in self._cilium.allow)
        return additions

    # Applying

    def apply_plan(
        self, context: WorkflowContext, plan: K3sPlan, refresh_plan: Callable[[], K3sPlan]
    ) -> bool:
        if context.skipped_hosts:
            message = (
                f"`_if` is false on {format_truncated_list(context.skipped_hosts)}, and the plan is one for "
                "all hosts"
            )
            raise PreflightError(build_invalid("k3s-host", f"{message}; leave hosts out with --limit"))
        # Without an API there is no quorum to lose.
        with (
            acquire_lease(plan.api, _LEASE, context.run_id, context.log, _LEASE_SECONDS)
            if plan.api
            else nullcontext()
        ):
            self._converge_cluster(refresh_plan(), context.log)
        return False

    def _converge_cluster(self, plan: K3sPlan, log_progress: Log) -> None:
        timeout, shells = self._cilium.timeout, self._shells
        fetching = [change for change in plan.changes if change.new_binary]
        try:
            # Every download is verified before any node changes.
            map_concurrently(lambda change: service.fetch_binary(shells[change.node.name], change), fetching)
            # Both of these come before the files change that tell a later run what was asked for before.
            for marks in plan.marks:
                assert plan.api
                marks.apply(plan.api)
            if any(change.concerns_agents for change in plan.changes):
                agents = [node for node in plan.cluster.nodes if node.role == AGENT and node.is_member]
                map_concurrently(lambda node: service.mark_restart_pending(shells[node.name], node), agents)
            cluster = self._converge_in_order(plan.cluster)
        except DeploymentError:
            for change in fetching:
                with suppress(DeploymentError):
                    service.discard_binary(shells[change.node.name], change)
            raise
        api = connect_server_api(shells[cluster.first.name], cluster.first)
        with api.transport.retry_for(timeout):
            wait_until(
                lambda: format_truncated_list(_list_unregistered(plan.changes, read_nodes(api))),
                timeout,
                log_progress,
            )
            manifests, _ = self._load_manifests(cluster)
            if manifests.objects:
                applier = Applier(api, None)
                objects, findings = applier.plan(manifests, {}, lambda ref, missing: missing == "kind")
                self._raise_for_findings(findings)
                applier.apply(objects, timeout, log_progress)
            for server in (server for server in cluster.servers if UNBOOTSTRAPPED in server.files):
                shells[server.name].run(f"rm -f {UNBOOTSTRAPPED}")
            additions = self._plan_additions(cluster, api, Manifests())
            self._raise_for_findings(additions.findings)
            additions.apply(timeout, log_progress)

    def _raise_for_findings(self, findings: list[Finding]) -> None:
        try:
            raise_for_findings(findings, self._cilium.allow)
        except PreflightError as refusal:
            raise DeploymentError("\n  ".join(["the nodes run, but:", *map(str, refusal.problems)])) from None

    def _converge_in_order(self, cluster: Cluster) -> Cluster:
        # Servers that are down may need each other for a quorum.
        cluster = self._converge_nodes(cluster, [node.name for node in cluster.members if not node.active])
        # Members before newcomers, which need the token and must not be ahead in version.
        order = sorted(cluster.servers, key=lambda node: not node.is_member)
        # The second round tells the first server where the others are.
        for node in (*order, *order):
            cluster = self._converge_nodes(cluster, [node.name])
        agents = [node.name for node in cluster.nodes if node.role == AGENT and cluster.change(node)]
        # A fault in the agents' options then stops at one of them.
        return self._converge_nodes(self._converge_nodes(cluster, agents[:1]), agents[1:])

    def _converge_nodes(self, cluster: Cluster, names: list[str]) -> Cluster:
        """Bring these nodes, all at once, to what they should have. Gives the cluster as it is then."""
        timeout, nodes = self._cilium.timeout, {node.name: node for node in cluster.nodes}
        manifests, _ = self._load_manifests(cluster)
        founds = not cluster.members and bool(manifests.objects)

        def converge(change: Change) -> DeploymentError | None:
            node, shell = change.node, self._shells[change.node.name]
            try:
                service.converge_node(shell, change, timeout, founds=founds)
                if node.role == SERVER:
                    node = nodes[node.name] = read_state(shell, node.desired)
                    if not node.is_member:
                        raise DeploymentError(f"k3s started on {node.name}, and has no datastore")
                    with (transport := connect_server_api(shell, node).transport).retry_for(timeout):
                        transport.call("GET", "/readyz")
            except DeploymentError as error:
                # Raising it here would cut the other nodes off halfway.
                return error
            if change.restarts:
                log_message(shell.host, f"the {node.role} runs k3s {change.release}")
            return None

        changes = filter(None, (cluster.change(nodes[name]) for name in names))
        if failures := [str(failure) for failure in map_concurrently(converge, changes) if failure]:
            raise DeploymentError("\n".join(failures[:5]))
        return replace(cluster, nodes=list(nodes.values()))


def _describe_nodes(changes: list[Change]) -> Iterator[PlanEntry]:
    """Neighbours with the same change share their lines."""
    for lines, same in groupby(changes, key=lambda change: list(change.lines())):
        hosts = format_truncated_list((change.node.name for change in same), 2)
        yield from (replace(line, subject=f"{hosts}: {line.subject}") for line in lines)


def _list_unregistered(changes: list[Change], registered: Sequence[Node]) -> list[str]:
    kubelets = {node.name: node.kubelet for node in registered}
    return [
        f"Node {name} at {change.release}"
        for change in changes
        if (name := checks.get_node_name(change)) and kubelets.get(name) != str(change.release)
    ]
