"""Update nodes in a window that slides and grows, and verify the updated ones meanwhile."""

import statistics
import time
from collections.abc import Collection, Sequence
from enum import Enum, auto

from pyinfra_cilium.core.concurrency import Task
from pyinfra_cilium.core.findings import DeploymentError, format_count, format_truncated_list
from pyinfra_cilium.engine.plan import Inconclusive, Paused, Regression, StepResult, Verdict, Verifier
from pyinfra_cilium.engine.strategy import RolloutStrategy
from pyinfra_cilium.kube.waiter import PROGRESS_SECONDS, Log


class NodeStatus(Enum):
    OUTDATED = auto()
    UPDATING = auto()
    READY = auto()
    # It will not become ready.
    FAILED = auto()
    UNREACHABLE = auto()
    DELETED = auto()


class NodeUpdater:
    """What a rolling update changes on each node."""

    # What progress lines count, such as `agents`.
    subject = "nodes"
    nodes: Collection[str] = ()
    # Those of `nodes` that did not work before. They are updated after the canary, and not waited for.
    previously_unavailable: Collection[str] = ()

    def get_status(self, node: str) -> NodeStatus:
        raise NotImplementedError

    def start_update(self, nodes: Sequence[str]) -> None:
        """No node of `nodes` is `OUTDATED` afterwards, until another writer changes the target again."""
        raise NotImplementedError

    def can_start(self, node: str, in_progress: Collection[str]) -> bool:
        return True

    def describe_failure(self, node: str) -> str:
        return f"{node} is not ready"

    def wait_for_change(self) -> None:
        """Return when a status may have changed or `wake` was called, and after at most 0.5 s."""
        time.sleep(0.02)

    def wake(self) -> None:
        return None


def run_rolling_update(
    updater: NodeUpdater, strategy: RolloutStrategy, verifier: Verifier, timeout: float, log: Log
) -> StepResult:
    """The last nodes are not verified here, since the transaction's own verification follows."""
    update = _RollingUpdate(updater, strategy, verifier, timeout, log)
    try:
        result = update.run()
    finally:
        if update.verification:
            update.verification.cancel()
    total = format_count(len(strategy.order), "node")
    extent = f"the change reached {len(update.started)} of {total}: {format_truncated_list(update.started)}"
    match result:
        case Regression(reason, advice):
            return Regression(f"{reason}\n{extent}", advice)
        case Inconclusive(reason):
            return Inconclusive(f"{reason}\n{extent}")
        case Paused():
            log(f"paused: only {format_truncated_list(update.started)} has the change")
    return result


