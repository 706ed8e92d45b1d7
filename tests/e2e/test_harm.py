"""Harmful changes are refused or undone, and harmless ones are left alone, on one cluster."""

import threading
import time

import pytest

from lab.process import wait_for
from lab.real import router
from lab.real.cluster import RealCluster
from tests.e2e.support import (
    DEPLOY,
    URL,
    accepts_ssh,
    assert_traffic_flows,
    build_load_balancer,
    build_policy,
    build_port_rule,
    build_settings,
    build_workload,
    get_agent_uids,
    run_expecting_failure,
    run_expecting_success,
    start_web,
)

FIREWALL = {"hostFirewall": {"enabled": True}}
FROM_THE_ROUTER = {"fromCIDR": [f"{router.ADDRESS}/32"]}
WEB = {"matchLabels": {"app": "web"}}
# A pod that is Ready only while it reaches the web servers.
CURL = {"exec": {"command": ["curl", "-sfm1", "web/hostname"]}, "periodSeconds": 3, "timeoutSeconds": 5}
SHOP = build_workload("Deployment", "shop", readinessProbe=CURL)


def build_host_policy(*ingress, **more):
    return build_policy("hosts", nodeSelector={}, ingress=[{"fromEntities": ["cluster"]}, *ingress], **more)


def build_manifest_settings(*objects, **more):
    return build_settings(cilium_manifests=list(objects), **more)


@pytest.fixture(scope="module")
def installed():
    with RealCluster() as cluster:
        cluster.boot()
        run_expecting_success(cluster, build_manifest_settings())
        start_web(cluster)
        cluster.apply(SHOP)
        cluster.kubectl("rollout status deployment/shop --timeout 60s")
        yield cluster


@pytest.fixture
def cluster(installed):
    assert_traffic_flows(installed)
    return installed


def assert_restored(cluster, data):
    assert_traffic_flows(cluster)
    assert ": no change" in run_expecting_success(cluster, data)


REFUSED = {
    "tunnel port": ("interruption", build_settings(values={"tunnelPort": 8999})),
    "geneve": ("interruption", build_settings(values={"tunnelProtocol": "geneve"})),
    "no node for the agents": ("no-agent", build_settings(values={"nodeSelector": {"no": "such"}})),
    "deny all at the host firewall": (
        "lock-out",
        build_settings(values=FIREWALL | {"policyEnforcementMode": "always"}),
    ),
    "a host policy without SSH": ("lock-out", build_manifest_settings(build_host_policy(), values=FIREWALL)),
}


@pytest.mark.parametrize(("check", "data"), REFUSED.values(), ids=REFUSED)
def test_known_harmful_change_is_refused(cluster, check, data):
    output = run_expecting_failure(cluster, data)
    assert f"[{check}]" in output
    assert "nothing was changed" in output


UNDONE = {
    "wrong ASN": ("BGP (node1, node2, node3)", build_settings(cilium_bgp_peer_asn=64999)),
    "geneve, allowed": (
        "new pod (",
        build_settings(values={"tunnelProtocol": "geneve"}, cilium_allow=["interruption", "module"]),
    ),
    "wrong router": ("192.0.2.99", build_settings(cilium_bgp_peer_address="192.0.2.99")),
    "a password that the router lacks": ("BGP (", build_settings(cilium_bgp_password="hunter2")),
    "a policy that forgets the world": (
        "LoadBalancer (default/web)",
        build_manifest_settings(
            build_policy("web", endpointSelector=WEB, ingress=[{"fromEntities": ["cluster"]}])
        ),
    ),
    "a policy that forgets a client": (
        "no longer Ready: default/shop",
        build_manifest_settings(
            build_policy("web", endpointSelector=WEB, ingress=[{"fromEntities": ["world"]}])
        ),
    ),
    "a policy that denies DNS": (
        "DNS (",
        build_manifest_settings(
            build_policy(
                "no-dns",
                endpointSelector={},
                egressDeny=[build_port_rule(53)],
                egress=[{"toEntities": ["all"]}],
            )
        ),
    ),
}


@pytest.mark.parametrize(("sign", "data"), UNDONE.values(), ids=UNDONE)
def test_harmful_change_is_rolled_back(cluster, sign, data):
    with router.Requests(URL):
        output = run_expecting_failure(cluster, data)
    assert sign in output
    assert "traffic flows again" in output
    assert_restored(cluster, build_manifest_settings())


