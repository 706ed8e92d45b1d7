"""The defaults of kubespray 2.33 and of k3s-ansible, by attribute."""

from pyinfra_cilium.cilium.roles.kubespray_endpoint import get_load_balancer, get_local_proxy_port
from pyinfra_cilium.core.nested_dict import Json

KUBESPRAY: Json = {
    **dict.fromkeys(
        (
            *("debug", "enable_ipv6", "l2announcements", "enable_bgp_control_plane", "gateway_api_enabled"),
            *("kube_proxy_replacement", "auto_direct_node_routes", "enable_bpf_masquerade"),
            *("enable_host_legacy_routing", "preallocate_bpf_maps", "ip_masq_agent_enable"),
            *("encryption_enabled", "enable_bandwidth_manager", "enable_bandwidth_manager_bbr"),
            *("enable_hubble", "hubble_export_dynamic_enabled", "enable_prometheus"),
            *("enable_host_firewall", "policy_audit_mode"),
        ),
        False,
    ),
    **dict.fromkeys(
        (
            "enable_ipv4",
            "enable_ipv4_masquerade",
            "enable_ipv6_masquerade",
            "cni_exclusive",
            "cgroup_auto_mount",
        ),
        True,
    ),
    "agent_extra_args": [],
    "agent_extra_volume_mounts": [],
    "agent_extra_volumes": [],
    "agent_health_port": 9879,
    "agent_scrape_port": 9962,
    "bpf_map_dynamic_size_ratio": 0.0025,
    "cgroup_host_root": "/run/cilium/cgroupv2",
    "cluster_id": 0,
    "cluster_name": "default",
    "cni_log_file": "/var/run/cilium/cilium-cni.log",
    "config_extra_vars": {},
    "cpu_limit": "500m",
    "cpu_requests": "100m",
    "dns_domain": "cluster.local",
    "hubble_export_dynamic_config_content": [
        {
            "name": "all",
            "fieldMask": [],
            "includeFilters": [],
            "excludeFilters": [],
            "filePath": "/var/run/cilium/hubble/events.log",
        }
    ],
    "hubble_export_file_max_backups": 5,
    "hubble_export_file_max_size_mb": 10,
    "hubble_metrics": [],
    "hubble_scrape_port": 9965,
    "identity_allocation_mode": "crd",
    "ipam_mode": "cluster-pool",
    "kube_pods_subnet": "10.233.64.0/18",
    "kube_pods_subnet_ipv6": "fd85:ee78:d8a6:8607::1:0000/112",
    "kube_service_addresses": "10.233.0.0/18",
    "loadbalancer_mode": "snat",
    "memory_limit": "500M",
    "memory_requests": "64M",
    "monitor_aggregation": "medium",
    "mtu": 0,
    "native_routing_cidr": "",
    "native_routing_cidr_ipv6": "",
    "operator_extra_args": [],
    "operator_extra_volume_mounts": [],
    "operator_extra_volumes": [],
    "operator_replicas": 2,
    "operator_scrape_port": 9963,
    "operator_tolerations": [{"operator": "Exists"}],
    "pool_mask_size": 24,
    "pool_mask_size_ipv6": 120,
    "quay_image_repo": "quay.io",
    "tunnel_mode": "vxlan",
}
_KUBESPRAY_MASQUERADE: Json = {
    "masq_link_local": False,
    "masq_link_local_ipv6": False,
    "non_masquerade_cidrs": [
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "192.0.0.0/24", "192.0.2.0/24"),
        *("192.88.99.0/24", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "240.0.0.0/4"),
    ],
}

K3S_ANSIBLE: Json = {
    "api_endpoint": "127.0.0.1:6444",
    "bgp_lb_cidr": "192.168.31.0/24",
    "bgp_my_asn": 64513,
    "bgp_peer_asn": 64512,
    "enable_bgp_control_plane": False,
    "enable_bpf_masquerade": True,
    "enable_hubble": True,
    "envoy": True,
    "export_pod_cidr": True,
    "kube_pods_subnet": "10.52.0.0/16",
    "kube_proxy_replacement": True,
    "loadbalancer_algorithm": "maglev",
    "loadbalancer_mode": "hybrid",
    "mode": "native",
    "operator_replicas": 1,
}


def _get_kubespray_defaults(chosen: Json) -> Json:
    defaults = dict(KUBESPRAY)
    now = defaults | chosen
    defaults["enable_hubble_ui"] = now["enable_hubble"]
    defaults["hubble_peer_service_cluster_domain"] = now["dns_domain"]
    if now["ip_masq_agent_enable"]:
        defaults |= _KUBESPRAY_MASQUERADE
    if now["encryption_enabled"]:
        defaults["encryption_type"] = "ipsec"
    if now["encryption_enabled"] and now.get("encryption_type") == "wireguard":
        defaults["encryption_node_encryption"] = False
    if now.get("mode") == "native":
        for attribute in (
            "tunnel_mode",
            "auto_direct_node_routes",
            "native_routing_cidr",
            "native_routing_cidr_ipv6",
        ):
            del defaults[attribute]
    # The local proxy's host depends on the release, so `role_quirks` writes that endpoint.
    if get_local_proxy_port(now) is None:
        defaults["api_endpoint"] = get_load_balancer(now)
    return defaults


def _get_k3s_ansible_defaults(chosen: Json) -> Json:
    defaults = dict(K3S_ANSIBLE)
    if chosen.get("tunnel_mode") in ("vxlan", "geneve"):
        defaults["mode"] = "tunnel"
    now = defaults | chosen
    defaults["enable_hubble_ui"] = now["enable_hubble"]
    defaults["auto_direct_node_routes"] = now["mode"] == "native"
    if not now["kube_proxy_replacement"]:
        del defaults["loadbalancer_algorithm"]
    # The role keeps `hybrid` over a tunnel too, which the agent refuses at start.
    if not now["kube_proxy_replacement"] or now["mode"] == "tunnel":
        del defaults["loadbalancer_mode"]
    return defaults


def get_profile_defaults(chosen: Json) -> Json:
    """The defaults of the profile in `chosen`, some of which follow other settings."""
    profile = {"kubespray": _get_kubespray_defaults, "k3s-ansible": _get_k3s_ansible_defaults}.get(
        chosen.get("profile", "")
    )
    return profile(chosen) if profile else {}
