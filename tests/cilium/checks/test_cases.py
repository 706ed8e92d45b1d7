"""Whole settings files, of the kinds that people write, from the file to the verdict."""

from dataclasses import replace
from textwrap import dedent

import pytest

from pyinfra_cilium.ansible import load_vars
from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.objects.assemble import build_manifests
from pyinfra_cilium.cilium.versions import MINORS
from pyinfra_cilium.core.findings import PreflightError
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.kube.objects import ApiResource
from tests.cilium.checks.support import (
    CLUSTER,
    build_desired,
    cluster,
    get_single_error,
    nodes,
    noted,
    refused,
    running,
)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (file := tmp_path / "settings.yml").write_text(dedent(text))
        return str(file)

    return save


def verdict(data, observed=CLUSTER):
    desired, findings = build_desired(data, observed)
    objects, more = build_manifests(desired.settings, desired.version, desired.values)
    desired = replace(desired, manifests=objects)
    return desired, findings + more + run_preflight_checks(desired, observed)


def list_kind(desired, kind):
    return [obj for obj in desired.manifests.objects if obj["kind"] == kind]


def asns(desired):
    (config,) = list_kind(desired, "CiliumBGPClusterConfig")
    (instance,) = config["spec"]["bgpInstances"]
    return instance["localASN"], instance["peers"][0]["peerASN"]


def test_bgp_behind_a_jinja_switch(saved):
    file = saved("""
        peering: false
        site: {asn: "65010", upstream_asn: "65000", gateway: 192.0.2.254, low: 192.0.2.40, high: 192.0.2.49}
        cilium_uplinks: [bond0]
        cilium_kube_proxy_replacement: true
        cilium_l2announcements: true
        cilium_extra_values: {devices: "{{ cilium_uplinks }}"}
        cilium_loadbalancer_ip_pools:
          - {name: lan, ranges: [{start: "{{ site.low }}", stop: "{{ site.high }}"}]}
          - {name: public, cidrs: [203.0.113.0/25], serviceSelector: {matchLabels: {exposed: "yes"}}}
        cilium_enable_bgp_control_plane: "{{ peering }}"
        cilium_bgp_cluster_configs: "{{ routers if peering else [] }}"
        cilium_bgp_peer_configs: "{{ sessions if peering else [] }}"
        cilium_bgp_advertisements: "{{ routes if peering else [] }}"
        routers:
          - name: rack
            spec:
              bgpInstances:
                - name: main
                  localASN: "{{ site.asn | int }}"
                  peers:
                    - name: gateway
                      peerASN: "{{ site.upstream_asn | int }}"
                      peerAddress: "{{ site.gateway }}"
                      peerConfigRef: {name: plain}
        sessions:
          - name: plain
            spec: {families: [{afi: ipv4, safi: unicast, advertisements: {matchLabels: {send: pods}}}]}
        routes:
          - {name: pods, labels: {send: pods}, spec: {advertisements: [{advertisementType: PodCIDR}]}}
    """)
    desired, findings = verdict(load_vars(file))
    assert not refused(findings)
    assert "cilium_l2_announcement_policies" in noted(findings)
    assert desired.values["devices"] == ["bond0"]
    lan, public = desired.manifests.objects
    assert lan["spec"]["blocks"] == [{"start": "192.0.2.40", "stop": "192.0.2.49"}]
    assert public["spec"]["serviceSelector"] == {"matchLabels": {"exposed": "yes"}}

    desired, findings = verdict(load_vars(file, peering=True))
    assert not refused(findings)
    assert len(desired.manifests.objects) == 5
    assert asns(desired) == (65010, 65000)


def test_native_routing_forced_by_agent_arguments(saved):
    file = saved("""
        cilium_tunnel_mode: vxlan
        cilium_agent_extra_args: [--devices=bond0, --routing-mode=native]
        cilium_auto_direct_node_routes: "true"
        cilium_kube_proxy_replacement: "true"
        cilium_native_routing_cidr: 172.28.0.0/14
        cilium_loadbalancer_ip_pools: [{name: public, cidrs: ["{{ public_range }}"]}]
    """)
    with pytest.raises(PreflightError, match="public_range"):
        load_vars(file)
    desired, findings = verdict(
        load_vars(file, public_range="203.0.113.0/25", kube_pods_subnet="172.29.0.0/16")
    )
    assert not refused(findings)
    assert Config(desired).get("routingMode") == "native"
    assert "set the Helm key routingMode" in noted(findings)


