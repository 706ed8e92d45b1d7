"""The one function that makes the Istio plan, for a dry run and for a real one."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pyinfra_cilium.cilium.names import CONFIG
from pyinfra_cilium.core.concurrency import Task, map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import (
    Finding,
    build_invalid,
    build_notice,
    format_count,
    format_truncated_list,
    get_blocking_findings,
    raise_for_findings,
)
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, merge_trees
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.engine.resume import describe_pending_actions, describe_rollback, load_pending_state
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.engine.store import StateStore
from pyinfra_cilium.helm import record, storage
from pyinfra_cilium.helm.changes import diff_chart_objects, diff_values, list_restarts, summarize_revisions
from pyinfra_cilium.helm.drift import get_persistent_objects
from pyinfra_cilium.helm.pending import check_pending_revision
from pyinfra_cilium.helm.removal import Removal, plan_removal
from pyinfra_cilium.host.shell import CommandFailed, Shell
from pyinfra_cilium.istio import checks
from pyinfra_cilium.istio.components import BASE, COMPONENTS, Component
from pyinfra_cilium.istio.mesh import Installed, Mesh, ReleaseChange, build_desired_mesh, plan_steps
from pyinfra_cilium.istio.settings import IstioSettings
from pyinfra_cilium.istio.tools import IstioBinaries
from pyinfra_cilium.kube.api import METADATA_ONLY, Api, make_collection_ref
from pyinfra_cilium.kube.health import WorkloadStatus, list_workload_refs
from pyinfra_cilium.kube.lease import describe_awaited_run, get_other_holder
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.ownership import get_helm_release, get_manager
from pyinfra_cilium.kube.read import read_nodes, read_objects
from pyinfra_cilium.kube.waiter import get_workload_statuses

# Istio has a Lease of its own, since one that is left behind means work that only the same deploy can finish.
LEASE = Ref("coordination.k8s.io", "Lease", "kube-system", "pyinfra-cilium-istio")
JOURNAL = Ref("", "Secret", "kube-system", "pyinfra-cilium-istio-journal")
_CRDS = make_collection_ref("apiextensions.k8s.io", "CustomResourceDefinition")
# A CRD has thousands of fields. The ConfigMaps hold the values as one text, in which no secret can be masked.
_WITHOUT_FIELDS = (f"{_CRDS.kind}/", "ConfigMap/")


@dataclass(frozen=True, kw_only=True)
class IstioPlan(Plan):
    mesh: Mesh
    installed: dict[Component, Installed] = field(default_factory=dict)
    steps: list[ReleaseChange] = field(default_factory=list)
    removals: list[Removal] = field(default_factory=list)
    crds: list[Ref] = field(default_factory=list)
    health: dict[Component, list[WorkloadStatus]] = field(default_factory=dict)
    pending_state: ChangeState | None = None
    other_run: str = ""

    @property
    def writes_to_cluster(self) -> bool:
        return bool(self.steps or self.removals or self.crds or self.other_run or self.pending_state)


def build_provisional_plan(
    istio: IstioSettings, settings: RunSettings, findings: list[Finding], title: str
) -> IstioPlan:
    mesh = build_desired_mesh(istio, {})
    steps, _ = plan_steps(mesh, {}, settings.allow)
    return IstioPlan(
        title=f"Istio {mesh.version}{title}: the cluster is not there yet; it is checked later",
        lines=[line for step in steps for line in _describe_release(step, mesh.version)],
        notices=raise_for_findings([*findings, *checks.check_settings(istio, mesh)], settings.allow),
        provisional=True,
        mesh=mesh,
    )


@dataclass(frozen=True)
class Planner:
    shells: list[Shell]
    api: Api
    tools: IstioBinaries
    istio: IstioSettings
    settings: RunSettings
    run: str
    # Who held the Lease before this run took it over.
    previous_holder: str

    def plan(
        self, findings: list[Finding], title: str, *, render: bool, cilium_may_change: bool
    ) -> IstioPlan:
        api, istio, allow = self.api, self.istio, self.settings.allow
        about, nodes = Task(api.read, "/version"), Task(read_nodes, api)
        # Discovery comes first, or each of the reads below would ask for it again.
        api.serves(LEASE)
        marks = Task(read_objects, api, [CONFIG, LEASE, JOURNAL])
        found = zip(COMPONENTS, map_concurrently(self._read_installed, COMPONENTS), strict=True)
        installed = {component: one for component, one in found if one}
        other_run = get_other_holder(marks.result().get(LEASE), self.run)
        kubernetes = about.result()["gitVersion"]

        mesh = build_desired_mesh(istio, installed, kubernetes)
        releases = [one.newest for one in installed.values()]
        journal, holder = marks.result().get(JOURNAL), other_run or self.previous_holder
        pending = load_pending_state(StateStore(api, JOURNAL), journal, releases, holder)
        if pending and pending.is_rolling_back:
            return IstioPlan(
                title=f"Istio{title}",
                lines=describe_rollback(pending),
                notices=raise_for_findings(findings, allow),
                fingerprint="rollback",
                mesh=mesh,
                installed=installed,
                pending_state=pending,
            )
        steps, drift = plan_steps(mesh, installed, allow)
        findings = [*findings, *drift, *checks.check_settings(istio, mesh)]
        findings += checks.check_changes(istio, mesh, installed, steps)
        if any(not step.before or step.before.running.version != mesh.version for step in steps):
            findings += checks.check_kubernetes(mesh.version, kubernetes)
        for component in mesh.values.keys() & installed:
            newest = installed[component].newest
            findings += check_pending_revision(
                self.shells, newest, self.settings.timeout, other_run, "istio_present=False"
            )
        needs = list(checks.check_cilium(mesh, get_nested(marks.result().get(CONFIG), "data", {})))
        deferred = cilium_may_change and bool(needs)
        findings += [] if deferred else needs

        lines = self.tools.lines(mesh.version, with_helm=bool(steps)) if istio.present else []
        remarks = ["Cilium's settings are checked after the operations before this one"] if deferred else []
        renderings: list[list[Json] | None] = [None] * len(steps)
        if steps and render and not get_blocking_findings(findings, allow):
            if self.tools.helm_to_install:
                remarks.append("the charts' objects could not be rendered: the host has no Helm yet")
            else:
                self.tools.charts(mesh.version)
                renderings = map_concurrently(
                    lambda step: self._render_chart(step, mesh, kubernetes, findings), steps
                )
        lines += self._describe_steps(steps, renderings, mesh, remarks)

        removals = self._plan_removals(mesh, installed)
        crds = [] if istio.present else self._plan_crd_removal(findings)
        lines += [line for removal in removals for line in removal.lines]
        lines += [PlanEntry("-", str(ref), "with every object of its kind") for ref in crds]

        present = [component for component in mesh.values if component in installed]
        health = {
            component: self._get_workload_statuses(installed[component], nodes.result())
            for component in present
        }
        awaited = describe_awaited_run(other_run)
        if not steps:
            awaited += [str(state) for states in health.values() for state in states if not state.ready]
        if pending and not steps and not awaited:
            awaited.append("the end of a rollout that an earlier run began")
        running = [one.running.version for one in installed.values() if one.running.version != mesh.version]
        what = f"Istio {' → '.join([*running[:1], mesh.version])}" + (", ambient" if mesh.ambient else "")
        return IstioPlan(
            title=(what if istio.present else "Removal of Istio") + title,
            lines=lines,
            remarks=remarks + describe_pending_actions(pending),
            awaited=awaited,
            notices=raise_for_findings(findings, allow),
            fingerprint=(
                mesh.version,
                [(s.component, record.compute_values_digest(s.values), s.drift.lines) for s in steps],
                [one.newest.revision for one in installed.values()],
                [removal.name for removal in removals],
                crds,
            ),
            provisional=deferred,
            mesh=mesh,
            installed=installed,
            steps=steps,
            removals=removals,
            crds=crds,
            health=health,
            pending_state=pending,
            other_run=other_run,
        )

    def _read_installed(self, component: Component) -> Installed | None:
        newest, deployed = storage.read_revisions(
            self.api, component.release, self.istio.get_namespace(component)
        )
        return (
            Installed(newest, deployed, read_objects(self.api, get_persistent_objects(newest)))
            if newest
            else None
        )

    def _get_workload_statuses(self, release: Installed, nodes: list[Node]) -> list[WorkloadStatus]:
        workloads = {ref: release.live.get(ref) for ref in list_workload_refs(release.newest.objects)}
        return get_workload_statuses(self.api, workloads, nodes)

    def _render_chart(
        self, step: ReleaseChange, mesh: Mesh, kubernetes: str, findings: list[Finding]
    ) -> list[Json] | None:
        """Helm would find these faults too, but only once the charts before this one are in."""
        component, before = step.component, step.before
        try:
            rendered = self.tools.render(
                component, mesh.version, step.values, kubernetes, upgrade=bool(before)
            )
        except CommandFailed as error:
            findings.append(build_invalid("chart", f"{error}; correct istio_values.{component.name}"))
            return None
        new = {Ref.of(obj) for obj in rendered} - (before.live.keys() if before else set())
        ours = self.istio.get_namespace(component), component.release
        foreign = {
            ref: obj
            for ref, obj in read_objects(self.api, sorted(new)).items()
            if get_helm_release(obj) != ours
        }
        if foreign:
            first = next(iter(foreign.values()))
            owner = get_helm_release(first)
            maker = (
                f"{get_manager(first)} in {owner[0]}"
                if owner
                else get_manager(first) or "istioctl or kubectl"
            )
            advice = "set istio_namespace to that namespace, or remove that Istio first"
            message = (
                f"{format_truncated_list(map(str, foreign), 3)} came from {maker}, not from "
                f"{'/'.join(ours)}; {advice}"
            )
            findings.append(build_invalid("foreign-object", message))
        return rendered

    @staticmethod
    def _describe_steps(
        steps: list[ReleaseChange], renderings: list[list[Json] | None], mesh: Mesh, remarks: list[str]
    ) -> list[PlanEntry]:
        lines: list[PlanEntry] = []
        restarted: dict[Ref, str] = {}
        for step, rendered in zip(steps, renderings, strict=True):
            lines += _describe_release(step, mesh.version)
            if rendered is not None:
                old, live = (step.before.running.objects, step.before.live) if step.before else ([], {})
                lines += diff_chart_objects(
                    map(_remove_version_labels, old), map(_remove_version_labels, rendered)
                )
                restarted |= list_restarts(old, rendered, live, step.drift.edited)
        running = [step.before.running.version for step in steps if step.before]
        if running and None not in renderings:
            remarks.append(f"restarts: {', '.join(restarted.values()) or 'nothing'}")
        if set(running) - {mesh.version}:
            remarks.append("pods with a sidecar keep their old proxy until you restart them")
        return [
            replace(line, fields=()) if line.subject.startswith(_WITHOUT_FIELDS) else line for line in lines
        ]

    def _plan_removals(self, mesh: Mesh, installed: dict[Component, Installed]) -> list[Removal]:
        return [
            plan_removal(self.api, c.release, one.newest.namespace, (one.deployed, one.newest))
            for c, one in reversed(installed.items())
            if c not in mesh.values
        ]

    def _plan_crd_removal(self, findings: list[Finding]) -> list[Ref]:
        """They keep their release's mark, so they can still go after the release has."""
        listed = self.api.items(_CRDS, METADATA_ONLY, labelSelector="app.kubernetes.io/part-of=istio")
        crds = [
            Ref.of(crd) for crd in listed if get_helm_release(crd) == (self.istio.namespace, BASE.release)
        ]
        if crds and "istio-crds" not in self.settings.allow:
            kept = f"keeping {format_count(len(crds), 'CRD')} and the mesh's configuration"
            findings.append(build_notice("istio-crds", f'{kept}; cilium_allow=["istio-crds"] deletes them'))
            return []
        return crds


def _remove_version_labels(obj: Json) -> Json:
    """Without the labels that would list every object in the plan of an upgrade."""
    return merge_trees(
        obj, build_nested("metadata.labels", dict.fromkeys(("app.kubernetes.io/version", "helm.sh/chart")))
    )


def _describe_release(step: ReleaseChange, version: str) -> Iterator[PlanEntry]:
    name, before = step.component.release, step.before
    versions = [before.running.version if before else None, version]
    for summary in summarize_revisions(before.newest if before else None, versions):
        yield PlanEntry("~" if before else "+", f"release {name}", summary)
    yield from diff_values(before.running.values if before else {}, step.values, f"values of {name}")
    yield from step.drift.lines
