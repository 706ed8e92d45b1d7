"""Mistakes of the kinds that people have reported, each beside a like input that must pass."""

from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks import changes, mesh
from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.objects import Ref
from tests.cilium.checks.support import (
    CLUSTER,
    build_desired,
    cluster,
    daemon_set,
    get_single_error,
    nodes,
    noted,
    refused,
    run,
    running,
    tree,
)

WIREGUARD = "encryption: {enabled: true, type: wireguard}"
CONTROL_PLANE = {"node-role.kubernetes.io/control-plane": ""}
WITH_WORKERS = [*nodes(1, labels=CONTROL_PLANE), *nodes(3)[1:]]
K3S = cluster(kubernetes="v1.33.4+k3s1", nodes=WITH_WORKERS, daemon_sets=[])


def from_file(tmp_path, text):
    (file := tmp_path / "values.yaml").write_text(text)
    return run(cilium_values_files=[str(file)])


def values_of(observed, **data):
    return build_desired(data, observed)[0].values


@pytest.mark.parametrize(
    ("text", "word"),
    [
        (f"cilium:\n  {WIREGUARD}", 'under "cilium:"'),
        ("cilium: {operator: {replicas: 1}}\ngateway: {enabled: true, name: edge}", 'under "cilium:"'),
        (f"kind: HelmRelease\nspec:\n  interval: 1h\n  values:\n    {WIREGUARD}", 'under "spec.values:"'),
        (
            f"spec: {{source: {{helm: {{valuesObject: {{{WIREGUARD}}}}}}}}}",
            '"spec.source.helm.valuesObject:"',
        ),
        (f"kind: HelmChart\nspec:\n  valuesContent: |\n    {WIREGUARD}", '"spec.valuesContent:"'),
        (
            "controller: {replicaCount: 2, kind: DaemonSet}\ndefaultBackend: {port: 80}",
            "reads 0 of its 3 values",
        ),
    ],
)
def test_a_file_that_the_chart_would_not_read(tmp_path, text, word):
    assert word in get_single_error(from_file(tmp_path, text))


def test_a_file_may_hold_anchors(tmp_path):
    text = "x-small: &small {resources: {limits: {memory: 1Gi}}}\noperator: *small\nenvoy: *small"
    assert not refused(from_file(tmp_path, text))


@pytest.mark.parametrize(
    ("before", "after", "check"),
    [
        ({}, {"bpf.datapathMode": "netkit"}, "datapath-change"),
        ({"bpf.datapathMode": "netkit"}, {}, "datapath-change"),
        ({"bpf.datapathMode": "netkit"}, {"bpf.datapathMode": "auto"}, None),
        ({}, {"identityAllocationMode": "kvstore"}, "identity-change"),
        ({}, {"identityAllocationMode": "doublewrite-readcrd"}, None),
        ({}, {"clustermesh.maxConnectedClusters": 511}, "identity-change"),
        ({}, {"cni.chainingMode": "generic-veth"}, "ipam-change"),
        ({}, {"cni.chainingMode": "portmap"}, None),
        ({"ipv6.enabled": True}, {"ipv6.enabled": True, "underlayProtocol": "ipv6"}, "interruption"),
        ({}, {"enableIPv4BIGTCP": True}, "restart-pods"),
    ],
)
def test_what_cannot_change_under_running_pods(before, after, check):
    observed = running(before)
    observed = replace(
        observed,
        config={"max-connected-clusters": "255"},
        daemon_sets=[*CLUSTER.daemon_sets, daemon_set("cilium", numberAvailable=3)],
    )
    desired, _ = build_desired({"cilium_extra_values": tree(after)}, observed)
    assert {finding.id for finding in changes.check(desired, observed)} == {check} - {None}


@pytest.mark.parametrize(
    "host", ["${API_HOST}", "<api-ip>", "API_SERVER_IP", "x.x.x.x", "192.0.2.x", "192.0.2.256", "changeme"]
)
def test_a_placeholder_is_no_api_host(host):
    assert "[api-endpoint]" in get_single_error(run({"k8sServiceHost": host, "k8sServicePort": 6443}))


def test_api_endpoints_that_some_agents_could_not_use():
    for host in ("api", "API.example.com.", "2001:db8::1", "1st.example.com"):
        assert not refused(run({"k8sServiceHost": host, "k8sServicePort": 6443}))
    assert "cluster-info" in get_single_error(run({"k8sServiceHost": "auto"}, K3S))
    assert not refused(run({"k8sServiceHost": "auto"}, cluster(public_server="https://192.0.2.1:6443")))
    local = {"cilium_api_endpoint": "127.0.0.1:6443"}
    assert "and not node1, node2" in get_single_error(run({}, K3S, **local))
    assert not refused(run({}, K3S, cilium_api_endpoint="127.0.0.1:6444"))
    with_proxies = cluster(nodes=WITH_WORKERS, endpoint_answers={"node0": True, "node1": True})
    assert not refused(run({}, with_proxies, **local))
    assert "nothing answers node1" in get_single_error(
        run({}, cluster(endpoint_answers={"node1": False}), **local)
    )


