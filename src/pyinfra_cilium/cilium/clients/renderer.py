"""Render the chart with the host's CLI, for plans."""

from typing import NamedTuple

from pyinfra_cilium.cilium.clients.chart_provider import ChartProvider
from pyinfra_cilium.cilium.clients.cli import Cli
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.versions import is_embedded
from pyinfra_cilium.core.addresses import split_endpoint
from pyinfra_cilium.core.findings import Finding, build_invalid
from pyinfra_cilium.core.nested_dict import Json, merge_trees
from pyinfra_cilium.helm.record import compute_values_digest
from pyinfra_cilium.host.shell import CommandFailed


class Rendering(NamedTuple):
    objects: list[Json] | None
    # Why there are no objects, and the problem if that is a fault of the values.
    obstacle: str = ""
    problem: Finding | None = None


class Renderer:
    """Rendering takes a second, so each result is kept for the run."""

    def __init__(self, cli: Cli, charts: ChartProvider, wanted_cli: str) -> None:
        self._cli, self._charts, self._wanted_cli = cli, charts, wanted_cli
        self._results: dict[tuple[str, str], list[Json]] = {}

    def attempt(self, version: str, values: Json, observed: Observed, installed_cli: str | None) -> Rendering:
        key = version, compute_values_digest(values)
        if key in self._results:
            return Rendering(self._results[key])
        if not installed_cli:
            return Rendering(None, "the host has no Cilium CLI yet")
        if self._charts.get_chart(version, observed.deployed) is None and not is_embedded(
            version, installed_cli
        ):
            # That CLI would download the chart itself, without verifying it.
            return Rendering(None, f"the host's CLI {installed_cli} does not embed chart {version}")
        try:
            self._results[key] = self.render(version, values, observed)
        except CommandFailed as error:
            # Another CLI than the one that will be installed may simply not know the chart.
            is_right_cli = installed_cli == self._wanted_cli
            problem = build_invalid("chart", f"Cilium {version}: {error}") if is_right_cli else None
            return Rendering(None, f"the host's CLI {installed_cli} failed: {error}", problem)
        return Rendering(self._results[key])

    def render(
        self, version: str, values: Json, observed: Observed, *, as_install: bool = False
    ) -> list[Json]:
        release = observed.release
        verb = "upgrade" if release and not release.pending and not as_install else "install"
        # The CRD may be among the objects that this run writes first. A check of ours looks for it.
        values = merge_trees(values, {"prometheus": {"serviceMonitor": {"trustCRDsExist": True}}})
        # A dry run looks nothing up, and the chart refuses `auto` without its answer.
        if values.get("k8sServiceHost") == "auto" and observed.public_server:
            host, port = split_endpoint(observed.public_server)
            values = values | {"k8sServiceHost": host, "k8sServicePort": str(port)}
        return self._cli.render(verb, version, values, self._charts.get_chart(version, observed.deployed))
