"""Write a node's binary, config and unit, and restart it."""

from posixpath import dirname
from shlex import quote
from urllib.parse import quote as in_url

from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.masking import HIDDEN
from pyinfra_cilium.host.download import Download, get_architecture, install_binary
from pyinfra_cilium.host.shell import CommandFailed, Shell
from pyinfra_cilium.k3s import options, units
from pyinfra_cilium.k3s.changes import Change
from pyinfra_cilium.k3s.options import CONFIG
from pyinfra_cilium.k3s.state import UNBOOTSTRAPPED, UNFINISHED, NodeState, get_token_password

_ASSETS = {"amd64": "k3s", "arm64": "k3s-arm64"}
_PUT = """\
put() {
  staged=$(mktemp "$2.XXXXXXXX"); cat "$work/$1" >"$staged"; chmod "$3" "$staged"; mv -f "$staged" "$2"
}
"""
# Under SELinux, k3s may start containers only if its file has this type. A rename keeps the label.
_LABEL = """\
mode=$(PATH=$PATH:/usr/sbin:/sbin; getenforce 2>/dev/null) || mode=Disabled
[ "$mode" = Disabled ] || chcon -u system_u -r object_r -t container_runtime_exec_t "$staged" ||
  [ "$mode" != Enforcing ]"""
# With Type=notify and no start timeout, a node that cannot join would block systemctl forever.
_RESTART = """\
systemctl daemon-reload
timeout {timeout:g} systemctl restart {unit} || {{
  [ $? != 124 ] || echo "not ready after {timeout:g} s (cilium_timeout)" >&2
  journalctl --unit {unit} --lines 10 --output cat --no-pager >&2
  exit 1
}}
"""


def get_download(change: Change) -> Download:
    desired = change.node.desired
    arch = get_architecture(desired.name, change.node.machine)
    github = desired.host.github_url or "https://github.com"
    base = desired.settings.download_url or f"{github}/k3s-io/k3s/releases/download"
    folder = f"{base}/{in_url(str(change.release))}"
    return Download(f"{folder}/{_ASSETS[arch]}", desired.settings.sha256, f"{folder}/sha256sum-{arch}.txt")


def _get_staged_binary_path(change: Change) -> str:
    return f"{dirname(change.node.binary)}/.k3s.next"


def fetch_binary(shell: Shell, change: Change) -> None:
    """Put it beside the one in use: an agent that restarts by itself must not get ahead of the servers."""
    check = f"""\
"$staged" --version | grep -qF {quote(f"version {change.release} ")} ||
  {{ echo {quote(f"it is not k3s {change.release} for {change.node.machine}")} >&2; exit 1; }}
{_LABEL}"""
    try:
        install_binary(shell, get_download(change), _get_staged_binary_path(change), member=None, check=check)
    except CommandFailed as error:
        raise DeploymentError(f"{shell.name}: {error}") from None


def discard_binary(shell: Shell, change: Change) -> None:
    shell.run(f"rm -f {quote(_get_staged_binary_path(change))}")


def _get_restart_marker_path(node: NodeState) -> str:
    return f"[ -e {UNFINISHED} ] || echo {node.release or ''} >{UNFINISHED}\n"


def mark_restart_pending(shell: Shell, node: NodeState) -> None:
    """Leave word for a later run that this node has yet to restart."""
    shell.run(f"(umask 022; mkdir -p {dirname(CONFIG)})\n{_get_restart_marker_path(node)}")


def converge_node(shell: Shell, change: Change, timeout: float, *, founds: bool = False) -> None:
    node = change.node
    script = f"(umask 022; mkdir -p {dirname(CONFIG)})\n"
    if founds:
        script += f": >{UNBOOTSTRAPPED}\n"
    if change.restarts:
        script += _get_restart_marker_path(node)
    if change.new_binary:
        script += f"""\
mv -f {quote(_get_staged_binary_path(change))} {quote(node.binary)}
for link in kubectl crictl; do
  command -v $link >/dev/null || ln -sf k3s {quote(dirname(node.binary))}/$link
done
"""
    try:
        _build_install_script(shell, change, script, change.text, change.unit, timeout)
    except CommandFailed as error:
        said = str(error)
        for key in ("token", "agent-token"):
            if secret := get_token_password(options.get_last_value(node.effective(change.config), key)):
                said = said.replace(secret, HIDDEN)
        outcome = _build_rollback_script(shell, change, timeout)
        raise DeploymentError(f"{node.unit_name} on {node.name} did not start; {outcome}:\n{said}") from None


def _build_install_script(
    shell: Shell, change: Change, before: str, config: str, unit: str, timeout: float
) -> None:
    name = quote(change.node.unit_name)
    # A unit that another installer wrote may hold the token, but ours and a stripped one never do.
    mode = "644" if unit == change.unit else "600"
    script = f"{_PUT}{before}put config {CONFIG} 600\n"
    if change.new_unit:
        script += f"put unit {units.FOLDER}/{name} {mode}\n"
    if not change.node.enabled:
        script += f"systemctl enable --quiet {name}\n"
    if change.restarts:
        script += _RESTART.format(timeout=timeout, unit=name) + f"rm -f {UNFINISHED}\n"
    shell.run(script, files={"config": config.encode(), "unit": unit.encode()})


def _build_rollback_script(shell: Shell, change: Change, timeout: float) -> str:
    node = change.node
    # A newer k3s, or etcd, may have migrated the data already.
    migrates = node.datastore == "sqlite" and "cluster-init" in change.config
    if not (node.active and node.unit) or change.new_binary or migrates:
        return "mend the cause and run again"
    try:
        _build_install_script(shell, change, "", node.files.get(CONFIG, ""), node.unit.text, timeout)
    except CommandFailed:
        return "its old options are back, and it does not start with them either"
    return "it runs with its old options again"
