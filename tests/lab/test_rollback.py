"""A rollback finishes whatever fails in it, and leaves the data of other writers alone."""

import base64
import random

import pytest

from lab.process import wait_for
from tests.lab.support import (
    SECRETS,
    assert_no_changes,
    build_config_map,
    kill_run,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
    start_deploy,
)

PROBE_TIMEOUT = {"cilium_timeout": 4}
MAPS = "/api/v1/namespaces/default/configmaps"
POLICY_PATH = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies/deny"
POLICY = {
    "apiVersion": "networking.k8s.io/v1",
    "kind": "NetworkPolicy",
    "metadata": {"name": "deny", "namespace": "default"},
    "spec": {"podSelector": {}},
}


def build_data(*manifests):
    return PROBE_TIMEOUT | {"cilium_manifests": list(manifests)}


def install(lab, *manifests):
    """Afterwards, pod traffic fails for as long as `POLICY` exists."""
    run_expecting_success(lab, {"cilium_manifests": list(manifests)})
    lab.cluster.faults.drop("pod", lambda *_: lab.cluster.get(POLICY_PATH))


def run_harmful_change(lab, manifests, during_probes):
    run = start_deploy(lab, build_data(POLICY, *manifests))
    run.wait_for_output("probing traffic on")
    during_probes()
    result = run.wait()
    assert result.code == 1, result
    assert lab.cluster.get(POLICY_PATH) is None
    return result.output


def list_journal_secrets(lab):
    return [name for item in lab.cluster.items(SECRETS) if "journal" in (name := item["metadata"]["name"])]


def test_immutable_object_stops_no_other_action_and_no_later_run(lab):
    install(lab, build_config_map("frozen", a="1"), build_config_map("other", a="1"))
    frozen = build_config_map("frozen", a="2") | {"immutable": True}
    output = run_harmful_change(lab, [frozen, build_config_map("other", a="2")], lambda: None)
    assert output.count("not restored: ConfigMap/default/frozen") == 1
    assert lab.cluster.get(f"{MAPS}/other")["data"] == {"a": "1"}
    assert_no_changes(lab, build_data(frozen, build_config_map("other", a="1")))


def test_object_is_restored_after_deletion_of_policy_that_cut_off_its_webhook(lab):
    install(lab, build_config_map("guarded", a="1"))
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["configmaps"]}
    hook = {
        "name": "guard.example.test",
        "clientConfig": {"url": f"https://127.0.0.1:{lab.dead_port}"},
        "rules": [rule],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    webhook = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "guard"},
        "webhooks": [hook],
    }
    run = start_deploy(lab, build_data(POLICY, build_config_map("guarded", a="2")))
    run.wait_for_output("probing traffic on")
    lab.cluster.apply(webhook)
    wait_for(lambda: not lab.cluster.get(POLICY_PATH), 60)
    assert lab.cluster.get(f"{MAPS}/guarded")["data"] == {"a": "2"}
    lab.cluster.delete(lab.cluster.path(webhook))
    assert run.wait().code == 1
    assert lab.cluster.get(f"{MAPS}/guarded")["data"] == {"a": "1"}


def test_large_secrets_are_applied_and_rolled_back(lab):
    def build_secrets(seed):
        content = (base64.b64encode(random.Random(seed + i).randbytes(400_000)).decode() for i in range(3))
        return [build_config_map(f"large-{i}", a=text) | {"kind": "Secret"} for i, text in enumerate(content)]

    install(lab, *build_secrets(0))
    run_expecting_success(lab, build_data(*build_secrets(10)))
    run_harmful_change(lab, build_secrets(20), lambda: wait_for(lambda: len(list_journal_secrets(lab)) > 1))
    assert list_journal_secrets(lab) == []
    assert_no_changes(lab, build_data(*build_secrets(10)))


