"""From Ansible's variables to pyinfra host data."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from pyinfra_cilium.ansible.scope import OMIT, InvalidInventoryError, Scope
from pyinfra_cilium.cilium.settings.load import is_setting, looks_like_setting, with_data
from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json

# Cilium finds the default route's link by itself, so that fact needs no gathering.
_DEFAULT_LINK = {
    family: {"interface": "auto", "alias": "auto"} for family in ("default_ipv4", "default_ipv6")
}
_LINK_FACTS = {"ansible_facts": _DEFAULT_LINK} | {
    f"ansible_{name}": fact for name, fact in _DEFAULT_LINK.items()
}
# The variables of the k3s and Istio deploys. One that cannot be resolved stops only the deploy that reads it.
_OTHER_DEPLOYS = re.compile(r"(k3s|kube_vip|istio)_\w+|extra_(server|agent)_args|group_name_master")


def _list_other_deploy_settings(scope: Scope, extra: Mapping[str, Any]) -> Json:
    names = [name for name in scope if _OTHER_DEPLOYS.fullmatch(name) and name not in extra]
    if not names:
        return {}
    scope = scope.having(_LINK_FACTS)
    # The k3s deploy takes a link's name for its address, so that fact needs no gathering either.
    links = [scope.value(name) for name in ("cilium_iface", "flannel_iface") if name in scope.raw]
    addresses = {link: {"ipv4": {"address": link}} for link in links if isinstance(link, str)}
    scope = scope.having({"ansible_facts": _DEFAULT_LINK | addresses})
    values = {name: scope.value(name) for name in names}
    return {
        name: yaml_loader.Unreadable(value._undefined_message)
        if isinstance(value, jinja2.Undefined)
        else value
        for name, value in values.items()
        if isinstance(value, jinja2.Undefined) or value != OMIT
    }


def build_host_data(
    scope: Scope, extra: Mapping[str, Any], also: Collection[str] = ()
) -> tuple[Json, list[Finding]]:
    """The variables that we use, resolved, with `extra` on top. Nothing else is evaluated."""
    data, problems = _list_other_deploy_settings(scope, extra), []
    for name in scope:
        if name not in extra and (is_setting(name) or name in also):
            value = (scope.having(_LINK_FACTS) if name == "cilium_iface" else scope).value(name)
            if isinstance(value, jinja2.Undefined):
                problems.append(build_invalid("variable", f"{name}: {value._undefined_message}"))
            elif value != OMIT:
                data[name] = value
    # Kept by name alone, so that the run can say that they are misspelt or have no effect.
    strays = [name for name in scope if looks_like_setting(name) and not is_setting(name)]
    data |= {name: "(not evaluated)" for name in strays if name not in scope.referenced}
    return with_data(data, extra), problems


def list_variable_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    # Ansible's rule for a folder such as group_vars/all/.
    for entry in sorted(path.iterdir()):
        hidden = entry.name.startswith(".") or entry.name.endswith("~")
        if not hidden and entry.suffix in ("", ".yml", ".yaml", ".json"):
            yield from list_variable_files(entry)


def read_variables(path: Path) -> Json:
    text = yaml_loader.decode_text(yaml_loader.read_file(path), str(path))
    if text.startswith("$ANSIBLE_VAULT"):
        raise PreflightError(
            build_invalid(
                "file", f"{path}: is encrypted by Ansible Vault, which only load_inventory can open"
            )
        )
    match yaml_loader.parse_documents(text, str(path), ansible=True):
        case []:
            return {}
        case [dict() as variables]:
            return variables
        case [yaml_loader.Unreadable(reason)]:
            raise PreflightError(build_invalid("file", reason))
    raise PreflightError(
        build_invalid("file", f"{path}: must be one YAML map of variables, as in `name: value`")
    )


def load_vars(*paths: str | Path, **extra: Any) -> Json:
    """Host data from Ansible group_vars files or folders. A later file wins, and `extra` beats them all."""
    raw: Json = {}
    problems: list[Finding] = []
    for file in (file for path in paths for file in list_variable_files(Path(path).expanduser())):
        try:
            raw |= read_variables(file)
        except PreflightError as refusal:
            problems += refusal.problems
    if not problems:
        data, problems = build_host_data(Scope(raw | extra), extra)
    if problems:
        raise InvalidInventoryError(*problems)
    return data
