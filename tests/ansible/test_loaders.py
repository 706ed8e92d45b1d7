import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from lab.tools import CHECKOUT
from pyinfra_cilium.ansible import load_inventory, load_vars
from pyinfra_cilium.cilium.settings.cli import load_cli_settings
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.core.findings import PreflightError

BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANSIBLE_HOME", str(tmp_path / ".ansible"))

    def write(text, name="all.yml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
        return path

    return write


def messages(loader, *paths, **extra):
    with pytest.raises(PreflightError) as caught:
        loader(*paths, **extra)
    return [problem.message for problem in caught.value.problems]


HELPERS = """
asn: "64512"
links: [eth0, eth1]
base: {a: {x: 1}}
lacking: "{{ absent }}"
"""


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ asn }}", "64512"),
        ("{{ asn | int }}", 64512),
        ("{{ '1.20' }}", "1.20"),
        ("{{ true }}", True),
        ("as{{ asn }}", "as64512"),
        ("{{ 1 }}{{ 2 }}", "12"),
        ("{{ links }}", ["eth0", "eth1"]),
        ("{{ links | map('upper') }}", ["ETH0", "ETH1"]),
        ("{{ lacking if 'no' | bool else [] }}", []),
        ("{{ lacking | default(1) }}", 1),
        ("{{ absent.deep['er'] | default(2) }}", 2),
        ("{% if asn %} {{ links }} {% endif %}", ["eth0", "eth1"]),
        ("[{% for link in links %}'{{ link }}',{% endfor %}]", ["eth0", "eth1"]),
        ("{{ base | to_json }}", '{"a": {"x": 1}}'),
        ("{{ base | ansible.builtin.combine({'a': {'y': 2}}, recursive=true) }}", {"a": {"x": 1, "y": 2}}),
        ("{{ base | dict2items | items2dict | to_nice_yaml | from_yaml }}", {"a": {"x": 1}}),
        (
            "{{ [links, ['eth2']] | flatten | difference(['eth0']) | union(['eth1']) | sort }}",
            ["eth1", "eth2"],
        ),
        ("{{ ('1.19.5' is version('1.9', '>=')) | ternary('new', 'old') }}", "new"),
        ("{{ 'v1.2' | regex_replace('^v', '') | split('.') | first | b64encode | b64decode }}", "1"),
        ("{{ ('https://' ~ '::1' | ansible.utils.ipwrap ~ ':6443') | urlsplit('port') }}", 6443),
        ("{{ lookup('env', 'ANSIBLE_HOME') | basename }}", ".ansible"),
    ],
)
def test_jinja_gives_what_ansible_would(write, template, value):
    data = load_vars(write(f'{HELPERS}cilium_extra_values:\n  key: "{template}"\n  none: "{{{{ omit }}}}"'))
    assert data == {"cilium_extra_values": {"key": value}}


def test_only_our_variables_are_evaluated_or_kept(write):
    path = write("""
        other: "{{ 1 | unheard_of }} {{ groups['node'] }}"
        twice: 1
        twice: 2
        token: !vault |
          $ANSIBLE_VAULT;1.1;AES256
        cilium_my_links: [eth1]
        cilium_iface: "{{ cilium_my_links }}"
        cilium_bgp_password: !unsafe "{{x"
        cilium_hubble_enabled: "{{ absent }}"
        cilium_hubble_install: true
    """)
    data = load_vars(path)
    assert (data["cilium_iface"], data["cilium_bgp_password"]) == (["eth1"], "{{x")
    assert not data.keys() & {"other", "twice", "token", "cilium_my_links"}
    assert {finding.id for finding in load_cluster({"a": data})[1]} == {"unknown-setting", "unused-setting"}


