"""Which Gateway API CRDs Cilium needs, which are there, and which bundle to install."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from pyinfra_cilium.cilium.inspection.agents import get_running_version
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.versions import get_minor_row
from pyinfra_cilium.core.findings import Finding, build_invalid
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.version_data import get_pinned_digest
from pyinfra_cilium.core.versions import get_minor

GATEWAY_GROUP = "gateway.networking.k8s.io"
STANDARD, EXPERIMENTAL = "standard", "experimental"


@dataclass(frozen=True)
class Bundle:
    # Without a `v`.
    version: str
    # A URL, which may hold a login, or a path on the control machine.
    source: str = field(repr=False)
    sha256: str | None
    channel: str
    # An operator from before 1.20 has yet to run with these CRDs: at a stop on the way, or after a rollback.
    meets_old_operator: bool = False

    @property
    def pinned_digest(self) -> str | None:
        return get_pinned_digest(f"gateway-api/{self.channel}", self.version)

    @property
    def is_url(self) -> bool:
        return self.source.lower().startswith(("https://", "http://"))


class Crd(NamedTuple):
    """The bundle that a CRD came from, by its annotations."""

    version: Version
    channel: str


def needed(cilium_version: str) -> dict[str, str]:
    """The kinds without which the operator leaves Gateways alone, each with the version that it reads."""
    kinds = dict.fromkeys(("GatewayClass", "Gateway", "HTTPRoute", "GRPCRoute"), "v1")
    if get_minor(cilium_version) >= (1, 20):
        return kinds | dict.fromkeys(("ReferenceGrant", "TLSRoute", "BackendTLSPolicy"), "v1")
    kinds["ReferenceGrant"] = "v1beta1"
    return kinds | {"TLSRoute": "v1alpha2"} if get_minor(cilium_version) <= (1, 16) else kinds


# Kind, API version, and the first bundle that serves it in the standard and the experimental channel.
_FIRST_SERVED = (
    ("GatewayClass", "v1", "1.0", "1.0"),
    ("Gateway", "v1", "1.0", "1.0"),
    ("HTTPRoute", "v1", "1.0", "1.0"),
    ("GRPCRoute", "v1", "1.1", "1.1"),
    ("ReferenceGrant", "v1beta1", "0.6", "0.6"),
    ("ReferenceGrant", "v1", "1.5", "1.5"),
    ("BackendTLSPolicy", "v1", "1.4", "1.4"),
    ("TLSRoute", "v1", "1.5", "1.5"),
    ("TLSRoute", "v1alpha2", None, "0.6"),
)


def provided(version: str, channel: str) -> dict[str, set[str]]:
    """The API versions that a bundle serves, for the kinds that Cilium reads."""
    kinds: dict[str, set[str]] = {}
    for kind, api, standard, experimental in _FIRST_SERVED:
        first = experimental if channel == EXPERIMENTAL else standard
        if first and Version(version).release >= Version(first).release:
            kinds.setdefault(kind, set()).add(api)
    return kinds


def list_crds(objects: Iterable[Json]) -> dict[str, Crd]:
    """Those of the kinds that Cilium reads, by kind. Metadata is enough."""
    names = {f"{_get_plural(kind)}.{GATEWAY_GROUP}": kind for kind, *_ in _FIRST_SERVED}
    crds = {}
    for obj in objects:
        if kind := names.get(get_nested(obj, "metadata.name")):
            notes = get_nested(obj, "metadata.annotations", {})
            try:
                version = Version(notes.get(f"{GATEWAY_GROUP}/bundle-version", "0"))
            except InvalidVersion:
                version = Version("0")
            crds[kind] = Crd(version, notes.get(f"{GATEWAY_GROUP}/channel", STANDARD))
    return crds


def _get_plural(kind: str) -> str:
    return {"GatewayClass": "gatewayclasses", "BackendTLSPolicy": "backendtlspolicies"}.get(
        kind, f"{kind.lower()}s"
    )


def list_live_crds(observed: Observed) -> dict[str, Crd]:
    return list_crds(observed.list_kind("CustomResourceDefinition"))


def crosses_into_1_20(observed: Observed, version: str) -> bool:
    running = get_running_version(observed)
    return bool(running and get_minor(running) < (1, 20) <= get_minor(version))


def adapt_for_old_operators(objects: list[Json]) -> list[Json]:
    """The bundle with TLSRoute served as v1alpha2 too, as in the experimental channel.

    The standard channel has that version switched off, and an operator from before 1.20 crashes without it.
    """
    for obj in objects:
        if get_nested(obj, "spec.names.kind") == "TLSRoute":
            for version in obj["spec"]["versions"]:
                version["served"] = version["served"] or version["name"] == "v1alpha2"
    return objects


def select_gateway_bundle(
    settings: Settings, observed: Observed, version: str, values: Json
) -> Bundle | None:
    """The bundle to apply before the release. None if none is asked for, or the cluster has it."""
    if not settings.install_gateway_api:
        return None
    live = list_live_crds(observed)
    number = settings.gateway_api_version or get_minor_row(version).gateway_api
    stated_channel = "gateway_api_channel" in settings.stated
    if stated_channel:
        channel = settings.gateway_api_channel
    elif needed(version).get("TLSRoute") == "v1alpha2":
        channel = EXPERIMENTAL
    else:
        channel = live["Gateway"].channel if "Gateway" in live else STANDARD

    def will_do(crd: Crd | None) -> bool:
        if crd is None or (stated_channel and crd.channel != channel):
            return False
        if settings.gateway_api_version:
            return crd.version == Version(number)
        # A patch release adds no field, so newer version data must not replace the CRDs of a running cluster.
        return get_minor(str(crd.version)) >= get_minor(number)

    if all(will_do(live.get(kind)) for kind in provided(number, channel)):
        return None
    releases = f"{settings.github_url}/kubernetes-sigs/gateway-api/releases/download"
    source = settings.gateway_api_url or f"{releases}/v{number}/{channel}-install.yaml"
    bundle = Bundle(
        number, source, settings.gateway_api_sha256, channel, crosses_into_1_20(observed, version)
    )
    # A local file is the user's own: it is verified only against a digest that they give.
    return replace(bundle, sha256=bundle.pinned_digest) if bundle.is_url and not bundle.sha256 else bundle


def check_bundle(bundle: Bundle, objects: Iterable[Json]) -> list[Finding]:
    """Whether the file holds the bundle that the checks took it for."""
    found = list_crds(objects).get("Gateway")
    if found == Crd(Version(bundle.version), bundle.channel) or (
        bundle.sha256 and bundle.sha256 == bundle.pinned_digest
    ):
        return []
    holds = f"v{found.version} {found.channel}" if found else "no Gateway CRD"
    return [
        build_invalid(
            "gateway-bundle",
            f"the Gateway API bundle holds {holds}, not v{bundle.version} {bundle.channel}; "
            "set gateway_api_version and gateway_api_channel to match the file",
        )
    ]


def compute_gateway_stamp(observed: Observed, bundle: Bundle | None) -> str:
    """Names the CRDs as they will be once `bundle` is in. The operator looks for them only as it starts."""
    crds = list_live_crds(observed)
    if bundle:
        crds |= dict.fromkeys(
            provided(bundle.version, bundle.channel), Crd(Version(bundle.version), bundle.channel)
        )
    if "Gateway" not in crds:
        return "none"
    stamp = f"v{crds['Gateway'].version} {crds['Gateway'].channel}"
    return f"{stamp} with TLSRoute" if "TLSRoute" in crds else stamp
