"""What a released version left in a cluster is resumed. tests/released/ has the fixtures and their capture.

These tests specify outcomes in the cluster. They read no message and import nothing of the product.
"""

import contextlib
import json
from datetime import UTC, datetime

import pytest

from lab import istio, upstream
from lab import node as nodes
from lab.process import wait_for
from tests.lab.support import (
    AGENTS,
    SECRETS,
    SHORT_TIMEOUT,
    get_agent_config_values,
    get_cilium_objects,
    get_pod_uids,
    list_agent_tags,
    list_revision_versions,
)
from tests.lab.test_pruning import MAPS, WEB
from tests.released import environment as faults
from tests.released.environment import CILIUM, MIGRATION_LABEL, Environment
from tests.released.storage import FIXTURES_DIRECTORY, load_fixture

pytestmark = pytest.mark.skipif(
    bool(upstream.CLI or upstream.CHARTS or istio.CHARTS), reason="the fixtures hold the stand-in charts"
)
needs_namespaces = pytest.mark.skipif(not nodes.available(), reason="needs user and network namespaces")

FIRST_RELEASE, SECOND_RELEASE = "21d069b", "f239050"
DAEMON_SETS = "/apis/apps/v1/namespaces/kube-system/daemonsets"
SYSTEM_MAPS = "/api/v1/namespaces/kube-system/configmaps"
NO_PAUSE = {"cilium_pause": False}
# A failing probe counts as a regression once it has lasted `cilium_timeout`.
PROBE_TIMEOUT = {"cilium_timeout": 10}


class RestoredCluster(Environment):
    def run_deploy(self, data=None, deploy=None):
        """Returns the exit code. `data` overrides the host data of the run that left the fixture."""
        options = self.get_run_options(self.data | SHORT_TIMEOUT | (data or {}))
        result = self.lab.run(deploy or self.deploy, "-y", **options)
        assert "Traceback" not in result.output
        return result.code

    def assert_no_writes(self, data=None, deploy=None, exit_code=0):
        mark = self.lab.cluster.mark()
        assert self.run_deploy(data, deploy) == exit_code
        assert self.lab.cluster.writes(since=mark) == []


@pytest.fixture
def restore(lab):
    with contextlib.ExitStack() as exit_stack:

        def restore_fixture(name, inject_fault=faults.inject_no_fault, release=SECOND_RELEASE):
            fixture = load_fixture(release, name)
            restored = RestoredCluster(lab, exit_stack, fixture.deploy, fixture.data, fixture.node_hosts)
            if fixture.deploy == faults.K3S:
                # A fixture holds no files of a k3s host. These have no labels, so only the Node records any.
                assert restored.run_deploy({"k3s_agent_config": {}}) == 0
            age = datetime.now(UTC) - datetime.fromisoformat(fixture.snapshot.captured_at)
            restored.restore_cluster(fixture, inject_fault, age)
            return restored

        yield restore_fixture


def get_original_data():
    """The host data of `installed`, with a value for each key that its changes override."""
    return load_fixture(SECOND_RELEASE, "installed").data | NO_PAUSE | {"cilium_debug": None}


def get_config_maps(lab):
    return {item["metadata"]["name"]: item["data"] for item in lab.cluster.items(MAPS)}


def get_node(lab, name):
    return lab.cluster.get(f"/api/v1/nodes/{name}")


def assert_no_change_in_progress(lab):
    assert lab.cluster.get(f"{SECRETS}/pyinfra-cilium-journal") is None
    assert "pyinfra-cilium" not in str(lab.cluster.items("/apis/coordination.k8s.io/v1/leases"))
    assert {item["spec"]["updateStrategy"]["type"] for item in lab.cluster.items(DAEMON_SETS)} == {
        "RollingUpdate"
    }
    release = lab.cluster.release()
    assert release["info"]["status"] == "deployed"
    assert "OnDelete" not in release["manifest"] + json.dumps(release["config"])
    assert len(lab.cluster.agent_configs()) == len(lab.cluster.items("/api/v1/nodes"))


def assert_original_state(lab):
    assert get_agent_config_values(lab, "debug") == {"false"}
    assert get_config_maps(lab) == {"kept": {"a": "1", "b": "1"}, "pruned": {"a": "1"}}
    assert set(get_cilium_objects(lab, "ciliumloadbalancerippools")) == {"01-lb-pool"}
    assert_no_change_in_progress(lab)


def assert_changed_state(lab):
    assert get_agent_config_values(lab, "debug") == {"true"}
    assert get_config_maps(lab) == {"added": {"a": "1"}, "kept": {"a": "2"}}
    assert_no_change_in_progress(lab)


