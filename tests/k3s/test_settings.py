"""The k3s deploy's settings."""

import os
import re
from pathlib import Path

import pytest

from lab.tools import CHECKOUT
from pyinfra_cilium.ansible import load_inventory, load_vars
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.k3s import options, settings
from pyinfra_cilium.k3s.release import parse_release
from tests.k3s.support import (
    changes_of,
)


def test_releases_are_ordered_by_every_part():
    texts = ["v1.9.9+k3s1", "v1.34.3-rc1+k3s1", "v1.34.3+k3s1", "v1.34.3+k3s2", "v1.34.3+k3s10"]
    assert [str(found) for found in sorted(map(parse_release, reversed(texts)))] == texts
    assert parse_release(" 1.34.3%2Bk3s1") == parse_release("v1.34.3-k3s1") == parse_release("v1.34.3+k3s1")


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ({"k3s_version": "1.34.3"}, "whole k3s version"),
        ({"k3s_verison": "v1.34.3+k3s1"}, "closest setting is k3s_version"),
        ({"k3s_token": 1234}, "put it in quotes"),
        ({"k3s_token": "hunter2 hunter2"}, "without spaces"),
        ({"k3s_config": {"node_ip": "192.0.2.1"}}, "lower case with hyphens"),
        ({"k3s_config": {"node-label": {"a": "b"}}}, "one value or a list"),
        ({"extra_server_args": "--token hunter2"}, "set k3s_token"),
        ({"extra_server_args": "--agent-token x hunter2"}, "number 3"),
        ({"extra_server_args": "--disable-etcd"}, "without a datastore"),
        ({"kube_vip_lb_ip_range": "192.0.2.80-192.0.2.90"}, "cilium_loadbalancer_ip_pools"),
        ({"k3s_role": "node"}, "no host is a server"),
    ],
)
def test_bad_settings_are_named_without_their_secrets(data, text):
    [finding] = settings.load_k3s({"one": data})[2]
    assert text in finding.message
    assert "hunter2" not in finding.message


def test_flags_and_keys_mean_the_same():
    flags = "--disable=a,b \\\r\n --disable c --debug --selinux=false -i 192.0.2.1 --kubelet-arg 'x=a b'"
    keys = {"disable": ["a", "b", "c"], "debug": True, "selinux": "false", "node-ip": ["192.0.2.1"]}
    assert options.normalize_options(options.format_flags(flags)) == options.normalize_options(
        keys | {"kubelet-arg": "x=a b"}
    )


def test_an_ansible_variable_that_cannot_be_resolved_stops_only_k3s(tmp_path):
    (tmp_path / "all.yml").write_text('k3s_token: a\nextra_server_args: "--node-name {{ ansible_hostname }}"')
    data = load_vars(tmp_path / "all.yml")
    assert not load_cluster({"one": data})[1]
    own, _, [finding] = settings.load_k3s({"one": data})
    assert own.token.text == "a"
    assert "extra_server_args: ansible_hostname is an Ansible fact" in finding.message


@pytest.mark.skipif("K3S_ANSIBLE_DIR" not in os.environ, reason="needs K3S_ANSIBLE_DIR")
def test_k3s_ansibles_sample_gives_the_roles_flags():
    sample = Path(os.environ["K3S_ANSIBLE_DIR"], "inventory/sample/hosts.ini")
    data = load_inventory(sample, cilium_iface="eth0", cilium_profile="k3s-ansible")["all"][0][1]
    changes = changes_of({"s1": [], "a1": []}, **data)
    assert str(changes["s1"].release) == data["k3s_version"]
    wanted = {
        "node-ip": "192.0.2.11",
        "cluster-cidr": "10.52.0.0/16",
        "disable": ["servicelb", "traefik"],
        "tls-san": [data["apiserver_endpoint"]],
        "node-taint": ["node-role.kubernetes.io/master=true:NoSchedule"],
    }
    assert {key: changes["s1"].config[key] for key in wanted} == wanted
    assert changes["a1"].config["node-ip"] == "192.0.2.12"


def test_the_page_lists_every_setting():
    named = set(re.findall(r"`(\w+)`", (CHECKOUT / "docs/k3s.md").read_text()))
    assert {*settings.ClusterSettings.by_name, *settings.NodeSettings.by_name} <= named
