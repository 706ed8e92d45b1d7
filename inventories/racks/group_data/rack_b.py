"""This list and the other rack's add up."""

cilium_bgp_cluster_configs = [
    {
        "name": "rack-b",
        "spec": {
            "nodeSelector": {"matchLabels": {"topology.kubernetes.io/zone": "rack-b"}},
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
                        for family, address in (("ipv4", "192.0.2.101"), ("ipv6", "2001:db8::101"))
                    ],
                }
            ],
        },
    }
]
