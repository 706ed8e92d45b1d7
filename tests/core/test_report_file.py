"""A report keeps users' text as text, and reads back as it was written."""

import json
import random
import re

import pytest

from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding, PreflightError, raise_for_findings
from pyinfra_cilium.core.report_file import ClusterReport, encode_report, read_entries
from pyinfra_cilium.core.report_markdown import render_markdown

PIECES = ["`", "```", "\n", "<img>", "@everyone", "# ", "é", " ", "~~~", "\n````\n"]


def strip_code_spans(markdown):
    """By CommonMark, a block ends at a line of at least as many backticks, and a span at as many."""
    kept, fence = [], ""
    for line in markdown.splitlines():
        if fence:
            fence = "" if re.fullmatch(f" {{0,3}}{fence}`* *", line) else fence
        elif opening := re.match("```+", line):
            fence = opening[0]
        else:
            kept.append(re.sub(r"(`+)(?!`).*?(?<!`)\1(?!`)", "", line))
    assert not fence
    return "".join(kept)


@pytest.mark.parametrize("seed", range(30))
def test_any_text_stays_text_and_reads_back(seed, tmp_path):
    def text():
        return "x" + "".join(chance.choices(PIECES, k=6))

    chance = random.Random(seed)
    lines = [PlanEntry("~", text(), text(), (text(),))]
    entry = ClusterReport(
        "cilium", text(), 1, "failed", text(), lines, [text()], errors=[{"id": "", "message": text()}]
    )
    assert strip_code_spans(render_markdown([entry])) == "### Cilium on : failed"
    (path := tmp_path / "plan.json").write_text(encode_report([entry]), encoding="utf-8-sig")
    assert read_entries(str(path)) == [entry]


def build_long_entry(index, change_count=40, deletion_count=2):
    changes = [PlanEntry("~", f"ConfigMap/{number}", fields=("x" * 80,)) for number in range(change_count)]
    deletions = [PlanEntry("-", f"Pool/deleted-{index}-{number}") for number in range(deletion_count)]
    return ClusterReport(
        "cilium", f"cluster-{index}", outcome="changes pending", title="Cilium", lines=changes + deletions
    )


@pytest.mark.parametrize(("cluster_count", "change_count"), [(3, 5000), (100, 40), (300, 5)])
def test_markdown_keeps_every_deletion_and_cluster_when_truncated(cluster_count, change_count):
    markdown = render_markdown([build_long_entry(index, change_count) for index in range(cluster_count)])
    assert 55_000 < len(markdown) <= 60_000
    assert markdown.count("\n- Pool/deleted-") == 2 * cluster_count
    assert markdown.count("### Cilium on ") == markdown.count(" omitted.") == cluster_count
    assert f"{2 * cluster_count} of {2 * cluster_count} deletions" in markdown


def test_markdown_keeps_errors_and_counts_deletions_when_they_do_not_fit():
    failed = ClusterReport(
        "cilium", "last", outcome="failed", errors=[{"id": "", "message": "cause" + "`" * 99_000}]
    )
    markdown = render_markdown([*(build_long_entry(index, 0) for index in range(2000)), failed])
    assert len(markdown) <= 60_000
    assert "cause" in markdown and "cause" not in strip_code_spans(markdown)
    assert f"{markdown.count('- Pool/')} of 4000 deletions" in markdown
    assert "2000 changes pending, 1 failed" in markdown


def list_locations(value, location=()):
    yield location
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from list_locations(value[key], (*location, key))


@pytest.mark.parametrize("wrong_value", [None, True, 1.5, 1, "1", [], {}], ids=repr)
def test_plan_is_rejected_when_any_value_has_a_wrong_type(wrong_value, tmp_path):
    finding = {"id": "drift", "message": "text"}
    entry = ClusterReport(
        "cilium", "a", lines=[PlanEntry("~", "a", "b", ("c",))], remarks=["a"], errors=[finding]
    )
    text, path = encode_report([entry]), tmp_path / "plan.json"
    for *parent_keys, key in list(list_locations(json.loads(text)))[1:]:
        parent = report = json.loads(text)
        for parent_key in parent_keys:
            parent = parent[parent_key]
        if type(parent[key]) is not type(wrong_value):
            parent[key] = wrong_value
            path.write_text(json.dumps(report))
            with pytest.raises(PreflightError, match=rf"Expected .* - at `\$.*({key}|\.\.\.)\]?`"):
                read_entries(str(path))


@pytest.mark.parametrize(
    "content", ["", "### Cilium", "[]", '{"format": 1, "clusters": [{}]}', '{"format": 2}']
)
def test_file_that_is_no_report_is_rejected(content, tmp_path):
    (path := tmp_path / "plan.json").write_text(content)
    with pytest.raises(PreflightError, match=r"plan\.json"):
        read_entries(str(path))


def test_an_allowed_problem_no_longer_asks_to_be_allowed():
    message = 'mode would go from a to b: harm. Put it back, or set cilium_allow=["drift"]:\n    kept'
    [shown] = raise_for_findings([Finding("drift", message)], ["drift"])
    assert shown.message == "allowed: mode would go from a to b: harm\n    kept"
