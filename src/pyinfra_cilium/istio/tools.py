"""istioctl, Helm and the charts on a host, and every command line that we give Helm."""

import base64
from collections.abc import Mapping
from functools import cached_property
from shlex import join, quote
from typing import NamedTuple

from pyinfra_cilium.connection.discovery import ClusterConnection
from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.masking import mask_text
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.version_data import get_pinned_digest
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.engine.release import NewRevision
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.commands import build_client_exports, get_values_file_name
from pyinfra_cilium.host.binary import Binary
from pyinfra_cilium.host.download import Download, build_sibling_url, get_architecture, run_with_download
from pyinfra_cilium.host.shell import CommandFailed
from pyinfra_cilium.istio.components import COMPONENTS, HELM_VERSION, OLDEST_HELM, Component
from pyinfra_cilium.istio.settings import IstioSettings

_ARCHIVE = "/istio/istio/releases/download/{version}/istio-{version}-linux-{arch}.tar.gz"
_ISTIOCTL = Binary('"$binary" version --remote=false')
_HELM = Binary("\"$binary\" version --template '{{.Version}}'")


class _Program(NamedTuple):
    path: str
    # None where it is not installed.
    version: str | None


class IstioBinaries:
    """Nothing is downloaded, and Helm is not started, until something needs it."""

    def __init__(self, admin: ClusterConnection, settings: IstioSettings) -> None:
        self.admin, self._shell, self._config, self._settings = admin, admin.shell, admin.api.config, settings
        folder = admin.shell.settings.bin_dir.rstrip("/")
        self._istioctl_path, self._helm_path = f"{folder}/istioctl", f"{folder}/helm"
        # By version: the five charts, packed.
        self._charts: dict[str, bytes] = {}
        self._rendered: dict[str, list[Json]] = {}

    @property
    def _arch(self) -> str:
        if self.admin.probe.state.system != "Linux":
            raise PreflightError(
                build_invalid(
                    "architecture", f"the Istio deploy needs a Linux host, and {self._shell.name} is none"
                )
            )
        return get_architecture(self._shell.name, self.admin.probe.state.machine)

    @cached_property
    def _istioctl(self) -> str | None:
        return _ISTIOCTL.read_version(self._shell, self._istioctl_path)

    @cached_property
    def _helm(self) -> _Program:
        search = (
            "" if self._settings.helm_version else '[ -x "$binary" ] || binary=$(command -v helm || true)'
        )
        script = (
            f'binary={quote(self._helm_path)}\n{search}\necho "helm $binary"\n{_HELM.version_command} || true'
        )
        path, _, output = self._shell.run(script).partition("helm ")[2].partition("\n")
        version = _HELM.parse_version(output)
        used = self._settings.helm_version or version
        if used and get_minor(used) < OLDEST_HELM:
            message = "Helm {} at {} is too old; {}.{} is needed. Set istio_helm_version={} to install one"
            raise PreflightError(
                build_invalid("helm", message.format(used, path, *OLDEST_HELM, HELM_VERSION))
            )
        return _Program(path, version)

    @property
    def helm_to_install(self) -> str | None:
        installed = self._helm.version
        wanted = self._settings.helm_version or installed or HELM_VERSION
        return None if wanted == installed else wanted

    def lines(self, version: str, *, with_helm: bool) -> list[PlanEntry]:
        lines = (
            [_ISTIOCTL.describe_change(self._istioctl_path, self._istioctl, version)]
            if self._istioctl != version
            else []
        )
        if with_helm and self.helm_to_install:
            lines.append(_HELM.describe_change(self._helm_path, self._helm.version, self.helm_to_install))
        return lines

    def install(self, version: str, *, with_helm: bool) -> None:
        if self._istioctl != version:
            packed = _ISTIOCTL.install(
                self._shell,
                self._get_archive_download(version),
                self._istioctl_path,
                version,
                member=f"istio-{version}/bin/istioctl",
                error=f"its istioctl is not {version} for {self._arch}:",
                # One download serves for the charts too.
                script=self._pack_charts(version),
            )
            self._istioctl, self._charts[version] = version, base64.b64decode(packed)
        if with_helm:
            self.install_helm()

    def install_helm(self) -> None:
        if version := self.helm_to_install:
            url = f"{self._settings.helm_url}/helm-v{version}-linux-{self._arch}.tar.gz"
            sha256 = self._settings.helm_sha256 or get_pinned_digest(f"helm/{self._arch}", version)
            download, member = (
                Download(url, sha256, build_sibling_url(url, ".sha256")),
                f"linux-{self._arch}/helm",
            )
            error = f"it is not Helm {version} for {self._arch}:"
            _HELM.install(self._shell, download, self._helm_path, version, member=member, error=error)
            self._helm = _Program(self._helm_path, version)

    def _get_archive_download(self, version: str) -> Download:
        url = (
            self._settings.download_url
            or (self._shell.settings.github_url or "https://github.com") + _ARCHIVE
        )
        url = url.replace("{version}", version).replace("{arch}", self._arch)
        return Download(url, self._settings.sha256, build_sibling_url(url, ".sha256"))

    @staticmethod
    def _pack_charts(version: str) -> str:
        """A script that prints the downloaded charts, so that later commands can be sent them."""
        charts, folders = f"istio-{version}/manifests/charts", join(c.folder for c in COMPONENTS)
        return f"""\
tar -xzmof "$work/download" -C "$work" {quote(charts)}
tar -czf "$work/charts" -C "$work"/{quote(charts)} {folders}
base64 <"$work/charts"
"""

    def charts(self, version: str) -> bytes:
        if version not in self._charts:
            try:
                packed = run_with_download(
                    self._shell, self._get_archive_download(version), self._pack_charts(version)
                )
            except CommandFailed as error:
                raise PreflightError(build_invalid("istio-archive", str(error))) from None
            self._charts[version] = base64.b64decode(packed)
        return self._charts[version]

    def render(
        self, component: Component, version: str, values: Json, kubernetes: str, *, upgrade: bool
    ) -> list[Json]:
        flags = [f"--kube-version={kubernetes}", "--no-hooks"]
        if upgrade:
            flags.append("--is-upgrade")
        key = repr((component, version, record.compute_values_digest(values), flags))
        if key not in self._rendered:
            text = self._run_helm("template", component, self.charts(version), values, "values.json", flags)
            self._rendered[key] = yaml_loader.parse_trusted(text)
        return self._rendered[key]

    def change(self, component: Component, revision: NewRevision) -> None:
        """Install or upgrade to exactly these values."""
        labels = ",".join(map("=".join, record.encode_labels(revision.record, revision.before).items()))
        flags = ["--install", "--create-namespace", "--reset-values", f"--labels={labels}"]
        flags += [f"--history-max={revision.history}", f"--kubeconfig={self._config.path}"]
        flags.append(f"--kube-context={self._config.context}")
        if get_minor(self._helm.version or HELM_VERSION) >= (4, 0):
            # Applied server-side, as Helm 4 would, the charts collide with istiod and with every hand edit.
            flags.append("--server-side=false")
        chart = revision.stored_chart or self.charts(revision.version)
        self._run_helm(
            "upgrade", component, chart, revision.values, get_values_file_name(revision.record.run), flags
        )

    def _run_helm(
        self,
        verb: str,
        component: Component,
        chart: bytes | Mapping[str, bytes],
        values: Json,
        file: str,
        flags: list[str],
    ) -> str:
        """`chart` is the archive of all five charts, or the files of this one."""
        files, before = {file: yaml_loader.dump_json(values)}, ""
        if isinstance(chart, bytes):
            files["charts"], before = chart, f"tar -xzmof charts {quote(component.folder)}\n"
        else:
            files |= {f"{component.folder}/{name}": content for name, content in chart.items()}
        arguments = [verb, component.release, f"./{component.folder}", f"--values={file}", *flags]
        command = join(
            [self._helm.path, *arguments, f"--namespace={self._settings.get_namespace(component)}"]
        )
        script = f"""\
cd "$work"
export HELM_DRIVER=secret HELM_NO_PLUGINS=1 HELM_CACHE_HOME="$work/cache"
{build_client_exports(self._config)}
{before}{command}"""
        try:
            return self._shell.run(script, files=files)
        except CommandFailed as error:
            reason = mask_text(str(error).rpartition("Error: ")[2])
            raise CommandFailed(f"helm {verb} {component.release}: {reason}") from None
