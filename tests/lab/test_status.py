"""The status deploy. No run here has -y or anything on standard input, unless it says so."""

import re

import pytest

from lab.process import wait_for
from lab.sim.objects import is_agent
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION
from tests.cilium.support import store_revision
from tests.lab.support import (
    AGENTS,
    BGP,
    CONFIG,
    get_cilium_objects,
    run_expecting_failure,
    run_expecting_success,
    run_without_writes,
)

STATUS = "deploys/status.py"


def run_status(run, lab, data=None, **options):
    output = run_without_writes(run, lab, data, "--diff", deploy=STATUS, **options)
    assert "skip this step with -y" not in output
    return re.sub(" +", " ", output)


@pytest.mark.smoke
def test_the_table_follows_the_cluster_and_the_inventory(lab):
    run_expecting_success(lab, BGP | {"cilium_bgp_wait": True})
    (lab.host().bin / "cilium").unlink()
    output = run_status(run_expecting_success, lab, BGP, hosts=2, cli=False)
    assert f"Cilium {DEFAULT_VERSION} (3 nodes): healthy" in output
    assert "DaemonSet/cilium 3/3 available, 3 up to date" in output
    assert "BGP sessions 3/3 established" in output
    assert "0/256 addresses used" in output

    output = run_status(
        run_expecting_failure, lab, BGP | {"cilium_bgp_peer_asn": 64600, "cilium_version": "1.19.4"}
    )
    assert "not fully checked" in output and "[downgrade]" in output
    output = run_status(
        run_expecting_failure, lab, BGP | {"cilium_bgp_peer_asn": 64600, "cilium_debug": True}
    )
    assert "): drifted" in output
    assert "! CiliumBGPClusterConfig/cilium-bgp" in output and "debug.enabled" in output

    lab.cluster.patch(CONFIG, {"data": {"debug": "true"}})
    output = run_status(run_expecting_failure, lab, BGP)
    assert "! cilium-config debug: true → false (drift)" in output
    assert "inventory no change" in output
    run_status(run_expecting_success, lab, BGP | {"cilium_allow": ["drift"]})

    lab.cluster.faults.bgp_down("192.0.2.1")
    wait_for(lambda: "established" not in str(get_cilium_objects(lab, "ciliumbgpnodeconfigs")))
    output = run_status(run_expecting_failure, lab, BGP | {"cilium_allow": ["drift"]})
    assert "): unhealthy" in output
    assert "node2 → 192.0.2.1 (AS 64512): active" in output


def test_foreign_release_is_checked_for_health_but_not_drift(lab):
    run_expecting_success(lab)
    lab.cluster.patch(AGENTS, {"metadata": {"labels": {"helm.toolkit.fluxcd.io/name": "cilium"}}})
    assert "managed by Flux" in run_status(run_expecting_success, lab, {"cilium_debug": True})
    store_revision(lab, lab.cluster.release(), "failed")
    assert "! release revision 1, failed" in run_status(run_expecting_failure, lab)

    # Argo CD leaves no release.
    lab.cluster.delete("/api/v1/namespaces/kube-system/secrets/sh.helm.release.v1.cilium.v1")
    lab.cluster.faults.crash()
    wait_for(lambda: not lab.cluster.get(AGENTS)["status"].get("numberAvailable"))
    output = run_status(run_expecting_failure, lab)
    assert "! DaemonSet/cilium 0/3 available" in output
    assert " Deployment/cilium-operator 2/2 available" in output


def test_every_cluster_gets_its_table_before_the_run_fails(lab):
    run_expecting_success(lab)
    lost = {"cilium_cluster": "lost", "cilium_kubeconfig": str(lab.folder / "none")}
    hosts = [(lab.host("far"), lost), (lab.host("cp1"), {"cilium_cluster": "prod"})]
    output = run_status(run_expecting_failure, lab, hosts=hosts)
    assert 'Cilium on "lost": not fully checked' in output
    assert 'on "prod" (3 nodes): healthy' in output
    run_status(run_expecting_success, lab, hosts=hosts[1:], local=True)


def test_status_runs_after_earlier_operations_and_blocks_later_ones(lab):
    assert "! release not installed" in run_status(run_expecting_failure, lab)
    later = lab.script("from pyinfra.operations import files\nfiles.file(path='reached')")
    run_expecting_failure(lab, None, later, "-y", deploy=STATUS)
    assert not (lab.host().home / "reached").exists()

    assert "(3 nodes): healthy" in run_expecting_success(lab, None, STATUS, "-y")
    run_expecting_success(lab, None, later, deploy=STATUS, stdin="\n")
    assert (lab.host().home / "reached").exists()


def test_status_lists_cause_first_and_is_truncated(lab):
    run_expecting_success(lab, BGP | {"cilium_bgp_wait": True})
    lab.cluster.add_nodes(9)
    lab.cluster.wait_for_rollout()
    spec = {"type": "LoadBalancer", "loadBalancerClass": "example.com/other", "ports": [{"port": 80}]}
    lab.cluster.apply(
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "shop", "namespace": "default"},
            "spec": spec,
        }
    )
    lab.cluster.patch("/api/v1/nodes/node5", {"spec": {"unschedulable": True}})
    lab.cluster.faults.degraded("loader")
    lab.cluster.faults.crash(
        lambda pod, _: is_agent(pod) and pod["spec"]["nodeName"] == "node2", 'level=fatal msg="no BPF"'
    )
    wait_for(lambda: lab.cluster.get(AGENTS)["status"].get("numberAvailable") == 11)

    table = run_status(run_expecting_failure, lab, BGP).partition("): unhealthy\n")[2].partition("next: ")
    first, pod, fatal, *rest = table[0].splitlines()
    assert "! DaemonSet/cilium 11/12 available" in first
    assert "on node2: CrashLoopBackOff" in pod
    assert 'level=fatal msg="no BPF"' in fatal
    for text in (
        "node2 → 192.0.2.1 (AS 64512): no agent runs",
        "asked have loader degraded",
        "? cordoned nodes node5",
        "default/shop: the class example.com/other is another controller's",
        "through cp1",
    ):
        assert any(text in line for line in rest)
    assert len(rest) < 20
    assert "deploys/verify.py" in table[2]
