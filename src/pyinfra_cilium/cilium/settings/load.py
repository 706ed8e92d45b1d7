"""From the data of a cluster's hosts to its `Settings`."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pyinfra_cilium.cilium.chart import get_helm_key
from pyinfra_cilium.cilium.roles.flags import read_flags
from pyinfra_cilium.cilium.roles.kubespray_endpoint import get_load_balancer
from pyinfra_cilium.cilium.roles.profiles import get_profile_defaults
from pyinfra_cilium.cilium.roles.unused import UNUSED
from pyinfra_cilium.cilium.settings.cli import CliSettings
from pyinfra_cilium.cilium.settings.features import OLD_REPLACEMENT_WORDS
from pyinfra_cilium.cilium.settings.model import BGP_LISTS, Neighbor, Settings
from pyinfra_cilium.cilium.settings.role_variables import check_kubespray_variables, list_corrected_variables
from pyinfra_cilium.core import files
from pyinfra_cilium.core.addresses import SUFFIX, get_family
from pyinfra_cilium.core.converters import is_unset
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid, build_notice
from pyinfra_cilium.core.masking import find_placeholder_path
from pyinfra_cilium.core.model import (
    ResolvedSetting,
    build_conflict,
    convert_setting,
    gather_settings,
    list_distinct,
)
from pyinfra_cilium.core.names import (
    build_placeholder_error,
    check_unknown_names,
    convert_keywords,
    override_data,
)
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.helm.chart_file import read_local_chart_version

Hosts = Mapping[str, Mapping[str, Any]]
T = TypeVar("T")

_NEIGHBORS = "cilium_bgp_neighbors__"
# Attributes that reach Helm values without having a path of their own.
_INDIRECT = {
    *("profile", "values_files", "extra_values", "api_endpoint", "registry", "use_digest", "quay_image_repo"),
    *("kube_pods_subnet", "kube_pods_subnet_ipv6", "bgp", "l2_announcement_policies", *BGP_LISTS),
}
# For each switch, the attributes that nothing reads while it is false.
_READ_ONLY_WITH = {
    "enable_ipv4": "kube_service_addresses kube_pods_subnet pool_cidr pool_mask_size",
    "enable_ipv6": "kube_service_addresses_ipv6 kube_pods_subnet_ipv6 pool_cidr_ipv6 pool_mask_size_ipv6",
    "enable_hubble": "hubble_metrics hubble_event_buffer_capacity hubble_event_queue_size",
    "ip_masq_agent_enable": "non_masquerade_cidrs",
    "bgp": "bgp_my_asn bgp_peer_asn bgp_peer_address bgp_lb_cidr",
    "install_gateway_api": "gateway_api_version gateway_api_channel gateway_api_sha256",
}
# The switches that are off when unset. The others are then derived, or on.
_OFF_BY_DEFAULT = "bgp", "install_gateway_api", "ip_masq_agent_enable"


def is_setting(name: str) -> bool:
    return name in Settings.by_name or name in CliSettings.by_name or name.startswith(_NEIGHBORS)


def is_cluster_setting(name: str) -> bool:
    return name in Settings.by_name or name.startswith(_NEIGHBORS)


def looks_like_setting(name: str) -> bool:
    return name in UNUSED or bool(re.match(r"(?i)cill?ium[_-]", name))


def as_data(keywords: Mapping[str, Any]) -> Json:
    """A deploy's keywords as host data. Raises Refusal for an unknown one."""
    lists = [
        name for keyword in keywords for name in (keyword, f"cilium_{keyword}") if name.startswith(_NEIGHBORS)
    ]
    return convert_keywords(keywords, Settings, CliSettings, also=[*UNUSED, *lists])


def build_cilium_overlay(keywords: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Json]:
    """Gives host data in which the keywords beat the same settings under any name.

    An unknown one is refused.
    """
    winners = as_data(keywords)
    return lambda data: with_data(data, winners) if winners else dict(data)


def with_data(data: Mapping[str, Any], winners: Mapping[str, Any]) -> Json:
    # Variables that stand for the same thing in another shape.
    for rivals in (
        {"kube_pods_subnet", "cluster_cidr"},
        {"cilium_hubble", "cilium_enable_hubble"},
        {"cilium_mode", "cilium_tunnel_mode"},
    ):
        if any(winners.get(name) is not None for name in rivals):
            data = {name: value for name, value in data.items() if name not in rivals}
    return override_data(data, winners, Settings, CliSettings)


