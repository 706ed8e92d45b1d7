"""The hosts of a cluster, with the data that a job reads."""

from collections.abc import Callable, Mapping
from typing import Any

from pyinfra.api import Host, State

from pyinfra_cilium.adapter.contexts import add_context_settings
from pyinfra_cilium.core.names import convert_keywords, override_data
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.host.settings import HostSettings, get_cluster_name

# It turns a host's own data into what a job reads, by laying the call's keywords over it.
Overlay = Callable[[Mapping[str, Any]], Json]


def build_run_overlay(keywords: Mapping[str, Any]) -> Overlay:
    """For a job that takes only these settings and the host's. Raises Refusal for another keyword."""
    winners = convert_keywords(keywords, RunSettings, HostSettings)
    return lambda data: override_data(data, winners, RunSettings, HostSettings)


def get_host_data(host: Host, overlay: Overlay) -> Json:
    return add_context_settings(overlay(host.data.dict())) | {"group_names": list(host.groups)}


def list_cluster_hosts(caller: Host, overlay: Overlay) -> dict[Host, Json]:
    """The caller's cluster with each host's data, in inventory order, whatever --limit or an outage hides."""
    everyone = {host: get_host_data(host, overlay) for host in caller.inventory}
    return {
        host: data
        for host, data in everyone.items()
        if get_cluster_name(data) == get_cluster_name(everyone[caller])
    }


def list_unreachable_clusters(state: State) -> list[Host]:
    """Return one host of each cluster in this run to which pyinfra has no connection at all."""
    clusters: dict[str, list[Host]] = {}
    for host in filter(state.is_host_in_limit, state.inventory):
        clusters.setdefault(get_cluster_name(host.data.dict()), []).append(host)
    return [hosts[0] for hosts in clusters.values() if not any(host.connected for host in hosts)]
