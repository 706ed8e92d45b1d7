"""Cilium, and an ambient Istio mesh with an ingress gateway.

pyinfra inventories/istio.py deploys/cilium.py deploys/istio.py --dry --diff
"""

_settings = {
    "_sudo": True,
    # What Istio needs of Cilium.
    "cilium_cni_exclusive": False,
    "cilium_extra_values": {"socketLB": {"hostNamespaceOnly": True}},
    # The gateway's address comes from this pool. Announce it over BGP or L2 to reach it.
    "cilium_loadbalancer_ip_pools": [{"name": "ingress", "cidrs": ["198.51.100.0/28"]}],
    "istio_version": "1.32.2",
    "istio_profile": "ambient",
    "istio_gateway": True,
    "istio_values": {"istiod": {"meshConfig": {"accessLogFile": "/dev/stdout"}}},
}

cluster = (["192.0.2.10", "192.0.2.11", "192.0.2.12"], _settings)
