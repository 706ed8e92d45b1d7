"""The Cilium CLI on a host: its binary, and every command line that we give it."""

import json
from collections.abc import Mapping
from pathlib import Path
from shlex import join

from pyinfra_cilium.cilium.names import NAMESPACE
from pyinfra_cilium.cilium.settings.cli import CliSettings
from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.masking import mask_text
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.version_data import get_pinned_digest
from pyinfra_cilium.helm.commands import build_client_exports, get_values_file_name
from pyinfra_cilium.host.binary import Binary
from pyinfra_cilium.host.download import Download, build_sibling_url, get_architecture
from pyinfra_cilium.host.settings import HostSettings
from pyinfra_cilium.host.shell import CommandFailed, Shell
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.kubeconfig import Kubeconfig

# An OCI repository's URL, a chart archive, a chart's files, or None for the chart that the CLI embeds.
ChartSource = str | bytes | Mapping[str, bytes] | None


# Even with --client the CLI asks GitHub, unless its proxy is dead. The GC takes a third of its start.
CILIUM_CLI = Binary(
    'GOGC=off HTTPS_PROXY=http://127.0.0.1:0 NO_PROXY= no_proxy= "$binary" version --client',
    "^cilium-cli: v?",
    "CLI ",
)


def read_installed_version(shell: Shell) -> str | None:
    return CILIUM_CLI.read_version(shell, get_binary_path(shell.settings))


def get_binary_path(settings: HostSettings) -> str:
    return f"{settings.bin_dir.rstrip('/')}/cilium"


def describe_binary_change(host: HostState, settings: CliSettings, installed: str | None) -> PlanEntry:
    """How the binary changes. What would stop its download is refused here, before anything is written."""
    download = _get_download(host, settings)
    hints = {download.source: "", download.sums: "; put it beside the archive, or set cilium_cli_sha256"}
    for source, hint in hints.items():
        if source and "://" not in source and not Path(source).expanduser().is_file():
            raise PreflightError(build_invalid("file", f"{source} does not exist{hint}"))
    return CILIUM_CLI.describe_change(get_binary_path(settings), installed, settings.cli_version)


def _get_download(host: HostState, settings: CliSettings) -> Download:
    arch, system = get_architecture(host.name, host.machine), host.system.lower()
    if system not in ("linux", "darwin"):
        raise PreflightError(
            build_invalid("architecture", f"{host.name} runs {host.system}; the CLI needs Linux or macOS")
        )
    url, given = settings.cli_source(arch, system)
    pinned = get_pinned_digest(f"cli/{arch}", settings.cli_version) if system == "linux" else None
    source, sha256 = settings.cli_archive or url, given or pinned
    return Download(source, sha256, None if sha256 else build_sibling_url(source, ".sha256sum"))


def install_cli(shell: Shell, settings: CliSettings, host: HostState) -> None:
    version, download = settings.cli_version, _get_download(host, settings)
    error = f"it is not cilium_cli_version {version} for {host.system} on {host.machine}:"
    CILIUM_CLI.install(shell, download, get_binary_path(settings), version, member="cilium", error=error)


class Cli:
    def __init__(self, shell: Shell, config: Kubeconfig) -> None:
        self._shell = shell
        self._config = config

    def change(
        self, verb: str, version: str, values: Json, chart: ChartSource, run: str, history: int
    ) -> None:
        """`install` or `upgrade` to exactly these values, and keep `history` revisions.

        `is_running` finds the process by `run`.
        """
        self._run_helm_command(
            verb, version, values, chart, get_values_file_name(run), f"--history-max={history}"
        )

    def render(self, verb: str, version: str, values: Json, chart: ChartSource) -> list[Json]:
        text = self._shell.retrying(
            lambda: self._run_helm_command(verb, version, values, chart, "values.json", "--dry-run")
        )
        # `upgrade` ends its output with advice.
        return yaml_loader.parse_trusted(text.partition("\n⚠")[0])

    def _run_helm_command(
        self, verb: str, version: str, values: Json, chart: ChartSource, values_file: str, *flags: str
    ) -> str:
        # The CLI reads its values twice, so they cannot come from a pipe.
        files = {values_file: yaml_loader.dump_json(values)}
        arguments = [verb, f"--version={version}", f"--values={values_file}", *flags]
        if verb == "upgrade":
            # By default a value that we no longer send would stay in force.
            arguments.append("--reset-values")
        unpack = ""
        if isinstance(chart, str):
            arguments.append(f"--repository={chart}")
        elif isinstance(chart, bytes):
            arguments.append("--chart-directory=chart")
            files["chart.tgz"] = chart
            unpack = "mkdir chart; tar -xzmof chart.tgz -C chart --strip-components=1\n"
        elif chart is not None:
            arguments.append("--chart-directory=chart")
            files |= {f"chart/{name}": content for name, content in chart.items()}
        return self._run_cli(arguments, files, before=unpack)

    def read_agent_errors(self, timeout: float) -> dict[str, list[str]]:
        """What `cilium status` holds against each agent pod."""
        # It exits 1 when it could not collect everything, and still prints what it has.
        output = self._run_cli(
            ["status", "--output=json", f"--wait-duration={timeout:.0f}s"], {}, after=" 2>&1 || true"
        )
        try:
            report, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
        except ValueError:
            raise CommandFailed(f"cilium status: {output.strip()}") from None
        # The entry under the DaemonSet's own name repeats the counts that the waiter has judged.
        pods = {
            pod: get_nested(found, "Errors", [])
            for pod, found in get_nested(report, "errors.cilium", {}).items()
        }
        return {pod: errors for pod, errors in pods.items() if errors and pod != "cilium"}

    def _run_cli(
        self, arguments: list[str], files: Mapping[str, bytes], before: str = "", after: str = ""
    ) -> str:
        cluster = [
            f"--kubeconfig={self._config.path}",
            f"--context={self._config.context}",
            f"--namespace={NAMESPACE}",
        ]
        script = f"""\
cd "$work"
{build_client_exports(self._config)}
{before}{join([get_binary_path(self._shell.settings), *arguments, *cluster])}{after}"""
        try:
            return self._shell.run(script, files=files, environment=self._shell.settings.proxy)
        except CommandFailed as error:
            raise CommandFailed(
                f"cilium {arguments[0]}: {mask_text(str(error).removeprefix('Error: '))}"
            ) from None
