"""A change goes to one node, and then to the rest in waves."""

import json
import random
import signal

import pytest

from lab.process import wait_for
from lab.sim.objects import image, is_agent, probe_role
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION, MINORS
from tests.lab.support import (
    AGENTS,
    BGP,
    assert_no_changes,
    assert_rejected,
    build_config_map,
    get_agent_config_values,
    get_problem_ids,
    kill_run,
    list_agent_tags,
    list_revision_versions,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
    run_without_writes,
    start_deploy,
)

DEBUG = {"cilium_debug": True}
PROBED = {"cilium_verify": True, "cilium_timeout": 4}
PAUSE = {"cilium_pause": True}
STATUS = {"deploy": "deploys/status.py"}


class PodStartRecorder:
    """Records each pod that starts from now on, and which agents were down at that moment."""

    def __init__(self, lab, seconds=0.0):
        self.pods, self.down = {}, []
        known, nodes = lab.cluster.pod_uids(), set(lab.cluster.agent_configs())

        def note(pod, _):
            uid = pod["metadata"]["uid"]
            if uid not in known and uid not in self.pods:
                self.pods[uid] = pod
                self.down.append(nodes - set(lab.cluster.agent_configs()))
            return is_agent(pod)

        lab.cluster.faults.start_delay(seconds, note)

    @property
    def agents(self):
        return [pod["spec"]["nodeName"] for pod in self.pods.values() if is_agent(pod)]


def has_debug_enabled(pod, config):
    return config.get("debug") == "true"


def list_debug_nodes(lab):
    return sorted(node for node, config in lab.cluster.agent_configs().items() if config["debug"] == "true")


def assert_strategy_restored(lab):
    """Neither the cluster nor Helm's record shows that the DaemonSets were held."""
    for path in (AGENTS, f"{AGENTS}-envoy"):
        assert lab.cluster.get(path)["spec"]["updateStrategy"]["type"] == "RollingUpdate"
    release = lab.cluster.release()
    assert "OnDelete" not in json.dumps([release["config"], release["manifest"]])


def test_waves_double_up_to_the_limit_and_no_pod_restarts_twice(lab):
    lab.cluster.add_nodes(14)
    [other_kernel] = lab.cluster.add_nodes(1, kernel="6.1.0")
    [other_zone] = lab.cluster.add_nodes(1, labels={"topology.kubernetes.io/zone": "b"})
    run_expecting_success(lab)
    starts = PodStartRecorder(lab, 1)
    data = DEBUG | {"cilium_max_unavailable": "25%", "cilium_canary": "node7"}
    output = run_expecting_success(lab, data)
    assert "restarts: cilium (19 pods)" in output
    assert "rollout: node7 first, then 5 waves of up to 5 nodes" in output
    assert "wave 2 of 6: agents 1/19" in output
    assert " s left" in output
    assert (starts.agents[0], set(starts.agents[1:3])) == ("node7", {other_kernel, other_zone})
    assert (len(starts.agents), max(map(len, starts.down))) == (19, 5)
    assert (len(list_debug_nodes(lab)), len(list_revision_versions(lab))) == (19, 2)
    assert_strategy_restored(lab)
    assert_no_changes(lab, data)


@pytest.mark.parametrize("harm", ["crash", "traffic"])
def test_harmful_change_reaches_only_least_loaded_worker(lab, harm):
    run_expecting_success(lab)
    for number, node in enumerate(["node2", "node2", "node3"]):
        spec = {"nodeName": node, "containers": [{"name": "shop", "image": "shop"}]}
        metadata = {"name": f"shop-{number}", "namespace": "default"}
        lab.cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    starts = PodStartRecorder(lab)
    if harm == "crash":
        lab.cluster.faults.crash(lambda pod, config: is_agent(pod) and has_debug_enabled(pod, config))
    else:
        lab.cluster.faults.drop("service", lambda pod, _: pod["spec"]["nodeName"] in list_debug_nodes(lab))
    output = run_expecting_failure(lab, PROBED | DEBUG)
    assert "the change reached 1 of 3 nodes: node3" in output
    assert "traffic flows again" in output
    assert (starts.agents, get_agent_config_values(lab, "debug")) == (["node3", "node3"], {"false"})
    assert_strategy_restored(lab)


def start_pods_that_debug_cuts_off(lab):
    """The probes never reach `closed`. They reach `shop` until its node has the change."""
    for name in ("shop", "closed"):
        container = {"name": name, "image": name, "ports": [{"containerPort": 8080}]}
        spec = {"nodeName": "node2", "containers": [container]}
        metadata = {"name": name, "namespace": "default"}
        lab.cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        lab.cluster.patch(
            f"/api/v1/namespaces/default/pods/{name}/status", {"status": {"podIP": "127.0.0.3"}}
        )
    lab.cluster.faults.drop("default/closed", probe_role)
    lab.cluster.faults.drop("default/shop", lambda *_: "node2" in list_debug_nodes(lab))


