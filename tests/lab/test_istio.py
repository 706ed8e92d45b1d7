"""The Istio deploy on the lab, with real Helm."""

import json
import re
import runpy
import shutil
import subprocess
import time

import pytest

from lab import istio
from lab.process import wait_for
from lab.tools import CHECKOUT, tool
from pyinfra_cilium.istio.components import HELM_VERSION, MINIMUM_KUBERNETES
from tests.cilium.support import store_revision
from tests.lab.support import (
    assert_no_changes,
    assert_rejected,
    build_config_map,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
    run_without_writes,
)

# The default version, and the newest patch of the minor before it.
OLD, NEW = list(MINIMUM_KUBERNETES)[-2:]
DEPLOY = {"deploy": "deploys/istio.py"}
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/pyinfra-cilium-istio"
APPS = "/apis/apps/v1/namespaces/istio-system"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions?labelSelector=app.kubernetes.io/part-of=istio"
RELEASES = ["istio-base", "istiod", "istio-cni", "ztunnel", "istio-ingress"]
# No istiod runs in the lab, so the API server must not be told to call one for each gateway pod.
NO_INJECTION = {"global": {"operatorManageWebhooks": True}}


@pytest.fixture
def data(lab):
    istio.give_helm(lab.host())
    return istio.publish(lab.mirror, OLD, NEW)


def list_revision_statuses(lab, name="istiod", namespace="istio-system"):
    return [revision["info"]["status"] for revision in lab.cluster.revisions(name, namespace)]


def get_container(lab):
    return lab.cluster.get(f"{APPS}/deployments/istiod")["spec"]["template"]["spec"]["containers"][0]


def get_environment(lab):
    return {variable["name"]: variable.get("value") for variable in get_container(lab)["env"]}


def list_written_releases(lab):
    """The releases that Helm wrote since this was last asked, in order."""
    return [call.split()[1] for call in istio.helm_calls(lab.host()) if call.startswith("upgrade")]


def run_helm(lab, *arguments):
    host = lab.host()
    done = host.run(tool("helm"), *arguments, "--kubeconfig", host.kubeconfig, "--namespace=istio-system")
    assert done.returncode == 0, done.stderr


def unpack_charts(lab):
    (lab.folder / "istio.tgz").write_bytes(istio.archive(NEW))
    subprocess.run(["tar", "-xzf", "istio.tgz"], cwd=lab.folder, check=True)
    return lab.folder / f"istio-{NEW}/manifests/charts"


def make_pending(lab, revision):
    store_revision(lab, lab.cluster.revisions("istiod", "istio-system")[revision - 1], "pending-upgrade")


@pytest.mark.smoke
def test_ambient_mesh_from_dry_run_to_removal(lab):
    """On Istio's own charts where ISTIO_CHARTS is set."""
    host = lab.host()
    istio.give_helm(host)
    data = istio.publish(lab.mirror, OLD, NEW, real=True) | {"istio_values": NO_INJECTION}
    mesh = data | {"istio_version": OLD, "istio_profile": "ambient", "istio_gateway": True}

    plan = run_dry(lab, mesh, **DEPLOY)
    assert "+ Deployment/istio-system/istiod" in plan
    assert "+ CustomResourceDefinition/gateways.networking.istio.io" in plan
    assert not (host.bin / "istioctl").exists()

    lab.mirror.requests.clear()
    output = run_expecting_success(lab, mesh, **DEPLOY)
    assert list_written_releases(lab) == RELEASES
    assert len(lab.mirror.requests) == 2
    assert "[istio-address]" in output
    assert get_container(lab)["image"] == f"{istio.HUB}/pilot:{OLD}-distroless"
    assert lab.cluster.get(f"{APPS}/daemonsets/ztunnel")["status"]["numberAvailable"] == 3
    assert OLD in host.run("istioctl").stdout

    # Silence about the version, the profile and the gateway keeps them.
    lab.mirror.requests.clear()
    assert_no_changes(lab, data, **DEPLOY)
    assert (lab.mirror.requests, istio.helm_calls(host)) == ([], [])

    assert "istio-mode-change" in assert_rejected(lab, data | {"istio_profile": "default"}, **DEPLOY)
    crds = {crd["metadata"]["uid"] for crd in lab.cluster.items(CRDS)}
    output = run_expecting_success(lab, data | {"istio_version": NEW}, "-y", "--diff", **DEPLOY)
    assert f"Istio {OLD} → {NEW}, ambient" in output
    assert "~ Deployment/istio-system/istiod" in output and "~ ServiceAccount" not in output
    assert list_written_releases(lab) == RELEASES
    assert get_container(lab)["image"] == f"{istio.HUB}/pilot:{NEW}-distroless"
    assert NEW in host.run("istioctl").stdout

    gone = data | {"istio_present": False}
    assert "- DaemonSet/istio-system/ztunnel" in run_dry(lab, gone, **DEPLOY)
    assert "[istio-crds]" in run_expecting_success(lab, gone, **DEPLOY)
    assert lab.cluster.items("/api/v1/secrets?labelSelector=owner=helm") == []
    assert {pod["metadata"]["namespace"] for pod in lab.cluster.pods()} == {"kube-system"}
    assert lab.cluster.items("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations") == []
    assert {crd["metadata"]["uid"] for crd in lab.cluster.items(CRDS)} == crds

    run_expecting_success(lab, gone | {"cilium_allow": ["istio-crds"]}, **DEPLOY)
    assert lab.cluster.items(CRDS) == []
    assert list(host.tmp.iterdir()) == []


