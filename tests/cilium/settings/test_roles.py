"""The variables, flags and profiles of the two Ansible roles."""

import pytest

from pyinfra_cilium.cilium.roles.profiles import K3S_ANSIBLE, KUBESPRAY
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.cilium.settings.model import Settings
from tests.cilium.settings.support import load, only_finding


def peer(last, asn=64512):
    return {"peer_address": f"192.0.2.{last}", "peer_asn": asn}


def test_neighbors_merge_in_the_roles_order_without_duplicates():
    hosts = {
        "a": {
            "cilium_bgp_neighbors": [peer(1)],
            "cilium_bgp_neighbors__z": [peer(3)],
            "group_names": ["rack1"],
        },
        "b": {"cilium_bgp_neighbors__y": [peer(5), peer(1, "64512")], "cilium_bgp_neighbors__x": [peer(4)]},
    }

    def addresses():
        settings, findings = load_cluster(hosts)
        assert not findings
        return [int(neighbor.peer_address[-1]) for neighbor in settings.bgp_neighbors]

    assert addresses() == [1, 3, 4, 5]
    hosts["a"]["cilium_bgp_neighbors_groups"] = ["rack1"]
    assert addresses() == [1, 3]


def test_neighbor_mistakes():
    assert (
        only_finding({"cilium_bgp_neighbors__a": [peer(1)]}, {"cilium_bgp_neighbors__a": [peer(1, 2)]}).id
        == "conflict"
    )
    assert (
        "pasword is ignored" in only_finding({"cilium_bgp_neighbors": [peer(1) | {"pasword": "x"}]}).message
    )
    assert "item 2: peer_asn" in only_finding({"cilium_bgp_neighbors": [peer(1), peer(2, "AS1")]}).message


def test_extra_flags_become_settings(tmp_path):
    (tmp_path / "note").write_text("text")
    flags = (
        "--repository https://example.com/charts --set-string gatewayAPI.enabled=false,extraConfig.a=true "
        rf"--helm-set=MTU=1400,devices={{a,b}} --set 'podLabels.a\.b/c=x\,y' --set extraEnv[0].name=A "
        f"--set-file podAnnotations.note={tmp_path}/note"
    )
    extra = {"MTU": 1, "debug": {"enabled": True}}
    settings = load(cilium_install_extra_flags=flags, cilium_extra_values=extra)
    assert settings.chart == "https://example.com/charts"
    assert settings.extra_values == {
        "MTU": 1400,
        "debug": {"enabled": True},
        "devices": ["a", "b"],
        "podLabels": {"a.b/c": "x,y"},
        "extraEnv": [{"name": "A"}],
        "gatewayAPI": {"enabled": False},
        "extraConfig": {"a": "true"},
        "podAnnotations": {"note": "text"},
    }
    assert extra["MTU"] == 1


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--restart", "even in a dry run"),
        ("--version 1.19.5", "cilium_version"),
        ("--namespace=x", "only --repository"),
        ("--set", "needs a value"),
        ("--set a=1,2", "key=value"),
        ("--set a[3]=1", "gap"),
    ],
)
def test_other_flags_are_refused(flags, advice):
    finding = only_finding({"cilium_install_extra_flags": flags})
    assert (finding.level, advice in finding.message) == ("invalid", True)


def test_configured_means_that_something_reaches_helm():
    assert not load(
        cilium_version="1.19.5", cilium_timeout=5, cilium_kubeconfig="/k", cilium_mtu=""
    ).configured
    for data in ({"cilium_mtu": 0}, {"cilium_extra_values": {}}, {"cilium_bgp_peer_configs": []}):
        assert load(**data).configured


def test_corrected_lists_what_the_role_got_wrong():
    settings = load(
        cilium_tunnel_mode="disabled", cilium_image_tag="x", cilium_hubble_event_queue_size=9, cilium_mtu=1
    )
    assert settings.corrected == {
        "cilium_tunnel_mode": "routingMode",
        "cilium_image_tag": "image.useDigest",
        "cilium_hubble_event_queue_size": "hubble.eventQueueSize",
    }
    assert load(cilium_profile="kubespray", cilium_tunnel_mode="geneve").corrected == {}


def test_profiles_fill_in_only_what_is_unset():
    assert (KUBESPRAY.keys() | K3S_ANSIBLE.keys()) <= Settings.by_attribute.keys()
    settings = load(cilium_profile="k3s-ansible", cilium_bgp_my_asn=1)
    assert (settings.bgp_my_asn, settings.bgp_peer_asn, settings.version) == (1, 64512, None)
