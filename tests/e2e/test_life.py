"""A cluster's life: install, upgrade, rollback, nodes that come and go, uninstall and takeover."""

from lab.process import wait_for
from lab.real import images, router
from lab.real.cluster import RealCluster
from tests.e2e.support import (
    URL,
    assert_traffic_flows,
    build_settings,
    build_workload,
    get_agent_uids,
    install_with_cli,
    run_expecting_failure,
    run_expecting_success,
    start_web,
)

EARLIER_NETWORK = """{"cniVersion": "0.4.0", "name": "earlier", "plugins": [
    {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}}]}"""


def start_pod_on_an_earlier_network(cluster):
    node = cluster.machines[1]
    node.run("mkdir -p /opt/cni/bin /etc/cni/net.d; cp /usr/lib/cni/* /opt/cni/bin")
    node.run("cat >/etc/cni/net.d/10-earlier.conflist", EARLIER_NETWORK)
    cluster.apply(build_workload("Deployment", "earlier"))
    cluster.kubectl("rollout status deployment/earlier --timeout 90s")


def test_cluster_keeps_traffic_from_install_to_uninstall():
    with RealCluster() as cluster:
        cluster.boot()
        start_pod_on_an_earlier_network(cluster)
        output = run_expecting_success(cluster, build_settings(images.OLD))
        assert "BGP sessions: 3/3 established" in output
        assert "probing traffic on 3 nodes" in output
        restart = next(
            line for line in output.splitlines() if "kubectl -n default delete pod earlier-" in line
        )
        cluster.machines[0].run(restart)
        start_web(cluster)
        assert ": no change" in run_expecting_success(cluster, build_settings(images.OLD))

        with router.Requests(URL) as requests:
            assert "traffic flows\n" in run_expecting_success(cluster, build_settings())
        assert requests.lost <= requests.sent / 100

        joiner = cluster.add_machine()
        cluster.join(joiner)
        cluster.machines[2].power_off()
        cluster.machines[2].power_on()
        cluster.kubectl(f"wait --for condition=Ready node/{joiner.name} --timeout 180s")
        assert_traffic_flows(cluster, seconds=180)
        wait_for(lambda: not cluster.start("deploys/verify.py", build_settings(), "-y").wait().code, 120)
        assert f"{joiner.name}  ok" in run_expecting_success(
            cluster, build_settings(), deploy="deploys/verify.py"
        )

        joiner.power_off()
        cluster.kubectl(f"wait --for condition=Ready=Unknown node/{joiner.name} --timeout 120s")
        output = run_expecting_success(cluster, build_settings(cilium_export_pod_cidr=False))
        assert "[dead-node]" in output
        assert "traffic flows\n" in output
        cluster.kubectl(f"delete node {joiner.name}")
        cluster.kubectl(f"delete pods -A --field-selector spec.nodeName={joiner.name} --force")

        run_expecting_success(
            cluster, build_settings(cilium_allow=["uninstall"]), deploy="deploys/uninstall.py"
        )
        assert get_agent_uids(cluster) == set()
        for machine in cluster.machines[:3]:
            assert "cilium" not in machine.run("ip link; iptables-save; ls /etc/cni/net.d").lower()


def test_takeover_of_a_dual_stack_cluster_with_native_routing_and_l2_announcements():
    url = "http://192.0.2.200/hostname"
    values = {
        "cluster": {"name": "kubernetes"},
        "kubeProxyReplacement": True,
        "k8sServiceHost": "192.0.2.11",
        "k8sServicePort": 6443,
        "routingMode": "native",
        "autoDirectNodeRoutes": True,
        "ipam": {"mode": "kubernetes"},
        "ipv4NativeRoutingCIDR": "10.244.0.0/16",
        "ipv6": {"enabled": True},
        "ipv6NativeRoutingCIDR": "fd00:1::/56",
        "l2announcements": {"enabled": True},
        "bpf": {"masquerade": True},
    }
    l2 = {
        "cilium_loadbalancer_ip_pools": [{"name": "lan", "cidrs": ["192.0.2.200/29"]}],
        "cilium_l2_announcement_policies": [{"name": "lan", "spec": {"loadBalancerIPs": True}}],
    }
    with RealCluster(kube_proxy=None, dual_stack=True) as cluster:
        cluster.boot()
        install_with_cli(cluster, images.NEW, "-f values.json", values)
        cluster.kubectl("-n kube-system rollout status daemonset/cilium deployment/coredns --timeout 240s")

        assert "traffic flows\n" in run_expecting_success(cluster, build_settings(base=l2, values=values))
        start_web(cluster, url)
        assert_traffic_flows(cluster, url)
        assert "pod to pod, IPv6" in run_expecting_success(
            cluster, build_settings(base=l2, values=values), deploy="deploys/verify.py"
        )

        assert ": no change" in run_expecting_success(
            cluster, build_settings(base=l2, values=values, _use_sudo_login=True)
        )
        without_proxy = values | {"kubeProxyReplacement": False}
        assert "[kube-proxy]" in run_expecting_failure(cluster, build_settings(base=l2, values=without_proxy))

        # A virtual link passes segments of any size for as long as they have not been cut up yet.
        for machine in cluster.machines:
            machine.run("ethtool --offload eth0 tso off gso off")
        with router.Requests(url):
            output = run_expecting_failure(cluster, build_settings(base=l2, values=values | {"MTU": 9000}))
        assert "large UDP (" in output
        assert "traffic flows again" in output
        assert_traffic_flows(cluster, url)
