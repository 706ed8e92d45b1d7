"""Take Cilium off a cluster and off its nodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from pyinfra_cilium.cilium.checks import takeover
from pyinfra_cilium.cilium.clients.context import CiliumContext, CiliumInventory
from pyinfra_cilium.cilium.inspection.agents import get_running_version
from pyinfra_cilium.cilium.migration import progress
from pyinfra_cilium.cilium.names import AGENTS, JOURNAL, MIGRATION, NAMESPACE, RELEASE
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.observer.cluster import observe_cluster
from pyinfra_cilium.cilium.planner.plan import build_desired_state
from pyinfra_cilium.cilium.settings.load import is_cluster_setting
from pyinfra_cilium.cilium.steps import cleanup
from pyinfra_cilium.cilium.steps.upgrade_preflight import PREFLIGHT
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import (
    Finding,
    PreflightError,
    build_invalid,
    build_notice,
    format_count,
    format_truncated_list,
    raise_for_findings,
)
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.engine.plan import Step, Transaction
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.helm.pending import check_unfinished_release, is_being_written
from pyinfra_cilium.helm.removal import Removal, plan_removal
from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.kube.api import METADATA_ONLY, make_collection_ref
from pyinfra_cilium.kube.diff import format_subject
from pyinfra_cilium.kube.lease import describe_awaited_run
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.nodes import remove_annotations
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.pruning import ObjectPlan
from pyinfra_cilium.kube.read import read_nodes, read_objects
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions

_NODE_MARKS = ("io.cilium.", "cilium.io/", "network.cilium.io/")


@dataclass(frozen=True, kw_only=True)
class UninstallPlan(Plan):
    release: Removal
    objects: ObjectPlan
    # What a pre-flight or a migration has left, and the CiliumNodes, whose pod ranges a new install
    # would take over.
    orphaned_refs: list[Ref]
    # By node.
    annotations: dict[str, list[str]]
    nodes: list[Shell] = field(repr=False)
    cni_directory: str
    lease_holder: str


class UninstallWorkflow:
    options = WorkflowOptions(is_cluster_wide=True, is_shared_setting=is_cluster_setting)

    def __init__(self, hosts: dict[str, Json]) -> None:
        self._inventory = CiliumInventory(hosts)
        self.settings = self._inventory.settings

    def build_plan(self, run: WorkflowContext) -> UninstallPlan:
        findings = [*run.findings, *self._inventory.findings, *self._check_hosts(run)]
        run.require_connection(findings, self.settings.allow)
        context = self._inventory.get_context(run)
        observed = observe_cluster(context)
        findings += self._check_ownership(run, observed)
        plan = self._plan_removal(context, observed, findings)
        plan = replace(plan, notices=raise_for_findings(findings, self.settings.allow))
        if plan.lines and "uninstall" not in self.settings.allow:
            run.show_plan(plan)
            harm = "every pod would lose its network"
            raise PreflightError(
                Finding("uninstall", f'{harm}; set cilium_allow=["uninstall"] to remove the above')
            )
        return plan

    def _check_hosts(self, run: WorkflowContext) -> Iterator[Finding]:
        why = "a node that is left out keeps Cilium's rules and CNI file"
        if run.has_limit:
            yield build_invalid("partial-uninstall", f"run without --limit and --exclude: {why}")
        elif absent := run.inactive_hosts:
            advice = "repair them, or take them out of the inventory"
            yield build_invalid(
                "partial-uninstall", f"{format_truncated_list(absent)} cannot be reached, and {why}; {advice}"
            )

    def _check_ownership(self, run: WorkflowContext, observed: Observed) -> Iterator[Finding]:
        release = observed.release
        if manager := takeover.find_other_manager(observed):
            yield build_invalid("managed-elsewhere", f"Cilium is managed by {manager}; remove it there")
        elif not release and AGENTS in observed.objects:
            advice = 'run the Cilium deploy with cilium_allow=["adopt"] first'
            yield build_invalid(
                "adopt", f"Cilium runs without a Helm release that lists its objects; {advice}"
            )
        elif release and release.pending and is_being_written(run.discovery.shells, release):
            yield from check_unfinished_release(release, self.settings.timeout, still_running=True)

    def _plan_removal(
        self, context: CiliumContext, observed: Observed, findings: list[Finding]
    ) -> UninstallPlan:
        api, revisions = context.api, (observed.deployed, observed.release)
        release = plan_removal(api, RELEASE, NAMESPACE, revisions)
        # The release goes too, so nothing is in use. Which setting once asked for an object does not matter.
        objects, _ = context.applier.plan(
            Manifests(), observed.objects, find_users=lambda leaving, staying: {}
        )
        preflight = list(read_objects(api, [*PREFLIGHT, JOURNAL, MIGRATION, progress.NODE_CONFIG]))
        cilium_nodes = [
            Ref.of(obj) for obj in api.items(make_collection_ref(GROUP, "CiliumNode"), METADATA_ONLY)
        ]
        marks = {
            n.name: [key for key in n.annotations if key.startswith(_NODE_MARKS)] for n in observed.nodes
        }
        annotations = {name: keys for name, keys in marks.items() if keys}

        stored = observed.deployed or observed.release
        values = (
            stored.values
            if stored
            else build_desired_state(self.settings, observed, with_objects=False)[0].values
        )
        cni_directory = str(get_nested(values, "cni.confPath", "/etc/cni/net.d"))
        nodes = self._select_hosts(context.run, observed.nodes, findings, installed=bool(stored))
        on_hosts, more = network_cleanup.find_stale_state(nodes, cleanup.build_full_cleanup(cni_directory))
        findings += more
        lines = [
            *release.lines,
            *(PlanEntry("-", format_subject(ref)) for ref in (*objects.deletes, *preflight)),
            *(line for line in objects.lines if line.sign == "~"),
        ]
        if cilium_nodes:
            lines.append(
                PlanEntry("-", "CiliumNode", format_truncated_list(ref.name for ref in cilium_nodes))
            )
        if annotations:
            lines.append(PlanEntry("-", "Cilium's node annotations", format_truncated_list(annotations)))
        lines += on_hosts
        kept = format_truncated_list(
            ["Cilium's CRDs", "objects that this package did not make", *map(str, release.kept)], 9
        )
        what = " ".join(filter(None, ["Uninstall of Cilium", get_running_version(observed)]))
        return UninstallPlan(
            title=f"{context.run.format_title(what)} ({format_count(len(observed.nodes), 'node')})",
            lines=lines,
            remarks=[f"kept: {kept}"] if release.records else [],
            awaited=describe_awaited_run(observed.lease_holder),
            # Pods, and so a node's links, come and go while a person reads the plan.
            fingerprint=(release.records, [*release.objects], objects.deletes, [s.name for s in nodes]),
            release=release,
            objects=objects,
            orphaned_refs=preflight + cilium_nodes,
            annotations=annotations,
            nodes=nodes,
            cni_directory=cni_directory,
            lease_holder=observed.lease_holder,
        )

    def _select_hosts(
        self, run: WorkflowContext, nodes: list[Node], findings: list[Finding], *, installed: bool
    ) -> list[Shell]:
        """The hosts to clean. One that merely has a kubeconfig may run a Cilium of its own."""
        shells = run.discovery.map_shells_to_nodes(node for node in nodes if not node.dead)
        missed = [node.name for node in nodes if node.name not in shells]
        if missed and installed:
            why = "are dead or not in the inventory, so they are not cleaned"
            advice = "delete Cilium's CNI file there, and reboot"
            findings.append(
                build_notice("not-cleaned", f"these nodes {why}: {format_truncated_list(missed)}; {advice}")
            )
        return list(dict.fromkeys(shell for found in shells.values() for shell in found))

    def apply_plan(
        self, run: WorkflowContext, plan: UninstallPlan, refresh_plan: Callable[[], UninstallPlan]
    ) -> bool:
        context = self._inventory.get_context(run)

        def list_transactions() -> Iterator[Transaction]:
            # It resumes no state, so an unfinished change is discarded.
            yield Transaction(_list_steps(context, refresh_plan()))

        context.execute(list_transactions(), plan.lease_holder)
        run.log("Cilium is gone. Its pods have no network until another CNI runs and they are restarted")
        return False


def _list_steps(context: CiliumContext, plan: UninstallPlan) -> list[Step]:
    api, timeout, log, release = context.api, context.timeout, context.log, plan.release

    def delete_objects(_: ChangeState) -> None:
        # Other pods need an agent to release their addresses.
        release.stop(api, release.workloads.keys() - {AGENTS}, timeout, log)
        release.delete_objects(api, timeout, log)
        # Only now, since a running agent would enforce a host policy that has lost its rule for SSH.
        context.applier.apply(plan.objects, timeout, log)
        map_concurrently(api.delete, (ref for ref in plan.orphaned_refs if ref != JOURNAL))
        progress.unmark_nodes(api, read_nodes(api))
        map_concurrently(lambda name: remove_annotations(api, name, plan.annotations[name]), plan.annotations)

    return [
        Step("uninstall/objects", delete_objects),
        Step(
            "uninstall/hosts",
            lambda _: context.note(
                network_cleanup.remove_stale_state(plan.nodes, cleanup.build_full_cleanup(plan.cni_directory))
            ),
        ),
        Step("uninstall/history", lambda _: release.forget(api)),
    ]
