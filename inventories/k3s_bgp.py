"""From bare hosts to k3s with three servers, kube-vip, and Cilium with BGP.

pyinfra inventories/k3s_bgp.py deploys/k3s.py deploys/cilium.py --dry --diff
"""

_cluster = {
    "_sudo": True,
    "k3s_version": "v1.34.3+k3s1",
    "k3s_server_config": {"disable": ["traefik"]},
    # A free address in the servers' subnet. kube-vip holds it, and the kubeconfig points at it.
    "apiserver_endpoint": "192.0.2.10",
    "k3s_fetch_kubeconfig": "~/.kube/k3s.yaml",
    # The pod range of k3s and of Cilium.
    "cluster_cidr": "10.42.0.0/16",
    "cilium_version": "1.20.6",
    # This turns k3s's kube-proxy off.
    "cilium_kube_proxy_replacement": True,
    "cilium_bgp": True,
    "cilium_bgp_my_asn": 64513,
    "cilium_bgp_peer_asn": 64512,
    "cilium_bgp_peer_address": "192.0.2.1",
    # This turns k3s's servicelb off.
    "cilium_bgp_lb_cidr": "198.51.100.0/24",
}

master = (["192.0.2.11", "192.0.2.12", "192.0.2.13"], _cluster)
node = (["192.0.2.21", "192.0.2.22"], _cluster)
