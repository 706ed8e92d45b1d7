"""Which Cilium CLI a host gets, and from where."""

from collections.abc import Mapping
from typing import Annotated, Any

from pyinfra_cilium.cilium.versions import CLI_VERSION
from pyinfra_cilium.core import converters
from pyinfra_cilium.core.converters import Converter, Map, Sha256, Text, Url
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.model import define_setting, load_settings
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.host.settings import HostSettings

_RELEASES = "/cilium/cilium-cli/releases/download"
_GITHUB = "https://github.com"


class CliSettings(HostSettings):
    """Each host"""

    cli_version: Annotated[str, Converter("version", converters.parse_version)] = define_setting(
        "The Cilium CLI's version.", default=CLI_VERSION, aliases="cilium_cli_tag"
    )
    cli_url: Annotated[str, converters.URL] = define_setting(
        "The base of `<version>/<asset>`. It follows `github_url`.", default=_GITHUB + _RELEASES, private=True
    )
    cli_download_url: Url = define_setting(
        "The archive's whole URL. `{arch}` stands for `amd64` or `arm64`.",
        name="ciliumcli_download_url",
        private=True,
    )
    cli_sha256: Sha256 = define_setting(
        "The archive's digest. Unset: a pinned one, else the published one.",
        aliases="ciliumcli_binary_checksum",
    )
    cli_checksums: Map = define_setting(
        "Digests by architecture, then version.", name="ciliumcli_binary_checksums"
    )
    cli_archive: Text = define_setting("The CLI's archive on the control machine, in place of a download.")

    def cli_source(self, arch: str, system: str = "linux") -> tuple[str, str | None]:
        """The URL of the CLI's archive for amd64 or arm64, and its digest if the inventory gives one."""
        url = self.cli_download_url or f"{self.cli_url}/v{self.cli_version}/cilium-{system}-{{arch}}.tar.gz"
        # kubespray's table has the digests for Linux alone.
        table = self.cli_checksums if system == "linux" else {}
        listed = str(get_nested(table, (arch, self.cli_version), "")).removeprefix("sha256:")
        return url.replace("{arch}", arch), self.cli_sha256 or listed or None


def load_cli_settings(data: Mapping[str, Any]) -> tuple[CliSettings, list[Finding]]:
    settings, findings = load_settings(CliSettings, {"": data})
    if settings.github_url and "cli_url" not in settings.stated:
        settings = settings.but(cli_url=settings.github_url + _RELEASES)
    return settings, findings
