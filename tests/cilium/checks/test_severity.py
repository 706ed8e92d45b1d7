"""Which faults are errors: ignored keys, derived values, faults of the running release, and advice."""

import ast
import json
import re
from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.planner.plan import build_desired_state
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.core.nested_dict import get_nested, merge_trees
from pyinfra_cilium.helm.record import ReleaseMetadata, add_release_metadata
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.objects import Node, Ref
from tests.cilium.checks.support import CLUSTER, cluster, daemon_set, nodes, noted, refused, running, tree
from tests.cilium.checks.support import get_single_error as get_single_error
from tests.cilium.objects.support import long_form

NO_PROXY = cluster(daemon_sets=[])
TALOS = cluster(nodes=nodes(system="Talos (v1.11.2)", pod_cidrs=("10.244.0.0/24",)), daemon_sets=[])
DUAL_STACK = cluster(kubeadm={"networking": {"podSubnet": "10.60.0.0/16,fd00:60::/56"}})
MASQUERADE = {"bpf.masquerade": True}
BBR = {"bandwidthManager.enabled": True, "bandwidthManager.bbr": True}
NATIVE = {"routingMode": "native"}
POOL = "ipam.operator.clusterPoolIPv4PodCIDRList"


def run_checks(values=None, observed=CLUSTER, version="1.20.6", **data):
    """Return the Helm values and the findings for `values`, given by dotted key, and further host data."""
    data = {"cilium_version": version, "cilium_extra_values": tree(values or {}), **data}
    settings, findings = load_cluster({"node0": data})
    desired, more = build_desired_state(settings, observed, with_objects=True)
    return desired.values, findings + more + run_preflight_checks(desired, observed)


def get_findings(*arguments, **data):
    return run_checks(*arguments, **data)[1]


def add_hosts(observed, **fields):
    return replace(observed, hosts=[HostState(node.name, **fields) for node in observed.nodes])


@pytest.mark.parametrize(
    ("values", "observed", "expected_notice"),
    [
        ({"cgroup.automount.enabled": False}, TALOS, "would change nothing"),
        ({"mtu": 0}, CLUSTER, "would change nothing"),
        ({"hubble.ui.replica": 3}, CLUSTER, "would change nothing"),
        ({"k8s-require-ipv4-pod-cidr": True}, CLUSTER, "would change nothing"),
        ({"enableBPFMasquerade": True}, CLUSTER, 'did you mean "bpf.masquerade"'),
        ({"loadBalancer.protocolDifferentiation.enabled": True}, CLUSTER, "not needed"),
        ({"ipam.mode": "kubernetes", POOL.removesuffix("List"): "10.7.0.0/16"}, TALOS, "not needed"),
        ({"hubble.metrics.enabled": ["verdict:sourceContext=x", "source_pod"]}, CLUSTER, "skips it"),
        ({"resources.requests.memory": "256m"}, CLUSTER, "write 256Mi"),
        ({"MTU": 500}, CLUSTER, "below 576"),
        ({POOL: ["10.64.0.0/10"]}, CLUSTER, "no node's block will reach"),
        (
            {POOL: ["10.99.0.0/16"]},
            cluster(kubeadm={"networking": {"podSubnet": "10.99.0.0/16"}}),
            "cluster's own",
        ),
        (
            {**MASQUERADE, "bpf.datapathMode": "netkit", "endpointRoutes.enabled": True},
            NO_PROXY,
            "needs 6.13",
        ),
    ],
)
def test_uncertain_or_harmless_fault_is_notice(values, observed, expected_notice):
    findings = get_findings(values, observed)
    assert refused(findings) == []
    assert expected_notice in noted(findings)


@pytest.mark.parametrize(
    "values",
    [
        {"cgroup.automount.enabled": False},
        {"encryption.strictmode.egress.enabled": True},
        {POOL: []},
        {POOL.removesuffix("List"): "10.7.0.0/16"},
        {"tunnel": "disabled", "routingMode": "native"},
        {POOL: ["10.99.0.0/16"]},
    ],
)
def test_lost_setting_or_irreversible_fault_is_error(values):
    assert len(refused(get_findings(values))) == 1


@pytest.mark.parametrize(
    ("data", "switch"),
    [
        ({"kube_service_addresses_ipv6": "fd00:::/108"}, "cilium_enable_ipv6"),
        ({"cilium_profile": "kubespray", "kube_pods_subnet_ipv6": "none"}, "cilium_enable_ipv6"),
        ({"cilium_bgp_my_asn": "mine"}, "cilium_bgp"),
    ],
)
def test_malformed_setting_is_error_only_while_its_feature_is_on(data, switch):
    assert [(f.id, f.level) for f in load_cluster({"node0": data})[1]] == [("unused-setting", "notice")]
    assert [(f.id, f.level) for f in load_cluster({"node0": data | {switch: True}})[1]] == [
        ("setting", "invalid")
    ]


