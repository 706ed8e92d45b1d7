"""The rows of a status, their order, and the step that they call for."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.plan import Summary
from pyinfra_cilium.core.report_file import DRIFTED, PAUSED, PENDING, UNFINISHED

UNHEALTHY, UNKNOWN = "unhealthy", "not fully checked"
# The worst comes first.
_FAULTS = UNHEALTHY, UNKNOWN, PAUSED, DRIFTED
# It is worth a look, and fails nothing.
NOTED = "noted"
_NEXT_STEPS = {
    UNHEALTHY: "deploys/verify.py shows which traffic is hit, and `cilium sysdump` collects the logs",
    UNKNOWN: "correct what the first rows name, and run this again",
    PAUSED: "finish what is paused, or take it back",
    DRIFTED: "read deploys/cilium.py --dry --diff, and then run it",
    "": "deploys/verify.py shows whether traffic flows",
}


class Row(NamedTuple):
    subject: str
    # Each of its lines is one in the table.
    text: str
    # One of `_FAULTS`, `NOTED`, or empty.
    fault: str = ""
    # Field by field, for --diff.
    fields: tuple[str, ...] = ()


def classify_health(condition: bool) -> str:
    return "" if condition else UNHEALTHY


@dataclass(frozen=True, kw_only=True)
class Status:
    title: str
    rows: list[Row] = field(default_factory=list)
    notices: list[Finding] = field(default_factory=list)
    # Earlier operations have yet to run, so the cluster is read later.
    provisional: bool = False
    has_changes = False
    # With `cilium_detailed_exitcode`, drift and a pause have an exit status of their own and fail nothing.
    passes_drift: bool = False

    @property
    def faults(self) -> list[str]:
        return [fault for fault in _FAULTS if any(row.fault == fault for row in self.rows)]

    @property
    def fails(self) -> bool:
        return any(not self.passes_drift or fault not in UNFINISHED for fault in self.faults)

    @property
    def has_work(self) -> bool:
        """An unhealthy cluster makes the operation fail, so that no later one runs."""
        return self.fails or self.provisional

    @property
    def fingerprint(self) -> list[Row]:
        return self.rows

    def summarize(self) -> Summary:
        order, signs, worst = [*_FAULTS, NOTED, ""], {"": " ", NOTED: "?"}, next(iter(self.faults), "")
        verdict = (
            "checked after the operations before this one" if self.provisional else ", ".join(self.faults)
        )
        return Summary(
            title=self.title,
            heading=f"{self.title}: {verdict or 'healthy'}",
            outcome=PENDING if self.provisional else worst or "healthy",
            lines=[
                PlanEntry(signs.get(row.fault, "!"), "" if index else row.subject, text, row.fields)
                for row in sorted(self.rows, key=lambda row: order.index(row.fault))
                for index, text in enumerate(row.text.splitlines() or [""])
            ],
            remarks=[] if self.provisional else [f"next: {_NEXT_STEPS[worst]}"],
            notices=self.notices,
        )
