"""Values against the real charts, and against the real Ansible roles."""

import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import yaml

from lab import upstream
from lab.tools import tool
from pyinfra_cilium.ansible import load_vars
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.roles.unused import UNUSED
from pyinfra_cilium.cilium.settings.load import is_setting, load_cluster
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.layers import build_helm_values
from pyinfra_cilium.cilium.versions import MINORS
from pyinfra_cilium.core.nested_dict import get_nested, iter_leaves, merge_trees
from pyinfra_cilium.core.yaml_loader import parse_trusted
from pyinfra_cilium.helm.release import Release

pytestmark = pytest.mark.skipif(not upstream.CHARTS, reason="needs CILIUM_CHARTS")
VERSIONS = [row.patch for row in MINORS.values()]


def role(variable):
    if not os.environ.get(variable):
        pytest.skip(f"needs {variable}")
    return Path(os.environ[variable])


def values_of(data, version):
    settings, findings = load_cluster({"a": data})
    assert not [finding for finding in findings if finding.level != "notice"]
    return build_helm_values(settings, Observed(), version)[0]


def render(version, values, *flags):
    chart = upstream.CHARTS / f"cilium-{version}.tgz"
    command = [tool("helm"), "template", "cilium", chart, "--namespace=kube-system", "--values=-", *flags]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # Secrets hold certificates that differ in each render.
    return {
        (o["kind"], o["metadata"]["name"]): o for o in parse_trusted(done.stdout) if o["kind"] != "Secret"
    }


# Features that other settings depend on. The slow making of certificates is off.
BASE = {
    "cilium_enable_ipv6": True,
    "cilium_kube_proxy_replacement": True,
    "cilium_encryption_enabled": True,
    "cilium_encryption_type": "wireguard",
    "cilium_enable_hubble": True,
    "cilium_enable_hubble_ui": True,
    "cilium_hubble_metrics": ["dns"],
    "cilium_hubble_export_dynamic_enabled": True,
    "cilium_enable_prometheus": True,
    "cilium_enable_bandwidth_manager": True,
    "cilium_ip_masq_agent_enable": True,
    "cilium_extra_values": {
        "hubble": {"tls": {"auto": {"method": "cronJob"}}, "export": {"static": {"enabled": True}}}
    },
}
BY_TYPE = {
    "text": "v9.9.9",
    "number": 15,
    "port": 1234,
    "quantity": "7",
    "digest": "ab" * 32,
    "registry": "mirror.example.com",
    "list": ["other"],
    "list of maps": [{"name": "other"}],
    "map": {"other": True},
    "IPv4 range": "10.9.0.0/16",
    "IPv4 ranges": "10.9.0.0/16",
    "IPv6 range": "fd09::/104",
    "IPv6 ranges": "fd09::/104",
}
# Attribute: a value that differs from BASE, where its type gives none.
OTHER = {
    "api_endpoint": "192.0.2.1",
    "bpf_map_dynamic_size_ratio": "0.01",
    "cluster_cidr": "10.9.0.0/16",
    "cluster_name": "other",
    "encryption_type": "ipsec",
    "identity_allocation_mode": "kvstore",
    "iface": "eth9",
    "ipam_mode": "kubernetes",
    "loadbalancer_algorithm": "maglev",
    "loadbalancer_mode": "dsr",
    "mode": "native",
    "monitor_aggregation": "low",
    "tunnel_mode": "geneve",
}
# Attribute: what must differ from BASE for it to count.
NEEDS = {
    "cluster_id": {"cilium_cluster_name": "a"},
    "enable_hubble": {"cilium_enable_hubble_ui": False},
    "etcd_endpoints": {"cilium_identity_allocation_mode": "kvstore"},
    "hubble": {"cilium_enable_hubble": None, "cilium_enable_hubble_ui": None},
    "ipsec_enabled": {"cilium_encryption_enabled": None, "cilium_encryption_type": None},
}
WITHOUT_PATH = [
    *("api_endpoint", "bgp", "cluster_cidr", "hubble", "ipsec_enabled", "l2_announcement_policies"),
    *("kube_pods_subnet", "kube_pods_subnet_ipv6", "quay_image_repo", "registry", "use_digest"),
]


