"""Any valid Unicode reaches the cluster unchanged."""

from tests.lab.support import assert_no_changes, build_config_map, run_expecting_success

TEXT = "🚀 👩‍💻 é 日本語 \u2028 \x85 \ufeff end"


def test_unicode_in_manifests_and_values_is_applied_and_then_unchanged(lab):
    data = {
        "cilium_manifests": [build_config_map("banner", text=TEXT)],
        "cilium_extra_values": {"podAnnotations": {"note": "🚀 日本語"}},
    }
    run_expecting_success(lab, data)
    assert lab.cluster.get("/api/v1/namespaces/default/configmaps/banner")["data"]["text"] == TEXT
    assert lab.cluster.pods("k8s-app=cilium")[0]["metadata"]["annotations"]["note"] == "🚀 日本語"
    assert_no_changes(lab, data)
