"""Small CRDs with the fields, limits, defaults and served versions of each Cilium minor."""

from lab.api import Obj

TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
ADDRESS = TEXT | {"pattern": r"^((\d{1,3}\.){3}\d{1,3}|[0-9a-fA-F.]*:[0-9a-fA-F:.]+)$"}
MAX_32 = 2**32 - 1


def record(*required: str, rules: dict[str, str] | None = None, **fields: Obj | bool) -> Obj:
    """A field given as False is one that this version lacks."""
    schema: Obj = {"type": "object", "properties": {name: f for name, f in fields.items() if f}}
    if required:
        schema["required"] = list(required)
    if rules:
        schema["x-kubernetes-validations"] = [{"rule": rule, "message": text} for rule, text in rules.items()]
    return schema


def number(low: int, high: int, default: int | None = None) -> Obj:
    schema = {"type": "integer", "format": "int64", "minimum": low, "maximum": high}
    return schema if default is None else schema | {"default": default}


def choice(words: str) -> Obj:
    return TEXT | {"enum": words.split()}


def many(item: Obj, least: int = 0) -> Obj:
    return {"type": "array", "items": item, "minItems": least}


def named(item: Obj, least: int = 0) -> Obj:
    return many(item, least) | {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}


PORT = number(1, 65535)
SELECTOR = record(
    matchLabels={"type": "object", "additionalProperties": TEXT},
    matchExpressions=many(
        record(
            "key", "operator", key=TEXT, operator=choice("In NotIn Exists DoesNotExist"), values=many(TEXT)
        )
    ),
) | {"x-kubernetes-map-type": "atomic"}
COMMUNITIES = record(
    standard=many(TEXT | {"pattern": r"^\d{1,5}:\d{1,5}$"}),
    large=many(TEXT | {"pattern": r"^\d{1,10}:\d{1,10}:\d{1,10}$"}),
    wellKnown=many(
        choice(
            "internet planned-shut accept-own blackhole no-export no-advertise no-export-subconfed no-peer"
        )
    ),
)
FAMILY = {"afi": choice("ipv4 ipv6 l2vpn ls opaque"), "safi": choice("unicast multicast mpls_label evpn")}
TIMERS = {
    "connectRetryTimeSeconds": number(1, 2**31 - 1, 120),
    "holdTimeSeconds": number(3, 65535, 90),
    "keepAliveTimeSeconds": number(1, 65535, 30),
}
RESTART = record("enabled", enabled=FLAG, restartTimeSeconds=number(1, 4095, 120))
SERVICE_ADDRESS = choice("LoadBalancerIP ClusterIP ExternalIP")
POOL = record(
    allowFirstLastIPs=choice("Yes No"),
    blocks=many(record(cidr=TEXT | {"format": "cidr"}, start=TEXT, stop=TEXT)),
    disabled=FLAG | {"default": False},
    serviceSelector=SELECTOR,
)
L2_POLICY = record(
    externalIPs=FLAG,
    loadBalancerIPs=FLAG,
    interfaces=many(TEXT),
    nodeSelector=SELECTOR,
    serviceSelector=SELECTOR,
)


def _cluster_config(minor: int, v2: bool) -> Obj:
    reference = record(
        "name",
        name=TEXT,
        group=not v2 and TEXT | {"default": "cilium.io"},
        kind=not v2 and TEXT | {"default": "CiliumBGPPeerConfig"},
    )
    gateway = record("addressFamily", addressFamily=choice("ipv4 ipv6"))
    peer = record(
        "name",
        name=TEXT,
        peerASN=number(0, MAX_32, 0),
        peerAddress=ADDRESS,
        peerConfigRef=reference,
        autoDiscovery=v2 and record("mode", mode=choice("DefaultGateway"), defaultGateway=gateway),
    )
    instance = record("name", name=TEXT, localASN=number(1, MAX_32), localPort=v2 and PORT, peers=named(peer))
    return record("bgpInstances", bgpInstances=named(instance, 1), nodeSelector=SELECTOR)


def _peer_config(minor: int, v2: bool) -> Obj:
    rule = {
        "self.keepAliveTimeSeconds <= self.holdTimeSeconds": "keepAliveTimeSeconds exceeds holdTimeSeconds"
    }
    return record(
        authSecretRef=TEXT,
        ebgpMultihop=number(1, 255, 1),
        families=many(record("afi", "safi", rules=None, advertisements=SELECTOR, **FAMILY)),
        gracefulRestart=RESTART,
        timers=record(rules=rule if v2 else None, **TIMERS),
        transport=record(
            peerPort=number(1, 65535, 179),
            localPort=not v2 and PORT,
            sourceInterface=v2 and minor >= 19 and TEXT,
        ),
    )


