"""Clusters to work values out for, and short ways to do it."""

import json
from dataclasses import replace

from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.cilium.values.layers import build_helm_values
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.objects import Node

POOL, POOL6 = (f"ipam.operator.clusterPoolIPv{family}PodCIDRList" for family in (4, 6))
NODES = [Node(f"n{n}", addresses=(f"192.0.2.{n}",)) for n in (1, 2, 3)]
KUBEADM = Observed(
    server="https://127.0.0.1:6443",
    cluster_name="Prod_1.example",
    kubernetes="v1.33.1",
    nodes=NODES,
    daemon_sets=[{"metadata": {"name": "kube-proxy"}}],
    kubeadm={"networking": {"podSubnet": "10.32.0.0/16", "serviceSubnet": "10.96.0.0/12"}},
    api_endpoints=("192.0.2.1:6443",),
)
NO_PROXY = replace(KUBEADM, daemon_sets=[])


def k3s(*options, name="k3s"):
    server = Node("s", annotations={f"{name}.io/node-args": json.dumps(["server", *options])})
    return Observed(server="https://127.0.0.1:6443", kubernetes=f"v1.33.1+{name}1", nodes=[server])


def build_settings(data):
    settings, findings = load_cluster({"a": data})
    assert not findings
    return settings


def outcome(observed=KUBEADM, version="1.19.5", intermediate=False, **data):
    return build_helm_values(build_settings(data), observed, version, intermediate=intermediate)


def values(*arguments, **data):
    result, findings = outcome(*arguments, **data)
    assert not [finding for finding in findings if finding.level != "notice"]
    return result


def installed(observed, stored, **more):
    return replace(
        observed, release=Release("cilium", "kube-system", 1, "deployed", "1.19.5", stored), **more
    )


def endpoint(result):
    return result["k8sServiceHost"], result["k8sServicePort"]


SHARED = replace(NO_PROXY, kubeadm={"controlPlaneEndpoint": "api.example.com"})


def with_node_ranges(observed, *cidrs):
    return replace(observed, nodes=[Node(cidr, pod_cidrs=(cidr,)) for cidr in cidrs])


DUAL = k3s("--cluster-cidr", "10.42.0.0/16,fd00:42::/56")
