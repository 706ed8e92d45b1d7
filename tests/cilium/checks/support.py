"""A healthy three-node kubeadm cluster as plain data, and the way from host data to findings."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.checks.target import select_target_version
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.cilium.values.layers import build_helm_values
from pyinfra_cilium.core.nested_dict import build_nested, merge_trees
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.objects import Node


def nodes(count=3, kernel="6.8.0-45-generic", **fields):
    return [
        Node(f"node{n}", kernel, addresses=(f"192.0.{2 + n // 250}.{n % 250 + 1}",), **fields)
        for n in range(count)
    ]


def daemon_set(name, namespace="kube-system", **status):
    return {"metadata": {"name": name, "namespace": namespace}, "status": status}


CLUSTER = Observed(
    server="https://192.0.2.1:6443",
    cluster_name="kubernetes",
    kubernetes="v1.33.4",
    nodes=nodes(),
    daemon_sets=[daemon_set("kube-proxy")],
    api_service_ips=("10.96.0.1",),
    api_endpoints=("192.0.2.1:6443",),
    service_cidrs=("10.96.0.0/12",),
)


def cluster(**fields):
    return replace(CLUSTER, **fields)


def tree(by_path):
    return merge_trees(*(build_nested(path, value) for path, value in by_path.items()))


def build_desired(data, observed=CLUSTER):
    """What the host data asks for, without its objects, and the findings on the way."""
    settings, findings = load_cluster({"node0": data})
    version = select_target_version(settings, observed)
    values, more = build_helm_values(settings, observed, version)
    return Desired(settings, version, values), findings + more


def run(values=None, observed=CLUSTER, version="1.19.5", **data):
    """The findings for Helm values, given by dotted key, and further host data.

    The notices about the release itself are left out, as they change with the version data.
    """
    desired, findings = build_desired(
        {"cilium_version": version, "cilium_extra_values": tree(values or {}), **data}, observed
    )
    return findings + [
        f for f in run_preflight_checks(desired, observed) if f.id not in ("known-defect", "newer-patch")
    ]


def running(values=None, observed=CLUSTER, version="1.19.5", ready=3):
    """The cluster once these values are installed."""
    desired, _ = build_desired(
        {"cilium_version": version, "cilium_extra_values": tree(values or {})}, observed
    )
    release = Release("cilium", "kube-system", 1, "deployed", version, desired.values)
    agents = daemon_set("cilium", numberReady=ready)
    return replace(observed, release=release, deployed=release, daemon_sets=[*observed.daemon_sets, agents])


def refused(findings):
    return [str(finding) for finding in findings if finding.level != "notice"]


def noted(findings):
    return "\n".join(str(finding) for finding in findings if finding.level == "notice")


def get_single_error(findings):
    problems = refused(findings)
    assert len(problems) == 1, problems
    return problems[0]


def upstream(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])
