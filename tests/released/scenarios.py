"""The states that capture.py records. Each is the result of one run, which starts from its `base`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lab import flavors
from lab.real import flannel
from lab.samples import BGP
from lab.standin import gateway
from tests.lab.support import CONFIG, build_config_map
from tests.lab.test_pruning import KEY, build_partial_object, make_web
from tests.released import environment
from tests.released.environment import CILIUM, ISTIO, K3S, MIGRATE, UNINSTALL


@dataclass(frozen=True)
class Scenario:
    base: str | None
    data: dict
    deploy: str = CILIUM
    # Regular expressions for log messages and API requests, in order. The run is killed at the last match.
    kill_after: tuple[str, ...] = ()
    # The run is killed while Helm writes this resource, so that its revision stays pending.
    blocked_resource: str = ""
    inject_fault: Callable = environment.inject_no_fault
    exit_code: int = 0
    prepare_cluster: Callable | None = None
    node_hosts: dict = field(default_factory=dict)
    # The name of a JSON report to save from a dry run before this run.
    plan_name: str = ""


def create_web_deployment(lab):
    make_web(lab, "deployer")


def create_two_nodes(lab):
    lab.cluster.reset(nodes=2)


def create_flannel_cluster(lab):
    lab.cluster.reset(nodes=2)
    lab.cluster.faults.other_cni()
    ready = {"status": {"conditions": [flavors.ready_condition("True")]}}
    for name in ("node1", "node2"):
        lab.cluster.patch(f"/api/v1/nodes/{name}/status", ready)
    # A cordon that is not the migration's own must outlast it.
    lab.cluster.patch("/api/v1/nodes/node1", {"spec": {"unschedulable": True}})
    labels = {"app": "shop"}
    pod_spec = {"containers": [{"name": "shop", "image": "shop"}]}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod_spec},
    }
    for obj in (*flannel.objects(), build_partial_object("apps/v1", "Deployment", "shop") | {"spec": spec}):
        lab.cluster.apply(obj)
    lab.cluster.wait_for_rollout()


def create_drift_and_gateway_crds(lab):
    lab.cluster.patch(CONFIG, {"data": {"debug": "true"}})
    for crd in gateway.crds("v1.4.1"):
        lab.cluster.apply(crd)


# Hubble's TLS is off so that no private key is committed.
VALUES = {"hubble": {"tls": {"enabled": False}}}
MINIMAL = {"cilium_version": "1.19.5", "cilium_operator_replicas": 1, "cilium_extra_values": VALUES}
PARTIAL_OBJECTS = [
    build_partial_object("v1", "Node", "node2", labels={"rack": "a"}),
    build_partial_object("apps/v1", "Deployment", "web", namespace="default", annotations={"rack": "a"}),
]
FIRST_FORMAT = (
    MINIMAL
    | BGP
    | {
        "cilium_bgp_password": "weak",
        "cilium_ipsec_enabled": True,
        "cilium_ipsec_key": KEY,
        "cilium_manifests": [
            build_config_map("kept", a="1", b="1"),
            build_config_map("pruned", a="1"),
            *PARTIAL_OBJECTS,
        ],
    }
)
INSTALLED = FIRST_FORMAT | {"cilium_cluster": "prod"}
CHANGED = INSTALLED | {
    "cilium_debug": True,
    "cilium_canary": "node2",
    "cilium_manifests": [build_config_map("added", a="1"), build_config_map("kept", a="2"), *PARTIAL_OBJECTS],
}
PAUSE = {"cilium_pause": True}
REPLACEMENT = MINIMAL | {"cilium_kube_proxy_replacement": True}
FIREWALL = REPLACEMENT | {"cilium_extra_values": VALUES | {"hostFirewall": {"enabled": True}}}
REMOVAL = REPLACEMENT | {"cilium_remove_kube_proxy": True}
MIGRATION = MINIMAL | {"cilium_allow": ["migrate"], "cilium_canary": "node2"}
MESH = {"istio_version": "1.30.3", "istio_values": {}}
CHANGED_MESH = MESH | {"istio_values": {"istiod": {"env": {"CHANGED": "1"}}}}


def build_k3s_data(labels, taints):
    return {"k3s_version": "v1.34.3+k3s1", "k3s_agent_config": {"node-label": labels, "node-taint": taints}}


def build_node_hosts(links, cni_files):
    return {name: {"links": links, "cni_files": cni_files} for name in ("node1", "node2")}


K3S_MARKED = build_k3s_data(["zone=a", "tier=edge"], ["edge=1:NoSchedule"])
AGENT_DELETED = r"DELETE \S+/pods/cilium-\w{5}\b"
FINAL_PROBE = "probing traffic on 3 nodes"
CRASH = {"inject_fault": environment.inject_debug_agent_crash}
REGRESSION = {"inject_fault": environment.inject_added_object_probe_failure}
# A simulated agent writes no CNI file, so Cilium's is there from the start.
FLANNEL = {
    "deploy": MIGRATE,
    "prepare_cluster": create_flannel_cluster,
    "node_hosts": build_node_hosts(["cni0", "flannel.1"], ["05-cilium.conflist", "10-flannel.conflist"]),
}
EMPTY = {"prepare_cluster": create_web_deployment}

SCENARIOS = {
    "installed": Scenario(None, INSTALLED, **EMPTY),
    "install-pending": Scenario(None, INSTALLED, blocked_resource="daemonsets", **EMPTY),
    "install-verifying": Scenario(None, INSTALLED, kill_after=(FINAL_PROBE,), **EMPTY),
    "change-journaled": Scenario("installed", CHANGED, kill_after=("reconfiguring",), plan_name="plan.json"),
    "change-pending": Scenario("installed", CHANGED, blocked_resource="daemonsets"),
    "change-canary": Scenario("installed", CHANGED, kill_after=("before any other node is touched",)),
    "change-paused": Scenario("installed", CHANGED | PAUSE),
    "change-objects": Scenario(
        "installed", CHANGED, kill_after=(r"PATCH \S+/configmaps/added(?!\S*dryRun)",)
    ),
    "change-verifying": Scenario("installed", CHANGED, kill_after=(FINAL_PROBE,)),
    "change-unverified": Scenario(
        "installed", CHANGED | {"cilium_verify": False}, kill_after=(AGENT_DELETED,)
    ),
    "rollback-pending": Scenario("change-canary", CHANGED, blocked_resource="daemonsets", **CRASH),
    "rollback-agents": Scenario("installed", CHANGED, kill_after=("going back to", "/pods"), **CRASH),
    "rolled-back": Scenario("installed", CHANGED, exit_code=1, **CRASH),
    "undo-started": Scenario("change-verifying", CHANGED, kill_after=("undoing the change",), **REGRESSION),
    "undo-agents": Scenario(
        "undo-started", CHANGED, kill_after=("going back to", AGENT_DELETED), **REGRESSION
    ),
    "firewall-armed": Scenario(
        "kube-proxy-replaced", FIREWALL, kill_after=("before any other node is touched",)
    ),
    "restarted": Scenario(
        "kube-proxy-replaced",
        REPLACEMENT | {"cilium_gateway_api_enabled": True},
        prepare_cluster=create_drift_and_gateway_crds,
    ),
    "uninstall-started": Scenario(
        "installed",
        INSTALLED | {"cilium_allow": ["uninstall"]},
        UNINSTALL,
        kill_after=(r"DELETE \S+/daemonsets/cilium\b(?!-)",),
    ),
    "installed-1.17": Scenario(
        None, MINIMAL | {"cilium_version": "1.17.17"}, prepare_cluster=create_two_nodes
    ),
    "upgrade-preflight": Scenario(
        "installed-1.17", MINIMAL, kill_after=(r"PATCH \S+/daemonsets/cilium-pre-flight(?!\S*dryRun)",)
    ),
    "upgrade-intermediate": Scenario(
        "installed-1.17", MINIMAL, kill_after=("before any other node is touched",)
    ),
    "upgrade-paused": Scenario("installed-1.17", MINIMAL | PAUSE),
    "kube-proxy-replaced": Scenario(
        None, REPLACEMENT, prepare_cluster=create_two_nodes, node_hosts=build_node_hosts(["kube-ipvs0"], [])
    ),
    "kube-proxy-deleted": Scenario(
        "kube-proxy-replaced", REMOVAL, kill_after=(r"DELETE \S+/daemonsets/kube-proxy",)
    ),
    "kube-proxy-canary": Scenario("kube-proxy-replaced", REMOVAL, kill_after=("before any other node",)),
    "kube-proxy-undo": Scenario(
        "kube-proxy-canary",
        REMOVAL,
        kill_after=("undoing the change",),
        inject_fault=environment.inject_kube_proxy_dependency,
    ),
    "migration-started": Scenario(None, MIGRATION, kill_after=("installing Cilium",), **FLANNEL),
    "migration-draining": Scenario("migration-started", MIGRATION, MIGRATE, ("node2: evicting",)),
    "migration-switched": Scenario("migration-draining", MIGRATION, MIGRATE, ("node2: probing traffic",)),
    "migration-returning": Scenario(
        "migration-switched",
        MIGRATION,
        MIGRATE,
        ("going back to the old CNI", r"PATCH \S+/nodes/node2"),
        inject_fault=environment.inject_migrated_node_probe_failure,
    ),
    "migration-paused": Scenario("migration-switched", MIGRATION | PAUSE, MIGRATE),
    "migration-finishing": Scenario(
        "migration-paused", MIGRATION, MIGRATE, ("every node has moved", AGENT_DELETED)
    ),
    "migration-removing": Scenario(
        "migration-finishing", MIGRATION, MIGRATE, (r"DELETE \S+/daemonsets/kube-flannel-ds",)
    ),
    "istio-installed": Scenario(None, MESH, ISTIO, prepare_cluster=create_two_nodes),
    "istio-pending": Scenario("istio-installed", CHANGED_MESH, ISTIO, blocked_resource="deployments"),
    "istio-waiting": Scenario("istio-installed", CHANGED_MESH, ISTIO, ("reconfiguring", "/deployments")),
    "istio-rollback": Scenario(
        "istio-installed",
        CHANGED_MESH,
        ISTIO,
        ("going back to", "/deployments"),
        inject_fault=environment.inject_istiod_crash,
    ),
    "k3s-marked": Scenario(None, K3S_MARKED, K3S),
    "k3s-interrupted": Scenario(None, K3S_MARKED, K3S, (r"PATCH \S+/nodes/a1",)),
}

# For a release that predates most features.
SCENARIOS_BY_RELEASE = {
    "21d069b": {
        "installed": Scenario(None, FIRST_FORMAT, **EMPTY),
        "change-waiting": Scenario(
            "installed",
            FIRST_FORMAT | {"cilium_debug": True},
            kill_after=("agents 0/3",),
            inject_fault=environment.inject_debug_agent_stall,
        ),
    }
}