def _advertisement(minor: int, v2: bool) -> Obj:
    interfaces = v2 and minor >= 19
    rules = {
        f"(self.advertisementType == '{kind}') == has(self.{field})": f"{field} goes with type {kind}"
        for kind, field in [("Service", "service"), ("Interface", "interface")][: 1 + interfaces]
    } | {"self.advertisementType != 'PodCIDR' || !has(self.selector)": "type PodCIDR takes no selector"}
    item = record(
        "advertisementType",
        rules=rules if v2 else None,
        advertisementType=choice("PodCIDR CiliumPodIPPool Service" + (" Interface" if interfaces else "")),
        attributes=record(communities=COMMUNITIES, localPreference=number(0, MAX_32)),
        interface=interfaces and record("name", name=TEXT),
        selector=SELECTOR,
        service=record(
            "addresses",
            addresses=many(SERVICE_ADDRESS, 1),
            aggregationLengthIPv4=v2 and number(0, 31),
            aggregationLengthIPv6=v2 and number(0, 127),
        ),
    )
    return record("advertisements", advertisements=many(item, 1))


def _override(minor: int, v2: bool) -> Obj:
    instance = record(
        "name",
        name=TEXT,
        routerID=TEXT | {"format": "ipv4"},
        localPort=PORT,
        localASN=v2 and number(1, MAX_32),
        peers=named(record("name", name=TEXT, localAddress=ADDRESS, localPort=PORT)),
    )
    return record("bgpInstances", bgpInstances=named(instance, 1))


def _peering_policy() -> Obj:
    attributes = record(
        "selectorType",
        selectorType=choice("PodCIDR CiliumLoadBalancerIPPool CiliumPodIPPool"),
        selector=SELECTOR,
        communities=COMMUNITIES,
        localPreference=number(0, MAX_32),
    )
    neighbor = record(
        "peerASN",
        "peerAddress",
        rules=None,
        peerASN=number(0, MAX_32),
        peerAddress=TEXT | {"format": "cidr"},
        peerPort=number(1, 65535, 179),
        authSecretRef=TEXT,
        eBGPMultihopTTL=number(1, 255, 1),
        families=many(record("afi", "safi", rules=None, **FAMILY)),
        gracefulRestart=RESTART,
        advertisedPathAttributes=many(attributes),
        **TIMERS,
    )
    router = record(
        "localASN",
        "neighbors",
        localASN=number(0, MAX_32),
        neighbors=many(neighbor, 1),
        exportPodCIDR=FLAG | {"default": False},
        podIPPoolSelector=SELECTOR,
        serviceSelector=SELECTOR,
        serviceAdvertisements=many(SERVICE_ADDRESS),
    )
    return record("virtualRouters", virtualRouters=many(router, 1), nodeSelector=SELECTOR)


def crds(minor: int) -> list[Obj]:
    versions = ["v2", "v2alpha1"] if minor >= 18 else ["v2alpha1"]
    varying = {  # kind: its spec, and whether it has a status
        "BGPClusterConfig": (_cluster_config, minor >= 17),
        "BGPPeerConfig": (_peer_config, minor >= 17),
        "BGPAdvertisement": (_advertisement, False),
        "BGPNodeConfigOverride": (_override, False),
    }
    return [
        *(
            _crd(kind, {version: spec(minor, version == "v2") for version in versions}, status)
            for kind, (spec, status) in varying.items()
        ),
        _crd("BGPNodeConfig", dict.fromkeys(versions, ANYTHING), True),
        _crd("LoadBalancerIPPool", dict.fromkeys(versions, POOL), True),
        _crd("L2AnnouncementPolicy", {"v2alpha1": L2_POLICY}, True),
        _crd("Node", {"v2": ANYTHING}, True),
        *([_crd("BGPPeeringPolicy", {"v2alpha1": _peering_policy()}, False)] if minor <= 18 else []),
    ]


def _crd(kind: str, specs: dict[str, Obj], status: bool) -> Obj:
    """The first version is the stored one."""
    plural = f"cilium{kind.lower()}s".replace("policys", "policies")
    required = [] if kind.endswith("Policy") else ["spec"]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.cilium.io"},
        "spec": {
            "group": "cilium.io",
            "scope": "Cluster",
            "names": {"kind": f"Cilium{kind}", "plural": plural},
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": index == 0,
                    "subresources": {"status": {}} if status else {},
                    "schema": {"openAPIV3Schema": record(*required, spec=spec, status=status and ANYTHING)},
                }
                for index, (version, spec) in enumerate(specs.items())
            ],
        },
    }
