"""The settings and clients with which a workflow reaches one cluster's Cilium."""

from collections.abc import Iterable
from functools import partial

from pyinfra_cilium.cilium.clients.chart_provider import ChartProvider
from pyinfra_cilium.cilium.clients.cli import Cli, describe_binary_change, install_cli, read_installed_version
from pyinfra_cilium.cilium.clients.renderer import Renderer
from pyinfra_cilium.cilium.names import JOURNAL, LEASE
from pyinfra_cilium.cilium.objects.kinds import GROUP, KINDS, OWNER
from pyinfra_cilium.cilium.settings.cli import load_cli_settings
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.concurrency import Task
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.executor import ExecutionContext, execute_plan
from pyinfra_cilium.engine.plan import Paused, Transaction
from pyinfra_cilium.engine.store import StateStore
from pyinfra_cilium.host.connector import is_context
from pyinfra_cilium.kube.applier import Applier
from pyinfra_cilium.kube.lease import acquire_lease
from pyinfra_cilium.workflows.protocol import WorkflowContext


class CiliumContext:
    """It caches, for the whole run, what is slow to learn and cannot change."""

    def __init__(self, run: WorkflowContext, settings: Settings, hosts: dict[str, Json]) -> None:
        self.run, self.settings, self.connection = run, settings, run.require_connection()
        self.api, self.shell, self.timeout = self.connection.api, self.connection.shell, settings.timeout
        self.log, self.warn, self.note = run.log, run.warn, run.note
        self.cli_settings, self.cli_findings = load_cli_settings(hosts[self.shell.name])
        self.cli = Cli(self.shell, self.api.config)
        self.charts = ChartProvider(self.shell, settings, self.cli_settings.cli_version)
        self.renderer = Renderer(self.cli, self.charts, self.cli_settings.cli_version)
        self.applier = Applier(self.api, OWNER, [(GROUP, kind) for kind in KINDS])
        # Its objects get no owner label, and so are never pruned.
        self.unowned_applier = Applier(self.api, None)
        self.store = StateStore(self.api, JOURNAL)
        # Who held the Lease before this run took it over.
        self.previous_holder = ""
        # By node. They are counted once, so that the canary of the plan is the canary of the run.
        self.pod_counts: dict[str, int] = {}
        # The objects of each Gateway API bundle that was fetched.
        self.bundles: dict[object, list[Json]] = {}
        self._cli_version = Task(read_installed_version, self.shell)

    @property
    def lacks_cli(self) -> bool:
        return self._cli_version.result() != self.cli_settings.cli_version

    def plan_cli(self) -> list[PlanEntry]:
        """Return how the host's CLI changes. A download into the user's cache is no change."""
        if not self.lacks_cli:
            return []
        line = describe_binary_change(
            self.connection.probe.state, self.cli_settings, self._cli_version.result()
        )
        return [] if is_context(self.shell.name) else [line]

    def get_rendering_cli_version(self) -> str | None:
        """Even a dry run may fill the user's cache."""
        if is_context(self.shell.name):
            self.install_cli()
        return self._cli_version.result()

    def install_cli(self) -> None:
        version = self.cli_settings.cli_version
        # An earlier operation may have installed it since the plan was made.
        if self.lacks_cli and read_installed_version(self.shell) != version:
            install_cli(self.shell, self.cli_settings, self.connection.probe.state)
        self._cli_version = Task(lambda: version)

    def execute(self, transactions: Iterable[Transaction | Paused], lease_holder: str) -> bool:
        """Return whether the run has paused. `lease_holder` is the one that the plan has observed."""
        self.previous_holder = lease_holder
        hold_lease = partial(acquire_lease, self.api, LEASE, self.run.run_id, self.log)
        with self.api.transport.retry_for(self.timeout):
            return execute_plan(ExecutionContext(hold_lease, self.store, self.log), transactions)


class CiliumInventory:
    """The settings of one cluster's hosts, and the context that has them for the current leader."""

    def __init__(self, hosts: dict[str, Json]) -> None:
        self.settings, self.findings = load_cluster(hosts)
        self._hosts = hosts
        self._context: CiliumContext | None = None

    def get_context(self, run: WorkflowContext) -> CiliumContext:
        run.require_connection(run.findings + self.findings, self.settings.allow)
        if not self._context or self._context.connection is not run.connection:
            self._context = CiliumContext(run, self.settings, self._hosts)
        self._context.run = run
        return self._context
