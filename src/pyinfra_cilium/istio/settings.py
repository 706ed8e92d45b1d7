"""Istio's inventory variables."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pyinfra_cilium.core import converters
from pyinfra_cilium.core.converters import Converter, Flag, Sha256, Switch, Url, Version, build_choice_parser
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.masking import find_placeholder_path
from pyinfra_cilium.core.model import Model, define_setting, load_settings
from pyinfra_cilium.core.names import (
    build_placeholder_error,
    check_unknown_names,
    convert_keywords,
    override_data,
)
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.istio.components import COMPONENTS, GATEWAY, Component
from pyinfra_cilium.kube.metadata import DNS_LABEL

DEFAULT_NAMESPACE = "istio-system"
# Keywords of the deploy that stand for the cilium_* setting, which holds for all deploys.
COMMON = ("allow", "api_route", "bin_dir", "cluster", "context", "kubeconfig", "timeout")

_NAME = converters.build_pattern_parser(f"({DNS_LABEL})", 'lower-case letters, digits and "-"')
Namespace = Annotated[str, Converter("name", _NAME)]


def _parse_chart_values(value: Any) -> Json:
    keys = ["global", *(component.name for component in COMPONENTS)]
    by_chart = {key: values for key, values in converters.parse_mapping(value).items() if values is not None}
    for key, values in by_chart.items():
        if key not in keys:
            raise ValueError(f"has the key {key}; put values under {', '.join(keys[:-1])} or {keys[-1]}")
        if not isinstance(values, dict):
            raise ValueError(f"must have a map of Helm values under {key}")
    return by_chart


class IstioSettings(Model):
    """Settings"""

    prefix: ClassVar[str] = "istio_"

    present: Switch = define_setting("False removes Istio.", default=True)
    version: Version = define_setting(
        "Unset: the running version, else the newest that supports the cluster."
    )
    profile: Annotated[str | None, build_choice_parser("default", "ambient")] = define_setting(
        "Sidecars, or ambient mode with istio-cni and ztunnel. Unset: as it runs, else `default`."
    )
    cni: Flag = define_setting("istio-cni for sidecars, in place of init containers. Unset: as it runs.")
    gateway: Flag = define_setting("An ingress gateway. False removes it. Unset: as it runs.")
    namespace: Namespace = define_setting("For all but the gateway.", default=DEFAULT_NAMESPACE)
    gateway_namespace: Namespace = define_setting("For the gateway.", default="istio-ingress")
    values: Annotated[Json | None, Converter("map", _parse_chart_values)] = define_setting(
        "Helm values under `base`, `istiod`, `cni`, `ztunnel` and `gateway`. Every chart gets `global`."
    )
    download_url: Url = define_setting(
        "The release archive, with `{version}` and `{arch}`. Unset: GitHub, or `github_url`.", private=True
    )
    sha256: Sha256 = define_setting("The archive's digest. Unset: the one at `<url>.sha256`.")
    helm_version: Version = define_setting("Install this Helm. Unset: the host's, else a pinned one.")
    helm_url: Annotated[str, converters.URL] = define_setting(
        "Where Helm's archives are.", default="https://get.helm.sh", private=True
    )
    helm_sha256: Sha256 = define_setting("Helm's digest. Unset: a pinned one, else the published one.")

    def get_namespace(self, component: Component) -> str:
        return self.gateway_namespace if component is GATEWAY else self.namespace


def load_istio(
    hosts: Mapping[str, Mapping[str, Any]], keywords: Mapping[str, Any]
) -> tuple[IstioSettings, list[Finding]]:
    """From all hosts of a cluster. Keywords beat host data; an unknown one raises Refusal."""
    winners = convert_keywords(keywords, IstioSettings, also=COMMON)
    hosts = {name: override_data(data, winners, IstioSettings) for name, data in hosts.items()}
    settings, findings = load_settings(IstioSettings, hosts)
    known, prefix = IstioSettings.by_name, IstioSettings.prefix
    present = dict.fromkeys(name for data in hosts.values() for name in data if str(name).startswith(prefix))
    findings += check_unknown_names([name for name in present if name not in known], known, present, prefix)
    if (path := find_placeholder_path(settings.values)) is not None:
        findings.append(build_placeholder_error(f"istio_values{path}"))
    return settings, findings
