"""The generator of the version data, on small local copies of its sources."""

import hashlib
import json
import os
import subprocess

import pytest
import yaml

from lab.standin.charts import tgz
from tools.update_versions import CHECKSUM_TABLES, DATA_FILE, TABLE_FILE, UpdateError, update_versions

DIGEST = "a" * 64


def create_repository(directory, files, *tags):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (["init"], ["add", "."], ["commit", "-m", "test"], *(["tag", tag] for tag in tags)):
        subprocess.run(
            ["git", *identity, *command], cwd=directory, env=environment, check=True, capture_output=True
        )
    return str(directory)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    checksums = {}
    for artifact, (table, architecture, _) in CHECKSUM_TABLES.items():
        versions = {"cli": ["0.30.0"], "helm": ["4.9.0", "4.10.0"]}.get(artifact.partition("/")[0], ["1.7.0"])
        checksums.setdefault(table, {})[architecture] = dict.fromkeys(versions, f"sha256:{DIGEST}")
    cilium = {
        "operations/system_requirements.rst": "`Linux kernel`_ >= 5.15 or equivalent (4.18 on RHEL 8.10)",
        "network/kubernetes/requirements.rst": "* 1.35\n* 1.36\n* 1.37\n",
        "conf.py": "gateway_api_version = 'v1.7.0'",
        "network/servicemesh/gateway-api/installation.rst": "",
    }
    embedded = (f"vendor/github.com/cilium/charts/cilium-{v}.tgz" for v in ("1.21.9", "1.22.0-pre.0"))
    repositories = {
        "cilium": ({f"Documentation/{name}": text for name, text in cilium.items()}, "v1.21.10"),
        "cli": (dict.fromkeys(embedded, ""), "v0.30.0"),
        "istio": (
            {"istioctl/pkg/install/k8sversion/version.go": "MinK8SVersion = 35"},
            "1.34.1",
            "1.35.0-rc.0",
        ),
        "kubespray": ({"roles/kubespray_defaults/vars/main/checksums.yml": yaml.safe_dump(checksums)},),
        "k3s-ansible": ({"roles/k3s_server/defaults/main.yml": "kube_vip_tag_version: v2.0.1"},),
    }
    return {
        name: create_repository(tmp_path_factory.mktemp(name), *row) for name, row in repositories.items()
    }


def run_update(directory, sources, pinned=None, is_corrupt=False):
    archive = tgz(
        {
            "cilium/values.yaml": b"newKey: true",
            "cilium/values.schema.json": b"{}",
            "cilium/templates/cilium-configmap.yaml": b"",
        }
    )
    entries = []
    for version in ("1.21.9", "1.21.10", "1.22.0-pre.0"):
        (directory / f"cilium-{version}.tgz").write_bytes(archive + b"x" * is_corrupt)
        entries.append({"version": version, "digest": hashlib.sha256(archive).hexdigest()})
    (directory / "index.yaml").write_text(yaml.safe_dump({"entries": {"cilium": entries}}))
    for name in (DATA_FILE, TABLE_FILE):
        (directory / name).parent.mkdir()
    (directory / DATA_FILE).write_text(json.dumps({"digests": pinned or {}}))
    update_versions(str(directory), sources, directory)
    return json.loads((directory / DATA_FILE).read_text())


def test_update_adds_a_new_minor_and_keeps_old_pins(tmp_path, sources):
    data = run_update(tmp_path, sources, {"helm/amd64": {"3.18.4": DIGEST}})
    requirements = {"kernel": "5.15", "rhel": "8.10", "kubernetes": ["1.35", "1.37"], "gateway_api": "1.7.0"}
    assert data["cilium"] == {"1.21": {"patch": "1.21.10", **requirements}}
    assert data["defaults"] == {"cli": "0.30.0", "helm": "4.10.0", "kube_vip": "2.0.1"}
    assert (data["embedded_charts"], data["istio"]) == ({"0.30.0": ["1.21.9"]}, {"1.34.1": "1.35"})
    assert list(data["digests"]["helm/amd64"]) == ["3.18.4", "4.9.0", "4.10.0"]
    assert json.loads((tmp_path / TABLE_FILE).read_text())["keys"] == {"newKey": [[0, 1, "", True]]}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"pinned": {"cli/amd64": {"0.30.0": "b" * 64}}}, "cli/amd64 0.30.0 is pinned as bbb"),
        ({"pinned": {"chart": {"1.21.8": DIGEST}}}, "lacks the pinned versions 1.21.8"),
        ({"is_corrupt": True}, "the SHA-256 of cilium-1.21.9.tgz is"),
    ],
)
def test_update_writes_nothing_when_a_source_is_inconsistent(tmp_path, sources, options, expected_message):
    with pytest.raises(UpdateError, match=expected_message):
        run_update(tmp_path, sources, **options)
    assert not (tmp_path / TABLE_FILE).exists()
    assert list(json.loads((tmp_path / DATA_FILE).read_text())) == ["digests"]
