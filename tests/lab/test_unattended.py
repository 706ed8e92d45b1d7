"""Runs with no -y and no terminal while a host is down, and runs on a terminal."""

import json
import os
import pty
import re
import subprocess

from lab.harness import PYINFRA
from lab.sim.objects import is_agent
from lab.tools import CHECKOUT
from tests.lab.support import DEPLOY, run_expecting_failure, run_expecting_success, run_without_writes

STATUS = "deploys/status.py"


def test_status_reports_unreachable_host_without_terminal(lab):
    run_expecting_success(lab)
    hosts = [lab.host(), (lab.host("node2"), {"ssh_port": lab.dead_port})]
    report = lab.folder / "status.md"
    output = run_without_writes(
        run_expecting_failure, lab, {"cilium_report": report}, "-v", deploy=STATUS, hosts=hosts
    )
    assert re.search(r"! unreachable hosts +node2", output)
    assert "3/3 available" in output
    assert "node2" in report.read_text()


def test_status_reports_cluster_whose_hosts_are_all_unreachable(lab):
    run_expecting_success(lab, {"cilium_cluster": "up"})
    down = {"cilium_cluster": "down", "ssh_port": lab.dead_port}
    hosts = [(lab.host(), {"cilium_cluster": "up"}), (lab.host("cp2"), down)]
    report = lab.folder / "status.json"
    output = run_expecting_failure(lab, {"cilium_report": report}, "-v", deploy=STATUS, hosts=hosts)
    outcomes = {entry["cluster"]: entry["outcome"] for entry in json.loads(report.read_text())["clusters"]}
    assert outcomes == {"up": "healthy", "down": "not fully checked"}
    assert re.search(r"! unreachable hosts +cp2", output)


def test_deploy_writes_nothing_when_no_one_confirms_unreachable_host(lab):
    hosts = [lab.host(), (lab.host("node2"), {"ssh_port": lab.dead_port})]
    assert "pass -y" in run_without_writes(run_expecting_failure, lab, None, "--diff", hosts=hosts)


def test_terminal_shows_whole_plan_progress_and_cause(lab):
    run_expecting_success(lab)
    cause = 'level=fatal msg="' + "a cause that is longer than the terminal is wide " * 3 + 'until here"'
    lab.cluster.faults.crash(lambda pod, config: is_agent(pod) and config["debug"] == "true", log=cause)
    control = lab.host("control")
    command = control.wrap(PYINFRA, lab.inventory({"cilium_debug": True}), DEPLOY, "-y")
    reader, terminal = pty.openpty()
    environment = control.env | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen(
        command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment, cwd=CHECKOUT
    ):
        os.close(terminal)
        # `cat` ends with an error when the last writer closes the terminal.
        screen = subprocess.run(["cat"], stdin=reader, capture_output=True, text=True, timeout=180).stdout
    os.close(reader)
    for expected_text in ("restarts: cilium (3 pods)", "wave 1 of 2", cause, "rolled back"):
        assert expected_text in screen
