"""Ansible variables, resolved only when something asks for them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jinja2
from pyinfra.api.exceptions import InventoryError

from pyinfra_cilium.cilium.versions import CLI_VERSION
from pyinfra_cilium.core.findings import DeploymentError, PreflightError
from pyinfra_cilium.core.jinja import Broken, Missing, describe_template_error, evaluate_template
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.yaml_loader import Literal, Unreadable

OMIT = "__omit_place_holder__"
# What kubespray's download URLs refer to without defining it.
_ROLE_DEFAULTS = {
    "cilium_cli_version": CLI_VERSION,
    "github_url": "https://github.com",
    "image_arch": "{arch}",
    "omit": OMIT,
}
_NEED_INVENTORY = ("groups", "group_names", "hostvars", "inventory_dir", "inventory_hostname")


class InvalidInventoryError(PreflightError, InventoryError):
    """pyinfra prints its own errors without a traceback, even from an inventory file."""


class Scope(Mapping[str, Any]):
    """A host's variables. One that fails is an undefined value, which raises only where it is used."""

    def __init__(self, raw: Mapping[str, Any], decrypt: Callable[[str], str] | None = None) -> None:
        self.raw, self.decrypt = raw, decrypt
        self.resolved: Json = {}
        self.provided: Json = {}
        # Names that a template asked for: the user's own helpers are among them.
        self.referenced: set[str] = set()

    def provide(self, values: Json) -> None:
        """Add variables that are no templates and need no copying."""
        self.raw = {**self.raw, **dict.fromkeys(values)}
        self.resolved |= values
        self.provided = values

    def having(self, values: Json) -> "Scope":
        """The same host with further variables."""
        scope = Scope(self.raw, self.decrypt)
        scope.provide(self.provided | values)
        scope.referenced = self.referenced
        return scope

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)

    def __contains__(self, name: object) -> bool:
        return (
            name in self.raw
            or name in (*_ROLE_DEFAULTS, *_NEED_INVENTORY)
            or str(name).startswith("ansible_")
        )

    def __getitem__(self, name: str) -> Any:
        self.referenced.add(name)
        if name in self.raw:
            return self.value(name)
        if name in _NEED_INVENTORY:
            return Broken(f"{name} is known only to load_inventory")
        if re.match(r"ansible_(?!(ssh_|become|host$|user$|port$|password$))", name):
            return Broken(f"{name} is an Ansible fact, which is not gathered here; write the value itself")
        return _ROLE_DEFAULTS[name]

    def value(self, name: str) -> Any:
        if name not in self.resolved:
            self.resolved[name] = Broken(f"{name} refers to itself")
            try:
                self.resolved[name] = self._resolve(self.raw[name])
            except Exception as error:  # A template can raise anything.
                undefined = isinstance(error, jinja2.UndefinedError)
                self.resolved[name] = (
                    Missing(describe_template_error(error))
                    if undefined
                    else Broken(describe_template_error(error))
                )
        return self.resolved[name]

    def _resolve(self, raw: Any) -> Any:
        match raw:
            case Unreadable():
                raise DeploymentError(raw.reason)
            case Literal():
                return str(raw)
            case str() if "{{" in raw or "{%" in raw:
                return evaluate_template(raw, self)
            case list():
                return [item for item in map(self._resolve, raw) if item != OMIT]
            # These two are how ansible-inventory prints `!unsafe` and `!vault`.
            case {"__ansible_unsafe": text}:
                return text
            case {"__ansible_vault": text} if self.decrypt:
                return self.decrypt(text)
            case dict():
                items = ((self._resolve(key), self._resolve(value)) for key, value in raw.items())
                return {key: value for key, value in items if value != OMIT}
        return raw
