import copy
import os
import random
from base64 import b64decode
from pathlib import Path

import pytest
from jinja2 import Template

from pyinfra_cilium.cilium.checks import bgp, pools
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects.assemble import build_manifests, list_referenced_secrets
from pyinfra_cilium.cilium.objects.kinds import KINDS
from pyinfra_cilium.cilium.objects.resets import describe_session_resets
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.core.yaml_loader import parse_trusted
from pyinfra_cilium.kube.objects import Ref
from tests.cilium.objects.support import (
    ALL,
    SHORT,
    build_settings,
    built,
    cluster,
    ids,
    live,
    long_form,
    objects_of,
    ours,
    policy,
)

POOLS = "cilium_loadbalancer_ip_pools"
OLD_POLICY = Ref("cilium.io", "CiliumBGPPeeringPolicy", "", "01-bgp-peering-policy")


def pool(**item):
    return {POOLS: [{"name": "edge", **item}]}


def test_silence_differs_from_an_empty_list():
    assert built({})[0].by_setting == {}
    manifests, _ = built({POOLS: [], "cilium_bgp": False})
    assert manifests.by_setting == {POOLS: [], "cilium_bgp": []}
    assert not manifests.replaces


def test_the_short_form_has_the_names_and_specs_of_k3s_ansible():
    specs = {name: obj["spec"] for name, obj in objects_of(SHORT).items()}
    peer = {
        "name": "peer-64512-1",
        "peerASN": 64512,
        "peerAddress": "192.0.2.1",
        "peerConfigRef": {"name": "cilium-peer"},
    }
    services = {"advertisementType": "Service", "service": {"addresses": ["LoadBalancerIP"]}, "selector": ALL}
    assert specs == {
        "CiliumLoadBalancerIPPool/01-lb-pool": {"blocks": [{"cidr": "198.51.100.0/24"}]},
        "CiliumBGPAdvertisement/cilium-pod-cidrs": {"advertisements": [{"advertisementType": "PodCIDR"}]},
        "CiliumBGPAdvertisement/cilium-lb-services": {"advertisements": [services]},
        "CiliumBGPPeerConfig/cilium-peer": {
            "ebgpMultihop": 10,
            "timers": {"connectRetryTimeSeconds": 120, "holdTimeSeconds": 90, "keepAliveTimeSeconds": 30},
            "gracefulRestart": {"enabled": True, "restartTimeSeconds": 120},
            "families": [
                {"afi": "ipv4", "safi": "unicast", "advertisements": {"matchLabels": {"advertise": "bgp"}}}
            ],
        },
        "CiliumBGPClusterConfig/cilium-bgp": {
            "nodeSelector": ALL,
            "bgpInstances": [{"name": "instance-64513", "localASN": 64513, "peers": [peer]}],
        },
    }
    assert built(SHORT)[0].replaces == {OLD_POLICY}


@pytest.mark.skipif(not os.environ.get("K3S_ANSIBLE_DIR"), reason="needs K3S_ANSIBLE_DIR")
@pytest.mark.parametrize(
    ("block", "export", "count"), [("10.1.0.0/24", True, 0), ("10.1.0.1-10.1.0.9", False, 2)]
)
def test_the_short_form_equals_what_the_role_renders(block, export, count):
    path = Path(os.environ["K3S_ANSIBLE_DIR"], "roles/k3s_server_post/templates/cilium.crs.j2")
    neighbors = [{"peer_address": f"10.0.0.{n + 1}", "peer_asn": f"6500{n}"} for n in range(count)]
    data = SHORT | {
        "cilium_bgp_lb_cidr": block,
        "cilium_exportPodCIDR": export,
        "cilium_bgp_neighbors": neighbors,
    }
    rendered = Template(path.read_text(), trim_blocks=True).render(data, _cilium_bgp_neighbors=neighbors)
    assert objects_of(data) == {str(Ref.of(obj)): obj for obj in parse_trusted(rendered)}


def test_the_short_form_invents_no_pool_and_can_keep_pods_quiet():
    objects = objects_of(SHORT | {"cilium_bgp_lb_cidr": None, "cilium_exportPodCIDR": "false"})
    assert [name.partition("/")[2] for name in objects] == ["cilium-lb-services", "cilium-peer", "cilium-bgp"]


@pytest.mark.parametrize(("typed", "stop"), [("10.0.0.1 - 10.0.0.9", "10.0.0.9"), ("10.0.0.1", "10.0.0.1")])
def test_the_short_pool_takes_a_range_or_one_address(typed, stop):
    spec = objects_of(SHORT | {"cilium_bgp_lb_cidr": typed})["CiliumLoadBalancerIPPool/01-lb-pool"]["spec"]
    assert spec == {"blocks": [{"start": "10.0.0.1", "stop": stop}]}


