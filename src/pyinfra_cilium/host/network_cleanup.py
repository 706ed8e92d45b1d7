"""Pieces of scripts that list what a network left on a host, or remove it.

One script does both, so the two cannot differ. It prints `kind: name` for each thing that it finds.
"""

from collections.abc import Sequence
from shlex import quote

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import (
    DeploymentError,
    Finding,
    build_invalid,
    build_notice,
    format_truncated_list,
)
from pyinfra_cilium.host.report import KeyValueOutput
from pyinfra_cilium.host.shell import Shell

# The report's kind for something that is not removed, with the reason.
LEFT = "left"
_NOT_ROOT = "not root"

_START = f"""\
PATH=$PATH:/usr/sbin:/sbin
[ "$(id -u)" = 0 ] || {{ echo "{_NOT_ROOT}: $(id -un)"; [ -z "$apply" ]; exit; }}
step() {{ echo "$1"; shift; [ -z "$apply" ] || "$@"; }}
has() {{ command -v "$1" >/dev/null; }}
links=$(ip -o link show)
links=$(echo "$links" | awk '{{ sub(/[@:].*/, "", $2); print $2 }}')
"""
# One transaction a table, which leaves alone whatever another program writes meanwhile.
_IPTABLES = f"""\
undo() {{ printf '%s\\n' "$changes" | "$tool-restore" -w --noflush; }}
for family in iptables ip6tables; do
  tools=
  for tool in $family-nft $family-legacy; do ! has "$tool-save" || tools="$tools $tool"; done
  [ -n "$tools" ] || ! has $family-save || tools=$family
  [ -n "$tools" ] || echo "{LEFT}: any $family rules, as there is no $family-save"
  for tool in $tools; do
    changes=$("$tool-save" 2>/dev/null | awk -v chains="^($chains)$" -v rules="$rules" '
      /^\\*/ {{ table = $0; jumps = flushes = deletes = "" }}
      /^:/ && substr($1, 2) ~ chains {{
        name = substr($1, 2); flushes = flushes "-F " name "\\n"; deletes = deletes "-X " name "\\n" }}
      /^-A / && $2 !~ chains && ($(NF - 1) ~ /^-[jg]$/ && $NF ~ chains || $0 ~ rules) {{
        jumps = jumps "-D" substr($0, 3) "\\n" }}
      /^COMMIT/ && jumps deletes != "" {{ print table "\\n" jumps flushes deletes "COMMIT" }}')
    [ -z "$changes" ] || step "firewall chain: $label in $tool" undo
  done
done
"""
# Mounts are listed again after each umount, since one can hide another. mountinfo writes a space as \040.
_REMOVE_TREE = r"""find_mount() {
  tree=$1 awk '{ path = $5; gsub(/\\040/, " ", path) }
    index(path "/", ENVIRON["tree"] "/") == 1 { last = path } END { print last }' /proc/self/mountinfo
}
remove_tree() {
  tree=$(cd -P "${1%/*}" && pwd)/${1##*/}
  while mount_point=$(find_mount "$tree") || return; [ -n "$mount_point" ]; do
    umount -l "$mount_point" || return
  done
  rm -rf -- "$tree"
}
"""


def build_script(pieces: str, *, apply: bool) -> str:
    """The pieces may use `$links`, `has PROGRAM` and `step "kind: name" COMMAND`."""
    return f"apply={'yes' if apply else ''}\n{_START}{pieces}"


def remove_iptables_rules(label: str, chains: str, rules: str = "^$") -> str:
    """The chains whose whole name matches, the jumps to them, and other chains' rules that match `rules`."""
    return f"label={quote(label)} chains={quote(chains)} rules={quote(rules)}\n{_IPTABLES}"


def remove_nftables(*tables: str) -> str:
    return f"""\
for table in {" ".join(map(quote, tables))}; do
  ! nft list table $table >/dev/null 2>&1 || step "nftables table: $table" nft delete table $table
done
"""


def report_missing_nft(tables: str) -> str:
    """Report that `tables`, a description, stay on a host that has no nft."""
    return f"has nft || echo {quote(f'{LEFT}: {tables}, as there is no nft')}\n"


def remove_files(patterns: str) -> str:
    """Remove the files and directories that the shell words `patterns` match.

    Mounts at or below a path are detached first, so that nothing on another filesystem is deleted.
    """
    return f"""{_REMOVE_TREE}\
for file in {patterns}; do [ ! -e "$file" ] || step "file: $file" remove_tree "$file"; done
"""


def remove_ipsets(pattern: str) -> str:
    """They come after the rules that use them."""
    return f"""\
for name in $(ipset list -n 2>/dev/null | grep -E {quote(pattern)}); do
  step "ipset: $name" ipset destroy "$name"
done
"""


def remove_links(pattern: str) -> str:
    """Deleting one end of a pair deletes the other."""
    return f"""\
drop() {{ ! ip link show dev "$1" >/dev/null 2>&1 || ip link del dev "$1"; }}
for link in $(echo "$links" | grep -E {quote(pattern)}); do step "link: $link" drop "$link"; done
"""


def _run_cleanup(shell: Shell, pieces: str, *, apply: bool) -> dict[str, list[str]]:
    report = KeyValueOutput(shell.run(build_script(pieces, apply=apply)), separator=": ")
    return {kind: list(dict.fromkeys(names)) for kind, names in report.values.items()}


def _report_remaining(shell: Shell, texts: list[str]) -> list[Finding]:
    return [build_notice("not-cleaned", f"{shell.name} keeps {text}; a reboot clears them") for text in texts]


def find_stale_state(shells: Sequence[Shell], pieces: str) -> tuple[list[PlanEntry], list[Finding]]:
    """The lines of a plan for what these hosts have."""
    lines: list[PlanEntry] = []
    findings: list[Finding] = []
    for shell, found in zip(
        shells, map_concurrently(lambda one: _run_cleanup(one, pieces, apply=False), shells), strict=True
    ):
        if found.pop(_NOT_ROOT, None):
            findings.append(
                build_invalid("host", f"{shell.name}: cleaning a node needs root; set _sudo=True")
            )
        findings += _report_remaining(shell, found.pop(LEFT, []))
        for kind, names in found.items():
            lines.append(
                PlanEntry(
                    "~" if kind.startswith("restored") else "-",
                    f"{shell.name}: {kind}",
                    format_truncated_list(names),
                )
            )
    return lines, findings


def remove_stale_state(shells: Sequence[Shell], pieces: str) -> list[Finding]:
    """Returns notices of what stays. A host that fails does not cut the others off halfway."""
    notices: list[Finding] = []

    def attempt(shell: Shell) -> str:
        try:
            notices.extend(_report_remaining(shell, _run_cleanup(shell, pieces, apply=True).get(LEFT, [])))
        except DeploymentError as error:
            return f"{shell.name}: {error}"
        return ""

    if faults := list(filter(None, map_concurrently(attempt, shells))):
        raise DeploymentError("\n  ".join(["these nodes are not clean yet; run again to finish:", *faults]))
    return notices
