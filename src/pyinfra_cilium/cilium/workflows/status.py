"""The status deploy's job."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pyinfra_cilium.cilium.checks import takeover
from pyinfra_cilium.cilium.clients.context import CiliumContext, CiliumInventory
from pyinfra_cilium.cilium.inspection.agents import (
    get_agent_daemon_set,
    list_nodes_needing_agent,
    list_nodes_with_agent,
    list_running_versions,
)
from pyinfra_cilium.cilium.inspection.certificates import list_certificates
from pyinfra_cilium.cilium.inspection.pause import RESUME_ADVICE, describe_pause
from pyinfra_cilium.cilium.migration.progress import is_moved
from pyinfra_cilium.cilium.names import AGENTS, CONFIG, NAMESPACE, RELEASE
from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, KINDS, POOL
from pyinfra_cilium.cilium.objects.status import evaluate_conditions, get_pool_usage, reports_bgp
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.observer.cluster import observe_cluster
from pyinfra_cilium.cilium.observer.sessions import format_session_rows, read_live_sessions
from pyinfra_cilium.cilium.observer.workloads import find_unmanaged_pods
from pyinfra_cilium.cilium.planner.deploy import PlanOptions, plan_deploy
from pyinfra_cilium.cilium.planner.plan import CiliumPlan
from pyinfra_cilium.cilium.planner.release import describe_release
from pyinfra_cilium.cilium.workflows import status_causes
from pyinfra_cilium.cilium.workflows.status_table import (
    NOTED,
    UNHEALTHY,
    UNKNOWN,
    Row,
    Status,
    classify_health,
)
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import (
    DeploymentError,
    Finding,
    PreflightError,
    format_count,
    format_truncated_list,
    raise_for_findings,
)
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.report_file import DRIFTED, PAUSED
from pyinfra_cilium.helm import storage
from pyinfra_cilium.helm.drift import compute_drift, get_persistent_objects
from pyinfra_cilium.helm.record import parse_release_metadata
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.health import WORKLOAD_KINDS, list_workload_refs
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import get_helm_release
from pyinfra_cilium.kube.read import read_objects
from pyinfra_cilium.kube.waiter import get_workload_statuses
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions

_MAX_ROWS = 5


class StatusWorkflow:
    options = WorkflowOptions(is_read_only=True)

    def __init__(self, hosts: dict[str, Json]) -> None:
        self._inventory = CiliumInventory(hosts)
        self.settings = self._inventory.settings

    def build_plan(self, run: WorkflowContext) -> Status:
        """A cluster that cannot be read is one more table, so that it hides no other cluster's."""
        findings, status = run.findings + self._inventory.findings, Status(title=run.format_title("Cilium"))
        try:
            if run.is_deferred:
                notices = [] if run.connection else raise_for_findings(findings, self.settings.allow)
                status = replace(status, notices=notices, provisional=True)
            else:
                status = _StatusReader(self._inventory.get_context(run)).read_status(findings)
        except DeploymentError as error:
            status = replace(status, rows=list(_build_unknown_rows("cluster", error)))
        unreachable = (
            [Row("unreachable hosts", format_truncated_list(run.unreachable_hosts), UNKNOWN)]
            if run.unreachable_hosts
            else []
        )
        return replace(status, rows=unreachable + status.rows, passes_drift=self.settings.detailed_exitcode)

    def apply_plan(self, run: WorkflowContext, status: Status, refresh_plan: Callable[[], Status]) -> bool:
        raise DeploymentError(f"{status.title} is {', '.join(status.faults)}")


