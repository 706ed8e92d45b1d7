"""Cilium's BGP, pool and L2 kinds, and the names that the objects share."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyinfra_cilium.cilium.versions import get_minor_row
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import Ref

GROUP = "cilium.io"
# The value of the ownership label on the objects of the Cilium deploy.
OWNER = "cilium"

HOST_POLICY = "CiliumClusterwideNetworkPolicy"
POOL = "CiliumLoadBalancerIPPool"
ADVERTISEMENT = "CiliumBGPAdvertisement"
PEER_CONFIG = "CiliumBGPPeerConfig"
OVERRIDE = "CiliumBGPNodeConfigOverride"
CLUSTER_CONFIG = "CiliumBGPClusterConfig"
PEERING_POLICY = "CiliumBGPPeeringPolicy"
L2_POLICY = "CiliumL2AnnouncementPolicy"
# Written by the operator and the agents, never by the inventory.
NODE_CONFIG = "CiliumBGPNodeConfig"


@dataclass(frozen=True)
class CustomKind:
    kind: str
    plural: str
    # The attribute of Settings that lists its items.
    attribute: str
    # Set for the kinds that never moved to v2.
    only_version: str = ""

    @property
    def setting(self) -> str:
        return f"cilium_{self.attribute}"

    def api_version(self, cilium_version: str) -> str:
        return f"{GROUP}/{self.only_version or get_minor_row(cilium_version).bgp_api}"


# What is referred to comes before what refers to it, so that a session opens once, fully configured.
KINDS: Mapping[str, CustomKind] = {
    row.kind: row
    for row in (
        CustomKind(POOL, "ciliumloadbalancerippools", "loadbalancer_ip_pools"),
        CustomKind(ADVERTISEMENT, "ciliumbgpadvertisements", "bgp_advertisements"),
        CustomKind(PEER_CONFIG, "ciliumbgppeerconfigs", "bgp_peer_configs"),
        CustomKind(OVERRIDE, "ciliumbgpnodeconfigoverrides", "bgp_node_config_overrides"),
        CustomKind(CLUSTER_CONFIG, "ciliumbgpclusterconfigs", "bgp_cluster_configs"),
        CustomKind(PEERING_POLICY, "ciliumbgppeeringpolicies", "bgp_peering_policies", "v2alpha1"),
        CustomKind(L2_POLICY, "ciliuml2announcementpolicies", "l2_announcement_policies", "v2alpha1"),
    )
}


def get_cilium_ref(kind: str, name: str) -> Ref:
    return Ref(GROUP, kind, "", name)


def get_auth_secret_ref(name: str, values: Json) -> Ref:
    """Where the agents look for a peer's `authSecretRef`."""
    return Ref(
        "", "Secret", get_nested(values, "bgpControlPlane.secretsNamespace.name") or "kube-system", name
    )


# The setting that takes whole objects of any kind.
MANIFESTS = "cilium_manifests"
