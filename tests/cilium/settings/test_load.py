"""Host data and keywords become settings, or findings."""

import ipaddress
import random
from dataclasses import replace
from pathlib import Path

import pytest

from lab.tools import CHECKOUT
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.cli import CliSettings, load_cli_settings
from pyinfra_cilium.cilium.settings.load import as_data, build_cilium_overlay, load_cluster
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.layers import build_helm_values
from pyinfra_cilium.core.findings import PreflightError
from pyinfra_cilium.host.settings import get_cluster_name
from tests.cilium.settings.support import load, only_finding
from tools import settings_page


@pytest.mark.parametrize(
    ("name", "typed", "attribute", "value"),
    [
        ("cilium_debug", "true", "debug", True),
        ("cilium_debug", " No ", "debug", False),
        ("cilium_debug", "null", "debug", None),
        ("cilium_mtu", "", "mtu", None),
        ("cilium_bgp_my_asn", "64513", "bgp_my_asn", 64513),
        ("cilium_version", "v1.19.5", "version", "1.19.5"),
        ("cilium_tag", "1.20.0-rc.1", "version", "1.20.0-rc.1"),
        ("cilium_timeout", "10m", "timeout", 600),
        ("cilium_allow", "downgrade, adopt", "allow", {"downgrade", "adopt"}),
        ("cilium_mode", "Routed", "mode", "tunnel"),
        ("cilium_cpu_limit", 1, "cpu_limit", "1"),
        ("cilium_hubble_metrics", {}, "hubble_metrics", []),
        (
            "cilium_hubble_metrics",
            "dns:labelsContext=a,b drop",
            "hubble_metrics",
            ["dns:labelsContext=a,b", "drop"],
        ),
        ("cilium_operator_custom_args", "--a=1 --b='x y'", "operator_custom_args", ["--a=1", "--b=x y"]),
        ("cilium_pool_cidr", ipaddress.ip_network("10.1.0.0/16"), "pool_cidr", ["10.1.0.0/16"]),
        ("cilium_api_endpoint", "api.example.com", "api_endpoint", "api.example.com:6443"),
        ("cilium_api_endpoint", "2001:db8::1", "api_endpoint", "[2001:db8::1]:6443"),
        (
            "kube_apiserver_global_endpoint",
            "https://[2001:db8::1]:8443/",
            "api_endpoint",
            "[2001:db8::1]:8443",
        ),
        (
            "cilium_extra_values",
            {"a": (1, Path("/b")), 80: None},
            "extra_values",
            {"a": [1, "/b"], "80": None},
        ),
        ("cilium_bgp_advertisements", [], "bgp_advertisements", []),
        ("cilium_exportPodCIDR", "false", "export_pod_cidr", False),
        ("gateway_api_enabled", "yes", "install_gateway_api", True),
        ("cilium_ipsec_enabled", True, "encryption_type", "ipsec"),
        ("cilium_rolling_restart_wait_retries_count", 90, "timeout", 900),
        ("cluster_cidr", "10.52.0.0/16,fd00:52::/104", "kube_pods_subnet_ipv6", "fd00:52::/104"),
    ],
)
def test_values_are_taken_as_typed(name, typed, attribute, value):
    assert getattr(load(**{name: typed}), attribute) == value


@pytest.mark.parametrize(
    ("name", "typed", "advice"),
    [
        ("cilium_version", 1.2, "1.20 and 1.2"),
        ("cilium_version", "1.20", "three parts"),
        ("cilium_kube_proxy_replacement", "partial", "write true"),
        ("cilium_debug", "maybe", "true or false"),
        ("cilium_mtu", True, "whole number"),
        ("cilium_tunnel_mode", "gre", "vxlan, geneve or disabled"),
        ("kube_pods_subnet", "10.0.0.0", "such as 10.244.0.0/16"),
        ("kube_pods_subnet", "fd00::/104", "IPv4"),
        ("cilium_loadbalancer_ip_pools", {"name": "a"}, "in [ ]"),
        ("cilium_extra_values", {"a": object()}, "JSON"),
        ("cilium_registry", "https://mirror.example.com", "without https://"),
        ("cilium_bgp_password", 1234, "quotes"),
        ("loadbalancer_apiserver", {"port": 6443}, "a host as address"),
        ("cilium_timeout", 0, "more than 0"),
        ("loadbalancer_apiserver", {"address": "192.0.2.1", "port": "https"}, "port number"),
    ],
)
def test_a_bad_value_is_explained_and_unset(name, typed, advice):
    settings, [finding] = load_cluster({"a": {name: typed}})
    assert finding.level == "invalid"
    assert name in finding.message
    assert advice in finding.message
    assert not settings.stated


