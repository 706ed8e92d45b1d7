"""Calico's API groups, address autodetection and policies, before a migration."""

import json
import shlex

import pytest

from pyinfra_cilium.cilium.inspection import calico
from pyinfra_cilium.cilium.inspection.other_cni import CALICO, FLANNEL, K3S_FLANNEL, OtherCni, find_other_cni
from pyinfra_cilium.cilium.migration.policies import check_policies, get_policy_kinds
from pyinfra_cilium.core.addresses import parse_networks
from pyinfra_cilium.kube.objects import ApiResource, Ref
from tests.cilium.checks.support import cluster, daemon_set, run

POOLS = parse_networks(["10.245.0.0/16", "fd00:245::/104"])
V3_ONLY = {(calico.V3_GROUP, "IPPool"): ApiResource("ippools", False, ("v3",))}
BOTH_GROUPS = V3_ONLY | {(calico.V1_GROUP, "IPPool"): ApiResource("ippools", False, ("v1",))}
FROM_PODS = {"podSelector": {}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}


def build_calico_node(status=None, **environment):
    container = {"name": "calico-node", "env": [{"name": k, "value": v} for k, v in environment.items()]}
    spec = {"template": {"spec": {"containers": [container]}}}
    return daemon_set("calico-node", **status or {}) | {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "spec": spec,
    }


def find_unsafe(**environment):
    return list(calico.find_unsafe_autodetections(build_calico_node(**environment), POOLS))


def build_policy(spec, name="web", namespace="shop", api_version="networking.k8s.io/v1"):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": api_version, "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}


def reports_drops(*policies, cni=CALICO):
    findings = check_policies(list(policies), OtherCni(cni, [], ["10.244.0.0/16"]), cluster())
    return "migrate-policy-drops" in {finding.id for finding in findings}


@pytest.mark.parametrize(
    ("method", "is_unsafe"),
    [
        ("", True),
        ("first-found", True),
        ("skip-interface=wg.*", True),
        ("skip-interface=wg.*, cilium.*", False),
        ("interface=.*", True),
        ("interface=eth.*,ens.*", False),
        ("cidr=10.0.0.0/8", True),
        ("cidr=192.0.2.0/24", False),
        ("can-reach=$(NODEIP)", False),
        ("kubernetes-internal-ip", False),
    ],
)
def test_autodetection_is_unsafe_when_it_can_select_cilium_host(method, is_unsafe):
    assert bool(find_unsafe(IP="autodetect", IP_AUTODETECTION_METHOD=method)) == is_unsafe


def test_autodetection_is_checked_only_for_families_that_autodetect():
    assert [detection.variable for detection in find_unsafe(IP="none", IP6="autodetect")] == [
        "IP6_AUTODETECTION_METHOD"
    ]
    assert find_unsafe(IP="") == []


@pytest.mark.parametrize("method", ["first-found", "skip-interface=wg.*,tap.*"])
def test_remedy_makes_the_autodetection_safe_and_keeps_its_exclusions(method):
    [detection] = find_unsafe(IP="autodetect", IP_AUTODETECTION_METHOD=method)
    variable, _, value = shlex.split(calico.describe_remedy(build_calico_node(), detection))[-1].partition(
        "="
    )
    assert find_unsafe(IP="autodetect", **{variable: value}) == []
    assert ("tap.*" in value) == ("tap.*" in method)


def test_remedy_patches_the_installation_when_the_operator_owns_the_daemon_set():
    owned = build_calico_node()
    owned["metadata"]["ownerReferences"] = [{"kind": "Installation", "name": "default", "controller": True}]
    words = shlex.split(calico.describe_remedy(owned, *find_unsafe(IP="autodetect")))
    assert words[1:4] == ["kubectl", "patch", "installation/default"]
    expected = {"nodeAddressAutodetectionV4": {"firstFound": None, "skipInterface": "^cilium_"}}
    assert json.loads(words[-1]) == {"spec": {"calicoNetwork": expected}}


