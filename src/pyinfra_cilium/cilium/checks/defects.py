"""Known defects of Cilium's releases. Each row has its version ranges, its condition and its effect."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from packaging.version import Version

from pyinfra_cilium.cilium.checks.config import Config, get_running_desired
from pyinfra_cilium.cilium.checks.nodes import apply_ignore_assert_errors, get_kernels
from pyinfra_cilium.cilium.checks.policies import find_service_port_rules
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.host.kernel import parse_kernel

_SHARING_KEYS = {"lbipam.cilium.io/sharing-key", "io.cilium/lb-ipam-sharing-key"}


class Defect(NamedTuple):
    # The first affected version of each range, and the first one after it. None if no fix is released.
    ranges: Mapping[str, str | None]
    # Whether it concerns the cluster. A list names the nodes or objects that it concerns.
    condition: Callable[[Config, Observed], object]
    effect: str
    # The agent exits, or cannot connect pods.
    is_fatal: bool = False
    # What to do, if that is not an upgrade to the end of a range.
    remedy: str = ""
    # The condition reads the network policies.
    needs_policies: bool = False

    def affects(self, version: str) -> bool:
        release = Version(Version(version).base_version)
        return any(
            Version(first) <= release and (end is None or release < Version(end))
            for first, end in self.ranges.items()
        )

    def build_finding(self, matches: object) -> Finding:
        subjects = f"{format_truncated_list(matches)}: " if isinstance(matches, list) else ""
        remedy = self.remedy or f"fixed in {', '.join(filter(None, self.ranges.values()))}"
        message = f"{subjects}{self.effect}; {remedy}"
        finding = Finding("kernel", message) if self.is_fatal else build_notice("known-defect", message)
        return replace(finding, subject=tuple(self.ranges))


def _find_kernels_from_7_2(config: Config, observed: Observed) -> list[str]:
    kernels = get_kernels(observed).items()
    return [f"{name} runs {kernel}" for name, kernel in kernels if (parse_kernel(kernel) or ()) >= (7, 2)]


def _find_hosts_lacking_btf(config: Config, observed: Observed) -> list[str]:
    uses_socket_lb = config.replaces_kube_proxy or config.on("socketLB.enabled")
    return [host.name for host in observed.hosts if uses_socket_lb and host.has_btf is False]


def _has_service_on_node_address(config: Config, observed: Observed) -> bool:
    addresses = {address for node in observed.nodes for address in node.addresses}
    services = observed.list_kind("Service")
    ingresses = (
        entry for service in services for entry in get_nested(service, "status.loadBalancer.ingress", [])
    )
    # k3s's ServiceLB runs one such DaemonSet for each Service, and publishes the nodes' addresses.
    has_servicelb = any(obj["metadata"]["name"].startswith("svclb-") for obj in observed.daemon_sets)
    return has_servicelb or any(ingress.get("ip") in addresses for ingress in ingresses)


def _has_shared_address(config: Config, observed: Observed) -> bool:
    services = observed.list_kind("Service")
    return any(
        _SHARING_KEYS.intersection(get_nested(service, "metadata.annotations", {})) for service in services
    )


def _uses_ads(config: Config, observed: Observed) -> bool:
    is_default = config.text("upgradeCompatibility") in ("", "1.20")
    return config.text("envoy.xdsMode").endswith("ads") or (is_default and not config.on("envoy.xdsMode"))


def _has_local_envoy_service(config: Config) -> bool:
    services = {"gatewayAPI": "gatewayAPI", "ingressController": "ingressController.service"}
    enabled = (path for feature, path in services.items() if config.on(f"{feature}.enabled"))
    return any(config.text(f"{path}.externalTrafficPolicy") == "Local" for path in enabled)


# Each comment names the pull request or issue in github.com/cilium/cilium.
DEFECTS = (
    # 48016
    Defect(
        {"1.16.0": "1.18.14", "1.19.0": "1.19.8", "1.20.0": "1.20.2"},
        _find_kernels_from_7_2,
        "the agent exits at start on kernel 7.2 and later",
        is_fatal=True,
    ),
    # 48778
    Defect(
        {"1.19.8": "1.20.0", "1.20.2": None},
        _find_hosts_lacking_btf,
        "the kernel has no BTF (/sys/kernel/btf/vmlinux), without which the socket load balancer does not "
        "load from 1.19.8 and 1.20.2 on, and new pods get no network",
        is_fatal=True,
        remedy="use a kernel with CONFIG_DEBUG_INFO_BTF, or set cilium_version to 1.20.1, 1.19.7 or 1.18.x",
    ),
    # 49430
    Defect(
        {"1.18.0": "1.18.17", "1.19.0": "1.19.11", "1.20.0": "1.20.5"},
        find_service_port_rules,
        "a rule with toServices and toPorts allows any destination on those ports if the Service is missing",
        needs_policies=True,
    ),
    # 50148
    Defect(
        {"1.18.0": "1.18.18", "1.19.0": "1.19.12", "1.20.0": "1.20.6"},
        lambda config, observed: True,
        "a starting agent can prune its load-balancer state, which briefly interrupts Service traffic",
    ),
    # 50346
    Defect(
        {"1.19.0": "1.19.12", "1.20.0": "1.20.6"},
        lambda config, observed: True,
        "a network policy with a malformed CIDR rule crashes the agent",
    ),
    # 47204
    Defect(
        {"1.19.0": "1.19.7"},
        lambda config, observed: not config.replaces_kube_proxy,
        "with kube-proxy, pods cannot reach a LoadBalancer address with externalTrafficPolicy: Local "
        "from a node without a backend",
    ),
    # 46262
    Defect({"1.19.0": "1.19.7"}, _has_shared_address, "an operator restart can reassign shared Service IPs"),
    # 45572
    Defect(
        {"1.19.0": "1.19.5"},
        _has_service_on_node_address,
        "a Service address that equals a node's address cuts other traffic to that node, including SSH",
    ),
    # 47624
    Defect({"1.20.0": "1.20.1"}, _uses_ads, "the xDS mode ads can livelock the agent and Envoy"),
    # 49525
    Defect(
        {"1.20.3": "1.20.4"},
        lambda config, observed: config.on("gatewayAPI.enabled"),
        "a BackendTLSPolicy causes high CPU usage, and Gateways stop forwarding",
    ),
    # 27800
    Defect(
        {"1.20.2": None},
        lambda config, observed: config.on("l2announcements.enabled") and _has_local_envoy_service(config),
        "the address of a Gateway or Ingress with externalTrafficPolicy Local is not announced on L2",
        remedy="set that externalTrafficPolicy to Cluster",
    ),
)


def needs_policies(version: str) -> bool:
    return any(defect.needs_policies and defect.affects(version) for defect in DEFECTS)


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    for defect in DEFECTS:
        if defect.affects(desired.version) and (matches := defect.condition(config, observed)):
            yield apply_ignore_assert_errors(desired, defect.build_finding(matches))


def find_new_defects(desired: Desired, observed: Observed, version: str) -> list[Finding]:
    """Return the defects that `version` has with the desired values, and that the running release lacks."""
    running = get_running_desired(desired, observed)
    existing = {found.key for found in check(running, observed)} if running else set()
    return [f for f in check(replace(desired, version=version), observed) if f.key not in existing]
