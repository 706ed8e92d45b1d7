"""The main job, through the real pyinfra command."""

import json
import re
import shutil

import pytest

from lab.harness import UNSET
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION
from tests.lab.support import (
    AGENTS,
    BGP,
    DEPLOY,
    LEASE,
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_cilium_objects,
    get_release_version,
    list_cli_verbs,
    run_deploy,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)


@pytest.mark.smoke
def test_first_install_adds_cli_release_and_bgp_idempotently(lab):
    host = lab.host()
    plan = run_dry(lab, BGP, cli=False)
    assert "could not be rendered: the host has no Cilium CLI yet" in plan
    assert re.search(r"\+ CiliumLoadBalancerIPPool/01-lb-pool .*198\.51\.100\.0/24", plan)
    assert "the server validates it when it is applied" in plan
    assert not [*host.bin.iterdir(), *host.tmp.iterdir()]

    output = run_expecting_success(lab, BGP, cli=False)
    assert "agents 3/3" in output
    assert "node2 → 192.0.2.1 (AS 64512): established" in output
    assert "could not ask" not in output
    assert list_cli_verbs(host) == ["version", "install", "status"]
    assert get_release_version(lab) == DEFAULT_VERSION
    assert get_agent_config_values(lab, "cluster-pool-ipv4-cidr") == {"10.244.0.0/16"}
    assert get_agent_config_values(lab, "enable-bgp-control-plane") == {"true"}
    assert [path.name for path in (*host.bin.iterdir(), *host.tmp.iterdir(), *host.home.iterdir())] == [
        "cilium"
    ]
    assert lab.cluster.get(LEASE) is None

    host.clear_logs()
    mark = lab.cluster.mark()
    assert_no_changes(lab, BGP, cli=False)
    assert list_cli_verbs(host) == ["version"]
    assert "pods" not in {request.resource for request in lab.cluster.requests(since=mark)}


def test_a_changed_setting_reaches_the_agents_and_a_removed_one_is_gone(lab):
    old = {"cilium_version": "v1.19.4", "cilium_config_extra_vars": {"first": "1"}}
    run_expecting_success(lab, old, local=True)
    assert get_agent_config_values(lab, "first") == {"1"}

    new = BGP | {"cilium_debug": True}
    plan = run_dry(lab, new, local=True)
    assert re.search(r"~ cilium-config +debug: false → true", plan)
    assert re.search(r"~ cilium-config +first: 1 → \(unset\)", plan)
    assert "restarts: cilium (3 pods), cilium-operator (2 pods)" in plan
    assert not re.search("Secret/|LS0t|BEGIN", plan)
    assert "false → true" not in run_expecting_success(lab, new, "--dry", "-y", local=True)

    run_expecting_success(lab, new, local=True)
    assert (
        get_agent_config_values(lab, "debug"),
        get_agent_config_values(lab, "first"),
        get_release_version(lab),
    ) == ({"true"}, {None}, "1.19.4")
    assert list(get_cilium_objects(lab, "ciliumbgpclusterconfigs")) == ["cilium-bgp"]

    assert "Cilium 1.19.4 → 1.19.5" in run_expecting_success(
        lab, new | {"cilium_version": "1.19.5"}, local=True
    )
    assert all(
        "v1.19.5" in pod["spec"]["containers"][0]["image"] for pod in lab.cluster.pods("k8s-app=cilium")
    )
    assert_no_changes(lab, new, local=True)
    assert "cilium_extra_values={}" in assert_rejected(lab, {}, local=True)


