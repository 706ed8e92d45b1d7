"""Upgrades that protect the cluster, rollback, and drift."""

import hashlib
import io
import random
import re
import tarfile

from lab.sim.objects import image, is_agent
from lab.standin.charts import tgz
from pyinfra_cilium.cilium.versions import MINORS
from tests.lab.support import (
    AGENTS,
    CONFIG,
    OPERATOR,
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_cilium_objects,
    get_release_version,
    list_revision_versions,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)

PATCH_1_17, PATCH_1_18 = MINORS[1, 17].patch, MINORS[1, 18].patch
PREFLIGHT = "/apis/apps/v1/namespaces/kube-system/daemonsets/cilium-pre-flight-check"
ROUTER = {
    "localASN": 64513,
    "exportPodCIDR": True,
    "neighbors": [{"peerAddress": "192.0.2.1/32", "peerASN": 64512}],
}


def test_an_upgrade_goes_through_each_minor_and_converts_v1_bgp_before_it_is_gone(lab):
    data = {"cilium_bgp_peering_policies": [{"name": "rack", "spec": {"virtualRouters": [ROUTER]}}]}
    run_expecting_success(lab, data | {"cilium_version": "1.17.16"})
    target = data | {"cilium_version": "1.19.5"}
    assert "skips a minor" in assert_rejected(lab, target | {"cilium_chart": lab.chart_archive("1.19.5")})

    mark = lab.cluster.mark()
    output = run_expecting_success(lab, target)
    assert f"Cilium 1.17.16 → {PATCH_1_17} → {PATCH_1_18} → 1.19.5" in output
    assert "BGP sessions reset" in output
    assert "[bgp-upgrade]" in output
    assert list_revision_versions(lab) == ["1.17.16", PATCH_1_17, PATCH_1_18, "1.19.5"]
    writes = [(write.verb, write.resource, write.name) for write in lab.cluster.writes(since=mark)]
    assert writes.count(("patch", "daemonsets", "cilium-pre-flight-check")) == 2
    order = [
        next(at for at, write in enumerate(writes) if write[:2] == ("patch", "ciliumbgpclusterconfigs")),
        writes.index(("delete", "ciliumbgppeeringpolicies", "rack")),
        writes.index(("create", "secrets", "sh.helm.release.v1.cilium.v4")),
    ]
    assert order == sorted(order)
    assert lab.cluster.get(PREFLIGHT) is None
    assert get_cilium_objects(lab, "ciliumbgpclusterconfigs")
    assert_no_changes(lab, target)


def test_a_failed_preflight_stops_the_upgrade_and_is_cleaned_up(lab):
    run_expecting_success(lab, {"cilium_version": PATCH_1_18})
    lab.cluster.faults.image_pull(lambda pod, _: "v1.19.5" in image(pod))
    output = run_expecting_failure(lab, {"cilium_version": "1.19.5", "cilium_timeout": 2})
    assert "the pre-flight of Cilium 1.19.5 failed" in output
    assert "ImagePullBackOff" in output
    assert (list_revision_versions(lab), lab.cluster.get(PREFLIGHT)) == ([PATCH_1_18], None)


def test_disruptive_changes_need_allow(lab):
    run_expecting_success(lab, {"cilium_version": "1.19.5"})
    output = assert_rejected(
        lab,
        {
            "cilium_version": "1.19.4",
            "cilium_pool_cidr": "10.199.0.0/16",
            "cilium_pool_mask_size": 25,
            "cilium_cluster_name": "other",
            "cilium_tunnel_mode": "disabled",
            "cilium_native_routing_cidr": "10.199.0.0/16",
        },
    )
    checks = {"downgrade", "pod-range-change", "ipam-change", "identity-change", "routing-change"}
    assert set(re.findall(r"^  \[(.*?)\]", output, re.M)) == checks

    appended = {"ipam": {"operator": {"clusterPoolIPv4PodCIDRList": ["10.244.0.0/16", "10.199.0.0/16"]}}}
    run_expecting_success(
        lab, {"cilium_version": "1.19.4", "cilium_allow": ["downgrade"], "cilium_extra_values": appended}
    )
    assert (get_release_version(lab), get_agent_config_values(lab, "cluster-pool-ipv4-cidr")) == (
        "1.19.4",
        {"10.244.0.0/16 10.199.0.0/16"},
    )


def test_crashing_change_is_rolled_back_without_repository(lab):
    good = {"cilium_chart": lab.chart_archive("1.19.4"), "cilium_debug": True}
    run_expecting_success(lab, good)
    lab.cluster.faults.crash(
        lambda pod, config: is_agent(pod) and "poison" in config, log="unknown flag poison"
    )
    output = run_expecting_failure(
        lab, {"cilium_chart": lab.chart_archive("1.19.6"), "cilium_config_extra_vars": {"poison": "1"}}
    )
    assert "| unknown flag poison" in output
    assert "rolled back: Cilium 1.19.4 with the values of revision 1" in output
    assert list_revision_versions(lab) == ["1.19.4", "1.19.6", "1.19.4"]
    assert (
        len(lab.cluster.agent_configs()),
        get_agent_config_values(lab, "debug"),
        get_agent_config_values(lab, "poison"),
    ) == (
        3,
        {"true"},
        {None},
    )
    assert_no_changes(lab, good)