class _StatusReader:
    def __init__(self, context: CiliumContext) -> None:
        self.context, self.api, self.settings = context, context.api, context.settings

    def read_status(self, findings: list[Finding]) -> Status:
        observed, wanted, notices = self._compare_with_inventory(findings)
        manager = takeover.find_other_manager(observed)
        if manager:
            observed, wanted = _observe_managed_release(self.api, observed), [Row("managed by", manager)]
        if observed.is_migrating:
            moved = format_count(sum(is_moved(node) for node in observed.nodes), "node")
            wanted = [Row("migration", f"{moved} moved so far; finish it with deploys/migrate.py", PAUSED)]
        versions = list_running_versions(observed)
        what = f"Cilium {' and '.join(versions)}".rstrip()
        title = f"{self.context.run.format_title(what)} ({format_count(len(observed.nodes), 'node')})"
        if not versions:
            absent = Row("release", "not installed", UNHEALTHY)
            return Status(title=title, rows=[absent, *(row for row in wanted if row.fault != DRIFTED)])
        rows = [
            *self._describe_workloads(observed),
            *self._describe_nodes(observed),
            *self._describe_network(observed, versions[0]),
            *self._describe_drift(observed),
        ]
        return Status(title=title, rows=rows + wanted, notices=notices)

    def _compare_with_inventory(self, findings: list[Finding]) -> tuple[Observed, list[Row], list[Finding]]:
        observed = observe_cluster(self.context)
        try:
            plan = plan_deploy(self.context, observed, findings, PlanOptions())
        except PreflightError as refusal:
            return observed, list(_build_unknown_rows("inventory", refusal)), []
        rows = [_build_drift_row(line) for line in _list_changes(plan)]
        compared = "not compared, as cilium_install_only says" if self.settings.install_only else "no change"
        return plan.observed, rows or [Row("inventory", compared)], plan.notices

    def _describe_workloads(self, observed: Observed) -> Iterator[Row]:
        release = observed.release
        if release:
            state = f"revision {release.revision}, {release.status}"
            yield Row("release", state, classify_health(release.status == "deployed"))
            yield status_causes.describe_last_revisions(self.api, release)
            workloads = {ref: observed.objects.get(ref) for ref in list_workload_refs(release.objects)}
        else:
            yield Row("release", "none; Helm did not install this Cilium")
            workloads = dict(_list_labelled_workloads(self.api, observed))
        if holder := observed.lease_holder:
            yield Row("Lease", f"held by {holder}")
        if pause := describe_pause(observed):
            yield Row("rollout", f"{pause}; {RESUME_ADVICE}", PAUSED)
        elif release and release.held:
            yield Row("rollout", "it has not ended; unless a run is under way, run the deploy", UNHEALTHY)
        if observed.pending_state and not pause:
            yield Row("traffic", "not found to flow since the last change; run the deploy", UNHEALTHY)
        dead = {node.name for node in observed.nodes if node.dead}
        for health in get_workload_statuses(self.api, workloads, observed.nodes):
            counts = f"{health.available}/{health.wanted} available, {health.updated} up to date"
            subject = f"{health.ref.kind}/{health.ref.name}"
            is_well = health.available >= health.wanted if pause else health.ready
            workload = workloads[health.ref]
            why = (
                status_causes.describe_failing_pods(self.api, workload, dead)
                if workload and not is_well
                else []
            )
            yield Row(subject, "\n".join([counts if workload else "missing", *why]), classify_health(is_well))
        for certificate in list_certificates(observed)[:1]:
            yield Row("Hubble's certificates", str(certificate), DRIFTED if certificate.is_due else "")

    def _describe_nodes(self, observed: Observed) -> Iterator[Row]:
        if bare := sorted(list_nodes_needing_agent(observed) - list_nodes_with_agent(observed)):
            yield Row(
                "nodes without an agent",
                format_truncated_list(bare),
                "" if "no-agent" in self.settings.allow else UNHEALTHY,
            )
        if agents := get_agent_daemon_set(observed):
            yield from status_causes.query_agent_health(
                self.api, agents, list_nodes_needing_agent(observed) & list_nodes_with_agent(observed)
            )
            earlier, later = find_unmanaged_pods(self.api, agents)
            if earlier:
                fault = NOTED if observed.is_migrating else UNHEALTHY
                yield Row(
                    "pods of an earlier network", f"restart {format_truncated_list(map(str, earlier))}", fault
                )
            if later:
                yield Row("pods that Cilium does not manage", format_truncated_list(map(str, later)), NOTED)
        if dead := [node.name for node in observed.nodes if node.dead]:
            yield Row("dead nodes", f"not counted: {format_truncated_list(dead)}", NOTED)
        if cordoned := [node.name for node in observed.nodes if node.cordoned]:
            yield Row("cordoned nodes", format_truncated_list(cordoned), NOTED)

    def _describe_network(self, observed: Observed, version: str) -> Iterator[Row]:
        release = observed.deployed or observed.release
        values = release.values if release else {}
        objects = [obj for ref, obj in observed.objects.items() if ref.kind in KINDS]
        if observed.list_kind(CLUSTER_CONFIG) and observed.config.get("enable-bgp-control-plane") == "true":
            yield from self._describe_sessions(observed, reported=reports_bgp(values))
        yield from status_causes.describe_pending_services(self.api, observed)
        pools = get_pool_usage(observed.list_kind(POOL))
        if len(pools) > _MAX_ROWS:
            used, total = sum(pool.used or 0 for pool in pools), sum(pool.total or 0 for pool in pools)
            yield Row(f"{len(pools)} pools", f"{used}/{total} addresses used")
            pools = []
        for pool in pools:
            use = "not counted yet" if pool.total is None else f"{pool.used}/{pool.total} addresses used"
            yield Row(f"pool {pool.name}", use)
        found = sorted(evaluate_conditions(objects, version, values), key=lambda verdict: not verdict.settled)
        for verdict in found[:_MAX_ROWS]:
            yield Row(str(verdict.ref), verdict.message, classify_health(not verdict.settled))
        if rest := found[_MAX_ROWS:]:
            yield Row(
                format_count(len(rest), "more object"),
                format_truncated_list(str(one.ref) for one in rest),
                classify_health(not rest[0].settled),
            )

    def _describe_sessions(self, observed: Observed, *, reported: bool) -> Iterator[Row]:
        if not reported:
            yield Row("BGP sessions", "unknown, as bgpControlPlane.statusReport is off")
            return
        sessions = read_live_sessions(self.api, observed.nodes)
        down = [session for session in sessions if not session.established]
        lines = [f"{len(sessions) - len(down)}/{len(sessions)} established"]
        lines += [text for _, text in format_session_rows(down)[:_MAX_ROWS]]
        if len(down) > _MAX_ROWS:
            lines.append(f"and {len(down) - _MAX_ROWS} more")
        yield Row("BGP sessions", "\n".join(lines), classify_health(bool(sessions) and not down))

    def _describe_drift(self, observed: Observed) -> Iterator[Row]:
        if observed.release and observed.release.status == "deployed":
            lines = compute_drift(observed.release, observed.objects).lines
            fault = "" if "drift" in self.settings.allow else DRIFTED
            yield from (Row(line.subject, line.summary, fault, line.fields) for line in lines)
            if not lines:
                yield Row("hand edits", "none")