def test_later_files_win_and_keywords_beat_them(write):
    write("cilium_mtu: '{{ mtu }}'\nmtu: 1\ncilium_tag: v1.18.6\ncilium_debug: '{{ loud }}'", "all/a.yml")
    write("not: [yaml", "all/README.md")
    data = load_vars("all", write("mtu: 2"), write("", "empty.yml"), cilium_version="1.19.5", loud=True)
    assert data == {"cilium_mtu": 2, "cilium_debug": True, "cilium_version": "1.19.5", "loud": True}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cilium_mtu: '{{ [{1: a}] }}'\na: '{{ absent }}'", "cilium_mtu: 'absent' is undefined"),
        ("cilium_mtu: '{{ absent | bool }}'", "'absent' is undefined"),
        ("cilium_mtu: '{{ a | default(1) }}'\na: '{{ cilium_mtu }}'", "refers to itself"),
        ("cilium_mtu: '{{ ansible_facts.eth0.mtu | default(1) }}'", "Ansible fact"),
        ("cilium_mtu: '{{ a | default(1) }}'\na: !vault hunter2", "line 2: is encrypted"),
        ("cilium_mtu: '{{ groups.all | length }}'", "load_inventory"),
        ("cilium_mtu: '{{ 1 | unheard_of }}'", "unheard_of"),
        ("cilium_mtu: \"{{ lookup('pipe', 'hunter2') }}\"", "lookup pipe"),
        ("cilium_mtu: \"{{ 'hunter2' | from_json }}\"", "cannot use"),
        ("cilium_mtu: '{{ a hunter2'", "syntax"),
        ("cilium_mtu: {{ a }}", "quotes"),
        ("cilium_mtu: 1\ncilium_mtu: 2", "line 2: repeats"),
        ("$ANSIBLE_VAULT;1.1;AES256\n6162", "Vault"),
        ("cilium_mtu=1", "name: value"),
    ],
)
def test_what_cannot_be_resolved_is_named(write, text, cause):
    [message] = messages(load_vars, write(text))
    assert cause in message
    assert "hunter2" not in message


def test_all_undefined_variables_come_in_one_list(write):
    assert len(messages(load_vars, write("cilium_mtu: '{{ a }}'\ncilium_debug: '{{ b }}'"))) == 2


def test_references_cannot_grow_without_bound(write):
    doubling = "".join(f"v{n + 1}: '{{{{ v{n} }}}}{{{{ v{n} }}}}'\n" for n in range(40))
    assert "16 MiB" in messages(load_vars, write(f"v0: x\n{doubling}cilium_mtu: '{{{{ v40 }}}}'"))[0]
    chain = "".join(f"v{n + 1}: '{{{{ v{n} }}}}'\n" for n in range(2000))
    assert "too deeply" in messages(load_vars, write(f"v0: x\n{chain}cilium_mtu: '{{{{ v2000 }}}}'"))[0]


@pytest.mark.parametrize(
    "fact", ["ansible_facts.default_ipv4.interface | default('eth0')", "ansible_default_ipv4.interface"]
)
def test_the_default_interface_is_auto(write, fact):
    assert load_vars(write(f'cilium_iface: "{{{{ link }}}}"\nlink: "{{{{ {fact} }}}}"')) == {
        "cilium_iface": "auto"
    }


def test_kubesprays_offline_url_suits_each_architecture(write):
    path = write(
        "ciliumcli_download_url: 'https://example.com/v{{ cilium_cli_version }}/c-{{ image_arch }}.tgz'"
    )
    host, _ = load_cli_settings(load_vars(path))
    assert host.cli_source("arm64")[0] == f"https://example.com/v{host.cli_version}/c-arm64.tgz"


@pytest.fixture
def hosts_ini(write):
    write(
        "cilium_api_endpoint: \"{{ hostvars[groups['kube_control_plane'][0]].ip }}\"",
        "group_vars/k8s_cluster/a.yml",
    )
    write(
        "ansible_user: '{{ admin }}'\nadmin: ops\nodd: '{{ 1 | unheard_of }}'\ncilium_mtu: 1",
        "group_vars/all.yml",
    )
    write("cilium_context: '{{ inventory_hostname }}-{{ group_names | last }}'", "host_vars/w1.yml")
    return write(
        """
        [kube_control_plane]
        z1 ansible_host=192.0.2.1 ansible_port=2222 ip=192.0.2.11 ansible_become=yes
        [kube_node]
        w[1:2]
        [etcd]
        e1 cilium_mtu="{{ absent }}"
        """,
        "hosts.ini",
    )


def test_an_inventory_becomes_hosts_groups_and_data(hosts_ini):
    groups = load_inventory(hosts_ini, cilium_mtu=1400)
    hosts = dict(groups.pop("all"))
    shared = {"cilium_api_endpoint": "192.0.2.11", "cilium_mtu": 1400, "ssh_user": "ops"}
    assert list(hosts) == ["z1", "w1", "w2"]
    assert hosts["z1"] == shared | {"ssh_hostname": "192.0.2.1", "ssh_port": 2222, "_sudo": True}
    assert hosts["w1"] == shared | {"cilium_context": "w1-kube_node"}
    assert groups == {
        "k8s_cluster": ["z1", "w1", "w2"],
        "kube_control_plane": ["z1"],
        "kube_node": ["w1", "w2"],
    }


