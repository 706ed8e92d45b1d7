"""pyinfra's global arguments, `@deploy`, `add_op` and results, on the deploy and on operations."""

import json
import sys

import pytest

from tests.lab.support import (
    build_config_map,
    get_agent_config_values,
    run_deploy,
    run_expecting_failure,
    run_expecting_success,
)

MAPS = "/api/v1/namespaces/default/configmaps"
HEAD = f"""
from pyinfra import config, host
from pyinfra.api import deploy, operation
from pyinfra.operations import server
from pyinfra_cilium.deploys.cilium import cilium as whole
from pyinfra_cilium.operations import cilium, kubernetes
MAP = {build_config_map("banner", text="$HOME")!r}
"""
# Each call, with {} for the global arguments, and how to see that it was carried out.
CALLS = {
    "deploy": ("whole(debug=True, {})", lambda lab: get_agent_config_values(lab, "debug") == {"true"}),
    "release": (
        "cilium.release(debug=True, {})",
        lambda lab: get_agent_config_values(lab, "debug") == {"true"},
    ),
    "resources": ("kubernetes.resources(manifests=[MAP], {})", lambda lab: lab.cluster.get(f"{MAPS}/banner")),
}
each_call = pytest.mark.parametrize(("call", "is_done"), CALLS.values(), ids=CALLS)


def write_script(lab, *lines):
    return lab.script("\n".join([HEAD, *lines]))


def build_touch_operation(arguments=""):
    return f"server.shell(commands=['touch $HOME/ran'], {arguments})"


def has_run(lab):
    return {host.name for host in lab.hosts if (host.home / "ran").exists()}


@each_call
def test_second_host_applies_plan_when_only_its_condition_holds(lab, call, is_done):
    run_expecting_success(lab, deploy=write_script(lab, call.format("_if=lambda: False")), hosts=2)
    assert not is_done(lab)
    run_expecting_success(
        lab, deploy=write_script(lab, call.format("_if=lambda: host.name == 'cp2'")), hosts=2
    )
    assert is_done(lab)
    assert not any(call.startswith("install") and "--dry-run" not in call for call in lab.host().cli_calls())


def test_a_plan_that_no_executing_host_can_apply_fails(lab):
    hosts = [lab.host("cp1"), lab.host("worker", cluster=None)]
    output = run_expecting_failure(
        lab, deploy=write_script(lab, "whole(_if=lambda: host.name == 'worker')"), hosts=hosts
    )
    assert "the plan was not applied" in output
    assert not lab.cluster.release()


@pytest.mark.parametrize(("argument", "flags"), [("_run_once", []), ("_serial", []), ("_sudo", ["--serial"])])
def test_second_host_leads_when_first_has_no_kubeconfig(lab, argument, flags):
    hosts = [lab.host("worker", cluster=None), lab.host("cp1"), lab.host("cp2")]
    run_expecting_success(
        lab, {}, "-y", *flags, deploy=write_script(lab, f"whole({argument}=True)"), hosts=hosts
    )
    assert len(lab.cluster.revisions()) == 1


@each_call
def test_did_change_is_true_on_every_host_and_then_on_none(lab, call, is_done):
    deploy = write_script(lab, f"result = {call.format('')}", build_touch_operation("_if=result.did_change"))
    pending = json.loads(run_deploy(lab, {}, "--dry", "-y", "--json", deploy=deploy, hosts=2).stdout)
    assert sorted(pending["plan"][0]["hosts_with_change"]) == ["cp1", "cp2"]
    run_expecting_success(lab, deploy=deploy, hosts=2)
    assert is_done(lab)
    assert has_run(lab) == {"cp1", "cp2"}
    for name in has_run(lab):
        (lab.host(name).home / "ran").unlink()
    run_expecting_success(lab, deploy=deploy, hosts=2)
    assert has_run(lab) == set()