@pytest.mark.parametrize(
    ("data", "values", "families"),
    [
        ({"cilium_bgp_peer_address": "2001:db8::1"}, {}, ["ipv4", "ipv6"]),
        (pool(cidrs=["2001:db8:1::/112"]), {}, ["ipv4", "ipv6"]),
        ({}, {"ipv6": {"enabled": True}}, ["ipv4", "ipv6"]),
        (
            {"cilium_bgp_peer_address": "2001:db8::1", "cilium_bgp_lb_cidr": None},
            {"ipv4": {"enabled": False}},
            ["ipv6"],
        ),
    ],
)
def test_ipv6_adds_its_family(data, values, families):
    spec = objects_of(SHORT | data, values=values)["CiliumBGPPeerConfig/cilium-peer"]["spec"]
    assert [family["afi"] for family in spec["families"]] == families


def test_each_neighbour_reaches_its_own_password():
    neighbors = [
        {"peer_address": "2001:db8::1", "peer_asn": 1, "password": 'a"b: ü'},
        {"peer_address": "192.0.2.2", "peer_asn": 2},
    ]
    data = SHORT | {"cilium_bgp_neighbors": neighbors, "cilium_bgp_password": "shared"}
    objects = objects_of(data, values={"bgpControlPlane": {"secretsNamespace": {"name": "bgp"}}})
    passwords = []
    for peer in objects["CiliumBGPClusterConfig/cilium-bgp"]["spec"]["bgpInstances"][0]["peers"]:
        secret = objects[f"CiliumBGPPeerConfig/{peer['peerConfigRef']['name']}"]["spec"]["authSecretRef"]
        passwords.append(b64decode(objects[f"Secret/bgp/{secret}"]["data"]["password"]).decode())
    assert passwords == ['a"b: ü', "shared"]
    assert next(iter(objects)).startswith("Secret/")


def test_a_pool_takes_kubesprays_keys_and_the_crds():
    item = pool(
        cidrs="10.0.10.0/24",
        ranges=[{"start": "10.0.20.1", "stop": "10.0.20.9"}, {"start": "10.0.30.1"}],
        blocks=[{"cidr": "2001:db8::/112"}],
        allowFirstLastIPs=True,
        disabled="false",
        serviceSelector={"matchLabels": {"routed": True, "rack": 1}},
    )
    assert objects_of(item)["CiliumLoadBalancerIPPool/edge"]["spec"] == {
        "blocks": [
            {"cidr": "10.0.10.0/24"},
            {"start": "10.0.20.1", "stop": "10.0.20.9"},
            {"start": "10.0.30.1", "stop": "10.0.30.1"},
            {"cidr": "2001:db8::/112"},
        ],
        "allowFirstLastIPs": "Yes",
        "disabled": False,
        "serviceSelector": {"matchLabels": {"routed": "true", "rack": "1"}},
    }


def test_text_stays_text():
    text = '"}, {{ 7*7 }} <a>\n---\n\U0001f600 \\'
    obj = objects_of(pool(cidrs=["10.0.0.0/24"], annotations={"note": text}))["CiliumLoadBalancerIPPool/edge"]
    assert obj["metadata"] == {"name": "edge", "annotations": {"note": text}}


@pytest.mark.parametrize(("version", "api", "keys"), [("1.17.3", "v2alpha1", 3), ("1.18.0", "v2", 1)])
def test_api_version_and_fields_follow_the_target(version, api, keys):
    reference = {"name": "tor", "group": "cilium.io", "kind": "CiliumBGPPeerConfig"}
    obj = objects_of(long_form(peer={"peerConfigRef": reference, "peerASN": "7"}), version)[
        "CiliumBGPClusterConfig/bgp"
    ]
    (peer,) = obj["spec"]["bgpInstances"][0]["peers"]
    assert (obj["apiVersion"], len(peer["peerConfigRef"]), peer["peerASN"]) == (f"cilium.io/{api}", keys, 7)


def test_a_field_of_a_cilium_newer_than_the_table_is_left_to_its_server():
    assert (
        objects_of(long_form(peer_config={"bfd": {}}), "1.99.0")["CiliumBGPPeerConfig/tor"]["spec"]["bfd"]
        == {}
    )


