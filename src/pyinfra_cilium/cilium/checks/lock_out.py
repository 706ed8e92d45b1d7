"""Host policies that plainly shut out SSH or the API. A node that is cut off cannot be told to go back."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pyinfra_cilium.cilium.checks.config import Config, get_running_config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects.kinds import HOST_POLICY, OWNER
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import Finding, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.pruning import get_owner
from pyinfra_cilium.kube.selectors import matches_selector

_SSH = 22
_EVERYONE = {"all", "0.0.0.0/0"}
_CLUSTER = {"cluster", "health", "host", "ingress", "init", "kube-apiserver", "remote-node", "unmanaged"}


class _AccessPath(NamedTuple):
    name: str
    # One of these is enough.
    ports: set[int]
    is_from_outside: bool


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    live = {Ref.of(obj): obj for obj in observed.list_kind(HOST_POLICY)}
    policies = dict(live)
    if "cilium_manifests" in desired.manifests.by_setting:
        policies = {ref: obj for ref, obj in live.items() if get_owner(obj) != OWNER}
    policies |= {Ref.of(obj): obj for obj in desired.manifests.objects if obj["kind"] == HOST_POLICY}
    # We are in, so whatever seems to be shut already has a way around it that we cannot see.
    before = _shut(get_running_config(desired, observed), live.values(), observed)
    for what, nodes in _shut(Config(desired), policies.values(), observed).items():
        if newly := sorted(set(nodes) - set(before.get(what, ()))):
            yield Finding(
                "lock-out",
                f"the host firewall would shut out {what} on {format_truncated_list(newly)}; "
                f"let it in by the ingress of a {HOST_POLICY} with a nodeSelector",
            )


def _shut(config: Config, policies: Iterable[Json], observed: Observed) -> dict[str, list[str]]:
    """The nodes on which each of our ways in is closed."""
    mode = config.text("policyEnforcementMode")
    if not config.on("hostFirewall.enabled") or config.on("policyAuditMode") or mode == "never":
        return {}
    rules = [
        rule
        for policy in policies
        for rule in _list_maps([policy.get("spec"), *_list_maps(policy.get("specs"))])
        if isinstance(rule.get("nodeSelector"), dict)
    ]
    shut: dict[str, list[str]] = {}
    for node in observed.nodes:
        selecting = [rule for rule in rules if _selects(rule["nodeSelector"], node)]
        for way in _list_access_paths(node, observed):
            if not any(_admits_traffic(selecting, port, way, always=mode == "always") for port in way.ports):
                shut.setdefault(way.name, []).append(node.name)
    return shut


def _list_access_paths(node: Node, observed: Observed) -> Iterator[_AccessPath]:
    if observed.ssh_ports:
        # A port that we connect to may be forwarded to the usual one.
        name = f"SSH (port {format_truncated_list(map(str, sorted(observed.ssh_ports)))})"
        yield _AccessPath(name, {*observed.ssh_ports, _SSH}, is_from_outside=True)
    for endpoint in observed.api_endpoints if len(observed.nodes) > 1 else ():
        address, _, port = endpoint.rpartition(":")
        if address.strip("[]") in node.addresses:
            yield _AccessPath(f"the API (port {port})", {int(port)}, is_from_outside=False)


def _list_maps(value: Any) -> list[Json]:
    """These objects have not been validated yet. The server reports what has the wrong shape."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _selects(selector: Json, node: Node) -> bool:
    # Cilium's selectors may name a label with its source in front.
    labels = {source + key: value for source in ("", "k8s:", "any:") for key, value in node.labels.items()}
    try:
        return matches_selector(selector, labels)
    except (AttributeError, KeyError, TypeError):
        return False


def _admits_traffic(rules: list[Json], port: int, way: _AccessPath, *, always: bool) -> bool:
    """A rule's addresses are not judged, since we cannot know the one that the node sees of us."""
    allowing = [entry for rule in rules for entry in _list_maps(rule.get("ingress"))]
    if way.is_from_outside:
        allowing = [entry for entry in allowing if not _is_for_the_cluster(entry)]
    denying = [entry for rule in rules for entry in _list_maps(rule.get("ingressDeny"))]
    if any(_covers(entry, port) and _is_for_everyone(entry) for entry in denying):
        return False
    denies_by_default = always or any(
        (rule.get("ingress") or rule.get("ingressDeny"))
        and get_nested(rule, "enableDefaultDeny.ingress") is not False
        for rule in rules
    )
    return not denies_by_default or any(_covers(entry, port) for entry in allowing)


def _list_sources(entry: Json) -> dict[str, set[str]]:
    listed = {
        key: value for key, value in entry.items() if key.startswith("from") and isinstance(value, list)
    }
    return {key: set(map(str, value)) for key, value in listed.items()}


def _is_for_everyone(entry: Json) -> bool:
    sources = _list_sources(entry)
    return not sources or any(names & _EVERYONE for names in sources.values())


def _is_for_the_cluster(entry: Json) -> bool:
    sources = _list_sources(entry)
    has_only_members = sources.keys() <= {"fromEndpoints", "fromEntities", "fromNodes"}
    return bool(sources) and has_only_members and sources.get("fromEntities", set()) <= _CLUSTER


def _covers(entry: Json, port: int) -> bool:
    ports = [one for group in _list_maps(entry.get("toPorts")) for one in _list_maps(group.get("ports"))]
    if not ports:
        return bool(entry) and not entry.get("icmps")
    return any(one.get("protocol", "ANY") in ("TCP", "ANY") and _has_port(one, port) for one in ports)


def _has_port(one: Json, port: int) -> bool:
    first, last = str(one.get("port", 0)), str(one.get("endPort") or one.get("port", 0))
    return first == "0" or (first.isdecimal() and last.isdecimal() and int(first) <= port <= int(last))
