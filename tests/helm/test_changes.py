"""Which pods a plan says will restart."""

import pytest

from pyinfra_cilium.helm.changes import list_restarts
from pyinfra_cilium.kube.objects import Ref

AGENTS = Ref("apps", "DaemonSet", "kube-system", "cilium")


def build_template(image):
    return {"spec": {"containers": [{"image": image}]}}


def build_daemon_set(image):
    metadata = {"name": AGENTS.name, "namespace": AGENTS.namespace}
    spec = {"template": build_template(image)}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}


@pytest.mark.parametrize(
    ("wanted", "halfway", "expected"),
    [
        ("stored", {}, None),
        ("other", {}, "cilium (10 pods)"),
        ("stored", {AGENTS: build_template("earlier")}, "cilium (7 pods)"),
        ("earlier", {AGENTS: build_template("earlier")}, "cilium (3 pods)"),
        ("other", {AGENTS: build_template("earlier")}, "cilium (10 pods)"),
        ("earlier", {AGENTS: None}, "cilium (10 pods)"),
    ],
)
def test_unfinished_rollout_restarts_only_outdated_pods(wanted, halfway, expected):
    live = {AGENTS: {"status": {"currentNumberScheduled": 10, "updatedNumberScheduled": 3}}}
    assert (
        list_restarts([build_daemon_set("stored")], [build_daemon_set(wanted)], live, [], halfway).get(AGENTS)
        == expected
    )
