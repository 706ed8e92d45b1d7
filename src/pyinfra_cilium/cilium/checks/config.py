"""What the agents will run: the user's values over the target chart's defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packaging.version import Version

from pyinfra_cilium.cilium.chart import chart_of, get_agent_option
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_agent_daemon_set
from pyinfra_cilium.cilium.objects.kinds import KINDS
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.values.written import find_origin
from pyinfra_cilium.cilium.versions import get_known_minor
from pyinfra_cilium.core.arguments import list_option_values
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.manifests import Manifests

# Defaults that the templates or the agent supply where values.yaml has none.
IMPLIED = {
    "cni.chainingMode": "none",
    "enableIPv4Masquerade": True,
    "kubeProxyReplacement": False,
    "loadBalancer.dsrDispatch": "opt",
    "loadBalancer.mode": "snat",
    "routingMode": "tunnel",
    "tunnelProtocol": "vxlan",
}
# What a cloud's switch changes in those.
CLOUD_IMPLIED: dict[str, Json] = {
    "eni.enabled": {"ipam.mode": "eni", "routingMode": "native"},
    "gke.enabled": {"routingMode": "native"},
}


def get_agent_options(values: Json) -> dict[str, str]:
    """The options that reach the agent past the chart. Its arguments beat its ConfigMap."""
    extra, arguments = values.get("extraConfig"), values.get("extraArgs")
    found = {key: _format_value(value) for key, value in extra.items()} if isinstance(extra, Mapping) else {}
    flags = list_option_values(arguments if isinstance(arguments, list) else ())
    return found | {name: given[-1] for name, given in flags.items()}


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


class Config:
    """Reads any input without failing: a value of the wrong type is `helm_keys`' to report."""

    def __init__(self, desired: Desired) -> None:
        self.values = desired.values
        self.version = Version(desired.version)
        self.chart = chart_of(desired.version)
        self.minor = get_known_minor(desired.version)
        self.options = get_agent_options(desired.values)
        self._implied = dict(IMPLIED)
        for switch, implied in CLOUD_IMPLIED.items():
            self._implied |= implied if get_nested(self.values, switch) is True else {}
        self._implied["dnsProxy.enableTransparentMode"] = self.text("cni.chainingMode") == "none"
        for family in self.families if self.text("ipam.mode") in ("kubernetes", "cluster-pool") else ():
            self._implied[f"k8s.requireIPv{family}PodCIDR"] = True

    def get(self, path: str) -> Any:
        if (option := self.options.get(get_agent_option(path))) is not None:
            return {"true": True, "false": False}.get(option.lower(), option)
        key = self.chart.keys.get(path)
        if key and (value := get_nested(self.values, path, "")) != "":
            return value
        return self._implied.get(path, key and key.default)

    def text(self, path: str) -> str:
        return _format_value(self.get(path))

    def on(self, *paths: str) -> bool:
        """Whether every one of these is switched on, or filled."""
        return all(self.get(path) not in (None, False, "", "false", [], {}) for path in paths)

    def number(self, path: str) -> int | None:
        text = self.text(path).removesuffix(".0")
        return int(text) if len(text) < 20 and text.removeprefix("-").isdecimal() else None

    def is_under_disabled_feature(self, path: str) -> bool:
        """Whether an `enabled: false` above `path`, or the IPAM mode, keeps the chart from reading it."""
        if path.startswith("ipam.operator.clusterPool"):
            return self.text("ipam.mode") != "cluster-pool"
        parts = path.split(".")
        switches = (".".join([*parts[:depth], "enabled"]) for depth in range(1, len(parts)))
        is_off = any(switch != path and self.get(switch) is False for switch in switches)
        return is_off and parts[0] not in ("encryption", "envoy", "nodePort", "socketLB")

    @property
    def dispatch(self) -> str:
        return self.text("loadBalancer.dsrDispatch")

    @property
    def xdp(self) -> bool:
        return self.text("loadBalancer.acceleration") not in ("", "disabled")

    @property
    def tunnel(self) -> str:
        """The tunnel protocol; empty with native routing."""
        return "" if self.text("routingMode") == "native" else self.text("tunnelProtocol")

    @property
    def underlay(self) -> str:
        """The address family that the tunnel's own packets have."""
        stated = self.text("underlayProtocol")
        is_chosen = stated == "auto" or (not stated and self.minor >= (1, 20))
        if is_chosen:
            return "ipv4" if 4 in self.families else "ipv6"
        return stated or "ipv4"

    @property
    def encryption(self) -> str:
        """`ipsec`, `wireguard`, or empty for none."""
        chosen = self.text("encryption.type") if self.on("encryption.enabled") else ""
        switches = {f"enable-{chosen}": "true"} | self.options
        return next((kind for kind in ("ipsec", "wireguard") if switches.get(f"enable-{kind}") == "true"), "")

    @property
    def replaces_kube_proxy(self) -> bool:
        # The refused `strict` counts, so that one mistake gives one finding.
        return self.on("kubeProxyReplacement") and self.text("kubeProxyReplacement") != "disabled"

    @property
    def node_port(self) -> bool:
        """Whether Cilium handles traffic from outside to Services."""
        return self.replaces_kube_proxy or (self.minor < (1, 19) and self.on("nodePort.enabled"))

    @property
    def dsr(self) -> bool:
        return self.node_port and self.text("loadBalancer.mode") in ("dsr", "hybrid")

    @property
    def families(self) -> list[int]:
        return [family for family in (4, 6) if self.on(f"ipv{family}.enabled")]

    def masquerades(self, family: int) -> bool:
        return self.on(f"ipv{family}.enabled", f"enableIPv{family}Masquerade")

    @property
    def masquerade(self) -> bool:
        return self.masquerades(4) or self.masquerades(6)

    @property
    def bpf_host_routing(self) -> bool:
        iptables = self.masquerade and not self.on("bpf.masquerade")
        return self.node_port and not iptables and not self.on("bpf.hostLegacyRouting")

    @property
    def netkit(self) -> bool:
        return self.text("bpf.datapathMode") in ("netkit", "netkit-l2")

    @property
    def big_tcp(self) -> bool:
        return self.on("enableIPv4BIGTCP") or self.on("enableIPv6BIGTCP")

    @property
    def bbr(self) -> bool:
        return self.on("bandwidthManager.enabled", "bandwidthManager.bbr")

    @property
    def chained(self) -> bool:
        """Whether another CNI connects the pods and gives them their addresses."""
        return self.text("cni.chainingMode") not in ("none", "portmap") or self.on("cni.chainingTarget")


def get_running_config(desired: Desired, observed: Observed) -> Config:
    """The release as Helm last finished it. Without a release, what cilium-config says."""
    release = observed.deployed
    return Config(replace(desired, values=release.values if release else {"extraConfig": observed.config}))


def get_running_desired(desired: Desired, observed: Observed) -> Desired | None:
    """Return `desired` with the deployed version, values and objects, if the release has ready agents."""
    release = observed.deployed
    if release and get_nested(get_agent_daemon_set(observed), "status.numberReady"):
        live = Manifests({"": [obj for kind in KINDS for obj in observed.list_kind(kind) if obj.get("spec")]})
        return replace(desired, version=release.version, values=release.values, manifests=live)
    return None


def is_guess(desired: Desired, observed: Observed, path: str, named: object) -> bool:
    """Whether a value will be derived anew once the cluster is there. `named` is its setting's value."""
    return not observed.exists and named is None and not find_origin(desired.settings, tuple(path.split(".")))
