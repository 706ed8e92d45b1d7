"""Build the table of Helm keys that the checks use, from a directory of `cilium-X.Y.Z.tgz` charts.

The charts' schemas accept typos and leave out valid keys, so keys come from values.yaml and the
templates, and only their types from the schema. `cilium/chart.py` describes the output.
"""

import json
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from packaging.version import Version

from pyinfra_cilium.cilium.chart import DIGEST_KEYS, DIGEST_LENGTH
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.helm.chart_file import find_archives

ACTION = re.compile(r"\{\{-?\s*(.*?)\s*-?\}\}", re.DOTALL)
REFERENCE = r"(?<![\w)\"])(?:\$\w*(?:\.\w+)*|(?:\.\w+)+|\.)"
LOOKUP = re.compile(rf'\b(?:hasKey|get|index) +({REFERENCE})((?: +"\w+")+)')
DIG = re.compile(rf'\bdig((?: +"\w+")+) +(?:""|\(list\)|false) +({REFERENCE})')
# An assignment that keeps the value as it is, unlike `$cert := genSignedCert .Values.name`.
ALIAS = re.compile(r" *\(?(?:coalesce )?[.$]")
# A range over a tuple of maps does not read their keys.
TAKES_WHOLE = re.compile(r"\b(?:toYaml|toJson|range(?!.*\b(?:tuple|list) ))\b")
OPTION = re.compile(r"^ *([a-z][a-z0-9-]*):(.*)$", re.MULTILINE)
# Options whose Helm key the templates do not show plainly, because a variable or a condition stands between.
HELM_KEYS = {
    "cni-chaining-mode": "cni.chainingMode",
    "enable-bgp-control-plane": "bgpControlPlane.enabled",
    "enable-egress-gateway": "egressGateway.enabled",
    "enable-ip-masq-agent": "ipMasqAgent.enabled",
    "ipam": "ipam.mode",
    "kube-proxy-replacement": "kubeProxyReplacement",
    "routing-mode": "routingMode",
}


def resolve(reference: str, dot: str | None, variables: dict[str, str | None]) -> str | None:
    """A template's `.a.b` or `$x.a` as a path from the root, such as `.Values.a`."""
    name, _, rest = reference.partition(".")
    base = variables.get(name) if name else dot
    if rest.partition(".")[0] == "Values":
        base = ""
    return None if base is None else f"{base}.{rest}".rstrip(".")


def template_reads(text: str) -> Iterator[tuple[str, bool]]:
    """Each key that a template reads, and whether it takes all that is below the key."""
    dots: list[str | None] = [None]
    variables: dict[str, str | None] = {}
    for action in ACTION.findall(text):
        if action.startswith("/*"):
            continue
        assigned = re.match(r"(\$\w+) *:?=", action)
        code = re.sub(r'"(?:\\.|[^"\\])*"', '""', action[assigned.end() if assigned else 0 :])
        lookups = LOOKUP.findall(action) + [(base, keys) for keys, base in DIG.findall(action)]
        references = re.findall(REFERENCE, code)
        references += [".".join([base.rstrip("."), *re.findall(r"\w+", keys)]) for base, keys in lookups]
        paths = [resolve(reference, dots[-1], variables) for reference in references]
        for path in paths:
            if path and path.startswith(".Values.") and "AsMap" not in path:
                yield path.removeprefix(".Values."), bool(TAKES_WHOLE.search(code))
        first = next(iter(paths), None)
        keyword = action.partition(" ")[0]
        if assigned:
            variables[assigned[1]] = first if ALIAS.match(code) else None
        elif keyword == "end":
            dots.pop()
        elif keyword in ("if", "with", "range", "define"):
            dots.append({"if": dots[-1], "with": first}.get(keyword))


def value_keys(values: dict[str, Any], schema: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Each key of values.yaml with its types, by their first letters, and a default worth keeping."""
    for key, value in values.items():
        path, rules = above + key, schema.get("properties", {}).get(key, {})
        types = rules.get("type", [])
        letters = sorted(name[0] for name in ([types] if isinstance(types, str) else types) if name != "null")
        # Long defaults are scripts and digests, which no check needs; image tags change with every patch.
        kept = not isinstance(value, dict) and len(json.dumps(value)) <= 24 and ".image." not in f".{path}"
        yield path, ("".join(letters), value if kept else None)
        if isinstance(value, dict):
            yield from value_keys(value, rules, f"{path}.")


def read_chart(archive: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A chart's keys as `path: [types, default]`, and its cilium-config keys with the Helm key of each."""
    with tarfile.open(archive) as tar:
        files = {m.name.partition("/")[2]: f.read() for m in tar if (f := tar.extractfile(m))}
    values = yaml.load(files["values.yaml"], yaml.CSafeLoader)
    keys = dict(value_keys(values, json.loads(files["values.schema.json"])))
    whole = set()
    for name, content in files.items():
        # validate.yaml names the removed keys, only to refuse them.
        if name.startswith(("templates/", "files/")) and not name.endswith(("validate.yaml", ".json")):
            for path, takes_whole in template_reads(content.decode()):
                for above in ancestors(path):
                    keys.setdefault(above, ("o", None))
                keys.setdefault(path, ("", None))
                whole |= {path} if takes_whole else set()
    # What the chart takes whole is free-form, so its default's keys say nothing of what is valid.
    keys = {path: facts for path, facts in keys.items() if whole.isdisjoint(ancestors(path))}

    config = files["templates/cilium-configmap.yaml"].decode().partition("\ndata:")[2].partition("\n---")[0]
    options: dict[str, str] = {}
    for option, value in OPTION.findall(config):
        sources = set(re.findall(r"\.Values\.([\w.]+)", value))
        options[option] = sources.pop() if len(sources) == 1 else options.get(option, "")
    return keys, options


def image_digests(archive: Path) -> list[str]:
    """The start of the digest of each image that is released with this version of Cilium."""
    with tarfile.open(archive) as tar:
        values = yaml.load(tar.extractfile("cilium/values.yaml") or b"", yaml.CSafeLoader)
    digests = (get_nested(values, f"{image}.{key}", "") for image, key in DIGEST_KEYS.items())
    return [digest.removeprefix("sha256:")[:DIGEST_LENGTH] for digest in digests if digest]


def ancestors(path: str) -> list[str]:
    return [path[:at] for at, letter in enumerate(path) if letter == "."]


def build(directory: Path) -> dict[str, Any]:
    archives = find_archives(directory)
    versions = sorted(archives, key=Version)
    charts = [read_chart(archives[version]) for version in versions]
    spans: dict[str, list[Any]] = {}
    for path in sorted({path for keys, _ in charts for path in keys}):
        for facts, run in groupby(enumerate(keys.get(path) for keys, _ in charts), lambda pair: pair[1]):
            if facts:
                positions = [position for position, _ in run]
                spans.setdefault(path, []).append([positions[0], positions[-1], *facts])
    options = {option: path for _, found in charts for option, path in found.items()}
    # Several options may use one key, as a port is used in two addresses. Then none of them stands for it.
    uses = Counter(options.values())
    options = {option: path if uses[path] == 1 else "" for option, path in options.items()} | HELM_KEYS
    digests = [image_digests(archives[version]) for version in versions]
    return {"charts": versions, "options": dict(sorted(options.items())), "digests": digests, "keys": spans}


def format_table(table: dict[str, Any]) -> str:
    """One key a line, so that a new chart is a diff that can be read."""
    return json.dumps(table, separators=(",", ":")).replace(']],"', ']],\n"') + "\n"
