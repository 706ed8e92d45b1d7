"""A Cilium that something else installed."""

import ast
import base64
import textwrap

import pytest
import yaml

from lab import roles, upstream
from lab.harness import UNSET
from lab.samples import BGP, LONG_BGP
from pyinfra_cilium.ansible import load_vars
from pyinfra_cilium.cilium.settings.load import is_setting
from tests.lab.support import (
    AGENTS,
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_cilium_objects,
    get_pod_uids,
    run_dry,
    run_expecting_success,
    run_without_writes,
)

# The CLI does not embed this chart.
NEWEST = "1.20.6"


def install_by_hand(lab, *settings):
    flags = [
        f"--set={setting}"
        for setting in ("ipam.operator.clusterPoolIPv4PodCIDRList={10.244.0.0/16}", *settings)
    ]
    assert lab.host().cilium("install", *flags).returncode == 0
    lab.cluster.wait_for_rollout()


def test_values_of_another_writer_are_printed_to_paste_and_then_nothing_restarts(lab):
    install_by_hand(lab, "debug.enabled=true", "hubble.relay.enabled=true")
    before = get_pod_uids(lab), lab.cluster.config()
    output = assert_rejected(lab)
    pasted = textwrap.dedent(
        output.partition("cilium_extra_values = ")[2].partition("\n\n")[0].partition("\n  note")[0]
    )
    data = {"cilium_extra_values": ast.literal_eval(pasted)}
    values = data["cilium_extra_values"]
    assert (values["debug"], values["hubble"]) == ({"enabled": True}, {"relay": {"enabled": True}})
    # What a rebuilt cluster would otherwise get anew.
    assert (values["cluster"], values["routingMode"]) == ({"name": "kubernetes"}, "tunnel")
    assert values["ipam"] == {"operator": {"clusterPoolIPv4PodCIDRList": ["10.244.0.0/16"]}}

    assert "restarts: nothing" in run_dry(lab, data)
    run_expecting_success(lab, data)
    assert (get_pod_uids(lab), lab.cluster.config()) == before
    assert_no_changes(lab, data)

    run_expecting_success(
        lab, {"cilium_extra_values": {key: values[key] for key in values.keys() - {"debug"}}}
    )
    assert get_agent_config_values(lab, "debug") == {"false"}

    assert lab.host().cilium("upgrade", "--set=MTU=1400").returncode == 0
    assert "'MTU': 1400" in assert_rejected(lab, data)


def test_a_variable_that_the_role_ignored_is_not_switched_on_unasked(lab):
    install_by_hand(lab)
    output = assert_rejected(lab, {"cilium_agent_extra_env_vars": [{"name": "A", "value": "b"}]})
    assert "[takeover-change] the role ignored cilium_agent_extra_env_vars" in output


@pytest.mark.parametrize("way", [{"cilium_allow": ["adopt"]}, {"cilium_remove_old_resources": True}])
def test_a_cilium_without_a_release_is_adopted_or_removed_on_request(lab, way):
    rendered = lab.host().cilium(
        "install", "--dry-run", "--set=ipam.operator.clusterPoolIPv4PodCIDRList={10.9.0.0/16}"
    )
    for obj in filter(None, yaml.load_all(rendered.stdout, yaml.CSafeLoader)):
        lab.cluster.apply(obj, manager="kubectl")
    lab.cluster.wait_for_rollout()
    uid = lab.cluster.get(AGENTS)["metadata"]["uid"]
    output = assert_rejected(lab)
    assert "[adopt]" in output
    assert "DaemonSet/kube-system/cilium" in output

    run_expecting_success(lab, way)
    assert (lab.cluster.get(AGENTS)["metadata"]["uid"] == uid) == ("cilium_allow" in way)
    assert get_agent_config_values(lab, "cluster-pool-ipv4-cidr") == {"10.9.0.0/16"}
    assert_no_changes(lab, way)


def test_install_only_bootstraps_and_a_controllers_release_is_left_alone(lab):
    run_expecting_success(lab, {"cilium_install_only": True})
    assert "left alone" in run_without_writes(
        run_expecting_success, lab, {"cilium_install_only": True, "cilium_debug": True}
    )

    lab.cluster.patch(AGENTS, {"metadata": {"labels": {"helm.toolkit.fluxcd.io/name": "cilium"}}})
    assert "Cilium is managed by Flux" in assert_rejected(lab, {"cilium_debug": True})


