"""Settings that hold for a whole cluster."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

from pyinfra_cilium.cilium.settings.features import Addresses, Observability, Routing, Security, Workloads
from pyinfra_cilium.cilium.settings.images import Images
from pyinfra_cilium.core import converters
from pyinfra_cilium.core.converters import (
    Arguments,
    Cidr4,
    Cidr6,
    Converter,
    Count,
    Flag,
    Maps,
    Port,
    Sha256,
    Switch,
    Text,
    Version,
    Words,
    build_choice_parser,
)
from pyinfra_cilium.core.masking import SecretValue, mask_logins
from pyinfra_cilium.core.model import Model, define_setting
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.helm.chart_file import ChartLocation, classify_chart, find_archives, parse_archive_name


class Neighbor(NamedTuple):
    peer_address: str
    peer_asn: int
    # False says that this router has none, while None leaves it to `cilium_bgp_password`.
    password: SecretValue | Literal[False] | None = None


def _parse_neighbor(item: Any, position: int) -> Neighbor:
    if isinstance(item, Neighbor):
        return item
    if not isinstance(item, Mapping) or any(
        converters.is_unset(item.get(k)) for k in ("peer_address", "peer_asn")
    ):
        raise ValueError(f"item {position} must be a map with peer_address and peer_asn")
    fields: Json = {}
    for key, convert in (
        ("peer_address", converters.parse_text),
        ("peer_asn", converters.build_integer_parser()),
        ("password", converters.allow_false(converters.parse_secret)),
    ):
        try:
            fields[key] = None if converters.is_unset(item.get(key)) else convert(item[key])
        except ValueError as error:
            raise ValueError(f"item {position}: {key} {error}") from None
    return Neighbor(**fields)


def _parse_neighbors(value: Any) -> list[Neighbor]:
    if not isinstance(value, list | tuple):
        raise ValueError("must be a list of maps with peer_address and peer_asn")
    return [_parse_neighbor(item, position) for position, item in enumerate(value, 1)]


def _parse_chart(value: Any) -> str:
    chart = converters.parse_text(value)
    if "://" not in chart:
        return chart
    if not chart.startswith(("http://", "https://", "oci://")):
        raise ValueError("must be a path, or a URL that starts with https://, http:// or oci://")
    if mask_logins(chart) != chart:
        raise ValueError("cannot hold a login or a query; for a mirror that needs one, set cilium_chart_url")
    return chart.rstrip("/")


def _convert_checksums(value: Any) -> dict[str, str]:
    by_version = converters.parse_mapping(value)
    # kubespray nests its table under an architecture.
    by_version = converters.parse_mapping(by_version.get("no_arch", by_version))
    try:
        return {
            converters.parse_version(version): converters.parse_sha256(digest)
            for version, digest in by_version.items()
        }
    except ValueError:
        raise ValueError('must map versions to SHA-256 digests, as in {"1.20.6": "f7039072..."}') from None


def _parse_urls(value: Any) -> list[str]:
    urls = [converters.parse_text(url).strip() for url in converters.parse_list(value)]
    if not all(re.fullmatch(r"https?://[^\s/?#]+\S*", url) for url in urls):
        raise ValueError("must be a list of URLs that start with http:// or https://, and have no space")
    return urls


def _parse_canary(value: Any) -> str | Literal[False]:
    if value is True:
        raise ValueError("must be a node's name or a label selector; leave it unset to have one chosen")
    return False if str(value).strip().lower() == "false" else converters.parse_text(value)


def _parse_budget(value: Any) -> str:
    share = str(value).replace(" ", "")
    if not re.fullmatch(r"[1-9][0-9]{0,5}|([1-9][0-9]?|100)%", share):
        raise ValueError('must be a number of nodes from 1, or a percentage such as "10%"')
    return share


class General(Model):
    """Version and values"""

    version: Version = define_setting(
        "Unset: a local chart's, else the running version, else the newest that supports the cluster.",
        aliases="cilium_tag",
    )
    chart: Annotated[str | None, Converter("text", _parse_chart)] = define_setting(
        "The source of all charts. On the control machine: an archive, an unpacked chart, or a directory of "
        "archives. Or the URL of an archive, a Helm repository or an OCI repository.",
        private=True,
    )
    chart_url: Annotated[str, converters.URL] = define_setting(
        "Without `cilium_chart`: the base of `cilium-<version>.tgz`, for charts that the CLI does not embed.",
        default="https://helm.cilium.io",
        private=True,
    )
    chart_checksums: Annotated[dict[str, str], Converter("map", _convert_checksums)] = define_setting(
        "SHA-256 digests of fetched charts, by version. They replace the pinned ones.", default={}
    )
    profile: Annotated[
        str | None, build_choice_parser("kubespray", "k3s-ansible", k3s_ansible="k3s-ansible")
    ] = define_setting("That role's defaults for what is unset, never its version.")
    verify: Switch = define_setting(
        "Probe traffic before and after a change, and undo one that breaks it.", default=True
    )
    verify_urls: Annotated[list[str], Converter("list of URLs", _parse_urls)] = define_setting(
        "URLs that must keep answering the control machine.", default=[], private=True
    )
    status_check: Switch = define_setting("Run `cilium status` after a change.", default=True)
    install_only: Switch = define_setting(
        "Install Cilium if it is absent, and then leave it alone.", default=False
    )
    remove_old_resources: Switch = define_setting(
        "Delete Cilium objects that no Helm release owns.", default=False
    )
    remove_kube_proxy: Switch = define_setting(
        "Remove kube-proxy once Cilium has replaced it.", default=False
    )
    list_images: Switch = define_setting("Print the exact images, for mirroring.", default=False)
    values_files: Annotated[
        list[str],
        Converter("paths", lambda value: list(map(converters.parse_text, converters.parse_list(value)))),
    ] = define_setting("Helm values files on the control machine. They beat named settings.", default=[])
    extra_values: Annotated[Json, converters.MAP] = define_setting(
        "Helm values. They beat the files.", default={}
    )
    install_extra_flags: Arguments = define_setting(
        "`--repository` sets the chart, and `--set*` adds to the values above. Other flags are refused.",
        private=True,
    )


class Pacing(Model):
    """Rollouts"""

    canary: Annotated[str | Literal[False] | None, Converter("text", _parse_canary)] = define_setting(
        "The node that goes first, or a label selector for it. Unset, a worker with few pods. False for none."
    )
    max_unavailable: Annotated[str | None, Converter("number or percentage", _parse_budget)] = define_setting(
        "The largest wave. Unset: the values' own `maxUnavailable`, else 10%, at least 2 and at most 50."
    )
    pause: Switch = define_setting("Stop after the canary.", default=False)


class Objects(Model):
    """Objects beside the release"""

    loadbalancer_ip_pools: Maps = define_setting("CiliumLoadBalancerIPPool objects.", adds_up=True)
    l2_announcement_policies: Maps = define_setting("CiliumL2AnnouncementPolicy objects.", adds_up=True)
    bgp_cluster_configs: Maps = define_setting("CiliumBGPClusterConfig objects.", adds_up=True)
    bgp_peer_configs: Maps = define_setting("CiliumBGPPeerConfig objects.", adds_up=True)
    bgp_advertisements: Maps = define_setting("CiliumBGPAdvertisement objects.", adds_up=True)
    bgp_node_config_overrides: Maps = define_setting("CiliumBGPNodeConfigOverride objects.", adds_up=True)
    bgp_peering_policies: Maps = define_setting(
        "CiliumBGPPeeringPolicy objects, the first BGP API.", adds_up=True
    )
    manifests: Annotated[list[Json] | None, Converter("list", converters.parse_list)] = define_setting(
        "Any other objects: maps, YAML files, or `.j2` templates that see the first host's data.",
        adds_up=True,
    )
    bgp: Flag = define_setting("Make the BGP objects from the settings below.")
    bgp_my_asn: Count = define_setting("The nodes' AS number.")
    bgp_peer_asn: Count = define_setting("The router's AS number.")
    bgp_peer_address: Text = define_setting("The router's address.")
    bgp_neighbors: Annotated[list[Neighbor], Converter("list of maps", _parse_neighbors)] = define_setting(
        "Several routers: `peer_address`, `peer_asn` and perhaps `password`. "
        "Every host's `cilium_bgp_neighbors__*` lists are added.",
        default=[],
        private=True,
    )
    bgp_neighbors_groups: Words = define_setting("Take those lists only from hosts in these groups.")
    bgp_password: Annotated[
        SecretValue | Literal[False] | None,
        Converter("secret", converters.allow_false(converters.parse_secret)),
    ] = define_setting("The password of routers that have none of their own. False removes it.", private=True)
    bgp_lb_cidr: Annotated[
        str | Literal[False] | None, Converter("text", converters.allow_false(converters.parse_text))
    ] = define_setting(
        "Addresses for Services: a range, `first-last`, or one address. False removes the pool."
    )
    export_pod_cidr: Flag = define_setting("Advertise the pod ranges.", aliases="cilium_exportPodCIDR")
    bgp_wait: Switch = define_setting("Wait until the sessions are established.", default=False)
    install_gateway_api: Flag = define_setting("Install Gateway API's CRDs.", name="gateway_api_enabled")
    gateway_api_version: Version = define_setting(
        "Unset, the one that this Cilium needs.", name="gateway_api_version"
    )
    gateway_api_channel: Annotated[str, build_choice_parser("standard", "experimental")] = define_setting(
        "The bundle's channel.", default="standard", name="gateway_api_channel"
    )
    gateway_api_url: Text = define_setting(
        "The bundle: a URL, or a file on the control machine.",
        name="gateway_api_url",
        aliases="gateway_api_crds_download_url",
        private=True,
    )
    gateway_api_sha256: Sha256 = define_setting("The bundle's digest.", name="gateway_api_sha256")
    github_url: Annotated[str, converters.URL] = define_setting(
        "A mirror of GitHub.", default="https://github.com", name="github_url", private=True
    )


class Surroundings(Model):
    """What the Ansible roles say about the cluster"""

    kube_service_addresses: Cidr4 = define_setting(
        "The Service range, for the checks.", name="kube_service_addresses"
    )
    kube_service_addresses_ipv6: Cidr6 = define_setting(
        "The same for IPv6.", name="kube_service_addresses_ipv6"
    )
    apiserver_endpoint: Text = define_setting(
        "The API's virtual address. Agents never use it.", name="apiserver_endpoint"
    )
    kube_network_plugin: Text = define_setting("The CNI that kubespray deploys.", name="kube_network_plugin")
    deploy_additionally: Switch = define_setting("Cilium is meant to run beside another CNI.", default=False)
    kube_owner: Text = define_setting("Whom kubespray makes the owner of /opt/cni/bin.", name="kube_owner")
    ignore_assert_errors: Switch = define_setting(
        "Skip the kernel and owner checks.", default=False, name="ignore_assert_errors"
    )
    min_version_required: Annotated[
        str | None,
        Converter(
            "version", lambda value: converters.parse_version(f"{value}.0" if _is_minor(value) else value)
        ),
    ] = define_setting("Refuse an older Cilium.")
    loadbalancer_apiserver: converters.Map = define_setting(
        "`address` and `port` of the API's load balancer: the first choice for agents.",
        name="loadbalancer_apiserver",
    )
    apiserver_loadbalancer_domain_name: Text = define_setting(
        "Its name.", name="apiserver_loadbalancer_domain_name"
    )
    kube_apiserver_port: Port = define_setting("Its port, where it names none.", name="kube_apiserver_port")
    loadbalancer_apiserver_localhost: Flag = define_setting(
        "With the kubespray profile: agents use the proxy on their node.",
        name="loadbalancer_apiserver_localhost",
    )
    loadbalancer_apiserver_port: Port = define_setting(
        "That proxy's port.", name="loadbalancer_apiserver_port"
    )
    dns_domain: Text = define_setting(
        "With the kubespray profile: the cluster's DNS domain.", name="dns_domain", fallbacks="cluster_name"
    )


def _is_minor(value: Any) -> bool:
    return isinstance(value, str) and value.count(".") == 1


class Settings(
    RunSettings,
    General,
    Pacing,
    Routing,
    Addresses,
    Security,
    Observability,
    Workloads,
    Images,
    Objects,
    Surroundings,
):
    """One cluster's settings, with the profile's defaults. `stated` is what the inventory set."""

    # The content of `values_files`, by path.
    file_values: Mapping[str, Json] = MappingProxyType({})
    # A local chart's own version.
    chart_version: str | None = None
    # Whether the inventory sets anything that reaches Helm values.
    configured: bool = False
    # For each stated attribute, the name of the variable that the inventory used.
    written_as: Mapping[str, str] = MappingProxyType({})
    # The Helm path of each variable that its Ansible role ignored or got wrong.
    corrected: Mapping[str, str] = MappingProxyType({})

    @property
    def chart_url_version(self) -> str | None:
        """The version in the file name, if `chart` is the URL of an archive."""
        is_archive_url = classify_chart(self.chart) is ChartLocation.ARCHIVE_URL
        return parse_archive_name(self.chart) if self.chart and is_archive_url else None

    @property
    def chart_versions(self) -> list[str]:
        """The versions that `chart` offers. Empty if that is unknown without a download."""
        if self.chart and classify_chart(self.chart) is ChartLocation.ARCHIVE_DIRECTORY:
            return list(find_archives(self.chart))
        return list(filter(None, [self.chart_version or self.chart_url_version]))

    def objects_need(self, kind_prefix: str) -> list[str]:
        """The variables that list objects of the kinds "CiliumBGP" or "CiliumL2"."""
        lists = {"CiliumBGP": ("bgp", *BGP_LISTS), "CiliumL2": ("l2_announcement_policies",)}[kind_prefix]
        found = [f"cilium_{attribute}" for attribute in lists if getattr(self, attribute)]
        if any(str(obj.get("kind")).startswith(kind_prefix) for obj in self.manifests or ()):
            found.append("cilium_manifests")
        return found


BGP_LISTS = (
    "bgp_cluster_configs",
    "bgp_peer_configs",
    "bgp_advertisements",
    "bgp_node_config_overrides",
    "bgp_peering_policies",
)