def test_each_setting_changes_what_the_chart_renders():
    version = VERSIONS[-1]

    @cache
    def rendered(data):
        return render(version, values_of(json.loads(data), version))

    def has_effect(attribute):
        variable, base = Settings.by_attribute[attribute], BASE | NEEDS.get(attribute, {})
        if variable.kind.label == "boolean":
            # The chart's default is one of the two, and the other must show.
            options = [False, True] if base.get(variable.name) else [True, False]
        else:
            options = [OTHER.get(attribute) or BY_TYPE[variable.kind.label]]
        return any(
            rendered(json.dumps(base | {variable.name: o})) != rendered(json.dumps(base)) for o in options
        )

    assert rendered(json.dumps(BASE)) == render(version, values_of(BASE, version))
    attributes = [
        attribute for attribute, variable in Settings.by_attribute.items() if variable.helm
    ] + WITHOUT_PATH
    with ThreadPoolExecutor(2) as pool:
        effects = dict(zip(attributes, pool.map(has_effect, attributes), strict=True))
    assert [attribute for attribute, effect in effects.items() if not effect] == []


@pytest.mark.parametrize("version", VERSIONS)
def test_the_registry_moves_every_image(version):
    with tarfile.open(upstream.CHARTS / f"cilium-{version}.tgz") as archive:
        defaults = yaml.load(archive.extractfile("cilium/values.yaml"), yaml.CSafeLoader)
    images = {path: value for path, value in iter_leaves(defaults) if path[-1] == "repository" and value}
    values = values_of({"cilium_registry": "mirror.example.com/k8s", "cilium_use_digest": False}, version)
    moved = {path: value for path, value in iter_leaves(values) if path[-1] == "repository"}
    assert moved == {
        path: re.sub("^[^/]+", "mirror.example.com/k8s", image) for path, image in images.items()
    }
    assert "@sha256" not in str(render(version, values))


def ansible_renders(folder, defaults, text, scenarios):
    """`text` as real Ansible templates it over a role's defaults, once for each set of variables."""
    (folder / "roles/real/defaults/main").mkdir(parents=True)
    for number, file in enumerate(defaults):
        (folder / f"roles/real/defaults/main/{number}.yml").symlink_to(file)
    # The one filter that kubespray takes from a collection. These hosts have no IPv6 address to wrap.
    plugins = folder / "collections/ansible_collections/ansible/utils/plugins/filter"
    plugins.mkdir(parents=True)
    (plugins / "ipwrap.py").write_text(
        "class FilterModule:\n    def filters(self):\n        return {'ipwrap': str}\n"
    )
    (folder / "hosts.json").write_text(json.dumps({"all": {"hosts": scenarios}}))
    play = {"hosts": "all", "gather_facts": False, "roles": ["real"], "tasks": [{"debug": {"msg": text}}]}
    (folder / "play.yml").write_text(json.dumps([play]))
    command = [
        Path(sys.executable).with_name("ansible-playbook"),
        "-i",
        "hosts.json",
        "-c",
        "local",
        "play.yml",
    ]
    env = os.environ | {"ANSIBLE_HOME": str(folder), "ANSIBLE_NOCOLOR": "true"}
    done = subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    printed = re.findall(r'^ok: \[(.+)\] => \{\n +"msg": (.*)$', done.stdout, re.MULTILINE)
    assert len(printed) == len(scenarios)
    return {name: json.loads(message) for name, message in printed}


KUBESPRAY_BUSY = {
    # Each release of kubespray reads one of these two.
    "loadbalancer_apiserver": {"address": "192.0.2.100", "port": 8443},
    "kube_apiserver_endpoint": "https://192.0.2.100:8443",
    "quay_image_repo": "mirror.example.com",
    "cluster_name": "k8s.example",
    "ipv6_stack": True,
    "kube_network_node_prefix": 25,
    "cilium_pool_cidr": "10.9.0.0/16",
    "cilium_mtu": "1400",
    "cilium_kube_proxy_replacement": True,
    "cilium_tunnel_mode": "geneve",
    "cilium_l2announcements": True,
    "cilium_enable_bgp_control_plane": True,
    "cilium_enable_hubble": True,
    "cilium_hubble_metrics": ["dns", "drop"],
    "cilium_hubble_export_dynamic_enabled": True,
    "cilium_enable_prometheus": True,
    "cilium_enable_portmap": True,
    "cilium_ip_masq_agent_enable": True,
    "cilium_encryption_enabled": True,
    "cilium_encryption_type": "wireguard",
    "cilium_agent_extra_args": ["--devices=eth1"],
    "cilium_config_extra_vars": {"enable-session-affinity": "true"},
    "cilium_extra_values": {
        "hubble": {"tls": {"auto": {"method": "cronJob"}}},
        "envoy": {"image": {"useDigest": False}},
    },
}


