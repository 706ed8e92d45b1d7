"""The k3s deploy's variables. Where k3s-ansible has a name for a thing, that is the name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pyinfra_cilium.core import converters
from pyinfra_cilium.core.converters import (
    TEXT,
    Converter,
    Flag,
    Secret,
    Sha256,
    Switch,
    Text,
    Url,
    build_choice_parser,
)
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.model import Model, define_setting, load_settings
from pyinfra_cilium.core.names import check_unknown_names, convert_keywords, override_data
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.version_data import VERSION_DATA
from pyinfra_cilium.host.settings import HostSettings, load_host_data
from pyinfra_cilium.k3s import options
from pyinfra_cilium.k3s.release import K3sVersion, parse_release

SERVER, AGENT = "server", "agent"
# Keywords that are settings of the Cilium deploy too.
_SHARED = {"allow": "cilium_allow", "timeout": "cilium_timeout"} | {
    name: name for name in ("apiserver_endpoint", "cluster_cidr", "kube_pods_subnet")
}
# k3s-ansible's helpers, which act through extra_server_args or not at all.
_ROLE_HELPERS = ("k3s_master_taint", "k3s_kubectl_binary", "k3s_server_location")
_NOT_GIVEN = {
    "token": "set k3s_token",
    "config": "put its keys into k3s_config",
    "disable-apiserver": "servers without an API are not supported",
    "disable-etcd": "servers without a datastore are not supported",
}

Config = Annotated[Json, Converter("map", options.parse_config)]
Flags = Annotated[Json, Converter("flags", options.format_flags)]


def _parse_manifest_urls(value: Any) -> list[tuple[str, str | None]]:
    entries = [item if isinstance(item, dict) else {"url": item} for item in converters.parse_list(value)]
    return [
        (
            converters.URL.convert(entry.get("url", "")),
            converters.parse_sha256(entry["sha256"]) if "sha256" in entry else None,
        )
        for entry in entries
    ]


def _parse_token(value: Any) -> Any:
    if not (text := converters.parse_text(converters.parse_secret(value).text)).isascii() or " " in text:
        raise ValueError("must be ASCII without spaces")
    return converters.parse_secret(text)


class K3sModel(Model):
    prefix = "k3s_"


class ClusterSettings(K3sModel):
    version: Annotated[K3sVersion | None, Converter("version", parse_release)] = define_setting(
        "Unset, each node keeps its own.", aliases="k3s_release_version"
    )
    token: Annotated[Secret, Converter("secret", _parse_token)] = define_setting(
        "Unset, k3s makes one.", private=True
    )
    server_manifests_templates: Annotated[list[Any], Converter("list", converters.parse_list)] = (
        define_setting("Files or `.j2` templates, applied once to a new cluster.", default=[])
    )
    server_manifests_urls: Annotated[
        list[tuple[str, str | None]], Converter("list", _parse_manifest_urls)
    ] = define_setting("The same from URLs.", default=[], private=True)
    fetch_kubeconfig: Text = define_setting("Where on the control machine the admin kubeconfig goes.")
    vip_enabled: Flag = define_setting("Run kube-vip for `apiserver_endpoint`.", name="kube_vip_enabled")
    vip_version: Annotated[str, Converter("version", converters.parse_version)] = define_setting(
        "kube-vip's version.", default=VERSION_DATA["defaults"]["kube_vip"], name="kube_vip_tag_version"
    )
    vip_image: Annotated[str, TEXT] = define_setting(
        "Its image, without a tag.", default="ghcr.io/kube-vip/kube-vip", name="kube_vip_image"
    )
    vip_iface: Text = define_setting("Its link. Unset, the default route's.", name="kube_vip_iface")
    vip_endpoint: Text = define_setting(
        "The address that it holds. Unset, `apiserver_endpoint`.", name="kube_vip_endpoint"
    )
    vip_arp: Switch = define_setting(
        "False is refused: only ARP is set up.", default=True, name="kube_vip_arp"
    )
    vip_lb_range: converters.Words = define_setting(
        "Not used: Cilium hands out addresses.", name="kube_vip_lb_ip_range"
    )
    vip_bgp: Switch = define_setting("Refused: only ARP is set up.", default=False, name="kube_vip_bgp")


class NodeSettings(K3sModel):
    role: Annotated[str | None, build_choice_parser(SERVER, AGENT, master=SERVER, node=AGENT)] = (
        define_setting("Unset, by the group `master` or `node`.")
    )
    node_ip: converters.Words = define_setting("An address for each family, or a link's name.")
    download_url: Url = define_setting("The base of `<version>/<asset>`.", private=True)
    sha256: Sha256 = define_setting("The binary's digest. Unset, the published one.")
    config: Config = define_setting("Keys of config.yaml.", default={})
    server_config: Config = define_setting("The same, for servers.", default={}, aliases="k3s_server")
    agent_config: Config = define_setting("The same, for agents.", default={}, aliases="k3s_agent")
    server_args: Flags = define_setting(
        "Flags for servers.", default={}, name="extra_server_args", private=True
    )
    agent_args: Flags = define_setting("Flags for agents.", default={}, name="extra_agent_args", private=True)
    group_name_master: Annotated[str, TEXT] = define_setting(
        "The servers' group.", default="master", name="group_name_master"
    )


@dataclass(frozen=True)
class DesiredNode:
    """What the inventory says of one node."""

    name: str
    role: str
    options: Json = field(default_factory=dict, repr=False)
    settings: NodeSettings = field(default_factory=NodeSettings)
    host: HostSettings = field(default_factory=HostSettings)


def apply_keywords(data: Mapping[str, Any], keywords: Mapping[str, Any]) -> Json:
    own = {keyword: value for keyword, value in keywords.items() if keyword not in _SHARED}
    models = ClusterSettings, NodeSettings
    return override_data(data, convert_keywords(own, *models), *models) if own else dict(data)


def select_shared_keywords(keywords: Mapping[str, Any]) -> Json:
    return {_SHARED[keyword]: value for keyword, value in keywords.items() if keyword in _SHARED}


def _build_desired_node(
    name: str, data: Mapping[str, Any], alone: bool, findings: list[Finding]
) -> DesiredNode | None:
    settings, problems = load_settings(NodeSettings, {"": data})
    host, more = load_host_data(data)
    findings += problems + more
    groups = data.get("group_names", ())
    if settings.role:
        role = settings.role
    elif settings.group_name_master in groups:
        role = SERVER
    elif "node" in groups:
        role = AGENT
    elif alone:
        role = SERVER
    else:
        return None
    for_role = {
        SERVER: (settings.server_config, settings.server_args),
        AGENT: (settings.agent_config, settings.agent_args),
    }
    stated = options.combine_options(
        settings.config,
        *for_role[role],
        {"node-ip": ",".join(settings.node_ip)} if settings.node_ip else {},
    )
    for key, advice in _NOT_GIVEN.items():
        if options.get_last_value(stated, key) not in ("", "false"):
            findings.append(build_invalid("setting", f"the k3s option {key} cannot be given; {advice}"))
    # k3s.yaml has a single context, whichever one cilium_context names in another file.
    return DesiredNode(name, role, stated, settings, host.but(context=None))


def _check_names(hosts: Mapping[str, Mapping[str, Any]], known: list[str]) -> Iterator[Finding]:
    present = list(dict.fromkeys(name for data in hosts.values() for name in data if isinstance(name, str)))
    unknown = [n for n in present if n.lower().startswith("k3s_") and n not in (*known, *_ROLE_HELPERS)]
    return check_unknown_names(unknown, known, present, "k3s_")


def load_k3s(
    hosts: Mapping[str, Mapping[str, Any]],
) -> tuple[ClusterSettings, list[DesiredNode], list[Finding]]:
    """One cluster's settings and nodes, servers first and otherwise in inventory order."""
    known = [*ClusterSettings.by_name, *NodeSettings.by_name]
    settings, findings = load_settings(ClusterSettings, hosts)
    findings += _check_names(hosts, known)
    if settings.vip_lb_range:
        advice = "put those addresses into cilium_loadbalancer_ip_pools, and add an L2 policy"
        findings.append(build_notice("unused-setting", f"kube_vip_lb_ip_range has no effect; {advice}"))
    desired_nodes = {
        name: _build_desired_node(name, data, len(hosts) == 1, findings) for name, data in hosts.items()
    }
    nodes = sorted(filter(None, desired_nodes.values()), key=lambda desired: desired.role != SERVER)
    if not any(desired.role == SERVER for desired in nodes):
        message = 'no host is a server; put one into the group master, or give it k3s_role="server"'
        findings.append(build_invalid("k3s-role", message))
    elif idle := [name for name, desired in desired_nodes.items() if not desired]:
        findings.append(
            build_notice(
                "k3s-role",
                f"left alone, as they are in neither master nor node: {format_truncated_list(idle)}",
            )
        )
    return settings, nodes, findings
