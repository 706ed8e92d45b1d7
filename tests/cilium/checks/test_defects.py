"""Known defects, the version of a first install, and the upgrade path around fatal defects."""

import random
from dataclasses import replace

import pytest
from packaging.version import Version

from pyinfra_cilium.cilium.checks import defects
from pyinfra_cilium.cilium.checks.nodes import RHEL_BUILDS
from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.planner.upgrade_path import plan_cilium_path
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION, KNOWN_VERSIONS, MINORS
from pyinfra_cilium.host.state import HostState
from pyinfra_cilium.kube.objects import Node, Ref
from tests.cilium.checks.support import (
    CLUSTER,
    build_desired,
    cluster,
    daemon_set,
    get_single_error,
    nodes,
    noted,
    refused,
    run,
    running,
)

REPLACEMENT = {"kubeProxyReplacement": True}
REPLACEMENT_DATA = {"cilium_kube_proxy_replacement": True}
KERNEL_7_2 = cluster(nodes=nodes(kernel="7.2.5"))
NO_BTF = cluster(hosts=[HostState("pi", has_btf=False)], daemon_sets=[])
SERVICE_RULE = {"toServices": [{"k8sService": {"serviceName": "db"}}], "toPorts": [{"ports": []}]}


def build_cluster(kind, api_version, metadata=None, **fields):
    obj = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "one", **(metadata or {})}, **fields}
    return cluster(objects={Ref.of(obj): obj})


def build_policy_cluster(*rules):
    return build_cluster("CiliumNetworkPolicy", "cilium.io/v2", specs=[{"egress": list(rules)}])


def run_checks(data, observed=CLUSTER):
    desired, findings = build_desired(data, observed)
    return findings + run_preflight_checks(desired, observed)


def get_path(start, data, observed):
    return plan_cilium_path(start, build_desired(data, observed)[0], observed)


@pytest.mark.parametrize("version", ["1.16.19", "1.17.18", "1.18.13", "1.19.5", "1.20.1"])
def test_kernel_7_2_is_rejected_before_the_fix(version):
    problem = get_single_error(run(observed=KERNEL_7_2, version=version))
    assert problem.startswith("[kernel] node0 runs 7.2.5")
    assert problem.endswith("fixed in 1.18.14, 1.19.8, 1.20.2")


@pytest.mark.parametrize("version", ["1.18.14", "1.19.8", "1.20.2"])
def test_kernel_7_2_is_accepted_from_the_fix(version):
    assert refused(run(observed=KERNEL_7_2, version=version)) == []


def test_windows_kernel_version_is_not_compared_with_linux():
    windows = Node("win", "10.0.20348.2966", labels={"kubernetes.io/os": "windows"})
    assert refused(run(observed=cluster(nodes=[*nodes(), windows]), version="1.19.5")) == []


@pytest.mark.parametrize(
    ("version", "values", "has_btf", "expected_count"),
    [
        ("1.20.2", REPLACEMENT, False, 1),
        ("1.19.8", {"socketLB.enabled": True}, False, 1),
        ("1.20.1", REPLACEMENT, False, 0),
        ("1.18.18", REPLACEMENT, False, 0),
        ("1.20.2", {}, False, 0),
        ("1.20.2", REPLACEMENT, None, 0),
        ("1.20.2", REPLACEMENT, True, 0),
    ],
)
def test_socket_load_balancer_is_rejected_only_without_btf(version, values, has_btf, expected_count):
    problems = refused(run(values, cluster(hosts=[HostState("pi", has_btf=has_btf)]), version))
    assert [problem[:34] for problem in problems] == ["[kernel] pi: the kernel has no BTF"] * expected_count


@pytest.mark.parametrize(
    ("start", "ready", "expected_count"), [("1.20.2", 3, 0), ("1.20.2", 0, 1), ("1.20.1", 3, 1)]
)
def test_fatal_defect_blocks_unless_ready_agents_already_have_it(start, ready, expected_count):
    observed = running(REPLACEMENT, NO_BTF, start, ready)
    assert len(refused(run(REPLACEMENT, observed, "1.20.6"))) == expected_count


