"""Several clusters change one after another."""

import pytest

from lab.cluster import Cluster
from lab.sim.objects import is_agent
from tests.lab.support import assert_rejected, get_problem_ids, run_expecting_failure, run_expecting_success

DEBUG = {"cilium_debug": True}


@pytest.fixture(scope="module")
def second_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("prod") / "cluster")
    yield cluster
    cluster.close()


@pytest.fixture
def prod(second_cluster):
    second_cluster.reset()
    return second_cluster


@pytest.fixture
def hosts(lab, prod):
    """Makes an inventory in which staging, the lab's own cluster, comes first."""
    made = {"staging": [lab.host("s1"), lab.host("s2")], "prod": [lab.host("p1", cluster=prod)]}

    def inventory(**data):
        return [
            (host, {"cilium_cluster": name, **data.get(name, {})}) for name in made for host in made[name]
        ]

    run_expecting_success(lab, hosts=inventory())
    return inventory


def list_debug_values(cluster):
    return sorted(config["debug"] for config in cluster.agent_configs().values())


def test_a_change_that_fails_on_one_cluster_does_not_reach_the_next(lab, prod, hosts):
    lab.cluster.faults.crash(lambda pod, config: is_agent(pod) and config["debug"] == "true")
    for flags in (["-y"], ["-y", "--parallel=1"], ["-y", "--no-wait"]):
        mark = prod.mark()
        output = run_expecting_failure(lab, DEBUG, *flags, hosts=hosts())
        assert 'nothing was changed, since "staging" has failed' in output
        assert prod.writes(since=mark) == []
    assert 'goes after: "staging"' in output


def test_stages_override_inventory_order_and_pause_blocks_later_stages(lab, prod, hosts):
    assert get_problem_ids(assert_rejected(lab, DEBUG, hosts=hosts(prod={"cilium_stage": 1}))) == {"stage"}
    staged = hosts(staging={"cilium_stage": 20}, prod={"cilium_stage": 10, "cilium_pause": True})
    output = run_expecting_success(lab, DEBUG, "-y", "--parallel=1", hosts=staged)
    assert 'left alone, since the rollout on "prod" is paused' in output
    assert (list_debug_values(prod), list_debug_values(lab.cluster)) == (
        ["false", "false", "true"],
        ["false"] * 3,
    )

    output = run_expecting_success(
        lab, DEBUG, hosts=hosts(staging={"cilium_stage": 1}, prod={"cilium_stage": 1})
    )
    assert "waiting for" not in output
    assert list_debug_values(prod) == list_debug_values(lab.cluster) == ["true"] * 3


def test_serial_runs_never_wait_for_a_host_that_cannot_start(lab, prod, hosts):
    run_expecting_success(lab, DEBUG, "-y", "--serial", hosts=hosts())
    assert list_debug_values(prod) == list_debug_values(lab.cluster) == ["true"] * 3


def test_unreachable_earlier_stage_stops_later_stage(lab, prod, hosts):
    staged = hosts(staging={"cilium_stage": 1, "ssh_port": lab.dead_port}, prod={"cilium_stage": 2})
    mark = prod.mark()
    assert '"staging" goes before this cluster and none of its hosts' in run_expecting_failure(
        lab, DEBUG, hosts=staged
    )
    assert prod.writes(since=mark) == []
