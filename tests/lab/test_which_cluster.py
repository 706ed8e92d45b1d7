"""A run never changes another cluster than the one that the inventory means."""

import shutil

import pytest
import yaml

from lab.harness import UNSET
from tests.lab.support import (
    BGP,
    assert_no_changes,
    assert_rejected,
    get_problem_ids,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)

AFTER_OTHER_WORK = """
    from pyinfra.operations import server
    from pyinfra_cilium.deploys.cilium import cilium
    server.shell(commands=["true"])
    cilium()
"""


def test_the_name_is_recorded_and_another_is_refused(lab):
    run_expecting_success(lab, {"cilium_cluster": "prod"})
    assert_no_changes(lab, {"cilium_cluster": "prod"})
    staging = {"cilium_cluster": "staging", "cilium_allow": ["uninstall"]}
    for deploy in ("cilium", "uninstall", "istio"):
        output = assert_rejected(lab, staging, deploy=f"deploys/{deploy}.py")
        assert 'reaches the cluster "prod", and the inventory calls it "staging"' in output
    assert "[cluster-name]" in run_expecting_failure(lab, staging, deploy="deploys/status.py")
    assert 'set cilium_cluster="prod"' in assert_rejected(lab)
    run_expecting_success(lab, {"cilium_cluster": "live", "cilium_allow": ["cluster-name"]})
    assert_no_changes(lab, {"cilium_cluster": "live"})


def test_two_names_for_one_cluster_are_refused_before_either_is_recorded(lab):
    hosts = [(lab.host(name), {"cilium_cluster": name}) for name in ("staging", "prod")]
    assert "reach the same cluster" in assert_rejected(lab, hosts=hosts)


def test_unconfirmed_host_contributes_no_setting(lab):
    peers = {"cilium_bgp_neighbors__rack": [{"peer_address": "192.0.2.9", "peer_asn": 64512}]}
    staging, prod = lab.host("staging"), lab.host("prod", cluster=None)
    output = assert_rejected(lab, BGP, "-y", "--limit", "staging", hosts=[staging, (prod, peers)])
    assert "cilium_bgp_neighbors__rack would come from prod" in output
    down = peers | {"ssh_port": lab.dead_port}
    assert get_problem_ids(assert_rejected(lab, BGP, hosts=[staging, (prod, down)])) == {"unconfirmed-host"}
    run_expecting_success(lab, BGP, "--dry", "-y", "--limit", "staging", hosts=[staging, prod])


@pytest.mark.parametrize("form", ['(["@local"], {data})', '[("@local", {data})]'])
def test_host_in_two_clusters_is_refused(lab, form):
    data = {key: value for key, value in lab.host_data(lab.host()).items() if key.startswith("cilium_")}
    groups = (f"{name} = {form.format(data=data | {'cilium_context': name})}" for name in ("staging", "prod"))
    config = yaml.safe_load(lab.host().kubeconfig.read_text())
    config["contexts"] = [config["contexts"][0] | {"name": name} for name in ("staging", "prod")]
    lab.host().kubeconfig.write_text(yaml.safe_dump(config))
    inventory = lab.script("\n".join(groups), "clusters.py")
    output = assert_rejected(lab, {}, "--dry", "--limit", "staging", inventory=inventory, local=True)
    assert "give each cluster an inventory file of its own" in output


def test_a_cluster_that_exists_and_cannot_be_reached_is_an_error_after_other_operations_too(lab):
    deploy, host = lab.script(AFTER_OTHER_WORK), lab.host()
    worker = lab.host("worker", cluster=None)
    nowhere = {"cilium_kubeconfig": "/no/such"}
    output = assert_rejected(
        lab, {}, "--dry", "--limit", "worker", deploy=deploy, hosts=[host, (worker, nowhere)]
    )
    assert "It may exist on cp1" in output

    output = run_dry(lab, nowhere, deploy=deploy)
    assert "not there yet" in output
    assert "cilium_kubeconfig /no/such does not exist" in output

    host.kubeconfig.write_text(host.kubeconfig.read_text().replace(str(lab.cluster.port), str(lab.dead_port)))
    assert "cannot reach the API server" in assert_rejected(lab, {}, "--dry", deploy=deploy)


@pytest.mark.sandbox
def test_a_wrong_kubeconfig_on_a_host_that_has_a_cluster_is_an_error(lab):
    host = lab.host("cp1", sandbox=True)
    shutil.copy(lab.cluster.kubeconfig, host.path("/etc/kubernetes/admin.conf"))
    data = {"cilium_kubeconfig": "/etc/kubernetes/admin.cfg", "cilium_bin_dir": UNSET}
    output = assert_rejected(lab, data, "--dry", deploy=lab.script(AFTER_OTHER_WORK), hosts=[host], cli=False)
    assert "admin.cfg does not exist" in output
    assert "cp1 has /etc/kubernetes/admin.conf" in output
