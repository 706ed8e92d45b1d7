"""Hosts, the mirror, and running pyinfra."""

import hashlib
import subprocess
from pathlib import Path

import pytest
import urllib3

from lab.harness import UNSET
from lab.process import LabError, wait_for
from lab.standin.versions import CLI
from lab.tools import tool


def run_shell(lab, command, arguments=""):
    return lab.script(f"from pyinfra.operations import server\nserver.shell({command!r}, {arguments})")


def test_each_host_has_its_own_home_uname_and_logs(lab):
    one, two = lab.host("cp1"), lab.host("cp2", kernel="5.4.0", machine="aarch64")
    deploy = run_shell(lab, "uname -rm >$HOME/seen; cilium version --client", "_sudo=True")
    assert lab.run(deploy, "-y", hosts=2).code == 0
    assert [(host.home / "seen").read_text() for host in (one, two)] == ["6.8.0 x86_64\n", "5.4.0 aarch64\n"]
    assert one.cli_calls() == ["version --client"]
    assert len(two.sudo_calls()) == len(two.commands()) == 1


def test_local_runs_as_the_first_host(lab):
    assert lab.run(run_shell(lab, "touch $HOME/seen"), "-y", local=True).code == 0
    assert (lab.host().home / "seen").exists()
    assert lab.host().commands() == []


def test_upload_reaches_host(lab):
    source, target = lab.script("content", "source"), lab.host().home / "copy"
    assert lab.run("files.put", f"src={source}", f"dest={target}", "-y").code == 0
    assert target.read_text() == "content"


@pytest.mark.parametrize("forwarding", [True, False])
def test_port_forwarding_follows_sshd_setting(lab, forwarding):
    data = lab.host("cp1", forwarding=forwarding).ssh_data
    done = subprocess.run(
        [
            *(tool("ssh"), "-F", data["ssh_config_file"], "-i", data["ssh_key"], "-p", str(data["ssh_port"])),
            *("-o", f"UserKnownHostsFile={data['ssh_known_hosts_file']}", "-o", "IdentityAgent=none"),
            *("-W", f"127.0.0.1:{lab.mirror.port}", f"{data['ssh_user']}@127.0.0.1"),
        ],
        input="",
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0, "prohibited" in done.stderr) == (forwarding, not forwarding)


def test_a_run_can_be_cut_off_or_killed(lab):
    deploy, started = run_shell(lab, "touch $HOME/started; sleep 60"), lab.host().home / "started"
    run = lab.start(deploy, "-y")
    wait_for(started.exists)
    lab.host().drop_connections()
    assert run.wait(20).code == 1
    run = lab.start(deploy, "-y")
    run.wait_for_output("Starting operation")
    assert run.kill().code == -9


@pytest.mark.sandbox
def test_sandbox_is_private_and_persistent(lab):
    host = lab.host("cp1", sandbox=True)
    files = [
        "/etc/kubernetes/lab-mark",
        "/etc/systemd/system/lab-mark",
        "/opt/cni/lab-mark",
        "/usr/local/bin/lab-mark",
    ]
    assert lab.run(run_shell(lab, f"touch {' '.join(files)}"), "-y").code == 0
    assert all(host.path(file).exists() and not Path(file).exists() for file in files)
    deploy = run_shell(lab, f"cat {' '.join(files)} /etc/os-release && cilium version --client")
    assert lab.run(deploy, "-y").code == 0
    assert host.run("test", "-w", "/etc/group").returncode == 1


def test_the_real_bin_dir_is_out_of_reach(lab):
    with pytest.raises(LabError, match="sandbox=True"):
        lab.inventory({"cilium_bin_dir": UNSET})


def test_mirror_serves_and_records_requests(lab):
    url = f"{lab.mirror.cli_url}/{CLI}/cilium-linux-arm64.tar.gz"
    lab.mirror.fail_next(1)
    assert urllib3.request("GET", url).status == 503
    digest = hashlib.sha256(urllib3.request("GET", url).data).hexdigest()
    assert (
        urllib3.request("GET", f"{url}.sha256sum").data.decode() == f"{digest}  cilium-linux-arm64.tar.gz\n"
    )
    assert urllib3.request("GET", lab.mirror.add("a/b.yaml", "text")).data == b"text"
    assert len(lab.mirror.requests) == 4
