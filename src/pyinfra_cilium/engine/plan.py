"""What the engine executes: transactions, their steps, and the results of both."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyinfra_cilium.core.findings import ConnectionLost
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.state import CLUSTER_SCOPE, ChangeState, RollbackAction


@dataclass(frozen=True)
class Regression:
    """The change is harmful, and is rolled back."""

    reason: str = ""
    # How to keep the change, if its effect is intended.
    advice: str = ""


@dataclass(frozen=True)
class Inconclusive:
    """The change is neither committed nor rolled back. The run fails, and the next one verifies it again."""

    reason: str = ""


@dataclass(frozen=True)
class Paused:
    canary: str = ""


# None means that the verification has passed, or that the step has completed.
Verdict = Regression | Inconclusive | None
StepResult = Verdict | Paused


class RollbackResult(NamedTuple):
    message: str = ""
    # Why the subject could not be restored, where a retry would not help.
    problem: str = ""


@dataclass(frozen=True)
class Step:
    # Stable and stored, such as `helm/cilium/1.20.6`.
    id: str
    # Idempotent. It receives the stored state, which has this step's rollback actions.
    apply_changes: Callable[[ChangeState], StepResult]
    # It only reads.
    prepare_rollback: Callable[[], Sequence[RollbackAction]] = list


class Verifier:
    """Decides whether a transaction is committed. This one accepts every change."""

    @contextmanager
    def watch(self, resumed_state: ChangeState | None) -> Iterator[None]:
        """Surround one transaction and its rollback. Entering measures the baseline, or reconciles it."""
        yield

    def get_baseline(self) -> Json | None:
        return None

    @property
    def has_unconfirmed_failures(self) -> bool:
        """Whether the running call of `verify_nodes` has seen a failure, and is repeating the probe."""
        return False

    def verify_nodes(self, new: Collection[str], updated: Collection[str]) -> Verdict:
        """Verify during a rolling update. `new` are the nodes of `updated` that are not verified yet."""
        return None

    def verify_change(self, *, is_paused: bool, has_failed: bool) -> Verdict:
        """Verify after the last step, or after the one that paused or raised a `Failure`."""
        return None

    def recover_connection(self, error: ConnectionLost) -> Regression:
        """Reconnect if the change may have cut the connection. Otherwise raise `error`."""
        raise error

    def verify_rollback(self) -> list[str]:
        """Return lines that say whether the rollback has restored the baseline."""
        return []


@dataclass(frozen=True)
class Transaction:
    """Steps that are verified together, and then committed or rolled back."""

    steps: Sequence[Step] = ()
    verifier: Verifier = field(default_factory=Verifier)
    # By the type of action: the function that executes it. It gets the action and the state.
    rollback_handlers: Mapping[type[RollbackAction], Callable[[Any, ChangeState], RollbackResult]] = field(
        default_factory=dict
    )
    scope: str = CLUSTER_SCOPE
    desired_digest: str = ""
    # What an earlier run left. Its baseline and rollback actions become this transaction's.
    resumed_state: ChangeState | None = None
    # Work that is never rolled back, such as a report.
    after_commit: Callable[[], object] = lambda: None