def _check_names(hosts: Hosts, present: list[str]) -> Iterator[Finding]:
    for name in list_distinct(hosts, UNUSED):
        yield build_notice("unused-setting", f"{name} has no effect: {UNUSED[name]}")
    for name, by_host in list_distinct(hosts, Settings.by_attribute["kube_proxy_replacement"].names).items():
        for word in OLD_REPLACEMENT_WORDS.keys() & {str(raw).strip().lower() for raw in by_host.values()}:
            meant = str(OLD_REPLACEMENT_WORDS[word]).lower()
            yield build_notice(
                "old-setting", f"{name}: Cilium dropped the word {word}; it is taken as {meant}"
            )
    ours = filter(looks_like_setting, present)
    unknown = [name for name in ours if not is_setting(name) and name not in UNUSED]
    yield from check_unknown_names(
        unknown, [*Settings.by_name, *CliSettings.by_name], present, "cilium_", _build_option_hint
    )


def _imply(given: dict[str, ResolvedSetting], source: ResolvedSetting, **implied: Any) -> Iterator[Finding]:
    """Set attributes that `source` stands for, unless the inventory says otherwise, which is an error."""
    for attribute, value in implied.items():
        stated = given.setdefault(attribute, replace(source, value=value))
        if stated.value != value:
            yield build_conflict(source, stated)


def _expand_shorthands(given: dict[str, ResolvedSetting]) -> Iterator[Finding]:
    if (source := given.get("ipsec_enabled")) and source.value:
        yield from _imply(given, source, encryption_enabled=True, encryption_type="ipsec")
    if source := given.get("hubble"):
        yield from _imply(given, source, enable_hubble=source.value)
        given.setdefault("enable_hubble_ui", source)
    if source := given.get("cluster_cidr"):
        for cidr in source.value:
            yield from _imply(given, source, **{f"kube_pods_subnet{SUFFIX[get_family(cidr)]}": cidr})
        if any(":" in cidr for cidr in source.value):
            given.setdefault("enable_ipv6", replace(source, value=True))
            given.setdefault("enable_ipv4", replace(source, value=any("." in cidr for cidr in source.value)))
    mode, tunnel = given.get("mode"), given.get("tunnel_mode")
    # Geneve goes with either mode: it also carries DSR under native routing.
    if mode and tunnel and (mode.value, tunnel.value) in (("native", "vxlan"), ("tunnel", "disabled")):
        yield build_conflict(mode, tunnel)
    if source := given.get("install_extra_flags"):
        extra = given["extra_values"].value if "extra_values" in given else {}
        repository, values, findings = read_flags(source.value, extra)
        yield from findings
        if values != extra:
            given["extra_values"] = replace(source, value=values)
        if repository:
            chart = convert_setting(Settings.by_attribute["chart"], source.name, source.host, repository)
            yield from [chart] if isinstance(chart, Finding) else _imply(given, source, chart=chart.value)


def _map_offline_chart(given: dict[str, ResolvedSetting]) -> Iterator[Finding]:
    """Set `chart` or `chart_url` from kubespray's offline variables, unless the inventory sets one."""
    source = given.get("chart_download_url") or given.get("helm_cilium_url")
    if not source or given.keys() & {"chart", "chart_url"}:
        return
    if not ("install_local_chart" in given and given["install_local_chart"].value):
        yield build_notice(
            "unused-setting", f"{source.name} has no effect without cilium_install_local_chart: true"
        )
        return
    attribute = "chart" if "chart_download_url" in given else "chart_url"
    converted = convert_setting(Settings.by_attribute[attribute], source.name, source.host, source.value)
    if isinstance(converted, Finding):
        yield converted
    else:
        given[attribute] = converted


def _merge_neighbors(
    given: dict[str, ResolvedSetting], hosts: Hosts, present: list[str]
) -> Iterator[Finding]:
    groups = set(given["bgp_neighbors_groups"].value) if "bgp_neighbors_groups" in given else {"all"}
    members = {host: data for host, data in hosts.items() if groups & {"all", *data.get("group_names", ())}}
    raws = list_distinct(members, {name for name in present if name.startswith(_NEIGHBORS)})
    # Peers are numbered by position, so the role's order is kept: by host, then by name.
    rank = {host: position for position, host in enumerate(hosts)}
    sources = [given["bgp_neighbors"]] if "bgp_neighbors" in given else []
    ordered = sorted((rank[host], name, host) for name in raws for host in raws[name])
    for _, name, host in ordered:
        source = convert_setting(Settings.by_attribute["bgp_neighbors"], name, host, raws[name][host])
        if isinstance(source, Finding):
            yield source
        else:
            sources.append(source)
    merged: dict[str, tuple[Neighbor, ResolvedSetting]] = {}
    for source in sources:
        for item in hosts[source.host][source.name]:
            for key in item.keys() - set(Neighbor._fields) if isinstance(item, Mapping) else ():
                known = ", ".join(Neighbor._fields)
                yield build_notice(
                    "unknown-setting", f"{source.name}: {key} is ignored; a neighbour has {known}"
                )
        for neighbor in source.value:
            first, origin = merged.setdefault(neighbor.peer_address, (neighbor, source))
            if first != neighbor:
                message = f"{origin} and {source} give {neighbor.peer_address} different ASNs or passwords"
                yield build_invalid("conflict", message)
    if sources:
        given["bgp_neighbors"] = replace(sources[0], value=[neighbor for neighbor, _ in merged.values()])