# A finished install


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE])
def test_installed_cluster_keeps_its_pods_and_is_pruned(lab, restore, release):
    restored = restore("installed", release=release)
    pod_uids = get_pod_uids(lab)
    assert restored.run_deploy() == 0
    assert get_pod_uids(lab) == pod_uids
    restored.assert_no_writes()

    assert restored.run_deploy({"cilium_manifests": [], "cilium_bgp_lb_cidr": False}) == 0
    assert (get_config_maps(lab), get_cilium_objects(lab, "ciliumloadbalancerippools")) == ({}, {})
    assert "rack" not in get_node(lab, "node2")["metadata"]["labels"]
    assert "rack" not in lab.cluster.get(WEB)["metadata"]["annotations"]


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE])
def test_installed_revision_is_restored_when_the_next_change_crashes(lab, restore, release):
    restored = restore("installed", faults.inject_debug_agent_crash, release)
    assert restored.run_deploy({"cilium_debug": True}) == 1
    assert len(list_revision_versions(lab)) == 3
    assert_original_state(lab)


def test_first_release_digests_of_secret_content_are_replaced(lab, restore):
    def get_digests():
        secrets = (lab.cluster.get(f"{SECRETS}/{name}") for name in ("cilium-peer-auth", "cilium-ipsec-keys"))
        return {secret["metadata"]["annotations"]["pyinfra-cilium/digest"] for secret in secrets}

    restored = restore("installed", release=FIRST_RELEASE)
    guessable_digests = get_digests()
    assert restored.run_deploy() == 0
    assert get_digests().isdisjoint(guessable_digests)


def test_recorded_cluster_name_rejects_another_inventory(restore):
    restore("installed").assert_no_writes({"cilium_cluster": "staging", "cilium_debug": True}, exit_code=1)


def test_old_saved_plan_allows_no_change_and_rejects_an_unverified_apply(restore):
    restored = restore("installed")
    plan = {"cilium_plan": FIXTURES_DIRECTORY / SECOND_RELEASE / "plan.json"}
    restored.assert_no_writes(plan)
    planned_data = load_fixture(SECOND_RELEASE, "change-journaled").data
    restored.assert_no_writes(planned_data | plan | {"cilium_verify": False}, exit_code=1)


@needs_namespaces
def test_restart_annotations_are_kept_so_that_no_pod_restarts(lab, restore):
    restored = restore("restarted")
    pod_uids = get_pod_uids(lab)
    assert "pyinfra-cilium/restarted-at-revision" in str(lab.cluster.get(AGENTS)["spec"])
    assert restored.run_deploy() == 0
    assert get_pod_uids(lab) == pod_uids


# An interrupted install or change


@pytest.mark.parametrize("name", ["install-pending", "install-verifying"])
def test_interrupted_install_is_completed(lab, restore, name):
    restored = restore(name)
    assert restored.run_deploy() == 0
    assert_original_state(lab)
    restored.assert_no_writes()


def test_interrupted_install_fails_when_its_pending_probes_fail(lab, restore):
    restored = restore("install-verifying", lambda cluster: cluster.faults.drop("pod", lambda *_: True))
    assert restored.run_deploy(PROBE_TIMEOUT) == 1
    assert len(lab.cluster.agent_configs()) == 3


@pytest.mark.parametrize(
    "name",
    [
        "change-journaled",
        "change-pending",
        "change-canary",
        "change-paused",
        "change-objects",
        "change-verifying",
        "change-unverified",
        "rolled-back",
    ],
)
def test_change_is_completed_when_it_is_healthy(lab, restore, name):
    restored = restore(name)
    assert restored.run_deploy(NO_PAUSE) == 0
    assert_changed_state(lab)
    restored.assert_no_writes(NO_PAUSE)


@pytest.mark.parametrize(
    ("release", "name", "inject_fault"),
    [
        (FIRST_RELEASE, "change-waiting", faults.inject_debug_agent_crash),
        (SECOND_RELEASE, "change-pending", faults.inject_debug_agent_crash),
        (SECOND_RELEASE, "change-canary", faults.inject_debug_agent_crash),
        (SECOND_RELEASE, "change-unverified", faults.inject_debug_agent_crash),
        (SECOND_RELEASE, "change-canary", faults.inject_debug_probe_failure),
        (SECOND_RELEASE, "change-paused", faults.inject_debug_agent_crash),
        (SECOND_RELEASE, "change-paused", faults.inject_debug_canary_probe_failure),
        (SECOND_RELEASE, "change-objects", faults.inject_added_object_probe_failure),
        (SECOND_RELEASE, "change-verifying", faults.inject_added_object_probe_failure),
    ],
)
def test_change_is_rolled_back_when_it_is_harmful(lab, restore, release, name, inject_fault):
    assert restore(name, inject_fault, release).run_deploy(NO_PAUSE | PROBE_TIMEOUT) == 1
    assert_original_state(lab)


