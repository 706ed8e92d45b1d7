"""Our field table and every rendered form, against the real CRDs."""

import os
from pathlib import Path

import pytest

from lab.process import wait_for
from pyinfra_cilium.cilium.objects import fields
from pyinfra_cilium.cilium.objects.kinds import KINDS
from pyinfra_cilium.cilium.versions import MINORS
from pyinfra_cilium.core.nested_dict import contains
from pyinfra_cilium.core.schema import Constrained, Field, Labels
from pyinfra_cilium.core.yaml_loader import parse_trusted
from tests.cilium.objects.support import ALL, SHORT, long_form, objects_of, policy

pytestmark = pytest.mark.skipif(not os.environ.get("CILIUM_CRDS"), reason="needs CILIUM_CRDS")


def real_crds(minor):
    folder = Path(os.environ["CILIUM_CRDS"], "{}.{}".format(*minor))
    paths = {kind: folder / f"{row.plural}.yaml" for kind, row in KINDS.items()}
    return {kind: parse_trusted(path.read_text())[0] for kind, path in paths.items() if path.exists()}


def differences(shape, schema, minor, path):
    shape = shape.shape if isinstance(shape, Constrained) else shape
    if isinstance(shape, dict):
        wrapped = {key: f if isinstance(f, Field) else Field(f) for key, f in shape.items()}
        present = {key: f for key, f in wrapped.items() if f.since <= minor <= (f.until or minor)}
        for key in present.keys() ^ schema["properties"].keys():
            yield f"{path}.{key} presence"
        for key in present.keys() & schema["properties"].keys():
            if present[key].required != (key in schema.get("required", ())):
                yield f"{path}.{key} required"
            yield from differences(present[key].shape, schema["properties"][key], minor, f"{path}.{key}")
    elif isinstance(shape, list):
        yield from differences(shape[0], schema["items"], minor, path)
    elif isinstance(shape, range):
        limits = schema.get("minimum", shape[0]), schema.get("maximum", shape[-1])
        if (schema["type"], limits) != ("integer", (shape[0], shape[-1])):
            yield f"{path} range"
    elif isinstance(shape, tuple):
        if set(shape) != set(schema.get("enum", shape)):
            yield f"{path} words"
    elif schema["type"] != (
        "object" if isinstance(shape, Labels) else "boolean" if shape is fields.flag else "string"
    ):
        yield f"{path} type"


@pytest.mark.parametrize("minor", MINORS, ids=str)
def test_the_table_has_exactly_the_fields_of_the_crds(minor):
    crds, found = real_crds(minor), set()
    assert ("CiliumBGPPeeringPolicy" in crds) == MINORS[minor].peering_policy
    for kind, crd in crds.items():
        (stored,) = (version for version in crd["spec"]["versions"] if version["storage"])
        assert KINDS[kind].api_version(MINORS[minor].patch) == f"cilium.io/{stored['name']}"
        schema = stored["schema"]["openAPIV3Schema"]["properties"]["spec"]
        found |= set(differences(fields.SPECS[kind], schema, minor, "spec"))
    # The BGP checks refuse the first two; the last is of no use without addresses.
    expected = {"spec.advertisements.advertisementType words"} if minor < (1, 19) else set()
    if minor == (1, 16):
        expected |= {
            "spec.bgpInstances.peers.peerASN range",
            "spec.advertisements.service.addresses required",
        }
    assert found == expected


def every_form():
    rule = {
        "selectorType": "CiliumLoadBalancerIPPool",
        "communities": {"standard": ["1:2"], "large": ["1:2:3"]},
    }
    neighbor = {"peerAddress": "2001:db8::1/128", "peerPort": "1179", "advertisedPathAttributes": [rule]}
    override = {
        "name": "main",
        "routerID": "10.0.0.1",
        "peers": [{"name": "r1", "localAddress": "2001:db8::2"}],
    }
    neighbors = [{"peer_address": "2001:db8::1", "peer_asn": 4200000000, "password": "x"}]
    return {
        **SHORT,
        **long_form(peer={"peerConfigRef": {"name": "tor", "group": "cilium.io"}}),
        **policy(neighbor, {"exportPodCIDR": "yes", "podIPPoolSelector": ALL}, name="long" * 20),
        "cilium_bgp_neighbors": neighbors,
        "cilium_bgp_node_config_overrides": [{"name": "node1", "spec": {"bgpInstances": [override]}}],
        "cilium_l2_announcement_policies": [{"name": "lan", "interfaces": "^eth", "loadBalancerIPs": "true"}],
        "cilium_loadbalancer_ip_pools": [
            {
                "name": "7",
                "cidrs": ["2001:db8:1::/112"],
                "ranges": [{"start": "10.0.0.1"}],
                "allowFirstLastIPs": False,
            }
        ],
    }


def test_a_real_api_server_keeps_every_field_of_every_form(lab):
    cluster = lab.cluster
    for minor, row in MINORS.items():
        crds = real_crds(minor).values()
        paths = [cluster.path(crd) for crd in crds]
        for crd in crds:
            cluster.apply(crd)
        for path in paths:
            wait_for(lambda path=path: "Established" in str(cluster.get(path).get("status")))
        for obj in objects_of(every_form(), row.patch).values():
            assert contains(cluster.apply(obj), obj), (minor, obj["kind"])
        for path in paths:
            cluster.delete(path)
        wait_for(lambda paths=paths: not any(map(cluster.get, paths)))