@pytest.mark.parametrize(
    ("flavor", "pod_range", "endpoint"),
    [("kubeadm", "10.244.0.0/16", ("api.lab.test", "6443")), ("k3s", "10.42.0.0/16", ("127.0.0.1", "6444"))],
)
def test_without_kube_proxy_agents_get_an_endpoint_that_works_on_every_node(lab, flavor, pod_range, endpoint):
    lab.cluster.reset(flavor=flavor, kube_proxy=False)
    run_expecting_success(lab)
    env = {
        v["name"]: v.get("value")
        for v in lab.cluster.get(AGENTS)["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    assert (env["KUBERNETES_SERVICE_HOST"], env["KUBERNETES_SERVICE_PORT"]) == endpoint
    assert get_agent_config_values(lab, "kube-proxy-replacement") == {"true"}
    assert get_agent_config_values(lab, "cluster-pool-ipv4-cidr") == {pod_range}


def test_each_cluster_is_deployed_once_by_its_first_host_with_a_kubeconfig(lab):
    other = lab.second_cluster()
    worker, control = lab.host("worker", cluster=None), [lab.host(f"cp{n}") for n in (1, 2, 3)]
    edge = lab.host("edge", cluster=other)
    assert "Give each its own cilium_cluster" in assert_rejected(lab, hosts=[*control, edge])

    hosts = [worker, *control, (edge, {"cilium_cluster": "edge", "cilium_debug": True})]
    assert f'Cilium {DEFAULT_VERSION} on "edge" (3 nodes)' in run_expecting_success(lab, hosts=hosts)
    assert [host.name for host in (worker, *control, edge) if "install" in list_cli_verbs(host)] == [
        "cp1",
        "edge",
    ]
    assert (lab.cluster.config()["debug"], other.config()["debug"]) == ("false", "true")
    assert len(lab.cluster.revisions()) == 1

    assert "outside --limit" in assert_rejected(lab, {}, "-y", "--limit", "worker", hosts=hosts)
    disagreeing = [(control[0], {"cilium_mtu": 1400}), (control[1], {"cilium_mtu": 1500})]
    assert "disagree" in assert_rejected(lab, {}, "-y", "--limit", "cp1", hosts=disagreeing)


def test_a_deploy_that_only_some_hosts_call_is_done_by_one_of_them(lab):
    script = lab.script("""
        from pyinfra import host
        from pyinfra_cilium.deploys.cilium import cilium
        if host.name == "cp2":
            cilium(debug=True, _sudo=True)
    """)
    run_expecting_success(lab, {"cilium_debug": False}, deploy=script, hosts=2)
    assert get_agent_config_values(lab, "debug") == {"true"}
    assert "install" not in list_cli_verbs(lab.host("cp1"))
    assert any("cilium install" in call for call in lab.host("cp2").sudo_calls())


def test_cluster_created_by_earlier_operation_is_checked_at_execution(lab):
    later = lab.folder / "admin.conf"
    script = lab.script(f"""
        from pyinfra.operations import server
        from pyinfra_cilium.deploys.cilium import cilium
        server.shell(commands=["cp {lab.cluster.kubeconfig} {later}"])
        cilium(kubeconfig="{later}")
    """)
    plan = run_dry(lab, BGP, deploy=script)
    assert "not there yet" in plan
    assert "+ CiliumBGPClusterConfig/cilium-bgp" in plan
    run_expecting_success(lab, BGP, deploy=script, hosts=2)
    assert list(get_cilium_objects(lab, "ciliumbgpclusterconfigs")) == ["cilium-bgp"]


def test_run_stops_when_confirmed_plan_changes(lab):
    script = lab.script("""
        from pyinfra.operations import server
        from pyinfra import host
        from pyinfra_cilium.deploys.cilium import cilium
        cli = f"{host.data.cilium_bin_dir}/cilium"
        server.shell(commands=[f"{cli} install --kubeconfig {host.data.cilium_kubeconfig}"])
        cilium(allow=["foreign-values"])
    """)
    output = run_expecting_failure(lab, {}, "--diff", deploy=script, stdin="\n")
    assert "the cluster changed after the plan was confirmed" in output
    assert len(lab.cluster.revisions()) == 1


def test_an_sshd_without_forwarding_needs_the_relay(lab):
    hosts = [lab.host("cp1", forwarding=False)]
    assert 'cilium_api_route="relay"' in assert_rejected(lab, hosts=hosts)
    run_expecting_success(lab, BGP | {"cilium_api_route": "relay", "_sudo": True}, hosts=hosts)
    assert get_agent_config_values(lab, "enable-bgp-control-plane") == {"true"}


@pytest.mark.sandbox
@pytest.mark.parametrize("path", ["/etc/kubernetes/admin.conf", "/etc/rancher/k3s/k3s.yaml"])
def test_the_distributions_kubeconfig_is_found(lab, path):
    host = lab.host("cp1", sandbox=True, cluster=None)
    host.path(path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(lab.cluster.kubeconfig, host.path(path))
    assert f"Cilium {DEFAULT_VERSION} (3 nodes)" in run_dry(
        lab, {"cilium_bin_dir": UNSET}, hosts=[host], cli=False
    )


def test_json_output_stays_clean(lab):
    result = run_deploy(lab, BGP, "--dry", "--json", cli=False)
    assert json.loads(result.stdout)["plan"][0]["hosts_with_change"] == ["cp1"]


def test_the_deploy_runs_by_its_dotted_name(lab):
    result = lab.run("pyinfra_cilium.deploys.cilium.cilium", "version=1.18.11", "--dry", cli=False)
    assert "Cilium 1.18.11 (3 nodes)" in result.output
    assert "1.20" in lab.run(DEPLOY, "--dry", "--data", "cilium_version=1.20").output
