"""Helm keys against the target chart."""

import json
import random
import re
import tarfile
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from pyinfra_cilium.cilium import checks
from pyinfra_cilium.cilium.chart import chart_of, get_agent_option
from pyinfra_cilium.cilium.checks import helm_keys
from pyinfra_cilium.cilium.checks.choices import CHOICES
from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.checks.preflight import run_preflight_checks
from pyinfra_cilium.cilium.checks.removed import LONG_GONE, REPLACED
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.versions import MINORS
from tests.cilium.checks.support import (
    CLUSTER,
    build_desired,
    cluster,
    get_single_error,
    nodes,
    noted,
    refused,
    run,
    running,
    tree,
    upstream,
)
from tools import chart_table

PATCHES = [row.patch for row in MINORS.values()]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"loadbalancer": {"mode": "dsr"}},
            'cilium_extra_values.loadbalancer: the chart reads "loadBalancer"',
        ),
        ({"mtu": 1400}, 'the chart reads "MTU"'),
        ({"hubble": {"relay": {"enable": True}}}, 'hubble.relay.enable: the chart reads "enabled"'),
        ({"ipam": {"mdoe": "kubernetes"}}, 'the chart reads "mode"'),
        ({"kubeProxyReplacment": True}, 'the chart reads "kubeProxyReplacement"'),
        ({"kube_proxy_replacement": True}, 'the chart reads "kubeProxyReplacement"'),
        ({"enable-bpf-masquerade": True}, 'the chart reads "bpf.masquerade"'),
        ({"routing-mode": "native"}, "so the cluster tunnels, and correcting it changes the datapath"),
        ({"hubble.Relay.enabled": True}, "write {hubble: {relay: {enabled: ...}}}"),
        ({"hubble": {"ui.enabled": True}}, "write {ui: {enabled: ...}}"),
    ],
)
def test_a_key_that_the_chart_would_ignore_is_refused_with_its_spelling(values, message):
    problem = get_single_error(run(cilium_extra_values=values))
    assert problem.startswith("[unknown-value] cilium_extra_values.")
    assert message in problem


def test_a_finding_names_the_values_file(tmp_path):
    (file := tmp_path / "values.yaml").write_text("cgroup: {automount: {enabled: false}}")
    assert f"{file}: cgroup.automount:" in get_single_error(run(cilium_values_files=[str(file)]))


@pytest.mark.parametrize(
    ("values", "version", "note"),
    [
        ({"ourTeam": "network"}, "1.19.5", "chart 1.19.5 does not read it"),
        (
            {"ingressController.loadBalancerClass": "x"},
            "1.19.5",
            '"ingressController.service.loadBalancerClass"',
        ),
        ({"standaloneDnsProxy.enabled": False}, "1.17.17", "the chart reads it from 1.19.0"),
        ({"ipv5": {"enabled": True}, "enableIPv7Masquerade": True}, "1.21.0", "no chart that we know"),
    ],
)
def test_other_unknown_keys_are_a_notice(values, version, note):
    findings = run(values, version=version)
    assert not refused(findings)
    assert note in noted(findings)


@pytest.mark.parametrize("version", PATCHES)
def test_free_form_maps_and_keys_that_only_templates_know_pass_in_silence(version):
    values = {
        "podAnnotations": {"example.com/Enabled": "x"},
        "nodeSelector": {"kubernetes.io/arch": "arm64"},
        "operator.affinity.podAntiAffinity.preferredDuringSchedulingIgnoredDuringExecution": [],
        "operator.resources.limits.memory": "1Gi",
        "updateStrategy.rollingUpdate.maxSurge": 0,
        "ipam.operator.autoCreateCiliumPodIPPools.default.ipv4.maskSize": 27,
        "ipMasqAgent.config.masqLinkLocal": True,
        "loadBalancer": {"mode": "snat", "algorithm": "maglev"},
        "socketLB.hostNamespaceOnly": True,
        "devices": ["eth0"],
        "policyAuditMode": True,
        "hubble.eventBufferCapacity": "8191",
        "hubble.relay": None,
    }
    arm = cluster(nodes=nodes(labels={"kubernetes.io/arch": "arm64"}))
    assert [finding for finding in run(values, arm, version) if finding.id != "untested"] == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hostFirewall.enabled": "false"}, "true or false, without quotes: any string counts as true"),
        ({"operator.replicas": "2"}, "a whole number, without quotes"),
        ({"operator.replicas": True}, "a whole number"),
        ({"upgradeCompatibility": 1.2}, "a string; put it in quotes"),
        ({"hubble": True}, "a map"),
        ({"hubble.metrics.enabled": {"dns": None, "drop": None}}, "write [a, b]"),
        ({"hubble.metrics.enabled": "{dns,drop}"}, "write [a, b]"),
        ({"extraConfig": {"enable-pmtu-discovery": True}}, "put it in quotes"),
    ],
)
def test_a_wrong_type_is_refused(values, message):
    problem = get_single_error(run(values))
    assert problem.startswith("[value-type]")
    assert problem.endswith(message)


