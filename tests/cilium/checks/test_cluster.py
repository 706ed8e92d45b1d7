"""Addresses, machines, and what else runs in the cluster."""

from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import PreflightError, raise_for_findings
from pyinfra_cilium.host.kernel import parse_kernel
from pyinfra_cilium.host.probe import MODULES
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.objects import ApiResource, Node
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

POOL4, POOL6 = (f"ipam.operator.clusterPoolIPv{family}PodCIDRList" for family in (4, 6))
MASK4, MASK6 = (f"ipam.operator.clusterPoolIPv{family}MaskSize" for family in (4, 6))
DUAL = cluster(
    service_cidrs=("10.96.0.0/12", "fd00:96::/108"),
    nodes=[*nodes(2), Node("six", addresses=("192.0.2.9", "2001:db8::9"))],
)
WIREGUARD = {"encryption.enabled": True, "encryption.type": "wireguard"}
NETKIT = {"bpf.datapathMode": "netkit"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({POOL4: ["10.100.0.0/16"]}, "overlaps the Service range 10.96.0.0/12"),
        ({POOL4: "192.0.0.0/16"}, "holds the address of node0 (192.0.2.1), node1"),
        ({POOL4: ["10.1.0.0/16"], "k8sServiceHost": "10.1.2.3"}, "the API server (10.1.2.3)"),
        ({POOL4: ["10.1.0.0/16", "10.2.0.0/16", "10.1.128.0/17"]}, "10.1.0.0/16 and 10.1.128.0/17 overlap"),
        ({POOL4: ["10.1.0.0/23"]}, "has a /24 for 2 of the 3 nodes"),
        ({POOL4: ["10.1.0.0/25"]}, "cannot be cut into /24 blocks"),
        ({POOL4: ["10.1.0.0"]}, "is not an IPv4 range"),
        ({POOL4: ["fd00::/104"]}, "is not an IPv4 range"),
        ({"ipv4NativeRoutingCIDR": "10.0.0/8"}, "is not an IPv4 range"),
        ({"ipv6.enabled": True, POOL6: ["fd00:96::/104"]}, "overlaps the Service range fd00:96::/108"),
        ({"ipv6.enabled": True, POOL6: ["2001:db8::/104"]}, "six (2001:db8::9); set cilium_pool_cidr_ipv6"),
        ({"ipv6.enabled": True, POOL6: ["fd01::/56"]}, "cilium_pool_mask_size_ipv6 between 56 and 72"),
        ({"routingMode": "native", "ipv4NativeRoutingCIDR": "192.0.2.0/24"}, "does not cover the pod range"),
        (
            {"routingMode": "native", "ipv4NativeRoutingCIDR": "10.1.0.0/23", POOL4: ["10.1.0.0/16"]},
            "not cover",
        ),
    ],
)
def test_a_wrong_address_plan_is_refused(values, message):
    assert message in "\n".join(refused(run(values, DUAL)))


@pytest.mark.parametrize(
    "values",
    [
        {POOL4: ["10.1.0.0/23", "10.2.0.0/24"]},
        {POOL4: ["10.1.0.0/24"], MASK4: 26},
        {POOL4: ["10.112.0.0/12"], POOL6: ["fd00:96::/104"]},
        {"ipv6.enabled": True, POOL6: ["fd01::/56"], MASK6: 64},
        {POOL4: ["192.0.0.0/16"], "ipam.mode": "kubernetes"},
        {POOL4: ["192.0.0.0/16"], "cni.chainingMode": "generic-veth"},
        {"routingMode": "native", "ipv4NativeRoutingCIDR": "10.1.0.0/22", POOL4: ["10.1.0.0/16"]},
        {"routingMode": "native", "ipv4NativeRoutingCIDR": "192.0.2.0/24", "enableIPv4Masquerade": False},
    ],
)
def test_a_plan_that_works_passes(values):
    assert not refused(run(values, DUAL))


