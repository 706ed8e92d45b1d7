"""What the checks and verdicts assume, against the real operator."""

import pytest

from lab.process import wait_for
from pyinfra_cilium.cilium.objects.status import PoolUse, evaluate_conditions, get_pool_usage
from pyinfra_cilium.core.nested_dict import get_nested
from tests.cilium.objects.support import SHORT, objects_of

pytestmark = [pytest.mark.real_operator, pytest.mark.upstream]


def test_a_pool_edit_keeps_an_address_and_a_renaming_loses_it(lab):
    cluster = lab.cluster
    cluster.use_real_operator()
    lab.host("cp1").cilium("install", "--set", "bgpControlPlane.enabled=true")
    wait_for(lambda: "ciliumloadbalancerippools" in str(cluster.get("/apis/cilium.io/v2")), timeout=60)

    def settle(obj):
        path = cluster.path(cluster.apply(obj))
        wait_for(lambda: all(verdict.settled for verdict in judged(path)))
        return path

    def judged(path):
        return evaluate_conditions([cluster.get(path)], "1.19.5", {})

    def pool(name, ends):
        item = {"name": name, "ranges": [{"start": "203.0.113.5", "stop": "203.0.113.5"} | ends]}
        return objects_of({"cilium_loadbalancer_ip_pools": [item]})[f"CiliumLoadBalancerIPPool/{name}"]

    def address():
        return get_nested(
            cluster.get("/api/v1/namespaces/default/services/web"), "status.loadBalancer.ingress"
        )

    old = settle(pool("old", {}))
    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    cluster.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec})
    held = wait_for(address)
    wider = {"start": "203.0.113.1", "stop": "203.0.113.9"}
    assert judged(settle(pool("old", wider))) == []
    assert get_pool_usage([cluster.get(old)]) == [PoolUse("old", 9, 1)]
    assert address() == held

    new = settle(pool("new", wider))
    assert [verdict.condition for verdict in wait_for(lambda: judged(new))] == ["PoolConflict"]
    cluster.delete(old)
    wait_for(lambda: not judged(new) and address() not in (None, held))

    objects = objects_of(SHORT | {"cilium_bgp_password": "x"})
    peer_config = settle(objects["CiliumBGPPeerConfig/cilium-peer"])
    assert [verdict.condition for verdict in judged(peer_config)] == ["MissingAuthSecret"]
    paths = [settle(obj) for obj in objects.values()]
    wait_for(lambda: not any(map(judged, paths)))