def test_multus_and_the_dns_domain_are_followed():
    multus = cluster(daemon_sets=[daemon_set("kube-proxy"), daemon_set("kube-multus-ds")])
    assert values_of(multus)["cni"] == {"exclusive": False}
    assert "cilium_cni_exclusive" in get_single_error(run({"cni.exclusive": True}, multus))
    came_later = running()
    came_later = replace(came_later, daemon_sets=[*came_later.daemon_sets, daemon_set("kube-multus-ds")])
    assert "already so" in noted(run({}, came_later))

    corp = cluster(kubeadm={"networking": {"dnsDomain": "corp.example"}})
    assert (
        get_nested(values_of(corp, cilium_enable_hubble=True), "hubble.peerService.clusterDomain")
        == "corp.example"
    )
    stated = {"cilium_enable_hubble": True, "cilium_hubble_peer_service_cluster_domain": "cluster.local"}
    assert "[cluster-domain]" in get_single_error(run({}, corp, **stated))


def test_ipv6_needs_what_the_nodes_may_lack():
    ipv6 = {"ipv6.enabled": True}
    assert "exit without one" in get_single_error(run(ipv6, version="1.17.1"))
    assert "[node-address]" in noted(run(ipv6))
    hosts = [HostState(f"node{n}", networks=(f"2001:db8::{n + 1}/64",)) for n in range(3)]
    assert not refused(run(ipv6, cluster(hosts=hosts), "1.17.1"))
    ipv4_only = cluster(nodes=nodes(pod_cidrs=("10.244.0.0/24",)))
    assert "no IPv6 podCIDR" in get_single_error(run(ipv6 | {"ipam.mode": "kubernetes"}, ipv4_only))

    ipv6_only = cluster(kubeadm={"networking": {"podSubnet": "fd00:1::/56"}})
    assert values_of(ipv6_only)["underlayProtocol"] == "ipv6"
    ipv6_first = replace(K3S, service_cidrs=("fd00:43::/112", "10.43.0.0/16"))
    assert values_of(ipv6_first, cilium_kube_proxy_replacement=True)["k8sServiceHost"] == "::1"


def test_talos_gets_the_values_of_ciliums_guide():
    talos = cluster(nodes=nodes(system="Talos (v1.11.2)", pod_cidrs=("10.244.0.0/24",)), daemon_sets=[])
    values = values_of(talos, cilium_enable_bpf_masquerade=True)
    assert (values["k8sServiceHost"], values["k8sServicePort"], values["ipam"]) == (
        "localhost",
        "7445",
        {"mode": "kubernetes"},
    )
    assert values["cgroup"] == {"autoMount": {"enabled": False}, "hostRoot": "/sys/fs/cgroup"}
    assert "SYS_MODULE" not in values["securityContext"]["capabilities"]["ciliumAgent"]
    assert values["bpf"]["hostLegacyRouting"]
    assert not refused(run({}, talos))


INGRESS = {
    "kubeProxyReplacement": True,
    "ingressController.enabled": True,
    "ingressController.hostNetwork": {"enabled": True, "sharedListenerPort": 80},
}
MAY_BIND = {
    "envoy.securityContext.capabilities": {
        "keepCapNetBindService": True,
        "envoy": ["NET_ADMIN", "NET_BIND_SERVICE"],
    }
}


@pytest.mark.parametrize(
    ("wrong", "word", "right"),
    [
        (
            {"cilium_hubble_metrics": ["drop", "source_pod"], "version": "1.18.1"},
            "cilium_hubble_metrics (",
            {"cilium_hubble_metrics": ["drop"]},
        ),
        (
            {"cilium_hubble_metrics": ["http", "httpV2"]},
            "exclude each other",
            {"cilium_hubble_metrics": ["httpV2:exemplars=true"]},
        ),
        (
            {"cilium_hubble_metrics": ["flow:sourceContext=pod-short"]},
            'no "pod-short"',
            {
                "cilium_hubble_metrics": [
                    "dns:query;sourceContext=workload-name|pod;labelsContext=source_ip,traffic_direction"
                ]
            },
        ),
        (
            {"cilium_extra_values": tree(INGRESS)},
            "NET_BIND_SERVICE",
            {"cilium_extra_values": tree(INGRESS | MAY_BIND)},
        ),
        ({"cilium_mtu": 1200, "cilium_enable_ipv6": True}, "cilium_mtu (MTU)", {"cilium_mtu": 1200}),
        ({"cilium_memory_limit": "512m"}, "cilium_memory_limit: 512m", {"cilium_memory_limit": "512M"}),
        (
            {"cilium_extra_values": tree({"operator.resources.limits.memory": 512})},
            "512Mi",
            {"cilium_cpu_limit": "512m"},
        ),
        (
            {"cilium_encryption_type": "wireguard"},
            "nothing would be encrypted",
            {"cilium_encryption_type": "wireguard", "cilium_encryption_enabled": False},
        ),
        (
            {"cilium_allow": ["downgarde"]},
            'did you mean "downgrade"',
            {"cilium_allow": ["downgrade", "stalled-rollout"]},
        ),
        (
            {"cilium_hubble_event_buffer_capacity": 4096},
            "cilium_hubble_event_buffer_capacity",
            {"cilium_hubble_event_buffer_capacity": 4095},
        ),
    ],
)
def test_values_that_cripple_a_component(wrong, word, right):
    assert word in get_single_error(run(**wrong))
    assert not refused(run(**right))


