"""Only what is ours, and what nothing uses, is pruned."""

import base64
import json

from tests.lab.support import (
    BGP,
    SECRETS,
    assert_no_changes,
    build_config_map,
    get_agent_config_values,
    run_expecting_success,
)

MAPS = "/api/v1/namespaces/default/configmaps"
WEB = "/apis/apps/v1/namespaces/default/deployments/web"
KEY = "1+ rfc4106(gcm(aes)) " + "ab12" * 10 + " 128"


def build_partial_object(api_version, kind, name, **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}}


def build_secret(name, **data):
    return build_partial_object("v1", "Secret", name, namespace="kube-system") | {"stringData": data}


def make_web(lab, manager):
    pod = {
        "metadata": {"labels": {"app": "web"}},
        "spec": {"containers": [{"name": "web", "image": "web:1"}]},
    }
    spec = {"replicas": 0, "selector": {"matchLabels": {"app": "web"}}, "template": pod}
    web = build_partial_object("apps/v1", "Deployment", "web", namespace="default") | {"spec": spec}
    return lab.cluster.request("POST", f"{WEB.rpartition('/')[0]}?fieldManager={manager}", web)


def test_preexisting_object_loses_our_fields_and_is_not_pruned(lab):
    spec = make_web(lab, "kubectl-create")["spec"]
    lab.cluster.apply(build_config_map("shared", theirs="1"), manager="kubectl")
    lab.cluster.apply(build_config_map("restated", all="1"), manager="kubectl")
    lab.cluster.apply(build_config_map("corefile", only="theirs"), manager="kubeadm")
    listed = [
        build_partial_object("v1", "Node", "node2", labels={"rack": "a"}),
        build_partial_object("v1", "Namespace", "default", labels={"rack": "a"}),
        build_partial_object("apps/v1", "Deployment", "web", namespace="default", annotations={"rack": "a"}),
        build_config_map("shared", ours="2"),
        build_config_map("restated", all="1"),
        build_config_map("corefile", only="ours"),
        build_config_map("new", all="1"),
    ]
    run_expecting_success(lab, {"cilium_manifests": listed})
    assert lab.cluster.get(f"{MAPS}/shared")["data"] == {"theirs": "1", "ours": "2"}
    assert lab.cluster.get("/api/v1/nodes/node2")["metadata"]["labels"]["rack"] == "a"
    assert_no_changes(lab, {"cilium_manifests": listed})

    assert "it was there before us, so it stays" in run_expecting_success(lab, {"cilium_manifests": []})
    for path in ("/api/v1/nodes/node2", "/api/v1/namespaces/default", WEB, f"{MAPS}/corefile"):
        metadata = lab.cluster.get(path)["metadata"]
        marks = {*metadata.get("labels", ()), *metadata.get("annotations", ())}
        assert [mark for mark in marks if mark.startswith(("rack", "pyinfra"))] == []
    assert lab.cluster.get(WEB)["spec"] == spec
    left = {item["metadata"]["name"]: item["data"] for item in lab.cluster.items(MAPS)}
    assert left == {"shared": {"theirs": "1"}, "corefile": {"only": "ours"}}
    assert_no_changes(lab, {"cilium_manifests": []})


def test_referenced_object_is_written_first_and_not_pruned(lab):
    ipsec = BGP | {"cilium_encryption_enabled": True}
    run_expecting_success(
        lab,
        ipsec
        | {
            "cilium_manifests": [
                build_secret("cilium-ipsec-keys", keys=KEY),
                build_secret("tor", password="x"),
            ]
        },
    )
    assert get_agent_config_values(lab, "enable-ipsec") == {"true"}

    theirs = build_partial_object("cilium.io/v2", "CiliumBGPPeerConfig", "theirs") | {
        "spec": {"authSecretRef": "tor"}
    }
    lab.cluster.apply(theirs)
    output = assert_no_changes(lab, ipsec | {"cilium_manifests": []})
    assert (
        "cilium-ipsec-keys has left the inventory, but is kept since DaemonSet/kube-system/cilium" in output
    )
    assert "tor has left the inventory, but is kept since CiliumBGPPeerConfig/theirs" in output

    run_expecting_success(
        lab,
        BGP | {"cilium_encryption_enabled": False, "cilium_manifests": [], "cilium_allow": ["interruption"]},
    )
    assert [bool(lab.cluster.get(f"{SECRETS}/{name}")) for name in ("cilium-ipsec-keys", "tor")] == [
        False,
        True,
    ]


def test_secret_annotations_do_not_depend_on_values(lab):
    deploy = lab.script("""
        from pyinfra import host
        from pyinfra_cilium.operations import kubernetes
        kubernetes.resources(manifests=[host.data.login], owner="logins")
    """)
    seen = []
    for data in ({"password": "one", "user": "me"}, {"password": "two", "user": "me"}, {"password": "two"}):
        run_expecting_success(lab, {"login": build_secret("login", **data)}, deploy=deploy)
        live = lab.cluster.get(f"{SECRETS}/login")
        assert {key: base64.b64decode(text).decode() for key, text in live["data"].items()} == data
        seen.append(json.dumps(live["metadata"]["annotations"]))
    assert seen[0] == seen[1]