def test_the_charts_default_range_is_refused_for_a_node_inside_it_and_not_for_far_services():
    default = {POOL4: ["10.0.0.0/8"]}
    assert "no node's block will reach that far" in noted(run(default))
    assert "Service range" in get_single_error(run(default, cluster(service_cidrs=("10.0.0.0/16",))))
    inside = cluster(nodes=[Node("a", addresses=("10.0.1.7",))])
    assert "a (10.0.1.7)" in get_single_error(run(default, inside))
    assert not refused(run(default | {"debug.enabled": True}, running(default, inside)))


def test_hosts_stand_in_for_the_nodes_of_a_cluster_that_is_not_there_yet():
    coming = Observed(hosts=[HostState("a", kernel="5.4.0", networks=("10.0.1.7/22",))])
    problems = refused(run(observed=coming, kube_pods_subnet="10.0.0.0/16"))
    assert [problem.split()[0] for problem in problems] == ["[address-overlap]", "[kernel]"]


def test_a_pod_range_that_is_yet_to_be_derived_is_no_reason_to_refuse():
    assert not refused(run({"routingMode": "native", "ipv4NativeRoutingCIDR": "172.24.0.0/16"}, Observed()))


def test_a_node_inside_the_service_range_is_refused():
    assert "holds the address of node0" in get_single_error(
        run(observed=cluster(service_cidrs=("192.0.2.0/24",)))
    )


def test_kubernetes_ipam_needs_ranges_on_the_nodes():
    values, kubeadm = {"ipam.mode": "kubernetes"}, {"networking": {"serviceSubnet": "10.96.0.0/12"}}
    assert "got no podCIDR" in get_single_error(run(values, cluster(kubeadm=kubeadm)))
    assigned = cluster(kubeadm=kubeadm, nodes=nodes(pod_cidrs=("10.244.0.0/24",)))
    assert run(values, assigned) == []
    native = values | {"routingMode": "native", "ipv4NativeRoutingCIDR": "10.1.0.0/16"}
    assert "does not cover the pod range 10.244.0.0/24" in get_single_error(run(native, assigned))


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("6.1.0-18-amd64", (6, 1, 0)),
        ("6.12.38+deb13-amd64\n", (6, 12, 38)),
        ("4.18.0-553.5.1.el8_10.x86_64", (4, 18, 0)),
        ("6.6.31+rpt-rpi-2712", (6, 6, 31)),
        ("6.1.21-v8+", (6, 1, 21)),
        ("5.15.153.1-microsoft-standard-WSL2", (5, 15, 153)),
        ("6.1.85+", (6, 1, 85)),
        ("6.8-rc3", (6, 8, 0)),
        ("", None),
        ("unknown", None),
    ],
)
def test_kernel_spellings(text, parsed):
    assert parse_kernel(text) == parsed


@pytest.mark.parametrize(
    ("kernel", "version", "values", "passes"),
    [
        ("5.4.0-200-generic", "1.17.17", {}, True),
        ("5.4.0-200-generic", "1.18.11", {}, False),
        ("5.10.0-28-amd64", "1.20.0", {}, True),
        ("5.9.16", "1.20.0", {}, False),
        ("4.18.0-553.5.1.el8_10.x86_64", "1.19.5", {}, True),
        ("4.18.0-553.el8.x86_64", "1.19.5", {}, True),
        ("4.18.0-553.rt7.342.el8_10.x86_64", "1.19.5", {}, True),
        ("4.18.0-553.5.1.el8_10.x86_64", "1.16.19", {}, True),
        ("4.18.0-513.5.1.el8_9.x86_64", "1.17.17", {}, False),
        ("3.10.0-1160.el7.x86_64", "1.16.19", {}, False),
        ("5.4.17-2136.307.3.el8uek.x86_64", "1.19.5", {}, False),
        ("4.18.0-553.el8_10.x86_64", "1.19.5", WIREGUARD, False),
        ("5.5.0", "1.17.17", WIREGUARD, False),
        ("5.6.0", "1.17.17", WIREGUARD, True),
        ("6.6.0", "1.19.5", NETKIT, False),
        ("5.14.0-570.el9.x86_64", "1.19.5", NETKIT, True),
        ("", "1.19.5", NETKIT, True),
    ],
)
def test_kernels_by_minor_and_feature(kernel, version, values, passes):
    findings = run(values, cluster(nodes=nodes(kernel=kernel)), version)
    assert [f.id for f in findings if f.level != "notice"] == ([] if passes else ["kernel"])