def test_l2_policy_with_announcements_off_is_notice():
    policies = [{"name": "lan", "loadBalancerIPs": True}]
    findings = get_findings({"l2announcements.enabled": False}, cilium_l2_announcement_policies=policies)
    assert [(finding.id, finding.level) for finding in findings] == [("feature-off", "notice")]


@pytest.mark.parametrize(
    "feature",
    [
        BBR,
        {"bpf.datapathMode": "netkit"},
        NATIVE | {"ipv4NativeRoutingCIDR": "10.244.0.0/16", "enableIPv4BIGTCP": True},
    ],
)
@pytest.mark.parametrize("observed", [TALOS, running(MASQUERADE, TALOS, "1.20.6")], ids=["install", "change"])
def test_derived_legacy_routing_gives_way_to_feature(feature, observed):
    values, findings = run_checks(MASQUERADE | feature, observed)
    assert get_nested(values, "bpf.hostLegacyRouting") is None
    assert refused(findings) == []
    assert "forwardKubeDNSToHost: false" in noted(findings)
    assert refused(get_findings(MASQUERADE | feature | {"bpf.hostLegacyRouting": True}, observed))


def test_legacy_routing_is_derived_when_masquerading_is_enabled_later():
    values, _ = run_checks(MASQUERADE, running({}, TALOS, "1.20.6"))
    assert get_nested(values, "bpf.hostLegacyRouting") is True


@pytest.mark.parametrize(
    "stored", [MASQUERADE, MASQUERADE | {"bpf.datapathMode": "netkit", "bpf.hostLegacyRouting": True}]
)
def test_legacy_routing_of_deployed_release_is_unchanged(stored):
    observed = running({}, TALOS)
    release = replace(observed.release, values=merge_trees(observed.release.values, tree(stored)))
    inventory = {path: value for path, value in stored.items() if path != "bpf.hostLegacyRouting"}
    values, _ = run_checks(inventory, replace(observed, release=release, deployed=release), "1.19.5")
    assert values == release.values


@pytest.mark.parametrize(
    ("created", "expected"), [("2026-03-01T00:00:00Z", False), ("2026-01-01T00:00:00Z", None)]
)
def test_cni_exclusive_is_derived_when_multus_is_newer_than_release(created, expected):
    observed = running(version="1.20.6")
    stored = add_release_metadata(observed.release.values, ReleaseMetadata(sent="digest"))
    # 2026-02-02.
    release = replace(observed.release, values=stored, written=1_770_000_000)
    multus = merge_trees(daemon_set("kube-multus-ds"), {"metadata": {"creationTimestamp": created}})
    observed = replace(
        observed, release=release, deployed=release, daemon_sets=[*observed.daemon_sets, multus]
    )
    assert get_nested(run_checks({}, observed)[0], "cni.exclusive") is expected


@pytest.mark.parametrize(
    ("inventory", "observed", "path", "expected"),
    [
        (NATIVE, DUAL_STACK, "ipv4NativeRoutingCIDR", "10.60.0.0/16"),
        (NATIVE, DUAL_STACK, "ipv6NativeRoutingCIDR", "fd00:60::/56"),
        (NATIVE | {"enableIPv4Masquerade": False}, CLUSTER, "ipv4NativeRoutingCIDR", None),
        (NATIVE | {"ipv4NativeRoutingCIDR": "172.18.0.0/16"}, CLUSTER, POOL, ["172.18.0.0/16"]),
        ({"MTU": 1200}, DUAL_STACK, "ipv6.enabled", None),
        ({POOL: ["10.70.0.0/16"]}, TALOS, "ipam.mode", None),
        ({"ipv6.enabled": True}, TALOS, "ipam.mode", None),
    ],
)
def test_derived_value_follows_inventory_and_is_stable(inventory, observed, path, expected):
    values, findings = run_checks(inventory, observed)
    assert (get_nested(values, path), refused(findings)) == (expected, [])
    assert run_checks(inventory, running(inventory, observed, "1.20.6"))[0] == values


