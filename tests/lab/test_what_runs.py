"""A run is judged by the agents that run, and not by what Helm has stored."""

import random
import signal

import pytest

from lab.process import wait_for
from lab.sim.objects import image, is_agent
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION, MINORS
from tests.cilium.support import store_revision
from tests.lab.support import (
    AGENTS,
    BGP,
    LEASE,
    SECRETS,
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_problem_ids,
    kill_run,
    list_agent_tags,
    list_revision_versions,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
    start_deploy,
)

PATCH_1_17, PATCH_1_18 = MINORS[1, 17].patch, MINORS[1, 18].patch
STATUS = "deploys/status.py"
POISON = {"cilium_config_extra_vars": {"poison": "1"}}


def inject_poison_crash(lab):
    lab.cluster.faults.crash(lambda pod, config: is_agent(pod) and "poison" in config)


def assert_rolled_back(lab):
    assert (len(lab.cluster.agent_configs()), get_agent_config_values(lab, "poison")) == (3, {None})
    assert ("poison" in lab.cluster.config(), lab.cluster.release()["info"]["status"]) == (False, "deployed")


def test_interrupted_intermediate_version_is_finished_before_next(lab):
    run_expecting_success(lab, {"cilium_version": PATCH_1_17})
    target = {"cilium_version": "1.19.5"}
    lab.cluster.faults.stall(lambda pod, _: is_agent(pod) and "v1.18" in image(pod))
    run = start_deploy(lab, target)
    run.wait_for_output("agents 0/3")
    kill_run(lab, run, signal.SIGINT)
    assert list_agent_tags(lab) == [f"v{PATCH_1_17}", f"v{PATCH_1_17}", f"v{PATCH_1_18}"]
    assert f"Cilium {PATCH_1_17} and {PATCH_1_18}" in run_expecting_failure(lab, target, deploy=STATUS)

    run = start_deploy(lab, target)
    run.wait_for_output(f"finishing the rollout of Cilium {PATCH_1_18}")
    run.wait_for_output("agents 0/3")
    assert f"Cilium {PATCH_1_17} → {PATCH_1_18} → 1.19.5" in run.output
    assert list_revision_versions(lab) == [PATCH_1_17, PATCH_1_18]
    lab.cluster.faults.clear()
    assert (run.wait().code, list_agent_tags(lab)) == (0, ["v1.19.5"] * 3)


def test_upgrade_stops_at_intermediate_version_with_on_delete_strategy(lab):
    on_delete = {"cilium_extra_values": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": None}}}
    run_expecting_success(lab, on_delete | {"cilium_version": PATCH_1_17})
    for _ in range(2):
        assert "delete its 3 old pods" in run_expecting_failure(lab, on_delete | {"cilium_version": "1.19.5"})
    assert (list_revision_versions(lab), list_agent_tags(lab)) == (
        [PATCH_1_17, PATCH_1_18],
        [f"v{PATCH_1_17}"] * 3,
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_last_healthy_revision_survives_any_interruptions(lab, seed):
    rng = random.Random(seed)
    run_expecting_success(lab)
    inject_poison_crash(lab)
    for _ in range(3):
        mark, run = lab.cluster.mark(), start_deploy(lab, POISON)
        # A run is cut off some writes after it has begun to change the release, or to undo that.
        phase = rng.choice(
            ["reconfiguring", "going back to"] if len(list_revision_versions(lab)) == 1 else ["going back to"]
        )
        run.wait_for_output(phase)
        last = len(lab.cluster.writes(since=mark)) + rng.randrange(7)
        wait_for(lambda: not run.running or len(lab.cluster.writes(since=mark)) >= last, 60, 0.002)  # noqa: B023
        result = kill_run(lab, run, rng.choice([signal.SIGKILL, signal.SIGINT]))
        assert result.code != 0
        if lab.cluster.get(LEASE) is None or lab.cluster.get(f"{SECRETS}/pyinfra-cilium-journal") is None:
            break
    else:
        assert "rolled back" in run_expecting_failure(lab, POISON)
    assert_rolled_back(lab)
    # Once the way back has begun, the bad values never go out again.
    bad = ["extraConfig" in revision["config"] for revision in lab.cluster.revisions()[1:]]
    assert bad == sorted(bad, reverse=True)


def test_rollback_revision_survives_lease_deletion_and_history_limit(lab):
    run_expecting_success(lab)
    lab.cluster.faults.stall(lambda pod, config: is_agent(pod) and "poison" in config)
    run = start_deploy(lab, POISON)
    run.wait_for_output("agents 0/3")
    kill_run(lab, run)
    lab.cluster.delete(LEASE)
    # What twelve more runs would leave, each cut off while Helm wrote.
    bad = lab.cluster.release()
    for number in range(3, 15):
        bad["version"] = bad["config"]["pyinfraCilium"]["revision"] = number
        store_revision(lab, bad, "failed")
    inject_poison_crash(lab)
    assert f"rolled back: Cilium {DEFAULT_VERSION} with the values of revision 1 " in run_expecting_failure(
        lab, POISON
    )
    assert_rolled_back(lab)

    # A change that ended well is never undone for a fault that comes later.
    run_expecting_success(lab, {"cilium_debug": True})
    lab.cluster.faults.crash()
    wait_for(lambda: not lab.cluster.get(AGENTS)["status"].get("numberAvailable"))
    assert "going back" not in run_expecting_failure(lab, {"cilium_debug": True})


def test_an_image_of_another_version_is_refused_and_never_reported_as_the_new_one(lab):
    pinned = {"tag": "v1.18.2", "useDigest": False}
    data = {"cilium_extra_values": {"image": pinned, "operator": {"image": pinned}}}
    run_expecting_success(lab, data | {"cilium_version": "1.18.2"})
    data["cilium_version"] = "1.19.5"
    output = assert_rejected(lab, data)
    assert "cilium_extra_values.image.tag names the image of Cilium 1.18.2" in output
    assert "cilium_extra_values.operator.image.tag names" in output

    allowed = data | {"cilium_allow": ["image-version"]}
    run_expecting_success(lab, allowed)
    assert "Cilium 1.18.2 (3 nodes): healthy" in run_expecting_success(lab, allowed, deploy=STATUS)
    private = {"cilium_version": "1.19.5", "cilium_image_tag": "our-build"}
    output = run_dry(lab, private)
    assert f"Cilium 1.18.2 → {PATCH_1_18} → 1.19.5" in output
    assert "cilium_image_tag does not tell which Cilium" in output


def test_removing_agent_from_node_is_refused_and_reported_unhealthy(lab):
    run_expecting_success(lab, BGP | {"cilium_bgp_wait": True})
    nowhere = BGP | {"cilium_extra_values": {"nodeSelector": {"canary": "true"}}}
    assert "nodeSelector takes the agent from node1, node2, node3" in assert_rejected(lab, nowhere)

    only_node1 = {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node1"}}}}}
    lab.cluster.patch(AGENTS, only_node1)
    lab.cluster.wait_for_rollout()
    assert get_problem_ids(assert_rejected(lab, BGP)) == {"no-agent"}
    output = " ".join(run_expecting_failure(lab, BGP, deploy=STATUS).split())
    assert "! nodes without an agent node2, node3" in output
    assert "! BGP sessions 1/3 established" in output

    lab.cluster.patch(
        AGENTS, {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": None}}}}}
    )
    lab.cluster.wait_for_rollout()
    assert_no_changes(lab, BGP)