def test_a_failed_attempt_is_retried_and_leaves_the_fail_percent_alone(lab):
    once = 'mkdir "$HOME/failed" && { echo broken >&2; exit 1; }'
    lab.host().before_cli(f'case "$*" in *--dry-run*) ;; install*) {once};; esac')
    deploy = write_script(
        lab,
        "config.FAIL_PERCENT = 60",
        "whole(_retries=1, _retry_delay=0)",
        "server.shell(commands=['false' if host.name == 'cp2' else 'true'])",
        build_touch_operation(),
    )
    assert "broken" in run_deploy(lab, deploy=deploy, hosts=2).output
    assert len(lab.cluster.revisions()) == 1
    assert has_run(lab) == {"cp1"}


@pytest.mark.parametrize("ignored", [True, False])
def test_a_failure_stops_all_hosts_unless_it_is_ignored(lab, ignored):
    wait = f"kubernetes.wait(workloads=['daemonset/nope'], timeout=0.1, _ignore_errors={ignored})"
    result = run_deploy(lab, deploy=write_script(lab, wait, build_touch_operation()), hosts=2)
    assert (result.code, has_run(lab)) == ((0, {"cp1", "cp2"}) if ignored else (1, set()))


@pytest.mark.parametrize(
    "arguments",
    [
        "_sudo=True, _sudo_password='hunter 2', _use_sudo_login=True",
        "_su_user='root', _su_password='hunter 2'",
    ],
)
def test_deploy_succeeds_with_each_privilege_escalation(lab, arguments):
    lab.host().require_password("hunter 2")
    output = run_expecting_success(
        lab, deploy=write_script(lab, f"whole(debug=True, {arguments})"), cli=False
    )
    assert get_agent_config_values(lab, "debug") == {"true"}
    assert "hunter" not in output


@pytest.mark.parametrize("call", ["whole(_sudo=True)", "cilium.cli(_sudo=True)"])
def test_a_sudo_prompt_without_a_terminal_says_what_to_set(lab, call):
    lab.host().require_password("hunter 2")
    assert "set _sudo_password" in run_expecting_failure(lab, deploy=write_script(lab, call))


def test_calls_work_inside_deploy_and_operation(lab):
    deploy = write_script(
        lab,
        "@operation()",
        "def network():",
        "    yield from cilium.cli._inner()",
        "    yield from cilium.release._inner(debug=True)",
        "    yield from kubernetes.resources._inner(manifests=[MAP])",
        "@deploy('Platform')",
        "def platform():",
        "    network()",
        "    cilium.ready()",
        "platform(_sudo=True)",
    )
    run_expecting_success(lab, deploy=deploy, hosts=2, cli=False)
    assert (get_agent_config_values(lab, "debug"), len(lab.cluster.revisions())) == ({"true"}, 1)
    assert lab.cluster.get(f"{MAPS}/banner")["data"] == {"text": "$HOME"}
    assert any("cilium install" in call for host in lab.hosts for call in host.sudo_calls())


PROGRAM = """
import runpy, sys
from pyinfra.api import Config, Inventory, State
from pyinfra.api.connect import connect_all
from pyinfra.api.operation import add_op
from pyinfra.api.operations import run_ops
from pyinfra_cilium.deploys.cilium import cilium

state = State(Inventory((runpy.run_path(sys.argv[1])["hosts"], {})), Config())
connect_all(state)
results = add_op(state, cilium, debug=True)
run_ops(state)
print([result.did_change() for result in results.values()])
"""


def test_the_python_api_works_with_gevents_patches_and_says_so_without(lab):
    inventory = lab.inventory({}, hosts=2)
    refused = lab.host("control").run(sys.executable, lab.script(PROGRAM), inventory)
    assert "monkey.patch_all()" in refused.stderr
    patched = lab.script(f"from gevent import monkey; monkey.patch_all(){PROGRAM}")
    done = lab.host("control").run(sys.executable, patched, inventory)
    assert done.stdout == "[True, True]\n", done.stderr
    assert get_agent_config_values(lab, "debug") == {"true"}
