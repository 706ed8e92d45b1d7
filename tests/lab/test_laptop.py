"""`@kube/<context>`, on Linux and on a host that says it is a Mac."""

import shutil

import pytest
import yaml

from lab.tools import CHECKOUT
from pyinfra_cilium.cilium.versions import CLI_VERSION
from tests.lab.support import SHORT_TIMEOUT

DEPLOY = "pyinfra_cilium.deploys.cilium.cilium"
STATUS = "pyinfra_cilium.deploys.status.status"


def kubeconfig(lab, cluster, context):
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["contexts"][0]["name"] = context
    (path := lab.folder / context[-4:]).write_text(yaml.safe_dump(config))
    return str(path)


@pytest.fixture
def project(lab):
    """A folder of the user's own, with no file of ours."""
    (lab.folder / "project/group_data").mkdir(parents=True)
    mirror_keys = "cilium_cli_url", "cilium_chart_url", "cilium_chart_checksums"
    mirrors = {key: value for key, value in lab.host_data(lab.host()).items() if key in mirror_keys}
    settings = SHORT_TIMEOUT | mirrors | {"_sudo": True}
    (lab.folder / "project/group_data/all.py").write_text(
        "".join(f"{k} = {v!r}\n" for k, v in settings.items())
    )
    return lab.folder / "project"


def run(lab, project, inventory, *arguments, **env):
    result = lab.run(
        *arguments, inventory=inventory, cwd=project, env={"XDG_CACHE_HOME": str(lab.folder / "cache"), **env}
    )
    assert "Traceback" not in result.output
    return result


def test_two_contexts_in_two_files_need_no_root(lab, project):
    files = [kubeconfig(lab, lab.cluster, "arn:eks/prod"), kubeconfig(lab, lab.second_cluster(), "test")]
    env, both = {"KUBECONFIG": ":".join(files)}, "@kube/test,@kube/arn:eks/prod"
    digest = f"--data=cilium_cli_sha256={lab.mirror.cli_sha256}"
    plan = run(lab, project, "@kube/arn:eks/prod", DEPLOY, "--dry", digest, **env)
    assert "+ DaemonSet/cilium" in plan.output
    assert (lab.folder / "cache/pyinfra-cilium/bin/cilium").exists()

    assert run(lab, project, both, DEPLOY, "-y", digest, **env).code == 0
    assert len(lab.cluster.agent_configs()) == len(lab.second_cluster().agent_configs()) == 3
    assert run(lab, project, both, STATUS, "-y", **env).output.count("): healthy") == 2
    assert lab.host("control").sudo_calls() == []
    # Someone else calls the context something else.
    assert "pyinfra-cilium/cluster" not in str(lab.cluster.get("/api/v1/namespaces/kube-system"))

    assert 'has no context "tset"' in run(lab, project, "@kube/tset", DEPLOY, "-y", **env).output
    assert "write @kube/<context>" in run(lab, project, "@kube", DEPLOY, "-y", **env).output
    assert "[k3s-host]" in run(lab, project, "@kube/test", CHECKOUT / "deploys/k3s.py", "--dry", **env).output


@pytest.mark.skipif(not shutil.which("shasum"), reason="needs shasum")
def test_a_mac_gets_the_darwin_cli_with_the_tools_that_it_has(lab, project):
    mac, tools = lab.host("control"), lab.folder / "tools"
    mac.set_uname("24.1.0", "arm64", "Darwin")
    tools.mkdir()
    # Where they are installed, the programs that macOS has take the places of GNU's.
    own = {"tar": "bsdtar", "awk": "original-awk"}
    for name in [
        "sh",
        "bash",
        "env",
        "cat",
        "cut",
        "tr",
        "rm",
        "mv",
        "mkdir",
        "mktemp",
        "chmod",
        "base64",
        "shasum",
        "perl",
        "grep",
        "sed",
        "head",
        "gzip",
        "tar",
        "awk",
        "curl",
        "ps",
    ]:
        if found := shutil.which(own.get(name, name)) or shutil.which(name):
            (tools / name).symlink_to(found)
    asset = f"/cli/v{CLI_VERSION}/cilium-darwin-arm64.tar.gz"
    lab.mirror.add(asset, lab.mirror.cli_archive)
    lab.mirror.add(f"{asset}.sha256sum", f"{lab.mirror.cli_sha256}  cilium-darwin-arm64.tar.gz\n".encode())
    env = {
        "KUBECONFIG": kubeconfig(lab, lab.cluster, "prod"),
        "PATH": f"{mac.env['PATH'].split(':')[0]}:{tools}",
    }
    chart = f"--data=cilium_chart={lab.chart_archive('1.19.5')}"
    assert run(lab, project, "@kube/prod", DEPLOY, "-y", chart, **env).code == 0
    assert len(lab.cluster.agent_configs()) == 3
    assert not [path for path in lab.mirror.requests if "linux" in str(path)]


def test_a_kubeconfig_that_the_inventory_names_is_the_only_one_read(lab, project):
    damaged = {"KUBECONFIG": lab.script("contexts: [", "damaged")}
    named = f"--data=cilium_kubeconfig={kubeconfig(lab, lab.cluster, 'prod')}"
    digest = f"--data=cilium_cli_sha256={lab.mirror.cli_sha256}"
    assert run(lab, project, "@kube/prod", DEPLOY, "--dry", named, digest, **damaged).code == 0
