"""Which CNI is found, and which moves are refused."""

import json
from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.inspection.calico import V1_GROUP
from pyinfra_cilium.cilium.inspection.other_cni import find_other_cni
from pyinfra_cilium.cilium.migration import checks
from pyinfra_cilium.cilium.migration.old_cni import describe_manual_step
from pyinfra_cilium.cilium.names import MIGRATION
from pyinfra_cilium.cilium.planner.kube_proxy import check_recreation
from pyinfra_cilium.cilium.planner.plan import build_desired_state
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.kube.eviction import find_budget_overlaps
from pyinfra_cilium.kube.objects import Node, Ref
from tests.cilium.checks.support import cluster, daemon_set


def observe_flannel(**config):
    agents = daemon_set("kube-flannel-ds") | {
        "spec": {"template": {"spec": {"volumes": [{"configMap": {"name": "cfg"}}]}}}
    }
    data = {"net-conf.json": json.dumps({"Network": "10.244.0.0/15", **config})}
    return cluster(daemon_sets=[agents], objects={Ref("", "ConfigMap", "kube-system", "cfg"): {"data": data}})


def observe_calico(felix=None, **pool):
    objects = {
        Ref(V1_GROUP, "IPPool", "", "pool"): {"spec": {"cidr": "10.244.0.0/16", **pool}},
        Ref(V1_GROUP, "FelixConfiguration", "", "default"): {"spec": felix or {}},
    }
    return cluster(daemon_sets=[daemon_set("calico-node")], objects=objects)


K3S = cluster(
    kubernetes="v1.33.4+k3s1",
    daemon_sets=[],
    nodes=[Node("one", annotations={"k3s.io/node-args": '["server"]'})],
)


def build_config(observed, data=None):
    settings, _ = load_cluster({"host": data or {}})
    desired, _ = build_desired_state(
        settings, replace(observed, objects=observed.objects | {MIGRATION: {}}), with_objects=False
    )
    return Config(desired)


def test_derived_range_and_port_differ_from_old_cni():
    config = build_config(observe_flannel(Backend={"Type": "vxlan", "Port": 8473}))
    assert config.get("ipam.operator.clusterPoolIPv4PodCIDRList") == ["10.246.0.0/16"]
    assert config.number("tunnelPort") == 8474
    assert build_config(K3S).get("ipam.operator.clusterPoolIPv4PodCIDRList") == ["10.244.0.0/16"]


@pytest.mark.parametrize(
    ("observed", "data", "expected"),
    [
        (observe_flannel(), {}, set()),
        (observe_flannel(Backend={"Type": "host-gw"}), {}, {"migrate-untested"}),
        (K3S, {}, {"migrate-untested"}),
        (observe_calico(vxlanMode="Always"), {}, {"migrate-untested"}),
        (observe_calico(ipipMode="Always"), {}, {"migrate-untested", "migrate-bgp"}),
        (observe_calico({"bpfEnabled": True}), {}, {"migrate-untested", "migration"}),
        (cluster(daemon_sets=[daemon_set("weave-net")]), {}, {"migration"}),
        (observe_flannel(), {"cilium_tunnel_mode": "disabled"}, {"migration"}),
        (observe_flannel(), {"cilium_ipam_mode": "kubernetes"}, {"migration"}),
        (observe_flannel(), {"cilium_enable_ipv6": True}, {"migration"}),
        (observe_flannel(), {"cilium_extra_values": {"tunnelPort": 8472}}, {"migration"}),
    ],
)
def test_unsupported_migration_is_refused_or_needs_allow(observed, data, expected):
    findings = checks.check_networks(build_config(observed, data), find_other_cni(observed), observed)
    assert {finding.id for finding in findings} == expected


def test_the_flannel_inside_k3s_is_left_to_the_k3s_deploy():
    assert "deploys/k3s.py" in describe_manual_step(find_other_cni(K3S), [])
    assert "restart k3s on two" in describe_manual_step(None, ["two"])


@pytest.mark.parametrize(
    ("second_budget", "phase", "expected"),
    [
        (("shop", {}), "Running", {"shop/web": ["first", "second"]}),
        (("shop", {}), "Pending", {}),
        (("shop", None), "Running", {}),
        (("shop", {"matchLabels": {"app": "db"}}), "Running", {}),
        (("other", {}), "Running", {}),
    ],
)
def test_budgets_overlap_when_both_select_a_running_pod(second_budget, phase, expected):
    def build_object(kind, namespace, name, **fields):
        metadata = {"namespace": namespace, "name": name, "labels": {"app": "web"}}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}

    namespace, selector = second_budget
    budgets = [
        build_object(
            "PodDisruptionBudget", "shop", "first", spec={"selector": {"matchLabels": {"app": "web"}}}
        ),
        build_object("PodDisruptionBudget", namespace, "second", spec={"selector": selector}),
    ]
    assert (
        find_budget_overlaps([build_object("Pod", "shop", "web", status={"phase": phase})], budgets)
        == expected
    )


def test_kube_proxy_removal_names_the_k0s_setting_that_keeps_it_deleted():
    [finding] = check_recreation(cluster(kubernetes="v1.33.4+k0s"))
    assert "spec.network.kubeProxy.disabled" in finding.message
    assert list(check_recreation(cluster())) == []
