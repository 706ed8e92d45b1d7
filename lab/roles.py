"""Run the Cilium roles of kubespray and k3s-ansible on the lab, from checkouts that the environment names."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lab import upstream
from lab.harness import Data, Lab
from lab.hosts import Host
from lab.runs import Run
from lab.tools import tool
from pyinfra_cilium.cilium.versions import CLI_VERSION

CHECKOUTS = {"kubespray": upstream.KUBESPRAY_DIR, "k3s-ansible": upstream.K3S_ANSIBLE_DIR}


def available() -> bool:
    return all((*CHECKOUTS.values(), upstream.CLI, upstream.ANSIBLE_PLAYBOOK, upstream.KUBECTL))


def kubespray_creates_ipsec_secret() -> bool:
    """Before 2.33 the role omits the Secret, and its agents never start with IPsec."""
    tasks = Path(f"{CHECKOUTS['kubespray']}/roles/network_plugin/cilium/tasks/install.yml")
    return "cilium-ipsec-keys" in tasks.read_text()


def _kubespray(lab: Lab, hosts: Sequence[Host], folder: Path) -> tuple[dict[str, Any], Data]:
    """Its download role has fetched the CLI by the time this one starts."""
    assert upstream.CLI
    releases = folder / "releases"
    releases.mkdir()
    (releases / "cilium").symlink_to(upstream.CLI)
    if not (kubectl := hosts[0].bin / "kubectl").exists():
        kubectl.symlink_to(str(upstream.KUBECTL))
    play = {"gather_facts": False, "roles": ["kubespray_defaults", "network_plugin/cilium"]}
    return play, {
        "bin_dir": "{{ lab_bin }}",
        "kube_config_dir": "{{ lab_folder }}",
        "local_release_dir": str(releases),
        "kube_network_plugin": "cilium",
        "proxy_env": {},
    }


def _k3s_ansible(lab: Lab, hosts: Sequence[Host], folder: Path) -> tuple[dict[str, Any], Data]:
    """A copy of its tasks, with the machine's paths moved into the host's folder and no `cilium status`."""
    host, role = hosts[0], folder / "roles" / "k3s_server_post"
    shutil.copytree(f"{CHECKOUTS['k3s-ansible']}/roles/{role.name}", role)
    text = (role / "tasks" / "cilium.yml").read_text()
    paths = {
        "/usr/local/bin": str(host.bin),
        "/tmp/k3s": f"{host.tmp}/k3s",
        "{{ ansible_facts['user_dir'] }}": str(host.home),
    }
    for path, replacement in paths.items():
        text = text.replace(path, replacement)
    tasks = yaml.safe_load(text)
    tasks[0]["block"] = [task for task in tasks[0]["block"] if "status --wait" not in json.dumps(task)]
    plain = yaml.safe_dump(tasks).replace("owner: root", "owner: null").replace("group: root", "group: null")
    (role / "tasks" / "cilium.yml").write_text(plain)
    # The role pings the virtual address, and the lab has none.
    host.shim("ping", "true")
    play = {"tasks": [{"ansible.builtin.import_role": {"name": role.name, "tasks_from": "cilium.yml"}}]}
    return play | {"hosts": "master"}, {
        "cilium_cli_tag": f"v{CLI_VERSION}",
        "cilium_base_url": f"{lab.mirror.cli_url}/v{CLI_VERSION}",
        "k3s_kubectl_binary": f"{upstream.KUBECTL} --kubeconfig {host.kubeconfig}",
        "ansible_user_dir": str(host.home),
    }


def start(lab: Lab, role: str, variables: Data, hosts: Sequence[Host]) -> Run:
    """`ansible-playbook`, with pipelining and ControlPersist. The first host is the control plane."""
    folder = Path(tempfile.mkdtemp(prefix="ansible-", dir=lab.folder))
    play, overrides = {"kubespray": _kubespray, "k3s-ansible": _k3s_ansible}[role](lab, hosts, folder)
    (hosts[0].home / ".kube").mkdir(exist_ok=True)
    shutil.copy(hosts[0].kubeconfig, hosts[0].home / ".kube" / "config")
    members = {
        host.name: {
            "ansible_host": "127.0.0.1",
            "ansible_port": host.ssh_data["ssh_port"],
            "ansible_user": host.ssh_data["ssh_user"],
            "ansible_ssh_private_key_file": host.ssh_data["ssh_key"],
            "ansible_ssh_extra_args": f"-F {host.ssh_data['ssh_config_file']} -o IdentitiesOnly=yes "
            f"-o UserKnownHostsFile={host.ssh_data['ssh_known_hosts_file']}",
            # All hosts share one address, and would share one connection.
            "ansible_control_path": f"{host.folder}/ssh",
            "ansible_remote_tmp": f"{host.tmp}/ansible",
            "ansible_python_interpreter": "/usr/bin/python3",
            "lab_bin": str(host.bin),
            "lab_folder": str(host.folder),
        }
        for host in hosts
    }
    first = {"hosts": {hosts[0].name: None}}
    groups = {"kube_control_plane": first, "master": first, "k8s_cluster": {"hosts": dict.fromkeys(members)}}
    files = {
        "inventory.json": {"all": {"hosts": members, "vars": dict(variables), "children": groups}},
        "play.json": [{"hosts": "all", **play}],
        "overrides.json": overrides,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    checkout = CHECKOUTS[role]
    env = {
        "PATH": f"{tool('ssh').parent}:{os.defpath}",
        "HOME": str(folder),
        "LANG": "C.UTF-8",
        "ANSIBLE_ROLES_PATH": f"{folder}/roles:{checkout}/roles",
        "ANSIBLE_LIBRARY": f"{checkout}/library",
        "ANSIBLE_PIPELINING": "true",
        "ANSIBLE_SSH_ARGS": "-o ControlMaster=auto -o ControlPersist=60s",
        "ANSIBLE_FORKS": "20",
    }
    command = [str(upstream.ANSIBLE_PLAYBOOK), "-i", "inventory.json", "-e", "@overrides.json", "play.json"]
    return Run(command, folder, "", env=env, cwd=folder)
