"""Verify one node that is being migrated to Cilium."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.migration.progress import is_moved
from pyinfra_cilium.cilium.observer import workloads
from pyinfra_cilium.cilium.probes import paths
from pyinfra_cilium.cilium.probes.analysis import Analysis, ProbesUnavailable
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.cilium.probes.paths import ProbeKey
from pyinfra_cilium.core.findings import DeploymentError, RunAborted
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.plan import Regression, Verdict, Verifier
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.kube.read import read_nodes


class NodeVerifier(Verifier):
    """The pod network must work, and so must the LoadBalancer addresses and URLs of the baseline."""

    def __init__(self, context: CiliumContext, config: Config, node: str) -> None:
        self._context, self._api, self._config, self._node = context, context.api, config, node
        self._analysis, self._baseline = Analysis(context), Baseline([])

    @contextmanager
    def watch(self, resumed_state: ChangeState | None) -> Iterator[None]:
        if resumed_state and resumed_state.baseline:
            self._baseline = Baseline.decode(resumed_state.baseline)
        else:
            self._baseline = self._analysis.measure_external_baseline()
        yield

    def get_baseline(self) -> Json:
        return self._baseline.encode()

    def verify_change(self, *, is_paused: bool, has_failed: bool) -> Verdict:
        outcome = f"{self._node} could not be moved", f"the next run tries {self._node} again"
        try:
            if not has_failed:
                self.probe_pod_network(is_final=True)
        except RunAborted:
            raise
        except DeploymentError as error:
            return Regression(f"{error}\n{outcome[0]}", outcome[1])
        return Regression(*outcome) if has_failed else None

    def verify_rollback(self) -> list[str]:
        try:
            broken = self._analysis.find_regressions(Baseline(self._select_ring(is_final=False)))
        except ProbesUnavailable as error:
            return [f"{self._node} is back on the old CNI, which is not verified: {error}"]
        if broken:
            lines = (f"  {line}" for line in paths.describe_failures(broken))
            return [f"{self._node} is back on the old CNI, but these paths are broken:", *lines]
        return [f"{self._node} is back on the old CNI, and traffic flows"]

    def _select_ring(self, *, is_final: bool) -> list[str]:
        """Return the node and a partner, preferably one on Cilium if `is_final` and on the old CNI if not."""
        nodes = read_nodes(self._api)
        usable = set(self._analysis.prober.list_usable_nodes(nodes)) - {self._node}
        others = sorted((n for n in nodes if n.name in usable), key=lambda n: is_moved(n) != is_final)
        return [self._node, *(node.name for node in others[:1])]

    def probe_pod_network(self, *, is_final: bool) -> None:
        """Raises `DeploymentError`. With `is_final`, the baseline's addresses and URLs must answer too."""
        ring, before = self._select_ring(is_final=is_final), self._baseline if is_final else Baseline([])
        self._context.log(f"{self._node}: probing traffic to and from {ring[-1]}")
        dns = [ProbeKey(paths.DNS, node) for node in ring] if workloads.has_dns(self._api) else []
        baseline = Baseline(ring, [*dns, *(before.working or ())], addresses=before.addresses)
        if broken := self._analysis.find_regressions(baseline.require_pod_network()):
            raise DeploymentError(
                "\n  ".join(["[traffic] these paths do not work:", *paths.describe_failures(broken)])
            )
        if not (address := self._analysis.prober.pod_addresses.get(self._node)):
            raise DeploymentError("no probe pod ran on it, so nothing shows that its network works")
        if not workloads.is_cilium_address(self._config, address):
            directory = self._config.text("cni.confPath")
            raise DeploymentError(
                f"a new pod got {address} from the old CNI; does its runtime read {directory}?"
            )
