"""The short form: `cilium_bgp`, two ASNs, a router and a range of addresses."""

from typing import Any

from pyinfra_cilium.cilium.objects.fields import ASN, parse_address, parse_cidr
from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, KINDS, get_auth_secret_ref
from pyinfra_cilium.cilium.objects.reader import VersionedReader
from pyinfra_cilium.cilium.objects.spans import build_slug, get_block_span
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.templates import render_yaml
from pyinfra_cilium.kube.secrets import build_secret

SETTING = "cilium_bgp"
ATTRIBUTES = (
    "bgp_my_asn",
    "bgp_peer_asn",
    "bgp_peer_address",
    "bgp_neighbors",
    "bgp_password",
    "bgp_lb_cidr",
)
# What older releases of k3s-ansible applied.
OLD_POLICY = "01-bgp-peering-policy"
# The name of the pool in templates/bgp.yaml.j2.
POOL_NAME = "01-lb-pool"
_SHARED_CONFIG = "cilium-peer"
# The kernel's limit for a TCP MD5 key.
_PASSWORD_BYTES = 80


def expand_short_form(
    reader: VersionedReader, settings: Settings, values: Json, ipv6_pools: bool
) -> list[Json]:
    """The objects, Secrets first. Empty if the reader has refused anything."""
    before = len(reader.findings)
    my_asn = _needed(reader, settings.bgp_my_asn, ASN, "cilium_bgp_my_asn")
    block = (
        reader.read(settings.bgp_lb_cidr, _build_block, "cilium_bgp_lb_cidr")
        if settings.bgp_lb_cidr
        else None
    )
    peers = _build_peers(reader, settings)
    if len(reader.findings) > before:
        return []

    addresses = [*(peer["address"] for peer in peers), *(block or {}).values()]
    ipv4 = get_nested(values, "ipv4.enabled", True) or any(":" not in each for each in addresses)
    ipv6 = get_nested(values, "ipv6.enabled") or ipv6_pools or any(":" in each for each in addresses)
    passwords = {peer["config"]: peer["password"] for peer in peers}
    secrets = {
        config: build_secret(get_auth_secret_ref(f"{config}-auth", values), "password", password.text)
        for config, password in passwords.items()
        if password
    }
    objects = render_yaml(
        "bgp.yaml.j2",
        api_version=KINDS[CLUSTER_CONFIG].api_version(reader.version),
        my_asn=my_asn,
        block=block,
        peers=peers,
        peer_configs={config: get_nested(secrets, (config, "metadata", "name")) for config in passwords},
        families=[family for family, used in (("ipv4", ipv4), ("ipv6", ipv6)) if used],
        export_pod_cidr=settings.export_pod_cidr is not False,
    )
    return [*secrets.values(), *objects]


def _needed(reader: VersionedReader, value: Any, shape: Any, name: str) -> Any:
    if value is None:
        return reader.refuse(name, f"is required, since {SETTING} is on")
    return reader.read(value, shape, name)


def _build_block(value: str) -> Json:
    if "/" in value:
        return {"cidr": parse_cidr(value)}
    start, dash, stop = value.partition("-")
    try:
        block = {"start": parse_address(start), "stop": parse_address(stop if dash else start)}
        if get_block_span(block):
            return block
    except ValueError:
        pass
    raise ValueError("must be a CIDR, one address, or a rising range such as 192.0.2.10-192.0.2.20")


def _build_peers(reader: VersionedReader, settings: Settings) -> list[Json]:
    given: list[tuple[str, Any, Any, Any]] = [
        (f"cilium_bgp_neighbors[{index}].", each.peer_address, each.peer_asn, each.password)
        for index, each in enumerate(settings.bgp_neighbors)
    ] or [("cilium_bgp_", settings.bgp_peer_address, settings.bgp_peer_asn, None)]
    peers = []
    for prefix, typed, asn, own_password in given:
        clean = _needed(reader, typed, parse_address, f"{prefix}peer_address")
        password = settings.bgp_password if own_password is None else own_password
        # Named by address, so that it outlives a change in the order of the neighbours.
        has_own_config = clean and (own_password or (own_password is False and settings.bgp_password))
        if password and len(password.text.encode()) > _PASSWORD_BYTES:
            name = f"{prefix}password" if own_password else "cilium_bgp_password"
            reader.refuse(name, f"is longer than the {_PASSWORD_BYTES} bytes that TCP MD5 takes")
        peers.append(
            {
                "address": clean,
                "asn": _needed(reader, asn, ASN, f"{prefix}peer_asn"),
                "config": f"{_SHARED_CONFIG}-{build_slug(clean)}" if has_own_config else _SHARED_CONFIG,
                "password": password,
            }
        )
    return peers
