from pyinfra_cilium.cilium.objects.status import (
    PoolUse,
    Session,
    evaluate_conditions,
    get_pool_usage,
    list_sessions,
)
from tests.cilium.objects.support import live


def reporting(kind, *conditions):
    keys = ("type", "status", "observedGeneration", "message")
    status = {"conditions": [dict(zip(keys, condition, strict=True)) for condition in conditions]}
    return live(kind, "x", {}, generation=2) | {"status": status}


def judged(obj, version="1.19.5", values=None):
    return [
        (verdict.condition, verdict.settled) for verdict in evaluate_conditions([obj], version, values or {})
    ]


def test_a_fault_counts_only_at_the_current_generation():
    def config(status, generation):
        return reporting("CiliumBGPClusterConfig", ("cilium.io/NoMatchingNode", status, generation, "none"))

    assert judged(config("True", 2)) == [("NoMatchingNode", True)]
    assert judged(config("False", 2)) == []
    assert judged(config("True", 1)) == judged(config("False", 1)) == [("", False)]


def test_nothing_is_awaited_from_what_never_reports():
    silent = reporting("CiliumBGPPeerConfig")
    assert judged(silent) == [("", False)]
    assert judged(silent, "1.16.5") == []
    assert judged(silent, values={"bgpControlPlane": {"statusReport": {"enabled": False}}}) == []
    assert (
        judged(reporting("CiliumL2AnnouncementPolicy")) == judged(reporting("CiliumBGPAdvertisement")) == []
    )


def test_an_edited_pool_is_judged_by_its_counters():
    counters = ("cilium.io/IPsTotal", "Unknown", 2, "256"), ("cilium.io/IPsUsed", "Unknown", 2, "3")
    for status, expected in (("False", []), ("True", [("PoolConflict", True)])):
        pool = reporting("CiliumLoadBalancerIPPool", ("cilium.io/PoolConflict", status, 1, ""), *counters)
        assert judged(pool) == expected
    assert get_pool_usage([pool, reporting("CiliumLoadBalancerIPPool")]) == [
        PoolUse("x", 256, 3),
        PoolUse("x", None, None),
    ]


def test_a_session_is_established_only_with_the_peer_that_the_spec_names():
    def peers(*rows):
        listed = [{"name": n, "peerAddress": a, "peerASN": 1, "peeringState": "established"} for n, a in rows]
        return {"bgpInstances": [{"name": "main", "peers": listed}]}

    spec = peers(("up", "10.0.0.1"), ("moved", "10.0.0.2"), ("new", "10.0.0.3"))
    config = live("CiliumBGPNodeConfig", "node1", spec) | {
        "status": peers(("up", "10.0.0.1"), ("moved", "10.0.0.9"))
    }
    assert list_sessions([config]) == [
        Session("node1", "10.0.0.1", 1, "established", True),
        Session("node1", "10.0.0.2", 1, "not reported", False),
        Session("node1", "10.0.0.3", 1, "not reported", False),
    ]


def test_a_new_pool_is_not_free_of_conflicts_before_it_is_counted():
    pool = reporting("CiliumLoadBalancerIPPool", ("cilium.io/PoolConflict", "False", 2, ""))
    assert judged(pool) == [("", False)]