def test_running_pod_probe_is_skipped_when_enforcement_is_enabled(lab):
    run_expecting_success(lab, {"cilium_extra_values": {"policyEnforcementMode": "never"}})
    start_pods_that_debug_cuts_off(lab)
    run_expecting_success(lab, PROBED | DEBUG | {"cilium_canary": "node2", "cilium_extra_values": {}})
    assert get_agent_config_values(lab, "debug") == {"true"}


def test_rollout_stops_at_canary_when_running_pod_becomes_unreachable(lab):
    run_expecting_success(lab)
    start_pods_that_debug_cuts_off(lab)
    output = run_expecting_failure(lab, PROBED | DEBUG | {"cilium_canary": "node2"})
    assert "running pod (default/shop): it no longer takes a connection" in output
    assert "default/closed" not in output
    assert "the change reached 1 of 3 nodes: node2" in output
    assert get_agent_config_values(lab, "debug") == {"false"}


def test_rollout_stops_when_only_another_kernel_regresses(lab):
    lab.cluster.add_nodes(16)
    [old] = lab.cluster.add_nodes(1, kernel="5.15.0")
    run_expecting_success(lab)
    starts = PodStartRecorder(lab)
    lab.cluster.faults.drop(
        "api", lambda pod, _: pod["spec"]["nodeName"] == old and old in list_debug_nodes(lab)
    )
    assert f"API ({old})" in run_expecting_failure(
        lab, PROBED | DEBUG | {"cilium_max_unavailable": 10, "cilium_canary": "node2"}
    )
    # These agents start at once, so the window slides as far as it may while a probe runs. If the other node
    # of the second wave is probed first, that is two proven nodes and twice a window of three.
    assert len(set(starts.agents)) <= 8
    assert get_agent_config_values(lab, "debug") == {"false"}


def test_rollout_fails_when_canary_becomes_unreachable(lab):
    run_expecting_success(lab)
    starts = PodStartRecorder(lab)
    lab.cluster.faults.stall(lambda pod, config: is_agent(pod) and has_debug_enabled(pod, config))
    run = start_deploy(lab, DEBUG | {"cilium_canary": "node2"})
    wait_for(lambda: starts.agents)
    lab.cluster.set_node("node2", dead=True)
    result = run.wait()
    assert result.code != 0
    assert "no longer hears the kubelet of node2" in result.output
    assert set(starts.agents) == {"node2"}


def test_upgrade_updates_operator_first_and_envoy_with_agent(lab):
    run_expecting_success(lab, {"cilium_version": "1.19.4"})
    starts = PodStartRecorder(lab, 0.3)
    run_expecting_success(
        lab, {"cilium_version": "1.19.5", "cilium_canary": "kubernetes.io/hostname in (node3)"}
    )
    order = [
        (image(pod).partition(":")[0].rpartition("/")[2], pod["spec"]["nodeName"])
        for pod in starts.pods.values()
        if not probe_role(pod)
    ]
    assert [name for name, _ in order[:2]] == ["operator-generic"] * 2
    assert {("cilium", "node3")} <= set(order[2:4]) and {node for _, node in order[2:4]} == {"node3"}


def test_speakers_of_one_router_are_not_updated_together(lab):
    lab.cluster.add_nodes(2, labels={"bgp": "yes"})
    peers = [{"name": "tor", "peerAddress": "192.0.2.1", "peerASN": 64512}]
    instance = {"name": "main", "localASN": 64513, "peers": peers}
    spec = {"nodeSelector": {"matchLabels": {"bgp": "yes"}}, "bgpInstances": [instance]}
    data = {"cilium_bgp_cluster_configs": [{"name": "edge", "spec": spec}], "cilium_bgp_wait": True}
    run_expecting_success(lab, data)
    starts = PodStartRecorder(lab, 1)
    run_expecting_success(lab, data | DEBUG | {"cilium_canary": False, "cilium_max_unavailable": "100%"})
    assert max(map(len, starts.down)) == 4
    assert not any({"node4", "node5"} <= down for down in starts.down)


def test_incompatible_change_updates_all_nodes_at_once(lab):
    run_expecting_success(lab, BGP)
    starts = PodStartRecorder(lab, 1.5)
    data = BGP | {
        "cilium_extra_values": {"tunnelProtocol": "geneve"},
        "cilium_allow": ["interruption", "module"],
    }
    assert get_problem_ids(assert_rejected(lab, data | PAUSE)) == {"canary"}
    assert "rollout: all nodes at once" in run_expecting_success(lab, data)
    assert max(map(len, starts.down)) == 3


