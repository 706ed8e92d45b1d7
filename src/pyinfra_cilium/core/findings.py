"""What is wrong, and the two errors that carry it to the user."""

import re
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

# The clause of a message that tells how to allow its problem, to the end of that line.
_ADVICE_TO_ALLOW = re.compile(r"[;.] (?:(?![;.] ).)*cilium_allow.*")


@dataclass(frozen=True)
class Finding:
    """One result of a check: what is wrong, where, and what to type.

    A `problem` stops the run unless `cilium_allow` names its id. `build_invalid` input always stops it,
    since there is nothing to go ahead with. A `build_notice` is only printed.

    `subject` identifies the fault among those of its check, such as a Helm key or a pair of ranges. Only
    a fault that ready agents can have gets one: it is not an error if the running release has it too.
    """

    id: str
    message: str
    level: Literal["problem", "invalid", "notice"] = "problem"
    subject: Hashable = field(default=None, compare=False)

    @property
    def key(self) -> tuple[str, str, Hashable]:
        """Equal for the same fault in two configurations, whatever their messages."""
        return self.id, self.level, self.subject

    def __str__(self) -> str:
        return f"[{self.id}] {self.message}"


def build_notice(id: str, message: str) -> Finding:
    return Finding(id, message, "notice")


def build_invalid(id: str, message: str) -> Finding:
    return Finding(id, message, "invalid")


class DeploymentError(Exception):
    """A user's mistake or a cluster's fault. Shown as a plain message, never as a traceback."""


class RunAborted(DeploymentError):
    """The run cannot go on, or must not. What it has begun is left for the next run to finish."""


class ConnectionLost(RunAborted):
    """The SSH connection has ended, or was silent for too long."""


class PreflightError(DeploymentError):
    """Problems found before the first write."""

    def __init__(self, *problems: Finding) -> None:
        self.problems = problems
        count = format_count(len(problems), "problem")
        super().__init__("\n  ".join([f"{count}; nothing was changed", *map(str, problems)]))


def get_blocking_findings(findings: Iterable[Finding], allow: Collection[str]) -> list[Finding]:
    """The findings that stop a run."""
    return [f for f in findings if f.level == "invalid" or (f.level == "problem" and f.id not in allow)]


def raise_for_findings(findings: Iterable[Finding], allow: Collection[str] = ()) -> list[Finding]:
    """Raise one list of all problems that are not allowed.

    Without any, return the notices and allowed problems.
    """
    unique = list(dict.fromkeys(findings))
    if problems := get_blocking_findings(unique, allow):
        # A misspelt name is only a notice, yet it is often why something else is refused.
        refusal = PreflightError(*problems)
        for finding in unique:
            if finding.level == "notice":
                refusal.add_note(f"  note: {finding}")
        raise refusal
    return [
        f if f.level == "notice" else build_notice(f.id, f"allowed: {_ADVICE_TO_ALLOW.sub('', f.message)}")
        for f in unique
    ]


def format_truncated_list(names: Iterable[str], most: int = 5) -> str:
    """A list short enough for one line, however large the cluster."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
