"""What the k3s deploy changes and refuses."""

from dataclasses import replace

import pytest
import yaml

from pyinfra_cilium.k3s.kubeconfig import LocalKubeconfig, rewrite_server
from pyinfra_cilium.k3s.options import CONFIG
from pyinfra_cilium.k3s.state import DATA_DIR, UNFINISHED
from pyinfra_cilium.k3s.vip import build_vip_manifests
from pyinfra_cilium.kube.objects import Node
from tests.k3s.support import (
    CONTROL_PLANE,
    NO_FLANNEL,
    ONE,
    TOKEN,
    changes_of,
    cluster_of,
    findings_of,
    member,
    problems,
)


@pytest.mark.parametrize(
    ("data", "kube_proxy_off", "servicelb_off", "pods"),
    [
        ({}, False, False, "10.42.0.0/16"),
        ({"cilium_kube_proxy_replacement": True}, True, False, "10.42.0.0/16"),
        ({"cilium_extra_values": {"kubeProxyReplacement": "true"}}, True, False, "10.42.0.0/16"),
        ({"cilium_profile": "k3s-ansible"}, True, False, "10.52.0.0/16"),
        (
            {"cilium_profile": "k3s-ansible", "cilium_extra_values": {"kubeProxyReplacement": False}},
            False,
            False,
            "10.52.0.0/16",
        ),
        (
            {"cilium_loadbalancer_ip_pools": [{"name": "a", "cidrs": ["198.51.100.0/24"]}]},
            False,
            True,
            "10.42.0.0/16",
        ),
        ({"cilium_ipam_mode": "kubernetes", "cluster_cidr": "10.9.0.0/16"}, False, False, "10.9.0.0/16"),
        ({"cluster_cidr": "10.9.0.0/16,fd00:9::/56"}, False, False, "10.9.0.0/16,fd00:9::/56"),
        ({"extra_server_args": "--cluster-cidr=10.8.0.0/16"}, False, False, "10.8.0.0/16"),
    ],
)
def test_a_new_cluster_follows_the_cilium_settings(data, kube_proxy_off, servicelb_off, pods):
    config = changes_of({"s1": []}, **data)["s1"].config
    assert ("disable-kube-proxy" in config, "disable" in config) == (kube_proxy_off, servicelb_off)
    assert config["cluster-cidr"] == pods
    assert config["service-cidr"].count(",") == pods.count(",")
    assert not problems({"s1": []}, **data)


def test_the_default_range_avoids_the_hosts_network():
    config = changes_of({"s1": ["address eth1 10.42.7.1/24"]})["s1"].config
    assert config["cluster-cidr"] == "10.244.0.0/16"


def test_a_running_cluster_has_nothing_switched_unasked():
    data = {"cilium_profile": "k3s-ansible", "cilium_bgp": True, "cilium_bgp_peer_address": "192.0.2.1"}
    hosts = {"s1": member(config=""), "s2": []}
    changes = changes_of(hosts, **data)
    assert not changes["s1"].restarts
    assert set(changes["s2"].config) == {"server", "token"}
    [left] = [finding for finding in findings_of(hosts, **data) if finding.id == "k3s-component"]
    assert all(name in left.message for name in ("flannel", "kube-proxy", "servicelb"))
    asked = changes_of(hosts, k3s_server_config={"disable-kube-proxy": True}, **data)
    assert asked["s1"].restarts

    off = NO_FLANNEL + "disable-kube-proxy: true\ndisable: [servicelb]\ncluster-cidr: 10.9.0.0/16\n"
    changes = changes_of({"s1": member(config=off), "s2": []})
    assert not changes["s1"].restarts
    for change in changes.values():
        assert yaml.safe_load(off).items() <= change.config.items()


V33 = "v1.33.7+k3s3"


