"""A run's report as Markdown that fits a GitHub comment.

All that a user or a cluster wrote is in a code span or block, so it is never markup or a mention.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from itertools import groupby
from typing import NamedTuple

from pyinfra_cilium.core.diff import format_table
from pyinfra_cilium.core.findings import format_count
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.report_file import NO_CHANGE, ClusterReport

# GitHub accepts 65,536 characters. The rest is left for text that a workflow adds.
MAX_LENGTH = 60_000
# These two apply only to a report that exceeds MAX_LENGTH.
_MAX_ROW_LENGTH = 400
_LEADING_ERROR_ROW_COUNT = 3


class _Priority(IntEnum):
    """The order in which rows are kept."""

    ERROR = auto()
    DELETION = auto()
    SUMMARY = auto()
    REMOVED_FIELD = auto()
    CHANGE = auto()
    DETAIL = auto()


class _Block(IntEnum):
    HEADING = auto()
    ERRORS = auto()
    PLAN = auto()
    NOTICES = auto()


class _Row(NamedTuple):
    entry_index: int
    row_index: int
    block: _Block
    text: str
    priority: _Priority


def render_markdown(entries: Sequence[ClusterReport]) -> str:
    """If the report is too long, drop the least important rows, evenly from all clusters."""
    rows = [
        _Row(entry_index, row_index, *row)
        for entry_index, entry in enumerate(entries)
        for row_index, row in enumerate(_build_rows(entry))
    ]
    if len(markdown := _render_sections(entries, rows, Counter())) <= MAX_LENGTH:
        return markdown
    ranked_rows = _rank_rows(rows)
    row_counts = Counter(row.entry_index for row in rows if row.block != _Block.HEADING)
    deletion_count = sum(row.priority == _Priority.DELETION for row in rows)

    def render_truncated(row_count: int) -> str:
        kept_rows = sorted(row._replace(text=_truncate_text(row.text)) for row in ranked_rows[:row_count])
        kept_counts = Counter(row.entry_index for row in kept_rows if row.block != _Block.HEADING)
        summary = _render_summary(entries, kept_rows, deletion_count)
        return f"{summary}\n\n{_render_sections(entries, kept_rows, row_counts - kept_counts)}"

    # Each row takes at least two characters.
    candidates = range(min(len(rows), MAX_LENGTH // 2) + 1)
    return render_truncated(bisect_right(candidates, MAX_LENGTH, key=lambda n: len(render_truncated(n))) - 1)


def _build_rows(entry: ClusterReport) -> Iterator[tuple[_Block, str, _Priority]]:
    is_idle = entry.outcome in (NO_CHANGE, "healthy")
    summary_priority = _Priority.DETAIL if is_idle else _Priority.SUMMARY
    yield _Block.HEADING, "", summary_priority
    for index, text in enumerate(
        line for error in entry.errors for line in _format_finding(error).split("\n")
    ):
        yield _Block.ERRORS, text, _Priority.ERROR if index < _LEADING_ERROR_ROW_COUNT else _Priority.CHANGE
    if entry.title:
        yield _Block.PLAN, entry.title, summary_priority
        table_rows = iter(format_table(entry.lines, detailed=True))
        for line in entry.lines:
            for field_index in range(len(line.fields) or 1):
                # A diff block colours a line by its first character, and has no colour for a tilde.
                text = re.sub("^~", "!", next(table_rows)[2:])
                yield _Block.PLAN, text, _get_priority(line.sign, field_index, text)
        yield from ((_Block.PLAN, remark, summary_priority) for remark in entry.remarks)
    yield from (
        (_Block.NOTICES, f"note: {_format_finding(notice)}", _Priority.CHANGE) for notice in entry.notices
    )


def _get_priority(sign: str, field_index: int, text: str) -> _Priority:
    if text.endswith("→ (unset)") and sign == "~":
        return _Priority.REMOVED_FIELD
    if field_index:
        return _Priority.DETAIL
    # A status has "!" for a fault, and a space for a healthy row.
    return {"!": _Priority.ERROR, "-": _Priority.DELETION, " ": _Priority.DETAIL}.get(sign, _Priority.CHANGE)


def _rank_rows(rows: Sequence[_Row]) -> list[_Row]:
    """Sort by priority, and round-robin over the entries within one priority."""
    counts: Counter[tuple[int, _Priority]] = Counter()

    def get_rank(row: _Row) -> tuple[_Priority, int]:
        counts[row.entry_index, row.priority] += 1
        return row.priority, counts[row.entry_index, row.priority]

    return sorted(rows, key=get_rank)


def _render_summary(entries: Sequence[ClusterReport], kept_rows: Sequence[_Row], deletion_count: int) -> str:
    outcomes = Counter(entry.outcome for entry in entries)
    section_count = len({row.entry_index for row in kept_rows})
    kept_deletion_count = sum(row.priority == _Priority.DELETION for row in kept_rows)
    return (
        f"**Truncated; the JSON report is complete.** It shows {section_count} of "
        f"{format_count(len(entries), 'section')}, "
        f"and {kept_deletion_count} of {format_count(deletion_count, 'deletion')}. "
        f"Outcomes: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.most_common())}."
    )


def _render_sections(
    entries: Sequence[ClusterReport], rows: Sequence[_Row], omitted_counts: Counter[int]
) -> str:
    sections = []
    for entry_index, entry_rows in groupby(rows, lambda row: row.entry_index):
        entry = entries[entry_index]
        cluster = f" on {_render_code_span(entry.cluster)}" if entry.cluster else ""
        parts = [f"### {entry.deploy.capitalize()}{cluster}: {entry.outcome}"]
        for block, block_rows in groupby(entry_rows, lambda row: row.block):
            if block != _Block.HEADING:
                text = "\n".join(row.text for row in block_rows)
                fence = _build_fence(text, 3)
                parts.append(f"{fence}{'diff' if block == _Block.PLAN else 'text'}\n{text}\n{fence}")
        if omitted_count := omitted_counts[entry_index]:
            parts.append(f"{format_count(omitted_count, 'line')} omitted.")
        sections.append("\n\n".join(parts) + "\n")
    return "\n".join(sections)


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_ROW_LENGTH else f"{text[:_MAX_ROW_LENGTH]}…"


def _format_finding(finding: Json) -> str:
    return f"[{finding['id']}] {finding['message']}" if finding["id"] else str(finding["message"])


def _build_fence(text: str, min_length: int) -> str:
    """Return more backticks than `text` has in a row."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _render_code_span(text: str) -> str:
    fence, padding = _build_fence(text, 1), " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
