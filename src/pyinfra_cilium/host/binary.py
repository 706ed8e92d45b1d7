"""A program on a host: its version, its line in a plan, and its verified installation."""

import re
from dataclasses import dataclass
from shlex import quote

from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.host.download import Download, install_binary
from pyinfra_cilium.host.shell import Shell

_VERSION = r"[0-9]+\.[0-9]+\.[0-9]+(-(pre|rc|alpha|beta)\.[0-9]+)?"


@dataclass(frozen=True)
class Binary:
    # A shell command that prints the version of the program at `$binary`.
    version_command: str
    # The text in front of the version in that output, as a regular expression, and in a plan.
    version_prefix: str = ""
    label: str = ""

    def build_version_script(self, path: str) -> str:
        return f"binary={quote(path)}; {self.version_command} 2>/dev/null || true"

    def parse_version(self, output: str) -> str | None:
        found = re.search(f"{self.version_prefix}({_VERSION})", output, re.M)
        return found[1] if found else None

    def read_version(self, shell: Shell, path: str) -> str | None:
        return self.parse_version(shell.run(self.build_version_script(path)))

    def describe_change(self, path: str, installed: str | None, desired: str) -> PlanEntry:
        return (
            PlanEntry("~", path, f"{self.label}{installed} → {desired}")
            if installed
            else PlanEntry("+", path, self.label + desired)
        )

    def install(
        self,
        shell: Shell,
        download: Download,
        path: str,
        version: str,
        *,
        member: str,
        error: str,
        script: str = "",
    ) -> str:
        """Install `member` of the archive at `path`, and return the output of `script`, which runs before.

        A program that does not report `version` fails with `error`, or every run would install it again.
        """
        check = f"""\
binary=$staged; found=$({self.version_command} 2>/dev/null || true)
[ "$(echo "$found" | grep -Eo {quote(_VERSION)} | head -n 1)" = {quote(version)} ] ||
  {{ echo {quote(error)} "$found" | head -n 1 >&2; exit 1; }}
"""
        return install_binary(shell, download, path, member=member, check=check + script)