def test_a_misspelt_key_that_runs_already_does_not_block():
    typo = {"cgroup.automount.enabled": False}
    assert "autoMount" in get_single_error(run(typo))
    assert not refused(run(typo, running(typo)))


def test_the_first_minor_stays_as_upgrade_compatibility():
    old = running(version="1.17.17")
    assert "upgradeCompatibility" not in values_of(old, cilium_version="1.17.18")
    assert values_of(old, cilium_version="1.19.5")["upgradeCompatibility"] == "1.17"
    upgraded = running({"upgradeCompatibility": "1.17"})
    assert values_of(upgraded, cilium_version="1.20.0")["upgradeCompatibility"] == "1.17"
    own = {"cilium_version": "1.20.0", "cilium_extra_values": {"upgradeCompatibility": "1.20"}}
    assert values_of(upgraded, **own)["upgradeCompatibility"] == "1.20"


def with_object(observed, api_version, kind, name, **rest):
    obj = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **rest}
    return replace(observed, objects={Ref.of(obj): obj})


def test_the_guides_notes_are_shown_only_where_they_concern_the_cluster():
    assert "upgrade-note" not in noted(run({}, running(version="1.17.17"), "1.20.0"))
    ipsec = {"encryption.enabled": True}
    assert "let ESP through" in noted(run(ipsec, running(ipsec, version="1.17.17"), "1.18.11"))
    assert "let ESP through" not in noted(run(ipsec, running(ipsec, version="1.18.2"), "1.19.5"))

    meshed = {"clustermesh.config.enabled": True}
    before = running(meshed, version="1.18.11")
    assert "policyDefaultLocalCluster" in get_single_error(run(meshed, before))
    assert not refused(run(meshed | {"clustermesh.policyDefaultLocalCluster": False}, before))

    kafka = {"ingress": [{"toPorts": [{"rules": {"kafka": [{"topic": "a"}]}}]}]}
    policies = with_object(running(), "cilium.io/v2", "CiliumNetworkPolicy", "queue", specs=[kafka])
    assert "CiliumNetworkPolicy/queue" in get_single_error(run({}, policies, "1.20.0"))
    crd = "apiextensions.k8s.io/v1", "CustomResourceDefinition", "ciliumnodeconfigs.cilium.io"
    stored = with_object(running(), *crd, status={"storedVersions": ["v2alpha1", "v2"]})
    assert "kubectl patch crd" in get_single_error(run({}, stored, "1.20.0"))
    assert not refused(run({}, with_object(running(), *crd, status={"storedVersions": ["v2"]}), "1.20.0"))


def test_meshed_clusters_share_no_id_and_no_pod_range():
    def member(name, number, pods, *peers):
        values = {
            "clustermesh": {"useAPIServer": True, "config": {"clusters": [{"name": peer} for peer in peers]}}
        }
        data = {"cilium_cluster_name": name, "cilium_cluster_id": number, "cilium_pool_cidr": pods}
        return build_desired(data | {"cilium_extra_values": values})[0]

    east = {"east": member("east", 1, "10.1.0.0/16", "west")}
    assert "cilium_cluster_id 1, the pod range" in get_single_error(
        mesh.check(member("west", 1, "10.1.0.0/16"), east)
    )
    assert not list(mesh.check(member("west", 2, "10.2.0.0/16"), east))
    assert not list(mesh.check(member("test", 1, "10.1.0.0/16", "test2"), east))


def test_gateway_apis_crds_have_one_owner():
    desired, _ = build_desired({"gateway_api_enabled": True})
    traefik = with_object(CLUSTER, "helm.cattle.io/v1", "HelmChart", "traefik-crd")
    assert "[gateway-owner]" in get_single_error(run_preflight_checks(desired, traefik))


def test_beside_flannel_cilium_takes_a_range_and_a_port_of_its_own():
    flannel = cluster(
        daemon_sets=[daemon_set("kube-proxy"), daemon_set("kube-flannel-ds", "kube-flannel")],
        kubeadm={"networking": {"podSubnet": "10.244.0.0/16"}},
    )
    beside = {"cilium_deploy_additionally": True}
    values = values_of(flannel, **beside)
    assert get_nested(values, "ipam.operator.clusterPoolIPv4PodCIDRList") == ["10.245.0.0/16"]
    assert (values["tunnelPort"], values["cni"], refused(run({}, flannel, **beside))) == (
        8473,
        {"exclusive": False},
        [],
    )
    assert "port 8472" in get_single_error(run({"tunnelPort": 8472}, flannel, **beside))
    assert "the other CNI's" in get_single_error(run({}, flannel, cilium_pool_cidr="10.244.0.0/16", **beside))
