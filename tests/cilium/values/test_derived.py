"""The values that are worked out from the cluster."""

import random
from dataclasses import replace
from ipaddress import ip_network

import pytest

from pyinfra_cilium.cilium.inspection.distributions import get_cloud, get_service_ranges, runs_kube_proxy
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.objects import Node
from tests.cilium.values.support import (
    DUAL,
    KUBEADM,
    NO_PROXY,
    POOL,
    POOL6,
    SHARED,
    build_settings,
    endpoint,
    installed,
    k3s,
    outcome,
    values,
    with_node_ranges,
)


@pytest.mark.parametrize(
    ("observed", "replacing", "address"),
    [
        (NO_PROXY, True, ("192.0.2.1", "6443")),
        (SHARED, True, ("api.example.com", "6443")),
        (replace(SHARED, daemon_sets=[{"metadata": {"name": "kube-vip-ds"}}]), True, ("192.0.2.1", "6443")),
        (replace(NO_PROXY, public_server="https://[2001:db8::1]:8443"), True, ("2001:db8::1", "8443")),
        (replace(NO_PROXY, public_server="https://localhost:6443", api_endpoints=()), True, ("", "")),
        (k3s(), False, ("", "")),
        (k3s("--disable-kube-proxy=false"), False, ("", "")),
        (k3s("--disable-kube-proxy", "--cluster-init"), True, ("127.0.0.1", "6444")),
        (k3s("--disable-kube-proxy", "true", "--https-listen-port", "7443"), True, ("", "")),
        (k3s("--disable-kube-proxy", "true", name="rke2"), True, ("127.0.0.1", "6443")),
    ],
)
def test_kube_proxy_and_the_endpoint(observed, replacing, address):
    result = values(observed)
    assert (result["kubeProxyReplacement"], endpoint(result)) == (replacing, address)
    assert runs_kube_proxy(observed) is not replacing


def test_one_of_several_api_servers_gets_a_notice():
    observed = replace(NO_PROXY, api_endpoints=("192.0.2.2:6443", "192.0.2.1:6443"))
    assert "192.0.2.1:6443, one of 2" in outcome(observed)[1][0].message
    result, findings = outcome(observed, loadbalancer_apiserver={"address": "192.0.2.100", "port": 8443})
    assert (endpoint(result), findings) == (("192.0.2.100", "8443"), [])


@pytest.mark.parametrize(
    ("observed", "pool"),
    [
        (k3s(), "10.42.0.0/16"),
        (k3s("--cluster-cidr", "10.52.0.0/16"), "10.52.0.0/16"),
        (k3s("--cluster-cidr=10.52.0.0/16", name="rke2"), "10.52.0.0/16"),
        (Observed(kubernetes="v1.33.1+k0s"), "10.244.0.0/16"),
        (with_node_ranges(Observed(kubernetes="v1.33.1+k0s"), "10.7.1.0/24", "10.7.2.0/24"), "10.7.0.0/16"),
        (with_node_ranges(Observed(), "10.6.1.0/24", "10.7.2.0/24"), "10.6.0.0/15"),
        (Observed(hosts=[HostState("h", networks=("10.0.0.5/8",))]), "172.20.0.0/16"),
        (Observed(nodes=[Node(str(n)) for n in range(1000)]), "10.128.0.0/13"),
    ],
)
def test_the_pod_range(observed, pool):
    assert get_nested(values(observed), POOL) == [pool]


def test_a_declared_range_that_covers_the_nodes_is_passed_over():
    result, [finding] = outcome(replace(KUBEADM, kubeadm={"networking": {"podSubnet": "192.0.0.0/16"}}))
    assert (get_nested(result, POOL), finding.level) == (["10.244.0.0/16"], "notice")


def test_a_chosen_range_overlaps_nothing():
    choose = random.Random(1)
    for _ in range(100):
        taken = [f"10.{choose.randrange(240, 250)}.0.1/{choose.randrange(8, 25)}" for _ in range(3)]
        observed = Observed(hosts=[HostState("h", networks=(taken[0],))], service_cidrs=(taken[1],))
        [pool] = get_nested(values(observed, cilium_loadbalancer_ip_pools=[{"cidrs": [taken[2]]}]), POOL)
        assert not any(ip_network(pool).overlaps(ip_network(cidr, strict=False)) for cidr in taken)


def test_a_dual_stack_cluster_gets_both_families():
    result = values(DUAL)
    assert (result["ipv6"], get_nested(result, POOL6)) == ({"enabled": True}, ["fd00:42::/56"])
    assert get_nested(result, "ipam.operator.clusterPoolIPv6MaskSize") == 64
    assert "ipv6" not in values(kube_pods_subnet_ipv6="fd00::/104")


def test_service_ranges():
    stated = build_settings(
        {"kube_service_addresses": "10.233.0.0/18", "kube_service_addresses_ipv6": "fd00::/116"}
    )
    assert get_service_ranges(stated, KUBEADM) == ["10.96.0.0/12"]
    assert get_service_ranges(stated, Observed()) == ["10.233.0.0/18"]
    assert get_service_ranges(build_settings({}), k3s()) == ["10.43.0.0/16"]
    assert get_service_ranges(build_settings({}), replace(k3s(), api_service_ips=("10.96.0.1",))) == []


def test_flavors_get_what_the_cli_would_inject():
    assert values(replace(KUBEADM, context="kind-dev"))["ipam"] == {"mode": "kubernetes"}
    assert values(replace(KUBEADM, context="rancher-desktop"))["cni"] == {"binPath": "/usr/libexec/cni"}
    assert values(replace(KUBEADM, context="microk8s"))["daemon"]["runPath"].startswith("/var/snap/microk8s/")


@pytest.mark.parametrize(
    ("cloud", "sign"),
    [
        ("EKS", {"server": "https://a.gr7.eu-west-1.eks.amazonaws.com"}),
        ("AKS", {"server": "https://a.hcp.westeurope.azmk8s.io:443"}),
        ("GKE", {"nodes": [Node("n", labels={"cloud.google.com/gke-nodepool": "a"})]}),
    ],
)
def test_clouds_get_no_routing_or_addresses_and_keep_the_clis(cloud, sign):
    observed = replace(KUBEADM, **sign)
    assert (get_cloud(observed), get_cloud(KUBEADM)) == (cloud, None)
    assert not values(observed).keys() & {"routingMode", "tunnelProtocol", "ipam"}
    stored = values(observed) | {"ipam": {"mode": "eni"}, "eni": {"enabled": True}, "routingMode": "native"}
    assert values(installed(observed, stored)) == stored
