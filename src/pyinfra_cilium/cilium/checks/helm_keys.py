"""Helm accepts any key and ignores those that the chart does not read. This does not."""

from collections.abc import Iterator, Mapping
from difflib import ndiff
from typing import Any

from pyinfra_cilium.cilium.chart import Chart, find_key_by_option_name, get_agent_option, get_helm_key
from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.checks.misplaced import check_misplaced_sources
from pyinfra_cilium.cilium.checks.removed import removed_key
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.values.written import find_origin, get_source
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import KeyPath, build_nested, iter_leaves
from pyinfra_cilium.core.spelling import find_closest, find_respelling

TYPE_NAMES = {
    "a": "a list",
    "b": "true or false",
    "i": "a whole number",
    "n": "a number",
    "o": "a map",
    "s": "a string",
}
# The schema types that each Python type satisfies.
SATISFIES = {bool: "b", int: "in", float: "n", str: "s", list: "a", tuple: "a", dict: "o"}
# Keys whose correction moves traffic, and what happens while they are ignored.
DATAPATH = {"routingMode": "the cluster tunnels", "tunnelProtocol": "the cluster uses vxlan"}


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    misplaced = check_misplaced_sources(desired)
    yield from misplaced.values()
    # The other keys of such a file belong to something else, and naming them would mislead.
    values = {
        key: value
        for key, value in desired.values.items()
        if key in config.chart.keys or find_origin(desired.settings, (key,)) not in misplaced
    }
    yield from _walk_values(desired, config, values, ())
    yield from _check_extra_config(desired, config.chart)
    for option in config.options:
        path = get_helm_key(option)
        if path and path in config.chart.keys and get_agent_option(path) == option:
            yield build_notice(
                "agent-option",
                f"{option} bypasses the chart, as an extra argument or config key; "
                f"set the Helm key {path}, which the rest of the chart follows too",
            )


def _walk_values(
    desired: Desired, config: Config, tree: Mapping[str, Any], above: KeyPath
) -> Iterator[Finding]:
    for name, value in tree.items():
        path = (*above, str(name))
        dotted, where = ".".join(path), get_source(desired.settings, path)
        key = None if "." in path[-1] else config.chart.keys.get(dotted)
        if removed := removed_key(config, dotted, value, where):
            yield removed
        elif not key:
            yield _check_unknown_key(config, path, value, where)
        elif value is not None and key.types and not _fits_type(value, key.types):
            wanted = " or ".join(TYPE_NAMES[letter] for letter in key.types)
            yield Finding(
                "value-type", f"{where}: the chart needs {wanted}{_build_type_hint(value, key.types)}"
            )
        elif isinstance(value, Mapping) and dotted in config.chart.children:
            yield from _walk_values(desired, config, value, path)


def _fits_type(value: Any, types: str) -> bool:
    whole = isinstance(value, float) and value.is_integer()
    return any(letter in types for letter in SATISFIES.get(int if whole else type(value), types))


def _build_type_hint(value: Any, types: str) -> str:
    """How to mend it. The value itself may be a secret, and is never shown."""
    braces = (isinstance(value, Mapping) and not any(value.values())) or str(value).startswith("{")
    if "a" in types and value and braces:
        return "; {a,b} is the syntax of --set: write [a, b]"
    if isinstance(value, str) and "b" in types:
        return ", without quotes: any string counts as true"
    if isinstance(value, str) and value.replace(".", "", 1).isdecimal() and {"i", "n"} & set(types):
        return ", without quotes"
    return "; put it in quotes" if "s" in types and isinstance(value, int | float) else ""