def test_inventory_mistakes(hosts_ini, write):
    assert messages(load_inventory, hosts_ini, only="etcd") == ["cilium_mtu: 'absent' is undefined (on e1)"]
    assert "no host in nodes" in messages(load_inventory, hosts_ini, only=["nodes"])[0]
    assert "No such file" in messages(load_inventory, "absent.ini")[0]
    write("a: hunter2: b", "group_vars/all.yml")
    message = str(messages(load_inventory, hosts_ini))
    assert "group_vars/all.yml, line 1" in message
    assert "hunter2" not in message


def test_vault_values_are_opened_by_ansible(write, monkeypatch):
    password = write("open sesame", "password")
    command = [
        BIN / "ansible-vault",
        "encrypt_string",
        "--vault-password-file",
        password,
        "--name=key",
        "s3cret",
    ]
    encrypted = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
    write(f"{encrypted}\ncilium_bgp_password: '{{{{ key }}}}'", "group_vars/all.yml")
    inventory = write("here ansible_connection=local", "hosts.ini")
    assert "ANSIBLE_VAULT_PASSWORD_FILE" in messages(load_inventory, inventory)[0]
    monkeypatch.setenv("ANSIBLE_VAULT_PASSWORD_FILE", str(password))
    assert load_inventory(inventory)["all"] == [("@local", {"cilium_bgp_password": "s3cret"})]


def debug_inventory(write, line):
    inventory = write(f"from pyinfra_cilium.ansible import load_inventory, load_vars\n{line}", "inventory.py")
    done = subprocess.run([BIN / "pyinfra", inventory, "debug-inventory"], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_pyinfra_takes_the_groups(write, hosts_ini):
    code, output = debug_inventory(write, "globals().update(load_inventory('hosts.ini'))")
    assert code == 0
    assert "w1-kube_node" in output
    assert "kube_control_plane" in output


def test_pyinfra_shows_a_mistake_without_a_traceback(write):
    write("cilium_mtu: '{{ absent }}'")
    code, output = debug_inventory(write, "nodes = (['a'], load_vars('all.yml'))")
    assert code == 1
    assert "cilium_mtu: 'absent' is undefined" in output
    assert "Traceback" not in output
    assert 'File "' not in output


def test_load_inventory_rejects_inventory_without_hosts(write):
    assert "has no hosts" in str(messages(load_inventory, write("[kube_node]\n", "empty.ini")))


@pytest.mark.parametrize(("hosts", "expected_code"), [([], 1), (["@local"], 0)])
def test_pyinfra_fails_only_when_inventory_has_no_hosts(write, tmp_path, hosts, expected_code):
    write((CHECKOUT / "config.py").read_text(), "config.py")
    files = write(f"nodes = {hosts}", "inventory.py"), write("", "deploy.py")
    command = [Path(sys.executable).with_name("pyinfra"), *files, "-y"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == expected_code, result.stderr
    assert ("the inventory has no hosts" in result.stderr) == (not hosts)
    assert "Traceback" not in result.stderr


def sample(variable):
    if not os.environ.get(variable):
        pytest.skip(f"needs {variable}")
    return Path(os.environ[variable], "inventory/sample")


def loaded(groups, count):
    assert len(groups["all"]) == count
    settings, findings = load_cluster(dict(groups["all"]))
    assert {finding.id for finding in findings} <= {"kubespray"}
    return settings


def test_k3s_ansibles_sample_loads():
    assert loaded(load_inventory(sample("K3S_ANSIBLE_DIR") / "hosts.ini"), 5).bgp_my_asn == 64513


def test_kubesprays_sample_loads(write, tmp_path):
    (tmp_path / "group_vars").symlink_to(sample("KUBESPRAY_DIR") / "group_vars")
    inventory = write(
        (sample("KUBESPRAY_DIR") / "inventory.ini").read_text().replace("# node", "node"), "hosts.ini"
    )
    assert loaded(load_inventory(inventory), 6).kube_pods_subnet == "10.233.64.0/18"