@pytest.mark.parametrize("major", [3, 4])
def test_values_are_added_and_removed_and_drift_is_repaired(lab, major):
    if major == 3 and not istio.HELM_3:
        pytest.skip("needs HELM_3")
    istio.give_helm(lab.host(), istio.HELM_3 if major == 3 else None)
    data = istio.publish(lab.mirror, NEW, real=major == 3) | {"istio_cni": True}
    run_expecting_success(
        lab, data | {"istio_values": {"istiod": {"env": {"A": "1", "B": "$(b) 'c'"}}}}, **DEPLOY
    )
    assert get_environment(lab).items() >= {"A": "1", "B": "$(b) 'c'"}.items()
    assert "[forgotten-data]" in assert_rejected(lab, data, **DEPLOY)

    agents = lab.cluster.pod_uids()
    config = "/api/v1/namespaces/istio-system/configmaps/istio-cni-config"
    lab.cluster.patch(config, {"data": {"AMBIENT_ENABLED": "true"}})
    list_written_releases(lab)
    data["istio_values"] = {"istiod": {"env": {"A": "2", "API_TOKEN": "hunter2"}}}
    output = run_expecting_success(lab, data, "-y", "--diff", "-vvv", **DEPLOY)
    assert "env.A: 1 → 2" in output
    assert "drift: AMBIENT_ENABLED" in output
    assert "restarts: istiod (1 pod), istio-cni-node (3 pods" in output
    assert "hunter2" not in output + "".join(lab.host().commands())
    assert list_written_releases(lab) == ["istiod", "istio-cni"]
    assert (get_environment(lab)["A"], "B" in get_environment(lab)) == ("2", False)
    assert lab.cluster.get(config)["data"]["AMBIENT_ENABLED"] == "false"
    restarted = [pod for pod in lab.cluster.pods() if pod["metadata"]["uid"] not in agents]
    assert sum(pod["metadata"]["name"].startswith("istio-cni-node") for pod in restarted) == 3
    assert_no_changes(lab, data, **DEPLOY)