def test_wireguard_with_portmap_and_switches_that_the_role_never_read(saved):
    data = load_vars(
        saved("""
            cilium_enable_portmap: true
            cilium_encryption_type: wireguard
            cilium_encryption_enabled: true
            cilium_enable_hubble: true
            cilium_hubble_metrics: [http, drop]
            cilium_hubble_tls_generate: true
            cilium_hubble_install: true
            cilium_enable_hubble_metrics: false
        """)
    )
    desired, findings = verdict(data)
    assert [finding.id for finding in findings] == ["unused-setting"] * 3
    assert not refused(findings)
    assert get_nested(desired.values, "hubble.metrics.enabled") == ["http", "drop"]
    assert "[mtu]" in noted(verdict(data, running())[1])
    old = cluster(nodes=nodes(kernel="5.4.0"))
    assert "WireGuard needs 5.6" in get_single_error(verdict(data | {"cilium_version": "1.17.17"}, old)[1])


def test_strict_replacement_with_l2_and_nothing_to_announce(saved):
    data = load_vars(saved("{cilium_kube_proxy_replacement: strict, cilium_l2announcements: yes}"))
    desired, findings = verdict(data, cluster(daemon_sets=[]))
    assert [(f.id, f.level) for f in findings] == [("old-setting", "notice"), ("l2-idle", "notice")]
    assert (desired.values["kubeProxyReplacement"], desired.values["k8sServiceHost"]) == (True, "192.0.2.1")

    hidden = cluster(server="https://localhost:6443", api_endpoints=())
    assert "cilium_remove_kube_proxy=True removes it" in noted(verdict(data, hidden)[1])
    assert "[api-endpoint]" in get_single_error(verdict(data, replace(hidden, daemon_sets=[]))[1])


def test_invented_names_and_a_native_range_that_is_the_lan(saved):
    invented = {
        "cilium_hubble_ui_enabled": "cilium_enable_hubble_ui",
        "cilium_hubble_enabled": "cilium_enable_hubble",
        "cilium_enable_gateway_api_support": "cilium_gateway_api_enabled",
        "cilium_enable_health_checking": "cilium_extra_values.healthChecking",
        "cilium_enable_endpoint_health_checking": "cilium_config_extra_vars.enable-endpoint-health-checking",
    }
    file = saved("""
        cilium_version: v1.18.4
        cilium_tunnel_mode: disabled
        cilium_kube_proxy_replacement: strict
        cilium_enable_bpf_masquerade: true
        kube_pods_subnet: 10.200.0.0/16
        cilium_native_routing_cidr: 192.0.2.0/23
    """)
    desired, findings = verdict(load_vars(file, **dict.fromkeys(invented, True)))
    assert (desired.version, desired.values["routingMode"]) == ("1.18.4", "native")
    assert "tunnelProtocol" not in desired.values
    assert "does not cover the pod range 10.200.0.0/16" in get_single_error(findings)
    for name, meant in invented.items():
        assert any(f.message.startswith(name) and f.message.endswith(meant) for f in findings), name


