"""Write the revisions of one Helm release, wait for their workloads, and roll the release back."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from packaging.version import Version

from pyinfra_cilium.core.concurrency import abort_on_error
from pyinfra_cilium.core.findings import DeploymentError, RunAborted
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.engine.plan import Regression, RollbackResult, StepResult
from pyinfra_cilium.engine.state import ChangeState, RollBackRelease
from pyinfra_cilium.helm import record, storage
from pyinfra_cilium.helm.record import ReleaseMetadata
from pyinfra_cilium.helm.release import Release, Revisions
from pyinfra_cilium.host.shell import CommandFailed, Shell
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.health import WorkloadStatus, list_workload_refs
from pyinfra_cilium.kube.lease import get_user_identity
from pyinfra_cilium.kube.waiter import (
    DisplayNames,
    Log,
    RolloutFailed,
    wait_for_definitions,
    wait_for_workloads,
)

# How many revisions Helm and the Cilium CLI keep by default.
_DEFAULT_HISTORY = 10
_FOREIGN_REVISION_POLL_SECONDS = 1

# Replaces the pods of the DaemonSets in `Release.held`. The mapping is `RollBackRelease.unavailable`.
PodUpdate = Callable[[Release, Mapping[str, int]], StepResult]


@dataclass(frozen=True)
class NewRevision:
    version: str
    values: Json = field(repr=False)
    record: ReleaseMetadata
    # The newest revision so far. None for an install.
    before: Release | None
    # How many revisions Helm must keep.
    history: int
    # For a rollback: the files of the chart, from Helm's own record.
    stored_chart: Mapping[str, bytes] | None = field(repr=False)


@dataclass
class ReleaseManager:
    api: Api
    shell: Shell
    name: str
    namespace: str
    # What messages call the release.
    title: str
    write_revision: Callable[[NewRevision], None]
    run_id: str
    log: Log
    timeout: float
    # These two start as the plan observed them, and follow each revision that is written.
    revisions: Revisions
    health: Sequence[WorkloadStatus]
    display_names: DisplayNames = field(default_factory=dict)
    # The nodes that the plan saw. The failure of a pod on a later one is no evidence against the change.
    known_nodes: Collection[str] | None = None

    def prepare_rollback(self, *, all_at_once: bool = False) -> list[RollBackRelease]:
        """A release in which no workload runs is not worth rolling back to."""
        unavailable = {str(s.ref): max(s.wanted - s.available, 0) for s in self.health if s.available}
        if not self.revisions.deployed or (self.health and not unavailable):
            return []
        return [RollBackRelease(self.name, self.revisions.deployed.revision, unavailable, all_at_once)]

    def deploy_revision(
        self, version: str, values: Json, metadata: ReleaseMetadata, state: ChangeState
    ) -> StepResult:
        deployed, previous_number = self.revisions.deployed, self._newest_number
        verb = "installing" if not deployed else "reconfiguring"
        if deployed and version != deployed.version:
            verb = "upgrading to" if Version(version) > Version(deployed.version) else "downgrading to"
        self.log(f"{verb} {self.title} {version}")
        rollback = state.get_release_rollback(self.name)
        try:
            self._write_with_retries(
                version, values, replace(metadata, sent=record.compute_values_digest(values)), rollback
            )
        except CommandFailed as error:
            # Helm may have changed some objects before it failed.
            if rollback and self._newest_number > previous_number:
                return Regression(str(error))
            raise
        return None

    def wait_for_rollout(
        self, state: ChangeState, update_pods: PodUpdate | None = None, *, is_last: bool = True
    ) -> StepResult:
        """Pods that only a person replaces may stay outdated, unless a further revision follows."""
        rollback = state.get_release_rollback(self.name)
        try:
            return self._wait_for_pods(
                rollback.unavailable if rollback else {}, update_pods, includes_manual_restarts=not is_last
            )
        except RolloutFailed as error:
            if error.is_regression:
                return Regression(str(error))
            raise

    def roll_back(
        self, action: RollBackRelease, state: ChangeState, update_pods: PodUpdate | None = None
    ) -> RollbackResult:
        """Write the chart and values of `action.revision` as a new revision, and wait for its pods."""
        self.revisions = storage.read_revisions(self.api, self.name, self.namespace)
        newest, deployed = self.revisions
        if not newest or newest.revision == action.revision:
            return RollbackResult()
        if not record.is_written_by_us(newest):
            return RollbackResult(problem=_describe_foreign_revision(newest))
        if not (target := storage.read_revision(self.api, self.name, self.namespace, action.revision)):
            return RollbackResult(problem=f"Helm no longer has revision {action.revision}")
        description = f"{self.title} {target.version} with the values of revision {target.revision}"
        self.log(f"going back to {description}")
        if newest is not deployed or not record.parse_release_metadata(newest).undone:
            old = record.parse_release_metadata(target)
            metadata = ReleaseMetadata(
                wanted=old.wanted, sent=old.sent, gateway=old.gateway, written=old.written
            )
            metadata = replace(metadata, undone=state.desired_digest[:32] or "unknown")
            values = record.remove_release_metadata(target.values)
            self._write_with_retries(
                target.version, values, metadata, action, storage.extract_stored_chart(target)
            )

        def revert_pods(release: Release, unavailable: Mapping[str, int]) -> None:
            # The controller replaces what this leaves, and the wait for the workloads reports a failure.
            with contextlib.suppress(RolloutFailed):
                if update_pods:
                    update_pods(release, unavailable)

        try:
            self._wait_for_pods(action.unavailable, revert_pods, is_rollback=True)
        except RolloutFailed as error:
            # Pods that were unavailable before the change need not recover.
            if error.is_regression:
                return RollbackResult(problem=f"going back to {description} failed too: {error}")
        return RollbackResult(f"rolled back: {description} is running again")

    @property
    def _newest_number(self) -> int:
        return self.revisions.newest.revision if self.revisions.newest else 0

    def _wait_for_pods(
        self,
        unavailable: Mapping[str, int],
        update_pods: PodUpdate | None,
        *,
        includes_manual_restarts: bool = False,
        is_rollback: bool = False,
    ) -> StepResult:
        api, (newest, deployed) = self.api, self.revisions
        assert newest
        if record.parse_release_metadata(newest).fallback and record.CONCLUDED not in newest.annotations:
            storage.mark_rollout_complete(api, newest)
        refs = [
            ref for ref in list_workload_refs(newest.objects) if not is_rollback or str(ref) in unavailable
        ]
        with abort_on_error(self._reject_foreign_revision, _FOREIGN_REVISION_POLL_SECONDS):
            wait_for_definitions(api, newest.objects, self.timeout, self.log)
            if update_pods and newest is deployed:
                if newest.held and (result := update_pods(newest, unavailable)):
                    return result
                restored = storage.restore_update_strategy(api, newest)
                self.revisions = Revisions(restored, restored)
            names = self.display_names
            wait_for_workloads(
                api,
                refs,
                self.timeout,
                self.log,
                unavailable,
                names,
                includes_manual_restarts=includes_manual_restarts,
                known_nodes=self.known_nodes if unavailable else None,
            )
        self.health = [WorkloadStatus(ref, available=1) for ref in refs]
        return None

    def _reject_foreign_revision(self) -> None:
        later = None
        with contextlib.suppress(DeploymentError):
            later = storage.read_revision(self.api, self.name, self.namespace, self._newest_number + 1)
        if later:
            raise RunAborted(
                f"{_describe_foreign_revision(later)} during the rollout, so this run has stopped"
            )

    def _write_with_retries(
        self,
        version: str,
        values: Json,
        metadata: ReleaseMetadata,
        rollback: RollBackRelease | None,
        stored_chart: Mapping[str, bytes] | None = None,
    ) -> None:
        metadata = replace(metadata, host=self.shell.name, run=self.run_id, user=get_user_identity())

        def attempt() -> None:
            newest, deployed = self.revisions
            if newest and newest is not deployed:
                storage.clean_up_failed_revision(self.api, newest, deployed, values)
            number = self._newest_number + 1
            # Helm deletes the oldest revisions, and the rollback's target must not be among them.
            history = max(_DEFAULT_HISTORY, number - rollback.revision + 1 if rollback else 0)
            numbered = replace(metadata, revision=number)
            try:
                self.write_revision(NewRevision(version, values, numbered, newest, history, stored_chart))
            finally:
                self.revisions = storage.read_revisions(self.api, self.name, self.namespace)

        self.shell.retrying(attempt)


def _describe_foreign_revision(release: Release) -> str:
    writer = release.program or "unknown"
    return f"another program ({writer}) wrote revision {release.revision} of the release {release.name}"