def test_crashing_agent_restarts_only_canary(cluster):
    before = get_agent_uids(cluster)
    output = run_expecting_failure(
        cluster, build_settings(values={"extraConfig": {"ipv4-range": "nonsense"}}, cilium_canary="node3")
    )
    assert "level=fatal" in output
    assert "the change reached 1 of 3 nodes: node3" in output
    assert len(before & get_agent_uids(cluster)) == 2
    assert_restored(cluster, build_manifest_settings())


AT_THE_CANARY = {
    "enforcement without policies": ("running pod (default/web-", {"policyEnforcementMode": "always"}),
    # This agent becomes Ready, and the CNI plugin cannot find it.
    "a hidden agent": ("new pod (", {"extraArgs": ["--socket-path=/var/run/cilium/other.sock"]}),
}


@pytest.mark.parametrize(("sign", "values"), AT_THE_CANARY.values(), ids=AT_THE_CANARY)
def test_traffic_regression_restarts_only_canary(cluster, sign, values):
    before = get_agent_uids(cluster)
    output = run_expecting_failure(cluster, build_settings(values=values))
    assert sign in output
    assert "the change reached 1 of 3 nodes" in output
    assert len(before & get_agent_uids(cluster)) == 2
    assert_restored(cluster, build_manifest_settings())


def test_paused_rollout_is_reverted_and_killed_rollout_resumes(cluster):
    before, data = (
        get_agent_uids(cluster),
        build_manifest_settings(values={"podAnnotations": {"change": "1"}}),
    )
    assert "paused: only" in run_expecting_success(cluster, data | {"cilium_pause": True})
    assert "has been paused on" in run_expecting_failure(cluster, data, deploy="deploys/status.py")
    run_expecting_success(cluster, build_manifest_settings())
    assert len(before & get_agent_uids(cluster)) == 2

    run = cluster.start(DEPLOY, data, "-y")
    run.wait_for_output("wave 2 of 2", 120)
    run.kill()
    assert "traffic flows\n" in run_expecting_success(cluster, data)
    assert not before & get_agent_uids(cluster)
    assert cluster.get("daemonset cilium -n kube-system")["spec"]["updateStrategy"]["type"] == "RollingUpdate"


def iter_harmless_changes():
    """Each adds to those before it."""
    inside = {
        "ingress": [{"fromEntities": ["cluster"]}],
        "egress": [{"toEntities": ["cluster", "kube-apiserver"]}],
    }
    default_deny = [
        build_policy("inside", endpointSelector={}, **inside),
        build_policy("web", endpointSelector=WEB, ingress=[build_port_rule(8080)]),
    ]
    yield {"cilium_manifests": default_deny}
    yield {"cilium_extra_values": {"bpf": {"mapDynamicSizeRatio": 0.003}}}
    yield {"cilium_export_pod_cidr": False}
    yield {"cilium_export_pod_cidr": True}
    yield {"cilium_bgp_lb_cidr": "198.51.100.0/25"}
    yield {"cilium_bgp_lb_cidr": "198.51.100.0/24"}
    routers = [{"peer_address": address, "peer_asn": router.ASN} for address in (router.ADDRESS, "192.0.2.2")]
    yield {"cilium_bgp_neighbors": routers}
    yield {"cilium_bgp_neighbors": routers[:1]}
    for number in range(3):
        pool = {"name": "spare", "cidrs": [f"203.0.113.{64 * number}/26"]}
        yield {"cilium_loadbalancer_ip_pools": [pool]}
        note = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": f"note-{number}"}}
        yield {"cilium_manifests": [*default_deny, note]}
    yield {"cilium_loadbalancer_ip_pools": []}
    for operator in ({"replicas": 1}, {"replicas": 2}, {"replicas": 2, "podLabels": {"team": "net"}}):
        yield {"cilium_extra_values": {"bpf": {"mapDynamicSizeRatio": 0.003}, "operator": operator}}
    yield {"cilium_manifests": []}
    yield {"cilium_extra_values": {"operator": {"replicas": 2}}}