def test_error_names_derived_value():
    ingress = {"ingressController.enabled": True}
    assert "derived, not set in the inventory: kubeProxyReplacement=false" in get_single_error(
        get_findings(ingress)
    )
    assert "derived" not in get_single_error(get_findings(ingress, cilium_kube_proxy_replacement=False))


def test_existing_fault_is_matched_although_its_message_changes():
    old_kernel = cluster(nodes=nodes(kernel="5.4.0"))
    findings = get_findings({}, running({}, old_kernel, "1.18.18"), "1.19.12")
    assert "[kernel] already so: node0 runs 5.4.0" in noted(findings)
    assert refused(findings) == []


def test_existing_fault_does_not_excuse_another_subject():
    observed = running({"mtu": 1400}, version="1.20.6")
    assert "routingmode" in get_single_error(get_findings({"mtu": 1400, "routingmode": "native"}, observed))
    assert "encryption-off" in get_single_error(get_findings({"encryption.type": "wireguard"}, observed))
    older = running({}, cluster(nodes=nodes(kernel="4.19.0")), "1.17.18")
    assert "needs 5.10" in get_single_error(get_findings({}, older, "1.18.18"))


def test_object_fault_is_error_unless_live_object_has_it():
    spec = {"loadBalancerIPs": True, "nodeSelector": {"matchLabels": {"edge": "yes"}}}
    policy = {
        "apiVersion": "cilium.io/v2alpha1",
        "kind": "CiliumL2AnnouncementPolicy",
        "metadata": {"name": "lan"},
    }
    observed = running({"l2announcements.enabled": True}, NO_PROXY, "1.20.6")

    def list_errors(live_spec):
        live = replace(observed, objects={Ref.of(policy): policy | {"spec": live_spec}})
        return refused(get_findings({}, live, cilium_manifests=[policy | {"spec": spec}]))

    assert list_errors(spec) == []
    assert "[l2-no-node]" in str(list_errors({"loadBalancerIPs": True}))


def build_k3s(*arguments):
    annotations = {"k3s.io/node-args": json.dumps(["server", "--flannel-backend", "none", *arguments])}
    return cluster(kubernetes="v1.33.4+k3s1", daemon_sets=[], nodes=nodes(annotations=annotations))


def test_kube_proxy_advice_on_k3s_removes_notice():
    replacement = {"kubeProxyReplacement": True}
    advice = noted(get_findings(replacement, build_k3s()))
    [option] = re.findall(r"set ([a-z-]+): true in the configuration of every k3s server", advice)
    assert "cilium_remove_kube_proxy" not in advice
    assert get_findings(replacement, build_k3s(f"--{option}")) == []


def test_kube_proxy_advice_omits_removal_of_managed_daemon_set():
    annotations = {"meta.helm.sh/release-name": "proxy", "meta.helm.sh/release-namespace": "kube-system"}
    managed = merge_trees(daemon_set("kube-proxy"), {"metadata": {"annotations": annotations}})
    advice = noted(get_findings({"kubeProxyReplacement": True}, cluster(daemon_sets=[managed])))
    assert advice.endswith("disable it in whatever installed it")


@pytest.mark.parametrize(
    ("key", "expected_path"),
    [
        ("huble.relay.enable", "hubble.relay.enabled"),
        ("localredirectPolicies.Enabled", "localRedirectPolicies.enabled"),
    ],
)
def test_advice_for_dotted_misspelt_key_is_accepted(key, expected_path):
    error = get_single_error(get_findings(cilium_extra_values={key: True}))
    path = ".".join(re.findall(r"\{(\w+):", error))
    assert path == expected_path
    assert get_findings({path: True}) == []


def test_advice_names_file_that_overrules_variable(tmp_path):
    (file := tmp_path / "values.yaml").write_text(
        "{kubeProxyReplacement: false, l2announcements: {enabled: true}}"
    )
    error = get_single_error(get_findings(cilium_values_files=[str(file)]))
    assert f"kubeProxyReplacement in {file} overrules cilium_kube_proxy_replacement" in error
    file.write_text(file.read_text().replace("false", "true"))
    assert refused(get_findings(cilium_values_files=[str(file)])) == []


GATEWAY = {
    "apiVersion": "gateway.networking.k8s.io/v1",
    "kind": "Gateway",
    "metadata": {"name": "edge", "namespace": "default"},
    "spec": {"gatewayClassName": "cilium", "listeners": [{"name": "web", "port": 443, "protocol": "TLS"}]},
}