def test_crashing_change_is_rolled_back_and_pending_revision_is_recovered(lab, data):
    data |= {"istio_values": {}}
    run_expecting_success(lab, data, **DEPLOY)
    lab.cluster.faults.crash(lambda pod, _: "POISON" in json.dumps(pod["spec"]), log="bad setting")
    output = run_expecting_failure(
        lab, data | {"istio_values": {"istiod": {"env": {"POISON": "1"}}}}, **DEPLOY
    )
    assert "| bad setting" in output
    assert re.search(r"rolled back: istiod \S+ with the values of revision 1", output)
    assert "POISON" not in get_environment(lab)

    # Revision 3 loses our record, as if a person had written it. So nothing says that its writer is gone.
    make_pending(lab, 3)
    unmarked = {"metadata": {"labels": {"pyinfra-cilium/revision": None}}}
    lab.cluster.patch("/api/v1/namespaces/istio-system/secrets/sh.helm.release.v1.istiod.v3", unmarked)
    assert "[pending-release]" in assert_rejected(lab, data, **DEPLOY)
    time.sleep(1)
    run_expecting_success(lab, data | {"cilium_timeout": 2}, **DEPLOY)
    # Revision 4 is ours, and its Helm has ended.
    make_pending(lab, 4)
    assert "revision 4 is pending-upgrade, and is replaced" in run_expecting_success(lab, data, **DEPLOY)
    assert list_revision_statuses(lab)[-1] == "deployed"


def test_an_install_that_stopped_halfway_is_finished_in_order(lab, data):
    data |= {"istio_gateway": True, "istio_namespace": "mesh"}
    lab.cluster.faults.crash(lambda pod, _: pod["metadata"]["name"].startswith("istiod"))
    assert "CrashLoopBackOff" in run_expecting_failure(lab, data, **DEPLOY)
    assert list_written_releases(lab) == ["istio-base", "istiod"]
    assert lab.cluster.get(LEASE) is None

    lab.cluster.faults.clear()
    lab.cluster.wait_for_rollout()
    run_expecting_success(lab, data, **DEPLOY)
    assert list_written_releases(lab) == ["istio-ingress"]
    assert lab.cluster.get("/api/v1/namespaces/mesh/serviceaccounts/istio-reader-service-account")

    assert "came from the Helm release" in run_expecting_failure(
        lab, data | {"istio_namespace": "other"}, "--dry", **DEPLOY
    )
    run_expecting_success(lab, data | {"istio_gateway": False}, **DEPLOY)
    assert list_revision_statuses(lab, "istio-ingress", "istio-ingress") == []
    assert list_revision_statuses(lab, "istiod", "mesh") == ["deployed"]


def test_a_release_made_by_hand_keeps_its_values(lab, data):
    charts = unpack_charts(lab)
    run_helm(lab, "install", "istio-base", charts / "base", "--create-namespace")
    run_helm(lab, "install", "istiod", charts / "istio-control/istio-discovery", "--set-string=env.KEPT=1")
    assert "istio_values = {'istiod': {'env': {'KEPT': '1'}}}" in assert_rejected(lab, data, **DEPLOY)
    lab.cluster.wait_for_rollout()
    run_without_writes(
        run_expecting_success, lab, data | {"istio_values": {"istiod": {"env": {"KEPT": "1"}}}}, **DEPLOY
    )
    # Helm 4 applied it server-side.
    run_expecting_success(lab, data | {"istio_values": {"istiod": {"env": {"KEPT": "2"}}}}, **DEPLOY)
    assert get_environment(lab)["KEPT"] == "2"

    flux = {"metadata": {"labels": {"helm.toolkit.fluxcd.io/name": "istiod"}}}
    lab.cluster.patch(f"{APPS}/deployments/istiod", flux)
    assert "managed by Flux" in assert_rejected(lab, data | {"istio_present": False}, **DEPLOY)


def test_a_bad_archive_or_value_installs_no_chart(lab, data):
    assert "its SHA-256 is" in run_without_writes(
        run_expecting_failure, lab, data | {"istio_sha256": "0" * 64}, **DEPLOY
    )
    assert not (lab.host().bin / "istioctl").exists()
    # The last chart's fault is found before the first chart goes in.
    output = run_expecting_failure(
        lab, data | {"istio_gateway": True, "istio_values": {"gateway": {"hub": "x"}}}, **DEPLOY
    )
    assert "correct istio_values.gateway" in output
    assert {write.resource for write in lab.cluster.writes()} == {"leases"}