def test_the_users_own_strategy_is_respected(lab):
    lab.cluster.add_nodes(3)
    one_by_one = {"cilium_extra_values": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 1}}}}
    run_expecting_success(lab, one_by_one)
    assert "then 5 waves of up to 1 node" in run_expecting_success(lab, one_by_one | DEBUG)
    assert lab.cluster.release()["config"]["updateStrategy"] == {"rollingUpdate": {"maxUnavailable": 1}}

    requires_manual_restart = {"cilium_extra_values": {"updateStrategy": {"type": "OnDelete"}}}
    assert "no agent gets this change until you delete its pod" in run_expecting_success(
        lab, requires_manual_restart
    )
    assert "has 6 pods with earlier settings" in assert_no_changes(lab, requires_manual_restart)
    assert (
        get_agent_config_values(lab, "debug"),
        lab.cluster.get(AGENTS)["spec"]["updateStrategy"]["type"],
    ) == (
        {"true"},
        "OnDelete",
    )
    assert "0 up to date" in run_expecting_failure(lab, requires_manual_restart, **STATUS)


def test_pause_is_reported_and_next_run_resumes(lab):
    run_expecting_success(lab)
    data = PROBED | DEBUG | {"cilium_manifests": [build_config_map("later")]}
    starts = PodStartRecorder(lab)
    assert "paused: only node2 has the change" in run_expecting_success(
        lab, data | PAUSE | {"cilium_canary": "node2"}
    )
    assert (list_debug_nodes(lab), lab.cluster.get("/api/v1/namespaces/default/configmaps/later")) == (
        ["node2"],
        None,
    )
    told = f"revision 2 (Cilium {DEFAULT_VERSION}) has been paused on node2 since 20"
    again = run_without_writes(run_expecting_success, lab, data | PAUSE)
    assert told in again and "(3 nodes): paused" in again
    going_on = run_dry(lab, data)
    assert told in going_on and "restarts: cilium (2 pods)\n" in going_on
    status = run_expecting_failure(lab, data, **STATUS)
    assert (told in status, "unhealthy" in status) == (True, False)
    assert "traffic flows\n" in run_expecting_success(lab, data)
    assert (sorted(starts.agents), len(list_revision_versions(lab))) == (["node1", "node2", "node3"], 2)
    assert any(map(probe_role, starts.pods.values()))
    assert_strategy_restored(lab)
    assert "paused" not in assert_no_changes(lab, data)


def test_original_inventory_reverts_paused_upgrade(lab):
    old = {"cilium_version": MINORS[1, 18].patch}
    run_expecting_success(lab, old)
    starts = PodStartRecorder(lab)
    run_expecting_success(lab, PAUSE | {"cilium_version": "1.19.5"})
    assert list_agent_tags(lab) == [f"v{MINORS[1, 18].patch}", f"v{MINORS[1, 18].patch}", "v1.19.5"]
    assert "restarts: cilium (1 pod), cilium-envoy (1 pod), cilium-operator" in run_expecting_success(
        lab, old
    )
    assert (list_agent_tags(lab), len(set(starts.agents))) == ([f"v{MINORS[1, 18].patch}"] * 3, 1)
    assert_strategy_restored(lab)
    assert_no_changes(lab, old)


@pytest.mark.parametrize("seed", range(2))
def test_a_run_killed_in_any_wave_converges(lab, seed):
    rng = random.Random(seed)
    lab.cluster.add_nodes(6)
    run_expecting_success(lab)
    starts = PodStartRecorder(lab, 0.3)
    for count in sorted(rng.sample(range(1, 10), 3)):
        run = start_deploy(lab, DEBUG)
        wait_for(lambda: len(starts.agents) >= count or not run.running, 60, 0.002)  # noqa: B023
        kill_run(lab, run, signal.SIGKILL)
    run_expecting_success(lab, DEBUG)
    assert (len(starts.agents), len(list_debug_nodes(lab)), len(list_revision_versions(lab))) == (9, 9, 2)
    assert max(map(len, starts.down)) <= 2
    assert_strategy_restored(lab)


def test_a_canary_that_is_no_node_is_refused(lab):
    run_expecting_success(lab)
    assert "matches no node; there are node1, node2, node3" in assert_rejected(
        lab, DEBUG | {"cilium_canary": "nod2"}
    )
    assert "neither a node nor a label selector" in assert_rejected(lab, DEBUG | {"cilium_canary": "a b=("})
