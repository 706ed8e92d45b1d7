"""Settings that become Helm values. Each model is a section of docs/settings.md."""

from typing import Annotated, Any

from pyinfra_cilium.core import converters
from pyinfra_cilium.core.converters import (
    Arguments,
    Cidr4,
    Cidr6,
    Converter,
    Count,
    Flag,
    Map,
    Maps,
    Port,
    Secret,
    Text,
    Words,
    build_choice_parser,
)
from pyinfra_cilium.core.model import Model, define_setting

OLD_REPLACEMENT_WORDS = {"strict": True, "disabled": False}


def _parse_replacement(value: Any) -> bool:
    word = str(value).strip().lower()
    if word in ("partial", "probe"):
        raise ValueError("is gone from Cilium; write true to replace kube-proxy, or false to keep it")
    return OLD_REPLACEMENT_WORDS[word] if word in OLD_REPLACEMENT_WORDS else converters.parse_flag(value)


def _parse_metrics(value: Any) -> list[str]:
    # A metric's options hold commas, so only spaces separate metrics.
    return value.split() if isinstance(value, str) and ":" in value else converters.parse_words(value)


Quantity = Annotated[
    str | None,
    Converter(
        "quantity",
        converters.build_pattern_parser(
            r"([0-9]*\.?[0-9]+([mkMGTPE]|[KMGTPE]i)?)", "a quantity, such as 500m or 1Gi"
        ),
    ),
]
Mask4 = Annotated[int | None, Converter("number", converters.build_integer_parser(1, 32))]
Mask6 = Annotated[int | None, Converter("number", converters.build_integer_parser(1, 128))]
Endpoint = Annotated[str | None, Converter("host:port", converters.parse_endpoint)]


class Routing(Model):
    """Routing and load balancing"""

    api_endpoint: Endpoint = define_setting(
        "The API address that agents use. Sets `k8sServiceHost` and `k8sServicePort`.",
        aliases="kube_apiserver_global_endpoint",
    )
    kube_apiserver_endpoint: Endpoint = define_setting(
        "The API's load balancer, as in kubespray 2.33: the first choice for agents.",
        name="kube_apiserver_endpoint",
    )
    kube_apiserver_cluster_internal_endpoint: Endpoint = define_setting(
        "The load balancer for clients inside the cluster. It beats the one above.",
        name="kube_apiserver_cluster_internal_endpoint",
    )
    mode: Annotated[str | None, build_choice_parser("native", "tunnel", routed="tunnel")] = define_setting(
        "`native` also turns on direct routes and makes the pod range the native range.", "routingMode"
    )
    tunnel_mode: Annotated[str | None, build_choice_parser("vxlan", "geneve", "disabled")] = define_setting(
        "`disabled` is native routing with nothing else implied.", "tunnelProtocol"
    )
    auto_direct_node_routes: Flag = define_setting(
        "Routes between nodes on one link.", "autoDirectNodeRoutes"
    )
    native_routing_cidr: Cidr4 = define_setting("Reached without masquerading.", "ipv4NativeRoutingCIDR")
    native_routing_cidr_ipv6: Cidr6 = define_setting("The same for IPv6.", "ipv6NativeRoutingCIDR")
    iface: Annotated[
        str | None, Converter("text or list", lambda value: " ".join(converters.parse_words(value)))
    ] = define_setting("The links that Cilium attaches to, or `auto`.", "devices")
    mtu: Count = define_setting("0 detects it.", "MTU")
    kube_proxy_replacement: Annotated[bool | None, Converter("boolean", _parse_replacement)] = define_setting(
        "`strict` is true and `disabled` is false.", "kubeProxyReplacement", aliases="kube_proxy_replacement"
    )
    loadbalancer_mode: Annotated[str | None, build_choice_parser("snat", "dsr", "hybrid")] = define_setting(
        "How replies leave a Service.", "loadBalancer.mode", aliases="bpf_lb_mode"
    )
    loadbalancer_algorithm: Annotated[str | None, build_choice_parser("random", "maglev")] = define_setting(
        "How a backend is picked.", "loadBalancer.algorithm", aliases="bpf_lb_algorithm"
    )
    l2announcements: Flag = define_setting("On once a policy is listed.", "l2announcements.enabled")
    enable_bgp_control_plane: Flag = define_setting(
        "On once BGP objects are listed.", "bgpControlPlane.enabled"
    )
    gateway_api_enabled: Flag = define_setting("Cilium's Gateway API controller.", "gatewayAPI.enabled")
    envoy: Flag = define_setting(
        "Envoy as its own DaemonSet. `l7Proxy` is what turns it off.", "envoy.enabled"
    )
    enable_ipv4_masquerade: Flag = define_setting(
        "Masquerade IPv4 that leaves the cluster.", "enableIPv4Masquerade"
    )
    enable_ipv6_masquerade: Flag = define_setting("The same for IPv6.", "enableIPv6Masquerade")
    enable_bpf_masquerade: Flag = define_setting(
        "In eBPF, not iptables.", "bpf.masquerade", aliases="enable_bpf_masquerade"
    )
    enable_host_legacy_routing: Flag = define_setting(
        "Route through the host's stack.", "bpf.hostLegacyRouting"
    )
    ip_masq_agent_enable: Flag = define_setting("Masquerade by the list below.", "ipMasqAgent.enabled")
    non_masquerade_cidrs: Words = define_setting(
        "Ranges that see pod addresses.", "ipMasqAgent.config.nonMasqueradeCIDRs"
    )
    masq_link_local: Flag = define_setting(
        "Masquerade to 169.254.0.0/16.", "ipMasqAgent.config.masqLinkLocal"
    )
    masq_link_local_ipv6: Flag = define_setting(
        "Masquerade to fe80::/10.", "ipMasqAgent.config.masqLinkLocalIPv6"
    )
    enable_bandwidth_manager: Flag = define_setting(
        "Enforce pods' bandwidth limits.", "bandwidthManager.enabled"
    )
    enable_bandwidth_manager_bbr: Flag = define_setting(
        "BBR congestion control for pods.", "bandwidthManager.bbr"
    )


