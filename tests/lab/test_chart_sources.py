"""Where charts come from, and their verification."""

import hashlib
import shutil

import pytest

from lab.harness import UNSET
from lab.standin.charts import tgz
from lab.standin.versions import DEFAULT as NEWEST_EMBEDDED
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION, MINORS
from tests.lab.support import (
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_problem_ids,
    get_release_version,
    list_revision_versions,
    run_dry,
    run_expecting_success,
)

ARCHIVE = f"cilium-{DEFAULT_VERSION}.tgz"
# Its embedded charts stay the same when the version data is updated.
OLD_CLI = {"cilium_cli_version": "0.19.7"}
needs_fetched_default = pytest.mark.skipif(
    DEFAULT_VERSION == NEWEST_EMBEDDED, reason="the pinned CLI embeds the default version"
)


def build_offline_data(lab):
    return {"cilium_chart_url": f"http://user:hunter2@127.0.0.1:{lab.dead_port}", "download_retries": 0}


@needs_fetched_default
def test_default_chart_is_fetched_once_and_later_runs_need_no_repository(lab):
    run_expecting_success(lab)
    assert (get_release_version(lab), lab.mirror.requests) == (DEFAULT_VERSION, [f"/charts/{ARCHIVE}"])

    offline = build_offline_data(lab)
    assert_no_changes(lab, offline)
    run_expecting_success(lab, offline | {"cilium_debug": True})
    assert (list_revision_versions(lab), get_agent_config_values(lab, "debug")) == (
        [DEFAULT_VERSION] * 2,
        {"true"},
    )


def test_fetched_chart_is_rejected_when_it_differs_from_the_pinned_digest(lab):
    replaced = tgz({"cilium/Chart.yaml": f"name: cilium\nversion: {DEFAULT_VERSION}\n".encode()})
    lab.mirror.add(f"charts/{ARCHIVE}", replaced)
    output = assert_rejected(
        lab, {"cilium_chart": lab.mirror.chart_repository, "cilium_chart_checksums": UNSET}
    )
    assert get_problem_ids(output) == {"chart"}
    assert f"its SHA-256 is {hashlib.sha256(replaced).hexdigest()}, expected" in output


def test_unreachable_repository_gives_one_error_for_a_whole_upgrade_path(lab):
    run_expecting_success(lab, {"cilium_version": "1.18.2"})
    data = build_offline_data(lab) | OLD_CLI | {"cilium_version": "1.20.6", "cilium_list_images": True}
    output = assert_rejected(lab, data)
    assert "1 problem;" in output
    assert "hunter2" not in output
    assert f"Set cilium_chart to a directory with cilium-{MINORS[1, 18].patch}.tgz" in output
    assert "The newest chart that CLI 0.19.7 embeds is 1.19.5, and 1.18.11 in that minor" in output


def test_archive_directory_serves_a_whole_upgrade_path_without_a_download(lab):
    directory = lab.folder / "charts"
    directory.mkdir()
    for patch in ("1.18.17", "1.20.6"):
        shutil.copy(lab.chart_archive(patch), directory)
    data = {"cilium_chart": directory}
    run_expecting_success(lab, data | {"cilium_version": "1.18.17"})
    assert_no_changes(lab, data)
    target = data | {"cilium_version": "1.20.6"}
    assert get_problem_ids(assert_rejected(lab, target)) == {"upgrade-path"}

    shutil.copy(lab.chart_archive("1.19.11"), directory / "cilium-1.19.12.tgz")
    assert "contains the chart of Cilium 1.19.11, expected 1.19.12" in assert_rejected(lab, target)

    shutil.copy(lab.chart_archive("1.19.12"), directory)
    run_expecting_success(lab, target)
    assert (list_revision_versions(lab), lab.mirror.requests) == (["1.18.17", "1.19.12", "1.20.6"], [])


def test_archive_url_names_the_version(lab):
    output = run_dry(lab, {"cilium_chart": f"{lab.mirror.chart_repository}/cilium-1.19.11.tgz"})
    assert "Cilium 1.19.11 (3 nodes)" in output
    assert "DaemonSet/cilium" in output
    assert lab.mirror.requests == ["/charts/cilium-1.19.11.tgz"]


def test_status_shows_known_defects_and_the_newer_patch(lab):
    run_expecting_success(lab, {"cilium_version": "1.20.0"})
    output = run_expecting_success(lab, deploy="deploys/status.py")
    assert "[known-defect] the xDS mode ads can livelock the agent and Envoy; fixed in 1.20.1" in output
    assert f"[newer-patch] Cilium 1.20.0 has a newer patch, {MINORS[1, 20].patch}" in output
