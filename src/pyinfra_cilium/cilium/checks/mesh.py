"""Clusters of one inventory that form a cluster mesh must be told apart."""

from collections.abc import Iterator, Mapping

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.values.derived import POOLS
from pyinfra_cilium.core.addresses import Network, is_overlapping, parse_networks, split_words
from pyinfra_cilium.core.findings import Finding, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested


def check(desired: Desired, others: Mapping[str, Desired]) -> Iterator[Finding]:
    """`others` are the inventory's other clusters, by their `cilium_cluster`."""
    own = Config(desired)
    for name, other in others.items():
        theirs = Config(other)
        if not _are_meshed(own, theirs):
            continue
        shared = [
            f"{variable} {own.text(path)}"
            for path, variable in (
                ("cluster.id", "cilium_cluster_id"),
                ("cluster.name", "cilium_cluster_name"),
            )
            if own.text(path) == theirs.text(path)
        ]
        shared += [
            f"the pod range {a}"
            for a in _list_pod_ranges(own)
            for b in _list_pod_ranges(theirs)
            if is_overlapping(a, b)
        ]
        if shared:
            yield Finding(
                "mesh",
                f'this cluster and "{name}" are meshed, and share {format_truncated_list(shared)}; give each '
                "its own",
            )


def _listed(config: Config) -> set[str]:
    """The chart takes the clusters to connect to as a list or as a map."""
    clusters = config.get("clustermesh.config.clusters") or ()
    if isinstance(clusters, dict):
        return set(clusters)
    return {str(get_nested(cluster, "name")) for cluster in clusters} if isinstance(clusters, list) else set()


def _are_meshed(one: Config, other: Config) -> bool:
    """An inventory may hold several meshes, so clusters that list their peers are taken at their word."""
    if _listed(one) or _listed(other):
        return other.text("cluster.name") in _listed(one) or one.text("cluster.name") in _listed(other)
    return one.on("clustermesh.useAPIServer") and other.on("clustermesh.useAPIServer")


def _list_pod_ranges(config: Config) -> list[Network]:
    if config.text("ipam.mode") != "cluster-pool":
        return []
    return parse_networks(
        word for family in config.families for word in split_words(config.get(POOLS[family]))
    )
