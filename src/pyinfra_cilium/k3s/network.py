"""What the Cilium settings mean for k3s: the ranges, and the components that Cilium replaces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_network

from pyinfra_cilium.cilium.checks.target import select_target_version
from pyinfra_cilium.cilium.inspection.distributions import DEFAULT_RANGES
from pyinfra_cilium.cilium.objects.assemble import build_manifests
from pyinfra_cilium.cilium.objects.kinds import POOL
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.derived import POOLS, is_on
from pyinfra_cilium.cilium.values.layers import build_helm_values
from pyinfra_cilium.cilium.values.pod_ranges import NODE_MASKS, choose_pod_range
from pyinfra_cilium.core.addresses import SUFFIX
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.host.state import HostState, PlannedCluster
from pyinfra_cilium.k3s import options
from pyinfra_cilium.k3s.release import DEFAULT_RELEASE
from pyinfra_cilium.k3s.state import NodeState

_SERVICES = {4: DEFAULT_RANGES["k3s"].services, 6: "fd00:10:43::/112"}
# Kubernetes gives each node a share of this size, and holds 2^16 of them at most.
_NODE_SHARES = {4: 24, 6: 64}


@dataclass(frozen=True)
class K3sNetwork:
    pods: list[str] = field(default_factory=lambda: [DEFAULT_RANGES["k3s"].pods])
    services: list[str] = field(default_factory=lambda: [_SERVICES[4]])
    replaces_kube_proxy: bool = False
    replaces_servicelb: bool = False
    installs_gateway_api: bool = False
    # apiserver_endpoint, without a port.
    endpoint: str = ""


def build_planned_cluster(nodes: Sequence[NodeState], server_options: Json) -> PlannedCluster:
    """The cluster as the Cilium deploy will find it, as far as its derived values go."""
    telling = server_options.keys() & {
        "cluster-cidr",
        "service-cidr",
        "disable-kube-proxy",
        "https-listen-port",
    }
    return PlannedCluster(
        kubernetes=str(DEFAULT_RELEASE),
        server_options={key: ",".join(options.list_values(server_options, key)) for key in telling},
        hosts=[HostState(node.name, networks=tuple(cidr for _, cidr in node.addresses)) for node in nodes],
    )


def derive_network(cilium: Settings, planned: PlannedCluster, endpoint: str) -> K3sNetwork:
    observed = Observed.from_planned(planned)
    version = select_target_version(cilium, observed)
    values, _ = build_helm_values(cilium, observed, version)
    objects, _ = build_manifests(cilium, version, values)
    families = [family for family in (4, 6) if is_on(get_nested(values, f"ipv{family}.enabled", family == 4))]
    services = {4: cilium.kube_service_addresses, 6: cilium.kube_service_addresses_ipv6}

    def pod_range(family: int) -> list[str]:
        pool = get_nested(values, POOLS[family])
        if not pool:
            pool, _ = choose_pod_range(cilium, observed, family, NODE_MASKS[family])
        return pool[:1] if isinstance(pool, list) else str(pool).split()[:1]

    return K3sNetwork(
        pods=[cidr for family in families for cidr in pod_range(family)],
        services=[services[family] or _SERVICES[family] for family in families],
        replaces_kube_proxy=is_on(values.get("kubeProxyReplacement")),
        replaces_servicelb=values.get("defaultLBServiceIPAM") == "nodeipam"
        or any(obj["kind"] == POOL for obj in objects.objects),
        installs_gateway_api=bool(cilium.install_gateway_api),
        endpoint=endpoint,
    )


def check_ranges(config: Json, network: K3sNetwork) -> Iterator[Finding]:
    """For a new cluster, whose ranges can never change again."""
    pods, services = (options.list_values(config, f"{key}-cidr") for key in ("cluster", "service"))
    try:
        own, others, wanted = (
            [ip_network(c, strict=False) for c in r] for r in (pods, services, network.pods)
        )
    except ValueError as error:
        yield Finding(
            "setting", f"cluster-cidr, service-cidr and Cilium's pool must be ranges: {error}", "invalid"
        )
        return
    if set(own) != set(wanted):
        yield Finding(
            "k3s-range",
            f"k3s would get the pod range {','.join(pods)} and Cilium {','.join(network.pods)}; "
            "set cluster_cidr alone, which both read",
        )
    sized = "node-cidr-mask-size" in str(options.list_values(config, "kube-controller-manager-arg"))
    for cidr in own:
        share = _NODE_SHARES[cidr.version]
        if not sized and not share - 16 <= cidr.prefixlen < share:
            yield Finding(
                "k3s-range",
                f"k3s gives each node a /{share}, so the pod range {cidr} must be a /{share - 16} to "
                f"/{share - 1}; set kube_pods_subnet{SUFFIX[cidr.version]}",
            )
        for other in filter(cidr.overlaps, others):
            yield Finding(
                "k3s-range",
                f"the pod range {cidr} overlaps the Service range {other}; set kube_service_addresses",
            )
