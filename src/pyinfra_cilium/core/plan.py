"""What a workflow shows before it does anything: a plan, or a status."""

from dataclasses import dataclass, field
from typing import Any

from pyinfra_cilium.core.diff import PlanEntry, format_table
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.report_file import NO_CHANGE, PAUSED, PENDING


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What is printed and reported for one cluster."""

    title: str
    heading: str
    outcome: str
    lines: list[PlanEntry]
    remarks: list[str]
    notices: list[Finding]

    def format_text(self, *, detailed: bool) -> str:
        remarks = (f"  {remark}" for remark in self.remarks)
        return "\n".join([self.heading, *format_table(self.lines, detailed=detailed), *remarks])


@dataclass(frozen=True, kw_only=True)
class Plan:
    title: str
    lines: list[PlanEntry] = field(default_factory=list)
    # Further lines of text, such as which pods restart.
    remarks: list[str] = field(default_factory=list)
    # What is not ready yet. A run with no line to change still waits for it.
    awaited: list[str] = field(default_factory=list)
    notices: list[Finding] = field(default_factory=list)
    # Two plans that do the same have equal fingerprints, even if one of them could show more.
    fingerprint: Any = field(default=None, repr=False)
    # Earlier operations have yet to create the cluster, so this is an outline that is planned again later.
    provisional: bool = False
    # Work is left that this run does not go on with, as under `cilium_pause`.
    stays_paused: bool = False

    @property
    def has_changes(self) -> bool:
        return bool(self.lines)

    @property
    def has_work(self) -> bool:
        return bool(self.lines or self.awaited or self.provisional)

    def summarize(self) -> Summary:
        outcome = PENDING if self.has_work else PAUSED if self.stays_paused else NO_CHANGE
        return Summary(
            title=self.title,
            heading=self.title if self.has_work else f"{self.title}: {outcome}",
            outcome=outcome,
            lines=self.lines,
            remarks=[*self.remarks, *([f"waits for: {', '.join(self.awaited)}"] if self.awaited else [])],
            notices=self.notices,
        )
