"""Whether the cluster that a host reaches is the one that the inventory means."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pyinfra.api import Host

from pyinfra_cilium.connection.discovery import ClusterConnection, HostDiscovery, get_machine_identifiers
from pyinfra_cilium.core.converters import is_unset
from pyinfra_cilium.core.findings import Finding, build_invalid, format_truncated_list
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.read import read_nodes

HostData = Mapping[Host, Mapping[str, Any]]
# The variables that choose a host's cluster.
_CHOOSING = ("cilium_cluster", "cilium_context", "cilium_kubeconfig")
_ONE_HOST = "pyinfra makes one host of them, so give each cluster an inventory file of its own"


def check_cluster_name(name: str, admin: ClusterConnection) -> Iterator[Finding]:
    if admin.recorded_name in ("", name):
        return
    called = f'calls it "{name}"' if name else "has no cilium_cluster"
    otherwise = (
        'cilium_allow=["cluster-name"] to rename it' if name else f'cilium_cluster="{admin.recorded_name}"'
    )
    kubeconfig = f"{admin.probe.kubeconfig} on {admin.shell.name}"
    yield Finding(
        "cluster-name",
        f'{kubeconfig} reaches the cluster "{admin.recorded_name}", '
        f"and the inventory {called}; correct cilium_kubeconfig or cilium_context, or set {otherwise}",
    )


def check_groups(host: Host) -> Iterator[Finding]:
    """A host that is in two groups has one set of data, and --limit does not choose between them."""
    inventory, groups = host.inventory, list(dict.fromkeys(host.groups))
    own = inventory.get_host_data(host.name)
    for variable in _CHOOSING:
        if variable in own or variable in inventory.get_override_data():
            continue
        by_value = {str(inventory.get_group_data(group).get(variable)): group for group in groups}
        if len(setting := [group for value, group in by_value.items() if not is_unset(value)]) > 1:
            message = (
                f"{host} is in the groups {format_truncated_list(setting)}, which differ in {variable}; "
                f"{_ONE_HOST}"
            )
            yield build_invalid("several-clusters", message)
    # Data that each group gave the host itself is merged before we see it. The --limit is all that shows it.
    alone_in = [group for group in groups if inventory.get_group(group) == [host]]
    # The inventory's file is a group of all its hosts.
    expected = 2 if len(inventory) == 1 else 1
    limited = host.state.limit_hosts is not None
    if host.name == "@local" and limited and len(alone_in) > expected and own.keys() & set(_CHOOSING):
        yield build_invalid(
            "several-clusters", f"--limit cannot choose among {format_truncated_list(alone_in)}: {_ONE_HOST}"
        )


def check_unconfirmed_hosts(
    hosts: HostData,
    discovery: HostDiscovery,
    api: Api,
    seen_before: Collection[Host],
    is_shared: Callable[[str], bool],
) -> Iterator[Finding]:
    """Settings come from all hosts, so one that cannot be shown to belong here must add none.

    `is_shared` says whether a variable holds for the whole cluster.
    """
    doubtful = [
        host
        for host in hosts
        if host not in discovery.connections
        # A host that was looked at and has no cluster yet is about to join this one.
        if (
            discovery.hosts[host].probe.sign_of_cluster
            if host in discovery.hosts
            else host not in seen_before
        )
    ]
    if not _list_added_settings(hosts, doubtful, is_shared):
        return
    known = {mark for node in read_nodes(api) for mark in get_machine_identifiers(node)}
    strangers = []
    for host in doubtful:
        names = {host.name, str(hosts[host].get("ssh_hostname", host.name))}
        marks = names | {name.partition(".")[0] for name in names}
        if not known & (
            marks | get_machine_identifiers(discovery.hosts[host].probe.state)
            if host in discovery.hosts
            else marks
        ):
            strangers.append(host)
    if additions := _list_added_settings(hosts, strangers, is_shared):
        variables = dict.fromkeys(name for names in additions.values() for name in names)
        yield Finding(
            "unconfirmed-host",
            f"{format_truncated_list(variables)} would come from "
            f"{format_truncated_list(map(str, additions))}, which this run cannot see to be "
            "in this cluster: no Node has that name or address. Run with those hosts, give them a "
            'cilium_cluster of their own, or set cilium_allow=["unconfirmed-host"]',
        )


def _list_added_settings(
    hosts: HostData, doubtful: list[Host], is_shared: Callable[[str], bool]
) -> dict[Host, list[str]]:
    """For each doubtful host, the variables of the cluster that no other host gives the same value."""
    trusted = [hosts[host] for host in hosts.keys() - set(doubtful)]
    found = {
        host: [
            name
            for name, value in hosts[host].items()
            if is_shared(str(name)) and not is_unset(value)
            if not any(data.get(name) == value for data in trusted)
        ]
        for host in doubtful
    }
    return {host: names for host, names in found.items() if names}


def check_cluster_exists(discovery: HostDiscovery, hidden: Collection[Host]) -> Iterator[Finding]:
    """No host reaches a cluster. Earlier operations may create it, unless something shows that it exists."""
    describe_unreachable = discovery.describe_unreachable(discovery.hosts)
    escape = 'If an earlier operation mends that, set cilium_allow=["no-cluster"]'
    signs = [(host.name, discovered.probe.sign_of_cluster) for host, discovered in discovery.hosts.items()]
    if sign := next((f"{name} has {path}" for name, path in signs if path), None):
        yield Finding("no-cluster", f"{describe_unreachable}. It exists, since {sign}. {escape}")
    elif hidden:
        why = f"It may exist on {format_truncated_list(map(str, hidden))}, unreachable or outside --limit"
        yield Finding("no-cluster", f"{describe_unreachable}. {why}. {escape}")
    else:
        yield Finding("no-cluster", f"{describe_unreachable}. An earlier operation may create it", "notice")
