"""The probes, and the undo of a change that breaks traffic. Packets are simulated here; see tests/e2e."""

import json
import signal
import socket

import pytest

from lab.process import wait_for
from lab.sim.objects import is_agent, probe_role
from tests.lab.support import (
    BGP,
    SECRETS,
    assert_no_changes,
    assert_rejected,
    build_config_map,
    get_agent_config_values,
    get_cilium_objects,
    get_problem_ids,
    kill_run,
    list_revision_versions,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
    start_deploy,
)

# The time to settle follows the timeout.
ON = {"cilium_verify": True, "cilium_timeout": 4}
DEBUG = {"cilium_debug": True}
JOURNAL = f"{SECRETS}/pyinfra-cilium-journal"
JOBS = "/apis/batch/v1/namespaces/kube-system/jobs"
MAPS = "/api/v1/namespaces/default/configmaps"
VERIFY = {"deploy": "deploys/verify.py"}


def has_debug_enabled(pod, config):
    return config.get("debug") == "true"


def match_node(name):
    return lambda pod, _: pod["spec"]["nodeName"] == name


def get_first_node(lab):
    return lab.cluster.items("/api/v1/nodes")[0]["metadata"]["name"]


def start_shop(lab):
    spec = {"nodeName": get_first_node(lab), "containers": [{"name": "shop", "image": "shop"}]}
    metadata = {"name": "shop", "namespace": "default"}
    lab.cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    wait_for(lambda: lab.cluster.get("/api/v1/namespaces/default/pods/shop")["status"]["phase"] == "Running")


def assert_no_probe_resources(lab):
    assert lab.cluster.get(JOURNAL) is None
    wait_for(lambda: not lab.cluster.pods("pyinfra-cilium/purpose") and not lab.cluster.items(JOBS))


def test_regression_rolls_back_release_and_objects(lab):
    before = BGP | {
        "cilium_manifests": [build_config_map("kept", a="1", b="2"), build_config_map("pruned", a="1")]
    }
    run_expecting_success(lab, before)
    lab.cluster.faults.drop("dns", has_debug_enabled)
    after = (
        BGP | DEBUG | {"cilium_manifests": [build_config_map("kept", a="9"), build_config_map("new", a="1")]}
    )
    output = run_expecting_failure(lab, ON | after | {"cilium_bgp_lb_cidr": "203.0.113.0/24"})
    assert "DNS (node" in output
    assert "likely cause: a setting" in output
    assert "traffic flows again" in output
    assert get_agent_config_values(lab, "debug") == {"false"}
    assert lab.cluster.get(f"{MAPS}/new") is None
    assert_no_probe_resources(lab)
    assert_no_changes(lab, ON | before)
    # The restored objects are as much ours as before, so a field or an object that leaves is deleted.
    run_expecting_success(lab, BGP | {"cilium_manifests": [build_config_map("kept", a="1")]})
    assert (lab.cluster.get(f"{MAPS}/kept")["data"], lab.cluster.get(f"{MAPS}/pruned")) == ({"a": "1"}, None)


@pytest.mark.parametrize(
    ("harm", "sign"),
    [
        (
            lambda faults: faults.start_delay(99, lambda p, c: probe_role(p) and has_debug_enabled(p, c)),
            "new pod (",
        ),
        (lambda faults: faults.degraded("datapath", has_debug_enabled), "datapath is degraded: it failed"),
        (
            lambda faults: faults.stall(lambda p, _: p["metadata"]["name"] == "shop"),
            "no longer Ready: default/shop",
        ),
    ],
    ids=["new pod", "module", "workload"],
)
def test_pod_start_module_or_workload_failure_is_regression(lab, harm, sign):
    run_expecting_success(lab)
    start_shop(lab)
    run = start_deploy(lab, ON | DEBUG | {"cilium_timeout": 3})
    run.wait_for_output("reconfiguring")
    harm(lab.cluster.faults)
    run.wait_for_output("undoing the change")
    lab.cluster.faults.clear()
    result = run.wait()
    assert result.code != 0
    assert sign in result.output
    assert get_agent_config_values(lab, "debug") == {"false"}


def test_verifier_ignores_preexisting_and_transient_failures(lab):
    run_expecting_success(lab)
    lab.cluster.faults.drop("api", match_node(get_first_node(lab)))
    lab.cluster.faults.degraded("envoy")
    rounds = set()

    def in_the_first_round(pod, config):
        if has_debug_enabled(pod, config):
            rounds.add(pod["metadata"]["ownerReferences"][0]["uid"])
        return len(rounds) == 1

    lab.cluster.faults.drop("pod", in_the_first_round)
    output = run_expecting_success(lab, ON | DEBUG)
    assert f"not judged, as it fails before the change: API ({get_first_node(lab)})" in output
    # The canary needs two rounds, and the whole cluster one.
    assert (len(rounds), get_agent_config_values(lab, "debug")) == (3, {"true"})
    assert_no_probe_resources(lab)


