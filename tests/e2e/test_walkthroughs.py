"""The steps of docs/walkthroughs.md: a takeover, BGP, an upgrade with a pause, and each way back."""

import ast
import re

from lab.real import images, router
from lab.real.cluster import RealCluster
from tests.e2e.support import (
    URL,
    assert_traffic_flows,
    build_settings,
    get_agent_uids,
    install_with_cli,
    run_deploy,
    run_expecting_failure,
    run_expecting_success,
    start_web,
)


def list_agent_versions(cluster):
    pods = cluster.get("pods -n kube-system -l k8s-app=cilium")["items"]
    return [
        re.search(":v([^@]+)", pod["spec"]["containers"][0]["image"])[1]
        for pod in sorted(pods, key=lambda pod: pod["spec"]["nodeName"])
    ]


def take_over(cluster):
    """Returns the values that the refusal has printed to paste."""
    before = get_agent_uids(cluster)
    # The page's inventory has only the control plane.
    assert run_deploy(cluster, {}, "--limit=node1", deploy="pyinfra_cilium.operations.cilium.cli").code == 0
    pasted = ast.literal_eval(
        re.search("(?s)cilium_extra_values = ({.*})", run_expecting_failure(cluster, {}))[1]
    )
    output = run_expecting_success(cluster, {"cilium_extra_values": pasted})
    assert "taken over as it is" in output
    assert "restarts: nothing" in output
    assert get_agent_uids(cluster) == before
    return pasted


def test_cli_install_is_taken_over_upgraded_and_downgraded():
    with RealCluster() as cluster:
        cluster.boot()
        install_with_cli(cluster, images.OLD, "--set operator.podLabels.team=net")
        cluster.kubectl("-n kube-system rollout status daemonset/cilium deployment/coredns --timeout 240s")
        values = take_over(cluster)

        old, new = (
            build_settings(version, values=values, cilium_canary="node2") for version in images.VERSIONS
        )
        assert "BGP sessions: 3/3 established" in run_expecting_success(cluster, old)
        start_web(cluster)

        with router.Requests(URL) as requests:
            assert "paused: only node2 has the change" in run_expecting_success(
                cluster, new | {"cilium_pause": True}
            )
            assert list_agent_versions(cluster) == [images.OLD, images.NEW, images.OLD]
            before = get_agent_uids(cluster)
            run_expecting_success(cluster, old)
            assert (list_agent_versions(cluster), len(before & get_agent_uids(cluster))) == (
                [images.OLD] * 3,
                2,
            )

            run_expecting_success(cluster, new)
            assert list_agent_versions(cluster) == [images.NEW] * 3
            assert "[downgrade]" in run_expecting_failure(cluster, old)
            assert "traffic flows\n" in run_expecting_success(cluster, old | {"cilium_allow": ["downgrade"]})
        assert list_agent_versions(cluster) == [images.OLD] * 3
        assert requests.lost <= requests.sent / 100
        assert_traffic_flows(cluster)
        assert ": no change" in run_expecting_success(cluster, old)
