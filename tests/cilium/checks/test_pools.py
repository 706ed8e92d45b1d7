import random

import pytest

from pyinfra_cilium.cilium.checks import pools
from pyinfra_cilium.cilium.objects.spans import Span, Spans
from pyinfra_cilium.host.state import HostState
from tests.cilium.objects.support import SHORT, checked, cluster, ids, live, ours

L2 = {"l2announcements": {"enabled": True}}
EDGE = live("CiliumLoadBalancerIPPool", "edge", {"blocks": [{"cidr": "203.0.113.0/24"}]})
WEB = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "web", "namespace": "shop", "labels": {"tier": "front"}},
    "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.0"}]}},
}


def listing(*items):
    return {"cilium_loadbalancer_ip_pools": list(items)}


def pool(*cidrs, name="edge", **fields):
    return {"name": name, "cidrs": list(cidrs or ["203.0.113.0/24"]), **fields}


def test_overlaps_between_and_within_pools():
    assert checked(pools, listing(pool("203.0.113.0/25", "::/96"), pool("203.0.113.128/25", name="b"))) == []
    assert ids(checked(pools, listing(pool(), pool("203.0.113.255/32", name="b")))) == ["pool-overlap"]
    assert ids(checked(pools, listing(pool("203.0.113.0/24", "203.0.113.0/25")))) == ["pool-overlap"]


def test_a_live_pool_overlaps_only_if_it_stays():
    assert "not in the inventory" in checked(pools, listing(pool(name="new")), cluster(EDGE))[0].message
    assert checked(pools, listing(pool(name="new")), cluster(ours(EDGE))) == []
    assert checked(pools, listing(pool()), cluster(EDGE)) == []


@pytest.mark.parametrize(
    ("cidr", "owner"),
    [
        ("10.244.3.0/24", "the pod range"),
        ("10.96.0.0/24", "the Service range"),
        ("192.0.2.12/32", "the node node2"),
        ("192.0.2.50/32", "the host new"),
        ("192.0.2.100/30", "the API server"),
        ("192.0.2.0/30", "a BGP peer"),
    ],
)
def test_a_pool_may_not_hold_an_address_in_use(cidr, owner):
    values = {
        "ipam": {"operator": {"clusterPoolIPv4PodCIDRList": ["10.244.0.0/16"]}},
        "k8sServiceHost": "192.0.2.100",
    }
    observed = cluster(service_cidrs=("10.96.0.0/12",), hosts=[HostState("new", networks=("192.0.2.50/24",))])
    findings = checked(pools, SHORT | {"cilium_bgp_lb_cidr": cidr}, observed, values=values)
    (problem,) = (finding for finding in findings if finding.level == "problem")
    assert owner in problem.message


def test_a_services_own_address_on_a_host_or_as_the_api_is_no_clash():
    hosts = [HostState("node1", networks=("203.0.113.0/32",))]
    assert (
        checked(pools, listing(pool()), cluster(EDGE, WEB, hosts=hosts, server="https://203.0.113.0")) == []
    )


def test_a_routed_pool_inside_the_lan_is_a_notice():
    observed = cluster(hosts=[HostState("node1", networks=("192.0.2.11/24",))])
    (finding,) = checked(pools, SHORT | {"cilium_bgp_lb_cidr": "192.0.2.128/25"}, observed)
    assert (finding.id, finding.level) == ("pool-in-lan", "notice")
    assert checked(pools, listing(pool("192.0.2.128/25")), observed) == []


@pytest.mark.parametrize(
    ("items", "lost"),
    [
        ([pool()], False),
        ([pool("203.0.112.0/23")], False),
        ([pool("203.0.113.0/28")], False),
        ([pool(disabled=True)], False),
        ([pool(serviceSelector={"matchLabels": {"io.kubernetes.service.namespace": "shop"}})], False),
        ([], True),
        ([pool(name="renamed")], True),
        ([pool("203.0.113.128/25")], True),
        ([pool(allowFirstLastIPs="No")], True),
        ([pool("203.0.113.0/28", disabled=True)], True),
        ([pool(serviceSelector={"matchLabels": {"tier": "back"}})], True),
    ],
)
def test_a_live_service_keeps_its_address(items, lost):
    findings = checked(pools, listing(*items), cluster(ours(EDGE), WEB))
    assert ids(findings) == (["pool-in-use"] if lost else [])
    assert all("shop/web (203.0.113.0)" in finding.message for finding in findings)


def test_a_refused_pool_or_another_balancers_service_loses_nothing():
    assert ids(checked(pools, listing(pool(disable=True)), cluster(ours(EDGE), WEB))) == ["unknown-field"]
    assert (
        checked(pools, listing(), cluster(ours(EDGE), WEB | {"spec": {"loadBalancerClass": "metallb"}})) == []
    )


def test_l2_needs_a_pool_and_a_policy_that_announces():
    def with_policy(*cidrs, version="1.19.5", **fields):
        data = listing(pool(*cidrs)) | {"cilium_l2_announcement_policies": [{"name": "lan", **fields}]}
        return ids(checked(pools, data, version=version, values=L2))

    (idle,) = checked(pools, {}, values=L2)
    assert idle.level == "notice"
    assert "a pool" in idle.message and "a policy" in idle.message
    assert with_policy(loadBalancerIPs=True) == with_policy("2001:db8::/112", loadBalancerIPs=True) == []
    assert with_policy("2001:db8::/112", loadBalancerIPs=True, version="1.18.0") == ["l2-idle"]
    assert with_policy() == ["l2-policy"]
    assert with_policy(loadBalancerIPs=True, nodeSelector={"matchLabels": {"rack": "z"}}) == ["l2-no-node"]


def test_the_sweep_finds_what_comparing_every_pair_finds():
    def touch(a, b):
        return a.first <= b.last and b.first <= a.last

    rng = random.Random(2)
    for _ in range(300):
        probe, *spans = (Span(at := rng.randrange(60), at + rng.randrange(12), "", str(n)) for n in range(6))
        index = Spans(spans)
        assert index.touching(probe) in ([span for span in spans if touch(span, probe)] or [None])
        reported = {span for pair in index.overlaps() for span in pair}
        assert reported == {a for a in spans if any(a != b and touch(a, b) for b in spans)}