@pytest.mark.parametrize(
    ("method", "updated_count", "is_reported"),
    [("first-found", 3, True), ("kubernetes-internal-ip", 2, True), ("kubernetes-internal-ip", 3, False)],
)
def test_install_beside_calico_is_rejected_until_every_pod_has_a_safe_method(
    method, updated_count, is_reported
):
    status = {"desiredNumberScheduled": 3, "updatedNumberScheduled": updated_count}
    observed = cluster(
        daemon_sets=[build_calico_node(status, IP="autodetect", IP_AUTODETECTION_METHOD=method)]
    )
    findings = run(observed=observed, cilium_deploy_additionally=True)
    assert ("calico-autodetection" in {f.id for f in findings if f.level == "problem"}) == is_reported


@pytest.mark.parametrize(
    ("served", "environment", "expected"),
    [
        (V3_ONLY, {}, calico.V3_GROUP),
        (BOTH_GROUPS, {}, calico.V1_GROUP),
        (BOTH_GROUPS, {"CALICO_API_GROUP": "projectcalico.org/v3"}, calico.V3_GROUP),
    ],
)
def test_settings_and_policies_come_from_the_group_that_calico_uses(served, environment, expected):
    objects = {Ref(expected, "FelixConfiguration", "", "node.one"): {"spec": {"bpfEnabled": True}}}
    observed = cluster(daemon_sets=[build_calico_node(**environment)], served=served, objects=objects)
    other = find_other_cni(observed)
    assert other.backend == "ebpf"
    assert (expected, "GlobalNetworkPolicy") in get_policy_kinds(other, observed)


def test_backend_is_bgp_without_pools_and_ebpf_when_the_environment_says_so():
    assert find_other_cni(cluster(daemon_sets=[build_calico_node()])).backend == "bgp"
    assert find_other_cni(cluster(daemon_sets=[build_calico_node(FELIX_BPFENABLED="true")])).backend == "ebpf"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (FROM_PODS, True),
        (FROM_PODS | {"policyTypes": ["Egress"]}, False),
        ({"ingress": [{"from": [{"namespaceSelector": {}}]}]}, True),
        ({"ingress": [{"from": [{"ipBlock": {"cidr": "10.244.0.0/16"}}]}]}, True),
        ({"ingress": [{"from": [{"ipBlock": {"cidr": "198.51.100.0/24"}}]}]}, False),
        ({"ingress": [{"from": [{"podSelector": {}}, {"ipBlock": {"cidr": "0.0.0.0/0"}}]}]}, False),
        ({"ingress": [{"ports": [{"port": 80}]}]}, False),
        ({"podSelector": {}}, False),
    ],
)
def test_policy_drops_moved_pods_when_it_admits_them_by_label_or_old_range(spec, expected):
    assert reports_drops(build_policy(spec)) == expected


def test_policy_drops_nothing_when_the_old_cni_enforces_none():
    assert not reports_drops(build_policy(FROM_PODS), cni=FLANNEL)
    assert reports_drops(build_policy(FROM_PODS), cni=K3S_FLANNEL)


@pytest.mark.parametrize(("namespace", "expected"), [("shop", False), ("other", True)])
def test_allow_all_policy_resolves_the_drops_of_its_own_namespace(namespace, expected):
    allow_all = build_policy({"podSelector": {}, "ingress": [{}]}, "all", namespace)
    assert reports_drops(build_policy(FROM_PODS), allow_all) == expected


@pytest.mark.parametrize(("action", "expected"), [("Allow", True), ("Deny", False)])
def test_calico_policy_drops_moved_pods_when_it_allows_by_selector(action, expected):
    spec = {"ingress": [{"action": action, "source": {"selector": "app == 'web'"}}]}
    assert reports_drops(build_policy(spec, api_version="projectcalico.org/v3")) == expected
