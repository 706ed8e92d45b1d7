"""How settings, files and raw values become Helm values."""

from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks.environment import check_etcd_secret
from pyinfra_cilium.cilium.names import ETCD_SECRET
from pyinfra_cilium.cilium.planner.plan import build_desired_state
from pyinfra_cilium.core.nested_dict import get_nested, iter_leaves
from pyinfra_cilium.kube.objects import Ref
from tests.cilium.values.support import KUBEADM, build_settings, k3s, outcome, values


def test_without_settings_only_the_derived_values_are_sent():
    assert values() == {
        "cluster": {"name": "prod-1-example"},
        "operator": {"replicas": 2},
        "routingMode": "tunnel",
        "tunnelProtocol": "vxlan",
        "kubeProxyReplacement": False,
        "k8sServiceHost": "",
        "k8sServicePort": "",
        "ipam": {"operator": {"clusterPoolIPv4PodCIDRList": ["10.32.0.0/16"]}},
    }
    assert values(k3s())["operator"] == {"replicas": 1}


def test_each_layer_beats_the_one_below(tmp_path):
    for count in (4, 5):
        (tmp_path / f"{count}.yaml").write_text(f"operator: {{replicas: {count}}}")
    data = {}
    for name, value, replicas in (
        ("cilium_profile", "k3s-ansible", 1),
        ("cilium_operator_replicas", "3", 3),
        ("cilium_values_files", [tmp_path / "4.yaml", tmp_path / "5.yaml"], 5),
        ("cilium_extra_values", {"operator": {"replicas": "6"}}, "6"),
    ):
        data[name] = value
        assert outcome(**data)[0]["operator"]["replicas"] == replicas


def test_a_null_leaves_a_derived_value_stated():
    nulls = {"routingMode": None, "operator": None, "cluster": {"name": None}, "MTU": None}
    assert values(cilium_extra_values=nulls) == values() | {"MTU": None}


def test_no_tunnel_is_native_routing():
    for profile in (None, "kubespray"):
        result = values(cilium_tunnel_mode="disabled", cilium_profile=profile)
        assert result["routingMode"] == "native"
        assert "tunnelProtocol" not in result
        assert not result.get("ipv4NativeRoutingCIDR")


def test_native_mode_implies_routes_and_ranges():
    result = values(cilium_mode="native", cluster_cidr="10.52.0.0/16,fd00:52::/104")
    assert (result["autoDirectNodeRoutes"], result["ipv6"]) == (True, {"enabled": True})
    assert (result["ipv4NativeRoutingCIDR"], result["ipv6NativeRoutingCIDR"]) == (
        "10.52.0.0/16",
        "fd00:52::/104",
    )
    assert values(cilium_mode="native", cilium_auto_direct_node_routes=False)["autoDirectNodeRoutes"] is False


def test_the_k3s_profile_does_not_put_dsr_on_a_tunnel():
    assert values(cilium_profile="k3s-ansible", cilium_mode="routed")["loadBalancer"] == {
        "algorithm": "maglev"
    }


def test_config_values_become_text_and_old_argument_lists_are_added():
    result = values(
        cilium_config_extra_vars={"a": True, "b": 5, "c": "x"},
        cilium_agent_extra_args=["--a"],
        cilium_agent_custom_args="--a --b",
    )
    assert (result["extraConfig"], result["extraArgs"]) == ({"a": "true", "b": "5", "c": "x"}, ["--a", "--b"])


def test_a_tag_beats_the_charts_digest():
    assert values(cilium_image_tag="fix")["image"] == {"tag": "fix", "useDigest": False}
    assert values(cilium_image_tag="fix")["preflight"]["image"] == {"tag": "fix", "useDigest": False}
    assert values(cilium_image_tag="v1.19.5")["image"] == {"tag": "v1.19.5"}
    assert values(cilium_image_tag="fix", cilium_digest_checksum="ab" * 32)["image"]["useDigest"] is True


