"""The systemd unit that runs k3s."""

import shutil
import subprocess

import pytest

from pyinfra_cilium.core.findings import PreflightError
from pyinfra_cilium.k3s import units
from pyinfra_cilium.k3s.state import DATA_DIR
from tests.k3s.support import ONE, UNIT, changes_of, cluster_of, member, said


def test_the_upstream_installers_agent_keeps_its_unit_and_environment():
    path = "/etc/systemd/system/k3s-agent.service"
    unit = (
        "[Service]\nUser=root\nExecStart=/opt/bin/k3s \\\n    agent \\\n\t'--node-label' \\\n\t'a=b' \\\n\n"
    )
    files = {
        path: unit + "[Install]\n",
        f"{path}.env": "K3S_TOKEN='hunter2'\nK3S_URL='https://192.0.2.9:6443'\n",
        "/etc/systemd/system/k3s-backup.service": "ExecStart=/opt/bin/k3s etcd-snapshot save --name server",
        f"{DATA_DIR}/agent/server-ca.crt": "ca",
    }
    change = changes_of(ONE | {"a1": said(files)}, extra_agent_args="--node-label a=b")["a1"]
    assert change.config == {"node-label": ["a=b"]}
    assert change.node.unit_name == "k3s-agent.service"
    assert change.unit == "[Service]\nUser=root\nExecStart=/opt/bin/k3s agent\n[Install]\n"


@pytest.mark.parametrize(
    ("files", "text"),
    [
        ({UNIT: "ExecStart=/usr/local/bin/k3s server $ARGS"}, "not a plain"),
        ({UNIT: "ExecStart=/usr/local/bin/k3s server --config /srv/k3s.yaml"}, "another file"),
        ({f"{UNIT}.d/a.conf": "[Service]\nExecStart=\nExecStart=/x"}, "replaces its ExecStart"),
        ({"/etc/systemd/system/k3s-node.service": "ExecStart=/bin/k3s agent"}, "both k3s.service and"),
    ],
)
def test_a_unit_that_is_not_understood_is_refused(files, text):
    with pytest.raises(PreflightError, match=text):
        cluster_of({"s1": member(files=files)})


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("role", units.NAMES)
def test_systemd_accepts_the_unit(role, tmp_path):
    binary = tmp_path / "100% k3s"
    binary.symlink_to(shutil.which("true"))
    path = tmp_path / units.NAMES[role]
    path.write_text(units.build_unit(str(binary), role))
    done = subprocess.run(["systemd-analyze", "verify", "--man=no", path], capture_output=True, text=True)
    assert (done.returncode, path.name in done.stderr) == (0, False), done.stderr
    assert units.read_unit(str(path), {str(path): path.read_text()}).binary == str(binary)
