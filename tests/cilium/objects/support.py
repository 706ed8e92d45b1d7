"""Inventories and clusters for the tests of the objects beside the release."""

from dataclasses import replace

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects.assemble import build_manifests
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.core.nested_dict import merge_trees
from pyinfra_cilium.kube.objects import Node, Ref

SHORT = {
    "cilium_bgp": True,
    "cilium_bgp_my_asn": "64513",
    "cilium_bgp_peer_asn": 64512,
    "cilium_bgp_peer_address": "192.0.2.1",
    "cilium_bgp_lb_cidr": "198.51.100.0/24",
}
ALL = {"matchExpressions": [{"key": "somekey", "operator": "NotIn", "values": ["never-used-value"]}]}
NODES = [
    Node(f"node{n}", addresses=(f"192.0.2.1{n}",), labels={"rack": rack}) for n, rack in enumerate("aab", 1)
]


def cluster(*objects, **fields):
    observed = Observed(kubernetes="v1.34.1", nodes=NODES, objects={Ref.of(obj): obj for obj in objects})
    return replace(observed, **fields)


def build_settings(data):
    settings, findings = load_cluster({"cp1": data})
    assert findings == []
    return settings


def built(data, version="1.19.5", values=None):
    return build_manifests(build_settings(data), version, values or {})


def objects_of(data, version="1.19.5", values=None):
    """By "Kind/name", of an inventory that has no fault."""
    manifests, findings = built(data, version, values)
    assert findings == []
    return {str(Ref.of(obj)): obj for obj in manifests.objects}


def checked(module, data, observed=None, version="1.19.5", values=None):
    settings, observed = build_settings(data), observed or cluster()
    manifests, findings = build_manifests(settings, version, values or {})
    return [*findings, *module.check(Desired(settings, version, values or {}, manifests), observed)]


def ids(findings):
    return [finding.id for finding in findings]


def live(kind, name, spec, **metadata):
    return {"apiVersion": "cilium.io/v2", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def ours(obj):
    return merge_trees(obj, {"metadata": {"labels": {"pyinfra-cilium/owner": "cilium"}}})


def long_form(peer=(), instance=(), config=(), peer_config=(), entry=()):
    """Sound BGP objects, with the given fields changed. None removes a field."""
    router = {"name": "r1", "peerASN": 64512, "peerAddress": "192.0.2.1", "peerConfigRef": {"name": "tor"}}
    main = {"name": "main", "localASN": 64513, "peers": [router | dict(peer)]} | dict(instance)
    family = {"afi": "ipv4", "safi": "unicast", "advertisements": {"matchLabels": {"advertise": "bgp"}}}
    services = {"advertisementType": "Service", "service": {"addresses": ["LoadBalancerIP"]}, "selector": ALL}
    return {
        "cilium_bgp_cluster_configs": [{"name": "bgp", "spec": {"bgpInstances": [main]} | dict(config)}],
        "cilium_bgp_peer_configs": [{"name": "tor", "spec": {"families": [family]} | dict(peer_config)}],
        "cilium_bgp_advertisements": [
            {
                "name": "lb",
                "labels": {"advertise": "bgp"},
                "spec": {"advertisements": [services | dict(entry)]},
            }
        ],
    }


def policy(neighbor=(), router=(), name="old"):
    neighbors = [{"peerAddress": "192.0.2.1/24", "peerASN": 64512} | dict(neighbor)]
    routers = [{"localASN": 64513, "serviceSelector": ALL, "neighbors": neighbors} | dict(router)]
    return {"cilium_bgp_peering_policies": [{"name": name, "spec": {"virtualRouters": routers}}]}
