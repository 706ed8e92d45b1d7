"""The control plane, the audit view and the simulated kubelets."""

import json

import pytest
import urllib3

from lab.process import wait_for
from lab.sim.objects import is_agent

AGENTS = "k8s-app=cilium"
DAEMONSET = "/apis/apps/v1/namespaces/kube-system/daemonsets/cilium"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def install(lab, **values):
    done = lab.host().cilium("install", "-f", lab.script(json.dumps(values), "values.yaml"))
    assert done.returncode == 0, done.stderr


def get_readiness(cluster):
    return [node["status"]["conditions"][0]["status"] for node in cluster.items("/api/v1/nodes")]


def get_waiting_reasons(cluster):
    """By node, why its agent's first container waits."""
    return {
        pod["spec"]["nodeName"]: containers[0]["state"]["waiting"]["reason"]
        for pod in cluster.pods(AGENTS)
        for field in ("containerStatuses", "initContainerStatuses")
        if (containers := pod["status"].get(field)) and "waiting" in containers[0]["state"]
    }


def test_reset_leaves_nothing_behind(lab):
    cluster = lab.cluster
    namespaces = {n["metadata"]["name"] for n in cluster.items("/api/v1/namespaces")}
    assert get_readiness(cluster) == ["False"] * 3
    install(lab)
    wait_for(lambda: len(cluster.items("/apis/cilium.io/v2/ciliumnodes")) == 3)
    wait_for(lambda: get_readiness(cluster) == ["True"] * 3)
    cluster.patch("/api/v1/namespaces/default", {"metadata": {"labels": {"left": "over"}}})
    cluster.faults.crash()

    cluster.reset(nodes=2, flavor="k3s")
    assert (cluster.release(), cluster.pods(), cluster.items(CRDS), cluster.writes()) == (None, [], [], [])
    assert {n["metadata"]["name"] for n in cluster.items("/api/v1/namespaces")} == namespaces
    assert "left" not in cluster.get("/api/v1/namespaces/default")["metadata"]["labels"]
    node = cluster.get("/api/v1/nodes/node2")
    assert node["status"]["nodeInfo"]["kubeletVersion"].endswith("+k3s1")
    assert node["spec"]["podCIDRs"] == ["10.42.1.0/24"]
    install(lab)
    cluster.wait_for_rollout()
    assert set(cluster.agent_configs()) == {"node1", "node2"}


def test_audit_shows_only_the_admin(lab):
    mark = lab.cluster.mark()
    lab.cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "by-the-test"}})
    assert lab.cluster.requests(mark) == []
    install(lab)
    assert ("create", "daemonsets", "cilium", 201) in [
        (write.verb, write.resource, write.name, write.code) for write in lab.cluster.writes(mark)
    ]


def test_a_crash_follows_the_config_that_the_pod_read(lab):
    cluster = lab.cluster
    cluster.faults.crash(lambda pod, config: is_agent(pod) and config["debug"] == "true", log="one\ntwo")
    install(lab, debug={"enabled": True})
    wait_for(lambda: list(get_waiting_reasons(cluster).values()) == ["CrashLoopBackOff"] * 3)
    pod = cluster.pods(AGENTS)[0]
    path = cluster.path(pod | {"apiVersion": "v1", "kind": "Pod"})
    assert pod["status"]["containerStatuses"][0]["restartCount"] > 0
    assert cluster.get(f"{path}/log?container=cilium-agent&previous=true&tailLines=1") == "two\n"
    assert cluster.running_config(pod["metadata"]["name"])["debug"] == "true"

    cluster.patch("/api/v1/namespaces/kube-system/configmaps/cilium-config", {"data": {"debug": "false"}})
    cluster.delete(path)
    assert list(wait_for(cluster.agent_configs)) == [pod["spec"]["nodeName"]]
    cluster.faults.clear()
    cluster.wait_for_rollout()
    assert sorted(config["debug"] for config in cluster.agent_configs().values()) == ["false", "true", "true"]


def test_agents_wait_for_their_secret_image_and_delay(lab):
    cluster = lab.cluster
    cluster.faults.image_pull(lambda pod, _: is_agent(pod) and pod["spec"]["nodeName"] == "node2")
    cluster.faults.start_delay(600, lambda pod, _: is_agent(pod) and pod["spec"]["nodeName"] == "node3")
    install(lab, encryption={"enabled": True})
    wait_for(lambda: list(get_waiting_reasons(cluster).values()) == ["ContainerCreating"] * 3)
    meta = {"namespace": "kube-system", "name": "cilium-ipsec-keys"}
    cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": meta})
    wait_for(
        lambda: get_waiting_reasons(cluster) == {"node2": "ImagePullBackOff", "node3": "ContainerCreating"}
    )
    cluster.faults.clear()
    cluster.wait_for_rollout()
    assert len(cluster.agent_configs()) == 3


def test_a_dead_node_keeps_its_old_pod_until_it_returns(lab):
    cluster = lab.cluster
    install(lab)
    cluster.wait_for_rollout()
    old = cluster.pod_uids(AGENTS)
    cluster.set_node("node3", dead=True)
    cluster.patch(DAEMONSET, {"spec": {"template": {"metadata": {"annotations": {"rolled": "1"}}}}})
    expected = {"updatedNumberScheduled": 2, "numberReady": 2, "desiredNumberScheduled": 3}
    wait_for(lambda: expected.items() <= cluster.get(DAEMONSET)["status"].items())
    assert [p["spec"]["nodeName"] for p in cluster.pods(AGENTS) if p["metadata"]["uid"] in old] == ["node3"]
    assert get_readiness(cluster) == ["True", "True", "Unknown"]
    cluster.set_node("node3", dead=False)
    cluster.wait_for_rollout()
    assert not cluster.pod_uids(AGENTS) & old


def test_the_cluster_works_after_an_api_restart(lab):
    lab.cluster.stop_api()
    with pytest.raises(urllib3.exceptions.HTTPError):
        lab.cluster.get("/version")
    lab.cluster.start_api()
    install(lab)
    lab.cluster.wait_for_rollout()
    assert len(lab.cluster.agent_configs()) == 3


def test_a_second_cluster_is_separate(lab):
    other = lab.second_cluster()
    assert lab.host("far", cluster=other).cilium("install").returncode == 0
    assert (lab.cluster.release(), other.release()["version"]) == (None, 1)


def test_a_large_cluster_resets_cleanly(lab):
    cluster = lab.cluster
    assert cluster.add_nodes(300, kernel="5.4.0")[-1] == "node303"
    assert cluster.get("/api/v1/nodes/node303")["status"]["nodeInfo"]["kernelVersion"] == "5.4.0"
    cluster.reset()
    cluster.wait_for_rollout()
    assert sorted(pod["spec"]["nodeName"] for pod in cluster.pods()) == ["node1", "node2", "node3"]