class Addresses(Model):
    """Addresses and identity"""

    enable_ipv4: Flag = define_setting("Give pods IPv4 addresses.", "ipv4.enabled", fallbacks="ipv4_stack")
    enable_ipv6: Flag = define_setting(
        "Give pods IPv6 addresses.", "ipv6.enabled", fallbacks="ipv6_stack enable_dual_stack_networks"
    )
    ipam_mode: Annotated[
        str | None,
        build_choice_parser(
            "cluster-pool",
            "kubernetes",
            "multi-pool",
            "crd",
            "eni",
            "azure",
            "alibabacloud",
            "delegated-plugin",
        ),
    ] = define_setting("Who hands out pod ranges.", "ipam.mode")
    kube_pods_subnet: Cidr4 = define_setting(
        "The cluster's pod range, and the default pool.", name="kube_pods_subnet"
    )
    kube_pods_subnet_ipv6: Cidr6 = define_setting("The same for IPv6.", name="kube_pods_subnet_ipv6")
    cluster_cidr: Annotated[
        list[str] | None, Converter("one range or two", converters.build_cidrs_parser())
    ] = define_setting("The two above in one. An IPv6 range turns IPv6 on.", name="cluster_cidr")
    pool_cidr: Annotated[list[str] | None, Converter("IPv4 ranges", converters.build_cidrs_parser(4))] = (
        define_setting("Cilium's pod pool.", "ipam.operator.clusterPoolIPv4PodCIDRList")
    )
    pool_cidr_ipv6: Annotated[
        list[str] | None, Converter("IPv6 ranges", converters.build_cidrs_parser(6))
    ] = define_setting("The same for IPv6.", "ipam.operator.clusterPoolIPv6PodCIDRList")
    pool_mask_size: Mask4 = define_setting(
        "Each node's share.", "ipam.operator.clusterPoolIPv4MaskSize", fallbacks="kube_network_node_prefix"
    )
    pool_mask_size_ipv6: Mask6 = define_setting(
        "The same for IPv6.",
        "ipam.operator.clusterPoolIPv6MaskSize",
        fallbacks="kube_network_node_prefix_ipv6",
    )
    cluster_name: Text = define_setting("Cilium's name for the cluster.", "cluster.name")
    cluster_id: Count = define_setting("Its number in a cluster mesh.", "cluster.id")
    identity_allocation_mode: Annotated[
        str | None, build_choice_parser("crd", "kvstore", "doublewrite-readkvstore", "doublewrite-readcrd")
    ] = define_setting("Where identities are kept. All but `crd` use etcd.", "identityAllocationMode")
    etcd_endpoints: Words = define_setting(
        "That etcd's URLs. Unset, the ones that kubeadm knows.",
        "etcd.endpoints",
        fallbacks="etcd_access_addresses",
    )


class Security(Model):
    """Encryption and policy"""

    encryption_enabled: Flag = define_setting("Encrypt pod traffic between nodes.", "encryption.enabled")
    encryption_type: Annotated[str | None, build_choice_parser("ipsec", "wireguard", "ztunnel")] = (
        define_setting("The chart's default is `ipsec`.", "encryption.type")
    )
    encryption_node_encryption: Flag = define_setting(
        "Nodes' own traffic too (WireGuard).", "encryption.nodeEncryption"
    )
    ipsec_enabled: Flag = define_setting("Short for encryption of type `ipsec`.")
    ipsec_key: Secret = define_setting("The IPsec key line, plain or in base64.", private=True)
    enable_host_firewall: Flag = define_setting("Apply policies to nodes.", "hostFirewall.enabled")
    policy_audit_mode: Flag = define_setting(
        "Log what policies would drop, and let it pass.", "policyAuditMode"
    )
    enable_well_known_identities: Flag = define_setting(
        "Fixed identities for DNS and the operator.", "wellKnownIdentities.enabled", role_ignores=True
    )
    dns_proxy_enable_transparent_mode: Flag = define_setting(
        "Set it to false beside node-local DNS.", "dnsProxy.enableTransparentMode"
    )