def test_a_thousand_old_nodes_are_one_short_line():
    problem = get_single_error(run(observed=cluster(nodes=nodes(1000, "5.4.0"))))
    assert problem.startswith("[kernel] node0 runs 5.4.0, node1")
    assert problem.endswith("and 995 more; Cilium 1.19 needs 5.10 (or RHEL 8.10's 4.18)")


def test_an_old_kernel_that_has_the_wireguard_module_passes():
    host = HostState("node0", kernel="5.4.0-200-generic", modules=frozenset(MODULES))
    assert not refused(run(WIREGUARD, cluster(nodes=nodes(kernel=host.kernel), hosts=[host]), "1.17.17"))


def test_old_kernel_blocks_only_upgrade_that_raises_minimum():
    observed = running(observed=cluster(nodes=nodes(kernel="5.4.0")), version="1.18.11")
    assert not refused(run({"debug.enabled": True}, observed, "1.18.11"))
    assert not refused(run(observed=observed))
    supported = running(observed=cluster(nodes=nodes(kernel="5.4.0")), version="1.17.17")
    assert "Cilium 1.18 needs 5.10" in get_single_error(run(observed=supported, version="1.18.11"))


def test_modules_are_needed_by_feature():
    def lacking(module):
        return cluster(hosts=[HostState("pi", modules=frozenset(MODULES) - {module}), HostState("silent")])

    assert "pi: no kernel module xfrm_user" in get_single_error(run(observed=lacking("xfrm_user")))
    assert "vxlan" in get_single_error(run(observed=lacking("vxlan")))
    assert run({"tunnelProtocol": "geneve"}, lacking("vxlan")) == run(observed=lacking("wireguard")) == []
    assert "wireguard" in get_single_error(run(WIREGUARD, lacking("wireguard")))


def test_the_cni_directory_must_be_roots_unless_the_agent_can_write_anyway():
    observed = cluster(hosts=[HostState("a", cni_bin_uid=0), HostState("b", cni_bin_uid=999), HostState("c")])
    assert get_single_error(run(observed=observed)).startswith("[cni-owner] b: /opt/cni/bin")
    assert run({"securityContext.privileged": True}, observed) == run({"cni.binPath": "/cni"}, observed) == []


def test_ignore_assert_errors_waives_the_kernel_and_the_owner_and_nothing_else():
    observed = cluster(nodes=nodes(kernel="5.4.0"), hosts=[HostState("b", cni_bin_uid=999)])
    assert len(refused(run(WIREGUARD | {"cluster.id": 300}, observed))) == 4
    assert "[cluster-id]" in get_single_error(
        run(WIREGUARD | {"cluster.id": 300}, observed, ignore_assert_errors=True)
    )


def test_another_cni_is_refused_unless_both_are_meant():
    def beside(*args, **status):
        return cluster(daemon_sets=[*CLUSTER.daemon_sets, daemon_set(*args, **status)])

    calico = beside("calico-node", "calico-system", desiredNumberScheduled=3)
    assert "calico-system/calico-node" in get_single_error(run(observed=calico))
    assert "[other-cni]" in get_single_error(
        run({"cni.chainingMode": "portmap"}, beside("kube-flannel-ds-arm64"))
    )
    assert run(observed=calico, cilium_deploy_additionally=True) == []
    assert run({"cni.chainingMode": "generic-veth"}, calico) == run({"cni.customConf": True}, calico) == []
    assert (
        run(observed=beside("aws-node", desiredNumberScheduled=0))
        == run(observed=beside("kube-multus-ds"))
        == []
    )


