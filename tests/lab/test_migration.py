"""The migrate deploy and the removal of kube-proxy, with simulated pods. tests/e2e has them on real nodes."""

import contextlib
import re

import pytest

from lab import flavors
from lab import node as nodes
from lab.api import ApiError
from lab.process import wait_for
from lab.real import flannel
from tests.lab.support import (
    BGP,
    SHORT_TIMEOUT,
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_cilium_objects,
    get_problem_ids,
    kill_run,
    run_expecting_failure,
    run_expecting_success,
)

pytestmark = pytest.mark.skipif(not nodes.available(), reason="needs user and network namespaces")

MIGRATE = "deploys/migrate.py"
ON = {"cilium_verify": True, "cilium_timeout": 5}
MOVE = ON | BGP | {"cilium_allow": ["migrate"], "cilium_canary": "node2", "cilium_operator_replicas": 1}
FLANNEL = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-flannel-ds"
KUBE_PROXY = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy"
SHOP = {"matchLabels": {"app": "shop"}}
POD = {"containers": [{"name": "shop", "image": "shop"}]}


def build_object(name, api_version, kind, **rest):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, "namespace": "default"},
        **rest,
    }


@pytest.fixture
def machines(lab):
    """Two nodes whose hosts have network namespaces of their own, since they are cleaned."""
    lab.cluster.reset(nodes=2)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(nodes.Node(lab.folder / f"namespace-{name}", lab.host(name, cluster=None)))
            for name in ("node1", "node2")
        ]


def get_host_options(lab):
    return {"hosts": [lab.host("cp1"), lab.host("node1"), lab.host("node2")]}


@pytest.fixture
def on_flannel(lab, machines):
    lab.cluster.faults.other_cni()
    for name in ("node1", "node2"):
        lab.cluster.patch(
            f"/api/v1/nodes/{name}/status", {"status": {"conditions": [flavors.ready_condition("True")]}}
        )
    for machine in machines:
        machine.sh("ip link add cni0 type veth peer name flannel.1; touch /etc/cni/net.d/10-flannel.conflist")
        # A simulated agent writes no file.
        (machine.cni / "05-cilium.conflist").touch()
    template = {
        "metadata": {"labels": SHOP["matchLabels"]},
        "spec": POD | {"tolerations": [{"key": "node-role.kubernetes.io/control-plane"}]},
    }
    shop = build_object(
        "shop", "apps/v1", "Deployment", spec={"replicas": 2, "selector": SHOP, "template": template}
    )
    for obj in (*flannel.objects(), shop):
        lab.cluster.apply(obj)
    wait_for(lambda: len(list_shop_addresses(lab)) == 2)
    return machines


def list_shop_addresses(lab):
    pods = lab.cluster.items("/api/v1/namespaces/default/pods?labelSelector=app=shop")
    return [pod["status"]["podIP"] for pod in pods if "podIP" in pod["status"]]


def get_node(lab, name):
    return lab.cluster.get(f"/api/v1/nodes/{name}")


def test_required_allow_ids_are_named_before_any_write(lab, on_flannel):
    assert "deploys/migrate.py moves the cluster" in assert_rejected(lab)
    output = assert_rejected(
        lab, MOVE | {"cilium_allow": []}, "--dry", deploy=MIGRATE, **get_host_options(lab)
    )
    assert get_problem_ids(output) == {"migrate"}
    assert "drained and moved one by one: node2, node1" in output

    ports = {"containers": [POD["containers"][0] | {"ports": [{"containerPort": 80, "hostPort": 80}]}]}
    lab.cluster.apply(build_object("bare", "v1", "Pod", spec=ports | {"nodeName": "node2"}))
    lab.cluster.apply(build_object("deny", "networking.k8s.io/v1", "NetworkPolicy", spec={"podSelector": {}}))
    wait_for(lambda: "podIP" in lab.cluster.get("/api/v1/namespaces/default/pods/bare")["status"])
    output = assert_rejected(lab, MOVE | {"cilium_extra_values": {"tunnelPort": 8472}}, deploy=MIGRATE)
    assert get_problem_ids(output) == {"migration", "migrate-pods", "migrate-policies", "host-port"}
    for text in ("default/bare", "default/deny", "no host for node1, node2", "VXLAN port 8472"):
        assert text in output