@pytest.mark.parametrize(
    ("expected", "hosts", "data"),
    [
        (None, ONE, {"k3s_version": "v1.35.0+k3s1", "k3s_token": "hunter2"}),
        ("k3s-downgrade", {"s1": member(version="v1.34.3+k3s2")}, {"k3s_version": "v1.34.3+k3s1"}),
        ("k3s-downgrade", ONE | {"s2": []}, {"k3s_version": V33}),
        ("k3s-upgrade-path", ONE, {"k3s_version": "v1.36.0+k3s1"}),
        ("k3s-upgrade-path", {"s1": member(files={UNFINISHED: V33})}, {"k3s_version": "v1.35.0+k3s1"}),
        (
            "k3s-upgrade-path",
            {"s1": member(), "s2": None, "a1": member("agent", V33)},
            {"k3s_version": "v1.34.3+k3s1", "registered": [Node("s2", kubelet=V33, labels=CONTROL_PLANE)]},
        ),
        ("k3s-etcd-upgrade", {"s1": member(version="v1.33.5+k3s1")}, {"k3s_version": "v1.34.3+k3s1"}),
        (None, {"s1": member(version="v1.33.5+k3s1", store="sqlite")}, {"k3s_version": "v1.34.3+k3s1"}),
        (
            "k3s-quorum",
            ONE | {"s2": None},
            {"k3s_config": {"debug": True}, "registered": [Node("s2", dead=True, labels=CONTROL_PLANE)]},
        ),
        ("k3s-founding", {"s1": [], "s2": None}, {}),
        ("k3s-founding", {"s1": [], "a1": None}, {}),
        ("k3s-founding", {"s1": [], "a1": member("agent")}, {}),
        ("k3s-several-clusters", ONE | {"s2": member(files={f"{DATA_DIR}/agent/server-ca.crt": "x"})}, {}),
        ("k3s-stale-node", ONE | {"s2": []}, {"registered": [Node("s2")]}),
        ("k3s-datastore", {"s1": member(store="sqlite"), "s2": []}, {}),
        ("k3s-token", ONE, {"k3s_token": "another"}),
        ("k3s-token", {"s1": []}, {"k3s_token": TOKEN}),
        ("k3s-fixed", ONE, {"k3s_server_config": {"cluster-cidr": "10.9.0.0/16"}}),
        (None, ONE, {"k3s_server_config": {"cluster-cidr": "10.42.0.0/16", "node-name": "s1"}}),
        ("k3s-role", ONE | {"a1": member(config="")}, {}),
        ("k3s-node-name", {"s1": [], "a1": ["hostname S1"]}, {}),
        ("k3s-host", {"s1": ["uid 1000"]}, {}),
        ("k3s-selinux", {"s1": ["has selinux"]}, {}),
        ("k3s-cloud-setup", {"s1": ["has nm-cloud-setup"]}, {}),
        ("k3s-address", {"s1": []}, {"k3s_node_ip": "eth7"}),
        (
            "k3s-range",
            {"s1": []},
            {"cluster_cidr": "10.9.0.0/16", "k3s_config": {"cluster-cidr": "10.8.0.0/16"}},
        ),
        ("k3s-range", {"s1": []}, {"cluster_cidr": "10.9.0.0/16,fd00::/104"}),
        ("k3s-range", {"s1": []}, {"cluster_cidr": "10.40.0.0/14"}),
        (
            "conflict",
            {"s1": [], "s2": []},
            {"per_host": {"s2": {"extra_server_args": "--disable servicelb"}}},
        ),
        (
            "conflict",
            {"s1": [], "s2": []},
            {"per_host": {"s2": {"extra_server_args": "--supervisor-metrics"}}},
        ),
        (None, {"s1": [], "s2": []}, {"per_host": {"s2": {"extra_server_args": "--disable traefik"}}}),
        ("k3s-cgroup", {"s1": ["has no-memory-cgroup"]}, {}),
        ("gateway-owner", {"s1": []}, {"gateway_api_enabled": True}),
        (None, {"s1": []}, {"gateway_api_enabled": True, "extra_server_args": "--disable traefik"}),
        ("k3s-absent", {"s1": member(), "a1": None}, {"extra_server_args": "--disable-kube-proxy"}),
        (
            "k3s-foreign-options",
            {"s1": member(flags="--disable a --disable b")},
            {"k3s_config": {"disable": "a"}},
        ),
        (None, {"s1": member(flags="--disable a --disable b")}, {"k3s_config": {"disable": "b,a"}}),
        (
            "k3s-drop-in",
            {"s1": member(files={f"{CONFIG}.d/x.yaml": "tls-san: [a]"})},
            {"apiserver_endpoint": "192.0.2.9"},
        ),
        (None, {"s1": member(files={f"{CONFIG}.d/x.yaml": "tls-san+: [a]"})}, {"apiserver_endpoint": "b"}),
    ],
)
def test_checks(expected, hosts, data):
    assert problems(hosts, **data) == {expected} - {None}


