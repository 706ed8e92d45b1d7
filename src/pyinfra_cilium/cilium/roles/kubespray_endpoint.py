"""The API endpoint that kubespray's variables give the agents, for kubespray 2.32 and 2.33."""

from pyinfra_cilium.core.addresses import join_endpoint
from pyinfra_cilium.core.converters import parse_endpoint
from pyinfra_cilium.core.nested_dict import Json, get_nested


def get_load_balancer(chosen: Json) -> str | None:
    """Return the `host:port` of the API's load balancer. Raises ValueError for an invalid one.

    The two endpoint variables of 2.33 take precedence over `loadbalancer_apiserver` of 2.32.
    """
    if stated := chosen.get("kube_apiserver_cluster_internal_endpoint") or chosen.get(
        "kube_apiserver_endpoint"
    ):
        return str(stated)
    host = chosen.get("apiserver_loadbalancer_domain_name") or get_nested(
        chosen, "loadbalancer_apiserver.address"
    )
    port = get_nested(chosen, "loadbalancer_apiserver.port", get_nested(chosen, "kube_apiserver_port", 6443))
    return (
        parse_endpoint(join_endpoint(str(host or ""), port)) if chosen.get("loadbalancer_apiserver") else None
    )


def get_local_proxy_port(chosen: Json) -> int | None:
    """Return the port of the API proxy on each node, if the kubespray profile makes the agents use it."""
    if chosen.get("profile") != "kubespray" or chosen.get("kube_apiserver_cluster_internal_endpoint"):
        return None
    legacy = None if chosen.get("kube_apiserver_endpoint") else chosen.get("loadbalancer_apiserver")
    has_load_balancer = bool(legacy or chosen.get("kube_apiserver_endpoint"))
    if not get_nested(chosen, "loadbalancer_apiserver_localhost", not has_load_balancer):
        return None
    default_port = get_nested(chosen, "kube_apiserver_port", 6443)
    if legacy:
        # In 2.32 a domain name takes precedence over the proxy, and the port is the load balancer's.
        return (
            None
            if chosen.get("apiserver_loadbalancer_domain_name")
            else int(get_nested(legacy, "port", default_port))
        )
    return int(get_nested(chosen, "loadbalancer_apiserver_port", default_port))