@pytest.mark.smoke
def test_migration_completes_after_node_rollback_budget_block_and_kill(lab, on_flannel):
    options = {"deploy": MIGRATE, **get_host_options(lab)}
    moved = "io.cilium.migration/cilium-default"
    lab.cluster.faults.drop("pod", lambda *_: moved in get_node(lab, "node2")["metadata"]["labels"])
    assert "node2 is back on the old CNI, and traffic flows" in run_expecting_failure(lab, MOVE, **options)
    assert not (on_flannel[1].cni / "05-cilium.conflist").exists()
    assert not get_node(lab, "node2")["spec"].get("unschedulable")
    assert (get_agent_config_values(lab, "enable-policy"), get_agent_config_values(lab, "tunnel-port")) == (
        {"never"},
        {"8473"},
    )
    assert get_problem_ids(assert_rejected(lab, MOVE)) == {"migration"}

    lab.cluster.faults.clear()
    lab.cluster.faults.other_cni()
    (on_flannel[1].cni / "05-cilium.conflist").touch()
    budget = build_object(
        "shop", "policy/v1", "PodDisruptionBudget", spec={"minAvailable": 2, "selector": SHOP}
    )
    lab.cluster.apply(budget)
    lab.cluster.patch("/api/v1/nodes/node2", {"spec": {"unschedulable": True}})
    run = lab.start(
        MIGRATE, "-y", data=SHORT_TIMEOUT | MOVE | {"cilium_timeout": 30}, **get_host_options(lab)
    )
    run.wait_for_output("node1: evicting 2 pods")
    assert list_shop_addresses(lab) == ["10.244.0.1"] * 2
    kill_run(lab, run)
    lab.cluster.delete(lab.cluster.path(budget))

    lab.cluster.patch(FLANNEL, {"metadata": {"annotations": {"meta.helm.sh/release-name": "flannel"}}})
    assert 'through the Helm release "flannel"' in run_expecting_success(lab, MOVE, **options)
    assert list_shop_addresses(lab) == ["10.245.0.1"] * 2
    assert "cilium-bgp" in get_cilium_objects(lab, "ciliumbgpclusterconfigs")
    lab.cluster.patch(FLANNEL, {"metadata": {"annotations": None}})
    assert "flannel is gone" in run_expecting_success(lab, MOVE, **options)

    assert lab.cluster.get(FLANNEL) is None
    for machine in on_flannel:
        assert "flannel" not in machine.sh("ip link; ls /etc/cni/net.d")
    # The node that its owner had cordoned stays so.
    assert [get_node(lab, name)["spec"].get("unschedulable") for name in ("node1", "node2")] == [None, True]
    assert "migration" not in str(
        [
            get_node(lab, name)["metadata"].get(part)
            for name in ("node1", "node2")
            for part in ("labels", "annotations")
        ]
    )
    assert (get_agent_config_values(lab, "enable-policy"), get_agent_config_values(lab, "tunnel-port")) == (
        {"default"},
        {"8473"},
    )
    assert_no_changes(lab, MOVE)


def test_kube_proxy_is_restored_on_regression_and_otherwise_removed(lab, machines):
    data = ON | {"cilium_remove_kube_proxy": True, "cilium_kube_proxy_replacement": True}
    assert get_problem_ids(assert_rejected(lab, ON | {"cilium_remove_kube_proxy": True})) == {"kube-proxy"}
    for machine in machines:
        machine.sh("ip link add kube-ipvs0 type veth peer name other")

    # The install in the same run stays.
    lab.cluster.faults.drop("service", lambda *_: not lab.cluster.get(KUBE_PROXY))
    output = run_expecting_failure(lab, data, **get_host_options(lab))
    assert "undone: DaemonSet/kube-system/kube-proxy" in output
    assert "traffic flows again" in output
    assert lab.cluster.get(KUBE_PROXY)
    assert sum("kube-ipvs0" in machine.sh("ip link") for machine in machines) == 1

    lab.cluster.faults.clear()
    assert "traffic flows\n" in run_expecting_success(lab, data, **get_host_options(lab))
    assert lab.cluster.get(KUBE_PROXY) is None
    assert not any("kube-ipvs0" in machine.sh("ip link") for machine in machines)
    kubeadm = lab.cluster.get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config")
    assert "proxy:\n  disabled: true" in kubeadm["data"]["ClusterConfiguration"]
    assert_no_changes(lab, data)


def test_plan_names_a_pod_that_the_api_cannot_evict_under_two_budgets(lab, on_flannel):
    for name, selector in (("shop", SHOP), ("all", {})):
        spec = {"maxUnavailable": 1, "selector": selector}
        lab.cluster.apply(build_object(name, "policy/v1", "PodDisruptionBudget", spec=spec))
    pod = lab.cluster.items("/api/v1/namespaces/default/pods?labelSelector=app=shop")[0]["metadata"]["name"]
    eviction = build_object(pod, "policy/v1", "Eviction")
    with pytest.raises(ApiError, match="more than one PodDisruptionBudget"):
        lab.cluster.request("POST", f"/api/v1/namespaces/default/pods/{pod}/eviction", eviction)

    output = assert_rejected(lab, MOVE, deploy=MIGRATE, **get_host_options(lab))
    assert get_problem_ids(output) == {"migrate-pods"}
    assert f"default/{pod} (all, shop)" in output

    lab.cluster.delete("/apis/policy/v1/namespaces/default/poddisruptionbudgets/all")
    assert "drained and moved" in run_expecting_success(
        lab, MOVE, "--dry", deploy=MIGRATE, **get_host_options(lab)
    )


