"""A whole Ansible inventory as pyinfra groups. `ansible-inventory` does the parsing."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pyinfra import logger

from pyinfra_cilium.ansible.scope import InvalidInventoryError, Scope
from pyinfra_cilium.ansible.variables import build_host_data, list_variable_files, read_variables
from pyinfra_cilium.core import converters
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested

# The groups in which the two roles keep their nodes.
_NODE_GROUPS = ("k8s_cluster", "k3s_cluster")
# kubespray makes this group while it runs, so its group_vars apply although no inventory declares it.
_KUBESPRAY_GROUPS: Json = {
    "k8s_cluster": {"children": {"kube_control_plane": {}, "kube_node": {}, "calico_rr": {}}}
}
# Ansible's name: pyinfra's, and its type. Of two names for one thing the later wins, as in Ansible.
_CONNECTION = {
    "ansible_host": ("ssh_hostname", converters.parse_text),
    "ansible_ssh_host": ("ssh_hostname", converters.parse_text),
    "ansible_port": ("ssh_port", converters.build_integer_parser(1, 65535)),
    "ansible_ssh_port": ("ssh_port", converters.build_integer_parser(1, 65535)),
    "ansible_user": ("ssh_user", converters.parse_text),
    "ansible_ssh_user": ("ssh_user", converters.parse_text),
    "ansible_private_key_file": ("ssh_key", converters.parse_text),
    "ansible_ssh_private_key_file": ("ssh_key", converters.parse_text),
    "ansible_password": ("ssh_password", str),
    "ansible_ssh_pass": ("ssh_password", str),
    "ansible_become": ("_sudo", converters.parse_flag),
    "ansible_become_user": ("_sudo_user", converters.parse_text),
    "ansible_become_password": ("_sudo_password", str),
    "ansible_become_pass": ("_sudo_password", str),
    "ansible_connection": (
        "connection",
        converters.build_choice_parser("ssh", "local", smart="ssh", paramiko="ssh").convert,
    ),
}
_NOT_CARRIED = ("ansible_ssh_common_args", "ansible_ssh_extra_args", "ansible_become_method")


def _build_error(message: str) -> InvalidInventoryError:
    return InvalidInventoryError(build_invalid("inventory", message))


def _run_ansible(program: str, *arguments: str, stdin: str = "") -> str:
    # An unactivated virtual environment is not on PATH.
    found = shutil.which(program, path=Path(sys.executable).parent) or shutil.which(program)
    if not found:
        raise _build_error(f"load_inventory needs {program}: pip install ansible-core")
    strict = {"ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true", "ANSIBLE_NOCOLOR": "true"}
    done = subprocess.run(
        [found, *arguments], input=stdin, env=os.environ | strict, capture_output=True, text=True
    )
    if done.returncode:
        # The other lines quote the file, which may hold secrets.
        said = re.findall(r"^(?:\[ERROR\]:|ERROR!|Origin:) *(.+)", done.stderr, re.MULTILINE)
        hint = "; set ANSIBLE_VAULT_PASSWORD_FILE" if "vault" in f"{program} {said}".lower() else ""
        raise _build_error(f"{program} failed: {' '.join(dict.fromkeys(said))} (run it for details){hint}")
    return done.stdout


def _check_yaml_files(inventory_directory: Path) -> Iterator[Finding]:
    """Ansible reports bad YAML in group_vars without naming the file."""
    for file in (
        file for variables in inventory_directory.glob("*_vars") for file in list_variable_files(variables)
    ):
        try:
            read_variables(file)
        except PreflightError as refusal:
            yield from (problem for problem in refusal.problems if "Vault" not in problem.message)


def _read_listing(source: Path, inventory_directory: Path) -> Json:
    if not source.exists():
        raise _build_error(f"{source}: No such file or directory")
    with tempfile.TemporaryDirectory() as scratch:
        groups = Path(scratch, "groups.json")
        groups.write_text(json.dumps(_KUBESPRAY_GROUPS))
        try:
            listed = _run_ansible(
                "ansible-inventory", "--list", f"--inventory={source}", f"--inventory={groups}"
            )
        except PreflightError as refusal:
            raise InvalidInventoryError(*refusal.problems, *_check_yaml_files(inventory_directory)) from None
    return dict(json.loads(listed))


def _list_members(listing: Json, group: str) -> Iterator[str]:
    yield from get_nested(listing, (group, "hosts"), ())
    for child in get_nested(listing, (group, "children"), ()):
        yield from _list_members(listing, child)


def _add_connection_data(host: str, data: Json, problems: list[Finding]) -> str:
    """Rename the connection variables in `data`, and return pyinfra's name for the host."""
    connection = {}
    for name, (ours, convert) in _CONNECTION.items():
        try:
            if not converters.is_unset(value := data.pop(name, None)):
                connection[ours] = convert(value)
        except ValueError as error:
            problems.append(build_invalid("variable", f"{name} {error}"))
    local = connection.pop("connection", None) == "local"
    # What the inventory says in pyinfra's own words wins.
    for name, value in connection.items():
        data.setdefault(name, value)
    return "@local" if local else host