def _check_unknown_key(config: Config, path: KeyPath, value: Any, where: str) -> Finding:
    chart, parent, name, dotted = config.chart, ".".join(path[:-1]), path[-1], ".".join(path)
    if dotted not in chart.keys and (later := chart.later(dotted)):
        return build_notice("ignored-value", f"{where}: ignored; the chart reads it from {later.first_chart}")
    right = _correct_path(chart, path[:-1], name.split(".")[:8])
    if not parent and "-" in name and (helm_key := get_helm_key(name)) is not None:
        right = tuple(helm_key.split(".")) if helm_key in chart.keys else ()
        if not right:
            message = f"{where}: an agent option; put it in cilium_config_extra_vars"
            return Finding("unknown-value", message, subject=dotted)
    # enableBPFMasquerade resembles enableIPv4Masquerade, and means the option enable-bpf-masquerade.
    by_option = None if parent or "-" in name or "." in name else find_key_by_option_name(name)
    if not right or by_option not in (None, "", ".".join(right)):
        elsewhere = [key for key in chart.keys if key.startswith(parent) and key.endswith(f".{name}")]
        near = find_closest(name, chart.children.get(parent, []), likeness=0.82)
        guess = by_option or near or (elsewhere[0] if len(elsewhere) == 1 else None)
        hint = f'; did you mean "{guess}"?' if guess else ""
        reader = f"chart {config.version} does not read" if chart.exact else "no chart that we know reads"
        return build_notice("ignored-value", f"{where}: {reader} it{hint}")

    keys = right[len(path) - 1 :]
    cause = "Helm does not split a key at its dots" if "." in name else f'the chart reads "{".".join(keys)}"'
    message = f"{where}: {cause}" + (
        f"; write {build_nested(keys, '...')}".replace("'", "") if keys[1:] else ""
    )
    intended = {".".join(map(str, key)): leaf for key, leaf in iter_leaves(build_nested(right, value))}
    differing = [key for key, leaf in intended.items() if leaf not in (None, {}, config.get(key))]
    if all(map(config.is_under_disabled_feature, differing)):
        return build_notice("ignored-value", f"{message}; correcting it would change nothing")
    if effect := DATAPATH.get(right[0]):
        message += f"; as written it is ignored, so {effect}, and correcting it changes the datapath"
    return Finding("unknown-value", message, subject=dotted)


def _correct_path(chart: Chart, path: KeyPath, names: list[str]) -> KeyPath:
    """Append the chart's spelling of each of `names` to `path`. Empty if one resembles no key."""
    for name in names:
        # Below a key without children, any name is valid.
        siblings = chart.children.get(".".join(path), [name])
        right = name if name in siblings else find_respelling(name, siblings)
        near = right or find_closest(name, siblings, likeness=0.82)
        if not near or not (right or chart.exact or is_misspelling(name, near)):
            return ()
        path = (*path, near)
    return path


def is_misspelling(name: str, similar_key: str) -> bool:
    """Tell a typo from a new key of a chart that the table lacks.

    A new key that resembles an old one differs by a word, or by a digit as in IPv4 and IPv6.
    """
    differences = [line[-1] for line in ndiff(name, similar_key) if line[0] in "+-"]
    return len(differences) <= 2 and not any(map(str.isdigit, differences))


def _check_extra_config(desired: Desired, chart: Chart) -> Iterator[Finding]:
    """These go into cilium-config as they are, where the agent ignores what it does not know."""
    extra = desired.values.get("extraConfig")
    if not extra or not isinstance(extra, Mapping):
        return
    helm_keys = {path.lower(): path for path in chart.keys}
    for name, value in extra.items():
        # The agent reads its options in any case, so `MTU` works. Few options have no dash.
        lower = str(name).lower()
        is_helm_key = lower in helm_keys and (get_helm_key(lower) is None or isinstance(value, Mapping))
        if is_helm_key:
            yield Finding(
                "unknown-value",
                f"cilium_config_extra_vars.{name}: a Helm key, which the agent ignores; "
                f"put {helm_keys[lower]} in cilium_extra_values",
                subject=("extraConfig", name),
            )
        elif not isinstance(value, str | None):
            yield Finding("value-type", f"extraConfig.{name}: a ConfigMap holds strings; put it in quotes")
