"""Settings that may differ from host to host."""

from collections.abc import Mapping
from typing import Annotated, Any

from pyinfra_cilium.core import converters
from pyinfra_cilium.core.converters import (
    COUNT,
    SECONDS,
    TEXT,
    Converter,
    Map,
    Text,
    Url,
    build_choice_parser,
)
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.model import Model, define_setting, load_settings
from pyinfra_cilium.host.connector import CONTEXT


class HostSettings(Model):
    """Each host"""

    cluster: Annotated[str, TEXT] = define_setting("Hosts with the same value are one cluster.", default="")
    kubeconfig: Text = define_setting(
        "An admin kubeconfig on the host. Unset, the usual places are searched."
    )
    context: Text = define_setting("Needed when the kubeconfig has several contexts.")
    api_route: Annotated[str | None, build_choice_parser("ssh", "relay", "direct")] = define_setting(
        "How the API is reached: `ssh`, or `direct` for `@local`. `relay` suits an sshd without forwarding."
    )
    bin_dir: Annotated[
        str, Converter("path", converters.build_pattern_parser("(/.*?)/*", "an absolute path"))
    ] = define_setting(
        "Where the programs go that a deploy downloads.", default="/usr/local/bin", fallbacks="bin_dir"
    )
    download_retries: Annotated[int, COUNT] = define_setting(
        "Retries of a download.", default=3, name="download_retries"
    )
    download_delay: Annotated[float, SECONDS] = define_setting(
        "The pause between them.", default=2, name="download_delay"
    )
    github_url: Url = define_setting("A mirror of GitHub.", name="github_url", private=True)
    http_proxy: Text = define_setting("For downloads, never for the API.", name="http_proxy", private=True)
    https_proxy: Text = define_setting("For downloads, never for the API.", name="https_proxy", private=True)
    no_proxy: converters.Words = define_setting(
        "Hosts that downloads reach without the proxy.", name="no_proxy"
    )
    proxy_env: Map = define_setting(
        "The environment of downloads. It beats the three above.", name="proxy_env"
    )

    @property
    def proxy(self) -> dict[str, str]:
        """Environment variables for downloads. They may hold a password."""
        no_proxy = ",".join(self.no_proxy or ())
        named = {"http_proxy": self.http_proxy, "https_proxy": self.https_proxy, "no_proxy": no_proxy}
        given = {key: str(value) for key, value in (self.proxy_env or {}).items() if value}
        for key, fallback in named.items():
            # curl reads only the lower-case http_proxy, and other programs only the upper-case one.
            if value := given.get(key) or given.get(key.upper()) or fallback:
                given = {key: value, key.upper(): value} | given
        return given


def get_explicit_cluster(data: Mapping[str, Any]) -> str:
    name = data.get("cilium_cluster")
    return "" if converters.is_unset(name) else str(name).strip()


def get_cluster_name(data: Mapping[str, Any]) -> str:
    """Each `@kube` host is a cluster of its own, unless the inventory names its cluster."""
    return get_explicit_cluster(data) or str(data.get(CONTEXT, ""))


def load_host_data(data: Mapping[str, Any]) -> tuple[HostSettings, list[Finding]]:
    return load_settings(HostSettings, {"": data})
