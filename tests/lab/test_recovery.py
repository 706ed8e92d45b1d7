"""A run that is cut off at any step is finished by running it again."""

import base64
import gzip
import json
import signal

import pytest

from lab.process import wait_for
from lab.sim.objects import is_agent
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION, MINORS
from tests.lab.support import (
    BGP,
    DEPLOY,
    LEASE,
    SECRETS,
    SHORT_TIMEOUT,
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_cilium_objects,
    get_release_version,
    kill_run,
    run_expecting_failure,
    run_expecting_success,
    shorten_lease,
)

POOLS = "ciliumloadbalancerippools"
# The first write of each step: its verb, resource, and how its name starts.
INSTALL = {
    "lease": ("create", "leases", ""),
    "pending-install": ("create", "secrets", "sh.helm"),
    "half of the chart": ("create", "configmaps", ""),
    "stored": ("update", "secrets", "sh.helm"),
    "first object": ("patch", POOLS, ""),
}
UPGRADE = {
    "pre-flight": ("patch", "daemonsets", "cilium-pre-flight"),
    "pending-upgrade": ("create", "secrets", "sh.helm"),
    "half of the chart": ("patch", "configmaps", "cilium-config"),
    "stored": ("update", "secrets", "sh.helm"),
    "before pruning": ("patch", POOLS, ""),
}


def start_until(lab, data, write, **options):
    mark = lab.cluster.mark()
    run = lab.start(DEPLOY, "-y", data=SHORT_TIMEOUT | data, **options)

    def reached():
        assert run.running, run.output
        return any(
            (w.verb, w.resource) == write[:2] and w.name.startswith(write[2])
            for w in lab.cluster.writes(since=mark)
        )

    wait_for(reached, 60, interval=0.002)
    return run


def assert_converges(lab, data, pools, **options):
    run_expecting_success(lab, data, **options)
    assert lab.cluster.release()["info"]["status"] == "deployed"
    assert (
        get_release_version(lab),
        len(lab.cluster.agent_configs()),
        get_agent_config_values(lab, "debug"),
    ) == (
        data.get("cilium_version", DEFAULT_VERSION),
        3,
        {"true"},
    )
    assert (set(get_cilium_objects(lab, POOLS)), set(get_cilium_objects(lab, "ciliumbgpclusterconfigs"))) == (
        pools,
        {"cilium-bgp"},
    )
    names = {item["metadata"]["name"] for item in lab.cluster.items("/apis/apps/v1/daemonsets")}
    assert (names, lab.cluster.get(LEASE)) == ({"cilium", "cilium-envoy", "kube-proxy"}, None)


@pytest.mark.parametrize("step", INSTALL)
def test_install_converges_after_kill(lab, step):
    data = BGP | {"cilium_debug": True}
    kill_run(lab, start_until(lab, data, INSTALL[step]))
    assert_converges(lab, data, {"01-lb-pool"})


def test_install_converges_after_kill_during_download(lab):
    # With a local chart, the only download is the CLI's.
    data = BGP | {"cilium_debug": True, "cilium_chart": lab.chart_archive(DEFAULT_VERSION)}
    lab.mirror.fail_next(1)
    run = lab.start(DEPLOY, "-y", data=SHORT_TIMEOUT | data, cli=False)
    wait_for(lambda: lab.mirror.requests, interval=0.002)
    kill_run(lab, run)
    assert not list(lab.host().bin.iterdir())
    assert_converges(lab, data, {"01-lb-pool"}, cli=False)


@pytest.mark.parametrize("step", UPGRADE)
def test_upgrade_converges_after_kill(lab, step):
    def pools(name, cidr):
        return BGP | {"cilium_loadbalancer_ip_pools": [{"name": name, "cidrs": [cidr]}]}

    run_expecting_success(lab, pools("old", "203.0.113.0/25") | {"cilium_version": MINORS[1, 18].patch})
    uid = get_cilium_objects(lab, "ciliumbgpclusterconfigs")["cilium-bgp"]["metadata"]["uid"]
    data = pools("new", "203.0.113.128/25") | {"cilium_version": "1.19.5", "cilium_debug": True}
    kill_run(lab, start_until(lab, data, UPGRADE[step]))
    assert_converges(lab, data, {"01-lb-pool", "new"})
    assert get_cilium_objects(lab, "ciliumbgpclusterconfigs")["cilium-bgp"]["metadata"]["uid"] == uid


