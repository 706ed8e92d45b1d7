"""k3s's options, which it takes as flags, as keys of config.yaml, or from its environment."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pyinfra_cilium.core import converters
from pyinfra_cilium.core.arguments import parse_arguments
from pyinfra_cilium.core.masking import HIDDEN, mask_secrets
from pyinfra_cilium.core.nested_dict import Json

CONFIG = "/etc/rancher/k3s/config.yaml"
_SHORT = {
    "c": "config",
    "d": "data-dir",
    "i": "node-ip",
    "l": "log",
    "o": "write-kubeconfig",
    "s": "server",
    "t": "token",
}
_ENVIRONMENT = {"K3S_URL": "server", "K3S_CONFIG_FILE": "config"} | {
    "K3S_" + key.upper().replace("-", "_"): key
    for key in (
        "agent-token",
        "cluster-init",
        "data-dir",
        "datastore-endpoint",
        "node-name",
        "token",
        "token-file",
    )
}
_ADDITIVE = re.compile(r"disable|tls-san|node-label|node-taint|.*-arg")
_COMMA_SEPARATED = re.compile(r"disable|tls-san|.*-(cidr|ip|dns)")
_PRIVATE = re.compile(r".*(token|secret-key)|vpn-auth|datastore-endpoint")


def list_values(options: Mapping[str, Any], key: str) -> list[str]:
    """An option's values as k3s sees them, however they were written. Empty where it is not set."""
    value = options.get(key)
    if value is None:
        return []
    parts = value if isinstance(value, list) else [value]
    texts = [part if isinstance(part, str) else json.dumps(part) for part in parts]
    if _COMMA_SEPARATED.fullmatch(key):
        return [piece.strip() for text in texts for piece in text.split(",") if piece.strip()]
    return texts


def get_last_value(options: Mapping[str, Any], key: str, default: str = "") -> str:
    return (list_values(options, key) or [default])[-1]


def is_on(options: Mapping[str, Any], key: str) -> bool:
    return get_last_value(options, key).lower() in ("true", "1")


def is_additive(key: str) -> bool:
    return bool(_ADDITIVE.fullmatch(key))


def normalize_options(options: Mapping[str, Any]) -> dict[str, list[str]]:
    """Equal for two ways of writing the same options."""
    return {key: found for key in options if (found := list_values(options, key))}


def combine_options(*layers: Mapping[str, Any]) -> Json:
    """Later layers win, but add to lists such as `disable`, as flags do over the file."""
    options: Json = {}
    for layer in layers:
        for key, value in layer.items():
            if is_additive(key):
                value = list(dict.fromkeys([*list_values(options, key), *list_values(layer, key)]))
            options[key] = value
    return {key: value for key, value in options.items() if value not in (None, [])}


def merge_drop_ins(options: Json, drop_ins: Iterable[Json]) -> Json:
    """A file of config.yaml.d replaces a key, unless it writes `key+`."""
    options = dict(options)
    for drop_in in drop_ins:
        for key, value in drop_in.items():
            name = key.removesuffix("+")
            options[name] = (
                value if name == key else list_values(options, name) + list_values({name: value}, name)
            )
    return options


def parse_flags(words: list[str]) -> Json:
    """Raises ValueError, without quoting what may be a secret."""
    found: dict[str, list[Any]] = {}
    position = 0
    for argument in parse_arguments(words):
        position += len(argument.words)
        if not re.fullmatch(r"[a-z][a-z0-9-]*", argument.name):
            raise ValueError(f"has a word, number {position}, that is neither a --flag nor a flag's value")
        value = {None: True, "true": True, "false": False}.get(argument.value, argument.value)
        found.setdefault(_SHORT.get(argument.name, argument.name), []).append(value)
    return {key: values if len(values) > 1 else values[0] for key, values in found.items()}


def parse_environment(environment: Mapping[str, str]) -> Json:
    return {key: environment[name] for name, key in _ENVIRONMENT.items() if environment.get(name)}


def format_flags(value: Any) -> Json:
    # A line that was copied from a unit or a shell may end in a backslash.
    return parse_flags(
        converters.parse_argument_list(re.sub(r"\\\r?\n", " ", value) if isinstance(value, str) else value)
    )


def parse_config(value: Any) -> Json:
    options = {key.lstrip("-"): item for key, item in converters.parse_mapping(value).items()}
    for key, item in options.items():
        # k3s only logs a key that it does not know.
        if not re.fullmatch(r"[a-z][a-z0-9-]*", key):
            raise ValueError(f"has the key {key}; keys are k3s's flags, in lower case with hyphens")
        if any(isinstance(part, dict | list) for part in converters.parse_list(item)):
            raise ValueError(f'must give {key} one value or a list, as in ["name=value"]')
    return options


def mask_options(options: Mapping[str, Any]) -> Json:
    return {
        key: HIDDEN if _PRIVATE.fullmatch(key) else mask_secrets(value, key) for key, value in options.items()
    }
