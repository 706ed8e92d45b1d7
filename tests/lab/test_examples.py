"""Every example inventory and every Python block of the docs, unchanged, through the real command."""

import json
import re
import runpy
import shutil

import pytest
import yaml

from lab import istio
from lab.harness import UNSET
from lab.standin.k3s import K3s
from lab.tools import CHECKOUT
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION
from pyinfra_cilium.istio.components import DEFAULT_VERSION as DEFAULT_ISTIO
from tests.lab.support import run_expecting_success

ENVIRONMENT = {"CILIUM_IPSEC_KEY": f"1+ rfc4106(gcm(aes)) {'ab' * 20} 128"}
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}:{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
}
# The examples of k3s and Istio are run by the tests of those deploys.
INVENTORIES = sorted(
    {path.name for path in (CHECKOUT / "inventories").glob("*.py")} - {"k3s_bgp.py", "istio.py"}
)


@pytest.fixture
def project(lab):
    """A folder with the files that the examples name."""
    folder = lab.folder / "project"
    (folder / "files").mkdir(parents=True)
    (folder / "files/cilium-linux-amd64.tar.gz").write_bytes(lab.mirror.cli_archive)
    (folder / "files/charts").mkdir()
    shutil.copy(lab.chart_archive(DEFAULT_VERSION), folder / "files/charts")
    for name in ("prod", "home"):
        copy = shutil.copytree(CHECKOUT / "inventories/ansible", folder / "inventory" / name)
        shutil.copy(copy / "hosts.ini", copy / "inventory.ini")
        (copy / "group_vars/all").mkdir()
        (copy / "group_vars/k8s_cluster").mkdir()
        (copy / "group_vars/k8s_cluster.yml").rename(copy / "group_vars/k8s_cluster/cilium.yml")
    return folder


def adapt_to_lab(lab, inventory, *arguments, cwd, **more):
    """--data beats an inventory's own, and sends all its hosts to one of the lab's."""
    values = lab.host_data(lab.host()) | more
    if "cilium_profile" in (cwd / inventory).read_text():
        # Both profiles expect a proxy for the API on each node, which the lab does not run.
        values["cilium_allow"] = "api-endpoint"
    data = [f"--data={name}={json.dumps(v) if isinstance(v, dict) else v}" for name, v in values.items()]
    result = lab.run(*arguments, *data, inventory=inventory, cwd=cwd, env=ENVIRONMENT)
    assert result.code == 0
    return result.output


@pytest.mark.parametrize("name", INVENTORIES)
def test_an_example_inventory_installs_cilium(lab, project, name):
    deploy = CHECKOUT / "deploys/cilium.py"
    adapt_to_lab(lab, CHECKOUT / "inventories" / name, deploy, "-y", cwd=project)
    assert len(lab.cluster.agent_configs()) == 3


def test_racks_example_applies(lab, project):
    for node, rack in {"node1": "a", "node2": "a", "node3": "b"}.items():
        lab.cluster.patch(
            f"/api/v1/nodes/{node}", {"metadata": {"labels": {"topology.kubernetes.io/zone": f"rack-{rack}"}}}
        )
    inventory, deploy = CHECKOUT / "inventories/racks/inventory.py", CHECKOUT / "deploys/cilium.py"
    output = adapt_to_lab(lab, inventory, deploy, "--dry", cwd=project)
    assert all(f"+ CiliumBGPClusterConfig/rack-{rack}" in output for rack in "ab")


def test_the_starter_inventory_targets_nothing(lab):
    result = lab.run("debug-inventory", "--json", inventory=CHECKOUT / "inventory.py")
    assert (result.code, result.stdout.strip()) == (0, "[]")


@pytest.mark.parametrize("name", [name for name in BLOCKS if not name.startswith("k3s.md")])
def test_docs_example_is_accepted(lab, project, name):
    block, more = BLOCKS[name], {}
    source = lab.script(block, "project/example.py")
    if "istio" in block or "status()" in block:
        more = {"cilium_cni_exclusive": False}
        named = re.search(r'cilium\(version="(.+?)"', block)
        run_expecting_success(lab, more | {"cilium_version": named[1] if named else DEFAULT_VERSION})
        istio.give_helm(lab.host())
        more |= istio.publish(lab.mirror, *re.findall(r"version\W+(1\.[\d.]+)", block), DEFAULT_ISTIO)
    if "gateway_api_enabled" in block:
        more["gateway_api_url"] = lab.script(
            yaml.dump_all(lab.gateway_crds(), Dumper=yaml.CSafeDumper), "gateway.yaml"
        )

    if re.search(r"pyinfra_cilium\.(deploys|operations)", block):
        assert re.search(
            r"Success|(Cilium|Istio) 1\.\d+\.\d+",
            run_expecting_success(lab, more, "--dry" if more else "-y", deploy=source),
        )
    else:
        deploy = CHECKOUT / "deploys" / ("istio.py" if "istio" in block else "cilium.py")
        assert "  + " in adapt_to_lab(lab, source, deploy, "--dry", cwd=project, **more)


@pytest.mark.sandbox
def test_k3s_docs_example_is_accepted(lab):
    groups, k3s = runpy.run_path(lab.script(BLOCKS["k3s.md:1"])), K3s(lab)
    hosts = [
        (k3s.host(f"{role}{number}"), groups[group][1] | {"k3s_role": role, "cilium_bin_dir": UNSET})
        for group, role in (("master", "server"), ("node", "agent"))
        for number, _ in enumerate(groups[group][0])
    ]
    result = lab.run("deploys/k3s.py", "deploys/cilium.py", "--dry", hosts=hosts, cli=False)
    k3s.stop()
    assert result.code == 0
    assert "(3 servers, 2 agents)" in result.output


def test_air_gap_docs_commands_succeed(lab):
    page = (CHECKOUT / "docs/air-gap.md").read_text()
    listing, installing = (line.split() for line in re.findall(r"pyinfra inventory\.py ([^`\n]+)", page))
    assert "the host has no Cilium CLI yet" in lab.run(*listing, cli=False).output
    assert lab.run(*installing, "-y", cli=False).code == 0
    assert f"image: quay.io/cilium/cilium:v{DEFAULT_VERSION}" in lab.run(*listing, cli=False).output
