"""A probe that cannot run has not passed, and a failure counts only if the change can have caused it."""

import pytest

from lab.process import wait_for
from lab.sim.objects import image, is_agent, probe_role
from tests.lab.support import (
    build_config_map,
    get_agent_config_values,
    list_revision_versions,
    run_expecting_failure,
    run_expecting_success,
    start_deploy,
)
from tests.lab.test_resume import CANARY, DEBUG, has_debug_agent
from tests.lab.test_rollback import POLICY, POLICY_PATH, PROBE_TIMEOUT, build_data

QUOTA = "/api/v1/namespaces/kube-system/resourcequotas/none"


def build_system_object(kind, name, spec):
    return {
        "apiVersion": "v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": "kube-system"},
        "spec": spec,
    }


def forbid_probes(lab):
    hard = {"hard": {"count/jobs.batch": "0"}}
    lab.cluster.apply(build_system_object("ResourceQuota", "none", hard))
    lab.cluster.patch(f"{QUOTA}/status", {"status": hard | {"used": hard["hard"]}})


def start_pod(lab, name, node):
    spec = {"nodeName": node, "containers": [{"name": name, "image": name}]}
    metadata = {"name": name, "namespace": "default"}
    lab.cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    wait_for(
        lambda: lab.cluster.get(f"/api/v1/namespaces/default/pods/{name}")["status"]["phase"] == "Running"
    )


def run_with_event(lab, data, text, event):
    run = start_deploy(lab, data)
    run.wait_for_output(text)
    event()
    return run.wait()


def test_change_is_refused_when_quota_admits_no_probe_unless_allowed(lab):
    run_expecting_success(lab)
    forbid_probes(lab)
    assert "[unverified] the probe pods cannot run" in run_expecting_failure(lab, DEBUG | PROBE_TIMEOUT)
    assert len(list_revision_versions(lab)) == 1
    assert "traffic flows\n" not in run_expecting_success(
        lab, DEBUG | PROBE_TIMEOUT | {"cilium_allow": ["unverified"]}
    )


def test_rollout_stops_at_canary_when_quota_fills_and_resumes_when_it_is_gone(lab):
    run_expecting_success(lab)
    result = run_with_event(lab, DEBUG | CANARY | PROBE_TIMEOUT, "reconfiguring", lambda: forbid_probes(lab))
    assert result.code == 1
    assert "[unverified]" in result.output
    assert [node for node, config in lab.cluster.agent_configs().items() if config["debug"] == "true"] == [
        "node2"
    ]
    lab.cluster.delete(QUOTA)
    run_expecting_success(lab, DEBUG)
    assert get_agent_config_values(lab, "debug") == {"true"}


def test_harmful_change_is_rolled_back_under_limit_range(lab):
    run_expecting_success(lab)
    limits = [{"type": "Container", "min": {"cpu": "250m"}, "max": {"memory": "100Mi"}}]
    lab.cluster.apply(build_system_object("LimitRange", "limits", {"limits": limits}))
    lab.cluster.faults.drop("pod", lambda *_: lab.cluster.get(POLICY_PATH))
    output = run_expecting_failure(lab, build_data(POLICY))
    assert "likely cause: a network policy that this change wrote" in output
    assert lab.cluster.get(POLICY_PATH) is None


def test_url_that_fails_once_in_baseline_is_still_verified(lab):
    run_expecting_success(lab)
    data = DEBUG | PROBE_TIMEOUT | {"cilium_verify_urls": [lab.mirror.add("/health", "ok")]}
    lab.mirror.fail_next(1)
    result = run_with_event(lab, data, "reconfiguring", lambda: lab.mirror.fail_next(1000))
    assert result.code == 1
    assert "status 503" in result.output


def test_allowed_probe_is_accepted_and_others_still_count(lab):
    run_expecting_success(lab)
    lab.cluster.faults.drop("dns", lambda pod, _: has_debug_agent(lab, pod))
    data = DEBUG | PROBE_TIMEOUT
    assert 'set cilium_allow=["traffic:dns"]' in run_expecting_failure(
        lab, data | {"cilium_allow": ["traffic:api"]}
    )
    run_expecting_success(lab, data | {"cilium_allow": ["traffic:dns"]})


def test_change_is_kept_when_unrelated_pod_crashes(lab):
    run_expecting_success(lab)
    start_pod(lab, "batch", "node3")
    result = run_with_event(
        lab,
        DEBUG | CANARY | PROBE_TIMEOUT,
        "reconfiguring",
        lambda: lab.cluster.faults.crash(lambda pod, _: image(pod) == "batch"),
    )
    assert result.code == 0, result
    assert "no sign that the change caused it: default/batch" in result.output


@pytest.mark.parametrize(
    "change", [DEBUG | CANARY, {"cilium_manifests": [build_config_map("note")]}], ids=["agents", "object"]
)
def test_change_is_kept_when_two_nodes_die_that_it_has_not_reached(lab, change):
    def power_off_nodes():
        for node in sorted({"node1", "node3", "node4", "node5"} - operator_nodes)[:2]:
            lab.cluster.set_node(node, dead=True)

    lab.cluster.add_nodes(2)
    run_expecting_success(lab, data := {"cilium_timeout": 10})
    operator_nodes = {pod["spec"]["nodeName"] for pod in lab.cluster.pods() if "operator" in image(pod)}
    result = run_with_event(lab, data | change, "before the change", power_off_nodes)
    assert result.code == 0, result


def test_change_is_kept_when_node_joins_whose_agent_always_crashes(lab):
    run_expecting_success(lab)
    lab.cluster.faults.crash(lambda pod, _: is_agent(pod) and pod["spec"]["nodeName"] == "node4")
    result = run_with_event(lab, DEBUG, "before any other node is touched", lambda: lab.cluster.add_nodes(1))
    assert result.code == 0, result
    assert "a node joined during the change" in result.output


def test_canary_is_schedulable_and_has_application_pods(lab):
    lab.cluster.add_nodes(1)
    run_expecting_success(lab)
    for name, node in [("a", "node2"), ("b", "node4"), ("c", "node4")]:
        start_pod(lab, name, node)
    lab.cluster.patch("/api/v1/nodes/node2", {"spec": {"unschedulable": True}})
    assert "rollout: node4 first" in run_expecting_success(lab, DEBUG, "--dry")


def test_probe_pod_uses_image_of_its_nodes_agent(lab):
    run_expecting_success(lab, {"cilium_version": "1.19.4"})

    def lacks_image(pod, _):
        agents = {agent["spec"].get("nodeName"): image(agent) for agent in lab.cluster.pods("k8s-app=cilium")}
        return probe_role(pod) and image(pod) != agents.get(pod["spec"]["nodeName"])

    lab.cluster.faults.image_pull(lacks_image)
    run_expecting_success(lab, {"cilium_version": "1.19.5", "cilium_timeout": 10})