@pytest.mark.parametrize("name", ["rollback-pending", "rollback-agents", "undo-started", "undo-agents"])
def test_interrupted_rollback_is_completed_even_when_the_fault_is_gone(lab, restore, name):
    restored = restore(name)
    assert restored.run_deploy() == 1
    assert_original_state(lab)
    assert restored.run_deploy(get_original_data()) == 0
    assert_original_state(lab)


def test_pause_holds_and_then_the_original_inventory_reverts_the_canary(lab, restore):
    restored = restore("change-paused")
    restored.assert_no_writes()
    debug_by_node = {node: config["debug"] for node, config in lab.cluster.agent_configs().items()}
    assert debug_by_node == {"node1": "false", "node2": "true", "node3": "false"}
    assert restored.run_deploy(get_original_data()) == 0
    assert_original_state(lab)


@needs_namespaces
def test_firewall_change_is_completed_and_its_watchdog_pods_are_deleted(lab, restore):
    restored = restore("firewall-armed")
    watchdog_uids = lab.cluster.pod_uids("pyinfra-cilium/purpose=lifeline")
    assert len(watchdog_uids) == 2
    assert restored.run_deploy() == 0
    wait_for(lambda: watchdog_uids.isdisjoint(lab.cluster.pod_uids()))
    assert "lifeline" not in str(lab.cluster.items("/apis/batch/v1/jobs"))
    assert_no_change_in_progress(lab)


@pytest.mark.parametrize("name", ["upgrade-preflight", "upgrade-intermediate", "upgrade-paused"])
def test_interrupted_upgrade_reaches_its_target_through_each_minor(lab, restore, name):
    restored = restore(name)
    assert restored.run_deploy(NO_PAUSE) == 0
    assert list_agent_tags(lab) == ["v1.19.5"] * 2
    assert list(dict.fromkeys(version[:4] for version in list_revision_versions(lab))) == [
        "1.17",
        "1.18",
        "1.19",
    ]
    assert "pre-flight" not in str([item["metadata"]["name"] for item in lab.cluster.items(DAEMON_SETS)])
    assert_no_change_in_progress(lab)


def test_interrupted_upgrade_returns_to_its_first_version_when_the_canary_crashes(lab, restore):
    def inject_crash(cluster):
        cluster.faults.crash(lambda pod, _: "/cilium:v1.18" in pod["spec"]["containers"][0]["image"])

    assert restore("upgrade-intermediate", inject_crash).run_deploy() == 1
    assert list_agent_tags(lab) == ["v1.17.17"] * 2
    assert_no_change_in_progress(lab)


def test_interrupted_uninstall_is_completed(lab, restore):
    assert restore("uninstall-started").run_deploy() == 0
    assert (lab.cluster.release(), lab.cluster.config(), get_pod_uids(lab)) == (None, {}, set())
    assert get_cilium_objects(lab, "ciliumloadbalancerippools") == {}


# kube-proxy's removal


def is_kube_proxy_disabled_in_kubeadm(lab):
    return (
        "disabled: true" in lab.cluster.get(f"{SYSTEM_MAPS}/kubeadm-config")["data"]["ClusterConfiguration"]
    )


@needs_namespaces
@pytest.mark.parametrize("name", ["kube-proxy-deleted", "kube-proxy-canary"])
def test_interrupted_kube_proxy_removal_is_completed(lab, restore, name):
    restored = restore(name)
    assert restored.run_deploy() == 0
    assert lab.cluster.get(f"{DAEMON_SETS}/kube-proxy") is None
    assert [host["links"] for host in restored.read_node_hosts().values()] == [[], []]
    assert is_kube_proxy_disabled_in_kubeadm(lab)
    assert_no_change_in_progress(lab)


@needs_namespaces
@pytest.mark.parametrize(
    ("name", "inject_fault"),
    [("kube-proxy-canary", faults.inject_kube_proxy_dependency), ("kube-proxy-undo", faults.inject_no_fault)],
)
def test_kube_proxy_is_restored_when_its_removal_is_harmful(lab, restore, name, inject_fault):
    assert restore(name, inject_fault).run_deploy(PROBE_TIMEOUT) == 1
    wait_for(lambda: len(lab.cluster.pods("k8s-app=kube-proxy")) == 2)
    assert not is_kube_proxy_disabled_in_kubeadm(lab)
    assert_no_change_in_progress(lab)


# The migration from flannel