# kubespray installs its own default version, which the CLI embeds or the mirror serves.
KUBESPRAY = {"cilium_enable_hubble": True, "cilium_kube_proxy_replacement": True, **LONG_BGP}
WITHOUT_DIGESTS = {name: {"image": {"useDigest": False}} for name in ("envoy", "certgen")}
ROLE_CASES = {
    "kubespray": ("kubespray", "kubeadm", KUBESPRAY),
    "kubespray-native-ipsec-offline": (
        "kubespray",
        "kubeadm",
        {
            **LONG_BGP,
            "cilium_enable_bgp_control_plane": True,
            # Each release of kubespray reads one of these two.
            "loadbalancer_apiserver": {"address": "192.0.2.100", "port": 8443},
            "kube_apiserver_endpoint": "https://192.0.2.100:8443",
            "cilium_tunnel_mode": "disabled",
            "cilium_native_routing_cidr": "10.233.64.0/18",
            "cilium_encryption_enabled": True,
            "cilium_ipsec_key": base64.b64encode(b"3+ rfc4106(gcm(aes)) " + b"ab" * 20 + b" 128").decode(),
            "cilium_extra_values": WITHOUT_DIGESTS,
        },
    ),
    "k3s-ansible": (
        "k3s-ansible",
        "k3s",
        {"cilium_tag": "v1.20.0", "cilium_iface": "lo", "apiserver_endpoint": "192.0.2.222", **BGP},
    ),
}


@pytest.mark.skipif(not roles.available(), reason="needs the roles, Ansible, kubectl and the real CLI")
@pytest.mark.parametrize(("role", "flavor", "variables"), ROLE_CASES.values(), ids=ROLE_CASES)
def test_taking_over_from_the_real_role_restarts_and_recreates_nothing(lab, role, flavor, variables):
    def state():
        kinds = ("loadbalancerippools", "bgpclusterconfigs", "bgppeerconfigs", "bgpadvertisements")
        found = [obj for kind in kinds for obj in get_cilium_objects(lab, f"cilium{kind}").values()]
        assert len(found) >= len(kinds)
        return get_pod_uids(lab), lab.cluster.config(), {obj["metadata"]["uid"]: obj["spec"] for obj in found}

    lab.cluster.reset(flavor=flavor)
    lab.host().install_cli()
    if role == "kubespray":
        variables = variables | {"cilium_install_extra_flags": f"--repository {lab.mirror.chart_repository}"}
    if variables.get("cilium_encryption_enabled") and not roles.kubespray_creates_ipsec_secret():
        variables = variables | {"cilium_encryption_enabled": False, "cilium_ipsec_key": ""}
    result = roles.start(lab, role, variables, [lab.host()]).wait()
    assert result.code == 0, result.stdout + result.output
    lab.cluster.wait_for_rollout()
    before, data = state(), variables | {"cilium_profile": role}

    assert "restarts: nothing" in run_dry(lab, data)
    run_expecting_success(lab, data)
    assert state() == before
    assert_no_changes(lab, data)

    run_expecting_success(lab, data | {"cilium_debug": True})
    assert get_agent_config_values(lab, "debug") == {"true"}


@pytest.mark.skipif(not all(roles.CHECKOUTS.values()), reason="needs KUBESPRAY_DIR and K3S_ANSIBLE_DIR")
def test_the_roles_own_sample_inventories_pass(lab):
    kubespray = upstream.KUBESPRAY_DIR / "inventory/sample/group_vars"
    samples = {
        ("kubespray", "kubeadm"): [kubespray / "all", kubespray / "k8s_cluster"],
        ("k3s-ansible", "k3s"): [upstream.K3S_ANSIBLE_DIR / "inventory/sample/group_vars"],
    }
    for (role, flavor), paths in samples.items():
        lab.cluster.reset(flavor=flavor)
        data = {name: value for name, value in load_vars(*paths).items() if is_setting(name)}
        # The lab's hosts have no proxy at the profile's port.
        data |= {"cilium_profile": role, "cilium_api_endpoint": f"127.0.0.1:{lab.cluster.port}"}
        assert "+ release cilium" in run_dry(lab, data | {"cilium_allow": ["api-endpoint"]}, cli=False)


def test_chart_is_fetched_from_helm_cilium_url_when_the_local_chart_is_on(lab):
    archive = f"/offline/cilium-{NEWEST}.tgz"
    lab.mirror.add(archive, lab.chart_archive(NEWEST).read_bytes())
    offline = {"cilium_install_local_chart": True, "helm_cilium_url": f"{lab.mirror.url}/offline"}
    assert "+ release cilium" in run_dry(lab, offline | {"cilium_version": NEWEST, "cilium_chart_url": UNSET})
    assert archive in str(lab.mirror.requests)


def test_profile_endpoint_is_refused_when_nothing_answers_the_hosts(lab):
    output = assert_rejected(
        lab, {"cilium_profile": "kubespray", "loadbalancer_apiserver_port": lab.dead_port}
    )
    assert "[api-endpoint] cilium_profile kubespray sets the API endpoint" in output
    assert f"nothing answers cp1 at 127.0.0.1:{lab.dead_port}" in output
