"""The executor, the store and the restore of objects, in memory."""

import contextlib
import random
from functools import partial

import gevent
import pytest

from pyinfra_cilium.core.concurrency import abort_on_error
from pyinfra_cilium.core.findings import DeploymentError, PreflightError, RunAborted
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.engine import executor
from pyinfra_cilium.engine.executor import ExecutionContext, execute_plan
from pyinfra_cilium.engine.objects import restore_object, snapshot_objects
from pyinfra_cilium.engine.plan import Inconclusive, Regression, RollbackResult, Step, Transaction
from pyinfra_cilium.engine.state import ChangeState, Phase, RestoreObject, RollBackRelease
from pyinfra_cilium.engine.store import MAX_SNAPSHOT_BYTES, StateStore, check_snapshot_size
from pyinfra_cilium.kube.objects import Ref
from tests.engine.support import JOURNAL, Killed, MemoryApi, build_config_map

A, B = (Ref.of(build_config_map(name)) for name in "ab")
RELEASE_ACTION = RollBackRelease("agents", 1, {})


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(executor, "_RETRY_DELAYS_SECONDS", (0, 0))
    api = MemoryApi()
    api.apply(build_config_map("a", x="old", y="old"))
    return api


def load_state(api):
    return (secret := api.get(JOURNAL)) and StateStore(api, JOURNAL).load(secret)


def run_transaction(api, steps, roll_back_release=None, log=lambda _: None, **fields):
    handlers = {RestoreObject: partial(restore_object, api), RollBackRelease: roll_back_release}
    transaction = Transaction(steps, rollback_handlers=handlers, resumed_state=load_state(api), **fields)
    return execute_plan(
        ExecutionContext(contextlib.nullcontext, StateStore(api, JOURNAL), log), [transaction]
    )


def run_harmful_change(api, before_rollback=lambda: None, **options):
    """Change `a.x`, remove `a.y` and create `b`. Return the error's message."""
    writes = {A: build_config_map("a", x="new"), B: build_config_map("b", x="new")}

    def apply_changes(_):
        for obj in writes.values():
            api.apply(obj)
        before_rollback()
        return Regression("the probe fails")

    steps = [Step("objects", apply_changes, lambda: snapshot_objects(api, writes, []))]
    if "roll_back_release" in options:
        steps.insert(0, Step("helm", lambda _: None, lambda: [RELEASE_ACTION]))
    with pytest.raises(DeploymentError) as raised:
        run_transaction(api, steps, **options)
    return str(raised.value)


def fail_release_rollback(action, state):
    raise DeploymentError("helm fails")


def test_rollback_restores_fields_and_deletes_created_object(api):
    message = run_harmful_change(api)
    assert api.get(A)["data"] == {"x": "old", "y": "old"}
    assert api.get(B) is None
    assert message.endswith("the cluster has its configuration from before the change")


def test_cause_is_logged_before_first_rollback_write(api):
    logged = []
    run_harmful_change(api, log=lambda message: logged.append((message, api.get(A)["data"])))
    assert logged[0][0].startswith("the probe fails")
    assert logged[0][1] == {"x": "new"}


@pytest.mark.parametrize("status", [422, 500])
def test_rejected_restore_stops_no_other_action_and_leaves_no_state(api, status):
    message = run_harmful_change(api, lambda: api.rejections.update({A: status}))
    assert message.count("not restored: ConfigMap/default/a") == 1
    assert api.get(B) is None
    assert load_state(api) is None


def test_restore_is_retried_after_release_rollback(api):
    def roll_back_release(action, state):
        api.rejections.clear()
        return RollbackResult()

    run_harmful_change(api, lambda: api.rejections.update({A: 500}), roll_back_release=roll_back_release)
    assert api.get(A)["data"] == {"x": "old", "y": "old"}


def test_rollback_keeps_field_that_another_writer_changed(api):
    message = run_harmful_change(api, lambda: api.put(build_config_map("a", x="foreign"), "other"))
    assert api.get(A)["data"] == {"x": "foreign", "y": "old"}
    assert "another writer changed data.x" in message


def test_rollback_does_not_recreate_object_that_another_writer_deleted(api):
    assert "another writer deleted it" in run_harmful_change(api, lambda: api.remove(A))
    assert api.get(A) is None


def test_rollback_does_not_touch_object_with_another_uid(api):
    def recreate():
        api.remove(A)
        api.put(build_config_map("a", z="foreign"), "other")

    run_harmful_change(api, recreate)
    assert api.get(A)["data"] == {"z": "foreign"}


def test_failed_release_rollback_stays_pending_for_same_inventory(api):
    options = {"roll_back_release": fail_release_rollback, "desired_digest": "first"}
    assert run_harmful_change(api, **options).endswith("run again to finish it")
    with pytest.raises(DeploymentError, match="helm fails"):
        run_transaction(api, [], **options)
    assert load_state(api).phase is Phase.ROLLING_BACK
    assert load_state(api).rollback_actions == (RELEASE_ACTION,)


def test_failed_release_rollback_does_not_block_another_inventory(api):
    run_harmful_change(api, roll_back_release=fail_release_rollback, desired_digest="first")
    run_transaction(api, [], fail_release_rollback, desired_digest="second")
    assert load_state(api).phase is Phase.APPLYING


def test_inconclusive_result_fails_and_keeps_state(api):
    with pytest.raises(DeploymentError, match="no probe ran"):
        run_transaction(api, [Step("rollout", lambda _: Inconclusive("no probe ran"))])
    assert load_state(api).step_id == "rollout"


@pytest.mark.parametrize("write_count", range(6))
def test_interrupted_save_of_large_state_leaves_old_or_new_state(api, write_count):
    old, new = (ChangeState(rollback_reason=random.Random(seed).randbytes(1 << 20).hex()) for seed in (1, 2))
    store = StateStore(api, JOURNAL)
    store.save(old)
    api.remaining_writes = write_count
    with contextlib.suppress(Killed):
        store.save(new)
    assert load_state(api) in (old, new)
    assert max(len(get_nested(obj, "data.journal", "")) for obj in api.objects.values()) * 3 // 4 < 1 << 20


def test_unreadable_journal_is_refused_by_name(api):
    with pytest.raises(PreflightError, match="Secret/default/journal is not a readable journal"):
        StateStore(api, JOURNAL).load({"data": {"journal": "bm9uc2Vuc2U="}})


def test_snapshots_above_limit_are_rejected():
    assert list(check_snapshot_size(MAX_SNAPSHOT_BYTES)) == []
    assert [finding.id for finding in check_snapshot_size(MAX_SNAPSHOT_BYTES + 1)] == ["rollback-size"]


def test_abort_passes_through_except_exception():
    def lose_lease():
        raise RunAborted("lost")

    is_continued = False
    with pytest.raises(RunAborted, match="lost"), abort_on_error(lose_lease, 0.001):
        with contextlib.suppress(Exception):
            gevent.sleep(5)
        is_continued = True
    assert not is_continued
