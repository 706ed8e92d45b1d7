"""kubespray's endpoint variables, offline variables and image tags, for 2.32 and 2.33."""

from dataclasses import replace

import pytest

from pyinfra_cilium.cilium.checks.takeover import check_lost_values
from pyinfra_cilium.core.nested_dict import get_nested
from tests.cilium.checks.support import (
    CLUSTER,
    build_desired,
    cluster,
    get_single_error,
    refused,
    run,
    running,
)
from tests.cilium.settings.support import load, only_finding
from tests.cilium.values.support import KUBEADM, NO_PROXY, endpoint, installed, values

PROFILE = {"cilium_profile": "kubespray"}
EXTERNAL = {"kube_apiserver_endpoint": "https://192.0.2.100:8443"}
INTERNAL = {"kube_apiserver_cluster_internal_endpoint": "https://[2001:db8::1]:7443"}
LEGACY = {"loadbalancer_apiserver": {"address": "192.0.2.200", "port": 9443}}
LOCAL = {"loadbalancer_apiserver_localhost": True}
MIRROR = {"cilium_install_local_chart": True, "helm_cilium_url": "http://192.0.2.20/charts/"}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({}, ("127.0.0.1", "6443")),
        ({"kube_apiserver_port": 443}, ("127.0.0.1", "443")),
        ({"loadbalancer_apiserver_port": 8383}, ("127.0.0.1", "8383")),
        (EXTERNAL, ("192.0.2.100", "8443")),
        (EXTERNAL | LOCAL, ("127.0.0.1", "6443")),
        (EXTERNAL | INTERNAL, ("2001:db8::1", "7443")),
        (INTERNAL | LOCAL, ("2001:db8::1", "7443")),
        (LEGACY, ("192.0.2.200", "9443")),
        (LEGACY | EXTERNAL, ("192.0.2.100", "8443")),
        (LEGACY | LOCAL, ("127.0.0.1", "9443")),
        (
            LEGACY | LOCAL | {"apiserver_loadbalancer_domain_name": "lb.example.com"},
            ("lb.example.com", "9443"),
        ),
        (EXTERNAL | {"cilium_api_endpoint": "api.example.com"}, ("api.example.com", "6443")),
        ({"loadbalancer_apiserver_localhost": False, "kube_proxy_replacement": True}, ("192.0.2.1", "6443")),
    ],
)
def test_profile_selects_the_endpoint_that_the_role_would(data, expected):
    assert endpoint(values(NO_PROXY, **PROFILE, **data)) == expected


def test_endpoint_variable_is_the_first_choice_without_a_profile():
    assert endpoint(values(NO_PROXY, **EXTERNAL)) == ("192.0.2.100", "8443")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_local_proxy_keeps_the_host_of_the_release_until_a_load_balancer_is_set(host):
    observed = installed(KUBEADM, {"k8sServiceHost": host, "k8sServicePort": "6443"})
    assert endpoint(values(observed, **PROFILE)) == (host, "6443")
    assert endpoint(values(observed, **PROFILE, **EXTERNAL)) == ("192.0.2.100", "8443")


def test_profile_endpoint_is_rejected_when_nothing_shows_a_proxy_on_the_workers():
    problem = get_single_error(run(**PROFILE))
    assert "[api-endpoint] cilium_profile kubespray sets the API endpoint" in problem
    assert "only the control plane serves 127.0.0.1:6443" in problem


def test_profile_endpoint_is_accepted_when_a_worker_reaches_it_or_the_release_uses_it():
    assert not refused(run(observed=cluster(endpoint_answers={"node1": True}), **PROFILE))
    release = running({"k8sServiceHost": "localhost", "k8sServicePort": "6443"}, CLUSTER)
    assert "api-endpoint" not in {finding.id for finding in run(observed=release, **PROFILE)}


def test_first_install_leaves_the_envoy_tag_to_the_chart():
    assert get_nested(values(**PROFILE), "envoy.image.tag") is None


@pytest.mark.parametrize("use_digest", [{}, {"useDigest": False}])
def test_role_tag_is_kept_until_the_version_changes(use_digest):
    observed = installed(KUBEADM, {"envoy": {"image": {"tag": "role", **use_digest}}})
    data = PROFILE | {"cilium_extra_values": {"envoy": {"image": use_digest}}}
    assert get_nested(values(observed, observed.release.version, **data), "envoy.image.tag") == "role"
    older = replace(observed, release=replace(observed.release, version="1.18.1"))
    assert get_nested(values(older, observed.release.version, **data), "envoy.image.tag") is None


@pytest.mark.parametrize(("data", "expected"), [(PROFILE, []), ({}, ["foreign-values"])])
def test_role_tag_is_no_foreign_value_when_the_takeover_also_upgrades(data, expected):
    observed = installed(KUBEADM, {"envoy": {"image": {"tag": "role"}}})
    desired, _ = build_desired(data | {"cilium_version": "1.20.6"}, observed)
    assert [
        finding.id for finding in check_lost_values(desired, observed, is_metadata_only=False)
    ] == expected


def test_tag_is_dropped_when_its_variable_is_removed():
    observed = installed(KUBEADM, {"envoy": {"image": {"tag": "own", "useDigest": False}}})
    assert get_nested(values(observed, observed.release.version, **PROFILE), "envoy.image.tag") is None


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (MIRROR, {"chart_url": "http://192.0.2.20/charts"}),
        (
            MIRROR | {"cilium_chart_download_url": "http://192.0.2.21/c.tgz"},
            {"chart": "http://192.0.2.21/c.tgz"},
        ),
        (MIRROR | {"cilium_chart": "https://example.com/own"}, {"chart": "https://example.com/own"}),
        (MIRROR | {"cilium_chart_url": "https://example.com/own"}, {"chart_url": "https://example.com/own"}),
        ({"cilium_install_local_chart": True}, {}),
    ],
)
def test_offline_variables_set_the_chart_source(data, expected):
    settings = load(**data)
    assert {name: getattr(settings, name) for name in settings.stated & {"chart", "chart_url"}} == expected


def test_mirror_gets_a_notice_when_the_local_chart_is_off():
    finding = only_finding(MIRROR | {"cilium_install_local_chart": False})
    assert (finding.level, finding.message.split()[0]) == ("notice", "helm_cilium_url")


def test_archive_url_with_a_login_is_rejected_without_showing_it():
    finding = only_finding(MIRROR | {"cilium_chart_download_url": "https://user:hunter2@example.com/c.tgz"})
    assert (finding.level, finding.message.split()[0]) == ("invalid", "cilium_chart_download_url")
    assert "hunter2" not in finding.message
