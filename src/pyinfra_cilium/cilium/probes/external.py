"""Try LoadBalancer addresses and the user's URLs from the control machine."""

import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import urllib3

from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, GROUP, L2_POLICY, POOL
from pyinfra_cilium.cilium.objects.projected_state import list_peers
from pyinfra_cilium.cilium.objects.spans import Spans, list_pool_spans, parse_span
from pyinfra_cilium.cilium.observer.cluster import read_load_balancers
from pyinfra_cilium.cilium.probes.paths import LOAD_BALANCER, URL, ProbeKey, Results
from pyinfra_cilium.core.addresses import join_endpoint
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.masking import mask_url
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.sampling import sample_evenly
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.objects import Ref, get_namespaced_name

_MAX_SERVICES = 20
_CONNECT_SECONDS = 2
_ANSWER_SECONDS = 10


class Address(NamedTuple):
    ip: str
    port: int
    # Whether one of Cilium's pools had it.
    pooled: bool


def _list_ips(service: Json) -> list[str]:
    return [entry["ip"] for entry in get_nested(service, "status.loadBalancer.ingress", []) if "ip" in entry]


def _list_tcp_ports(service: Json) -> list[int]:
    return [port["port"] for port in get_nested(service, "spec.ports", []) if port["protocol"] == "TCP"]


def _read_pools(api: Api) -> Spans:
    pools = (
        pool for pool in api.items(make_collection_ref(GROUP, POOL)) if not get_nested(pool, "spec.disabled")
    )
    return Spans(span for pool in pools for span in list_pool_spans(pool))


def _is_pooled(pools: Spans, ip: str) -> bool:
    span = parse_span(ip)
    return bool(span and pools.touching(span))


def sample_addresses(api: Api) -> dict[str, Address]:
    """Some of the cluster's LoadBalancer addresses, by `namespace/name`."""
    pools = _read_pools(api)
    found = {
        get_namespaced_name(service): Address(ips[0], ports[0], _is_pooled(pools, ips[0]))
        for service in read_load_balancers(api).values()
        if (ips := _list_ips(service)) and (ports := _list_tcp_ports(service))
    }
    return {name: found[name] for name in sample_evenly(found, _MAX_SERVICES)}


def read_announcers(api: Api) -> set[str]:
    """The routers and the L2 policies through which the addresses become known."""
    configs, policies = (api.items(make_collection_ref(GROUP, kind)) for kind in (CLUSTER_CONFIG, L2_POLICY))
    peers = {peer.get("peerAddress", "") for config in configs for _, peer in list_peers(config, "spec")}
    return peers | {str(Ref.of(policy)) for policy in policies}


def probe_addresses(api: Api, addresses: Mapping[str, Address]) -> Results:
    pools = _read_pools(api) if addresses else Spans([])
    faults = map_concurrently(lambda name: _probe_address(api, name, addresses[name], pools), addresses)
    return {
        ProbeKey(LOAD_BALANCER, n): fault
        for n, fault in zip(addresses, faults, strict=True)
        if fault is not None
    }


def _probe_address(api: Api, service_name: str, address: Address, pools: Spans) -> str | None:
    """None where no answer is to be expected: the Service, its port, its pods or its pool have gone."""
    namespace, _, name = service_name.partition("/")
    service = api.get(Ref("", "Service", namespace, name)) or {}
    slices = api.items(
        make_collection_ref("discovery.k8s.io", "EndpointSlice", namespace),
        labelSelector=f"kubernetes.io/service-name={name}",
    )
    has_pods = any(
        get_nested(end, "conditions.ready") for piece in slices for end in get_nested(piece, "endpoints", [])
    )
    if (
        get_nested(service, "spec.type") != "LoadBalancer"
        or address.port not in _list_tcp_ports(service)
        or not has_pods
    ):
        return None
    if address.pooled and not _is_pooled(pools, address.ip):
        return None
    if address.ip not in _list_ips(service):
        return None if _list_ips(service) else f"it has lost its address {address.ip}"
    try:
        socket.create_connection((address.ip, address.port), _CONNECT_SECONDS).close()
    except OSError as error:
        return f"{join_endpoint(address.ip, address.port)} from here: {error.strerror or error}"
    return ""


def probe_urls(urls: Sequence[str]) -> Results:
    """Two URLs that differ only in their hidden query are one path, which works if both do."""
    results: Results = {}
    for url, fault in zip(urls, map_concurrently(_probe_url, urls), strict=True):
        path = ProbeKey(URL, mask_url(url))
        results[path] = results.get(path) or fault
    return results


def _probe_url(url: str) -> str:
    timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, total=_ANSWER_SECONDS)
    try:
        # A pool of its own gives a new connection, which an old one's state cannot keep alive.
        with urllib3.PoolManager(timeout=timeout, retries=False) as pool:
            answer = pool.request("GET", url, redirect=False, preload_content=False)
            answer.close()
    except urllib3.exceptions.HTTPError as error:
        return str(error.__cause__ or error)
    return f"status {answer.status}" if answer.status >= 500 else ""