@pytest.mark.parametrize(
    ("affected", "fixed", "text", "data", "observed"),
    [
        ("1.19.10", "1.19.11", "CiliumNetworkPolicy/one: a rule", {}, build_policy_cluster(SERVICE_RULE)),
        ("1.20.0", "1.20.1", "livelock", {}, CLUSTER),
        ("1.20.3", "1.20.4", "BackendTLSPolicy causes", {"cilium_gateway_api_enabled": True}, CLUSTER),
        ("1.19.6", "1.19.7", "externalTrafficPolicy", {}, CLUSTER),
        ("1.19.4", "1.19.5", "SSH", {}, cluster(daemon_sets=[daemon_set("svclb-web")])),
        (
            "1.19.4",
            "1.19.5",
            "SSH",
            {},
            build_cluster(
                "Service",
                "v1",
                {"namespace": "a"},
                status={"loadBalancer": {"ingress": [{"ip": "192.0.2.2"}]}},
            ),
        ),
        (
            "1.19.6",
            "1.19.7",
            "shared Service IPs",
            {},
            build_cluster("Service", "v1", {"annotations": {"lbipam.cilium.io/sharing-key": "a"}}),
        ),
    ],
)
def test_defect_is_reported_until_its_fixed_version(affected, fixed, text, data, observed):
    assert text in noted(run_checks(data | {"cilium_version": affected}, observed))
    assert text not in noted(run_checks(data | {"cilium_version": fixed}, observed))


@pytest.mark.parametrize(
    ("version", "text", "values", "observed"),
    [
        ("1.19.10", "toServices", {}, build_policy_cluster({"toServices": [{}]}, {"toPorts": [{}]})),
        ("1.20.0", "livelock", {"envoy": {"xdsMode": "split"}}, CLUSTER),
        ("1.20.0", "livelock", {}, running()),
        ("1.20.3", "BackendTLSPolicy", {}, CLUSTER),
        ("1.19.4", "SSH", {}, CLUSTER),
        ("1.19.6", "externalTrafficPolicy", REPLACEMENT, CLUSTER),
    ],
)
def test_defect_is_not_reported_when_its_condition_is_false(version, text, values, observed):
    assert text not in noted(run_checks({"cilium_version": version, "cilium_extra_values": values}, observed))


def test_newer_patch_is_suggested_unless_it_has_a_fatal_defect():
    data = REPLACEMENT_DATA | {"cilium_version": "1.20.1"}
    assert f"has a newer patch, {MINORS[1, 20].patch}" in noted(run_checks(data))
    assert "newer patch" not in noted(run_checks(data, NO_BTF))


def test_tables_name_only_known_versions():
    bounds = {bound for defect in defects.DEFECTS for pair in defect.ranges.items() for bound in pair}
    assert bounds - {None} <= set(KNOWN_VERSIONS)
    assert {row.rhel for row in MINORS.values()} <= RHEL_BUILDS.keys()


@pytest.mark.parametrize(
    ("observed", "data", "expected_minor"),
    [
        (cluster(kubernetes="v1.99.0"), {}, max(MINORS)),
        (cluster(kubernetes="v1.32.5-eks-113cf36"), {}, (1, 19)),
        (cluster(kubernetes="v1.30.2+k3s1"), {}, (1, 18)),
        (cluster(kubernetes="v1.25.0"), {}, (1, 16)),
        (cluster(kubernetes="v1.29.0"), {"cilium_min_version_required": "1.18"}, (1, 18)),
        (replace(KERNEL_7_2, kubernetes="v1.29.0"), {}, (1, 18)),
        (cluster(nodes=nodes(kernel="5.4.0-216-generic")), {}, (1, 17)),
        (NO_BTF, REPLACEMENT_DATA, (1, 18)),
    ],
)
def test_first_install_gets_the_newest_supported_minor(observed, data, expected_minor):
    assert build_desired(data, observed)[0].version == MINORS[expected_minor].patch
    assert refused(run_checks(data, observed)) == []


def test_first_install_names_the_reason_for_an_older_minor():
    assert f"instead of {DEFAULT_VERSION}: pi: the kernel has no BTF" in noted(
        run_checks(REPLACEMENT_DATA, NO_BTF)
    )
    assert "it needs Kubernetes" in noted(run_checks({}, cluster(kubernetes="v1.31.0")))


def test_archive_directory_selects_the_version_of_a_first_install_only(tmp_path):
    for version in ("1.19.9", "1.19.10", "1.20.4", "1.21.0-pre.1"):
        (tmp_path / f"cilium-{version}.tgz").touch()
    clusters = CLUSTER, cluster(kubernetes="v1.32.0"), running(version="1.18.2")
    selected = [build_desired({"cilium_chart": tmp_path}, observed)[0].version for observed in clusters]
    assert selected == ["1.20.4", "1.19.10", "1.18.2"]


