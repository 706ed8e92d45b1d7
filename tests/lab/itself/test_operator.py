"""The simulated operator and agents, the CRDs that they register, and the real operator as their measure."""

import contextlib
import json

import pytest

from lab.api import ApiError
from lab.process import wait_for

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
V2 = "/apis/cilium.io/v2"
BGP = {"bgpControlPlane": {"enabled": True}, "operator": {"rollOutPods": True}, "rollOutCiliumPods": True}


def deploy(lab, command, version="1.19.5", **values):
    done = lab.host().cilium(
        command, "--version", version, "-f", lab.script(json.dumps(values), "values.yaml")
    )
    assert done.returncode == 0, done.stderr
    lab.cluster.wait_for_rollout()


def wait_until(read, expected, timeout=30):
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: read() == expected, timeout, interval=0.05)
    assert read() == expected


def list_served_versions(cluster, plural):
    crd = cluster.get(f"{CRDS}/{plural}.cilium.io")
    return crd and [version["name"] for version in crd["spec"]["versions"]]


def apply_object(cluster, kind, name, version="v2", **spec):
    obj = {
        "apiVersion": f"cilium.io/{version}",
        "kind": f"Cilium{kind}",
        "metadata": {"name": name},
        "spec": spec,
    }
    wait_for(lambda: f"'Cilium{kind}'" in str(cluster.get(f"/apis/cilium.io/{version}")), 60)
    return cluster.apply(obj)


def build_instances(asn=64513, peer_config="peer"):
    peer = {
        "name": "tor",
        "peerASN": 64512,
        "peerAddress": "192.0.2.1",
        "peerConfigRef": {"name": peer_config},
    }
    return [{"name": "main", "localASN": asn, "peers": [peer]}]


def get_conditions(cluster, plural):
    """Those of the current generation. A counter stands for its number."""
    return {
        obj["metadata"]["name"]: {
            c["type"].removeprefix("cilium.io/"): c["message"] if c["status"] == "Unknown" else c["status"]
            for c in obj.get("status", {}).get("conditions", [])
            if c["observedGeneration"] == obj["metadata"]["generation"]
        }
        for obj in cluster.items(f"{V2}/{plural}")
    }


def test_crds_follow_the_operator_and_never_go_back(lab):
    cluster = lab.cluster
    deploy(lab, "install", "1.17.17")
    wait_until(lambda: list_served_versions(cluster, "ciliumloadbalancerippools"), ["v2alpha1"])
    assert list_served_versions(cluster, "ciliumbgpclusterconfigs") is None
    deploy(lab, "upgrade", "1.18.11", **BGP)
    wait_until(lambda: list_served_versions(cluster, "ciliumbgpclusterconfigs"), ["v2", "v2alpha1"])
    wait_until(lambda: list_served_versions(cluster, "ciliumbgppeeringpolicies"), ["v2alpha1"])
    deploy(lab, "upgrade", "1.17.17")
    assert list_served_versions(cluster, "ciliumloadbalancerippools") == ["v2", "v2alpha1"]


