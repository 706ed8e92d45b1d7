"""This list and the other rack's add up."""

cilium_bgp_cluster_configs = [
    {
        "name": "rack-a",
        "spec": {
            "nodeSelector": {"matchLabels": {"topology.kubernetes.io/zone": "rack-a"}},
            "bgpInstances": [
                {
                    "name": "main",
                    "localASN": 64513,
                    "peers": [
                        {
                            "name": family,
                            "peerASN": 64512,
                            "peerAddress": address,
                            "peerConfigRef": {"name": family},
                        }
                        for family, address in (("ipv4", "192.0.2.1"), ("ipv6", "2001:db8::1"))
                    ],
                }
            ],
        },
    }
]
