"""Ansible's filters, tests and lookups. All but a few come from ansible-core, where that is installed."""

import base64
import importlib
import json
import os
import re
from collections.abc import Callable
from typing import Any

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.converters import to_plain_data
from pyinfra_cilium.core.findings import DeploymentError

# The modules of ansible.builtin, for each of the two kinds of plugin.
_MODULES = {"filter": ("core", "mathstuff", "urls", "urlsplit"), "test": ("core", "mathstuff")}


def _bracket_ipv6(host: Any) -> Any:
    return f"[{host}]" if re.fullmatch(r"[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", str(host)) else host


# These are so common in the two roles' inventories that they must work without Ansible, whose import is slow.
FILTERS: dict[str, Callable[..., Any]] = {
    "b64decode": lambda string, encoding="utf-8": base64.b64decode(str(string)).decode(encoding),
    "b64encode": lambda string, encoding="utf-8": base64.b64encode(str(string).encode(encoding)).decode(),
    "bool": lambda value: str(value).lower() in ("true", "yes", "on", "1"),
    "to_json": lambda value, **options: json.dumps(to_plain_data(value), **options),
    # This one belongs to ansible.utils, which ansible-core does not bring.
    "ipwrap": _bracket_ipv6,
}


def load_ansible_plugin(kind: str, name: str) -> Callable[..., Any] | None:
    """ansible-core's own `filter` or `test` of this name, if it has one."""
    for part in _MODULES[kind]:
        try:
            module = importlib.import_module(f"ansible.plugins.{kind}.{part}")
        except ImportError:
            raise DeploymentError(
                f"the {kind} {name} is not one of Jinja's; for Ansible's, pip install \".[ansible]\" in the "
                "checkout"
            ) from None
        plugins = module.FilterModule().filters() if kind == "filter" else module.TestModule().tests()
        if name in plugins:
            found: Callable[..., Any] = plugins[name]
            return found
    return None


def run_lookup(plugin: str, term: str, default: str = "") -> str:
    match plugin.removeprefix("ansible.builtin."):
        case "env":
            return os.environ.get(term, default)
        case "file":
            return yaml_loader.decode_text(yaml_loader.read_file(term), term).rstrip()
    raise DeploymentError(f"the lookup {plugin} is not available; env and file are")
