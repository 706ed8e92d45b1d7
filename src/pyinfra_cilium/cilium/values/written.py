"""The Helm values that the inventory sets itself, and the variable or file that sets each."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.derived import POOLS
from pyinfra_cilium.core.addresses import split_endpoint
from pyinfra_cilium.core.arguments import parse_arguments
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.nested_dict import Json, KeyPath, build_nested, get_nested, iter_leaves, merge_trees

EXTRA_VALUES = "cilium_extra_values"
# These describe the cluster, and are only a default for Cilium's pool.
_POD_SUBNETS = {"kube_pods_subnet": POOLS[4], "kube_pods_subnet_ipv6": POOLS[6]}
# The Helm keys that these variables set besides, or in place of, their own.
_INDIRECT_PATHS = {"cilium_api_endpoint": ("k8sServiceHost",), "cilium_tunnel_mode": ("routingMode",)}


def _format_config_value(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


# Attributes whose value is not the chart's as it stands. None leaves the key out.
_TRANSLATED: dict[str, Callable[[Any], Any]] = {
    "tunnel_mode": lambda mode: None if mode == "disabled" else mode,
    "iface": lambda links: None if links == "auto" else links,
    "enable_portmap": lambda on: "portmap" if on else None,
    "config_extra_vars": lambda config: {key: _format_config_value(value) for key, value in config.items()},
}


def _join_arguments(first: list[str], second: list[str]) -> list[str]:
    """Both lists, without the flags of the second that the first has with the same value."""
    known = {(argument.flag, argument.value) for argument in parse_arguments(first)}
    added = (argument for argument in parse_arguments(second) if (argument.flag, argument.value) not in known)
    return first + [word for argument in added for word in argument.words]


def _by_path(settings: Settings) -> dict[str, tuple[str, Any]]:
    """For each Helm path that a named setting or the profile fills: the attribute, and the value."""
    found: dict[str, tuple[str, Any]] = {}
    for attribute, path in _POD_SUBNETS.items():
        if subnet := getattr(settings, attribute):
            found[path] = attribute, [subnet]
    if settings.api_endpoint:
        host, port = split_endpoint(settings.api_endpoint)
        found |= {"k8sServiceHost": ("api_endpoint", host), "k8sServicePort": ("api_endpoint", str(port))}
    if "tunnel_mode" in settings.stated:
        found["routingMode"] = "tunnel_mode", "native" if settings.tunnel_mode == "disabled" else "tunnel"
    for attribute, variable in Settings.by_attribute.items():
        value = getattr(settings, attribute)
        if value is not None and attribute in _TRANSLATED:
            value = _TRANSLATED[attribute](value)
        if value is None:
            continue
        for path in variable.helm:
            if attribute.endswith("_custom_args") and path in found:
                value = _join_arguments(found[path][1], value)
            found[path] = attribute, value
    return found


def _stated_by_path(settings: Settings) -> dict[str, tuple[str, Any]]:
    return {path: entry for path, entry in _by_path(settings).items() if entry[0] in settings.stated}


def build_named_values(settings: Settings) -> Json:
    """The named settings, with the profile's defaults for those that are unset."""
    return merge_trees(*(build_nested(path, value) for path, (_, value) in _by_path(settings).items()))


def build_explicit_values(settings: Settings) -> Json:
    named = (build_nested(path, value) for path, (_, value) in _stated_by_path(settings).items())
    return merge_trees(*named, *list_raw_layers(settings).values())


def list_raw_layers(settings: Settings) -> dict[str, Json]:
    """The user's own Helm values by their source, the lowest first."""
    return {**settings.file_values, EXTRA_VALUES: settings.extra_values}


def find_origin(settings: Settings, path: KeyPath) -> str | None:
    """The user's own Helm values that decide a key: `cilium_extra_values`, or the path of a file."""
    for source, values in reversed(list_raw_layers(settings).items()):
        for depth, key in enumerate(path):
            holder = get_nested(values, path[:depth])
            if not isinstance(holder, Mapping) or key not in holder:
                break
            # A null or a scalar on the way down removes all that is below it.
            if depth == len(path) - 1 or not isinstance(holder[key], Mapping):
                return source
    return None


