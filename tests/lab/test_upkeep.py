"""What an upgrade, or the passing of time, asks of a running Cilium."""

import base64
import socket
from datetime import UTC, datetime, timedelta

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lab.cluster import Cluster
from lab.sim.objects import image, is_agent
from pyinfra_cilium.cilium.versions import MINORS
from tests.lab.support import (
    SECRETS,
    assert_no_changes,
    assert_rejected,
    get_pod_uids,
    get_problem_ids,
    list_revision_versions,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def build_certificate(days_left, issuer="Cilium CA"):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={issuer}")
    end = datetime.now(UTC) + timedelta(days=days_left)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, end - timedelta(days=365), end)
    return base64.b64encode(
        builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    ).decode()


def test_hubbles_certificates_are_renewed_in_their_last_month(lab):
    run_expecting_success(lab)
    server, before = f"{SECRETS}/hubble-server-certs", get_pod_uids(lab)
    authority = lab.cluster.get(f"{SECRETS}/cilium-ca")["data"]
    lab.cluster.patch(server, {"data": {"tls.crt": build_certificate(31)}})
    assert_no_changes(lab)
    lab.cluster.patch(server, {"data": {"tls.crt": (old := build_certificate(29))}})
    date = f"valid until {datetime.now(UTC) + timedelta(days=29):%Y-%m}"
    assert date in run_expecting_failure(lab, deploy="deploys/status.py")
    assert "is renewed" in run_expecting_success(lab)
    assert lab.cluster.get(server)["data"]["tls.crt"] != old
    assert (get_pod_uids(lab), lab.cluster.get(f"{SECRETS}/cilium-ca")["data"]) == (before, authority)
    assert_no_changes(lab)


def test_the_authority_is_renewed_only_if_the_chart_made_it(lab):
    run_expecting_success(lab)
    authority, server = f"{SECRETS}/cilium-ca", f"{SECRETS}/hubble-server-certs"
    lab.cluster.patch(authority, {"data": {"ca.crt": build_certificate(5, "Our Company")}})
    assert "is yours to renew" in assert_no_changes(lab)
    lab.cluster.patch(authority, {"data": {"ca.crt": build_certificate(5)}})
    before = [lab.cluster.get(path)["data"] for path in (authority, server)]
    run_expecting_success(lab)
    assert not [path for path in (authority, server) if lab.cluster.get(path)["data"] in before]
    assert_no_changes(lab)


def test_minor_upgrade_lists_new_defaults_and_sets_compatibility(lab):
    run_expecting_success(lab, {"cilium_version": MINORS[1, 18].patch})
    target = {"cilium_version": "1.19.5", "cilium_debug": True}
    rows = [" ".join(line.split()) for line in run_dry(lab, target).splitlines()]
    assert [row for row in rows if "mesh-auth-enabled" in row] == [
        "~ new default mesh-auth-enabled: true → false"
    ]
    assert "~ cilium-config debug: false → true" in rows
    run_expecting_success(lab, target)
    assert lab.cluster.release()["config"]["upgradeCompatibility"] == "1.18"
    assert_no_changes(lab, target)


def test_intermediate_versions_and_rollback_run_with_new_gateway_crds(lab):
    def bundle(release):
        text = yaml.dump_all(lab.gateway_crds(release), Dumper=yaml.CSafeDumper)
        return {"gateway_api_url": lab.script(text, f"{release}.yaml")}

    def lacks_the_old_tlsroute(pod, _):
        crd = (
            "operator" in image(pod)
            and "v1.19" in image(pod)
            and lab.cluster.get(f"{CRDS}/tlsroutes.gateway.networking.k8s.io")
        )
        return crd and not any(v["served"] and v["name"] == "v1alpha2" for v in crd["spec"]["versions"])

    data = {
        "gateway_api_enabled": True,
        "cilium_gateway_api_enabled": True,
        "cilium_kube_proxy_replacement": True,
    }
    run_expecting_success(lab, data | bundle("v1.4.1") | {"cilium_version": "1.19.3"})
    lab.cluster.faults.crash(lacks_the_old_tlsroute)
    lab.cluster.faults.crash(lambda pod, _: is_agent(pod) and "v1.20" in image(pod))
    target = {"cilium_version": "1.20.0", "gateway_api_version": "1.6.1"}
    stop = MINORS[1, 19].patch
    assert f"rolled back: Cilium {stop}" in run_expecting_failure(lab, data | bundle("v1.6.1") | target)
    assert list_revision_versions(lab) == ["1.19.3", stop, "1.20.0", stop]


def test_a_new_api_endpoint_must_answer_the_hosts(lab):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
    assert f"nothing answers cp1 at {closed}" in assert_rejected(lab, {"cilium_api_endpoint": closed})
    run_dry(lab, {"cilium_api_endpoint": lab.mirror.url})


def test_meshed_clusters_of_one_inventory_are_compared(lab, tmp_path):
    other = Cluster(tmp_path / "west")
    try:
        other.reset()
        hosts = [
            (lab.host("e"), {"cilium_cluster": "east"}),
            (lab.host("w", cluster=other), {"cilium_cluster": "west"}),
        ]
        assert get_problem_ids(
            assert_rejected(
                lab, {"cilium_extra_values": {"clustermesh": {"useAPIServer": True}}}, hosts=hosts
            )
        ) == {"mesh"}
    finally:
        other.close()