def attributes(**fields):
    return long_form(entry={"attributes": fields})


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (
            long_form(peer={"peerAsn": 1}),
            'bgpInstances[main].peers[r1].peerAsn: unknown field; did you mean "peerASN"?',
        ),
        (pool(cidr="10.0.0.0/24"), 'pools[edge].cidr: unknown field; did you mean "cidrs"?'),
        ({"cilium_bgp_peer_configs": [{"name": "a", "spec": {}, "timers": {}}]}, 'belongs under "spec"'),
        (long_form(peer_config={"transport": {"localPort": 1790}}), "is gone after Cilium 1.17"),
        (long_form(peer_config={"transport": {"sourceInterface": "lo"}}), "needs Cilium 1.19"),
        (long_form(instance={"localASN": "AS64513"}), "from 1 to 4294967295"),
        (long_form(instance={"localASN": True}), "from 1 to 4294967295"),
        (long_form(peer={"peerAddress": "192.0.2.1/32"}), "bare address"),
        (long_form(peer={"name": None}), "peers[0].name: is required"),
        (long_form(instance={"peers": [{"name": "a"}, {"name": "a"}]}), 'two entries are named "a"'),
        (long_form(config={"bgpInstances": [{"name": f"i{n}"} for n in range(17)]}), "at most 16"),
        (long_form(entry={"advertisementType": "service"}), 'did you mean "Service"?'),
        (
            long_form(entry={"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}),
            "needs values",
        ),
        (attributes(communities={"standard": [3900010]}), "must be in quotes"),
        (attributes(communities={"standard": ["65536:1"]}), "up to 65535"),
        (pool(), "has no addresses"),
        (pool(cidrs=["10.0.0.1"]), "with a prefix length"),
        (pool(ranges=[{"start": "10.0.0.9", "stop": "10.0.0.1"}]), "must rise"),
        (pool(blocks=[{"cidr": "10.0.0.0/24", "start": "10.0.0.1"}]), "either cidr, or start"),
        (pool(cidrs=["10.0.0.0/24"], spec={}), "both spec and cidrs"),
        (pool(name="Edge_1", cidrs=["10.0.0.0/24"]), "lower-case"),
        (pool(apiVersion="cilium.io/v2"), "list it in cilium_manifests"),
        (SHORT | pool(name="01-lb-pool", cidrs=["10.0.0.0/24"]), f"in {POOLS}, cilium_bgp"),
        (SHORT | {"cilium_bgp_peer_address": None}, "cilium_bgp_peer_address: is required"),
        (SHORT | {"cilium_bgp_my_asn": 0}, "cilium_bgp_my_asn: 0 must be"),
        (SHORT | {"cilium_bgp_lb_cidr": "10.0.0.1-20"}, "rising range"),
        (SHORT | {"cilium_bgp_password": "hunter2" * 12}, "80 bytes"),
        ({"cilium_manifests": [{"apiVersion": "v1", "kind": "ConfigMap"}]}, "[0].metadata.name: is required"),
        (
            {"cilium_manifests": [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "../x"}}]},
            "without spaces",
        ),
        (
            {"cilium_manifests": [live("CiliumBGPPeerConfig", "a", {"timer": {}})]},
            "[CiliumBGPPeerConfig/a].spec.timer",
        ),
    ],
)
def test_a_mistake_is_one_finding_that_says_where(data, said):
    (finding,) = built(data, "1.18.4")[1]
    assert finding.level == "invalid"
    assert said in finding.message
    assert "hunter2" not in finding.message


def test_short_settings_without_the_switch_are_noted():
    assert ids(built({"cilium_bgp_peer_address": "192.0.2.1"})[1]) == ["bgp-unused"]


def test_manifests_are_flattened_ordered_and_brought_to_the_target():
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "s", "namespace": "n"},
        "stringData": {"pin": 12},
    }
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "n"}}
    saved = live(
        "CiliumLoadBalancerIPPool", "p", {"blocks": [{"cidr": "10.0.0.0/24"}]}, namespace="n", uid="1"
    )
    settings = build_settings({"cilium_manifests": [{"kind": "List", "items": [saved, secret, namespace]}]})
    before = copy.deepcopy(settings.manifests)
    manifests, findings = build_manifests(settings, "1.17.0", {})
    assert findings == []
    assert [str(Ref.of(obj)) for obj in manifests.objects] == [
        "Namespace/n",
        "Secret/n/s",
        "CiliumLoadBalancerIPPool/p",
    ]
    assert manifests.objects[1] == {key: secret[key] for key in secret if key != "stringData"} | {
        "data": {"pin": "MTI="}
    }
    assert manifests.objects[2]["apiVersion"] == "cilium.io/v2alpha1"
    assert settings.manifests == before


def test_a_policy_stays_v1_while_cilium_serves_it():
    manifests, _ = built(SHORT | policy(name=OLD_POLICY.name), "1.18.0")
    assert OLD_POLICY in map(Ref.of, manifests.objects)
    assert not manifests.replaces