def test_a_new_node_gets_the_servers_version_and_never_the_vip_to_join():
    hosts = {"s1": ["address eth0 192.0.2.9/32", *member(version=V33)], "a1": []}
    change = changes_of(hosts, apiserver_endpoint="192.0.2.9")["a1"]
    assert (str(change.release), change.config["server"]) == (V33, "https://192.0.2.11:6443")


def test_a_key_that_was_added_to_our_file_by_hand_is_not_dropped():
    ours = changes_of({"s1": []}, k3s_config={"debug": True})["s1"].text
    assert not problems({"s1": member(config=ours, store="sqlite")})
    assert problems({"s1": member(config=ours + "selinux: true\n", store="sqlite")}) == {
        "k3s-foreign-options"
    }


def test_no_secret_is_shown():
    config = NO_FLANNEL + "etcd-s3-secret-key: hunter2\nagent-token: hunter2\nvpn-auth: joinKey=hunter2\n"
    hosts = {"s1": member(config=config), "s2": []}
    data = {"k3s_config": {"agent-token": "hunter2b"}, "k3s_token": "hunter2"}
    changes = changes_of(hosts, **data)
    text = repr([changes, findings_of(hosts, **data), [list(change.lines()) for change in changes.values()]])
    assert "agent-token: (hidden) → (hidden)" in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("data", "others", "installed", "level"),
    [
        ({"apiserver_endpoint": "2001:db8::9"}, [], True, None),
        ({}, [], False, None),
        ({"apiserver_endpoint": "api.example.com"}, [], False, "notice"),
        ({"apiserver_endpoint": "192.0.2.11"}, [], False, "notice"),
        ({"kube_vip_enabled": True}, [], False, "invalid"),
        ({"apiserver_endpoint": "192.0.2.9", "kube_vip_bgp": True}, [], False, "invalid"),
        ({"apiserver_endpoint": "192.0.2.9", "kube_vip_bgp": True}, ["kube-vip-ds"], False, "notice"),
    ],
)
def test_kube_vip_runs_only_for_a_free_address(data, others, installed, level):
    daemons = [{"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}} for name in others]
    manifests, findings = build_vip_manifests(cluster_of({"s1": []}, **data), daemons)
    assert [finding.level for finding in findings] == ([level] if level else [])
    assert bool(manifests.objects) == installed
    if installed:
        [container] = manifests.objects[-1]["spec"]["template"]["spec"]["containers"]
        wanted = {"address": "2001:db8::9", "vip_subnet": "128", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        assert wanted.items() <= {item["name"]: item.get("value") for item in container["env"]}.items()


def test_the_kubeconfig_points_at_the_endpoint_and_replaces_no_other(tmp_path):
    own = "clusters: [{cluster: {server: 'https://127.0.0.1:6443', certificate-authority-data: YQ==}}]"
    local = LocalKubeconfig(tmp_path / "config", "2001:db8::9", rewrite_server(own, "2001:db8::9"))
    local.write()
    assert "server: https://[2001:db8::9]:6443" in local.path.read_text()
    assert (local.lines(), list(local.findings())) == ([], [])
    local.path.chmod(0o644)
    assert local.lines()
    other = replace(local, content=local.content.replace("YQ==", "Yg=="))
    assert [finding.id for finding in other.findings()] == ["k3s-kubeconfig"]


def test_nodes_join_at_the_address_of_flannels_link():
    changes = changes_of(
        {"s1": ["address eth1 198.51.100.1/24"], "a1": []}, k3s_config={"flannel-iface": "eth1"}
    )
    assert changes["a1"].config["server"] == "https://198.51.100.1:6443"


@pytest.mark.parametrize(("version", "subnet"), [("v0.8.2", None), ("v0.9.0", "32")])
def test_kube_vip_holds_its_own_endpoint_in_old_versions_too(version, subnet):
    data = {"apiserver_endpoint": "api.example.com", "kube_vip_endpoint": "192.0.2.99"}
    manifests, findings = build_vip_manifests(
        cluster_of({"s1": []}, kube_vip_tag_version=version, **data), []
    )
    [container] = manifests.objects[-1]["spec"]["template"]["spec"]["containers"]
    environment = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert (findings, environment["address"], environment.get("vip_subnet")) == ([], "192.0.2.99", subnet)
    _, [refusal] = build_vip_manifests(cluster_of({"s1": []}, kube_vip_arp=False, **data), [])
    assert refusal.level == "invalid"
