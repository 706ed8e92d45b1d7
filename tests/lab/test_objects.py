"""BGP, pools and other objects: the inventory is the truth."""

import base64
import hashlib
import json
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from lab.process import wait_for
from tests.lab.support import (
    BGP,
    DEPLOY,
    OPERATOR,
    SECRETS,
    assert_no_changes,
    assert_rejected,
    build_config_map,
    get_agent_config_values,
    get_cilium_objects,
    get_pod_uids,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)

POOLS = "ciliumloadbalancerippools"
KEY = "3 rfc4106(gcm(aes)) " + "ab12" * 10 + " 128"
NEXT_KEY = "3 rfc4106(gcm(aes)) " + "cd34" * 10 + " 128"


def build_pools(*items):
    return {"cilium_loadbalancer_ip_pools": list(items)}


def build_pool(name, third, **more):
    return {"name": name, "cidrs": [f"198.51.{third}.0/24"], **more}


def build_pool_object(name, third, **metadata):
    return {
        "apiVersion": "cilium.io/v2",
        "kind": "CiliumLoadBalancerIPPool",
        "metadata": {"name": name, **metadata},
        "spec": {"blocks": [{"cidr": f"198.51.{third}.0/24"}], "allowFirstLastIPs": "No"},
    }


@pytest.mark.parametrize(
    ("version", "api"),
    [
        ("1.16.19", "v2alpha1"),
        ("1.17.17", "v2alpha1"),
        ("1.18.11", "v2"),
        ("1.20.0", "v2"),
    ],
)
def test_each_minor_gets_the_api_that_it_serves(lab, version, api):
    data = BGP | {
        "cilium_chart": lab.chart_archive(version),
        "cilium_kube_proxy_replacement": True,
        "cilium_l2_announcement_policies": [{"name": "lan", "spec": {"loadBalancerIPs": True}}],
        "cilium_bgp_password": "open sesame",
        "cilium_bgp_wait": True,
    }
    run_expecting_success(lab, data)
    assert list(get_cilium_objects(lab, "ciliumbgpclusterconfigs", api)) == ["cilium-bgp"]
    assert list(get_cilium_objects(lab, "ciliuml2announcementpolicies", "v2alpha1")) == ["lan"]
    assert_no_changes(lab, data)


def test_pools_follow_the_inventory(lab):
    run_expecting_success(
        lab, build_pools(build_pool("old", 1), build_pool("kept", 2, allowFirstLastIPs="No"))
    )
    before = get_pod_uids(lab)
    lab.cluster.apply(build_pool_object("theirs", 9))
    assert "write cilium_loadbalancer_ip_pools=[]" in assert_rejected(lab, {"cilium_extra_values": {}})

    renamed = build_pools(build_pool("new", 3), build_pool("kept", 2))
    assert re.search(r"- CiliumLoadBalancerIPPool/old +no longer in the inventory", run_dry(lab, renamed))
    mark = lab.cluster.mark()
    run_expecting_success(lab, renamed)
    order = [(write.verb, write.name) for write in lab.cluster.writes(since=mark) if write.resource == POOLS]
    assert order[-1] == ("delete", "old")
    assert set(get_cilium_objects(lab, POOLS)) == {"new", "kept", "theirs"}
    assert "allowFirstLastIPs" not in get_cilium_objects(lab, POOLS)["kept"]["spec"]

    edit = {"spec": {"blocks": [{"cidr": "198.51.7.0/24"}], "serviceSelector": {"matchLabels": {"a": "b"}}}}
    lab.cluster.patch(f"/apis/cilium.io/v2/{POOLS}/kept", edit)
    assert "spec.serviceSelector.matchLabels.a: b → (unset)" in run_dry(lab, renamed)
    run_expecting_success(lab, renamed)
    assert get_cilium_objects(lab, POOLS)["kept"]["spec"] == {
        "blocks": [{"cidr": "198.51.2.0/24"}],
        "disabled": False,
    }
    assert_no_changes(lab, renamed)

    run_expecting_success(lab, build_pools())
    assert (set(get_cilium_objects(lab, POOLS)), get_pod_uids(lab), len(lab.cluster.revisions())) == (
        {"theirs"},
        before,
        1,
    )