def test_no_finding_shows_a_value():
    findings = run({"tls.ca.key": ["hunter2"], "tls.ca.Cert": "hunter2", "tls.ours": "hunter2"})
    assert len(findings) == 3
    assert "hunter2" not in str(findings)


@pytest.mark.parametrize(
    ("values", "version", "advice"),
    [
        ({"bgp.enabled": True}, "1.16.4", "use bgpControlPlane.enabled"),
        ({"bgp.enabled": True}, "1.19.5", "removed after chart 1.16.19; use bgpControlPlane.enabled"),
        ({"tunnel": "disabled"}, "1.19.5", "use routingMode"),
        ({"nodePort.enabled": True}, "1.19.5", "use kubeProxyReplacement"),
        ({"encryption.strictMode.enabled": True}, "1.20.0", "use encryption.strictMode.egress.enabled"),
        ({"ipam.operator.clusterPoolIPv4PodCIDR": "10.1.0.0/16"}, "1.18.11", "clusterPoolIPv4PodCIDRList"),
        ({"svcSourceRangeCheck": False}, "1.19.5", "delete it"),
        ({"enableCiliumEndpointSlice": True, "ciliumEndpointSlice.enabled": True}, "1.18.11", "use cilium"),
    ],
)
def test_a_removed_key_is_refused_with_its_replacement(values, version, advice):
    problem = get_single_error(run(values, version=version))
    assert problem.startswith("[removed-value]")
    assert advice in problem


@pytest.mark.parametrize(
    "values",
    [
        {"nodePort.enabled": False},
        {"nodePort.enabled": True, "hostPort.enabled": True, "kubeProxyReplacement": True},
        {"bgp.enabled": False},
        {"enableRuntimeDeviceDetection": True},
        {"sessionAffinity": True},
    ],
)
def test_a_removed_key_that_loses_nothing_is_a_notice(values):
    findings = run(values)
    assert not refused(findings)
    assert "not needed; delete it" in noted(findings)


def test_keys_are_judged_against_the_target_and_not_the_running_version():
    values = {"nodePort.enabled": True}
    observed = running(values, version="1.18.11")
    assert not refused(run(values, observed, "1.18.11"))
    assert "[removed-value]" in get_single_error(run(values, observed, "1.19.5"))


@pytest.mark.parametrize("name", ["kubeProxyReplacement", "hubble.enabled", "hubble"])
def test_a_helm_key_among_the_agent_options_is_refused(name):
    assert f"put {name} in cilium_extra_values" in get_single_error(
        run(cilium_config_extra_vars={name: "true"})
    )


def test_agent_options_pass_even_where_a_helm_key_has_the_name():
    options = {"debug": "true", "MTU": "1400", "devices": "eth0", "some-new-option": "1"}
    found = {(finding.id, finding.level) for finding in run(cilium_config_extra_vars=options)}
    assert found == {("agent-option", "notice")}


def test_effective_takes_arguments_then_config_then_values_then_defaults():
    def routing(values):
        return Config(Desired(build_desired({})[0].settings, "1.19.5", values)).get("routingMode")

    config = {"routingMode": "tunnel", "extraConfig": {"routing-mode": "native"}}
    assert routing({}) == routing({"routingMode": ""}) == "tunnel"
    assert (
        routing({"routingMode": "native"})
        == routing({"eni": {"enabled": True}})
        == routing(config)
        == "native"
    )
    assert routing(config | {"extraArgs": ["--debug", "--routing-mode", "tunnel"]}) == "tunnel"
    for version, default in ("1.18.11", True), ("1.19.5", False):
        assert Config(build_desired({"cilium_version": version})[0]).get("authentication.enabled") is default


def test_every_key_that_the_checks_name_is_in_some_chart():
    known = {path for version in PATCHES for path in chart_of(version).keys}
    named = {*chart_table.HELM_KEYS.values(), *CHOICES, *REPLACED, *REPLACED.values()}
    named |= {path for text in LONG_GONE.values() for path in text.split(" and ") if path}
    for file in Path(checks.__file__).parent.glob("*.py"):
        for arguments in re.findall(r"\b(?:c|config)\.(?:on|text|number)\((\"[^()]*)\)", file.read_text()):
            named |= set(re.findall(r'(?<!f)"([\w.]+)"', arguments))
    assert len(named) > 70
    assert named <= known


