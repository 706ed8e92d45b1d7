import os
from pathlib import Path

import pytest

from pyinfra_cilium.cilium.checks import gateway
from pyinfra_cilium.cilium.objects.gateway import (
    GATEWAY_GROUP,
    check_bundle,
    compute_gateway_stamp,
    list_crds,
    provided,
    select_gateway_bundle,
)
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.yaml_loader import parse_trusted
from pyinfra_cilium.kube.objects import ApiResource
from tests.cilium.objects.support import build_settings, checked, cluster, ids

ON = {"gatewayAPI": {"enabled": True}}
PLURALS = {"GatewayClass": "gatewayclasses", "BackendTLSPolicy": "backendtlspolicies"}


def install(**fields):
    return {"gateway_api_enabled": True} | {f"gateway_api_{key}": value for key, value in fields.items()}


def having(version, channel="standard"):
    notes = {f"{GATEWAY_GROUP}/bundle-version": f"v{version}", f"{GATEWAY_GROUP}/channel": channel}
    crds, served = [], {}
    for kind, versions in provided(version, channel).items():
        plural = PLURALS.get(kind, f"{kind.lower()}s")
        metadata = {"name": f"{plural}.{GATEWAY_GROUP}", "annotations": notes}
        crds.append(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": metadata,
            }
        )
        served[GATEWAY_GROUP, kind] = ApiResource(plural, True, tuple(versions))
    return cluster(*crds, served=served)


def bundle_for(data, observed=None, version="1.19.5"):
    return select_gateway_bundle(build_settings(data), observed or cluster(), version, ON)


@pytest.mark.parametrize(
    ("cilium", "file"),
    [
        ("1.16.9", "v1.1.0/experimental"),
        ("1.17.0", "v1.2.0/standard"),
        ("1.18.0", "v1.3.0/standard"),
        ("1.19.5", "v1.4.1/standard"),
    ],
)
def test_the_default_bundle_is_pinned_passes_and_goes_in_once(cilium, file):
    bundle = bundle_for(install(), version=cilium)
    assert bundle.source.endswith(f"/gateway-api/releases/download/{file}-install.yaml")
    assert len(bundle.sha256) == 64
    assert checked(gateway, install(), cluster(), cilium, ON) == []
    after = having(bundle.version, bundle.channel)
    assert bundle_for(install(), after, cilium) is None
    assert (
        compute_gateway_stamp(cluster(), bundle)
        == compute_gateway_stamp(after, None)
        != compute_gateway_stamp(cluster(), None)
    )


def test_what_is_unset_follows_the_cluster():
    assert bundle_for({}) is None
    assert bundle_for(install(), having("1.5.1", "experimental")) is None
    assert bundle_for(install(), having("1.2.0", "experimental")).channel == "experimental"


@pytest.mark.parametrize(
    ("data", "observed", "cilium", "found"),
    [
        ({}, cluster(), "1.19.5", ["gateway-crds"]),
        ({}, Observed(), "1.19.5", []),
        ({}, having("1.2.0"), "1.19.5", []),
        ({}, having("1.4.1"), "1.20.0", ["gateway-crds"]),
        ({}, having("1.5.1"), "1.19.5", ["gateway-tlsroute"]),
        ({}, having("1.6.1"), "1.20.0", []),
        (install(version="1.5.1"), cluster(), "1.19.5", ["gateway-tlsroute"]),
        (install(version="1.5.1", channel="experimental"), cluster(), "1.19.5", []),
        (install(channel="standard"), cluster(), "1.16.9", ["gateway-crds"]),
        (install(version="1.3.0"), having("1.4.1"), "1.19.5", ["gateway-downgrade"]),
        (install(channel="standard"), having("1.4.1", "experimental"), "1.19.5", ["gateway-channel"]),
        (install(version="9.0.0"), cluster(), "1.20.0", ["gateway-digest"]),
        (install(version="9.0.0", sha256="a" * 64), cluster(), "1.20.0", []),
        (install(version="9.0.0", url="files/bundle.yaml"), cluster(), "1.20.0", []),
    ],
)
def test_findings(data, observed, cilium, found):
    assert ids(checked(gateway, data, observed, cilium, ON)) == found


def test_the_tlsroute_refusal_names_both_ways_out_and_needs_the_controller():
    (finding,) = checked(gateway, install(version="1.5.0"), values=ON)
    assert 'gateway_api_version="1.4.1", or gateway_api_channel="experimental"' in finding.message
    assert checked(gateway, install(version="1.5.0")) == []


def test_a_file_must_hold_the_bundle_that_was_checked():
    bundle = bundle_for(install(url="bundle.yaml"))
    assert check_bundle(bundle, having("1.4.1").objects.values()) == []
    assert "holds v1.5.1 standard" in check_bundle(bundle, having("1.5.1").objects.values())[0].message


@pytest.mark.skipif(not os.environ.get("GATEWAY_API_CRDS"), reason="needs GATEWAY_API_CRDS")
@pytest.mark.parametrize("version", ["1.4.1", "1.5.1", "1.6.1"])
def test_the_table_agrees_with_the_real_standard_bundles(version):
    paths = Path(os.environ["GATEWAY_API_CRDS"], f"gateway-api-v{version}").iterdir()
    objects = [obj for path in paths for obj in parse_trusted(path.read_text())]
    served = {
        crd["spec"]["names"]["kind"]: {each["name"] for each in crd["spec"]["versions"] if each["served"]}
        for crd in objects
        if crd["kind"] == "CustomResourceDefinition"
    }
    table = provided(version, "standard")
    assert list_crds(objects).keys() == table.keys()
    assert all(table[kind] <= served[kind] for kind in table)
    assert "v1alpha2" not in served.get("TLSRoute", ())
