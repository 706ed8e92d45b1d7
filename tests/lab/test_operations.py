"""The facts, and each operation on its own."""

import json
import socket

import pytest

from lab.harness import UNSET
from pyinfra_cilium.cilium.versions import CLI_VERSION, DEFAULT_VERSION
from pyinfra_cilium.core.version_data import get_pinned_digest
from tests.lab.support import (
    assert_no_changes,
    assert_rejected,
    build_config_map,
    get_agent_config_values,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)

FACTS = "pyinfra_cilium.facts"
MAPS = "/api/v1/namespaces/default/configmaps"


def write_script(lab, *calls):
    return lab.script("\n".join(["from pyinfra_cilium.operations import cilium, kubernetes", *calls]))


def read_facts(lab, *names, flags=(), **options):
    result = lab.run("fact", *(f"{FACTS}.{name}" for name in names), "--json", *flags, **options)
    assert "Traceback" not in result.output
    return result, list(json.loads(result.stdout).values())


def test_facts_before_and_after_an_install(lab):
    names = "cilium.CiliumCliVersion", "cilium.CiliumRelease"
    _, (cli, release) = read_facts(lab, *names, cli=False)
    assert (cli["cp1"], release["cp1"]["status"]) == (None, "absent")

    run_expecting_success(lab, {"cilium_extra_values": {"azure": {"clientSecret": "hunter2"}}})
    result, (cli, release) = read_facts(lab, *names, flags=["-vvv"])
    assert cli["cp1"] == CLI_VERSION
    assert {"status": "deployed", "revision": 1, "version": DEFAULT_VERSION}.items() <= release["cp1"].items()
    assert release["cp1"]["values"]["cluster"] == {"name": "kubernetes"}
    assert not any(secret in repr(result) for secret in ("hunter2", "LS0t", "client-key"))


@pytest.mark.upstream
def test_the_cli_version_does_not_wait_for_a_network_that_never_answers(lab):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        data = {"_env": {"HTTPS_PROXY": f"http://127.0.0.1:{silent.getsockname()[1]}"}}
        _, [found] = read_facts(lab, "cilium.CiliumCliVersion", data=data, timeout=30)
    assert found == {"cp1": CLI_VERSION}


def test_a_release_that_cannot_be_read_is_not_absent(lab):
    result = lab.run("fact", f"{FACTS}.cilium.CiliumRelease", data={"cilium_kubeconfig": "/missing"})
    assert result.code == 1
    assert "/missing does not exist" in result.output
    assert "absent" not in result.output


def test_kernel_version_is_parsed_from_each_format(lab):
    spellings = {
        "6.1.0-18-amd64": [6, 1, 0],
        "4.18.0-553.el8_10.x86_64": [4, 18, 0],
        "6.6.31+rpt-rpi-v8": [6, 6, 31],
        "5.15.153.1-microsoft-standard-WSL2": [5, 15, 153],
        "6.12-rc3": [6, 12, 0],
    }
    hosts = [lab.host(f"host{at}", kernel=kernel) for at, kernel in enumerate(spellings)]
    _, [found] = read_facts(lab, "node.KernelVersion", hosts=hosts)
    assert [found[host.name] for host in hosts] == list(spellings.values())


@pytest.mark.parametrize(("machine", "asset"), [("x86_64", "amd64"), ("aarch64", "arm64")])
def test_the_cli_is_downloaded_with_retries_and_then_left_alone(lab, machine, asset):
    host, deploy = lab.host("cp1", machine=machine, cluster=None), write_script(lab, "cilium.cli()")
    lab.mirror.fail_next(2)
    # Without -y, pyinfra runs the operation once for the plan and once to execute it.
    output = run_expecting_success(lab, {"download_delay": 0}, "--diff", deploy=deploy, cli=False, stdin="\n")
    assert output.count(f"CLI {CLI_VERSION}") == 1
    assert [path.endswith(f"v{CLI_VERSION}/cilium-linux-{asset}.tar.gz") for path in lab.mirror.requests] == [
        True
    ] * 3
    assert (host.bin / "cilium").stat().st_mode & 0o777 == 0o755
    assert_no_changes(lab, deploy=deploy, cli=False)


def test_the_pinned_digest_beats_a_published_one_and_another_version_is_rejected(lab):
    deploy, unpinned = write_script(lab, "cilium.cli()"), {"cilium_cli_sha256": UNSET}
    pinned_digest = get_pinned_digest("cli/amd64", CLI_VERSION)
    assert f"expected {pinned_digest}" in run_expecting_failure(lab, unpinned, deploy=deploy, cli=False)

    lab.mirror.add(
        "/other/v0.99.0/cilium-linux-amd64.tar.gz.sha256sum",
        f"{lab.mirror.cli_sha256}  cilium-linux-amd64.tar.gz\n".encode(),
    )
    url = lab.mirror.add("/other/v0.99.0/cilium-linux-amd64.tar.gz", lab.mirror.cli_archive)
    other = unpinned | {"cilium_cli_version": "0.99.0", "cilium_cli_url": url.partition("/v0.99.0")[0]}
    assert "it is not cilium_cli_version 0.99.0" in run_expecting_failure(
        lab, other, deploy=deploy, cli=False
    )
    assert not list(lab.host().bin.iterdir())


def test_the_operations_compose_and_three_hosts_install_once(lab):
    deploy = write_script(
        lab,
        "cilium.cli()",
        "cilium.release(debug=True)",
        "cilium.ready()",
        "kubernetes.wait(workloads=['Deployment/cilium-operator'])",
    )
    run_expecting_success(lab, deploy=deploy, hosts=3, cli=False)
    assert (get_agent_config_values(lab, "debug"), len(lab.cluster.revisions())) == ({"true"}, 1)
    assert_no_changes(lab, deploy=deploy)
    missing = write_script(lab, "kubernetes.wait(workloads=['daemonset/nope'], timeout=1)")
    assert "DaemonSet/kube-system/nope does not exist" in run_expecting_failure(lab, deploy=missing)


def test_sets_of_objects_prune_only_their_own(lab):
    def sets(a, b, loose=(), second="b"):
        return write_script(
            lab,
            f"kubernetes.resources(manifests={a!r}, owner='a')",
            f"kubernetes.resources(manifests={b!r}, owner={second!r})",
            f"kubernetes.resources(manifests={list(loose)!r})",
        )

    def names():
        return {item["metadata"]["name"] for item in lab.cluster.items(MAPS)} - {"kube-root-ca.crt"}

    one, two, three, four = (
        build_config_map(name, key="$(true) {{ x }}") for name in ("one", "two", "three", "four")
    )
    run_expecting_success(lab, deploy=sets([one, two], [three], [four]))
    assert lab.cluster.get(f"{MAPS}/one")["data"] == one["data"]
    assert "would prune each other" in assert_rejected(lab, deploy=sets([one], [three], second="a"))
    assert "[foreign-object]" in assert_rejected(lab, deploy=sets([one, two], [three, one]))

    assert "- ConfigMap/default/two" in run_dry(lab, deploy=sets([one], [three]))
    run_expecting_success(lab, deploy=sets([one], [three]))
    assert names() == {"one", "three", "four"}
    run_expecting_success(lab, deploy=sets([], [three]))
    assert names() == {"three", "four"}
