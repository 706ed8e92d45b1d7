"""Reports, exit codes and saved plans, as a pipeline uses them."""

import contextlib
import gzip
import itertools
import json
import pwd
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lab.harness import PYINFRA
from lab.tools import CHECKOUT
from tests.lab.support import (
    BGP,
    CONFIG,
    SHORT_TIMEOUT,
    assert_rejected,
    get_agent_config_values,
    get_problem_ids,
    run_deploy,
    run_expecting_failure,
    run_expecting_success,
    start_deploy,
)
from tests.released.environment import K3S, Environment

PASSWORD = {"cilium_bgp_password": "hunter2-hunter2"}


def read_report_entries(path):
    return json.loads(path.read_text())["clusters"]


def test_only_the_saved_plan_is_applied(lab):
    run_expecting_success(lab, BGP)
    plan, comment, result = (lab.folder / name for name in ("plan.json", "plan.md", "result.json"))
    data = BGP | PASSWORD | {"cilium_extra_values": {"MTU": 1400}, "cilium_detailed_exitcode": True}
    assert run_deploy(lab, data | {"cilium_report": [str(plan), str(comment)]}, "--dry", "-y").code == 2
    [entry] = read_report_entries(plan)
    assert (entry["outcome"], entry["lines"][0]["fields"]) == ("changes pending", ["MTU: (unset) → 1400"])
    assert not re.search("hunter2|checksum|rollOut", plan.read_text() + comment.read_text())
    assert comment.read_text().startswith("### Cilium: changes pending\n")

    held = data | {"cilium_plan": str(plan), "cilium_report": str(result)}
    output = assert_rejected(lab, held | {"cilium_extra_values": {"MTU": 1300}})
    assert "only saved: ~ values MTU: (unset) → 1400" in output
    assert "only now:   ~ values MTU: (unset) → 1300" in output
    assert (read_report_entries(result)[0]["outcome"], read_report_entries(result)[0]["errors"][0]["id"]) == (
        "refused",
        "saved-plan",
    )
    assert "a hidden value" in assert_rejected(lab, held | {"cilium_bgp_password": "another"})
    assert "overwrite" in assert_rejected(lab, held | {"cilium_report": str(plan)})

    run_expecting_success(lab, held)
    assert (get_agent_config_values(lab, "mtu"), read_report_entries(result)[0]["outcome"]) == (
        {"1400"},
        "applied",
    )
    run_expecting_success(lab, held)
    assert read_report_entries(result)[0]["outcome"] == "no change"


def test_saved_plan_is_rejected_when_chart_content_or_protection_changes(lab):
    chart, plan = lab.folder / "chart.tgz", lab.folder / "plan.json"
    original = lab.chart_archive("1.19.5").read_bytes()
    chart.write_bytes(original)
    data = {"cilium_chart": chart}
    run_expecting_success(lab, data | {"cilium_report": plan}, "--dry")
    data |= {"cilium_plan": plan}
    assert "cilium_verify was the default and is now false" in assert_rejected(
        lab, data | {"cilium_verify": False}
    )
    chart.write_bytes(gzip.compress(gzip.decompress(original), mtime=1))
    assert "cilium_chart was sha256:" in assert_rejected(lab, data)
    (copied_chart := lab.folder / "copy.tgz").write_bytes(original)
    run_expecting_success(lab, data | {"cilium_chart": copied_chart})
    assert len(lab.cluster.agent_configs()) == 3


@pytest.mark.sandbox
def test_saved_k3s_plan_is_rejected_when_only_a_hidden_value_changes(lab):
    plan, data = lab.folder / "plan.json", {"k3s_version": "v1.34.3+k3s1"}
    with contextlib.ExitStack() as exit_stack:
        environment = Environment(lab, exit_stack, K3S, data, {})

        def run_deploy(flag, secret_key, **settings):
            config = {"k3s_server_config": {"etcd-s3-secret-key": secret_key}}
            return lab.run(K3S, flag, **environment.get_run_options(data | config | settings))

        assert run_deploy("-y", "first").code == 0
        assert run_deploy("--dry", "second", cilium_report=plan).code == 0
        assert "a hidden value" in run_deploy("-y", "third", cilium_plan=plan).output
        assert run_deploy("-y", "second", cilium_plan=plan).code == 0
    assert "second" in lab.host("s1").path("/etc/rancher/k3s/config.yaml").read_text()