def apply_calico_v3_object(lab, kind, spec):
    """Apply a schemaless CRD in the group projectcalico.org, and its object `default`."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.projectcalico.org"},
        "spec": {
            "group": "projectcalico.org",
            "scope": "Cluster",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v3", "served": True, "storage": True, "schema": schema}],
        },
    }
    lab.cluster.apply(crd)
    wait_for(lambda: lab.cluster.get(f"/apis/projectcalico.org/v3/{plural}"))
    lab.cluster.apply(
        {"apiVersion": "projectcalico.org/v3", "kind": kind, "metadata": {"name": "default"}, "spec": spec}
    )


def test_calico_migration_is_refused_until_its_advice_is_followed(lab, machines):
    def apply_calico_node(**environment):
        variables = [{"name": name, "value": value} for name, value in environment.items()]
        container = {"name": "calico-node", "image": "calico", "env": variables}
        pod = {"hostNetwork": True, "tolerations": [{"operator": "Exists"}], "containers": [container]}
        labels = {"k8s-app": "calico-node"}
        spec = {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        daemon_set = build_object("calico-node", "apps/v1", "DaemonSet", spec=spec)
        lab.cluster.apply(daemon_set)

        def is_rolled_out():
            live = lab.cluster.get(lab.cluster.path(daemon_set))
            status = live["status"]
            is_observed = status.get("observedGeneration") == live["metadata"]["generation"]
            return is_observed and status.get("updatedNumberScheduled") == 2

        wait_for(is_rolled_out)

    lab.cluster.faults.other_cni()
    apply_calico_node(IP="autodetect")
    apply_calico_v3_object(lab, "IPPool", {"cidr": "10.244.0.0/16", "ipipMode": "Always"})
    apply_calico_v3_object(lab, "FelixConfiguration", {"bpfEnabled": True})
    from_pods = {"podSelector": {}, "ingress": [{"from": [{"podSelector": SHOP}]}]}
    lab.cluster.apply(build_object("shop", "networking.k8s.io/v1", "NetworkPolicy", spec=from_pods))
    data = MOVE | {"cilium_allow": ["migrate", "migrate-untested", "migrate-policies"]}
    output = assert_rejected(lab, data, deploy=MIGRATE, **get_host_options(lab))
    assert get_problem_ids(output) == {"migration", "calico-autodetection", "migrate-policy-drops"}
    assert "Calico's eBPF dataplane" in output

    apply_calico_v3_object(lab, "FelixConfiguration", {"bpfEnabled": False})
    [method] = re.findall(r"'IP_AUTODETECTION_METHOD=(\S+)'", output)
    apply_calico_node(IP="autodetect", IP_AUTODETECTION_METHOD=method)
    allow_all = {"podSelector": {}, "ingress": [{}]}
    lab.cluster.apply(build_object("all", "networking.k8s.io/v1", "NetworkPolicy", spec=allow_all))
    assert get_problem_ids(assert_rejected(lab, data, deploy=MIGRATE, **get_host_options(lab))) == {
        "migrate-bgp"
    }


def test_kube_proxy_removal_on_talos_is_refused_until_it_is_confirmed(lab):
    lab.cluster.reset(nodes=0)
    lab.cluster.add_nodes(1, os_image="Talos (v1.11.0)", control_plane=True)
    data = {"cilium_remove_kube_proxy": True, "cilium_kube_proxy_replacement": True}
    output = assert_rejected(lab, data)
    assert get_problem_ids(output) == {"kube-proxy-recreated"}
    assert "cluster.proxy.disabled" in output
    assert "- kube-proxy" in run_expecting_success(
        lab, data | {"cilium_allow": ["kube-proxy-recreated"]}, "--dry"
    )


def test_resumed_migration_keeps_baseline_of_url_that_broke_before_kill(lab, on_flannel):
    data = MOVE | {"cilium_verify_urls": [lab.mirror.add("/health", "ok")]}
    run = lab.start(MIGRATE, "-y", data=data | SHORT_TIMEOUT, **get_host_options(lab))
    run.wait_for_output("node2: making Cilium its CNI")
    kill_run(lab, run)
    lab.mirror.fail_next(1000)
    output = run_expecting_failure(lab, data, deploy=MIGRATE, **get_host_options(lab))
    assert "status 503" in output
    assert "node2 is back on the old CNI" in output
