"""Record what a release stores in a cluster: python -m tests.released.capture <commit> [scenario ...]

The release's code comes from `git archive`, and runs on this checkout's lab with the stand-in charts.
"""

import argparse
import contextlib
import graphlib
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from lab import istio, upstream
from lab.harness import Lab
from lab.process import LabError, wait_for
from lab.tools import CHECKOUT
from tests.released.environment import K3S, Environment
from tests.released.scenarios import SCENARIOS, SCENARIOS_BY_RELEASE, build_k3s_data
from tests.released.storage import FIXTURES_DIRECTORY, Fixture, load_fixture, save_fixture

# A deploy file that runs before the release's own. It hides the host name, and kills at an exact point.
KILL_HOOK = """
import logging, os, re, signal, socket

socket.gethostname = lambda: "workstation"
patterns = {patterns!r}

def match_record(record):
    if patterns and re.search(patterns[0], record.getMessage()):
        patterns.pop(0)
        if not patterns:
            os.kill(os.getpid(), signal.SIGKILL)
    return record.name == "pyinfra"

logging.getLogger("urllib3.connectionpool").setLevel(logging.DEBUG)
for name in ("pyinfra", "urllib3.connectionpool"):
    if not logging.getLogger(name).filters:
        logging.getLogger(name).addFilter(match_record)
"""


def export_release(commit, directory):
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-xC", directory], input=archive.stdout, check=True)
    # This hides the installed package's entry points, which may name modules that the release lacks.
    (directory / "src/pyinfra_cilium-0.1.0.dist-info").mkdir()


@contextlib.contextmanager
def block_writes(cluster, resource):
    """Yields a function that waits for a write to `resource`, which an admission webhook then delays."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rule = {"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": [resource], "operations": ["*"]}
        expression = "request.userInfo.username == 'kubernetes-admin' && !request.dryRun"
        webhook = {
            "name": "block.lab.test",
            "clientConfig": {"url": f"https://127.0.0.1:{listener.getsockname()[1]}"},
            "rules": [rule],
            "matchConditions": [{"name": "admin", "expression": expression}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        configuration = {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "block"},
            "webhooks": [webhook],
        }
        cluster.apply(configuration)
        listener.settimeout(120)
        with contextlib.ExitStack() as connections:
            yield lambda: connections.enter_context(listener.accept()[0])
    cluster.delete(cluster.path(configuration))


def take_stable_snapshot(cluster):
    """Controllers keep writing for a moment after a kill."""
    snapshots = [cluster.take_snapshot()]

    def is_stable():
        time.sleep(0.5)
        snapshots.append(cluster.take_snapshot())
        return snapshots[-1].objects == snapshots[-2].objects

    wait_for(is_stable, 60)
    return snapshots[-1]


def capture_scenario(lab, exit_stack, release, source_directory, scenario):
    lab.reset()
    base = load_fixture(release, scenario.base) if scenario.base else None
    node_hosts = base.node_hosts if base else scenario.node_hosts
    environment = Environment(lab, exit_stack, scenario.deploy, scenario.data, node_hosts)
    if base:
        # Unshifted timestamps keep the unchanged objects equal to those of the base.
        environment.restore_cluster(base, scenario.inject_fault, timedelta(0))
    if scenario.prepare_cluster:
        scenario.prepare_cluster(lab)

    def start_run(data, *flags, kill_after=()):
        hook = lab.script(KILL_HOOK.format(patterns=list(kill_after)), "hook.py")
        env = {"PYTHONPATH": f"{source_directory}/src:{CHECKOUT}/lab/fence", "LOGNAME": "operator"}
        options = environment.get_run_options(data | {"cilium_timeout": 20})
        return lab.start(hook, scenario.deploy, *flags, cwd=source_directory, env=env, **options)

    def check_exit_code(result, expected_code):
        if result.code != expected_code:
            raise LabError(f"expected exit code {expected_code}, got {result}")

    if scenario.deploy == K3S:
        # k3s sets a new node's labels itself, so only a later change leaves the annotation.
        check_exit_code(start_run(build_k3s_data([], []), "-y").wait(), 0)
    if scenario.plan_name:
        plan_path = lab.folder / scenario.plan_name
        check_exit_code(start_run(scenario.data | {"cilium_report": plan_path}, "--dry").wait(), 0)
        shutil.copy(plan_path, FIXTURES_DIRECTORY / release)
    if scenario.blocked_resource:
        with block_writes(lab.cluster, scenario.blocked_resource) as wait_for_write:
            run = start_run(scenario.data, "-y")
            wait_for_write()
            result = run.kill()
            lab.host().kill_commands()
    else:
        result = start_run(scenario.data, "-y", kill_after=scenario.kill_after).wait(300)
        lab.host().kill_commands()
    is_killed = scenario.kill_after or scenario.blocked_resource
    check_exit_code(result, -signal.SIGKILL if is_killed else scenario.exit_code)
    snapshot = take_stable_snapshot(lab.cluster)
    return Fixture(scenario.deploy, scenario.data, snapshot, environment.read_node_hosts())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="a commit or tag, which also names the output directory")
    parser.add_argument("scenarios", nargs="*", help="default: all; include those based on a listed one")
    arguments = parser.parse_args()
    if upstream.CLI or upstream.CHARTS or upstream.CRDS or istio.CHARTS:
        parser.error(
            "fixtures hold stand-ins only: unset CILIUM_CLI, CILIUM_CHARTS, CILIUM_CRDS, ISTIO_CHARTS"
        )
    scenarios = SCENARIOS_BY_RELEASE.get(arguments.release, SCENARIOS)
    if unknown_names := set(arguments.scenarios) - scenarios.keys():
        parser.error(f"unknown scenarios: {sorted(unknown_names)}")
    bases = {name: [scenario.base] if scenario.base else [] for name, scenario in scenarios.items()}
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory, Lab() as lab:
        export_release(arguments.release, Path(directory))
        for name in graphlib.TopologicalSorter(bases).static_order():
            if arguments.scenarios and name not in arguments.scenarios:
                continue
            try:
                with contextlib.ExitStack() as exit_stack:
                    fixture = capture_scenario(lab, exit_stack, arguments.release, directory, scenarios[name])
            except (LabError, OSError) as error:
                failure_count += 1
                print(f"{name}: FAILED: {error}", flush=True)
            else:
                save_fixture(arguments.release, name, fixture, scenarios[name].base)
                print(f"{name}: captured", flush=True)
    raise SystemExit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