def test_harmless_changes_are_kept_under_workload_churn(cluster):
    ended = threading.Event()

    def churn():
        while not ended.is_set():
            cluster.apply(build_workload("Deployment", "guest"), build_load_balancer("guest"))
            ended.wait(8)
            cluster.kubectl("delete deployment,service guest")
            ended.wait(3)

    changes, data = list(iter_harmless_changes()), build_manifest_settings(cilium_verify_urls=[URL])
    assert len(changes) == 20
    guests = threading.Thread(target=churn)
    guests.start()
    try:
        with router.Requests(URL):
            for change in changes:
                data |= change
                assert "traffic flows\n" in run_expecting_success(cluster, data)
    finally:
        ended.set()
        guests.join()


@pytest.fixture
def firewalled(cluster):
    """The settings of a host firewall that lets us in."""
    data = build_manifest_settings(build_host_policy(FROM_THE_ROUTER), values=FIREWALL)
    run_expecting_success(cluster, data)
    before = get_agent_uids(cluster)
    yield data
    assert_restored(cluster, data)
    assert get_agent_uids(cluster) == before
    for pod in cluster.get("pods -n kube-system -l k8s-app=cilium")["items"]:
        endpoints = cluster.kubectl(
            f"-n kube-system exec {pod['metadata']['name']} -- cilium-dbg endpoint list"
        )
        assert "Audit" not in endpoints


@pytest.mark.parametrize("is_killed", [False, True], ids=["the run lives", "the run is killed"])
def test_watchdog_restores_ssh_after_undetected_lock_out(cluster, firewalled, is_killed):
    from_elsewhere = {"fromCIDR": ["203.0.113.0/24"], **build_port_rule(22)}
    data = build_manifest_settings(build_host_policy(from_elsewhere), values=FIREWALL)
    run = cluster.start(DEPLOY, data, "-y")
    wait_for(lambda: not any(map(accepts_ssh, cluster.machines)), 90, 0.5)
    if is_killed:
        run.kill()
    wait_for(lambda: all(map(accepts_ssh, cluster.machines)), 90, 0.5)
    result = (cluster.start(DEPLOY, data, "-y") if is_killed else run).wait(400)
    print(result)
    assert result.code != 0
    assert "undone: CiliumClusterwideNetworkPolicy/hosts" in result.output
    assert "traffic flows again" in result.output


ONLY_DNS_GOES_OUT = build_manifest_settings(
    build_host_policy(FROM_THE_ROUTER, egress=[build_port_rule(53)]), values=FIREWALL
)


def test_rollback_reaches_nodes_when_policy_blocks_api(cluster, firewalled):
    for worker in cluster.machines[1:]:
        # A connection that is older than the firewall may get past it. The restart also leaves the agents
        # not Ready for a while, and their nodes need a way back in all the same.
        worker.run("systemctl restart kubelet")
    output = run_expecting_failure(cluster, ONLY_DNS_GOES_OUT)
    assert "3 nodes will open the host firewall" in output
    assert "undone: CiliumClusterwideNetworkPolicy/hosts" in output
    assert "traffic flows again" in output


@pytest.fixture
def kubelets_on_port_53(cluster, firewalled):
    """The workers' kubelets reach the API through a port that the policy leaves open. The agents do not."""
    first, *workers = cluster.machines
    rule = f"PREROUTING -t nat -d {first.address} -p tcp --dport 53 -j DNAT --to {first.address}:6443"

    def move_kubelets(old, new):
        for worker in workers:
            worker.run(f"sed -i 's/:{old}$/:{new}/' /etc/kubernetes/kubelet.conf; systemctl restart kubelet")
        # A kubelet that has just started reports its pods as not Ready, until it has probed them.
        time.sleep(10)
        cluster.kubectl("wait --for condition=Ready pods --all --all-namespaces --timeout 120s")

    first.run(f"iptables -I {rule}")
    move_kubelets(6443, 53)
    yield
    move_kubelets(53, 6443)
    first.run(f"iptables -D {rule}")


@pytest.mark.parametrize("allowed", [[], ["traffic"]], ids=["by default", "with traffic allowed"])
def test_rollback_reaches_agents_when_policy_blocks_only_their_api_access(
    cluster, kubelets_on_port_53, allowed
):
    output = run_expecting_failure(cluster, ONLY_DNS_GOES_OUT | {"cilium_allow": allowed})
    assert "no longer heard by the API" not in output
    assert "undone: CiliumClusterwideNetworkPolicy/hosts" in output
    # The probes are faster than the watchdog, and their rollback can still reach an agent on its old watch.
    if allowed:
        assert "to open and close again on node2, node3" in output
    assert "traffic flows again" in output