def _read_files(chosen: Json, first_host: Mapping[str, Any], findings: list[Finding]) -> Json:
    def attempt(reader: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return reader(*arguments)
        except PreflightError as refusal:
            findings.extend(refusal.problems)
            return None

    paths = chosen.get("values_files", ())
    read: Json = {"file_values": {path: attempt(files.read_values, path) or {} for path in paths}}
    if "manifests" in chosen:
        parts = [attempt(files.read_manifest, item, first_host) for item in chosen["manifests"]]
        read["manifests"] = [obj for part in parts for obj in part or ()]
    if (chart := chosen.get("chart")) and "://" not in chart:
        own = read["chart_version"] = attempt(read_local_chart_version, chart)
        if own and own != chosen.get("version", own):
            message = (
                f"cilium_chart is version {own} and cilium_version is {chosen['version']}; keep one of them"
            )
            findings.append(build_invalid("conflict", message))
    return read


def _check_placeholders(given: dict[str, ResolvedSetting], values: Json) -> Iterator[Finding]:
    """What we print in a secret's place comes back when a block is pasted from a message."""
    sources = {one.name: values.get(attribute) for attribute, one in given.items()} | values["file_values"]
    for source, value in sources.items():
        if (path := find_placeholder_path(value)) is not None:
            yield build_placeholder_error(source + path)


def _downgrade_unread_settings(findings: list[Finding], hosts: Hosts, values: Json) -> list[Finding]:
    """Turn the error of each malformed setting whose feature is off into a notice."""
    if not any(finding.id == "setting" for finding in findings):
        return findings
    raw_layers = [*values["file_values"].values(), values.get("extra_values")]
    notices = {}
    for switch, attributes in _READ_ONLY_WITH.items():
        variable, unread = Settings.by_attribute[switch], attributes.split()
        if values.get(switch) or any(get_nested(raw, path) for raw in raw_layers for path in variable.helm):
            continue
        if values.get(switch) is None and switch not in _OFF_BY_DEFAULT:
            # A derived address family takes its Service range from the cluster.
            unread = [attribute for attribute in unread if attribute == "kube_service_addresses_ipv6"]
        for error in gather_settings(Settings, hosts, skip=Settings.by_attribute.keys() - unread)[1]:
            message = f"{error.message}; it is ignored while {variable.name} is off"
            notices[error] = build_notice("unused-setting", message)
    return [notices.get(finding, finding) for finding in findings]


def load_cluster(hosts: Hosts) -> tuple[Settings, list[Finding]]:
    """The settings of one cluster from all its hosts, by name and in inventory order. Never raises."""
    present = [
        name
        for name in dict.fromkeys(name for data in hosts.values() for name in data)
        if isinstance(name, str)
    ]
    has_profile = any(not is_unset(data.get("cilium_profile")) for data in hosts.values())
    # Without a profile, such a common name is more likely the user's own.
    common = [] if has_profile else ["dns_domain"]
    given, findings = gather_settings(Settings, hosts, skip=common)
    findings += _expand_shorthands(given)
    findings += _map_offline_chart(given)
    findings += _merge_neighbors(given, hosts, present)
    findings += _check_names(hosts, present)

    chosen = {attribute: one.value for attribute, one in given.items()}
    try:
        get_load_balancer(chosen)
    except ValueError:
        findings.append(
            build_invalid("setting", "loadbalancer_apiserver must have a host as address, and a port number")
        )
        del chosen["loadbalancer_apiserver"]
    findings += check_kubespray_variables(chosen)

    first_host = next(iter(hosts.values()), {})
    values = get_profile_defaults(chosen) | chosen | _read_files(chosen, first_host, findings)
    values["configured"] = any(name in _INDIRECT or Settings.by_attribute[name].helm for name in given)
    values["written_as"] = {attribute: one.name for attribute, one in given.items()}
    values["corrected"] = list_corrected_variables(given, chosen)
    findings = [*_downgrade_unread_settings(findings, hosts, values), *_check_placeholders(given, values)]
    return Settings(set(chosen), **values), list(dict.fromkeys(findings))


def _build_option_hint(name: str) -> str:
    """People make up variables from the agent's options."""
    option = name.removeprefix("cilium_").replace("_", "-")
    if (path := get_helm_key(option)) is None:
        return ""
    return f"; set cilium_extra_values.{path}" if path else f"; set cilium_config_extra_vars.{option}"
