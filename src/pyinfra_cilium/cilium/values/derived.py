"""Values that nobody set: worked out at first install, and kept from then on.

They are always stated, because the Cilium CLI fills in what is missing, and differently on each command.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from pyinfra_cilium.cilium.chart import get_agent_option
from pyinfra_cilium.cilium.inspection.agents import get_agent_container, get_agent_daemon_set
from pyinfra_cilium.cilium.inspection.distributions import (
    derive_api_endpoint,
    find_multus,
    get_cloud,
    get_declared_pod_ranges,
    get_dns_domain,
    get_flavor,
    runs_kube_proxy,
)
from pyinfra_cilium.cilium.inspection.other_cni import find_coexisting_cni
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.pod_ranges import NODE_MASKS, choose_pod_range, cluster_families
from pyinfra_cilium.core.addresses import parse_networks, split_words
from pyinfra_cilium.core.arguments import list_option_values
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, merge_trees
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.helm.record import parse_release_metadata
from pyinfra_cilium.kube.objects import Ref

POOLS = {family: f"ipam.operator.clusterPoolIPv{family}PodCIDRList" for family in (4, 6)}
_MASKS = {family: f"ipam.operator.clusterPoolIPv{family}MaskSize" for family in (4, 6)}
_MICROK8S = "/var/snap/microk8s/current"
# The chart's capabilities of the agent, without SYS_MODULE and SYSLOG.
AGENT_CAPABILITIES = (
    *("CHOWN", "KILL", "NET_ADMIN", "NET_RAW", "IPC_LOCK", "SYS_ADMIN", "SYS_RESOURCE"),
    *("DAC_OVERRIDE", "FOWNER", "SETGID", "SETUID"),
)
_MINIMUM_IPV6_MTU = 1280
_FLAVORS: dict[str, Json] = {
    "kind": {"ipam.mode": "kubernetes"},
    "microk8s": {
        "cni.binPath": f"{_MICROK8S}/opt/cni/bin",
        "cni.confPath": f"{_MICROK8S}/args/cni-network",
        "daemon.runPath": f"{_MICROK8S}/var/run/cilium",
    },
    "rancher-desktop": {"cni.binPath": "/usr/libexec/cni"},
    # Talos mounts cgroups itself, and lets no pod have SYS_MODULE.
    "talos": {
        "ipam.mode": "kubernetes",
        "cgroup.autoMount.enabled": False,
        "cgroup.hostRoot": "/sys/fs/cgroup",
        "securityContext.capabilities.ciliumAgent": list(AGENT_CAPABILITIES),
        "securityContext.capabilities.cleanCiliumState": ["NET_ADMIN", "SYS_ADMIN", "SYS_RESOURCE"],
    },
}
# What the CLI adds in a cloud when it installs, and not when it upgrades.
_CLOUD_PATHS = (
    *("routingMode", "tunnelProtocol", "ipam", "eni", "gke", "azure", "aksbyocni", "nodeinit", "cni.binPath"),
    *("bpf.masquerade", "enableIPv4Masquerade", "enableIPv6Masquerade"),
)


def is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "strict")


def _parse_number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


# For each Helm path: how to read its key of cilium-config, and what the chart does without a value.
_CONFIG: dict[str, tuple[Callable[[str], Any], Any]] = {
    "cluster.name": (str, "default"),
    "routingMode": (str, "tunnel"),
    "tunnelProtocol": (str, "vxlan"),
    "tunnelPort": (_parse_number, 0),
    "kubeProxyReplacement": (is_on, False),
    "ipam.mode": (str, "cluster-pool"),
    "ipv4.enabled": (is_on, True),
    "ipv6.enabled": (is_on, False),
    "autoDirectNodeRoutes": (is_on, False),
    "ipv4NativeRoutingCIDR": (str, ""),
    "ipv6NativeRoutingCIDR": (str, ""),
    POOLS[4]: (str.split, ["10.0.0.0/8"]),
    POOLS[6]: (str.split, ["fd00::/104"]),
    _MASKS[4]: (_parse_number, NODE_MASKS[4]),
    _MASKS[6]: (_parse_number, NODE_MASKS[6]),
}


# What is kept from the release once the inventory no longer sets it.
DERIVED_PATHS = (*_CONFIG, "operator.replicas", "k8sServiceHost", "k8sServicePort", "upgradeCompatibility")


def _get_default(path: str) -> Any:
    _, default = _CONFIG.get(path, (str, ""))
    return default


def get_stored_values(observed: Observed) -> Json:
    """The release's values. Those of a revision that failed are not worth keeping, if there are others."""
    release = observed.deployed or observed.release
    return release.values if release else {}