def test_a_fork_of_k3s_ansible(saved):
    file = saved("""
        cilium_tag: v1.18.4
        cilium_iface: "{{ ansible_facts.default_ipv4.interface | default('ens3') }}"
        cilium_mode: native
        cluster_cidr: 10.60.0.0/16
        kube_proxy_replacement: true
        cilium_bgp: true
        cilium_bgp_lb_cidr: 203.0.113.0/25
        cilium_bgp_peer_address: 192.0.2.254
        cilium_bgp_peer_asn: "65000"
        cilium_bgp_my_asn: "65010"
        cilium_bgp_api_version: v2
        cilium_gateway_crd_versions: v1.3.0
        worker_count: "{{ groups['workers'] | no_such_filter }}"
    """)
    desired, findings = verdict(load_vars(file), cluster(kubernetes="v1.33.4+k3s1", daemon_sets=[]))
    assert not refused(findings)
    assert [finding.id for finding in findings].count("unknown-setting") == 2
    assert {obj["apiVersion"] for obj in desired.manifests.objects} == {"cilium.io/v2"}
    assert asns(desired) == (65010, 65000)
    assert len(list_kind(desired, "CiliumLoadBalancerIPPool")) == 1
    # Left to the agent, which takes the link of the default route as Ansible's fact does.
    assert "devices" not in desired.values


def test_one_miscased_key_among_valid_ones_that_the_schema_omits(saved):
    file = saved("""
        kubeProxyReplacement: true
        k8sServiceHost: localhost
        k8sServicePort: 7445
        socketLB: {hostNamespaceOnly: true}
        loadBalancer: {mode: dsr, algorithm: maglev}
        routingMode: native
        ipv4NativeRoutingCIDR: 10.60.0.0/16
        ipam: {mode: kubernetes}
        cgroup: {hostRoot: /sys/fs/cgroup, automount: {enabled: false}}
    """)
    observed = cluster(daemon_sets=[], nodes=nodes(pod_cidrs=("10.60.1.0/24",)))
    _, findings = verdict({"cilium_values_files": [file]}, observed)
    assert list(map(str, findings)) == [
        f'[unknown-value] {file}: cgroup.automount: the chart reads "autoMount"'
    ]


def test_values_from_an_old_tutorial_are_refused_in_one_list(saved):
    file = saved("""
        routing-mode: native
        kubeProxyReplacement: strict
        hostPort: {enabled: true}
        nodePort: {enabled: true}
        externalIPs: {enabled: true}
        apiserver: {replicas: 2}
        ingressController: {loadBalancerClass: ours}
        hubble:
          metrics:
            enabled: {http,drop}
            serviceMonitor: {enabled: true}
    """)
    _, findings = verdict({"cilium_values_files": [file], "cilium_version": "1.20.0"})
    problems = {f.id: f.message for f in findings if f.level != "notice"}
    assert problems.keys() == {"unknown-value", "value-choice", "value-type", "missing-crd"}
    assert "so the cluster tunnels, and correcting it changes the datapath" in problems["unknown-value"]
    for key in (
        "hostPort",
        "nodePort.enabled",
        "externalIPs",
        "apiserver",
        "ingressController.loadBalancerClass",
    ):
        assert f"{file}: {key}: " in noted(findings)


@pytest.mark.parametrize("version", [row.patch for row in MINORS.values()])
@pytest.mark.parametrize("profile", ["kubespray", "k3s-ansible"])
def test_each_roles_defaults_pass_on_every_minor(profile, version):
    with_local_proxy = cluster(endpoint_answers={"node1": True})
    _, findings = verdict({"cilium_profile": profile, "cilium_version": version}, with_local_proxy)
    assert {finding.id for finding in findings} <= {"untested", "kube-proxy"}


def test_a_string_boolean_in_a_variable_reaches_helm_as_a_boolean():
    desired, findings = verdict({"cilium_gateway_api_enabled": "false"})
    assert (desired.values["gatewayAPI"], findings) == ({"enabled": False}, [])


def test_gateways_need_the_tlsroute_version_that_their_operator_asks_for():
    kinds = {"GatewayClass": "v1", "Gateway": "v1", "HTTPRoute": "v1", "GRPCRoute": "v1", "TLSRoute": "v1"}
    served = {
        ("gateway.networking.k8s.io", kind): ApiResource(kind.lower() + "s", True, (version,))
        for kind, version in (kinds | {"ReferenceGrant": "v1beta1"}).items()
    }
    data = {
        "cilium_gateway_api_enabled": True,
        "cilium_kube_proxy_replacement": True,
        "cilium_version": "1.19.12",
    }
    assert "[gateway-tlsroute]" in get_single_error(verdict(data, cluster(served=served))[1])
