"""From settings to Helm values."""

from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import Version

from pyinfra_cilium.cilium.inspection.agents import get_running_version
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.derived import POOLS, derive_values, get_stored_values, is_on
from pyinfra_cilium.cilium.values.images import build_image_values, remove_image_pins
from pyinfra_cilium.cilium.values.role_quirks import build_role_values
from pyinfra_cilium.cilium.values.written import build_named_values, check_overruled_settings
from pyinfra_cilium.core.addresses import get_endpoint_host, join_endpoint
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, iter_leaves, merge_trees
from pyinfra_cilium.core.versions import get_minor

# For each renamed Helm key: the first minor that reads the new name, and the old name.
_RENAMED = {
    **{
        f"hubble.export.static.{key}": ((1, 18), f"hubble.export.{key}")
        for key in ("fileMaxBackups", "fileMaxSizeMb")
    },
    **{
        f"encryption.strictMode.egress.{key}": ((1, 19), f"encryption.strictMode.{key}")
        for key in ("enabled", "cidr", "allowRemoteNodeIdentities")
    },
    "clustermesh.mcsapi.enabled": ((1, 19), "clustermesh.enableMCSAPISupport"),
}
# Objects of these kinds do nothing unless this setting is on.
_NEEDED = {"CiliumBGP": "enable_bgp_control_plane", "CiliumL2": "l2announcements"}


def _apply_older_names(values: Json, version: str) -> Json:
    values = merge_trees(values)
    for path, (since, old) in _RENAMED.items():
        if get_minor(version) < since and get_nested(values, path) is not None:
            *above, parent, key = path.split(".")
            holder = get_nested(values, above)
            moved = build_nested(old, holder[parent].pop(key))
            if not holder[parent]:
                del holder[parent]
            values = merge_trees(values, moved)
    return values


def _features_for_objects(settings: Settings, own: Json, findings: list[Finding]) -> Iterator[Json]:
    for kinds, attribute in _NEEDED.items():
        variable = Settings.by_attribute[attribute]
        if not (listing := settings.objects_need(kinds)):
            continue
        named = getattr(settings, attribute) if attribute in settings.stated else True
        if is_on(get_nested(own, variable.helm[0], named)):
            yield build_nested(variable.helm[0], True)
        else:
            switch = (
                variable.name
                if get_nested(own, variable.helm[0]) is None
                else f"the Helm value {variable.helm[0]}"
            )
            message = f"{switch} is false, so {', '.join(listing)} would do nothing; remove one or the other"
            # Without the BGP control plane, the operator does not create the CRDs of its objects.
            findings.append(Finding("feature-off", message, "problem" if kinds == "CiliumBGP" else "notice"))


def _derive_rate_limit(observed: Observed, stated: Json) -> Json:
    """Each announced Service renews a lease every few seconds. Coarse steps keep the value from flapping."""
    services = sum(
        get_nested(service, "spec.type") == "LoadBalancer" for service in observed.list_kind("Service")
    )
    qps = 50
    while qps * 2 < services:
        qps *= 2
    own = get_nested(stated, "k8sClientRateLimit.qps")
    return {"k8sClientRateLimit": {"qps": qps, "burst": 2 * (own if isinstance(own, int) else qps)}}


def _derive_native_routes(settings: Settings, observed: Observed, values: Json) -> Json:
    """What `cilium_mode: native` implies. k3s-ansible sets the range with BGP too."""
    native = settings.mode == "native" and values.get("routingMode") == "native"
    had_range = get_stored_values(observed).get("ipv4NativeRoutingCIDR")
    advertised = (
        settings.profile == "k3s-ansible" and settings.bgp and (settings.export_pod_cidr or had_range)
    )
    implied: Json = {"autoDirectNodeRoutes": True} if native else {}
    for family, subnet in ((4, settings.kube_pods_subnet), (6, settings.kube_pods_subnet_ipv6)):
        pool = get_nested(values, POOLS[family]) or [subnet]
        if (native or advertised) and is_on(get_nested(values, f"ipv{family}.enabled", family == 4)):
            ranges = pool if isinstance(pool, list) else [pool]
            implied |= {f"ipv{family}NativeRoutingCIDR": ranges[0]} if len(ranges) == 1 and ranges[0] else {}
    return implied


