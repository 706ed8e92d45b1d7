"""The only code that takes the Lease for a transaction, writes its `ChangeState`, and rolls it back."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import structs

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import (
    ConnectionLost,
    DeploymentError,
    PreflightError,
    RunAborted,
    format_truncated_list,
)
from pyinfra_cilium.engine.plan import (
    Inconclusive,
    Paused,
    Regression,
    RollbackResult,
    StepResult,
    Transaction,
)
from pyinfra_cilium.engine.state import ChangeState, Pause, Phase, RollbackAction
from pyinfra_cilium.engine.store import StateStore
from pyinfra_cilium.kube.waiter import Log

# An object is tried again after all other actions, which may have restored the way to its webhook.
_RETRY_DELAYS_SECONDS = (0, 2, 5)
_RESUMABLE = "the change is neither verified nor rolled back; the next run resumes it"
_INCOMPLETE = "the rollback is incomplete; run again to finish it"


@dataclass(frozen=True)
class ExecutionContext:
    hold_lease: Callable[[], AbstractContextManager[None]]
    store: StateStore
    log: Log


def execute_plan(context: ExecutionContext, transactions: Iterable[Transaction | Paused]) -> bool:
    """Execute `transactions` in order, and return whether the run has paused.

    They are consumed under the Lease, so a generator can plan from the cluster's current state.
    """
    with context.hold_lease():
        for index, item in enumerate(transactions):
            try:
                if isinstance(item, Paused) or _Execution(context, item).run():
                    return True
            except PreflightError as refusal:
                if not index:
                    raise
                # Its own message says that nothing was changed.
                raise DeploymentError(
                    _join_lines(*map(str, refusal.problems), "what was applied so far stays")
                ) from None
    return False


def wait_without_writes(transactions: Iterable[Transaction]) -> None:
    """Execute `transactions` whose steps only wait, with no Lease and no stored state."""
    for transaction in transactions:
        for step in transaction.steps:
            step.apply_changes(ChangeState())
        transaction.after_commit()


class _Execution:
    def __init__(self, context: ExecutionContext, transaction: Transaction) -> None:
        self._context, self._transaction, self._verifier = context, transaction, transaction.verifier
        self._state = transaction.resumed_state or ChangeState()

    def run(self) -> bool:
        """Return whether the transaction has paused. Raises `DeploymentError` unless it has succeeded."""
        with self._verifier.watch(self._transaction.resumed_state):
            try:
                if self._state.is_rolling_back:
                    self._resume_rollback()
                    return False
                if self._apply_and_conclude():
                    return True
            except RunAborted as error:
                error.add_note(_INCOMPLETE if self._state.is_rolling_back else _RESUMABLE)
                raise
        self._transaction.after_commit()
        return False

    def _save_state(self, **changes: Any) -> None:
        baseline = self._verifier.get_baseline() or self._state.baseline
        self._state = structs.replace(self._state, baseline=baseline, **changes)
        self._context.store.save(self._state)

    def _apply_and_conclude(self) -> bool:
        scope, desired_digest = self._transaction.scope, self._transaction.desired_digest
        self._state = structs.replace(self._state, scope=scope, desired_digest=desired_digest, pause=None)
        result: StepResult = None
        errors: list[str] = []
        try:
            try:
                result = self._apply_steps()
            except RunAborted:
                raise
            except DeploymentError as error:
                # A step that has failed halfway may have caused a regression too.
                errors = [str(error), *getattr(error, "__notes__", ())]
            if not isinstance(result, Regression | Inconclusive):
                self._save_state(phase=Phase.VERIFYING)
                result = (
                    self._verifier.verify_change(is_paused=bool(result), has_failed=bool(errors)) or result
                )
        except ConnectionLost as error:
            result = self._verifier.recover_connection(error)
        match result:
            case Regression(reason, advice):
                self._save_state(phase=Phase.ROLLING_BACK, rollback_reason=_join_lines(*errors, reason))
                raise DeploymentError(_join_lines(self._state.rollback_reason, self._roll_back(advice)))
            case Inconclusive(reason):
                raise DeploymentError(_join_lines(*errors, reason, _RESUMABLE))
            case Paused(canary):
                self._save_state(
                    phase=Phase.PAUSED, pause=Pause(canary, datetime.now(UTC).replace(microsecond=0))
                )
                return True
        self._context.store.delete()
        if errors:
            raise DeploymentError(
                _join_lines(*errors, "nothing was rolled back; what was applied so far stays")
            )
        return False

    def _apply_steps(self) -> StepResult:
        for step in self._transaction.steps:
            actions: dict[str, Any] = {action.subject: action for action in self._state.rollback_actions}
            for action in step.prepare_rollback():
                earlier = actions.get(action.subject)
                actions[action.subject] = earlier.merge(action) if earlier else action
            self._save_state(phase=Phase.APPLYING, step_id=step.id, rollback_actions=tuple(actions.values()))
            if result := step.apply_changes(self._state):
                return result
        return None

    def _resume_rollback(self) -> None:
        """Fail like the interrupted run, unless the inventory no longer asks for the rolled back change."""
        is_same_change = self._transaction.desired_digest.startswith(self._state.desired_digest)
        self._save_state()
        summary = self._roll_back("")
        if is_same_change:
            raise DeploymentError(
                _join_lines(f"an earlier run began this rollback: {self._state.rollback_reason}", summary)
            )
        self._context.log(summary)
        if self._state.rollback_actions:
            # They become part of the new change, which may repair what makes them fail.
            self._save_state(phase=Phase.APPLYING)

    def _roll_back(self, advice: str) -> str:
        """Try every rollback action, and return a summary whose last line is the state of the cluster."""
        self._context.log(f"{self._state.rollback_reason}\nundoing the change".replace("\n", "\n    "))
        actions = sorted(self._state.rollback_actions, key=attrgetter("priority"))
        results = self._execute_actions(actions)
        for delay in _RETRY_DELAYS_SECONDS:
            failed = [
                a for a in actions if not a.is_required and isinstance(results[a.subject], DeploymentError)
            ]
            time.sleep(delay if failed else 0)
            results |= self._execute_actions(failed)

        problems = {s: str(r) if isinstance(r, DeploymentError) else r.problem for s, r in results.items()}
        lost = [subject for subject, problem in problems.items() if problem]
        objects = [str(ref) for ref in self._state.object_refs if not problems[str(ref)]]
        lines = [f"undone: {format_truncated_list(objects)}"] if objects else []
        lines += [result.message for result in results.values() if isinstance(result, RollbackResult)]
        lines += [f"not restored: {subject}: {problems[subject]}" for subject in lost]
        pending = tuple(
            a for a in actions if a.is_required and isinstance(results[a.subject], DeploymentError)
        )
        if pending:
            self._save_state(rollback_actions=pending)
            return _join_lines(*lines, _INCOMPLETE)
        lines += self._verifier.verify_rollback()
        self._context.store.delete()
        self._state = structs.replace(self._state, rollback_actions=())
        exception = f", except for {format_truncated_list(lost)}" if lost else ""
        return _join_lines(
            *lines, advice, f"the cluster has its configuration from before the change{exception}"
        )

    def _execute_actions(self, actions: list[RollbackAction]) -> dict[str, RollbackResult | DeploymentError]:
        """Execute those of equal priority concurrently. The failure of one stops no other."""

        def execute(action: RollbackAction) -> tuple[str, RollbackResult | DeploymentError]:
            try:
                return action.subject, self._transaction.rollback_handlers[type(action)](action, self._state)
            except RunAborted:
                raise
            except DeploymentError as error:
                return action.subject, error

        groups = groupby(actions, key=attrgetter("priority"))
        return dict(result for _, group in groups for result in map_concurrently(execute, group))


def _join_lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))