def _build_scopes(
    listing: Json, groups: Mapping[str, list[str]], inventory_directory: Path, extra: Json
) -> dict[str, Scope]:
    decrypt = cache(lambda text: _run_ansible("ansible-vault", "decrypt", "--output=-", stdin=text))
    scopes: dict[str, Scope] = {}
    names: dict[str, list[str]] = {host: [] for host in groups["all"]}
    for group in sorted(groups.keys() - {"all"}):
        for host in groups[group]:
            names[host].append(group)
    for host, group_names in names.items():
        own = {"inventory_hostname": host, "inventory_hostname_short": host.partition(".")[0]}
        scope = scopes[host] = Scope(
            get_nested(listing, ("_meta", "hostvars", host), {}) | own | extra, decrypt
        )
        shared = {
            "groups": groups,
            "group_names": group_names,
            "hostvars": scopes,
            "inventory_dir": str(inventory_directory),
        }
        scope.provide(shared)
    return scopes


def load_inventory(path: str | Path, *, only: Collection[str] = (), **extra: Any) -> dict[str, list[Any]]:
    """pyinfra's groups for an Ansible inventory: `globals().update(load_inventory("hosts.ini"))`.

    The hosts are those in the groups `only`; by default in k8s_cluster or k3s_cluster, and failing that all.
    `extra` is added to each host's data and beats the inventory's variables, as Ansible's `-e` does.
    """
    source = Path(path).expanduser().absolute()
    inventory_directory = source if source.is_dir() else source.parent
    listing = _read_listing(source, inventory_directory)
    named = dict.fromkeys(["all", *listing, *get_nested(listing, "all.children", ())])
    groups = {
        group: list(dict.fromkeys(_list_members(listing, group))) for group in named if group != "_meta"
    }
    selected_groups = converters.parse_words(only)
    if unknown := [group for group in selected_groups if not groups.get(group)]:
        raise _build_error(
            f"{path} has no host in {format_truncated_list(unknown)}; its groups are "
            f"{format_truncated_list(filter(groups.get, groups), 20)}"
        )
    nodes = {host for group in selected_groups or _NODE_GROUPS for host in groups.get(group, ())} or set(
        groups["all"]
    )
    if not nodes:
        raise _build_error(f"{path} has no hosts")

    scopes = _build_scopes(listing, groups, inventory_directory, extra)
    hosts: dict[str, tuple[str, Json]] = {}
    failed: dict[Finding, list[str]] = {}
    for host in [name for name in groups["all"] if name in nodes]:
        data, problems = build_host_data(scopes[host], extra, also=_CONNECTION)
        hosts[host] = _add_connection_data(host, data, problems), data
        for problem in problems:
            failed.setdefault(problem, []).append(host)
    if failed:
        raise InvalidInventoryError(
            *(
                build_invalid(f.id, f"{f.message} (on {format_truncated_list(on, 3)})")
                for f, on in failed.items()
            )
        )
    if len(local := [host for host, (name, _) in hosts.items() if name == "@local"]) > 1:
        raise _build_error(
            f"{format_truncated_list(local)} all have a local connection, and pyinfra has only one @local"
        )
    for name in _NOT_CARRIED:
        if any(scopes[host].raw.get(name) not in (None, "", "sudo") for host in hosts):
            logger.warning(f"{name} is not carried over; use ~/.ssh/config or pyinfra's own host data")

    members = {
        group: [hosts[host][0] for host in listed if host in hosts] for group, listed in groups.items()
    }
    return {group: names for group, names in members.items() if names} | {"all": list(hosts.values())}
