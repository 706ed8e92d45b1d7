"""A resumed or running change is reconciled with what others have done to the cluster."""

import json

from lab.process import wait_for
from lab.sim.objects import is_agent
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION, MINORS
from tests.lab.support import (
    AGENTS,
    get_agent_config_values,
    kill_run,
    list_agent_tags,
    list_revision_versions,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
    start_deploy,
)
from tests.lab.test_rollback import POLICY, POLICY_PATH, PROBE_TIMEOUT, build_data, install

DEBUG = {"cilium_debug": True}
CANARY = {"cilium_canary": "node2"}


def has_debug_agent(lab, pod):
    return lab.cluster.agent_configs().get(pod["spec"]["nodeName"], {}).get("debug") == "true"


def kill_at(lab, data, text):
    run = start_deploy(lab, data)
    run.wait_for_output(text)
    kill_run(lab, run)


def run_foreign_upgrade(lab):
    flags = ["--version", DEFAULT_VERSION, "--repository", lab.mirror.chart_repository, "--reset-values"]
    assert lab.host().cilium("upgrade", *flags, "--set=cluster.name=kubernetes").returncode == 0


def start_stalled_rollout(lab):
    run_expecting_success(lab)
    lab.cluster.faults.stall(lambda pod, config: is_agent(pod) and config["debug"] == "true")
    run = start_deploy(lab, DEBUG | {"cilium_timeout": 60})
    run.wait_for_output("agents 0/3")
    return run


def test_good_change_is_kept_when_two_nodes_are_powered_off_after_kill(lab):
    lab.cluster.add_nodes(2)
    run_expecting_success(lab)
    kill_at(lab, DEBUG | CANARY, "before any other node is touched")
    for node in ("node4", "node5"):
        lab.cluster.set_node(node, dead=True)
    run_expecting_success(lab, DEBUG | CANARY)
    assert len(list_revision_versions(lab)) == 2


def test_harmful_change_is_rolled_back_when_all_nodes_are_replaced_after_kill(lab):
    run_expecting_success(lab)
    lab.cluster.faults.drop("api", lambda pod, _: has_debug_agent(lab, pod))
    kill_at(lab, DEBUG, "before any other node is touched")
    new_nodes = lab.cluster.add_nodes(3)
    for node in ("node1", "node2", "node3"):
        lab.cluster.delete(f"/api/v1/nodes/{node}")
    for pod in lab.cluster.pods():
        if pod["spec"].get("nodeName") not in new_nodes:
            lab.cluster.delete(
                lab.cluster.path(pod | {"apiVersion": "v1", "kind": "Pod"}), gracePeriodSeconds=0
            )
    wait_for(lambda: set(lab.cluster.agent_configs()) == set(new_nodes))
    assert "API (node" in run_expecting_failure(lab, DEBUG | PROBE_TIMEOUT)
    assert get_agent_config_values(lab, "debug") == {"false"}


def test_policy_of_killed_run_is_verified_after_foreign_helm_upgrade(lab):
    install(lab)
    kill_at(lab, build_data(POLICY), "probing traffic on")
    run_foreign_upgrade(lab)
    assert "pod to pod (" in run_expecting_failure(
        lab, build_data(POLICY) | {"cilium_allow": ["foreign-values"]}
    )
    assert lab.cluster.get(POLICY_PATH) is None


def test_interrupted_rollback_is_listed_and_finished_without_verification(lab):
    run_expecting_success(lab)
    lab.cluster.faults.drop("api", lambda pod, _: has_debug_agent(lab, pod))
    kill_at(lab, DEBUG | PROBE_TIMEOUT, "undoing the change")
    assert "rollback: restore the chart and values of revision 1" in run_dry(lab, DEBUG)
    assert "rolled back" in run_expecting_failure(lab, DEBUG | {"cilium_verify": False})
    assert get_agent_config_values(lab, "debug") == {"false"}


def test_interrupted_rollback_is_finished_before_another_inventory_is_applied(lab):
    run_expecting_success(lab)
    lab.cluster.faults.drop("api", lambda pod, _: has_debug_agent(lab, pod))
    kill_at(lab, DEBUG | PROBE_TIMEOUT, "undoing the change")
    run_expecting_success(lab, {"cilium_mtu": 1400})
    assert get_agent_config_values(lab, "debug") == {"false"}
    assert get_agent_config_values(lab, "mtu") == {"1400"}


def test_canary_that_breaks_during_pause_is_compared_with_first_baseline(lab):
    run_expecting_success(lab)
    run_expecting_success(lab, DEBUG | CANARY | {"cilium_pause": True})
    lab.cluster.faults.drop("api", lambda pod, _: has_debug_agent(lab, pod))
    assert "the change reached 1 of 3 nodes: node2" in run_expecting_failure(lab, DEBUG | PROBE_TIMEOUT)
    assert get_agent_config_values(lab, "debug") == {"false"}


def test_rollout_follows_rollout_restart(lab):
    run = start_stalled_rollout(lab)
    annotations = {"kubectl.kubernetes.io/restartedAt": "2027-01-01T00:00:00Z"}
    lab.cluster.patch(AGENTS, {"spec": {"template": {"metadata": {"annotations": annotations}}}})
    lab.cluster.faults.clear()
    assert run.wait().code == 0
    assert len(list_revision_versions(lab)) == 2
    for pod in lab.cluster.pods("k8s-app=cilium"):
        assert annotations.items() <= pod["metadata"]["annotations"].items()


def test_rollout_stops_at_once_for_foreign_revision_and_names_it(lab):
    run = start_stalled_rollout(lab)
    run_foreign_upgrade(lab)
    result = run.wait(20)
    assert result.code == 1
    assert "wrote revision 3 of the release cilium" in result.output
    assert len(list_revision_versions(lab)) == 3


def test_no_revision_keeps_override_when_pause_ends_with_another_change(lab):
    run_expecting_success(lab)
    run_expecting_success(lab, DEBUG | {"cilium_pause": True})
    run_expecting_success(lab, {"cilium_mtu": 1400})
    assert len(list_revision_versions(lab)) == 3
    for revision in lab.cluster.revisions():
        assert "OnDelete" not in json.dumps([revision["config"], revision["manifest"]])


def test_upgrade_ends_when_allowed_regression_precedes_next_minor_with_host_firewall(lab):
    firewall = {"cilium_extra_values": {"hostFirewall": {"enabled": True}}}
    run_expecting_success(lab, firewall | {"cilium_version": MINORS[1, 17].patch})
    lab.cluster.faults.drop("api", lambda pod, _: ":v1.17" not in pod["spec"]["containers"][0]["image"])
    target = {"cilium_version": MINORS[1, 19].patch, "cilium_allow": ["traffic"]}
    assert "allowed: API (" in run_expecting_success(lab, firewall | target | PROBE_TIMEOUT)
    assert list_agent_tags(lab) == [f"v{MINORS[1, 19].patch}"] * 3
