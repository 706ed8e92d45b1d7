"""Keep a job's entry in the run's reports, and hold the job to a saved plan."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path

from pyinfra.api import State

from pyinfra_cilium.adapter.inventory import list_cluster_hosts
from pyinfra_cilium.adapter.run_state import Call, get_run_state
from pyinfra_cilium.core import report_file
from pyinfra_cilium.core.diff import PlanEntry, format_table
from pyinfra_cilium.core.files import is_same_file, resolve_path
from pyinfra_cilium.core.findings import DeploymentError, Finding, PreflightError, build_invalid
from pyinfra_cilium.core.masking import format_error, mask_logins
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.plan_inputs import collect_inputs, describe_input_changes, list_input_paths
from pyinfra_cilium.core.report_file import FAILED, INTERRUPTED, PENDING, REFUSED, UNFINISHED, ClusterReport
from pyinfra_cilium.core.report_markdown import render_markdown
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.workarounds import exit_code_instead_of_zero
from pyinfra_cilium.workflows.protocol import Preview

_ROUNDS = 100_000


def get_success_code(state: State) -> int:
    """The exit status of a run in which nothing has failed."""
    return 2 if any(entry.outcome in UNFINISHED for entry in get_run_state(state).counted) else 0


class Reporter:
    """The files are written anew at each step, so that they are true however the run ends."""

    def __init__(
        self, state: State, settings: RunSettings, entry: ClusterReport, other_clusters: Iterable[str]
    ) -> None:
        self._settings, self._entry, self._shared = settings, entry, get_run_state(state)
        self._state = state
        # Those of the saved plan, once it has been accepted.
        self._approved_inputs: dict[str, str] | None = None
        # By resolved path, so that all spellings of one file share its entries.
        self._report_paths = {resolve_path(path): path for path in settings.report}
        self._check_report_paths()
        for path in self._report_paths:
            entries = self._shared.reports.setdefault(path, {})
            entries[entry.key] = entry
            # A refusal ends the run before the other clusters are looked at.
            for other in (ClusterReport(entry.deploy, cluster) for cluster in other_clusters):
                entries.setdefault(other.key, other)
        if settings.detailed_exitcode:
            self._shared.counted.append(entry)
            exit_code_instead_of_zero(lambda: get_success_code(state))
        self._write_reports()

    def _check_report_paths(self) -> None:
        """Reject a report that is also an input of this run, for any cluster."""
        if not self._report_paths and not self._settings.plan:
            return
        input_paths = {("cilium_plan", self._settings.plan)} if self._settings.plan else set()
        for host in self._state.inventory:
            input_paths.update(list_input_paths(host.data.dict()))
        report_paths = {path: path for path in self._shared.reports} | self._report_paths
        for (name, input_path), report_path in product(input_paths, report_paths.values()):
            if is_same_file(input_path, report_path):
                message = f"cilium_report {report_path} would overwrite {name} {input_path}; rename one"
                raise PreflightError(build_invalid("saved-plan", message))

    @property
    def is_read(self) -> bool:
        """Whether a person or a later run reads the plan, so that it must be whole."""
        return bool(self._settings.report or self._settings.plan)

    def planned(self, plan: Preview, cluster_uid: str) -> None:
        entry, summary = self._entry, plan.summarize()
        entry.title, entry.errors = mask_logins(summary.title), []
        # A job plans once more when it has begun to work.
        if entry.outcome != INTERRUPTED:
            entry.outcome = summary.outcome
        entry.lines = list(map(_mask_line, summary.lines))
        entry.remarks = list(map(mask_logins, summary.remarks))
        if self.is_read and plan.has_work:
            self._record_inputs(plan, cluster_uid)
        self._write_reports()

    def _record_inputs(self, plan: Preview, cluster_uid: str) -> None:
        _, caller, keywords = self._shared.jobs[Call(*self._entry.key)]
        hosts_data = list_cluster_hosts(caller, dict).values()
        inputs = collect_inputs(self._settings, hosts_data, keywords)
        # A job plans again before its first write, and a local file may have been replaced since.
        if self._approved_inputs not in (None, inputs.public):
            raise self._build_outdated_error(
                describe_input_changes(self._approved_inputs or {}, inputs.public)
            )
        self._entry.inputs = inputs.public
        if cluster_uid:
            # The report does not have the cluster's UID, so its reader cannot test a guess at a password.
            content = repr((plan.fingerprint, inputs.digest)).encode()
            self._entry.seal = hashlib.pbkdf2_hmac("sha256", content, cluster_uid.encode(), _ROUNDS).hex()

    def noted(self, notice: Finding) -> None:
        self._entry.notices.append(_encode_finding(notice))

    def ended(self, outcome: str) -> None:
        self._entry.outcome = outcome
        self._write_reports()

    def failed(self, error: DeploymentError) -> None:
        if isinstance(error, PreflightError):
            self._entry.errors = list(map(_encode_finding, error.problems))
        else:
            self._entry.errors = [{"id": "", "message": format_error(error)}]
        self.ended(REFUSED if isinstance(error, PreflightError) else FAILED)

    def enforce_saved_plan(self, plan: Preview) -> bool:
        """Refuse a plan that differs from the saved one. Returns whether there is a saved one."""
        path, now = self._settings.plan, self._entry
        if not path or not plan.has_work:
            return bool(path)
        saved = next((entry for entry in report_file.read_entries(path) if entry.key == now.key), None)
        if plan.provisional:
            difference = "the cluster is not there yet, so no plan can show all that would be done"
        elif not saved:
            difference = "it has no plan for this deploy and cluster"
        elif saved.outcome != PENDING:
            difference = f'it says "{saved.outcome}", and there are changes now'
        elif saved.lines != now.lines:
            before, after = (format_table(entry.lines, detailed=True) for entry in (saved, now))
            difference = "\n    ".join(["the plans differ:", *_list_differences(before, after)])
        elif not saved.inputs:
            difference = "an older pyinfra-cilium wrote it, without the settings and the chart's digest"
        elif saved.inputs != now.inputs:
            difference = describe_input_changes(saved.inputs, now.inputs)
        elif saved.seal != now.seal:
            difference = "a hidden value, a setting, the Helm revision or the cluster's UID has changed"
        else:
            self._approved_inputs = saved.inputs
            return True
        raise self._build_outdated_error(difference)

    def _build_outdated_error(self, difference: str) -> PreflightError:
        message = f"the saved plan {self._settings.plan} is outdated; make a new plan. Cause: {difference}"
        return PreflightError(build_invalid("saved-plan", message))

    def _write_reports(self) -> None:
        for resolved_path, path in self._report_paths.items():
            entries = list(self._shared.reports[resolved_path].values())
            text = report_file.encode_report(entries) if path.endswith(".json") else render_markdown(entries)
            try:
                # Undecodable bytes of a command-line argument arrive as surrogates.
                Path(resolved_path).write_text(text, encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                raise DeploymentError(f"cilium_report: cannot write {path}: {error.strerror}") from None


def _list_differences(before: list[str], after: list[str]) -> Iterable[str]:
    # The columns' widths depend on the other lines.
    saved, now = ([" ".join(row.split()) for row in rows] for rows in (before, after))
    in_saved, in_now = set(saved), set(now)
    yield from (f"only saved: {row}" for row in saved if row not in in_now)
    yield from (f"only now:   {row}" for row in now if row not in in_saved)


def _encode_finding(finding: Finding) -> Json:
    return {"id": finding.id, "message": mask_logins(finding.message)}


def _mask_line(line: PlanEntry) -> PlanEntry:
    return replace(line, summary=mask_logins(line.summary), fields=tuple(map(mask_logins, line.fields)))