def get_source(settings: Settings, path: KeyPath) -> str:
    """A Helm key as the user wrote it: under its file or `cilium_extra_values`, or as its variable."""
    dotted, source = ".".join(map(str, path)), find_origin(settings, path)
    if source:
        return f"{source}.{dotted}" if source == EXTRA_VALUES else f"{source}: {dotted}"
    attribute, _ = _stated_by_path(settings).get(dotted, ("", None))
    return settings.written_as.get(attribute, dotted)


def describe_assignment(path: str, value: Any) -> str:
    """The inventory's line that gives a Helm key this value."""
    names = (variable.name for variable in Settings.by_attribute.values() if variable.helm == (path,))
    name = next(names, None) if value != "" else None
    return f"{name}={value!r}" if name else f"{EXTRA_VALUES}={build_nested(path, value)}"


def check_overruled_settings(settings: Settings) -> Iterator[Finding]:
    """Named settings that lose to raw Helm values. kubespray's users expect that of the extra values."""
    raw = merge_trees(*list_raw_layers(settings).values())
    for dotted, (attribute, named) in _stated_by_path(settings).items():
        name = settings.written_as.get(attribute, attribute)
        if attribute in _POD_SUBNETS or name in Settings.by_attribute[attribute].fallbacks:
            continue
        for path, value in iter_leaves(build_nested(dotted, named)):
            source = find_origin(settings, path)
            if source and value not in ("", [], {}) and not _is_same(value, get_nested(raw, path)):
                yield Finding(
                    "overruled-setting",
                    f"{get_source(settings, path)} overrules {name}; keep one of them",
                    "notice" if source == EXTRA_VALUES else "problem",
                )


def _is_same(one: Any, other: Any) -> bool:
    """The chart takes `true` and `"true"` alike, and a list of words as it does one text."""
    texts = (" ".join(map(str, value)) if isinstance(value, list) else str(value) for value in (one, other))
    return one == other or len({text.lower() for text in texts}) == 1


def add_variable_names(settings: Settings, findings: Iterable[Finding]) -> list[Finding]:
    """Where a finding names a Helm key that a named setting has filled, put that variable in front of it."""
    names = {
        path: settings.written_as[attribute]
        for path, (attribute, _) in _stated_by_path(settings).items()
        if attribute in settings.written_as and not find_origin(settings, tuple(path.split(".")))
    }

    def renamed(message: str) -> str:
        for path, name in names.items():
            if name not in message:
                alone = rf"""(?<![\w.'"-]){re.escape(path)}(?![\w'"-]|\.\w)"""
                message = re.sub(alone, f"{name} ({path})", message, count=1)
        return message

    # That notice tells the user to write the Helm key itself.
    return [
        f
        if f.id == "agent-option"
        else replace(f, message=renamed(f.message) + _explain_precedence(settings, f))
        for f in findings
    ]


def _explain_precedence(settings: Settings, finding: Finding) -> str:
    """Advice to set a variable has no effect while raw Helm values overrule it, so name those values."""
    # A name alone in parentheses is an alias of the preceding key, and not advice.
    advised = re.findall(r"(cilium_\w+)\b(?!\))(?:: (\w+))?", finding.message)
    raw = merge_trees(*list_raw_layers(settings).values())
    return "".join(
        f"; {path} in {source} overrules {name}, so edit it there"
        for name, value in dict(advised if finding.level != "notice" else ()).items()
        for path in _get_helm_paths(name)
        if (source := find_origin(settings, tuple(path.split("."))))
        and not _is_same(value, get_nested(raw, path))
    )


def _get_helm_paths(name: str) -> tuple[str, ...]:
    """Return the Helm keys that the variable `name` sets."""
    variable = Settings.by_name.get(name)
    return _INDIRECT_PATHS.get(name) or (variable.helm if variable else ())


def mark_derived_values(derived: Json, findings: Iterable[Finding]) -> list[Finding]:
    """Append the derived values that an error mentions, by Helm key or by variable, to its message."""
    values = {".".join(path): value for path, value in iter_leaves(derived) if value != ""}

    def mark(finding: Finding) -> Finding:
        tokens = {token.rstrip(".") for token in re.findall(r"[\w.]+", finding.message)}
        paths = tokens.union(*map(_get_helm_paths, tokens))
        mentioned = [f"{path}={json.dumps(value)}" for path, value in values.items() if path in paths]
        suffix = f" (derived, not set in the inventory: {', '.join(mentioned)})" if mentioned else ""
        return replace(finding, message=finding.message + suffix)

    return [finding if finding.level == "notice" else mark(finding) for finding in findings]
