"""A CiliumBGPPeeringPolicy (v1) as the equivalent v2 items."""

from ipaddress import ip_interface

from pyinfra_cilium.cilium.objects.fields import TIMERS
from pyinfra_cilium.cilium.objects.kinds import ADVERTISEMENT, CLUSTER_CONFIG, PEER_CONFIG, POOL
from pyinfra_cilium.cilium.objects.reader import VersionedReader
from pyinfra_cilium.cilium.objects.spans import build_slug
from pyinfra_cilium.core.nested_dict import Json, compute_digest

# v1 sets attributes by neighbour, so each neighbour gets an advertisement that only it selects.
_LABEL = "pyinfra-cilium/advertise"
_DEFAULT_FAMILIES = [{"afi": "ipv4", "safi": "unicast"}, {"afi": "ipv6", "safi": "unicast"}]
_NO_EQUIVALENT = "bgp-v1-field"


def convert_peering_policy(reader: VersionedReader, policy: Json, path: str) -> dict[str, list[Json]]:
    """The items by kind. A field that v2 cannot express is refused through the reader."""
    advertisements, peer_configs, instances = [], [], []
    for r, router in enumerate(policy["spec"]["virtualRouters"]):
        here, asn, peers = f"{path}.spec.virtualRouters[{r}]", router["localASN"], []
        if asn == 0:
            reader.refuse(f"{here}.localASN", "BGP v2 has no ASN 0; set the nodes' ASN", _NO_EQUIVALENT)
        for n, neighbor in enumerate(router["neighbors"]):
            address = str(ip_interface(neighbor["peerAddress"]).ip)
            name = _shorten(f"{policy['name']}-{asn}-{build_slug(address)}")
            entries = _advertised(reader, router, neighbor, f"{here}.neighbors[{n}]")
            if entries:
                spec = {"advertisements": entries}
                advertisements.append({"name": name, "labels": {_LABEL: name}, "spec": spec})
            selector = {"advertisements": {"matchLabels": {_LABEL: name}}} if entries else {}
            peer_configs.append({"name": name, "spec": _build_peer_config(neighbor, selector)})
            peers.append(
                {
                    "name": f"peer-{neighbor['peerASN']}-{build_slug(address)}",
                    "peerASN": neighbor["peerASN"],
                    "peerAddress": address,
                    "peerConfigRef": {"name": name},
                }
            )
        instances.append({"name": f"instance-{asn}", "localASN": asn, "peers": peers})
    if len({instance["name"] for instance in instances}) < len(instances):
        reader.refuse(f"{path}.spec.virtualRouters", "two routers have one localASN; merge them")
    cluster = {**policy, "spec": {**_only(policy["spec"], "nodeSelector"), "bgpInstances": instances}}
    return {ADVERTISEMENT: advertisements, PEER_CONFIG: peer_configs, CLUSTER_CONFIG: [cluster]}


def _only(fields: Json, *keys: str) -> Json:
    return {key: fields[key] for key in keys if key in fields}


def _shorten(name: str) -> str:
    """The name is a label value too, which holds 63 characters."""
    return name if len(name) <= 63 else f"{name[:50].rstrip('.-')}-{compute_digest(name)[:12]}"


def _build_peer_config(neighbor: Json, selector: Json) -> Json:
    spec = _only(neighbor, "authSecretRef", "gracefulRestart")
    if "eBGPMultihopTTL" in neighbor:
        spec["ebgpMultihop"] = neighbor["eBGPMultihopTTL"]
    if "peerPort" in neighbor:
        spec["transport"] = _only(neighbor, "peerPort")
    if timers := _only(neighbor, *TIMERS):
        spec["timers"] = timers
    spec["families"] = [{**family, **selector} for family in neighbor.get("families") or _DEFAULT_FAMILIES]
    return spec


def _advertised(reader: VersionedReader, router: Json, neighbor: Json, path: str) -> list[Json]:
    # By the v1 selectorType whose attributes apply to the entry.
    entries: dict[str, Json] = {}
    if router.get("exportPodCIDR"):
        entries["PodCIDR"] = {"advertisementType": "PodCIDR"}
    if "podIPPoolSelector" in router:
        selector = router["podIPPoolSelector"]
        entries["CiliumPodIPPool"] = {"advertisementType": "CiliumPodIPPool", "selector": selector}
    if "serviceSelector" in router:
        service = {"addresses": router.get("serviceAdvertisements") or ["LoadBalancerIP"]}
        entries[POOL] = {
            "advertisementType": "Service",
            "service": service,
            "selector": router["serviceSelector"],
        }
    for index, rule in enumerate(neighbor.get("advertisedPathAttributes", ())):
        here, entry = f"{path}.advertisedPathAttributes[{index}]", entries.get(rule["selectorType"])
        if entry is None or (
            rule["selectorType"] == POOL and "LoadBalancerIP" not in entry["service"]["addresses"]
        ):
            continue  # The router advertises no such route, so the rule never applied.
        if any(rule.get("selector", {}).values()):
            why = "BGP v2 cannot pick routes for attributes this way; write cilium_bgp_advertisements instead"
            reader.refuse(f"{here}.selector", why, _NO_EQUIVALENT)
        elif "attributes" in entry:
            reader.refuse(here, "BGP v2 takes one rule for each selectorType; merge them", _NO_EQUIVALENT)
        elif attributes := _only(rule, "communities", "localPreference"):
            entry["attributes"] = attributes
    if "attributes" in entries.get(POOL, ()):
        # A pool's attributes never applied to cluster or external addresses.
        if others := [kind for kind in entries[POOL]["service"]["addresses"] if kind != "LoadBalancerIP"]:
            entries["others"] = {
                **_only(entries[POOL], "advertisementType", "selector"),
                "service": {"addresses": others},
            }
        entries[POOL]["service"] = {"addresses": ["LoadBalancerIP"]}
    return list(entries.values())
