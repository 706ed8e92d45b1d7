"""Which image the agents run, on which nodes, and what a missing setting may take from them."""

import pytest

from pyinfra_cilium.kube.objects import Node
from pyinfra_cilium.kube.placement import select_nodes
from tests.cilium.checks.support import cluster, get_single_error, noted, refused, run, running

# The start of the digest of Cilium 1.20.0's agent.
DIGEST = "sha256:383968cd5e88" + "0" * 52
NODES = [
    Node("a", labels={"rack": "1", "cores": "8"}),
    Node("b", labels={"rack": "2"}, taints=({"key": "gpu", "value": "yes", "effect": "NoSchedule"},)),
    Node("c", taints=({"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"},)),
    Node("w", labels={"kubernetes.io/os": "windows"}),
]


def affinity(*terms):
    return {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [*terms]}}
    }


def rule(key, operator, *values, of="matchExpressions"):
    return {of: [{"key": key, "operator": operator, "values": [*values]}]}


@pytest.mark.parametrize(
    "values",
    [
        {"image.tag": "v1.18.2"},
        {"image.tag": "v1.18", "image.useDigest": False},
        {"image.digest": DIGEST},
        {"image.tag": f"v1.19.5@{DIGEST}", "image.useDigest": False},
        {"image.override": "registry.test:5000/cilium:v1.19.4"},
        {"operator.image.tag": "1.18.2-hotfix"},
        {"hubble.relay.enabled": True, "hubble.relay.image.tag": "v1.18.2"},
    ],
)
def test_an_image_of_another_version_is_refused(values):
    assert get_single_error(run(values)).startswith("[image-version]")


@pytest.mark.parametrize(
    ("values", "notice"),
    [
        ({"image.tag": "v1.19.5-hotfix.1", "image.useDigest": False}, False),
        ({"image.tag": "v1.19", "image.useDigest": False}, False),
        ({"image.digest": DIGEST, "image.useDigest": False}, False),
        ({"hubble.relay.image.tag": "v1.18.2"}, False),
        ({"image.tag": "2026.10.3", "image.useDigest": False}, True),
        ({"image.digest": "sha256:" + "1" * 64}, True),
    ],
)
def test_an_image_that_may_be_right_passes(values, notice):
    findings = run(values)
    assert (refused(findings), "image-version" in noted(findings)) == ([], notice)


def test_a_private_digest_cannot_stay_while_the_version_moves():
    pinned = {"image.digest": "sha256:" + "1" * 64}
    assert "Cilium 1.19.4" in get_single_error(run(pinned, running(pinned, version="1.19.4")))


@pytest.mark.parametrize(
    ("pod_spec", "names"),
    [
        ({}, "acw"),
        ({"tolerations": [{"key": "gpu", "value": "yes"}]}, "abcw"),
        (
            {"tolerations": [{"key": "gpu", "value": "no"}, {"operator": "Exists", "effect": "NoExecute"}]},
            "acw",
        ),
        ({"nodeSelector": {"kubernetes.io/os": "linux", "rack": None}}, "ac"),
        ({"nodeSelector": {"rack": 1}}, "a"),
        ({"affinity": affinity(rule("rack", "NotIn", "1"))}, "cw"),
        (
            {
                "affinity": affinity(
                    rule("cores", "Gt", "4"), rule("metadata.name", "In", "c", of="matchFields")
                )
            },
            "ac",
        ),
        ({"affinity": affinity({})}, ""),
        ({"affinity": "none", "nodeSelector": [], "tolerations": 3}, "acw"),
    ],
)
def test_where_a_daemon_set_puts_its_pods(pod_spec, names):
    assert select_nodes(pod_spec, NODES) == set(names)


@pytest.mark.parametrize(
    "values",
    [
        {"agent": False},
        {"sleepAfterInit": True},
        {"preflight.enabled": True},
        {"nodeSelector": {"rack": "1"}},
        {"affinity": affinity(rule("rack", "Exists"))},
        {"tolerations": []},
    ],
)
def test_no_value_takes_the_agent_from_a_node(values):
    observed = running(observed=cluster(nodes=NODES))
    observed.daemon_sets[-1]["spec"] = {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}
    assert "takes the agent from" in get_single_error(run(values, observed))


def test_a_first_install_may_leave_out_some_nodes_and_not_all():
    observed = cluster(nodes=NODES)
    assert "leaves b, c without an agent" in noted(run({"nodeSelector": {"rack": "1"}}, observed))
    assert "every node" in get_single_error(run({"nodeSelector": {"rack": "9"}}, observed))


def test_a_kube_proxy_that_runs_on_no_node_does_not_count():
    parked = {
        "metadata": {"name": "kube-proxy"},
        "spec": {"template": {"spec": {"nodeSelector": {"no": "no"}}}},
    }
    assert "[kube-proxy]" in get_single_error(
        run({"kubeProxyReplacement": False}, cluster(daemon_sets=[parked]))
    )


WIREGUARD = {"encryption.enabled": True, "encryption.type": "wireguard"}


@pytest.mark.parametrize(
    ("before", "after", "data", "lost"),
    [
        (WIREGUARD, {}, {"cilium_profile": "kubespray"}, "encryption"),
        (WIREGUARD, {"encryption.enabled": None}, {}, "encryption"),
        ({"extraConfig.enable-wireguard": "true"}, {}, {}, "encryption"),
        (WIREGUARD | {"encryption.nodeEncryption": True}, WIREGUARD, {}, "node encryption"),
        (WIREGUARD | {"encryption.strictMode.egress.enabled": True}, WIREGUARD, {}, "strict encryption"),
        (WIREGUARD | {"encryption.nodeEncryption": True}, {"encryption.enabled": False}, {}, None),
        ({"encryption.enabled": True}, {}, {"cilium_ipsec_enabled": False}, None),
        ({"extraArgs": ["--enable-host-firewall"]}, {"hostFirewall.enabled": True}, {}, None),
    ],
)
def test_a_protection_is_lowered_only_in_so_many_words(before, after, data, lost):
    found = [
        f.message.partition(" is on")[0] for f in run(after, running(before), **data) if f.id == "protection"
    ]
    assert found == ([lost] if lost else [])