def test_archive_url_conflicts_with_another_version():
    data = {"cilium_chart": "https://example.com/cilium-1.20.5.tgz", "cilium_version": "1.20.6"}
    assert get_single_error(run_checks(data)).startswith("[conflict] cilium_chart is version 1.20.5")


def test_upgrade_path_uses_the_newest_patch_without_a_fatal_defect():
    data = REPLACEMENT_DATA | {"cilium_version": "1.20.1"}
    first, second = MINORS[1, 18].patch, MINORS[1, 19].patch
    assert get_path("1.18.2", data, CLUSTER)[0] == [first, second, "1.20.1"]
    path, findings = get_path("1.18.2", data, NO_BTF)
    assert path == [first, "1.19.7", "1.20.1"]
    assert "intermediate version 1.19.7: a network policy" in noted(findings)


def test_upgrade_path_is_rejected_when_a_minor_has_no_usable_patch():
    assert "[upgrade-path]" in get_single_error(
        get_path("1.16.19", {"cilium_version": "1.18.18"}, KERNEL_7_2)[1]
    )
    newest = max(MINORS)[1]
    assert get_path(DEFAULT_VERSION, {"cilium_version": f"1.{newest + 1}.0"}, CLUSTER)[1] == []
    too_far = get_path(DEFAULT_VERSION, {"cilium_version": f"1.{newest + 2}.0"}, CLUSTER)
    assert "[upgrade-path]" in get_single_error(too_far[1])


def test_no_intermediate_version_has_a_fatal_defect():
    rng, checked_count = random.Random(20), 0
    for _ in range(40):
        start, target = sorted(rng.sample(KNOWN_VERSIONS, 2), key=Version)
        observed = replace(rng.choice([CLUSTER, KERNEL_7_2]), hosts=NO_BTF.hosts)
        desired, _ = build_desired(REPLACEMENT_DATA | {"cilium_version": target}, observed)
        for version in plan_cilium_path(start, desired, observed)[0][:-1]:
            assert refused(defects.check(replace(desired, version=version), observed)) == []
            checked_count += 1
    assert checked_count > 20


@pytest.mark.parametrize(
    ("start", "target", "is_expected"),
    [
        ("1.19.10", "1.19.11", True),
        ("1.19.5", "1.20.6", True),
        ("1.20.4", "1.20.5", True),
        ("1.19.9", "1.19.10", False),
        ("1.19.11", "1.20.6", False),
    ],
)
def test_backported_upgrade_note_is_shown_when_the_upgrade_brings_the_fix(start, target, is_expected):
    observed = running(observed=build_policy_cluster(SERVICE_RULE), version=start)
    assert ("now denies its traffic" in noted(run(observed=observed, version=target))) == is_expected


def test_stored_node_config_version_is_accepted_from_1_20_2():
    metadata, status = {"name": "ciliumnodeconfigs.cilium.io"}, {"storedVersions": ["v2alpha1"]}
    crd_cluster = build_cluster(
        "CustomResourceDefinition", "apiextensions.k8s.io/v1", metadata, status=status
    )
    observed = running(observed=crd_cluster)
    assert "[stored-version]" in get_single_error(run(observed=observed, version="1.20.1"))
    assert refused(run(observed=observed, version="1.20.2")) == []


def test_unknown_hubble_metric_is_a_notice_from_1_18_2():
    values = {"hubble.metrics.enabled": ["drop", "verdicts"]}
    assert "[hubble-metric]" in get_single_error(run(values, version="1.18.1"))
    findings = run(values, version="1.18.2")
    assert (refused(findings), "the agent skips it" in noted(findings)) == ([], True)


@pytest.mark.parametrize("version", ["1.20.99", "1.99.0"])
def test_misspelt_key_is_rejected_in_a_version_newer_than_the_data(version):
    for key in ("hubble.relay.enbled", "hubble.relay.enabeld", "kubeProxyReplacment"):
        assert "[unknown-value]" in get_single_error(run({key: True}, version=version))
    assert refused(run({"kubeProxyReplacementMode": "x", "aNewFeature": True}, version=version)) == []