def test_rollback_of_node_labels_keeps_cordon_and_recreates_no_node(lab):
    def cordon_and_delete():
        lab.cluster.patch("/api/v1/nodes/node2", {"spec": {"unschedulable": True}})
        lab.cluster.delete("/api/v1/nodes/node3")

    install(lab)
    nodes = [
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"rack": "a"}}}
        for name in ("node2", "node3")
    ]
    output = run_harmful_change(lab, nodes, cordon_and_delete)
    node = lab.cluster.get("/api/v1/nodes/node2")
    assert node["spec"]["unschedulable"]
    assert "rack" not in node["metadata"]["labels"]
    assert lab.cluster.get("/api/v1/nodes/node3") is None
    assert "not restored: Node/node3: another writer deleted it" in output


def test_rollback_restores_list_item_field_and_keeps_foreign_one(lab):
    def build_deployment(value):
        container = {"name": "web", "image": "web:1", "env": [{"name": "A", "value": value}]}
        template = {"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}}
        spec = {"replicas": 0, "selector": {"matchLabels": {"app": "web"}}, "template": template}
        metadata = {"name": "web", "namespace": "default"}
        return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}

    def change_image():
        deployment = build_deployment("2")
        deployment["spec"]["template"]["spec"]["containers"][0]["image"] = "web:foreign"
        lab.cluster.patch(path, {"spec": {"template": deployment["spec"]["template"]}})

    path = "/apis/apps/v1/namespaces/default/deployments/web"
    install(lab, build_deployment("1"))
    run_harmful_change(lab, [build_deployment("2")], change_image)
    [container] = lab.cluster.get(path)["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "web:foreign"
    assert container["env"] == [{"name": "A", "value": "1"}]


@pytest.mark.parametrize("is_finalizer_removed", [True, False])
def test_pruned_object_with_finalizer_is_recreated_or_reported_as_lost(lab, is_finalizer_removed):
    install(lab, build_config_map("pruned", a="1"))
    lab.cluster.patch(f"{MAPS}/pruned", {"metadata": {"finalizers": ["example.test/keep"]}})
    run = start_deploy(lab, build_data(POLICY))
    run.wait_for_output("undoing the change")
    if is_finalizer_removed:
        wait_for(lambda: not lab.cluster.get(POLICY_PATH))
        lab.cluster.patch(f"{MAPS}/pruned", {"metadata": {"finalizers": None}})
    output = run.wait().output
    assert ("not restored: ConfigMap/default/pruned" in output) != is_finalizer_removed
    assert ("deletionTimestamp" in lab.cluster.get(f"{MAPS}/pruned")["metadata"]) != is_finalizer_removed
    lab.cluster.patch(f"{MAPS}/pruned", {"metadata": {"finalizers": None}})


def test_resumed_run_lists_actions_and_keeps_foreign_data(lab):
    install(lab, build_config_map("edited", a="1", b="1"))
    changed = [
        build_config_map("edited", a="2", b="2"),
        build_config_map("extended", a="1"),
        build_config_map("replaced", a="1"),
    ]
    run = start_deploy(lab, build_data(POLICY, *changed))
    run.wait_for_output("probing traffic on")
    kill_run(lab, run)
    lab.cluster.patch(f"{MAPS}/edited", {"data": {"mine": "1"}})
    lab.cluster.patch(f"{MAPS}/extended", {"data": {"mine": "1"}})
    lab.cluster.delete(f"{MAPS}/replaced")
    lab.cluster.apply(build_config_map("replaced", mine="1"))

    plan = run_dry(lab, build_data(POLICY, *changed))
    for name in ("edited", "extended", "replaced"):
        assert f"if the unfinished change fails: ConfigMap/default/{name}" in plan
    run_expecting_failure(lab, build_data(POLICY, *changed))
    assert {item["metadata"]["name"]: item["data"] for item in lab.cluster.items(MAPS)} == {
        "edited": {"a": "1", "b": "1", "mine": "1"},
        "extended": {"mine": "1"},
        "replaced": {"mine": "1"},
    }