def test_a_passing_stop_has_no_pins_and_its_own_key_names():
    data = {
        "cilium_profile": "kubespray",
        "cilium_image_tag": "fix",
        "cilium_operator_digest_checksum": "ab" * 32,
        "cilium_registry": "mirror.example.com",
        "cilium_extra_values": {
            "envoy": {"image": {"override": "x:1", "useDigest": False}},
            "encryption": {"strictMode": {"egress": {"enabled": True}}},
        },
    }
    result = values(KUBEADM, "1.17.17", True, **data)
    assert not {path[-1] for path, _ in iter_leaves(result)} & {"tag", "genericDigest", "override"}
    assert result["image"] == {"repository": "mirror.example.com/cilium/cilium"}
    assert result["envoy"]["image"]["useDigest"] is False
    assert result["encryption"]["strictMode"] == {"enabled": True}
    assert (
        get_nested(result, "hubble.export.fileMaxBackups"),
        get_nested(result, "hubble.export.static"),
    ) == (5, None)


@pytest.mark.parametrize(
    "listing",
    [
        {"cilium_bgp": True},
        {"cilium_bgp_node_config_overrides": [{}], "cilium_profile": "kubespray"},
        {"cilium_bgp_peer_configs": [{}], "cilium_bgp": False},
        {"cilium_manifests": [{"kind": "CiliumBGPPeerConfig"}]},
    ],
)
def test_bgp_objects_turn_bgp_on(listing):
    assert values(**listing)["bgpControlPlane"] == {"enabled": True}
    for off in (
        {"cilium_enable_bgp_control_plane": "no"},
        {"cilium_extra_values": {"bgpControlPlane": {"enabled": False}}},
    ):
        assert [finding.id for finding in outcome(**listing, **off)[1]] == ["feature-off"]


def test_l2_policies_turn_l2_on_and_size_the_rate_limit():
    policies = {"cilium_l2_announcement_policies": [{}]}
    assert values(**policies)["l2announcements"] == {"enabled": True}
    assert values(**policies)["k8sClientRateLimit"] == {"qps": 50, "burst": 100}
    services = {Ref("", "Service", "a", str(n)): {"spec": {"type": "LoadBalancer"}} for n in range(300)}
    assert values(replace(KUBEADM, objects=services), **policies)["k8sClientRateLimit"] == {
        "qps": 200,
        "burst": 400,
    }
    assert "l2announcements" not in values(cilium_l2_announcement_policies=[])


def test_kvstore_is_wired_to_etcd():
    kvstore = {"cilium_identity_allocation_mode": "kvstore"}
    assert "cilium_etcd_endpoints" in outcome(**kvstore)[1][0].message
    stacked = replace(KUBEADM, kubeadm={"etcd": {"local": {}}})
    [missing] = check_etcd_secret(
        build_desired_state(build_settings(kvstore), stacked, with_objects=False)[0], stacked
    )
    assert "create secret generic cilium-etcd-secrets" in missing.message
    wired = {"enabled": True, "endpoints": ["https://192.0.2.1:2379"], "ssl": True}
    assert values(replace(stacked, objects={ETCD_SECRET: {}}), **kvstore)["etcd"] == wired
    secret = {"kind": "Secret", "metadata": {"name": "cilium-etcd-secrets"}}
    assert values(stacked, cilium_manifests=[secret], **kvstore)["etcd"] == wired
    assert values(cilium_etcd_endpoints="http://192.0.2.9:2379", **kvstore)["etcd"]["ssl"] is False


def test_findings_that_depend_on_the_version():
    assert outcome(cilium_min_version_required="1.20")[1][0].id == "min-version"
    assert not outcome(cilium_min_version_required="1.15")[1]
    assert "static.enabled" in outcome(cilium_hubble_export_file_max_backups=9)[1][0].message
    assert not outcome(version="1.17.17", cilium_hubble_export_file_max_backups=9)[1]