class Observability(Model):
    """Hubble and metrics"""

    hubble: Flag = define_setting("Hubble, its relay and its UI in one.")
    enable_hubble: Flag = define_setting("Hubble and its relay.", "hubble.enabled hubble.relay.enabled")
    enable_hubble_ui: Flag = define_setting("Hubble's web UI.", "hubble.ui.enabled")
    hubble_metrics: Annotated[list[str] | None, Converter("list", _parse_metrics)] = define_setting(
        "Metrics to export, such as `dns` and `drop`.", "hubble.metrics.enabled"
    )
    hubble_scrape_port: Port = define_setting("Their port.", "hubble.metrics.port")
    hubble_peer_service_cluster_domain: Text = define_setting(
        "The cluster's DNS domain.", "hubble.peerService.clusterDomain"
    )
    hubble_event_buffer_capacity: Count = define_setting(
        "Flows kept per node: a power of two, minus one.", "hubble.eventBufferCapacity", role_ignores=True
    )
    hubble_event_queue_size: Count = define_setting(
        "Events that may wait.", "hubble.eventQueueSize", role_ignores=True
    )
    hubble_export_file_max_backups: Count = define_setting(
        "Old flow logs to keep.", "hubble.export.static.fileMaxBackups"
    )
    hubble_export_file_max_size_mb: Count = define_setting(
        "A flow log's size.", "hubble.export.static.fileMaxSizeMb"
    )
    hubble_export_dynamic_enabled: Flag = define_setting(
        "Write the flow logs below.", "hubble.export.dynamic.enabled"
    )
    hubble_export_dynamic_config_content: Maps = define_setting(
        "Flow logs and their filters.", "hubble.export.dynamic.config.content"
    )
    enable_prometheus: Flag = define_setting("The agent's metrics.", "prometheus.enabled")
    agent_scrape_port: Port = define_setting("Their port.", "prometheus.port")
    operator_scrape_port: Port = define_setting(
        "The port of the operator's metrics.", "operator.prometheus.port"
    )
    monitor_aggregation: Annotated[
        str | None, build_choice_parser("none", "disabled", "lowest", "low", "medium", "max", "maximum")
    ] = define_setting("How much trace events are thinned out.", "bpf.monitorAggregation")
    monitor_aggregation_flags: Text = define_setting(
        "TCP flags that always give an event.", "bpf.monitorFlags", role_ignores=True
    )
    debug: Flag = define_setting("Debug logging.", "debug.enabled")


class Workloads(Model):
    """Agent and operator"""

    config_extra_vars: Map = define_setting(
        "Further keys of `cilium-config`. Values become text.", "extraConfig"
    )
    agent_extra_args: Arguments = define_setting("Further arguments of the agent.", "extraArgs")
    agent_custom_args: Arguments = define_setting(
        "An older name, added to the above.", "extraArgs", role_ignores=True
    )
    agent_extra_env_vars: Maps = define_setting("Its environment.", "extraEnv", role_ignores=True)
    agent_extra_volumes: Maps = define_setting("Its further volumes.", "extraVolumes")
    agent_extra_volume_mounts: Maps = define_setting("Their mounts.", "extraVolumeMounts")
    agent_health_port: Port = define_setting("The port of its health check.", "healthPort")
    cpu_requests: Quantity = define_setting("Its CPU request.", "resources.requests.cpu")
    cpu_limit: Quantity = define_setting("Its CPU limit.", "resources.limits.cpu")
    memory_requests: Quantity = define_setting("Its memory request.", "resources.requests.memory")
    memory_limit: Quantity = define_setting("Its memory limit.", "resources.limits.memory")
    preallocate_bpf_maps: Flag = define_setting("Spend memory for lower latency.", "bpf.preallocateMaps")
    bpf_map_dynamic_size_ratio: Annotated[float | None, Converter("number", converters.parse_ratio)] = (
        define_setting("The share of a node's memory for eBPF maps.", "bpf.mapDynamicSizeRatio")
    )
    cgroup_auto_mount: Flag = define_setting("Mount cgroup v2 for Cilium.", "cgroup.autoMount.enabled")
    cgroup_host_root: Text = define_setting("Where it is mounted.", "cgroup.hostRoot")
    cni_exclusive: Flag = define_setting("Set it to false beside Multus or istio-cni.", "cni.exclusive")
    cni_log_file: Text = define_setting("The CNI plugin's log.", "cni.logFile")
    enable_portmap: Flag = define_setting("Chain the portmap plugin, for host ports.", "cni.chainingMode")
    operator_replicas: Count = define_setting("Operator pods.", "operator.replicas")
    operator_tolerations: Maps = define_setting("Their tolerations.", "operator.tolerations")
    operator_extra_args: Arguments = define_setting(
        "Further arguments of the operator.", "operator.extraArgs"
    )
    operator_custom_args: Arguments = define_setting(
        "An older name, added to the above.", "operator.extraArgs", role_ignores=True
    )
    operator_extra_volumes: Maps = define_setting("Its further volumes.", "operator.extraVolumes")
    operator_extra_volume_mounts: Maps = define_setting("Their mounts.", "operator.extraVolumeMounts")
