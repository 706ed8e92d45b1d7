"""What the product relies on, or must guard against, in the CLI. Holds for the real one and the stand-in."""

import json
import subprocess

import pytest
import yaml

from lab.process import wait_for
from lab.standin.versions import CLI, DEFAULT

CONFIG = "/api/v1/namespaces/kube-system/configmaps/cilium-config"


@pytest.fixture
def cilium(lab):
    def run(*arguments, values=None, code=0):
        flags = ["--values", lab.script(json.dumps(values), "values.yaml")] if values else []
        done = lab.host().cilium(*arguments, *flags)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    return run


def list_objects(manifest):
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.load_all(manifest, yaml.CSafeLoader) if o}


def test_version(cilium):
    lines = cilium("version", "--client").splitlines()
    assert lines[0].startswith(f"cilium-cli: {CLI} compiled with ")
    assert lines[1:] == [f"cilium image (default): v{DEFAULT}", "cilium image (stable): unknown"]


def test_install_injects_values_and_upgrade_keeps_them_unless_reset(lab, cilium):
    cluster = lab.cluster
    assert "no deployed releases" in cilium("upgrade", code=1)
    cilium("install", "--version", "1.18.11", values={"debug": {"enabled": True}})
    injected = {
        "cluster": {"name": "kubernetes"},
        "operator": {"replicas": 1},
        "routingMode": "tunnel",
        "tunnelProtocol": "vxlan",
    }
    assert cluster.release()["config"] == injected | {"debug": {"enabled": True}}
    managers = {(m["manager"], m["operation"]) for m in cluster.get(CONFIG)["metadata"]["managedFields"]}
    assert managers == {("cilium", "Update")}
    assert "cannot reuse a name" in cilium("install", code=1)

    # No --version moves to the CLI's own, and a dropped value stays.
    assert cilium("upgrade").splitlines()[-1].startswith("⚠️  You maybe need to restart")
    assert cluster.release()["chart"]["metadata"]["version"] == DEFAULT
    assert cluster.config()["debug"] == "true"

    cluster.wait_for_rollout()
    agents = cluster.pod_uids("k8s-app=cilium")
    cluster.patch(CONFIG, {"data": {"enable-ipv4": "false", "by-hand": "kept"}})
    cilium("upgrade", "--reset-values", "--history-max", "2")
    cluster.wait_for_rollout()
    expected = {"debug": "false", "cluster-name": "default", "enable-ipv4": "true", "by-hand": "kept"}
    assert expected.items() <= cluster.config().items()
    assert [revision["version"] for revision in cluster.revisions()] == [2, 3]
    assert cluster.pod_uids("k8s-app=cilium") == agents
    assert {config["debug"] for config in cluster.agent_configs().values()} == {"true"}

    cilium("uninstall")
    assert cluster.release() is None
    assert cluster.config() == {}
    assert "not found" in cilium("uninstall", code=1)


def test_without_kube_proxy_agents_get_the_kubeconfig_address_even_on_upgrade(lab, cilium):
    lab.cluster.reset(kube_proxy=False)
    cilium("install", values={"k8sServiceHost": "api.lab.test", "kubeProxyReplacement": False})
    stored = lab.cluster.release()["config"]
    assert (stored["k8sServiceHost"], stored["k8sServicePort"]) == ("api.lab.test", lab.cluster.port)
    cilium("upgrade")
    stored = lab.cluster.release()["config"]
    assert (stored["k8sServiceHost"], stored["kubeProxyReplacement"]) == ("127.0.0.1", True)


def test_dry_runs_write_nothing_and_regenerate_secrets(lab, cilium):
    values = {"hubble": {"relay": {"enabled": True}, "ui": {"enabled": True}}, "rollOutCiliumPods": True}
    first = list_objects(cilium("install", "--dry-run", values=values))
    assert lab.cluster.writes() == []
    selectors = {
        name: o["spec"]["selector"]["matchLabels"]
        for (kind, name), o in first.items()
        if "template" in o.get("spec", {})
    }
    assert selectors == {
        **{name: {"k8s-app": name} for name in ("cilium", "cilium-envoy", "hubble-relay", "hubble-ui")},
        "cilium-operator": {"io.cilium/app": "operator", "name": "cilium-operator"},
    }
    agent = first["DaemonSet", "cilium"]["spec"]
    assert agent["updateStrategy"]["rollingUpdate"]["maxUnavailable"] == 2
    assert "cilium.io/cilium-configmap-checksum" in agent["template"]["metadata"]["annotations"]
    assert agent["template"]["spec"]["containers"][0]["image"].startswith(
        f"quay.io/cilium/cilium:v{DEFAULT}@sha256:"
    )

    cilium("install", values=values)
    mark = lab.cluster.mark()
    manifest, _, hint = cilium("upgrade", "--dry-run").rstrip().rpartition("\n")
    assert hint.startswith("⚠️")
    assert lab.cluster.writes(mark) == []
    stored = list_objects(lab.cluster.release()["manifest"])
    changed = {name for (kind, name), obj in list_objects(manifest).items() if obj != stored[kind, name]}
    assert changed == {"cilium-ca", "hubble-server-certs", "hubble-relay-client-certs"}


def test_charts_that_are_not_embedded(lab, cilium):
    def image(*flags):
        agent = list_objects(cilium("install", "--dry-run", *flags))["DaemonSet", "cilium"]
        return agent["spec"]["template"]["spec"]["containers"][0]["image"]

    assert "helm.cilium.io" in cilium("install", "--dry-run", "--version", "1.20.99", code=1)
    assert ":v1.20.0@" in image("--version", "1.20.0", "--repository", lab.mirror.chart_repository)
    cilium("install", "--dry-run", "--chart-directory", lab.chart_archive("1.19.6"), code=1)
    subprocess.run(["tar", "-xzf", lab.chart_archive("1.19.6"), "-C", lab.folder], check=True)
    assert ":v1.19.6@" in image("--version", "1.18.0", "--chart-directory", lab.folder / "cilium")


def test_preflight_is_a_second_release_that_shares_no_object(cilium):
    values = {"preflight": {"enabled": True}, "agent": False, "operator": {"enabled": False}}
    check = list_objects(
        cilium("install", "--dry-run", "--helm-release-name", "cilium-preflight", values=values)
    )
    assert {
        ("DaemonSet", "cilium-pre-flight-check"),
        ("Deployment", "cilium-pre-flight-check"),
    } <= check.keys()
    assert not check.keys() & list_objects(cilium("install", "--dry-run")).keys()


def test_status_reports_faults_and_still_exits_zero(lab, cilium):
    def errors():
        report = json.loads(cilium("status", "-o", "json", "--wait-duration=60s"))
        return [text for pods in report["errors"].values() for pod in pods.values() for text in pod["Errors"]]

    cilium("status", "-o", "json", code=1)
    cilium("install")
    lab.cluster.wait_for_rollout()
    assert errors() == []
    lab.cluster.faults.unhealthy(lambda pod, _: pod["spec"]["nodeName"] == "node2", "maps are full")
    assert errors() == ["Cilium: maps are full"]
    lab.cluster.faults.no_exec()
    assert sum(text.startswith("unable to retrieve cilium status") for text in errors()) == 3
    lab.cluster.faults.clear()
    lab.cluster.faults.stall()
    wait_for(lambda: "3 pods of DaemonSet cilium are not ready" in errors())