def test_the_kubespray_profile_renders_what_the_role_does(tmp_path):
    roles = role("KUBESPRAY_DIR") / "roles"
    sample = roles.parent / "inventory/sample/group_vars"
    kinds = {
        "bare": {},
        "sample": load_vars(sample / "all", sample / "k8s_cluster"),
        "busy": KUBESPRAY_BUSY,
        "local": {
            "loadbalancer_apiserver": {"address": "192.0.2.100"},
            "kube_apiserver_endpoint": "https://192.0.2.100:6443",
            "loadbalancer_apiserver_localhost": True,
        },
    }
    scenarios = {
        f"{kind}-{version}": data | {"cilium_version": version}
        for kind, data in kinds.items()
        for version in (VERSIONS if kind in ("bare", "busy") else VERSIONS[-1:])
    }
    defaults = [
        *(roles / "kubespray_defaults/defaults/main").iterdir(),
        roles / "kubespray_defaults/vars/main/main.yml",
        roles / "network_plugin/cilium/defaults/main.yml",
    ]
    template = f"{{{{ lookup('template', '{roles}/network_plugin/cilium/templates/values.yaml.j2') }}}}"
    for name, text in ansible_renders(tmp_path, defaults, template, scenarios).items():
        data = scenarios[name]
        theirs = merge_trees(yaml.safe_load(text), data.get("cilium_extra_values", {}))
        release = Release("cilium", "kube-system", 1, "deployed", data["cilium_version"], theirs)
        settings, _ = load_cluster({"host": data | {"cilium_profile": "kubespray"}})
        ours, _ = build_helm_values(settings, Observed(release=release), data["cilium_version"])
        assert {path: get_nested(ours, path) for path, _ in iter_leaves(theirs)} == dict(
            iter_leaves(theirs)
        ), name
        # The CLI adds the routing mode at install.
        assert render(data["cilium_version"], ours) == render(
            data["cilium_version"], {"routingMode": "tunnel"} | theirs
        )


def test_the_k3s_ansible_profile_renders_what_the_role_does(tmp_path):
    folder = role("K3S_ANSIBLE_DIR") / "roles/k3s_server_post"
    [block] = yaml.safe_load((folder / "tasks/cilium.yml").read_text())
    tasks = {task["name"]: task for task in block["block"]}
    [facts] = (task["ansible.builtin.set_fact"] for name, task in tasks.items() if "routed mode" in name)
    sample = load_vars(folder / "../../inventory/sample/group_vars/all.yml")
    kinds = {
        "bare": {"cilium_iface": "auto"},
        "sample": {name: sample[name] for name in filter(is_setting, sample)} | {"cilium_iface": "eth0"},
        "tunnel": {
            "cilium_iface": "eth1",
            "cilium_mode": "routed",
            "cilium_bgp": True,
            "kube_proxy_replacement": False,
            "enable_bpf_masquerade": False,
            "cilium_hubble": False,
            "cilium_envoy": False,
            "cluster_cidr": "10.9.0.0/16",
        },
    }
    scenarios = {
        f"{kind}-{version}": data | {"cilium_tag": f"v{version}"}
        for kind, data in kinds.items()
        for version in (VERSIONS[-1:] if kind == "sample" else VERSIONS[::2])
    }
    played = {name: data | facts | {"cilium_installed": {"rc": 1}} for name, data in scenarios.items()}
    command = tasks["Install Cilium"]["ansible.builtin.command"]
    for name, line in ansible_renders(tmp_path, [folder / "defaults/main.yml"], command, played).items():
        _, _, _, tag, *flags = shlex.split(line.replace("--helm-set", "--set"))
        ours = values_of(scenarios[name] | {"cilium_profile": "k3s-ansible"}, tag[1:])
        # The CLI adds the tunnel protocol at install.
        injected = {"tunnelProtocol": "vxlan"} if "routingMode=tunnel" in flags else {}
        assert render(tag[1:], ours) == render(tag[1:], injected, *flags), name


def test_every_cilium_variable_of_the_roles_is_known():
    files = [
        *role("KUBESPRAY_DIR").glob("roles/kubespray_defaults/defaults/main/*.yml"),
        role("KUBESPRAY_DIR") / "roles/network_plugin/cilium/defaults/main.yml",
        role("KUBESPRAY_DIR") / "inventory/sample/group_vars/k8s_cluster/k8s-net-cilium.yml",
        role("K3S_ANSIBLE_DIR") / "roles/k3s_server_post/defaults/main.yml",
        role("K3S_ANSIBLE_DIR") / "inventory/sample/group_vars/all.yml",
    ]
    names = {name for file in files for name in re.findall(r"(?m)^(?:# ?)?(cilium\w+):", file.read_text())}
    assert len(names) > 100
    assert [name for name in names if not is_setting(name) and name not in UNUSED] == []
