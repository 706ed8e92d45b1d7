"""Wait until workloads run their newest template."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pyinfra_cilium.core.findings import PreflightError, build_invalid, raise_for_findings
from pyinfra_cilium.core.model import load_settings
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.health import WORKLOAD_KINDS
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.read import read_nodes, read_objects
from pyinfra_cilium.kube.waiter import DisplayNames, get_workload_statuses, wait_for_workloads
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions


@dataclass
class WaitWorkflow:
    hosts: dict[str, Json] = field(repr=False)
    subject: str
    list_workloads: Callable[[Api], list[Ref]]
    display_names: DisplayNames = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.settings, self._findings = load_settings(RunSettings, self.hosts)
        self.options = WorkflowOptions(execution_key=self.subject)

    def build_plan(self, context: WorkflowContext) -> Plan:
        notices = raise_for_findings(context.findings + self._findings, self.settings.allow)
        title = context.format_title(self.subject)
        if not context.connection or context.is_deferred:
            return Plan(
                title=f"{title}: checked after the operations before this one",
                notices=notices,
                provisional=True,
            )
        api = context.connection.api
        self._refs = self.list_workloads(api)
        live = read_objects(api, self._refs)
        states = get_workload_statuses(
            api, {ref: live.get(ref) for ref in self._refs}, read_nodes(api), self.display_names
        )
        unready = [str(state) for state in states if not state.ready]
        return Plan(title=title, awaited=unready, notices=notices, fingerprint=self._refs)

    def apply_plan(self, context: WorkflowContext, plan: Plan, refresh_plan: Callable[[], Plan]) -> bool:
        api, timeout = context.require_connection().api, self.settings.timeout
        with api.transport.retry_for(timeout):
            wait_for_workloads(api, self._refs, timeout, context.log, display_names=self.display_names)
        return False


def create_wait_workflow(hosts: dict[str, Json], names: Iterable[str], namespace: str) -> WaitWorkflow:
    kinds = {kind.lower(): kind for kind in WORKLOAD_KINDS}
    refs = []
    for text in [names] if isinstance(names, str) else names:
        kind, _, name = text.partition("/")
        if kind.lower() not in kinds or not name:
            raise PreflightError(
                build_invalid(
                    "setting", f'workloads: "{text}" is not {", ".join(WORKLOAD_KINDS)} and /<name>'
                )
            )
        refs.append(Ref("apps", kinds[kind.lower()], namespace, name))
    return WaitWorkflow(hosts, ", ".join(map(str, refs)), lambda api: refs)
