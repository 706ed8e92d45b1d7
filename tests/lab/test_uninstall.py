"""The uninstall deploy. Only a host that is named after a node gets cleaned, and `node1` has a namespace."""

import pytest

from lab import node as nodes
from tests.cilium.support import store_revision
from tests.lab.support import (
    AGENTS,
    BGP,
    CONFIG,
    LEASE,
    SECRETS,
    assert_no_changes,
    assert_rejected,
    build_config_map,
    get_cilium_objects,
    get_pod_uids,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)

DEPLOY = {"deploy": "deploys/uninstall.py"}
ALLOW = {"cilium_allow": ["uninstall"]}
needs_namespaces = pytest.mark.skipif(not nodes.available(), reason="needs user and network namespaces")


@pytest.fixture
def node1(lab):
    with nodes.Node(lab.folder / "namespace", lab.host("node1", cluster=None)) as node:
        node.sh("ip link add name cilium_host type veth peer name cilium_net")
        (node.cni / "05-cilium.conflist").touch()
        yield node


@pytest.fixture(autouse=True)
def only_nodes_are_cleaned(lab):
    """These hosts are this very machine. The script stops at its first line unless `id` says root."""
    hosts = [lab.host("cp1"), lab.host("cp2")]
    for host in hosts:
        host.shim("id", 'touch "$HOME/cleaned"; echo 1000')
    yield
    assert not any((host.home / "cleaned").exists() for host in hosts)


def is_clean(node):
    return "cilium" not in node.sh("ip link; ls /etc/cni/net.d")


@needs_namespaces
@pytest.mark.smoke
def test_uninstall_shows_plan_and_deletes_only_owned_objects(lab, node1):
    team = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team"}}
    data = BGP | {"cilium_manifests": [team, build_config_map("ours", "team")]}
    run_expecting_success(lab, data)
    theirs = {
        "apiVersion": "cilium.io/v2",
        "kind": "CiliumLoadBalancerIPPool",
        "metadata": {"name": "theirs"},
    }
    lab.cluster.apply(theirs | {"spec": {"blocks": [{"cidr": "203.0.113.0/24"}]}})
    marks = {"network.cilium.io/ipv4-cilium-host": "10.0.0.1", "example.com/rack": "7"}
    lab.cluster.patch("/api/v1/nodes/node2", {"metadata": {"annotations": marks}})
    run = DEPLOY | {"hosts": [lab.host("cp1"), lab.host("node1")]}

    output = assert_rejected(lab, data, **run)
    assert 'set cilium_allow=["uninstall"]' in output
    assert "- DaemonSet/cilium" in output
    plan = run_dry(lab, data | ALLOW, **run)
    for line in ("- release cilium", "- ConfigMap/team/ours", "- CiliumBGPClusterConfig/", "- node1: link"):
        assert line in plan
    assert "not cleaned: node2, node3" in plan
    assert not is_clean(node1)

    mark = lab.cluster.mark()
    run_expecting_success(lab, data | ALLOW, **run)
    assert is_clean(node1)
    assert (lab.cluster.revisions(), get_pod_uids(lab), lab.cluster.config()) == ([], set(), {})
    assert list(get_cilium_objects(lab, "ciliumloadbalancerippools")) == ["theirs"]
    assert get_cilium_objects(lab, "ciliumbgpclusterconfigs") == {}
    assert lab.cluster.get("/api/v1/namespaces/team/configmaps/ours") is None
    assert lab.cluster.get("/api/v1/nodes/node2")["metadata"]["annotations"] == {"example.com/rack": "7"}
    deleted = [(w.resource, w.name) for w in lab.cluster.writes(since=mark) if w.verb == "delete"]
    assert not {"namespaces", "customresourcedefinitions"} & {resource for resource, _ in deleted}
    assert deleted.index(("daemonsets", "cilium")) < deleted.index(("configmaps", "ours"))

    assert_no_changes(lab, data, **run)
    run_expecting_success(lab, data)
    assert len(lab.cluster.agent_configs()) == 3


@needs_namespaces
def test_nodes_wait_for_the_agents_end_and_an_interrupted_run_is_finished(lab, node1):
    run_expecting_success(lab)
    run = DEPLOY | {"hosts": [lab.host("cp1"), lab.host("node1")]}
    pod = lab.cluster.path(lab.cluster.pods("k8s-app=cilium")[0] | {"apiVersion": "v1", "kind": "Pod"})
    lab.cluster.patch(pod, {"metadata": {"finalizers": ["example.com/slow"]}})
    assert "waited 1 s for the end of cilium-" in run_expecting_failure(
        lab, ALLOW | {"cilium_timeout": 1}, **run
    )
    assert not is_clean(node1)
    assert lab.cluster.get(AGENTS) is None

    lab.cluster.patch(pod, {"metadata": {"finalizers": None}})
    lab.host("node1").shim("ip", 'case $2 in del) echo busy >&2; exit 1;; esac; PATH=${PATH#*:} exec ip "$@"')
    assert "node1: busy" in run_expecting_failure(lab, ALLOW, **run)
    assert lab.cluster.get(CONFIG) is None
    assert lab.cluster.release()

    lab.host("node1").shim("ip", 'PATH=${PATH#*:} exec ip "$@"')
    run_expecting_success(lab, ALLOW, **run)
    assert is_clean(node1)
    assert (lab.cluster.revisions(), lab.cluster.get(LEASE)) == ([], None)


def test_uninstall_is_refused_for_inactive_hosts_or_foreign_release(lab):
    run_expecting_success(lab)
    assert "without --limit" in assert_rejected(lab, ALLOW, "-y", "--limit=cp1", hosts=2, **DEPLOY)
    assert "without --limit" in assert_rejected(lab, ALLOW, "-y", "--exclude=cp2", hosts=2, **DEPLOY)
    hosts = [lab.host("cp1"), (lab.host("cp2"), {"ssh_port": lab.dead_port})]
    assert "cp2 cannot be reached" in assert_rejected(lab, ALLOW, hosts=hosts, **DEPLOY)
    lab.cluster.patch(AGENTS, {"metadata": {"labels": {"helm.toolkit.fluxcd.io/name": "cilium"}}})
    assert "managed by Flux" in assert_rejected(lab, ALLOW, **DEPLOY)


@pytest.mark.parametrize("status", ["pending-upgrade", "uninstalling"])
def test_unfinished_release_is_removed_with_objects_of_previous_revision(lab, status):
    """From a laptop, which is no node."""
    run_expecting_success(lab, {"cilium_extra_values": {"hubble": {"relay": {"enabled": True}}}})
    first = lab.cluster.release()
    without_relay = "\n---\n".join(d for d in first["manifest"].split("\n---\n") if "hubble-relay" not in d)
    store_revision(lab, first | {"version": 2, "manifest": without_relay}, status)
    lab.cluster.set_node("node3", dead=True)
    output = run_expecting_success(lab, ALLOW, local=True, **DEPLOY)
    assert "not cleaned: node1, node2, node3" in output
    assert lab.cluster.items(f"{SECRETS}?labelSelector=owner=helm") == []
    assert lab.cluster.items("/apis/apps/v1/deployments?labelSelector=app.kubernetes.io/part-of=cilium") == []
