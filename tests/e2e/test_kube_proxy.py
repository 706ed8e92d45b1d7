"""kube-proxy is taken from a cluster that carries traffic."""

import pytest

from lab.real import router
from lab.real.cluster import RealCluster
from tests.e2e.clients import count_requests, start_workloads
from tests.e2e.support import URL, assert_traffic_flows, build_settings, kill_at, run_expecting_success

DATA = build_settings(cilium_kube_proxy_replacement=True)


@pytest.fixture(params=["iptables", "nftables"])
def cluster(request):
    with RealCluster(kube_proxy=request.param) as cluster:
        cluster.boot()
        run_expecting_success(cluster, DATA)
        start_workloads(cluster)
        assert_traffic_flows(cluster, seconds=60)
        yield cluster


def test_kube_proxy_removal_loses_no_request_and_survives_kubeadm_upgrade(cluster):
    data = DATA | {"cilium_remove_kube_proxy": True}
    count_requests(cluster)
    with router.Requests(URL) as balanced, router.Requests("http://192.0.2.13:30080/hostname") as by_port:
        kill_at(cluster, "before any other node is touched", data)
        assert "traffic flows\n" in run_expecting_success(cluster, data)
    assert (count_requests(cluster)[1], balanced.lost, by_port.lost) == (0, 0, 0)
    for machine in cluster.machines:
        chains = {
            word for word in machine.run("iptables-save; ip6tables-save").split() if word.startswith(":KUBE")
        }
        assert chains == {":KUBE-FIREWALL", ":KUBE-KUBELET-CANARY", ":KUBE-IPTABLES-HINT"}
        assert "kube-proxy" not in machine.run("nft list tables")

    assert "Skipping" in cluster.machines[0].run("kubeadm upgrade node phase addon kube-proxy")
    assert "kube-proxy" not in cluster.kubectl("-n kube-system get daemonsets")
    assert ": no change" in run_expecting_success(cluster, data)