def test_a_hand_made_object_is_taken_over_in_place_and_a_managed_one_is_not(lab):
    run_expecting_success(lab)
    lab.cluster.apply(build_pool_object("manual", 1), manager="kubectl")
    lab.cluster.apply(build_pool_object("flux", 2, labels={"kustomize.toolkit.fluxcd.io/name": "infra"}))
    uid = get_cilium_objects(lab, POOLS)["manual"]["metadata"]["uid"]
    assert "CiliumLoadBalancerIPPool/flux is managed by Flux" in assert_rejected(
        lab, build_pools(build_pool("flux", 2))
    )

    run_expecting_success(lab, build_pools(build_pool("manual", 1)))
    taken = get_cilium_objects(lab, POOLS)["manual"]
    assert (taken["metadata"]["uid"], "allowFirstLastIPs" in taken["spec"]) == (uid, False)
    assert_no_changes(lab, build_pools(build_pool("manual", 1)))


def test_a_pool_keeps_the_addresses_of_live_services(lab):
    run_expecting_success(lab, build_pools(build_pool("edge", 1)))
    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    lab.cluster.apply(
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "shop", "namespace": "default"},
            "spec": spec,
        }
    )
    wait_for(lambda: lab.cluster.get("/api/v1/namespaces/default/services/shop")["status"]["loadBalancer"])
    assert "default/shop" in assert_rejected(lab, build_pools(build_pool("edge", 2)))


def test_manifests_are_all_or_nothing_and_their_namespace_is_never_pruned(lab):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}
    template = lab.script(
        yaml.safe_dump(build_config_map("greeting", "shop", text="{{ greeting }}")), "greeting.yaml.j2"
    )
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "web"},
        "spec": {"ports": [{"port": 80}]},
    }
    good = {"greeting": "hello", "cilium_manifests": [template, namespace, service]}
    bad = [service | {"spec": {"ports": [{"port": 99999}]}}, build_config_map("typo") | {"datta": {}}]
    output = assert_rejected(lab, good | {"cilium_manifests": [template, namespace, *bad]})
    assert "spec.ports[0].port" in output
    assert ".datta" in output

    run_expecting_success(lab, good)
    assert lab.cluster.get("/api/v1/namespaces/shop/configmaps/greeting")["data"] == {"text": "hello"}
    assert_no_changes(lab, good)
    run_expecting_success(lab, {"cilium_manifests": []})
    assert lab.cluster.get("/api/v1/namespaces/shop/configmaps/greeting") is None
    assert lab.cluster.get("/api/v1/namespaces/default/services/web") is None
    assert lab.cluster.get("/api/v1/namespaces/shop")["status"]["phase"] == "Active"


def test_peers_of_inactive_hosts_are_kept(lab):
    def peer(number):
        return {f"cilium_bgp_neighbors__{number}": [{"peer_address": f"192.0.2.{number}", "peer_asn": 64512}]}

    hosts = [(lab.host(f"node{number}"), peer(number)) for number in (1, 2)]
    run_expecting_success(lab, BGP, "-y", "--limit", "node1", hosts=hosts)
    [instance] = get_cilium_objects(lab, "ciliumbgpclusterconfigs")["cilium-bgp"]["spec"]["bgpInstances"]
    assert [each["peerAddress"] for each in instance["peers"]] == ["192.0.2.1", "192.0.2.2"]

    mark = lab.cluster.mark()
    assert ": no change" in run_expecting_failure(
        lab, BGP, hosts=[hosts[0], (hosts[1][0], peer(2) | {"ssh_port": lab.dead_port})]
    )
    assert lab.cluster.writes(since=mark) == []


@pytest.mark.parametrize("operator", ["simulated", pytest.param("real", marks=pytest.mark.real_operator)])
def test_bad_operator_condition_fails_every_run(lab, operator):
    if operator == "real":
        lab.cluster.use_real_operator()
    run_expecting_success(lab, BGP)
    overlapping = (
        BGP | build_pools(build_pool("second", 100)) | {"cilium_allow": ["pool-overlap"], "cilium_timeout": 2}
    )
    for _ in range(2):
        assert "PoolConflict" in run_expecting_failure(lab, overlapping)
    run_expecting_success(lab, BGP | build_pools())


def test_sessions_are_reported_and_awaited_on_request(lab):
    lab.cluster.faults.bgp_down("192.0.2.1")
    assert "BGP sessions: 0/3 established" in run_expecting_success(lab, BGP)
    assert "node1 to 192.0.2.1 (active)" in run_expecting_failure(
        lab, BGP | {"cilium_bgp_wait": True, "cilium_timeout": 1}
    )
    assert len(lab.cluster.revisions()) == 1