class _RollingUpdate:
    def __init__(
        self, updater: NodeUpdater, strategy: RolloutStrategy, verifier: Verifier, timeout: float, log: Log
    ) -> None:
        self._updater, self._strategy, self._verifier = updater, strategy, verifier
        self._timeout, self._log = timeout, log
        rank = {node: index for index, node in enumerate(strategy.order)}
        nodes = sorted(updater.nodes, key=lambda node: (rank.get(node, len(rank)), node))
        unavailable = updater.previously_unavailable
        self._order = [node for node in nodes if node not in unavailable]
        self._unawaited = [
            n for n in nodes if n in unavailable and updater.get_status(n) is NodeStatus.OUTDATED
        ]
        # Each node of `_order` is in one of these three. `_in_progress` has the start time.
        self._waiting: list[str] = []
        self._in_progress: dict[str, float] = {}
        self._updated: dict[str, None] = {}
        self._verified: set[str] = set()
        self._has_passed_canary = not strategy.has_canary
        self._lost: list[str] = []
        self._durations: list[float] = []
        self._progressed_at = time.monotonic()
        self._logged, self._logged_at = (0, 0), 0.0
        # Every node that has received the change, in order.
        self.started: dict[str, None] = {}
        self.verification: Task[Verdict] | None = None

    def run(self) -> StepResult:
        while True:
            if result := self._observe_nodes() or self._advance_verification() or self._start_nodes():
                return result
            if self._in_progress or self.verification:
                self._progressed_at = time.monotonic()
            elif not self._waiting and not self._unawaited:
                return None
            elif time.monotonic() - self._progressed_at > self._timeout:
                raise DeploymentError(
                    f"no node could start for {self._timeout:g} s: {format_truncated_list(self._waiting)}"
                )
            self._log_progress()
            self._updater.wait_for_change()

    def _observe_nodes(self) -> Regression | None:
        now, self._waiting = time.monotonic(), []
        for node in list(self._order):
            status, started_at = self._updater.get_status(node), self._in_progress.pop(node, None)
            if status in (NodeStatus.UNREACHABLE, NodeStatus.DELETED):
                is_canary = not self._has_passed_canary and node == self._order[0] and node in self.started
                if status is NodeStatus.UNREACHABLE and (started_at or is_canary):
                    self._lost.append(node)
                    # One node may die during any change. The canary or a second node counts against it.
                    if is_canary or len(self._lost) > 1:
                        lost = format_truncated_list(self._lost)
                        return Regression(
                            f"the API no longer hears the kubelet of {lost}, which got the change"
                        )
                self._order.remove(node)
                self._updated.pop(node, None)
            elif status is NodeStatus.OUTDATED:
                self._waiting.append(node)
                self._updated.pop(node, None)
                self._verified.discard(node)
            else:
                self.started[node] = None
                if status is NodeStatus.FAILED:
                    return Regression(self._updater.describe_failure(node))
                if status is NodeStatus.READY:
                    self._updated[node] = None
                    self._durations += [now - started_at] if started_at else []
                elif node not in self._updated:
                    self._in_progress[node] = started_at or now
                if now - self._in_progress.get(node, now) > self._timeout:
                    cause = self._updater.describe_failure(node)
                    return Regression(f"no progress for {self._timeout:g} s (cilium_timeout):\n  {cause}")
        return None

    def _advance_verification(self) -> Verdict:
        """Take the verdict of a verification that has ended, and start the next."""
        if self.verification and self.verification.done:
            verdict, self.verification = self.verification.result(), None
            if verdict:
                return verdict
        self._has_passed_canary |= not self._order or self._order[0] in self._verified
        new, updated = [node for node in self._updated if node not in self._verified], list(self._updated)

        def verify() -> Verdict:
            try:
                if not (verdict := self._verifier.verify_nodes(new, updated)):
                    self._verified.update(node for node in new if node in self._updated)
                return verdict
            finally:
                self._updater.wake()

        if new and not self.verification and (self._waiting or self._unawaited):
            self.verification = Task(verify)
        return None

    def _start_nodes(self) -> Paused | None:
        if self.verification and self._verifier.has_unconfirmed_failures:
            return None
        if not self._has_passed_canary:
            selected = [node for node in self._waiting[:1] if node == self._order[0]]
        elif (
            self._strategy.pause
            and self._strategy.has_canary
            and self._order
            and (self._waiting or self._unawaited)
        ):
            return Paused(self._order[0])
        else:
            self._updater.start_update(self._unawaited)
            self.started |= dict.fromkeys(self._unawaited)
            self._unawaited, selected = [], []
            verified_count = len(self._verified & self._updated.keys())
            window = self._strategy.get_window_size(verified_count)
            # The window slides on during a verification, but by no more than its own size.
            capacity = min(window, 2 * window - len(self._updated) + verified_count) - len(self._in_progress)
            for node in self._waiting:
                if len(selected) < capacity and self._updater.can_start(
                    node, {*self._in_progress, *selected}
                ):
                    selected.append(node)
        self._updater.start_update(selected)
        self.started |= dict.fromkeys(selected)
        self._in_progress |= dict.fromkeys(selected, time.monotonic())
        self._waiting = [node for node in self._waiting if node not in self._in_progress]
        return None

    def _log_progress(self) -> None:
        updated_count, node_count, now = len(self._updated), len(self._order), time.monotonic()
        wave = self._strategy.get_wave_number(updated_count, node_count)
        is_due = updated_count != self._logged[1] and now - self._logged_at > 2 * PROGRESS_SECONDS
        if not self._in_progress or (wave == self._logged[0] and not is_due):
            return
        self._logged, self._logged_at = (wave, updated_count), now
        wave_count = len(self._strategy.list_wave_sizes(node_count))
        text = f"wave {wave} of {wave_count}: " if self._strategy.has_canary else ""
        text += (
            f"{self._updater.subject} {updated_count}/{node_count}, now "
            f"{format_truncated_list(self._in_progress, 3)}"
        )
        if self._durations:
            seconds = max((wave_count - wave + 1) * statistics.median(self._durations), 1)
            text += (
                f"; about {seconds / 60:.0f} min left" if seconds > 90 else f"; about {seconds:.0f} s left"
            )
        self._log(text)
