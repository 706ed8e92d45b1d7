import random
from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks import bgp
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.selectors import LabelIndex
from tests.cilium.objects.support import (
    NODES,
    SHORT,
    checked,
    cluster,
    ids,
    live,
    long_form,
    objects_of,
    ours,
    policy,
)

SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "auth", "namespace": "kube-system"}}
TWICE = [{"name": name, "peerAddress": "192.0.2.1", "peerConfigRef": {"name": "tor"}} for name in "ab"]


def rack(name):
    return {"nodeSelector": {"matchLabels": {"rack": name}}}


def override(node="node1", **instance):
    spec = {"bgpInstances": [{"name": "main"} | instance]}
    return {"cilium_bgp_node_config_overrides": [{"name": node, "spec": spec}]}


@pytest.mark.parametrize("version", ["1.16.19", "1.18.11", "1.20.0"])
@pytest.mark.parametrize("observed", [cluster(), Observed()], ids=["live", "not there yet"])
def test_sound_inventories_pass(version, observed):
    with_password = SHORT | {"cilium_bgp_password": "x"}
    for data in ({}, with_password, policy(), long_form(config=rack("a")) | override(peers=[{"name": "r1"}])):
        assert checked(bgp, data, observed, version) == []


@pytest.mark.parametrize(
    ("data", "id", "said"),
    [
        (long_form(peer={"peerConfigRef": {"name": "top"}}), "bgp-peer-config", "one of: tor"),
        (long_form(peer={"peerConfigRef": None}), "bgp-nothing-advertised", "no peerConfigRef"),
        (long_form(peer={"peerAddress": None}), "bgp-address", "no peerAddress"),
        (long_form(peer={"peerAddress": "0.0.0.0"}), "bgp-address", "no router's"),
        (long_form(instance={"peers": TWICE}), "bgp-address", "2 peers at 192.0.2.1"),
        (long_form(instance={"localASN": None}), "bgp-asn", "no localASN"),
        (long_form(peer={"peerASN": 23456}), "bgp-asn", "placeholder"),
        (long_form(config=rack("z")), "bgp-no-node", "CiliumBGPClusterConfig/bgp"),
        (long_form(peer_config={"authSecretRef": "auth"}), "bgp-auth-secret", "Secret/kube-system/auth"),
        (
            long_form(peer_config={"timers": {"holdTimeSeconds": 9}}),
            "bgp-timers",
            "keepAliveTimeSeconds to 3",
        ),
        (long_form(entry={"selector": None}), "bgp-no-selector", "announces no Service"),
        (long_form(entry={"service": None}), "bgp-advertisement", 'needs the field "service"'),
        (
            long_form(entry={"advertisementType": "PodCIDR", "service": None}),
            "bgp-advertisement",
            "no selector",
        ),
        (long_form() | {"cilium_bgp_advertisements": []}, "bgp-advertisement", "matches no"),
        (long_form() | override("node9"), "bgp-override", "no node has that name"),
        (long_form() | override(name="other"), "bgp-override", 'instance "other"'),
        (long_form() | override(peers=[{"name": "r2"}]), "bgp-override", 'peer "r2"'),
        (long_form(config=rack("b")) | override(), "bgp-override", 'instance "main"'),
        (SHORT | long_form(config=rack("b")), "bgp-node-conflict", "both select node3,"),
        # What refers to a refused object is no second mistake.
        (long_form(peer_config={"timer": {}}), "unknown-field", "timers"),
    ],
)
def test_each_fault_is_one_finding(data, id, said):
    (finding,) = checked(bgp, data)
    assert finding.id == id
    assert said in finding.message


def test_what_a_cluster_may_yet_get_is_not_refused():
    data = long_form(config=rack("z"), peer_config={"authSecretRef": "auth"}) | override("node9")
    assert checked(bgp, data, Observed()) == []
    assert (
        checked(bgp, long_form() | override("node9"), cluster(hosts=[HostState("10.0.0.9", "node9")])) == []
    )


def test_an_asn_may_come_from_overrides_or_from_the_peer():
    data = long_form(instance={"localASN": None}, peer={"peerASN": None})
    assert checked(bgp, data | override(localASN=7)) == []
    assert ids(checked(bgp, long_form(peer={"peerASN": None}), version="1.16.9")) == ["bgp-asn"]


def test_a_reference_holds_if_its_target_stays():
    data = long_form() | {"cilium_bgp_peer_configs": []}
    target = objects_of(long_form())["CiliumBGPPeerConfig/tor"]
    assert checked(bgp, data, cluster(target)) == checked(bgp, data | {"cilium_manifests": [target]}) == []
    assert "bgp-peer-config" in ids(checked(bgp, data, cluster(ours(target))))


def test_an_auth_secret_needs_the_key_password():
    data = long_form(peer_config={"authSecretRef": "auth"})
    assert checked(bgp, data, cluster(SECRET | {"data": {"password": "eA=="}})) == []
    assert checked(bgp, data | {"cilium_manifests": [SECRET | {"stringData": {"password": "x"}}]}) == []
    (finding,) = checked(bgp, data, cluster(SECRET | {"data": {"pass": "eA=="}}))
    assert 'no key "password"' in finding.message


def test_only_clashes_with_our_objects_count():
    theirs = [live("CiliumBGPClusterConfig", name, rack("b")) for name in "xy"]
    assert checked(bgp, long_form(config=rack("a")), cluster(*theirs)) == []
    assert ids(checked(bgp, long_form(), cluster(*theirs))) == ["bgp-node-conflict"]


def test_a_live_policy_masks_v2_and_then_blocks_the_upgrade():
    old = live("CiliumBGPPeeringPolicy", "old", {})
    assert ids(checked(bgp, long_form(), cluster(old), "1.18.0")) == ["bgp-node-conflict"]
    assert ids(checked(bgp, {}, cluster(old))) == ["bgp-v1-policy"]
    assert checked(bgp, policy(), cluster(old)) == checked(bgp, long_form(), cluster(ours(old))) == []
    assert checked(bgp, SHORT, cluster(live("CiliumBGPPeeringPolicy", "01-bgp-peering-policy", {}))) == []
    annotated = replace(NODES[0], annotations={"cilium.io/bgp-virtual-router.64513": "router-id=10.0.0.1"})
    assert ids(checked(bgp, policy(), cluster(old, nodes=[annotated]))) == ["bgp-v1-annotation"]


def test_the_index_selects_what_the_definition_selects():
    rng = random.Random(1)
    things = {
        str(n): {key: rng.choice("xy") for key in rng.sample("abc", rng.randrange(4))} for n in range(30)
    }
    holds = {
        "In": lambda value, term: value in term["values"],
        "NotIn": lambda value, term: value not in term["values"],
        "Exists": lambda value, term: value is not None,
        "DoesNotExist": lambda value, term: value is None,
    }
    index = LabelIndex(things)
    for _ in range(200):
        terms = [
            {"key": rng.choice("abc"), "operator": rng.choice(list(holds)), "values": rng.sample("xyz", 2)}
            for _ in range(rng.randrange(3))
        ]
        assert index.select({"matchExpressions": terms}) == {
            name
            for name, labels in things.items()
            if all(holds[t["operator"]](labels.get(t["key"]), t) for t in terms)
        }