@pytest.mark.parametrize(
    ("arguments", "flannel"),
    [
        ('["server"]', True),
        ('["server","--flannel-backend","wireguard-native"]', True),
        ('["server","--flannel-backend","none"]', False),
        ('["server","--flannel-backend=none"]', False),
        ('["agent"]', True),
    ],
)
def test_the_flannel_inside_k3s(arguments, flannel):
    annotations = {"k3s.io/node-args": arguments, "flannel.alpha.coreos.com/backend-type": "vxlan"}
    k3s = cluster(kubernetes="v1.33.4+k3s1", nodes=nodes(annotations=annotations))
    assert [f.id for f in run(observed=k3s)] == (["other-cni"] if flannel else [])


def test_without_kube_proxy_agents_need_an_endpoint_that_is_not_the_service():
    alone = cluster(daemon_sets=[])
    assert run(observed=alone) == []
    hidden = replace(alone, server="https://127.0.0.1:6443", api_endpoints=())
    assert "set cilium_api_endpoint" in get_single_error(run(observed=hidden))
    assert run(observed=hidden, cilium_api_endpoint="127.0.0.1:7445") == []
    assert run({"k8s.apiServerURLs": "https://192.0.2.1:6443"}, hidden) == []
    for host in "10.96.0.1", "kubernetes.default.svc", "https://api.example.com", "api:6443":
        assert "[api-endpoint]" in get_single_error(run({"k8sServiceHost": host}, alone))
    assert "needs a port" in get_single_error(run({"k8sServiceHost": "api", "k8sServicePort": ""}))


def test_a_service_monitor_needs_its_crd_in_the_cluster_or_in_the_inventory():
    values = {"prometheus.enabled": True, "prometheus.serviceMonitor.enabled": True}
    assert "servicemonitors.monitoring.coreos.com" in get_single_error(run(values))
    served = {("monitoring.coreos.com", "ServiceMonitor"): ApiResource("servicemonitors", True, ("v1",))}
    assert run(values, cluster(served=served)) == run(values, Observed()) == []
    assert run(values | {"prometheus.enabled": False}) == []
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": {"group": "monitoring.coreos.com", "names": {"kind": "ServiceMonitor"}},
    }
    desired, _ = build_desired({"cilium_extra_values": tree(values)})
    assert (
        run_preflight_checks(replace(desired, manifests=Manifests({"cilium_manifests": [crd]})), CLUSTER)
        == []
    )


def test_cert_manager_needs_its_crd_and_an_issuer():
    crd, issuer = sorted(refused(run({"hubble.tls.auto.method": "certmanager"})), reverse=True)
    assert "certificates.cert-manager.io" in crd
    assert "certManagerIssuerRef" in issuer


def test_a_cloud_is_refused_until_it_is_allowed():
    findings = run({POOL4: ["10.1.0.0/16"]}, cluster(cluster_name="gke_project_zone_name"))
    with pytest.raises(PreflightError, match=r"\[cloud\] this is GKE"):
        raise_for_findings(findings)
    assert "[cloud] allowed:" in noted(raise_for_findings(findings, {"cloud"}))


@pytest.mark.parametrize(
    ("values", "observed", "version", "note"),
    [
        (
            {},
            cluster(kubernetes="v1.36.0-rc.1+k0s"),
            "1.19.5",
            "tested on Kubernetes 1.31 to 1.34, and this is 1.36",
        ),
        ({}, CLUSTER, "1.21.0-pre.1", "newer than our tables"),
        ({"kubeProxyReplacement": True}, CLUSTER, "1.19.5", "kube-proxy still runs"),
        (
            {"kubeProxyReplacement": False},
            cluster(daemon_sets=[daemon_set("kube-router")]),
            "1.19.5",
            "no kube-proxy was found",
        ),
        ({"operator.replicas": 2}, cluster(nodes=nodes(1)), "1.19.5", "1 stay pending"),
        (WIREGUARD, running(), "1.19.5", "running pods may keep the old one"),
    ],
)
def test_notices(values, observed, version, note):
    (finding,) = run(values, observed, version)
    assert finding.level == "notice"
    assert note in finding.message


def test_a_healthy_cluster_has_nothing_to_read():
    assert run() == run(observed=running()) == run(WIREGUARD) == run(WIREGUARD, running(WIREGUARD)) == []
