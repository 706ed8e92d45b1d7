"""A running cluster moves from a network like flannel's to Cilium."""

import json

import pytest

from lab.process import wait_for
from lab.real import flannel, images, router
from lab.real.cluster import RealCluster
from tests.e2e.clients import count_requests, start_workloads
from tests.e2e.support import (
    assert_traffic_flows,
    build_settings,
    kill_at,
    run_expecting_failure,
    run_expecting_success,
)

MIGRATE = "deploys/migrate.py"
DATA = build_settings(
    cilium_kube_proxy_replacement=True, cilium_canary="node2", cilium_allow=["migrate", "reboot"]
)


def start_static_pod(cluster):
    spec = {"containers": [{"name": "static", "image": images.WEB}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static"}, "spec": spec}
    cluster.machines[1].run(
        "cd /etc/kubernetes; mkdir -p manifests; cat >manifests/static.yaml", json.dumps(pod)
    )
    cluster.kubectl("wait --for create pod/static-node2 --timeout 60s")
    cluster.kubectl("wait --for condition=Ready pod/static-node2 --timeout 60s")


def get_pod_networks(cluster, node=""):
    pods = cluster.get("pods -A" + (f" --field-selector spec.nodeName={node}" if node else ""))["items"]
    own = [
        pod for pod in pods if not pod["spec"].get("hostNetwork") and "probe" not in pod["metadata"]["name"]
    ]
    return {pod["status"]["podIP"].rsplit(".", 2)[0] for pod in own if "podIP" in pod["status"]}


@pytest.fixture(scope="module")
def cluster():
    """The tests run in order, and each goes on where the one before has ended."""
    with RealCluster() as cluster:
        cluster.boot()
        cluster.apply(*flannel.objects())
        cluster.kubectl("wait --for condition=Ready nodes --all --timeout 90s")
        start_workloads(cluster)
        assert "deploys/migrate.py" in run_expecting_failure(cluster, DATA)
        count_requests(cluster)
        yield cluster


def test_node_is_rolled_back_when_tunnel_is_blocked(cluster):
    kill_at(cluster, "installing Cilium", DATA, MIGRATE)
    kill_at(cluster, "node2: evicting", DATA, MIGRATE)
    assert "[migration]" in run_expecting_failure(cluster, DATA)

    # The node can send nothing through Cilium's tunnel, as behind a firewall that knows only flannel's port.
    node, rule = cluster.machines[1], "OUTPUT -t raw -p udp --dport 8473 -j DROP"
    node.run(f"iptables -I {rule}")
    output = run_expecting_failure(cluster, DATA | {"cilium_timeout": 60}, deploy=MIGRATE)
    node.run(f"iptables -D {rule}")
    assert "node2 is back on the old CNI, and traffic flows" in output
    assert get_pod_networks(cluster) == {"10.244"}
    assert not cluster.get("node node2")["spec"].get("unschedulable")


def test_migration_resumes_after_kills_and_loses_under_one_percent_of_requests(cluster):
    start_static_pod(cluster)
    kill_at(cluster, "node2: making Cilium its CNI", DATA, MIGRATE)
    run = cluster.start(MIGRATE, DATA | {"cilium_pause": True}, "-y")
    second = cluster.machines[1]
    wait_for(lambda: second.has_halted or not run.running, 300, 0.5)
    second.power_off()
    second.power_on()
    print(result := run.wait(400))
    assert result.code == 0
    assert "node2: rebooting, for its static pods" in result.output
    assert "paused" in result.output
    assert get_pod_networks(cluster, "node2") == {"10.245"}
    # At the 1.19 branch point, an agent reports a failing controller for as long as it has a static pod.
    second.run("rm /etc/kubernetes/manifests/static.yaml")
    assert get_pod_networks(cluster, "node3") == {"10.244"}
    assert "1 node moved so far" in run_expecting_failure(cluster, DATA, deploy="deploys/status.py")
    kill_at(cluster, "node3: probing", DATA, MIGRATE)

    for step in ("reconfiguring Cilium", "removing flannel"):
        kill_at(cluster, step, DATA, MIGRATE)
    assert "flannel is gone" in run_expecting_success(cluster, DATA, deploy=MIGRATE)

    sent, lost = count_requests(cluster)
    assert sent > 1000
    assert lost < sent / 100
    assert get_pod_networks(cluster) == {"10.245"}
    assert_traffic_flows(cluster)
    for machine in cluster.machines:
        left = machine.run("ip link; ip route; iptables-save; ls /etc/cni/net.d").lower()
        assert [word for word in ("flannel", "cni0", "cbr0", "via 10.244.") if word in left] == []
        assert router.answers(f"http://{machine.address}:8081/hostname")
    assert ": no change" in run_expecting_success(cluster, DATA)
    assert ": no change" in run_expecting_success(cluster, DATA, deploy=MIGRATE)