def test_no_value_of_any_variable_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    endless = []
    endless.append(endless)
    odd = [
        0,
        -1,
        1.5,
        float("nan"),
        True,
        "x",
        "'",
        "\0",
        "[::",
        b"x",
        [],
        [None],
        [[]],
        [{}],
        {1: 2},
        {3},
        endless,
    ]
    names = [*Settings.by_name, *CliSettings.by_name, "cilium_bgp_neighbors__x"]
    choose, refused = random.Random(1), 0
    for name in names:
        for value in odd:
            data = {name: value, "cilium_profile": choose.choice([None, "kubespray", "k3s-ansible"])}
            settings, findings = load_cluster({"a": data})
            host, more = load_cli_settings(data)
            assert isinstance(host.proxy, dict)
            refused += bool(findings or more)
            if name in settings.stated or not findings:
                assert "cluster" in build_helm_values(settings, Observed(), "1.19.5")[0]
    assert refused > len(names) * len(odd) / 2


def test_all_mistakes_come_in_one_list():
    _, findings = load_cluster({"a": {"cilium_mtu": "big", "cilium_debug": 2}, "b": {"cilium_mtu": "big"}})
    assert len(findings) == 2


def test_silent_hosts_and_other_spellings_agree():
    hosts = {
        "a": {},
        "b": {"cilium_version": "1.19.5"},
        "c": {"cilium_tag": "v1.19.5", "cilium_version": None},
    }
    settings, findings = load_cluster(hosts)
    assert (settings.version, findings) == ("1.19.5", [])


@pytest.mark.parametrize(
    ("hosts", "named"),
    [
        ([{"cilium_mtu": 1400}, {"cilium_mtu": 1500}], ["(1400) on h0", "(1500) on h1"]),
        ([{"cilium_version": "1.19.5", "cilium_tag": "v1.18.6"}], ["cilium_version", "cilium_tag"]),
        (
            [{"cilium_hubble": True, "cilium_enable_hubble": False}],
            ["cilium_hubble ", "cilium_enable_hubble"],
        ),
        (
            [{"cilium_ipsec_enabled": True, "cilium_encryption_type": "wireguard"}],
            ["ipsec_enabled", "wireguard"],
        ),
        ([{"cilium_mode": "native", "cilium_tunnel_mode": "vxlan"}], ["cilium_mode", "cilium_tunnel_mode"]),
        (
            [{"cluster_cidr": "10.1.0.0/16", "kube_pods_subnet": "10.2.0.0/16"}],
            ["cluster_cidr", "pods_subnet"],
        ),
    ],
)
def test_two_values_for_one_thing_are_an_error(hosts, named):
    finding = only_finding(*hosts)
    assert (finding.id, finding.level) == ("conflict", "invalid")
    assert all(word in finding.message for word in named)


def test_a_wider_variable_is_only_a_fallback():
    assert load(ipv6_stack=True).enable_ipv6 is True
    assert load(ipv6_stack=True, cilium_enable_ipv6=False).enable_ipv6 is False


def test_common_names_are_read_only_with_a_profile():
    assert load_cluster({"a": {"dns_domain": "x.lan"}, "b": {"dns_domain": "y.lan"}})[1] == []
    assert (
        load(cilium_profile="kubespray", cluster_name="k.local").hubble_peer_service_cluster_domain
        == "k.local"
    )


def test_data_that_hosts_share_is_converted_once(monkeypatch):
    variable, calls = Settings.by_attribute["bgp_node_config_overrides"], []
    counting = replace(variable, kind=replace(variable.kind, convert=lambda value: calls.append(1) or value))
    monkeypatch.setitem(Settings.by_attribute, "bgp_node_config_overrides", counting)
    data = {"cilium_bgp_node_config_overrides": [{"name": f"n{n}"} for n in range(1000)]}
    settings, _ = load_cluster({f"n{n}": dict(data) for n in range(1000)})
    assert (len(settings.bgp_node_config_overrides), len(calls)) == (1000, 1)


def test_secrets_stay_out_of_reprs_and_messages():
    def data(secret):
        return {
            "cilium_ipsec_key": secret,
            "cilium_bgp_password": secret,
            "cilium_bgp_neighbors__a": [{"peer_address": "192.0.2.1", "peer_asn": 1, "password": secret}],
            "cilium_chart": f"https://user:{secret}@example.com",
            "cilium_extra_values": {"azure": {"clientSecret": secret}},
            "cilium_install_extra_flags": f"--password={secret} --set {secret}",
            "https_proxy": f"http://user:{secret}@example.com",
        }

    agreed = load_cluster({"a": data("hunter2")})
    disputed = load_cluster({"a": data("hunter2"), "b": data("hunter3")})
    assert len(disputed[1]) == 6
    cli_settings = load_cli_settings(data("hunter2"))
    assert "hunter" not in f"{agreed} {agreed[0]} {agreed[0].bgp_neighbors} {disputed} {cli_settings}"