def test_alternating_failures_are_regression(lab):
    run_expecting_success(lab)
    rounds = []

    def in_every_other_round(turn):
        def when(pod, config):
            owner = pod["metadata"]["ownerReferences"][0]["uid"]
            if owner not in rounds:
                rounds.append(owner)
            return has_debug_enabled(pod, config) and rounds.index(owner) % 2 == turn

        return when

    lab.cluster.faults.drop("pod", in_every_other_round(0))
    lab.cluster.faults.drop("api", in_every_other_round(1))
    assert "paths take turns at failing" in run_expecting_failure(lab, ON | DEBUG | {"cilium_timeout": 2})
    assert get_agent_config_values(lab, "debug") == {"false"}


def test_lost_bgp_session_is_rolled_back_unless_allowed(lab):
    run_expecting_success(lab, BGP)
    lab.cluster.faults.bgp_down("192.0.2.9")
    moved = ON | BGP | {"cilium_bgp_peer_address": "192.0.2.9"}
    assert "no session with 192.0.2.9 (AS 64512): active" in run_expecting_failure(lab, moved)
    assert "192.0.2.9" not in json.dumps(get_cilium_objects(lab, "ciliumbgpclusterconfigs"))
    assert len(list_revision_versions(lab)) == 1
    assert "allowed: BGP (" in run_expecting_success(lab, moved | {"cilium_allow": ["traffic"]})
    assert_no_changes(lab, moved)


def test_addresses_and_urls_are_probed_from_control_machine(lab):
    data = ON | BGP | {"cilium_bgp_lb_cidr": "127.9.0.0/24", "cilium_allow": ["address-overlap"]}
    run_expecting_success(lab, data | {"cilium_verify": False})
    url = lab.mirror.add("/health", "ok") + "?token=hunter2"
    with socket.create_server(("127.9.0.1", 0)) as listener:
        metadata, port = {"name": "web", "namespace": "default"}, listener.getsockname()[1]
        spec = {"type": "LoadBalancer", "ports": [{"port": port}]}
        lab.cluster.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
        status = {"status": {"loadBalancer": {"ingress": [{"ip": "127.9.0.1"}]}}}
        lab.cluster.patch("/api/v1/namespaces/default/services/web/status", status)
        ends = {
            "addressType": "IPv4",
            "endpoints": [{"addresses": ["10.0.0.1"], "conditions": {"ready": True}}],
        }
        metadata["labels"] = {"kubernetes.io/service-name": "web"}
        lab.cluster.apply(
            {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata} | ends
        )
        run = start_deploy(lab, data | DEBUG | {"cilium_verify_urls": [url]})
        run.wait_for_output("before the change")
    lab.mirror.fail_next(1000)
    result = run.wait()
    assert result.code != 0
    assert "LoadBalancer (default/web)" in result.output
    assert "/health?(hidden)" in result.output
    assert "status 503" in result.output
    assert "even so, these paths stay broken" in result.output
    assert "hunter2" not in result.output


@pytest.mark.parametrize("moment", ["probing traffic", "undoing the change", "going back to"])
def test_next_run_verifies_and_rolls_back_after_kill(lab, moment):
    run_expecting_success(lab)
    lab.cluster.faults.drop("pod", has_debug_enabled)
    data = ON | DEBUG | {"cilium_manifests": [build_config_map("new")]}
    run = start_deploy(lab, data)
    run.wait_for_output(moment)
    kill_run(lab, run, signal.SIGKILL)
    assert "not found to flow" in run_expecting_failure(lab, data, deploy="deploys/status.py")
    output = run_expecting_failure(lab, data)
    assert "pod to pod (" in output
    assert "traffic flows again" in output
    assert (get_agent_config_values(lab, "debug"), lab.cluster.get(f"{MAPS}/new")) == ({"false"}, None)
    assert (len(list_revision_versions(lab)), lab.cluster.get(JOURNAL)) == (3, None)


def test_probe_pods_are_unprivileged_and_deleted_at_deadline_after_kill(lab):
    run_expecting_success(lab)
    lab.cluster.faults.start_delay(99, probe_role)
    run = start_deploy(lab, DEBUG | {"cilium_verify": True})
    pod, *_ = wait_for(lambda: lab.cluster.pods("pyinfra-cilium/purpose"))
    kill_run(lab, run)
    [agent, *_] = filter(is_agent, lab.cluster.pods())
    [container] = pod["spec"]["containers"]
    assert container["image"] == agent["spec"]["containers"][0]["image"]
    assert container["securityContext"]["runAsNonRoot"]
    [job] = lab.cluster.items(JOBS)
    lab.cluster.patch(f"{JOBS}/{job['metadata']['name']}", {"spec": {"activeDeadlineSeconds": 1}})
    assert_no_probe_resources(lab)