def _list_changes(plan: CiliumPlan) -> list[PlanEntry]:
    """What the Cilium deploy would change in the cluster, hand edits apart."""
    if plan.is_rolling_back:
        return plan.lines
    lines = [*plan.prerequisites.lines, *plan.adoption.lines, *plan.objects.lines, *plan.kube_proxy.lines]
    release, steps = plan.observed.release, plan.release.steps
    if not steps or plan.release.quiet:
        return lines
    drift, last = plan.release.drift.lines, steps[-1]
    if drift and (last.version, last.wanted) == (
        plan.release.running,
        parse_release_metadata(release).wanted,
    ):
        # The new revision only repairs hand edits, which have rows of their own.
        return lines
    return [
        line for line in describe_release(plan.desired, plan.observed, plan.release) if line not in drift
    ] + lines


def _build_drift_row(line: PlanEntry) -> Row:
    verb = {"+": "add", "~": "change", "-": "delete"}[line.sign]
    text = f"the inventory would {verb} it"
    if line.summary:
        text += f": {line.summary}"
    return Row(line.subject, text, DRIFTED, line.fields)


def _build_unknown_rows(subject: str, error: DeploymentError) -> Iterator[Row]:
    for problem in error.problems if isinstance(error, PreflightError) else [error]:
        yield Row(subject, str(problem), UNKNOWN)


def _observe_managed_release(api: Api, observed: Observed) -> Observed:
    """`observed` with another controller's release in the place of ours."""
    agents = get_agent_daemon_set(observed)
    if not agents:
        return observed
    namespace, name = get_helm_release(agents) or (Ref.of(agents).namespace, RELEASE)
    if (namespace, name) == (NAMESPACE, RELEASE):
        return observed
    release, deployed = storage.read_revisions(api, name, namespace)
    config = CONFIG._replace(namespace=namespace)
    live = read_objects(api, [config, *(get_persistent_objects(release) if release else ())])
    objects = observed.objects | live | {AGENTS: agents}
    data = get_nested(live.get(config), "data", {})
    return replace(observed, release=release, deployed=deployed, objects=objects, config=data)


def _list_labelled_workloads(api: Api, observed: Observed) -> Iterator[tuple[Ref, Json | None]]:
    """For a Cilium without a release, as Argo CD installs it."""
    agents = observed.objects[AGENTS]
    yield Ref.of(agents), agents
    for kind in WORKLOAD_KINDS:
        place = make_collection_ref("apps", kind, Ref.of(agents).namespace)
        for obj in api.items(place, labelSelector="app.kubernetes.io/part-of=cilium"):
            yield Ref.of(obj), obj
