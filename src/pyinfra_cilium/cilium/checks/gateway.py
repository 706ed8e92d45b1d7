"""The Gateway API CRDs suit this Cilium, and installing them harms none that are there."""

from collections.abc import Iterable

from packaging.version import Version

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects import gateway
from pyinfra_cilium.cilium.objects.gateway import GATEWAY_GROUP, Bundle
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.versions import get_minor_row
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.core.versions import get_minor

# The charts of k3s that hold these CRDs, each with the component that brings it.
_OTHER_OWNERS = {"traefik-crd": "traefik", "gateway-api-crd": "gateway-api-crd"}


def check(desired: Desired, observed: Observed) -> Iterable[Finding]:
    bundle = gateway.select_gateway_bundle(desired.settings, observed, desired.version, desired.values)
    if bundle:
        yield from _check_safe_to_install(bundle, observed)
    # Earlier operations may bring the CRDs along with a cluster that is not there yet.
    if get_nested(desired.values, "gatewayAPI.enabled") and (bundle or observed.exists):
        yield from _check_compatibility(desired.version, bundle, observed)


def _check_safe_to_install(bundle: Bundle, observed: Observed) -> Iterable[Finding]:
    name = f"Gateway API {bundle.version} ({bundle.channel})"
    if bundle.is_url and not bundle.sha256:
        yield build_invalid(
            "gateway-digest",
            f"no digest is known for {name}; set gateway_api_sha256 to that of its "
            f"{bundle.channel}-install.yaml, or gateway_api_url to a local copy",
        )
    for chart in observed.list_kind("HelmChart"):
        if (owner := chart["metadata"]["name"]) in _OTHER_OWNERS:
            yield Finding(
                "gateway-owner",
                f"the HelmChart {owner} installs Gateway API's CRDs too, and fails on ours; "
                f"add {_OTHER_OWNERS[owner]} to k3s's `disable`, or set gateway_api_enabled=False",
            )
    kinds = gateway.provided(bundle.version, bundle.channel)
    replaced = {kind: crd for kind, crd in gateway.list_live_crds(observed).items() if kind in kinds}
    if (newest := max((crd.version for crd in replaced.values()), default=Version("0"))) > Version(
        bundle.version
    ):
        yield Finding(
            "gateway-downgrade",
            f"{name} would replace newer CRDs, and stored objects may lose fields; "
            f'set gateway_api_version="{newest}", or gateway_api_enabled=False',
        )
    if swapped := [kind for kind, crd in replaced.items() if crd.channel != bundle.channel]:
        channel = replaced[swapped[0]].channel
        yield Finding(
            "gateway-channel",
            f"{name} would replace the {channel} CRDs of {format_truncated_list(swapped)}; "
            f'set gateway_api_channel="{channel}", or add "gateway-channel" to cilium_allow',
        )


def _check_compatibility(version: str, bundle: Bundle | None, observed: Observed) -> Iterable[Finding]:
    served = {
        kind: set(row.versions) for (group, kind), row in observed.served.items() if group == GATEWAY_GROUP
    }
    if bundle:
        served |= gateway.provided(bundle.version, bundle.channel)
    suited, needed = get_minor_row(version).gateway_api, gateway.needed(version)
    if get_minor(version) < (1, 20) and "v1alpha2" not in served.get("TLSRoute", {"v1alpha2"}):
        yield Finding(
            "gateway-tlsroute",
            f"the operator of Cilium {version} crashes on a TLSRoute CRD that does not serve v1alpha2, "
            f'as in the standard channel from 1.5; set gateway_api_version="{suited}", '
            'or gateway_api_channel="experimental"',
        )
    if (
        not bundle
        and gateway.crosses_into_1_20(observed, version)
        and "v1alpha2" not in served.get("TLSRoute", {"v1alpha2"})
    ):
        yield Finding(
            "gateway-tlsroute",
            "the TLSRoute CRD does not serve v1alpha2, so the operator would crash at a stop before 1.20, "
            "or after a rollback; install that CRD from the experimental channel",
        )
    if missing := [f"{kind} {api}" for kind, api in needed.items() if api not in served.get(kind, ())]:
        channel = ' and gateway_api_channel="experimental"' if needed.get("TLSRoute") == "v1alpha2" else ""
        fix = (
            f'gateway_api_version="{suited}"{channel}'
            if bundle
            else "gateway_api_enabled=True to install them"
        )
        source = f"Gateway API {bundle.version} ({bundle.channel})" if bundle else "the cluster"
        yield Finding(
            "gateway-crds",
            f"Gateways on Cilium {version} need CRDs that {source} lacks: "
            f"{format_truncated_list(missing, 7)}; set {fix}",
            subject=None if bundle else tuple(missing),
        )
    live = gateway.list_live_crds(observed).get("Gateway")
    actual = Version(bundle.version) if bundle else live and live.version
    if not missing and get_minor(version) >= (1, 20) and actual and Version("0") < actual < Version("1.6.1"):
        message = f"Cilium {version} supports Gateway API from 1.6.1, and this is {actual}"
        advice = f'set gateway_api_enabled=True and gateway_api_version="{suited}"'
        yield build_notice("gateway-crds", f"{message}; {advice}")