@pytest.mark.skipif(shutil.which("helm", path="/usr/bin:/bin") is not None, reason="this machine has a Helm")
def test_a_host_without_helm_gets_a_verified_one_through_its_proxy(lab):
    digest = istio.publish_helm(lab.mirror, "4.9.9")
    data = istio.publish(lab.mirror, NEW)
    # The mirror answers as a proxy too, and nothing listens where these URLs point.
    dead = f"http://127.0.0.1:{lab.dead_port}"
    data = {name: url.replace(lab.mirror.url, dead) for name, url in data.items()}
    data |= {"http_proxy": lab.mirror.url, "download_retries": 0}
    plan = run_dry(lab, data, **DEPLOY)
    assert "/helm  " in plan and HELM_VERSION in plan and "the host has no Helm yet" in plan

    data["istio_helm_version"] = "4.9.9"
    assert digest in run_without_writes(
        run_expecting_failure, lab, data | {"istio_helm_sha256": "0" * 64}, **DEPLOY
    )
    run_expecting_success(lab, data, **DEPLOY)
    assert list_revision_statuses(lab) == ["deployed"]


def test_istio_checks_cilium_installed_by_same_run(lab, data):
    data |= {"istio_profile": "ambient"}
    both = {"deploy": "deploys/cilium.py", "hosts": 2}
    output = run_expecting_failure(lab, data, "deploys/istio.py", "-y", **both)
    assert "set cilium_cni_exclusive=False" in output
    assert (list_revision_statuses(lab, "cilium", "kube-system"), list_revision_statuses(lab)) == (
        ["deployed"],
        [],
    )

    run_expecting_success(lab, data | {"cilium_cni_exclusive": False}, "deploys/istio.py", "-y", **both)
    assert list_revision_statuses(lab, "ztunnel") == ["deployed"]


def test_the_example_inventory_plans_both_deploys(lab, data):
    _, example = runpy.run_path(str(CHECKOUT / "inventories/istio.py"))["cluster"]
    plan = run_without_writes(run_expecting_success, lab, example | data, "deploys/istio.py", "--dry")
    assert "+ CiliumLoadBalancerIPPool/ingress" in plan and "+ release istio-ingress" in plan
    assert "note:" not in plan


def test_keywords_beat_host_data_and_a_live_run_is_not_disturbed(lab, data):
    lab.cluster.apply(build_config_map("cilium-config", "kube-system", **{"kube-proxy-replacement": "true"}))
    source = f"from pyinfra_cilium.deploys.istio import istio\nistio(version='{OLD}', allow=['istio-needs'])"
    deploy = lab.script(source)
    istio.before_helm(lab.host(), '[ "$1" != upgrade ] || until [ -e "$HOME/go" ]; do sleep 0.05; done')
    first = lab.start(deploy, "-y", data=data | {"istio_version": NEW}, local=True)
    wait_for(lambda: lab.cluster.get(LEASE))
    assert "[locked]" in run_expecting_failure(lab, data, deploy=deploy)
    (lab.host().home / "go").touch()
    assert first.wait().code == 0
    assert get_container(lab)["image"].endswith(OLD)


def test_an_allowance_for_cilium_does_not_reach_istio(lab, data):
    run_expecting_success(lab, data | {"istio_version": NEW}, **DEPLOY)
    older = data | {"istio_version": OLD}
    assert "[istio-downgrade]" in assert_rejected(lab, older | {"cilium_allow": ["downgrade"]}, **DEPLOY)
    assert f"{NEW} → {OLD}" in run_dry(lab, older | {"cilium_allow": ["istio-downgrade"]}, **DEPLOY)


def test_run_stops_when_lease_is_lost_during_address_wait(lab, data):
    run_expecting_success(lab)
    pool = {"apiVersion": "cilium.io/v2", "kind": "CiliumLoadBalancerIPPool", "metadata": {"name": "other"}}
    selector = {"matchLabels": {"app": "other"}}
    lab.cluster.apply(pool | {"spec": {"blocks": [{"cidr": "203.0.113.0/24"}], "serviceSelector": selector}})
    run = lab.start(DEPLOY["deploy"], "-y", data=data | {"istio_gateway": True, "istio_values": NO_INJECTION})
    run.wait_for_output("istio-ingress 1/1")
    lab.cluster.patch(LEASE, {"spec": {"holderIdentity": "another run"}})
    result = run.wait(20)
    assert result.code == 1
    assert "another run took the Lease over" in result.output