@pytest.mark.parametrize(("cilium", "version"), [("1.16.19", "v2alpha1"), ("1.19.5", "v2")])
def test_crds_validate_and_default(lab, cilium, version):
    cluster = lab.cluster
    deploy(lab, "install", cilium, **BGP)
    assert apply_object(cluster, "LoadBalancerIPPool", "a", version, blocks=[])["spec"]["disabled"] is False
    spec = apply_object(cluster, "BGPPeerConfig", "a", version, timers={"holdTimeSeconds": 60})["spec"]
    assert (spec["ebgpMultihop"], spec["timers"]["keepAliveTimeSeconds"]) == (1, 30)
    for kind, spec, complaint in [
        ("BGPClusterConfig", {"bgpInstances": build_instances(asn=2**32)}, "localASN"),
        ("BGPPeerConfig", {"timer": {}}, "field not declared"),
        ("LoadBalancerIPPool", {"allowFirstLastIPs": "yes"}, "Unsupported value"),
        ("BGPAdvertisement", {"advertisements": [{"advertisementType": "Pods"}]}, "Unsupported value"),
    ]:
        with pytest.raises(ApiError, match=complaint):
            apply_object(cluster, kind, "bad", version, **spec)
    apply_object(cluster, "BGPClusterConfig", "good", version, bgpInstances=build_instances())
    wait_for(
        lambda: (
            str(cluster.items(f"/apis/cilium.io/{version}/ciliumbgpnodeconfigs")).count("'established'") == 3
        )
    )


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.real_operator)])
def test_operator_sets_conditions(lab, real):
    cluster = lab.cluster
    if real:
        cluster.use_real_operator()
    deploy(lab, "install", **BGP)

    def pools():
        return get_conditions(cluster, "ciliumloadbalancerippools")

    def pool(total, used=0, conflict="False"):
        return {
            "PoolConflict": conflict,
            "IPsTotal": f"{total}",
            "IPsAvailable": f"{total - used}",
            "IPsUsed": f"{used}",
        }

    apply_object(
        cluster, "LoadBalancerIPPool", "a", blocks=[{"cidr": "198.51.100.0/29"}], allowFirstLastIPs="No"
    )
    wait_until(pools, {"a": pool(8, used=2)})  # the first and last count as used
    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    cluster.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec})
    wait_until(pools, {"a": pool(8, used=3)})
    service = "/api/v1/namespaces/default/services/web"
    assert (
        wait_for(lambda: cluster.get(service)["status"]["loadBalancer"])["ingress"][0]["ip"] == "198.51.100.1"
    )
    apply_object(
        cluster, "LoadBalancerIPPool", "b", blocks=[{"start": "198.51.100.5", "stop": "198.51.100.14"}]
    )
    wait_until(pools, {"a": pool(8, used=3), "b": pool(10, conflict="True")})
    apply_object(cluster, "LoadBalancerIPPool", "b", blocks=[{"cidr": "203.0.113.0/30"}])
    wait_until(pools, {"a": pool(8, used=3), "b": pool(4)})

    def configs():
        return get_conditions(cluster, "ciliumbgpclusterconfigs")

    def problems(*true):
        kinds = ("NoMatchingNode", "MissingPeerConfigs", "ConflictingClusterConfig")
        return {kind: str(kind in true) for kind in kinds}

    apply_object(cluster, "BGPClusterConfig", "all", bgpInstances=build_instances())
    wait_until(configs, {"all": problems("MissingPeerConfigs")})
    apply_object(cluster, "BGPPeerConfig", "peer", authSecretRef="password")
    for name, node in {"none": "node9", "rival": "node2"}.items():
        selector = {"matchLabels": {"kubernetes.io/hostname": node}}
        apply_object(cluster, "BGPClusterConfig", name, bgpInstances=build_instances(), nodeSelector=selector)
    expected = {
        "all": problems(),
        "none": problems("NoMatchingNode"),
        "rival": problems("ConflictingClusterConfig"),
    }
    wait_until(configs, expected)
    wait_until(
        lambda: get_conditions(cluster, "ciliumbgppeerconfigs"), {"peer": {"MissingAuthSecret": "True"}}
    )
    cluster.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": "kube-system", "name": "password"}}
    )
    wait_until(
        lambda: get_conditions(cluster, "ciliumbgppeerconfigs"), {"peer": {"MissingAuthSecret": "False"}}
    )

    def sessions():
        return [
            peer["peeringState"]
            for config in cluster.items(f"{V2}/ciliumbgpnodeconfigs")
            for instance in config.get("status", {}).get("bgpInstances", [])
            for peer in instance["peers"]
        ]

    wait_until(sessions, ["established"] * 3)
    cluster.faults.bgp_down("192.0.2.1")
    wait_until(sessions, ["active"] * 3)


def test_the_gateway_class_is_accepted_only_by_an_operator_that_saw_the_crds(lab):
    cluster, group = lab.cluster, "gateway.networking.k8s.io"
    deploy(lab, "install", gatewayAPI={"enabled": True})
    wait_for(lambda: cluster.items(f"{V2}/ciliumnodes"))
    for crd in lab.gateway_crds("v1.4.1"):
        cluster.apply(crd)
    wait_for(lambda: "GatewayClass" in str(cluster.get(f"/apis/{group}/v1")))
    deploy(lab, "upgrade")

    def accepted():
        return cluster.get(f"/apis/{group}/v1/gatewayclasses/cilium")["status"]["conditions"][0]["status"]

    with pytest.raises(TimeoutError):
        wait_for(lambda: accepted() == "True", 0.5)
    deploy(lab, "upgrade", operator={"rollOutPods": True})
    wait_until(accepted, "True")