def test_a_thousand_overrides_take_a_constant_number_of_requests_to_compare(lab):
    def overrides(count):
        spec = {"bgpInstances": [{"name": "instance-64513", "localPort": 1790}]}
        items = [{"name": f"node{number + 1}", "spec": spec} for number in range(count)]
        return BGP | {"cilium_bgp_node_config_overrides": items, "cilium_allow": ["bgp-override"]}

    verbs = []
    for count in (3, 1000):
        run_expecting_success(lab, overrides(count))
        mark = lab.cluster.mark()
        assert_no_changes(lab, overrides(count))
        verbs.append(Counter(request.verb for request in lab.cluster.requests(since=mark)))
    assert len(get_cilium_objects(lab, "ciliumbgpnodeconfigoverrides")) == 1000
    assert verbs[0] == verbs[1]


def test_gateway_crds_that_come_late_restart_the_operator_alone(lab):
    bundle = yaml.dump_all(lab.gateway_crds(), Dumper=yaml.CSafeDumper).encode()
    enabled = {"cilium_gateway_api_enabled": True, "cilium_kube_proxy_replacement": True}
    assert "gateway_api_enabled" in assert_rejected(lab, enabled)
    run_expecting_success(lab, enabled | {"cilium_allow": ["gateway-crds"]})
    agents, generation = (
        lab.cluster.pod_uids("k8s-app=cilium"),
        lab.cluster.get(OPERATOR)["metadata"]["generation"],
    )

    data = enabled | {"gateway_api_enabled": True, "gateway_api_url": lab.mirror.add("/gateway.yaml", bundle)}
    assert "its SHA-256 is" in assert_rejected(lab, data)
    data["gateway_api_sha256"] = hashlib.sha256(bundle).hexdigest()
    run_expecting_success(lab, data)
    assert lab.cluster.get("/apis/gateway.networking.k8s.io/v1/gatewayclasses/cilium")
    assert lab.cluster.get(OPERATOR)["metadata"]["generation"] == generation + 1
    assert lab.cluster.pod_uids("k8s-app=cilium") == agents
    lab.mirror.requests.clear()
    assert_no_changes(lab, data)
    assert not lab.mirror.requests


def test_keys_reach_their_secrets_and_nothing_else(lab):
    def stored():
        return base64.b64decode(lab.cluster.get(f"{SECRETS}/cilium-ipsec-keys")["data"]["keys"]).decode()

    def data(key, password):
        return BGP | {
            "cilium_encryption_enabled": True,
            "cilium_ipsec_key": base64.b64encode(key.encode()).decode(),
            "cilium_bgp_password": password,
            "https_proxy": f"http://me:proxy-word@127.0.0.1:{lab.dead_port}",
            "cilium_extra_values": {"extraEnv": [{"name": "API_TOKEN", "value": f"{password}-token"}]},
        }

    secrets = "ab12ab12", "cd34cd34", "first-word", "next-word", "proxy-word"
    run, seen = (
        lab.start(DEPLOY, "-y", "--diff", "-vvv", "--json", "--debug", data=data(KEY, "first-word")),
        set(),
    )
    while run.running:
        seen |= {get_command_line(path) for path in Path("/proc").glob("[0-9]*/cmdline")}
    first = run.wait()
    assert first.code == 0, first
    assert any("cilium install" in line for line in seen)
    assert stored() == KEY.replace("3 ", "3+ ")
    assert get_agent_config_values(lab, "enable-ipsec") == {"true"}

    assert "[ipsec-rotation]" in assert_rejected(
        lab, data(NEXT_KEY, "first-word") | {"cilium_version": "1.19.6", "cilium_allow": ["downgrade"]}
    )
    second = run_expecting_success(lab, data(NEXT_KEY, "next-word"), "-y", "--diff", "-vvv")
    assert stored() == NEXT_KEY.replace("3 ", "4+ ")
    assert "the last key is still spreading" in assert_rejected(lab, data(KEY, "next-word"))
    assert "data.keys: (hidden) → (hidden)" in second

    everything = json.dumps([repr(first), second, list(seen), lab.host().commands()])
    encoded = [
        base64.b64encode(text.encode()).decode()[:12] for text in ("first-word", "next-word", "3+ rfc4106")
    ]
    assert [text for text in (*secrets, *encoded, "LS0tLS1C") if text in everything] == []
    assert not list(lab.host().tmp.iterdir())
    assert_no_changes(lab, data(NEXT_KEY, "next-word"))


def get_command_line(path):
    try:
        return path.read_text(errors="replace").replace("\0", " ")
    except OSError:
        return ""
