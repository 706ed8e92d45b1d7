"""Host policies that shut us out, and changes that interrupt traffic."""

from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks import lock_out
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.kube.manifests import Manifests
from pyinfra_cilium.kube.objects import Node, Ref

NODES = [Node("cp", addresses=("192.0.2.1",), labels={"role": "cp"}), Node("worker")]
CLUSTER = Observed(nodes=NODES, api_endpoints=("192.0.2.1:6443",), ssh_ports=frozenset({2222}))
FIREWALL = {"hostFirewall": {"enabled": True}}


def ports(*numbers, **more):
    return {"toPorts": [{"ports": [{"port": str(number), **more} for number in numbers]}]}


def policy(name="hosts", **spec):
    kind = "CiliumClusterwideNetworkPolicy"
    return {
        "apiVersion": "cilium.io/v2",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"nodeSelector": {}} | spec,
    }


def shut(policies, values=FIREWALL, observed=CLUSTER):
    desired = Desired(load_cluster({"a": {}})[0], "1.19.5", values, Manifests({"cilium_manifests": policies}))
    return [
        finding.message.split("shut out ")[1].partition(";")[0]
        for finding in lock_out.check(desired, observed)
    ]


SSH, API = "SSH (port 2222) on cp, worker", "the API (port 6443) on cp"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"ingress": [ports(80)]}, [SSH, API]),
        ({"ingress": [{}]}, [SSH, API]),
        ({"ingress": [ports(22, 6443, protocol="UDP")]}, [SSH, API]),
        ({"ingress": [ports(2222)]}, [API]),
        ({"ingress": [{"fromEntities": ["cluster"]}]}, [SSH]),
        ({"ingress": [{"fromEntities": ["cluster"]}, {"fromCIDR": ["203.0.113.0/24"], **ports(22)}]}, []),
        ({"ingress": [ports(1, endPort=7000)]}, []),
        ({"ingress": [ports(80)], "enableDefaultDeny": {"ingress": False}}, []),
        ({"egress": [ports(80)]}, []),
        ({"ingress": [{"fromEntities": ["all"]}], "ingressDeny": [ports(6443)]}, [API]),
        (
            {"ingress": [ports(6443)], "nodeSelector": {"matchLabels": {"k8s:role": "cp"}}},
            ["SSH (port 2222) on cp"],
        ),
        ({"ingress": "nonsense", "nodeSelector": {"matchExpressions": [1]}}, []),
    ],
)
def test_a_host_policy(spec, expected):
    assert shut([policy(**spec)]) == expected


def test_enforcement_audit_mode_and_other_peoples_policies():
    always = FIREWALL | {"policyEnforcementMode": "always"}
    assert shut([], always) == [SSH, API]
    assert shut([], always | {"policyAuditMode": True}) == []
    assert shut([policy(ingress=[ports(80)])], values={}) == []
    theirs = policy("theirs", ingress=[ports(22, 6443)])
    assert shut([], always, replace(CLUSTER, objects={Ref.of(theirs): theirs})) == []