def test_a_policy_converts_field_by_field():
    rule = {"selectorType": "CiliumLoadBalancerIPPool", "localPreference": 50}
    neighbor = {"peerPort": 1179, "authSecretRef": "s", "eBGPMultihopTTL": 4, "holdTimeSeconds": 60}
    router = {
        "exportPodCIDR": True,
        "serviceAdvertisements": ["ClusterIP", "LoadBalancerIP"],
        "podIPPoolSelector": {},
    }
    data = policy(
        neighbor | {"gracefulRestart": {"enabled": True}, "advertisedPathAttributes": [rule]}, router
    )
    advertisement, peer_config, config = objects_of(data).values()
    services = {"advertisementType": "Service", "selector": ALL}
    assert advertisement["spec"]["advertisements"] == [
        {"advertisementType": "PodCIDR"},
        {"advertisementType": "CiliumPodIPPool", "selector": {}},
        services | {"service": {"addresses": ["LoadBalancerIP"]}, "attributes": {"localPreference": 50}},
        services | {"service": {"addresses": ["ClusterIP"]}},
    ]
    selects = {"safi": "unicast", "advertisements": {"matchLabels": advertisement["metadata"]["labels"]}}
    assert peer_config["spec"] == {
        "authSecretRef": "s",
        "gracefulRestart": {"enabled": True},
        "ebgpMultihop": 4,
        "transport": {"peerPort": 1179},
        "timers": {"holdTimeSeconds": 60},
        "families": [{"afi": "ipv4", **selects}, {"afi": "ipv6", **selects}],
    }
    (peer,) = config["spec"]["bgpInstances"][0]["peers"]
    assert (peer["peerAddress"], peer["peerConfigRef"]["name"]) == (
        "192.0.2.1",
        peer_config["metadata"]["name"],
    )
    assert built(data)[0].replaces == {OLD_POLICY._replace(name="old")}


def test_a_policy_field_without_an_equivalent_is_refused():
    rule = {"selectorType": "CiliumLoadBalancerIPPool", "selector": {"matchLabels": {"a": "b"}}}
    (finding,) = built(policy({"advertisedPathAttributes": [rule]}))[1]
    assert finding.id == "bgp-v1-field"
    assert "virtualRouters[0].neighbors[0].advertisedPathAttributes[0].selector" in finding.message


def test_referenced_secrets():
    data = long_form(peer_config={"authSecretRef": "a"}) | policy({"authSecretRef": "b"})
    data["cilium_manifests"] = [live("CiliumBGPPeerConfig", n, {"authSecretRef": n}) for n in ("c", "../d")]
    refs = list_referenced_secrets(build_settings(data), {"encryption": {"enabled": True}})
    assert refs == {Ref("", "Secret", "kube-system", name) for name in ("a", "b", "c", "cilium-ipsec-keys")}


def test_the_plan_warns_of_resets_and_only_of_those():
    def resets(data, *objects):
        return describe_session_resets(built(data)[0], cluster(*objects))

    running = [ours(obj) for obj in objects_of(SHORT).values()]
    assert resets(SHORT) == resets(SHORT | {"cilium_bgp_lb_cidr": "10.0.0.0/24"}, *running) == []
    assert "with 192.0.2.1" in resets(SHORT | {"cilium_bgp_peer_asn": 1}, *running)[0]
    assert "gives way to BGP v2" in resets(SHORT, live(OLD_POLICY.kind, OLD_POLICY.name, {}))[0]


def test_damaged_input_gives_findings_and_never_an_exception():
    sound = long_form() | policy() | pool(cidrs=["10.0.0.0/24"], ranges=[{"start": "10.1.0.1"}])
    sound["cilium_bgp_node_config_overrides"] = [
        {"name": "node1", "spec": {"bgpInstances": [{"name": "main"}]}}
    ]
    sound["cilium_l2_announcement_policies"] = [{"name": "lan", "loadBalancerIPs": True, "nodeSelector": ALL}]
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"a": "b"}}
    sound["cilium_manifests"] = [{"kind": "List", "items": [secret, live("CiliumBGPPeerConfig", "m", {})]}]
    junk = [None, "", "x", 0, -1, 1.5, True, [], [None], [[]], {}, {"name": []}, {"a": {}}, *KINDS]
    rng, refused = random.Random(4), 0
    for _ in range(400):
        node = data = copy.deepcopy(sound)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.15:
                break
            node = node[key]
        node[key] = rng.choice(junk)
        settings, version = load_cluster({"cp1": data})[0], rng.choice(["1.16.0", "1.18.0", "1.20.0"])
        manifests, findings = build_manifests(settings, version, {})
        desired = Desired(settings, version, {"l2announcements": {"enabled": True}}, manifests)
        list_referenced_secrets(settings, {})
        assert all(f.message for module in (bgp, pools) for f in module.check(desired, cluster()))
        refused += bool(findings)
    assert refused > 200
