"""What the racks share. The pod ranges of both families are read from the cluster."""

_sudo = True

cilium_kube_proxy_replacement = True
cilium_bgp_wait = True
cilium_loadbalancer_ip_pools = [{"name": "public", "cidrs": ["198.51.100.0/24", "2001:db8:100::/112"]}]
cilium_bgp_peer_configs = [
    {
        "name": family,
        "spec": {
            "gracefulRestart": {"enabled": True},
            "families": [
                {"afi": family, "safi": "unicast", "advertisements": {"matchLabels": {"advertise": "bgp"}}}
            ],
        },
    }
    for family in ("ipv4", "ipv6")
]
cilium_bgp_advertisements = [
    {
        "name": "services",
        "labels": {"advertise": "bgp"},
        "spec": {
            "advertisements": [
                {"advertisementType": "Service", "service": {"addresses": ["LoadBalancerIP"]}, "selector": {}}
            ]
        },
    }
]
