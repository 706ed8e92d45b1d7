"""A starter inventory. It targets nothing until you fill in `nodes`. inventories/ has whole examples."""

# Settings are pyinfra host data: docs/settings.md. With none at all, a kubeadm or k3s cluster gets a
# working Cilium.
_settings = {
    "ssh_user": "ubuntu",
    "_sudo": True,
    # "cilium_version": "1.20.6",
    # "cilium_kube_proxy_replacement": True,
    #
    # "cilium_bgp": True,
    # "cilium_bgp_my_asn": 64513,
    # "cilium_bgp_peer_asn": 64512,
    # "cilium_bgp_peer_address": "192.0.2.1",
    # "cilium_bgp_lb_cidr": "198.51.100.0/24",
}

# Every host is checked. The first one with an admin kubeconfig does the cluster's steps.
nodes = (
    [
        # "cp1.example.com",
        # "worker1.example.com",
    ],
    _settings,
)