def test_first_install_is_kept_and_fails_until_probes_pass(lab):
    lab.cluster.faults.drop("service", probe_role)
    for install_only in (False, True):
        output = run_expecting_failure(lab, ON | {"cilium_install_only": install_only})
        assert "is left in place, but traffic does not flow" in output
    assert len(list_revision_versions(lab)) == 1
    lab.cluster.faults.clear()
    assert "traffic flows\n" in run_expecting_success(lab, ON)
    mark = lab.cluster.mark()
    assert_no_changes(lab, ON)
    assert not [request for request in lab.cluster.requests(mark) if "/pods" in str(request)]


def test_pods_of_an_earlier_network_are_named_by_the_install_and_by_status(lab):
    start_shop(lab)
    lab.cluster.patch("/api/v1/namespaces/default/pods/shop/status", {"status": {"podIP": "127.0.0.3"}})
    assert "kubectl -n default delete pod shop" in run_expecting_success(lab, ON)
    assert "restart Pod/default/shop" in run_expecting_failure(lab, deploy="deploys/status.py")


def test_multi_minor_upgrade_rolls_back_one_minor(lab):
    run_expecting_success(lab, {"cilium_version": "1.17.10"})
    lab.cluster.faults.drop("large", lambda pod, _: ":v1.19" in pod["spec"]["containers"][0]["image"])
    assert "full-size packet (" in run_expecting_failure(
        lab, ON | {"cilium_version": "1.19.5", "cilium_timeout": 8}
    )
    assert [version[:4] for version in list_revision_versions(lab)][-3:] == ["1.18", "1.19", "1.18"]


@pytest.mark.smoke
def test_verify_prints_a_table_and_fails_on_a_broken_path(lab):
    run_expecting_success(lab, BGP)
    assert "probe pods" in run_dry(lab, BGP, **VERIFY)
    assert run_expecting_success(lab, BGP, **VERIFY).count("  ok") == 3 * 9
    lab.cluster.faults.drop("dns", match_node(get_first_node(lab)))
    output = run_expecting_failure(lab, BGP, **VERIFY)
    assert output.count("FAILED") == 1
    assert f"DNS ({get_first_node(lab)})" in output
    assert_no_probe_resources(lab)


def test_known_interruptions_and_lock_outs_are_refused(lab):
    run_expecting_success(lab)
    values = {"tunnelPort": 8999, "hostFirewall": {"enabled": True}, "policyEnforcementMode": "always"}
    output = assert_rejected(lab, {"cilium_extra_values": values})
    assert get_problem_ids(output) == {"interruption", "lock-out"}
    assert "tunnelPort would go from 8472 to 8999" in output
    firewall = ON | {"cilium_extra_values": {"hostFirewall": {"enabled": True}}}
    assert "3 nodes will open the host firewall" in run_expecting_success(lab, firewall)
    assert_no_probe_resources(lab)


def test_watchdog_is_armed_on_node_with_unready_agent(lab):
    firewall = {"cilium_extra_values": {"hostFirewall": {"enabled": True}}}
    run_expecting_success(lab, firewall)

    def with_policy(name):
        spec = {"nodeSelector": {}, "ingress": [{"fromEntities": ["all"]}]}
        kind = {"apiVersion": "cilium.io/v2", "kind": "CiliumClusterwideNetworkPolicy"}
        return ON | firewall | {"cilium_manifests": [kind | {"metadata": {"name": name}, "spec": spec}]}

    def way_back_in_on(node):
        return lambda pod, _: "lifeline" in pod["metadata"]["name"] and pod["spec"]["nodeName"] == node

    faults = lab.cluster.faults
    faults.stall(lambda pod, _: is_agent(pod) and pod["spec"]["nodeName"] == "node3")
    wait_for(lambda: len(lab.cluster.agent_configs()) == 2)
    # These runs fail only because they wait in vain for that agent.
    assert "3 nodes will open the host firewall" in run_expecting_failure(lab, with_policy("first"))

    faults.image_pull(way_back_in_on("node3"))
    output = run_expecting_failure(lab, with_policy("second"))
    assert "no way back in could be set up on node3" in output
    assert "traffic flows\n" in output

    faults.image_pull(way_back_in_on("node2"))
    assert "its pod did not start on node2" in run_expecting_failure(lab, with_policy("third"))
    assert lab.cluster.get("/apis/cilium.io/v2/ciliumclusterwidenetworkpolicies/third") is None
    assert_no_probe_resources(lab)
