"""Istio's settings, steps and checks, without a cluster."""

import subprocess
import sys

import pytest

from lab.tools import CHECKOUT
from pyinfra_cilium.ansible import load_vars
from pyinfra_cilium.core.findings import PreflightError
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.istio import checks
from pyinfra_cilium.istio.components import BASE, CNI, COMPONENTS, GATEWAY, ISTIOD, ZTUNNEL
from pyinfra_cilium.istio.mesh import Installed, build_desired_mesh, plan_steps
from pyinfra_cilium.istio.settings import IstioSettings, load_istio
from tools.settings_page import section


def build_settings(**data):
    settings, findings = load_istio({"cp1": {f"istio_{name}": value for name, value in data.items()}}, {})
    assert findings == []
    return settings


def build_installed(version="1.29.2", **data):
    """The releases that a run with these settings leaves."""
    found = {}
    for component, values in build_desired_mesh(build_settings(**data), {}).values.items():
        note = record.ReleaseMetadata(revision=1, sent=record.compute_values_digest(values))
        release = Release(
            component.release, "", 1, "deployed", version, values, labels=record.encode_labels(note)
        )
        found[component] = Installed(release, release, {})
    return found


def plan_changes(before, **data):
    settings = build_settings(**data)
    mesh = build_desired_mesh(settings, before)
    steps, _ = plan_steps(mesh, before, frozenset())
    findings = [*checks.check_settings(settings, mesh), *checks.check_changes(settings, mesh, before, steps)]
    return [step.component for step in steps], {finding.id for finding in findings}


def test_each_chart_gets_the_profile_the_namespace_and_its_own_values():
    values = {"global": {"hub": "mirror"}, "cni": {"global": {"hub": "other"}}}
    mesh = build_desired_mesh(
        build_settings(profile="Ambient", gateway="yes", namespace="mesh", values=values), {}
    )
    assert list(mesh.values) == list(COMPONENTS)
    assert mesh.values[GATEWAY] == {"global": {"istioNamespace": "mesh", "hub": "mirror"}}
    assert mesh.values[CNI] == {"profile": "ambient", "global": {"istioNamespace": "mesh", "hub": "other"}}
    assert build_desired_mesh(build_settings(cni=True), {}).values == {
        BASE: {},
        ISTIOD: {"cni": {"enabled": True}},
        CNI: {},
    }


@pytest.mark.parametrize(
    ("before", "data", "steps", "ids"),
    [
        ({"profile": "ambient", "gateway": True}, {}, [], set()),
        ({"cni": True}, {"version": "v1.30.3"}, [BASE, ISTIOD, CNI], set()),
        ({}, {"version": "1.31.0"}, [BASE, ISTIOD], {"upgrade-path"}),
        ({"profile": "ambient"}, {"version": "1.28.6"}, [ZTUNNEL, CNI, ISTIOD, BASE], {"istio-downgrade"}),
        ({"cni": True}, {"profile": "ambient"}, [ISTIOD, CNI, ZTUNNEL], set()),
        ({"cni": True}, {"cni": False}, [ISTIOD], {"istio-mode-change"}),
        ({"values": {"base": {"a": 1}}}, {}, [BASE], {"forgotten-data"}),
        ({"values": {"base": {"a": 1}}}, {"values": {}}, [BASE], set()),
        ({}, {"values": {"gateway": {"a": 1}}}, [], {"unused-setting"}),
        ({"profile": "ambient"}, {"cni": False}, [], {"conflict"}),
        ({"cni": True}, {"values": {"cni": {"global": {"platform": "k3s"}}}}, [CNI], {"istio-platform"}),
    ],
)
def test_plan_has_expected_steps_and_findings(before, data, steps, ids):
    assert plan_changes(build_installed(**before), **data) == (steps, ids)


def test_a_version_from_before_the_charts_held_the_crds_is_refused():
    assert plan_changes({}, version="1.1.7")[1] == {"setting"}


@pytest.mark.parametrize(
    ("data", "config", "advice"),
    [
        ({}, {"cni-exclusive": "true", "enable-bpf-masquerade": "true"}, None),
        ({"cni": True}, {"cni-exclusive": "true"}, "cilium_cni_exclusive=False"),
        ({}, {"kube-proxy-replacement": "true"}, "amespace"),
        ({}, {"bpf-lb-sock": "true", "bpf-lb-sock-hostns-only": "true"}, None),
        ({"profile": "ambient"}, {"enable-bpf-masquerade": "true"}, "cilium_enable_bpf_masquerade=False"),
        ({"present": False}, {"kube-proxy-replacement": "true"}, None),
    ],
)
def test_cilium_is_checked_for_what_the_profile_needs(data, config, advice):
    findings = list(checks.check_cilium(build_desired_mesh(build_settings(**data), {}), config))
    assert [advice in finding.message for finding in findings] == ([True] if advice else [])


def test_kubernetes_must_be_new_enough():
    assert list(checks.check_kubernetes("1.30.3", "v1.31.5-eks-113cf36"))
    assert not list(checks.check_kubernetes("1.30.3", "v1.32.0+k3s1"))
    assert not list(checks.check_kubernetes("1.29.2", "v1.31.5"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"istio_version": 1.3}, "write all three parts"),
        ({"istio_profile": "demo"}, "must be default or ambient"),
        ({"istio_namespace": "a b"}, "lower-case letters"),
        ({"istio_values": {"pilot": {}}}, "has the key pilot"),
        ({"istio_values": {"istiod": "x"}}, "a map of Helm values under istiod"),
        ({"istio_verison": "1.30.3"}, "write istio_version"),
    ],
)
def test_a_bad_setting_is_named(data, message):
    assert message in str(*load_istio({"cp1": data}, {})[1])


def test_an_unknown_keyword_is_refused():
    with pytest.raises(PreflightError, match="did you mean profile"):
        load_istio({"cp1": {}}, {"profil": "ambient"})


def test_ansible_variables_pass_through(tmp_path):
    (tmp_path / "all.yml").write_text(
        "istio_version: 1.30.3\nistio_download_url: https://example.com/{{ istio_version }}.tgz\n"
        "istio_work_dir: '{{ undefined }}'\nistio_namespace: '{{ missing }}'\n"
    )
    settings, findings = load_istio({"cp1": load_vars(tmp_path / "all.yml")}, {})
    assert settings.download_url == "https://example.com/1.30.3.tgz"
    assert ["missing" in finding.message for finding in findings if finding.level != "notice"] == [True]


def test_the_page_lists_the_settings():
    assert section(IstioSettings, {}) in (CHECKOUT / "docs/istio.md").read_text()


def test_the_cilium_deploys_do_not_import_istio():
    imports = "; ".join(f"import pyinfra_cilium.deploys.{name}" for name in ("cilium", "status", "uninstall"))
    code = f"import sys; {imports}; sys.exit('pyinfra_cilium.istio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("kubernetes", "expected_minor"), [("v1.32.4+k3s1", "1.31"), ("v1.31.0", "1.29")])
def test_first_install_gets_the_newest_istio_that_supports_the_cluster(kubernetes, expected_minor):
    version = build_desired_mesh(build_settings(), {}, kubernetes).version
    assert version.startswith(f"{expected_minor}.")
    assert list(checks.check_kubernetes(version, kubernetes)) == []