def get_workload_addresses(lab):
    return [pod["status"].get("podIP") for pod in lab.cluster.pods("app=shop")]


def get_cordoned_nodes(lab):
    return {
        n["metadata"]["name"] for n in lab.cluster.items("/api/v1/nodes") if n["spec"].get("unschedulable")
    }


@needs_namespaces
@pytest.mark.parametrize("phase", ["started", "draining", "switched", "paused", "finishing", "removing"])
def test_interrupted_migration_is_completed(lab, restore, phase):
    restored = restore(f"migration-{phase}")
    assert restored.run_deploy(NO_PAUSE) == 0
    assert get_workload_addresses(lab) == ["10.245.0.1"]
    assert get_agent_config_values(lab, "enable-policy") == {"default"}
    assert lab.cluster.get(f"{DAEMON_SETS}/kube-flannel-ds") is None
    assert (
        list(restored.read_node_hosts().values()) == [{"links": [], "cni_files": ["05-cilium.conflist"]}] * 2
    )
    # node1 was cordoned before the migration.
    assert get_cordoned_nodes(lab) == {"node1"}
    for metadata in (get_node(lab, name)["metadata"] for name in ("node1", "node2")):
        assert MIGRATION_LABEL not in metadata["labels"]
        assert "pyinfra-cilium" not in str(metadata.get("annotations"))
    assert lab.cluster.get(f"{SYSTEM_MAPS}/pyinfra-cilium-migration") is None
    assert get_cilium_objects(lab, "ciliumnodeconfigs") == {}
    assert_no_change_in_progress(lab)
    restored.assert_no_writes(NO_PAUSE, CILIUM)


@needs_namespaces
@pytest.mark.parametrize(
    ("phase", "inject_fault"),
    [("switched", faults.inject_migrated_node_probe_failure), ("returning", faults.inject_no_fault)],
)
def test_migrating_node_returns_to_flannel_when_it_fails_on_cilium(lab, restore, phase, inject_fault):
    restored = restore(f"migration-{phase}", inject_fault)
    assert restored.run_deploy(PROBE_TIMEOUT) == 1
    assert MIGRATION_LABEL not in get_node(lab, "node2")["metadata"]["labels"]
    assert restored.read_node_hosts()["node2"]["cni_files"] == ["10-flannel.conflist"]
    assert get_cordoned_nodes(lab) == {"node1"}
    wait_for(lambda: get_workload_addresses(lab) == ["10.244.0.1"])


@needs_namespaces
def test_paused_migration_holds_and_blocks_the_cilium_deploy(restore):
    restored = restore("migration-paused")
    restored.assert_no_writes()
    restored.assert_no_writes(NO_PAUSE, CILIUM, exit_code=1)


# Istio and k3s


def assert_istiod_is_deployed(lab, *, is_changed):
    assert lab.cluster.release("istiod", "istio-system")["info"]["status"] == "deployed"
    lab.cluster.wait_for_rollout()
    istiod_pods = lab.cluster.items("/api/v1/namespaces/istio-system/pods")
    assert {"CHANGED" in str(pod["spec"]) for pod in istiod_pods} == {is_changed}
    assert "pyinfra-cilium" not in str(lab.cluster.items("/apis/coordination.k8s.io/v1/leases"))


def test_installed_istio_needs_no_write(restore):
    restore("istio-installed").assert_no_writes()


@pytest.mark.parametrize("name", ["istio-pending", "istio-waiting"])
def test_interrupted_istio_change_is_completed(lab, restore, name):
    restored = restore(name)
    assert restored.run_deploy() == 0
    assert_istiod_is_deployed(lab, is_changed=True)
    restored.assert_no_writes()


@pytest.mark.parametrize("name", ["istio-pending", "istio-waiting", "istio-rollback"])
def test_interrupted_istio_change_is_rolled_back_when_istiod_crashes(lab, restore, name):
    assert restore(name, faults.inject_istiod_crash).run_deploy() == 1
    assert_istiod_is_deployed(lab, is_changed=False)


@pytest.mark.sandbox
@pytest.mark.parametrize("name", ["k3s-marked", "k3s-interrupted"])
def test_recorded_k3s_labels_and_taints_are_removed_when_the_inventory_drops_them(lab, restore, name):
    restored = restore(name)
    assert restored.run_deploy({"k3s_agent_config": {"node-label": ["zone=b"]}}) == 0
    node = get_node(lab, "a1")
    assert [node["metadata"]["labels"].get(key) for key in ("zone", "tier")] == ["b", None]
    assert not node["spec"].get("taints")
    assert "pyinfra-cilium" not in str(lab.cluster.items("/apis/coordination.k8s.io/v1/leases"))