def test_report_is_rejected_when_it_is_an_input_file_under_another_name(lab):
    home = lab.host("control").home
    (plan := home / "plan.json").write_text("{}")
    (home / "link.json").hardlink_to(plan)
    for data in (
        {"cilium_plan": "~/plan.json", "cilium_report": plan},
        {"cilium_plan": plan, "cilium_report": "~/link.json"},
        {"cilium_values_files": [str(plan)], "cilium_report": "~/../home/plan.json"},
    ):
        assert "would overwrite" in assert_rejected(lab, data)
    two_clusters = [
        (lab.host("cp1"), {"cilium_cluster": "a", "cilium_report": "~/plan.json"}),
        (lab.host("cp2"), {"cilium_cluster": "b", "cilium_plan": plan}),
    ]
    assert "would overwrite" in assert_rejected(lab, hosts=two_clusters)
    assert plan.read_text() == "{}"


@pytest.mark.sandbox
def test_install_succeeds_when_uid_has_no_passwd_entry(lab):
    uid = next(uid for uid in itertools.count(54321) if uid not in {user.pw_uid for user in pwd.getpwall()})
    script = f'#!/bin/sh\nexec env -u USER unshare --map-user={uid} {shlex.quote(str(PYINFRA))} "$@"\n'
    launcher = Path(lab.script(script, "pyinfra"))
    launcher.chmod(0o755)
    run_expecting_success(lab, local=True, pyinfra=launcher)
    assert lab.cluster.release()["config"]["pyinfraCilium"]["user"].startswith(f"uid-{uid}@")


def test_report_has_correct_outcome_for_each_exit(lab):
    report = lab.folder / "report.json"
    data = {"cilium_report": str(report), "cilium_detailed_exitcode": True}
    assert "cannot write" in run_expecting_failure(lab, {"cilium_report": str(lab.folder / "none/report.md")})
    assert not lab.cluster.release()

    two = [
        (lab.host("cp1"), {"cilium_cluster": "a", "cilium_debug": "perhaps"}),
        (lab.host("cp2"), {"cilium_cluster": "b"}),
    ]
    assert "setting" in get_problem_ids(run_expecting_failure(lab, data, "--dry", "--parallel=1", hosts=two))
    assert {entry["cluster"] for entry in read_report_entries(report)} == {"a", "b"}
    assert "refused" in {entry["outcome"] for entry in read_report_entries(report)}

    lab.cluster.faults.stall()
    run = start_deploy(lab, data)
    run.wait_for_output("agents 0/3")
    assert read_report_entries(report)[0]["outcome"] == "interrupted"
    lab.cluster.faults.crash(log='level=fatal msg="no way"')
    assert run.wait().code == 1
    assert read_report_entries(report)[0]["outcome"] == "failed"
    assert "no way" in read_report_entries(report)[0]["errors"][0]["message"]


def test_documented_pipeline_commands_succeed(lab):
    page = (CHECKOUT / "docs/pipelines.md").read_text()
    workflow = yaml.load(re.search(r"```yaml\n(.*?)```", page, re.S)[1], yaml.BaseLoader)
    jobs = workflow["jobs"]
    assert workflow["on"]["pull_request"]["branches"] == ["main"]
    assert jobs["apply"]["concurrency"]["queue"] == "max"
    project = lab.folder / "project"
    (project / "deploys").mkdir(parents=True)
    (project / "deploys/istio.py").write_text("mine")
    subprocess.run([sys.executable, "-m", "pyinfra_cilium"], cwd=project, check=True)
    assert (project / "deploys/istio.py").read_text() == "mine"

    def run(job, **data):
        [line] = (
            m
            for step in jobs[job]["steps"]
            for m in re.findall(r"pyinfra inventory\.py [^|]*", step.get("run", ""))
        )
        _, _, *arguments = shlex.split(line.replace("\\\n", ""))
        return lab.run(*arguments, data=SHORT_TIMEOUT | data, cwd=project).code

    assert run("plan") == 2
    assert "changes pending" in (project / "plan.md").read_text()
    (project / "reviewed").mkdir()
    shutil.move(project / "plan.json", project / "reviewed")
    assert run("apply", cilium_debug=True) == 1
    assert run("apply") == 0
    assert (run("plan"), run("drift")) == (0, 0)
    lab.cluster.patch(CONFIG, {"data": {"debug": "true"}})
    assert run("drift") == 2
    lab.cluster.faults.unhealthy()
    assert run("drift") == 1
    assert "unhealthy" in (project / "status.md").read_text()