def test_values_of_any_shape_give_findings_and_never_an_exception():
    draw, settings = random.Random(1), build_desired({})[0].settings
    junk = [None, True, False, 0, -1, 1.5, 10**30, "", "x", "²", "10.0.0.0/8", "::/0", [], [None], {}, {1: 2}]
    paths = [
        *(path for path in chart_of("1.19.5").keys if get_agent_option(path)),
        *CHOICES,
        *LONG_GONE,
        "extraArgs",
        "extraConfig",
        "k8sServiceHost",
        "ipam",
        "hubble",
    ]
    refusals = 0
    for _ in range(400):
        values = tree({path: draw.choice(junk) for path in draw.sample(paths, 5)})
        refusals += bool(
            refused(run_preflight_checks(Desired(settings, draw.choice(PATCHES), values), CLUSTER))
        )
    assert refusals > 300


def chart_files(version):
    with tarfile.open(upstream("CILIUM_CHARTS") / f"cilium-{version}.tgz") as tar:
        return {member.name: tar.extractfile(member).read().decode() for member in tar if member.isfile()}


@pytest.mark.parametrize("version", PATCHES)
def test_the_real_charts_defaults_pass_as_a_values_file(version, tmp_path):
    (file := tmp_path / "values.yaml").write_text(chart_files(version)["cilium/values.yaml"])
    findings = run(version=version, cilium_values_files=[str(file)])
    assert {finding.id for finding in findings} <= {"untested", "address-overlap"}
    assert not refused(findings)


@pytest.mark.parametrize(("old", "new"), list(pairwise(PATCHES)))
def test_an_older_charts_defaults_lose_no_key_that_matters(old, new):
    values = yaml.load(chart_files(old)["cilium/values.yaml"], yaml.CSafeLoader)
    problems = refused(run(version=new, cilium_extra_values=values))
    # Chart 1.18 fails on this key, even at its old default.
    expected = "[value-type]", "sliceMode", "[image-version]"
    assert [problem for problem in problems if not any(sign in problem for sign in expected)] == []
    assert f"image.digest names the image of Cilium {old}" in str(problems)


@pytest.mark.parametrize("version", PATCHES)
def test_every_key_that_a_real_template_names_is_known(version):
    templates = [
        text
        for name, text in chart_files(version).items()
        if re.search(r"/templates/.*(?<!validate)\.yaml", name)
    ]
    actions = " ".join(re.findall(r"\{\{-? *(?!/\*|fail)[^\"]*?\}\}", "\n".join(templates)))
    paths = set(re.findall(r"\.Values\.([\w.]*\w)", actions))
    desired = Desired(build_desired({})[0].settings, version, {})
    assert len(paths) > 500
    for path in paths - LONG_GONE.keys():
        desired.values.clear()
        desired.values.update(tree({path: None}))
        assert not list(helm_keys.check(desired, CLUSTER)), path


def test_the_committed_table_is_what_the_tool_makes_of_the_real_charts():
    for version in PATCHES:
        keys, _ = chart_table.read_chart(upstream("CILIUM_CHARTS") / f"cilium-{version}.tgz")
        assert json.dumps(keys, sort_keys=True) == json.dumps(
            {path: key[:2] for path, key in chart_of(version).keys.items()}, sort_keys=True
        )


def test_the_tool_follows_scopes_variables_and_look_ups():
    template = """
        {{- /* .Values.commented */ -}}
        {{- $lb := (coalesce .Values.lb .Values.old) }}{{ if hasKey $lb "mode" }}{{ $lb.size }}{{ end }}
        {{- with .Values.labels }}{{ toYaml . }}{{ $.Values.root }}{{ end }}
        {{- $cert := genCert .Values.name }}{{ $cert.Key }}{{ fail "set .Values.quoted" }}
        {{- range .Values.mounts }}{{ .path }}{{ end }}{{ dig "a" "b" "" .Values.deep }}
    """
    reads = set(chart_table.template_reads(template))
    assert {path for path, whole in reads if whole} == {"labels", "mounts"}
    assert {path for path, _ in reads} == {
        *("lb", "old", "lb.mode", "lb.size", "labels", "root", "name", "mounts", "deep", "deep.a.b")
    }