def _derive_cluster_name(observed: Observed) -> str:
    """The kubeconfig's name for the cluster, in the form that Cilium accepts."""
    name = observed.cluster_name.rpartition(":cluster/")[2]
    name = name.partition(".")[0] if name.endswith(".eksctl.io") else name
    return re.sub(r"[^a-z0-9]", "-", name.lower()).strip("-")[:32].rstrip("-") or "default"


def _get_effective_value(values: Json, path: str, default: Any = None) -> Any:
    """Return the value of `path`, or of the agent option in `values` that overrules it."""
    arguments, option = values.get("extraArgs"), get_agent_option(path)
    given = list_option_values(arguments if isinstance(arguments, list) else ()).get(option)
    return (
        given[-1] if given else get_nested(values, ("extraConfig", option), get_nested(values, path, default))
    )


def _uses_netkit(values: Json) -> bool:
    return _get_effective_value(values, "bpf.datapathMode") in ("netkit", "netkit-l2")


class _Derivation:
    def __init__(self, settings: Settings, observed: Observed, stated: Json, version: str | None) -> None:
        self.version = version
        self.settings, self.observed, self.stated = settings, observed, stated
        self.stored = get_stored_values(observed)
        self.installed = bool(observed.release or observed.config)
        self.values: Json = {}
        self.findings: list[Finding] = []

    def put(self, path: str, value: Any) -> None:
        if value is not None:
            self.values = merge_trees(self.values, build_nested(path, value))

    def now(self, path: str, default: Any = None) -> Any:
        """The value that Helm will get."""
        return get_nested(self.stated, path, get_nested(self.values, path, default))

    def is_enabled(self, path: str, *, default: bool = False) -> bool:
        return is_on(_get_effective_value(merge_trees(self.values, self.stated), path, default))

    def live(self, path: str) -> Any:
        """The value that runs: the release's, else that of cilium-config, else the chart's."""
        read, default = _CONFIG[path]
        stored, text = get_nested(self.stored, path), self.observed.config.get(get_agent_option(path))
        if stored not in (None, ""):
            return stored
        return read(text) if text else default

    def state(self, path: str, fresh: Any) -> None:
        """Always give Helm this key: as it runs, or `fresh` for a first install."""
        self.put(path, self.live(path) if self.installed else fresh)

    def keep(self, path: str) -> None:
        """Keep a value as it runs. Helm is not given the key while that is the chart's default."""
        if self.observed.release or path not in _CONFIG:
            self.put(path, get_nested(self.stored, path))
        elif self.live(path) != _get_default(path):
            self.put(path, self.live(path))

    def identity(self) -> None:
        self.state("cluster.name", _derive_cluster_name(self.observed))
        running = self.observed.objects.get(Ref("apps", "Deployment", "kube-system", "cilium-operator"))
        # Replicas repel each other, so a second one needs a second node.
        fitting = 2 if self.observed.release or sum(not node.dead for node in self.observed.nodes) > 1 else 1
        self.put(
            "operator.replicas",
            get_nested(self.stored, "operator.replicas", get_nested(running, "spec.replicas", fitting)),
        )

    def surroundings(self) -> None:
        flavor = get_flavor(self.observed)
        values = dict(_FLAVORS.get(flavor, {}))
        if find_multus(self.observed):
            values["cni.exclusive"] = False
        other = find_coexisting_cni(self.settings, self.observed)
        if other and not self.observed.is_migrating:
            values["cni.exclusive"] = False
        if other and not self.installed:
            # Cilium's own VXLAN port is flannel's too.
            self.put("tunnelPort", 8474 if other.vxlan_port == 8473 else 8473)
        if "ipam.mode" in values and not self.installed and self.needs_cluster_pool():
            del values["ipam.mode"]
        for path, value in values.items():
            self.put(path, get_nested(self.stored, path) if self.installed else value)
        if self.now("cni.exclusive") is None and self.has_newer_multus():
            self.put("cni.exclusive", False)
        if flavor == "talos" and self.is_enabled("bpf.masquerade"):
            self.derive_legacy_routing()
        domain = get_dns_domain(self.observed)
        if domain not in ("", "cluster.local") and is_on(get_nested(self.stated, "hubble.relay.enabled")):
            self.put("hubble.peerService.clusterDomain", domain)

    def needs_cluster_pool(self) -> bool:
        """Whether the inventory has a pool, or an address family, that the nodes' podCIDRs would not give."""
        cidrs = [cidr for node in self.observed.nodes for cidr in node.pod_cidrs]
        subnets = {4: self.settings.kube_pods_subnet, 6: self.settings.kube_pods_subnet_ipv6}
        has_pool = any(
            get_nested(self.stated, POOLS[n]) not in (None, [subnets[n]], _get_default(POOLS[n]))
            for n in POOLS
        )
        return has_pool or (self.is_enabled("ipv6.enabled") and bool(cidrs) and not parse_networks(cidrs, 6))

    def has_newer_multus(self) -> bool:
        """Whether Multus was installed after the release's last revision. A takeover changes no value."""
        release, name = self.observed.release, find_multus(self.observed)
        metadata = (obj["metadata"] for obj in self.observed.daemon_sets if obj["metadata"]["name"] == name)
        created = next((one.get("creationTimestamp") for one in metadata), None)
        is_ours = release and parse_release_metadata(release).sent
        return bool(
            release and is_ours and created and datetime.fromisoformat(created).timestamp() > release.written
        )

    def derive_legacy_routing(self) -> None:
        """Talos forwards DNS to the host, which eBPF host routing bypasses."""
        path = "bpf.hostLegacyRouting"
        is_new = not self.installed or not is_on(
            _get_effective_value(
                self.stored, "bpf.masquerade", self.observed.config.get("enable-bpf-masquerade")
            )
        )
        value = get_nested(self.stored, path, True if is_new else None)
        # Before 1.20 netkit starts with legacy routing, so a release that has both keeps them.
        keeps_netkit = _uses_netkit(self.stored) and not (self.version and get_minor(self.version) >= (1, 20))
        has_bbr = self.is_enabled("bandwidthManager.enabled") and self.is_enabled("bandwidthManager.bbr")
        features = {
            "BBR": has_bbr and not self.is_enabled("bandwidthManager.bbrHostNamespaceOnly"),
            "BIG TCP": self.is_enabled("enableIPv4BIGTCP") or self.is_enabled("enableIPv6BIGTCP"),
            "netkit": _uses_netkit(self.stated) and not keeps_netkit,
        }
        feature = next((name for name, is_used in features.items() if is_used), None)
        if not (value and feature):
            self.put(path, value)
        elif get_nested(self.stated, path) is None:
            message = (
                f"{feature} needs eBPF host routing, so {path} is not derived; for pods to resolve external "
                "names, Talos needs machine.features.hostDNS.forwardKubeDNSToHost: false"
            )
            self.findings.append(build_notice("derived-value", message))

    def service_proxy(self) -> None:
        lacks_kube_proxy = self.observed.exists and not runs_kube_proxy(self.observed)
        self.state("kubeProxyReplacement", lacks_kube_proxy)
        source = self.stored
        if not self.observed.release:
            env = {
                item.get("name"): item.get("value")
                for item in get_agent_container(self.observed).get("env", ())
            }
            source = {
                f"k8sService{part}": env.get(f"KUBERNETES_SERVICE_{part.upper()}")
                for part in ("Host", "Port")
            }
        self.values |= {key: source.get(key) or "" for key in ("k8sServiceHost", "k8sServicePort")}
        if self.now("k8sServiceHostRef.name"):
            self.values["k8sServiceHost"] = ""
        elif (host := self.stated.get("k8sServiceHost")) is not None:
            if host not in ("", "auto") and not self.values["k8sServicePort"]:
                known, _ = derive_api_endpoint(self.settings, self.observed)
                self.values["k8sServicePort"] = known.get("k8sServicePort", "6443")
        elif not self.values["k8sServiceHost"] and self.needs_endpoint(lacks_kube_proxy):
            known, notices = derive_api_endpoint(self.settings, self.observed)
            self.values |= known
            self.findings += notices

    def needs_endpoint(self, lacks_kube_proxy: bool) -> bool:
        replacing = is_on(self.now("kubeProxyReplacement"))
        if self.installed:
            will_lack_it = lacks_kube_proxy or self.settings.remove_kube_proxy
            return replacing and (will_lack_it or not is_on(self.live("kubeProxyReplacement")))
        return replacing or lacks_kube_proxy

    def routing(self) -> None:
        self.state("routingMode", "tunnel")
        self.keep("tunnelPort")
        if self.now("routingMode") != "native":
            self.state("tunnelProtocol", "vxlan")
        elif self.live("routingMode") == "native":
            self.keep("tunnelProtocol")
            if self.stated.get("routingMode") is None:
                # Native routing that is kept must keep what makes it work.
                for path in ("autoDirectNodeRoutes", "ipv4NativeRoutingCIDR", "ipv6NativeRoutingCIDR"):
                    self.keep(path)

    def addresses(self) -> None:
        for path in ("ipam.mode", "ipv4.enabled", "ipv6.enabled", *_MASKS.values()):
            self.keep(path)
        if not self.installed and 6 in (families := cluster_families(self.observed)):
            if (
                4 in families
                and get_nested(self.stated, "ipv6.enabled") is None
                and (conflict := self.find_ipv6_conflict())
            ):
                self.findings.append(
                    build_notice("derived-value", f"ipv6.enabled is not derived, because {conflict}")
                )
            else:
                self.put("ipv6.enabled", True)
                self.put("ipv4.enabled", 4 in families)
        if self.now("ipam.mode", "cluster-pool") != "cluster-pool":
            return
        for family, path in POOLS.items():
            switch = f"ipv{family}.enabled"
            if get_nested(self.stated, path) is not None or not is_on(self.now(switch, family == 4)):
                continue
            if self.installed and is_on(self.live(switch)) and self.live("ipam.mode") == "cluster-pool":
                self.put(path, self.live(path))
                continue
            mask = _parse_number(str(self.now(_MASKS[family]))) or NODE_MASKS[family]
            is_native = self.now("routingMode") == "native"
            native = parse_networks([self.now(f"ipv{family}NativeRoutingCIDR")] if is_native else [], family)
            ranges, findings = choose_pod_range(self.settings, self.observed, family, mask, *native)
            self.put(path, ranges or None)
            self.findings += findings
            # An IPv6 /56 holds too many shares of the chart's size for the operator's allocator.
            if ranges and mask - (prefix := int(ranges[0].partition("/")[2])) > 16 and family == 6:
                self.put(_MASKS[family], 64 if 48 <= prefix < 64 else prefix + 16)

    def find_ipv6_conflict(self) -> str:
        """Return why the inventory's values cannot run with IPv6. Empty if they can."""
        if 0 < (_parse_number(str(self.now("MTU"))) or 0) < _MINIMUM_IPV6_MTU:
            return f"MTU is below {_MINIMUM_IPV6_MTU}"
        has_range = self.now("ipam.mode", "cluster-pool") == "cluster-pool" or self.list_pod_ranges(6)
        if self.lacks_native_range(6) and not (
            has_range and (self.may_derive_native_range or self.settings.mode)
        ):
            return "native routing would need ipv6NativeRoutingCIDR"
        return ""

    @property
    def may_derive_native_range(self) -> bool:
        """`cilium_tunnel_mode` implies nothing, and `cilium_mode` implies the range in a higher layer."""
        return self.settings.tunnel_mode is None and self.settings.mode is None

    def lacks_native_range(self, family: int) -> bool:
        values = merge_trees(self.values, self.stated)
        alternatives = "ipMasqAgent.enabled", "nativeRoutingCIDRFromClusterPool"
        return (
            _get_effective_value(values, "routingMode") == "native"
            and self.is_enabled(f"enableIPv{family}Masquerade", default=True)
            and not _get_effective_value(values, f"ipv{family}NativeRoutingCIDR")
            and not any(map(self.is_enabled, alternatives))
        )

    def list_pod_ranges(self, family: int) -> list[str]:
        """Return the ranges that pods get their addresses from. Empty where they are unknown."""
        mode = self.now("ipam.mode", "cluster-pool")
        if mode == "kubernetes":
            return list(map(str, parse_networks(get_declared_pod_ranges(self.observed), family)))
        return split_words(self.now(POOLS[family])) if mode == "cluster-pool" else []

    def derive_native_ranges(self) -> None:
        """The agent exits without a native range, and the pod range is the smallest valid one."""
        for family in POOLS if self.may_derive_native_range else ():
            path, ranges = f"ipv{family}NativeRoutingCIDR", self.list_pod_ranges(family)
            is_enabled = self.is_enabled(f"ipv{family}.enabled", default=family == 4)
            if (
                not is_enabled
                or get_nested(self.stated, path) is not None
                or not self.lacks_native_range(family)
            ):
                continue
            if kept := self.live(path):
                self.put(path, kept)
            elif len(ranges) == 1:
                self.put(path, ranges[0])
                self.findings.append(
                    build_notice("derived-value", f"{path} is derived: the pod range, {ranges[0]}")
                )


def derive_values(
    settings: Settings, observed: Observed, stated: Json, version: str | None = None
) -> tuple[Json, list[Finding]]:
    """The lowest layer of values. `stated` is all the layers above, which some of them follow."""
    work = _Derivation(settings, observed, stated, version)
    work.identity()
    work.service_proxy()
    work.surroundings()
    if get_cloud(observed):
        for path in _CLOUD_PATHS:
            work.put(path, get_nested(work.stored, path))
    else:
        work.routing()
        work.addresses()
        work.derive_native_ranges()
    return work.values, work.findings


def get_first_install_value(settings: Settings, observed: Observed, stated: Json, path: str) -> Any:
    """What would be derived for one of `DERIVED_PATHS` if the cluster had no Cilium yet."""
    others = [obj for obj in observed.daemon_sets if obj is not get_agent_daemon_set(observed)]
    empty = replace(observed, release=None, deployed=None, config={}, objects={}, daemon_sets=others)
    values, _ = derive_values(settings, empty, stated)
    return get_nested(values, path, _get_default(path))