def test_a_dropped_connection_and_ctrl_c_exit_non_zero(lab):
    data = BGP | {"cilium_debug": True}
    run = start_until(lab, data, INSTALL["pending-install"])
    lab.host().drop_connections()
    result = run.wait()
    assert (result.code, "run again to finish" in result.output, "Traceback" in result.output) == (
        1,
        True,
        False,
    ), result
    wait_for(lambda: not list(lab.host().tmp.iterdir()))

    shorten_lease(lab)
    lab.cluster.faults.stall()
    run = lab.start(DEPLOY, "-y", data=SHORT_TIMEOUT | data)
    run.wait_for_output("agents 0/3")
    result = run.kill(signal.SIGINT)
    assert (result.code, "Traceback" in result.output) == (1, False), result
    assert "no progress" not in result.output

    shorten_lease(lab)
    lab.cluster.faults.clear()
    assert_converges(lab, data, {"01-lb-pool"})


def test_run_survives_api_restart_and_locks_out_second_run(lab):
    lab.cluster.faults.stall()
    run = lab.start(DEPLOY, "-y", data=SHORT_TIMEOUT | BGP | {"cilium_timeout": 90})
    run.wait_for_output("agents 0/3")
    output = run_expecting_failure(lab, BGP | {"cilium_debug": True})
    assert "[locked]" in output
    assert f"(pid {run.pid}, run" in output

    lab.cluster.stop_api()
    lab.cluster.start_api()
    lab.cluster.faults.clear()
    result = run.wait()
    assert result.code == 0, result
    assert len(lab.cluster.revisions()) == 1
    assert_no_changes(lab, BGP)


def test_interrupted_harmful_change_is_rolled_back_by_next_run(lab):
    run_expecting_success(lab)
    bad = {"cilium_debug": True}
    lab.cluster.faults.stall(lambda pod, config: is_agent(pod) and config["debug"] == "true")
    run = lab.start(DEPLOY, "-y", data=SHORT_TIMEOUT | bad)
    run.wait_for_output("agents 0/3")
    kill_run(lab, run)
    assert "rolled back" in run_expecting_failure(lab, bad | {"cilium_timeout": 3})
    assert (len(lab.cluster.agent_configs()), get_agent_config_values(lab, "debug")) == (3, {"false"})


def test_foreign_pending_revision_blocks_until_timeout(lab):
    run_expecting_success(lab)
    assert (
        lab.host()
        .cilium("upgrade", "--version", DEFAULT_VERSION, "--repository", lab.mirror.chart_repository)
        .returncode
        == 0
    )
    path = f"{SECRETS}/sh.helm.release.v1.cilium.v2"
    payload = lab.cluster.release()
    payload["info"]["status"] = "pending-upgrade"
    packed = base64.b64encode(base64.b64encode(gzip.compress(json.dumps(payload).encode()))).decode()
    lab.cluster.patch(
        path, {"data": {"release": packed}, "metadata": {"labels": {"status": "pending-upgrade"}}}
    )

    assert "revision 2 of the release cilium is pending-upgrade: something else began it" in assert_rejected(
        lab
    )
    wait_for(lambda: "pending-release" not in lab.run(DEPLOY, "--dry", data={"cilium_timeout": 3}).output)
    run_expecting_success(lab, {"cilium_timeout": 3})
    assert (lab.cluster.release()["version"], lab.cluster.release()["info"]["status"]) == (3, "deployed")


def test_a_lease_that_another_run_has_taken_is_not_released(lab):
    # The Lease changes hands just before the run ends, sooner than its next renewal would notice.
    reached, taken = lab.folder / "reached", lab.folder / "taken"
    lab.host().before_cli(
        f'[ "$1" != status ] || {{ touch {reached}; until [ -e {taken} ]; do sleep 0.02; done; exit; }}'
    )
    run = lab.start(DEPLOY, "-y", data={"cilium_timeout": 30})
    wait_for(reached.exists, 60)
    lab.cluster.patch(LEASE, {"spec": {"holderIdentity": "another run"}})
    taken.touch()
    run.wait()
    assert lab.cluster.get(LEASE)["spec"]["holderIdentity"] == "another run"