def _derive_by_version(observed: Observed, values: Json, version: str) -> Json:
    """The derived values that depend on the version to be installed."""
    found: Json = {}
    running = get_running_version(observed)
    # Cilium's guide asks for the minor of the first install, so that an upgrade flips no critical default.
    if kept := get_stored_values(observed).get("upgradeCompatibility"):
        found["upgradeCompatibility"] = kept
    elif running and get_minor(running) < get_minor(version):
        found["upgradeCompatibility"] = "{}.{}".format(*get_minor(running))
    is_ipv6_only = not is_on(get_nested(values, "ipv4.enabled", True))
    if is_ipv6_only and values.get("routingMode") == "tunnel" and get_minor(version) >= (1, 18):
        found["underlayProtocol"] = "ipv6"
    return found


def _derive_etcd(settings: Settings, observed: Observed, stated: Json, findings: list[Finding]) -> Json:
    # kubeadm's own etcd runs beside each API server.
    stacked = observed.api_endpoints if get_nested(observed.kubeadm, "etcd.local") is not None else ()
    endpoints = (
        get_nested(stated, "etcd.endpoints")
        or get_nested(get_stored_values(observed), "etcd.endpoints")
        or get_nested(observed.kubeadm, "etcd.external.endpoints")
        or [f"https://{join_endpoint(get_endpoint_host(server), 2379)}" for server in sorted(stacked)]
    )
    if not endpoints:
        message = (
            f"cilium_identity_allocation_mode {settings.identity_allocation_mode} needs cilium_etcd_endpoints"
        )
        if observed.exists:
            findings.append(Finding("etcd", message))
        return {}
    ssl = get_nested(stated, "etcd.ssl", "https://" in str(endpoints))
    return {"etcd": {"enabled": True, "endpoints": endpoints, "ssl": ssl}}


def _without_gaps(values: Json, derived: Json) -> Json:
    """A null must not take a derived value away, or the CLI would fill in its own."""
    for key, value in derived.items():
        if values[key] is None:
            values[key] = value
        elif isinstance(value, dict) and isinstance(values[key], dict):
            _without_gaps(values[key], value)
    return values


def _check_version(settings: Settings, values: Json, version: str) -> Iterator[Finding]:
    if (least := settings.min_version_required) and Version(version) < Version(least):
        yield Finding("min-version", f"Cilium {version} is older than cilium_min_version_required, {least}")
    if get_minor(version) >= (1, 18) and not get_nested(values, "hubble.export.static.enabled"):
        for attribute in sorted(settings.stated):
            if attribute.startswith("hubble_export_file_"):
                message = (
                    f"cilium_{attribute} has no effect without the Helm value hubble.export.static.enabled"
                )
                yield build_notice("unused-setting", message)


class Layers(NamedTuple):
    # All that Helm gets.
    values: Json
    # The share of it that nothing states or implies.
    derived: Json
    findings: list[Finding]


def build_helm_values(
    settings: Settings, observed: Observed, version: str, *, intermediate: bool = False
) -> tuple[Json, list[Finding]]:
    layers = build_helm_layers(settings, observed, version, intermediate=intermediate)
    return layers.values, layers.findings


def build_helm_layers(
    settings: Settings, observed: Observed, version: str, *, intermediate: bool = False
) -> Layers:
    """All that Helm gets. Lowest first: derived, profile, named settings, values files, extra values.

    `intermediate` is for a stop on the way to another version, whose images and key names do not fit here.
    """
    findings: list[Finding] = []
    named = _apply_older_names(build_named_values(settings), version)
    own = merge_trees(*settings.file_values.values(), settings.extra_values)
    if intermediate:
        named, own = remove_image_pins(named), _apply_older_names(remove_image_pins(own), version)
    quirks = build_role_values(settings, observed, version)
    stated = merge_trees(
        remove_image_pins(quirks) if intermediate else quirks,
        build_image_values(settings, named, version),
        named,
        *_features_for_objects(settings, own, findings),
        own,
    )
    derived, notes = derive_values(settings, observed, stated, version)
    derived |= _derive_by_version(observed, merge_trees(derived, stated), version)
    implied = [_derive_native_routes(settings, observed, merge_trees(derived, stated))]
    if settings.objects_need("CiliumL2"):
        implied.append(_derive_rate_limit(observed, stated))
    if settings.identity_allocation_mode not in (None, "crd") and get_nested(stated, "etcd.enabled", True):
        implied.append(_derive_etcd(settings, observed, stated, findings))
    values = _without_gaps(merge_trees(derived, *implied, stated), derived)
    findings += notes
    if not intermediate:
        findings += [*_check_version(settings, values, version), *check_overruled_settings(settings)]
    above = merge_trees(*implied, stated)
    unstated = (
        build_nested(path, value) for path, value in iter_leaves(derived) if get_nested(above, path) is None
    )
    return Layers(values, merge_trees(*unstated), findings)