def test_failed_revision_is_rolled_back_and_its_keys_are_removed(lab):
    run_expecting_success(lab)
    # The ConfigMap is written before the API server rejects the DaemonSet.
    bad = {
        "cilium_config_extra_vars": {"stray": "1"},
        "cilium_extra_values": {"podAnnotations": {"not a key": "1"}},
    }
    assert "rolled back" in run_expecting_failure(lab, bad)
    assert "stray" not in lab.cluster.config()
    assert [revision["info"]["status"] for revision in lab.cluster.revisions()][1:] == ["failed", "deployed"]


def test_change_is_kept_when_only_new_workload_crashes(lab):
    run_expecting_success(lab)
    lab.cluster.faults.crash(lambda pod, config: is_agent(pod) and config["debug"] == "false")
    lab.cluster.faults.crash(lambda pod, _: "hubble-relay" in pod["metadata"]["name"])
    output = run_expecting_failure(
        lab, {"cilium_debug": True, "cilium_extra_values": {"hubble": {"relay": {"enabled": True}}}}
    )
    assert "pod hubble-relay-" in output
    assert (len(lab.cluster.revisions()), len(lab.cluster.agent_configs())) == (2, 3)


def test_previously_crashing_agent_neither_causes_nor_prevents_rollback(lab):
    run_expecting_success(lab)
    lab.cluster.faults.crash(lambda pod, _: is_agent(pod) and pod["spec"]["nodeName"] == "node2")
    lab.cluster.faults.crash(lambda pod, config: is_agent(pod) and "poison" in config)
    assert "on node2" in run_expecting_failure(lab, {"cilium_debug": True})
    assert (len(lab.cluster.revisions()), get_agent_config_values(lab, "debug")) == (2, {"true"})

    assert "rolled back" in run_expecting_failure(
        lab, {"cilium_debug": True, "cilium_config_extra_vars": {"poison": "1"}}
    )
    assert (set(lab.cluster.agent_configs()), get_agent_config_values(lab, "poison")) == (
        {"node1", "node3"},
        {None},
    )


def test_drift_is_shown_and_repaired_and_added_keys_are_kept(lab):
    run_expecting_success(lab)
    lab.cluster.patch(CONFIG, {"data": {"debug": "true", "mine": "1"}})
    for pod in lab.cluster.pods("k8s-app=cilium"):
        lab.cluster.delete(f"/api/v1/namespaces/kube-system/pods/{pod['metadata']['name']}")
    lab.cluster.delete(OPERATOR)
    envoy = lab.cluster.get(f"{AGENTS}-envoy")["spec"]["template"]["spec"]["containers"]
    edited = [envoy[0] | {"image": "example.test/envoy:mine"}]
    lab.cluster.patch(f"{AGENTS}-envoy", {"spec": {"template": {"spec": {"containers": edited}}}})
    lab.cluster.wait_for_rollout()
    assert get_agent_config_values(lab, "debug") == {"true"}

    plan = run_dry(lab)
    assert re.search(r"~ cilium-config +debug: true → false \(drift\)", plan)
    assert re.search(r"\+ Deployment/cilium-operator +drift", plan)
    assert "cilium-envoy.image: example.test/envoy:mine →" in plan
    assert "restarts: cilium (3 pods), cilium-envoy (3 pods" in plan

    run_expecting_success(lab)
    assert (get_agent_config_values(lab, "debug"), get_agent_config_values(lab, "mine")) == ({"false"}, {"1"})
    assert lab.cluster.get(OPERATOR)["status"]["availableReplicas"] == 2
    assert image(lab.cluster.get(f"{AGENTS}-envoy")["spec"]["template"]) == envoy[0]["image"]
    assert "added by hand: mine" in assert_no_changes(lab)


def test_a_host_without_internet_installs_and_upgrades_from_local_files(lab):
    archive = lab.folder / "cli.tar.gz"
    with tarfile.open(fileobj=io.BytesIO(lab.mirror.cli_archive)) as small:
        launcher = small.extractfile("cilium").read()
    # As large as the real one.
    archive.write_bytes(
        tgz({"cilium": launcher, "padding": random.Random(1).randbytes(40 << 20)}, mode=0o755)
    )
    data = {
        "cilium_cli_archive": archive,
        "cilium_cli_sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
        "cilium_registry": "registry.example.test:5000/mirror",
    }
    run_expecting_success(lab, data | {"cilium_chart": lab.chart_archive("1.19.6")}, cli=False)
    output = run_expecting_success(
        lab, data | {"cilium_chart": lab.chart_archive("1.20.0"), "cilium_list_images": True}, cli=False
    )
    listed = set(re.findall(r"image: (\S+)", output))
    used = {
        image(pod)
        for pod in lab.cluster.pods("app.kubernetes.io/part-of=cilium")
        if "pre-flight" not in pod["metadata"]["name"]
    }
    assert listed == used
    assert all(name.startswith("registry.example.test:5000/mirror/") for name in listed)
    assert (get_release_version(lab), lab.mirror.requests) == ("1.20.0", [])


def test_downloads_go_through_the_proxy_and_the_api_does_not(lab):
    proxy = lab.mirror.cli_url.split("/")[2]
    names = {"cilium_cli_url": lab.mirror.cli_url, "cilium_chart": lab.mirror.chart_repository}
    data = {name: url.replace(proxy, "mirror.example.test") for name, url in names.items()}
    proxies = {"http_proxy": f"http://{proxy}", "https_proxy": f"http://127.0.0.1:{lab.dead_port}"}
    run_expecting_success(
        lab,
        data | proxies | {"cilium_version": "1.19.6"},
        cli=False,
        env={"HTTPS_PROXY": proxies["https_proxy"]},
    )
    assert get_release_version(lab) == "1.19.6"
    assert any(path.endswith("cilium-1.19.6.tgz") for path in lab.mirror.requests)
