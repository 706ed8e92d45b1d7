"""The rolling update, with nodes in memory."""

import pytest

from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.engine.plan import Paused, Regression, Verifier
from pyinfra_cilium.engine.rolling_update import NodeStatus, run_rolling_update
from pyinfra_cilium.engine.strategy import RolloutStrategy
from tests.engine.support import MemoryUpdater, PredicateVerifier

NODES = [f"n{index:02}" for index in range(20)]


def create_updater():
    return MemoryUpdater(dict.fromkeys(NODES, "old"), "new")


def run_update(updater, verifier=None, timeout=5, pause=False):
    strategy = RolloutStrategy(NODES, has_canary=True, max_unavailable=4, pause=pause)
    return run_rolling_update(updater, strategy, verifier or Verifier(), timeout, lambda _: None)


def test_canary_goes_first_and_batches_stay_within_max_unavailable():
    assert run_update(updater := create_updater()) is None
    assert updater.batches[0] == NODES[:1]
    assert max(map(len, updater.batches)) == 4
    assert [node for batch in updater.batches for node in batch] == NODES


def test_regression_on_canary_reaches_no_other_node():
    result = run_update(updater := create_updater(), PredicateVerifier(lambda: True))
    assert result == Regression("the probe fails\nthe change reached 1 of 20 nodes: n00")
    assert updater.batches == [NODES[:1]]


def test_pause_stops_after_canary():
    assert run_update(updater := create_updater(), pause=True) == Paused("n00")
    assert updater.batches == [NODES[:1]]


@pytest.mark.parametrize(
    ("statuses", "is_regression"),
    [
        ({"n00": NodeStatus.UNREACHABLE}, True),
        ({"n05": NodeStatus.UNREACHABLE}, False),
        ({"n05": NodeStatus.UNREACHABLE, "n09": NodeStatus.UNREACHABLE}, True),
        ({"n00": NodeStatus.DELETED, "n05": NodeStatus.DELETED}, False),
        ({"n05": NodeStatus.FAILED}, True),
    ],
)
def test_status_after_update_decides_regression(statuses, is_regression):
    (updater := create_updater()).statuses = statuses
    assert isinstance(run_update(updater), Regression) == is_regression


def test_node_that_never_becomes_ready_is_regression_at_timeout():
    (updater := create_updater()).statuses = {"n03": NodeStatus.UPDATING}
    assert "no progress for 0.1 s" in run_update(updater, timeout=0.1).reason


def test_previously_unavailable_node_is_updated_after_canary_and_not_awaited():
    updater = create_updater()
    updater.previously_unavailable, updater.statuses = ["n00"], {"n00": NodeStatus.FAILED}
    assert run_update(updater) is None
    assert updater.batches[:2] == [["n01"], ["n00"]]


def test_update_follows_target_that_changes_midway():
    def change_target(nodes):
        if "n10" in nodes:
            updater.target = "restarted"

    updater = MemoryUpdater(dict.fromkeys(NODES, "old"), "new", change_target)
    assert run_update(updater) is None
    assert set(updater.versions.values()) == {"restarted"}


def test_stale_unconfirmed_failure_does_not_block_update():
    class StaleVerifier(Verifier):
        has_unconfirmed_failures = True

    assert run_update(create_updater(), StaleVerifier()) is None


def test_update_fails_at_timeout_when_no_node_can_start():
    (updater := create_updater()).can_start = lambda node, in_progress: False
    with pytest.raises(DeploymentError, match=r"no node could start for 0\.1 s: n01"):
        run_update(updater, timeout=0.1)