@pytest.mark.parametrize(
    ("typed", "level", "hint"),
    [
        ("cilium_verison", "problem", "write cilium_version"),
        ("Cilium_MTU", "problem", "write cilium_mtu"),
        ("cilium_l2_announcements", "problem", "write cilium_l2announcements"),
        ("cillium_debug", "problem", "write cilium_debug"),
        ("cilium_hubble_enabled", "notice", "cilium_enable_hubble"),
        ("cilium_node", "notice", "not a setting"),
        ("cilium_hubble_install", "notice", "no effect"),
    ],
)
def test_other_names_are_reported_once(typed, level, hint):
    finding = only_finding({typed: True}, {typed: False})
    assert finding.level == level
    assert hint in finding.message


def test_a_helper_beside_the_real_name_is_no_slip():
    assert only_finding({"cilium_bgp_peer_config": {}, "cilium_bgp_peer_configs": []}).level == "notice"


def test_old_words_and_kubespray_traps_get_a_notice():
    assert (
        load_cluster({"a": {"cilium_kube_proxy_replacement": "disabled"}})[0].kube_proxy_replacement is False
    )
    for name, value in {
        "kube_proxy_replacement": "strict",
        "kube_owner": "kube",
        "kube_network_plugin": "calico",
    }.items():
        finding = only_finding({name: value})
        assert (finding.level, name in finding.message) == ("notice", True)


def test_keywords():
    keywords = {
        "version": "1.19.5",
        "kube_pods_subnet": "x",
        "cilium_mtu": 1,
        "install_gateway_api": 1,
        "cluster": "a",
    }
    assert set(as_data(keywords)) == {
        *("cilium_version", "kube_pods_subnet", "cilium_mtu", "gateway_api_enabled", "cilium_cluster")
    }
    with pytest.raises(PreflightError, match="did you mean version"):
        as_data({"verison": "1.19.5"})


def test_keywords_beat_host_data_under_any_name():
    data = {"cilium_tag": "v1.18.6", "cluster_cidr": "10.1.0.0/16", "cilium_mtu": 1400}
    settings = load(
        **with_keywords(data, {"version": "1.19.5", "kube_pods_subnet": "10.2.0.0/16", "mtu": None})
    )
    assert (settings.version, settings.kube_pods_subnet, settings.mtu) == ("1.19.5", "10.2.0.0/16", 1400)


def test_host_settings():
    digest = "ab" * 32
    host, findings = load_cli_settings(
        {
            "bin_dir": "/opt/bin/",
            "cilium_cli_tag": "v0.19.6",
            "github_url": "https://example.com/gh/",
            "ciliumcli_binary_checksums": {"arm64": {"0.19.6": f"sha256:{digest}"}},
            "https_proxy": "http://a",
            "http_proxy": "http://a",
            "no_proxy": ["x", "y"],
            "proxy_env": {"HTTP_PROXY": "http://b", "https_proxy": "", "SSL_CERT_FILE": "/ca"},
        }
    )
    base = "https://example.com/gh/cilium/cilium-cli/releases/download"
    assert (findings, host.bin_dir) == ([], "/opt/bin")
    assert host.cli_source("arm64") == (f"{base}/v0.19.6/cilium-linux-arm64.tar.gz", digest)
    assert host.cli_source("amd64")[1] is None
    lower = {"http_proxy": "http://b", "https_proxy": "http://a", "no_proxy": "x,y"}
    assert host.proxy == lower | {key.upper(): value for key, value in lower.items()} | {
        "SSL_CERT_FILE": "/ca"
    }
    assert (get_cluster_name({}), get_cluster_name({"cilium_cluster": 1})) == ("", "1")


def test_the_docs_page_is_current():
    assert (CHECKOUT / "docs/settings.md").read_text() == settings_page.page()


def with_keywords(data, keywords):
    return build_cilium_overlay(keywords)(data)


def test_lists_of_named_objects_add_up_across_hosts():
    a, b, shared = ({"name": name, "spec": {}} for name in ("a", "b", "shared"))
    name = "cilium_bgp_cluster_configs"
    settings, findings = load_cluster(
        {"one": {name: [a, shared]}, "two": {name: [shared, b]}, "three": {name: []}}
    )
    assert (settings.bgp_cluster_configs, findings) == ([a, shared, b], [])

    _, [conflict] = load_cluster({"one": {name: [a, b]}, "two": {name: [a | {"spec": {"x": 1}}]}})
    assert str(conflict).startswith(f'[conflict] {name} on one and on two differ in "a"')