@pytest.mark.parametrize("observed", [NO_PROXY, TALOS], ids=["kubeadm", "talos"])
@pytest.mark.parametrize(
    ("values", "data"),
    [
        ({}, long_form(instance={"localPort": 179})),
        ({"prometheus": {"enabled": True, "port": 900}}, {}),
        ({"ingressController": {"enabled": True, "hostNetwork": {"enabled": True, "httpPort": 80}}}, {}),
        (
            {"gatewayAPI.enabled": True, "gatewayAPI.hostNetwork.enabled": True},
            {"cilium_manifests": [GATEWAY]},
        ),
    ],
    ids=["bgp", "metrics", "ingress", "gateway"],
)
def test_privileged_port_advice_is_accepted_and_keeps_capabilities(values, data, observed):
    def list_errors(helm_values, target):
        return [f.message for f in get_findings(helm_values, target, **data) if f.id == "privileged-port"]

    [error] = list_errors(values, observed)
    advice = merge_trees(*map(ast.literal_eval, re.findall(r"cilium_extra_values=(\{.*?\}+)", error)))
    assert list_errors(merge_trees(tree(values), advice), observed) == []
    assert "NET_ADMIN" in str(advice)
    assert observed is NO_PROXY or "SYS_MODULE" not in str(advice)
    assert list_errors(values, add_hosts(observed, unprivileged_port_start=0)) == []


@pytest.mark.parametrize(
    ("devices", "is_error"),
    [("eth0", True), ("!en+ !lo eth+", True), ("en+", False), (["eth0", "ens3"], False), ("!eth0", False)],
)
def test_devices_must_match_interface_of_each_host(devices, is_error):
    findings = get_findings({"devices": devices}, add_hosts(NO_PROXY, interfaces=("lo", "ens3")))
    assert [(f.id, f.level) for f in findings] == ([("device", "problem")] if is_error else [])


def test_l2_policy_without_matching_interface_is_notice():
    observed = add_hosts(NO_PROXY, interfaces=("lo", "ens3"))
    for pattern, is_reported in ("^eth[0-9]", True), ("^ens", False):
        policies = [{"name": "lan", "loadBalancerIPs": True, "interfaces": [pattern]}]
        assert (
            "[device]" in noted(get_findings({}, observed, cilium_l2_announcement_policies=policies))
        ) is is_reported


def test_ipv6_is_error_on_kernel_without_it():
    observed = add_hosts(CLUSTER, has_ipv6=False)
    assert "the kernel has no IPv6" in get_single_error(get_findings({"ipv6.enabled": True}, observed))
    assert get_findings({}, observed) == []


@pytest.mark.parametrize(
    ("address", "hosts", "is_reported"),
    [
        ("203.0.113.5", [], True),
        ("192.0.3.5", [], False),
        ("192.0.3.5", [HostState("node0", networks=("192.0.2.1/24",))], True),
        ("192.0.3.5", [HostState("node0", networks=("192.0.2.1/23",))], False),
    ],
)
def test_direct_routes_report_node_in_another_subnet(address, hosts, is_reported):
    observed = cluster(nodes=[*nodes(2), Node("remote", addresses=(address,))], hosts=hosts)
    assert ("cannot reach remote" in noted(get_findings({}, observed, cilium_mode="native"))) is is_reported
    assert get_findings({"directRoutingSkipUnreachable": True}, observed, cilium_mode="native") == []


@pytest.mark.parametrize(("kernel", "error_count"), [("6.12.0", 1), ("7.3.0", 0)])
def test_big_tcp_in_tunnel_needs_recent_kernel(kernel, error_count):
    observed = cluster(nodes=nodes(kernel=kernel), daemon_sets=[])
    assert len(refused(get_findings(MASQUERADE | {"enableIPv4BIGTCP": True}, observed))) == error_count


@pytest.mark.parametrize(("version", "is_reported"), [("1.20.1", False), ("1.20.2", True)])
def test_local_gateway_on_l2_is_known_defect(version, is_reported):
    values = {
        "l2announcements.enabled": True,
        "gatewayAPI": {"enabled": True, "externalTrafficPolicy": "Local"},
    }
    assert ("not announced on L2" in noted(get_findings(values, NO_PROXY, version))) is is_reported


def test_gateway_api_below_minimum_is_notice_whose_advice_is_accepted():
    data = {"cilium_gateway_api_enabled": True, "gateway_api_enabled": True}
    findings = get_findings({}, NO_PROXY, gateway_api_version="1.5.1", **data)
    [version] = re.findall(r'from 1\.6\.1.*gateway_api_version="(.*)"', noted(findings))
    assert get_findings({}, NO_PROXY, gateway_api_version=version, **data) == []
