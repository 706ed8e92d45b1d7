"""The values that a later run keeps from an earlier one."""

import random
from dataclasses import replace

from pyinfra_cilium.cilium.checks.target import select_target_version
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.host.state import HostState
from tests.cilium.values.support import (
    DUAL,
    KUBEADM,
    NO_PROXY,
    NODES,
    POOL,
    POOL6,
    build_settings,
    endpoint,
    installed,
    k3s,
    values,
)

CHOICES = {
    "cilium_profile": ["kubespray", "k3s-ansible"],
    "cilium_tunnel_mode": ["geneve", "disabled"],
    "cilium_kube_proxy_replacement": [True, False],
    "cilium_enable_ipv6": [True, False],
    "cilium_ipam_mode": ["kubernetes", "cluster-pool"],
    "cilium_pool_mask_size": [26],
    "cilium_api_endpoint": ["192.0.2.9"],
    "cilium_bgp": [True],
    "cilium_envoy_image_tag": ["fix"],
    "cilium_extra_values": [{"k8sServiceHost": "api"}, {"routingMode": "native"}],
}


def test_a_second_run_gives_the_first_runs_values():
    choose = random.Random(1)
    for _ in range(150):
        observed = choose.choice(
            [KUBEADM, NO_PROXY, DUAL, k3s(), replace(KUBEADM, context="kind-a"), Observed()]
        )
        for _ in range(3):
            data = {
                name: choose.choice(options) for name, options in CHOICES.items() if choose.random() < 0.3
            }
            first = values(observed, **data)
            observed = installed(observed, first)
            assert values(observed, **data) == first, data


def test_derived_values_are_kept_when_the_cluster_changes():
    first = values(NO_PROXY)
    changed = replace(
        KUBEADM, cluster_name="other", nodes=NODES[:1], kubeadm={}, api_endpoints=("192.0.2.7:1",)
    )
    assert values(installed(changed, first)) == first


def test_a_failed_revisions_values_are_not_kept():
    good = installed(KUBEADM, values()).release
    assert values(installed(KUBEADM, values(cilium_api_endpoint="typo"), deployed=good)) == values()


def test_derived_values_follow_a_change():
    running = installed(KUBEADM, values(cilium_debug=True))
    assert "debug" not in values(running)
    assert endpoint(values(running, cilium_kube_proxy_replacement=True)) == ("192.0.2.1", "6443")
    assert get_nested(values(running, cilium_enable_ipv6=True), POOL6) == ["fd00:10:244::/104"]
    assert "tunnelProtocol" not in values(running, cilium_tunnel_mode="disabled")
    native = values(cilium_mode="native")
    assert values(installed(KUBEADM, native)) == native
    assert values(installed(KUBEADM, native), cilium_tunnel_mode="vxlan") == values()


CONFIG = {
    "cluster-name": "old",
    "routing-mode": "tunnel",
    "tunnel-protocol": "geneve",
    "kube-proxy-replacement": "true",
    "cluster-pool-ipv4-cidr": "10.0.0.0/8 172.16.0.0/16",
    "cluster-pool-ipv4-mask-size": "25",
}
CONTAINER = {
    "image": "mirror.example.com:5000/cilium/cilium:v1.17.4@sha256:abc",
    "env": [
        {"name": "KUBERNETES_SERVICE_HOST", "value": "api"},
        {"name": "KUBERNETES_SERVICE_PORT", "value": "1"},
    ],
}
AGENTS = {"metadata": {"name": "cilium"}, "spec": {"template": {"spec": {"containers": [CONTAINER]}}}}


def test_a_release_without_the_keys_keeps_what_is_live():
    result = values(installed(KUBEADM, {}, config=CONFIG))
    assert (result["cluster"], result["tunnelProtocol"]) == ({"name": "old"}, "geneve")
    assert (result["kubeProxyReplacement"], endpoint(result)) == (True, ("", ""))
    assert get_nested(result, POOL) == ["10.0.0.0/8", "172.16.0.0/16"]


def test_a_cilium_without_a_release_keeps_what_is_live():
    result = values(replace(KUBEADM, config=CONFIG, daemon_sets=[AGENTS]))
    assert (endpoint(result), get_nested(result, "ipam.operator.clusterPoolIPv4MaskSize")) == (
        ("api", "1"),
        25,
    )


def test_a_takeover_keeps_what_the_role_resolved():
    older = installed(KUBEADM, {"envoy": {"image": {"tag": "old"}}, "devices": "eth0"})
    assert values(older, cilium_profile="kubespray")["envoy"]["image"]["tag"] == "old"
    for link, devices in (("eth0", "eth0"), ("eth1", None)):
        observed = replace(older, hosts=[HostState("h", interface=link)])
        assert values(observed, cilium_profile="k3s-ansible", cilium_iface="auto").get("devices") == devices


def test_the_target_version():
    unmanaged = replace(KUBEADM, daemon_sets=[AGENTS])
    silent = build_settings({})
    assert select_target_version(silent, KUBEADM) == DEFAULT_VERSION
    assert select_target_version(silent, unmanaged) == "1.17.4"
    assert select_target_version(silent, installed(unmanaged, {})) == "1.19.5"
    assert select_target_version(silent.but(chart_version="1.18.1"), unmanaged) == "1.18.1"
    assert select_target_version(build_settings({"cilium_tag": "v1.18.2"}), unmanaged) == "1.18.2"
