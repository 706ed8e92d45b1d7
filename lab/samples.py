"""One pool and one BGP peer, in the short form of k3s-ansible and the long one of kubespray."""

from typing import Any

BGP: dict[str, Any] = {
    "cilium_bgp": True,
    "cilium_bgp_my_asn": 64513,
    "cilium_bgp_peer_asn": 64512,
    "cilium_bgp_peer_address": "192.0.2.1",
    "cilium_bgp_lb_cidr": "198.51.100.0/24",
}

_PEER = {"name": "tor", "peerASN": 64512, "peerAddress": "192.0.2.1", "peerConfigRef": {"name": "tor"}}
_FAMILY = {"afi": "ipv4", "safi": "unicast", "advertisements": {"matchLabels": {"advertise": "bgp"}}}
LONG_BGP: dict[str, Any] = {
    "cilium_enable_bgp_control_plane": True,
    "cilium_loadbalancer_ip_pools": [{"name": "edge", "cidrs": ["198.51.100.0/24"]}],
    "cilium_bgp_cluster_configs": [
        {"name": "rack", "spec": {"bgpInstances": [{"name": "main", "localASN": 64513, "peers": [_PEER]}]}}
    ],
    "cilium_bgp_peer_configs": [{"name": "tor", "spec": {"families": [_FAMILY]}}],
    "cilium_bgp_advertisements": [
        {
            "name": "pods",
            "labels": {"advertise": "bgp"},
            "spec": {"advertisements": [{"advertisementType": "PodCIDR"}]},
        }
    ],
}
