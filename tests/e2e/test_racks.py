"""The example of two racks, and the same cluster from a laptop."""

import json

from lab import upstream
from lab.process import wait_for
from lab.real import images, router
from lab.real.cluster import RealCluster
from tests.e2e.support import DEPLOY, URL, assert_traffic_flows, build_load_balancer, build_workload

INVENTORY = "inventories/racks/inventory.py"


def test_two_racks_advertise_both_address_families(tmp_path):
    router.shell(f"""
        ip address add 192.0.2.101/24 dev {router.BRIDGE}
        ip address add 2001:db8::101/64 dev {router.BRIDGE} nodad preferred_lft 0
    """)
    data = {"cilium_chart": upstream.CHARTS / f"cilium-{images.NEW}.tgz"}

    def run(deploy, *flags, inventory=INVENTORY, **more):
        print(result := cluster.start(deploy, data | more, *flags, inventory=inventory).wait(600))
        return result

    with RealCluster(kube_proxy=None, dual_stack=True) as cluster:
        cluster.boot()
        for node, rack in {"node1": "a", "node2": "a", "node3": "b"}.items():
            cluster.kubectl(f"label node {node} topology.kubernetes.io/zone=rack-{rack}")
        installed = run(DEPLOY, "-y")
        assert installed.code == 0
        assert "BGP sessions: 6/6 established" in installed.output
        assert "node3 → 2001:db8::101" in installed.output

        service = build_load_balancer("web")
        service["spec"]["ipFamilyPolicy"] = "RequireDualStack"
        cluster.apply(build_workload("DaemonSet", "web"), service)
        cluster.kubectl("rollout status daemonset/web --timeout 120s")
        wait_for(lambda: router.answers(URL), 60, 0.5)
        router.shell("curl -gfm 2 --retry 5 --noproxy '*' 'http://[2001:db8:100::]/hostname'")
        assert_traffic_flows(cluster)
        assert ": no change" in run(DEPLOY, "-y").output

        kubeconfig, report = tmp_path / "config", tmp_path / "status.json"
        kubeconfig.write_text(cluster.machines[0].run("cat /etc/kubernetes/admin.conf"))
        laptop = {"inventory": "@kube/kubernetes-admin@kubernetes", "cilium_kubeconfig": kubeconfig}
        assert run("deploys/verify.py", "-y", **laptop).code == 0
        waiting = build_load_balancer("waiting")
        waiting["metadata"]["annotations"] = {"lbipam.cilium.io/ips": "203.0.113.1"}
        cluster.apply(waiting)
        status = run("deploys/status.py", cilium_report=report)
        assert status.code == 0
        assert "3 of 3 asked" in status.output
        assert "default/waiting: No pool exists" in status.output
        assert json.loads(report.read_text())["clusters"][0]["outcome"] == "healthy"
