"""A setting that goes missing lowers no protection, and what the user wrote wins or they are told."""

import re

import yaml

from tests.lab.support import (
    BGP,
    SECRETS,
    assert_rejected,
    get_agent_config_values,
    get_cilium_objects,
    get_pod_uids,
    get_problem_ids,
    run_dry,
    run_expecting_success,
)

PROTECTED = {
    "cilium_encryption_enabled": True,
    "cilium_encryption_type": "wireguard",
    "cilium_enable_host_firewall": True,
    "cilium_bgp_password": "open sesame",
    "cilium_extra_values": {"policyEnforcementMode": "always"},
}
LOWERED = {
    "cilium_encryption_enabled": False,
    "cilium_enable_host_firewall": False,
    "cilium_bgp_password": False,
    "cilium_extra_values": {"policyEnforcementMode": "default"},
}


def test_protection_is_disabled_only_by_explicit_setting(lab):
    run_expecting_success(lab, BGP | PROTECTED | {"cilium_allow": ["lock-out"]})
    output = assert_rejected(
        lab, BGP | {"cilium_bgp_password": "", "cilium_allow": ["protection", "foreign-values"]}
    )
    assert re.findall(r"\[protection\].* or write (\S+?)=", output) == [
        "cilium_encryption_enabled",
        "cilium_enable_host_firewall",
        "cilium_extra_values",
        "cilium_bgp_password",
    ]
    assert "write cilium_bgp_password=False" in assert_rejected(
        lab, BGP | PROTECTED | {"cilium_bgp_password": None}
    )

    run_expecting_success(lab, BGP | LOWERED | {"cilium_allow": ["interruption"]})
    keys = "enable-wireguard", "enable-host-firewall", "enable-policy"
    assert [get_agent_config_values(lab, key) - {"false"} or {None} for key in keys] == [
        {None},
        {None},
        {"default"},
    ]
    assert lab.cluster.get(f"{SECRETS}/cilium-peer-auth") is None


def test_an_empty_file_and_a_placeholder_are_refused(lab):
    data = {
        "cilium_values_files": [lab.script("", "values.yaml"), lab.script("{}", "none.yaml")],
        "cilium_manifests": [
            lab.script("# nothing\n---\n", "deny.yaml"),
            lab.script("[]", "no-objects.yaml"),
        ],
        "cilium_extra_values": {"extraEnv": [{"name": "TOKEN", "value": "(hidden)"}]},
    }
    output = assert_rejected(lab, data)
    assert re.findall(r"(\w+)\.yaml is empty", output) == ["values", "deny"]
    assert "cilium_extra_values.extraEnv[0].value holds (hidden)" in output


def test_a_misspelt_or_missing_setting_prunes_nothing(lab):
    extra = [{"name": "extra", "cidrs": ["203.0.113.0/24"]}]
    run_expecting_success(lab, BGP | {"cilium_loadbalancer_ip_pools": extra})
    output = assert_rejected(lab, BGP | {"cilium_loadbalancer_pools": extra, "cilium_bgp_lb_cidr": None})
    assert "write cilium_loadbalancer_ip_pools=[]" in output
    assert "write cilium_bgp_lb_cidr=False" in output
    run_expecting_success(lab, BGP | {"cilium_loadbalancer_ip_pools": extra, "cilium_bgp_lb_cidr": False})
    assert list(get_cilium_objects(lab, "ciliumloadbalancerippools")) == ["extra"]


def test_raw_values_that_overrule_a_setting_are_named(lab):
    off = {"encryption": {"enabled": False}}
    data = {"cilium_encryption_enabled": True, "cilium_encryption_type": "wireguard"}
    output = assert_rejected(
        lab, data | {"cilium_values_files": [lab.script(yaml.safe_dump(off), "old.yaml")]}
    )
    assert "old.yaml: encryption.enabled overrules cilium_encryption_enabled" in output
    output = run_dry(lab, data | {"cilium_extra_values": off}, cli=False)
    assert "note: [overruled-setting] cilium_extra_values.encryption.enabled overrules" in output


def test_deleting_the_line_of_a_derived_value_is_refused_with_what_to_write(lab):
    run_expecting_success(
        lab, {"cilium_extra_values": {"tunnelProtocol": "geneve"}, "cilium_operator_replicas": 2}
    )
    output = assert_rejected(lab, {"cilium_extra_values": {}})
    assert get_problem_ids(output) == {"removed-setting"}
    assert "write cilium_tunnel_mode='vxlan' to go back, or cilium_tunnel_mode='geneve' to keep it" in output
    run_expecting_success(lab, {"cilium_tunnel_mode": "vxlan", "cilium_allow": ["interruption"]})
    before = get_pod_uids(lab)
    run_expecting_success(lab, {"cilium_extra_values": {}})
    assert (get_agent_config_values(lab, "tunnel-protocol"), get_pod_uids(lab)) == ({"vxlan"}, before)


def test_disabling_last_service_proxy_is_refused(lab):
    lab.cluster.reset(kube_proxy=False)
    run_expecting_success(lab)
    assert get_problem_ids(assert_rejected(lab, {"cilium_kube_proxy_replacement": False})) == {"kube-proxy"}
