"""What Cilium needs of each machine: its kernel, modules, interfaces, and a directory that it can write."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product, starmap

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.versions import get_minor_row
from pyinfra_cilium.core.addresses import is_overlapping, parse_networks, split_words
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.host.kernel import parse_kernel, parse_rhel_build

# Nodes report the kernel's build, and not always the release that it came with.
RHEL_BUILDS = {"8.10": 553}

_NETKIT_ROUTES = "netkit with endpointRoutes.enabled"
FEATURE_KERNELS: tuple[tuple[str, str, Callable[[Config], object]], ...] = (
    ("WireGuard", "5.6", lambda c: c.encryption == "wireguard"),
    ("BBR", "5.18", lambda c: c.bbr),
    ("BIG TCP for IPv6", "5.19", lambda c: c.on("enableIPv6BIGTCP")),
    ("BIG TCP for IPv4", "6.3", lambda c: c.on("enableIPv4BIGTCP")),
    ("BIG TCP in a tunnel", "7.3", lambda c: c.big_tcp and c.tunnel and c.version.release >= (1, 19, 3)),
    ("netkit", "6.7", lambda c: c.netkit),
    (_NETKIT_ROUTES, "6.13", lambda c: c.netkit and c.on("endpointRoutes.enabled") and c.minor >= (1, 20)),
)

NEEDED_MODULES: dict[str, tuple[str, Callable[[Config], bool]]] = {
    # The agent opens an XFRM netlink socket with or without IPsec.
    "xfrm_user": ("the agent", lambda c: True),
    "vxlan": ("the vxlan tunnel", lambda c: c.tunnel == "vxlan"),
    "geneve": ("the geneve tunnel", lambda c: c.tunnel == "geneve"),
    "wireguard": ("WireGuard", lambda c: c.encryption == "wireguard"),
    "esp4": ("IPsec", lambda c: c.encryption == "ipsec" and 4 in c.families),
    "esp6": ("IPsec", lambda c: c.encryption == "ipsec" and 6 in c.families),
    "sch_fq": ("the bandwidth manager", lambda c: c.on("bandwidthManager.enabled")),
    "tcp_bbr": ("BBR", lambda c: c.bbr),
}


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    findings = (
        *check_minimum_kernel(desired.version, observed),
        *_check_feature_kernels(observed, config),
        *_check_cni_directory(observed, config),
    )
    yield from (apply_ignore_assert_errors(desired, finding) for finding in findings)

    for module, (feature, needed) in NEEDED_MODULES.items():
        lacking = [h.name for h in observed.hosts if h.modules is not None and module not in h.modules]
        if lacking and needed(config):
            yield Finding(
                "module",
                f"{format_truncated_list(lacking)}: no kernel module {module}, which {feature} needs; "
                "install the kernel's "
                "extra modules (on Ubuntu for Raspberry Pi, linux-modules-extra-raspi)",
                subject=module,
            )
    if 6 in config.families and (lacking := [host.name for host in observed.hosts if not host.has_ipv6]):
        advice = "enable it, or set cilium_enable_ipv6: false"
        yield Finding(
            "kernel",
            f"{format_truncated_list(lacking)}: the kernel has no IPv6, so the agent would exit; {advice}",
        )


def _matches_device(patterns: tuple[str, ...], name: str) -> bool:
    """The first pattern that matches decides. A final + is a wildcard, and a leading ! excludes."""
    for pattern in patterns:
        text = pattern.removeprefix("!")
        if name.startswith(text.rstrip("+")) if text.endswith("+") else name == text:
            return text == pattern
    return all(pattern.startswith("!") for pattern in patterns)


def check_interfaces(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    patterns = tuple(pattern for word in split_words(config.get("devices")) for pattern in word.split(","))
    known = [host for host in observed.hosts if host.interfaces]
    if hosts := [h for h in known if not any(_matches_device(patterns, name) for name in h.interfaces)]:
        message = f"devices matches no interface of {format_truncated_list(host.name for host in hosts)}; "
        message += (
            f"{hosts[0].name} has {format_truncated_list(hosts[0].interfaces)}. Correct cilium_iface, or "
            "unset it"
        )
        switches = "bpf.masquerade", "hostFirewall.enabled", "l2announcements.enabled"
        is_required = config.node_port or config.encryption or any(map(config.on, switches))
        # Before the cluster exists, an earlier operation may still create the interface.
        yield Finding("device", message, "problem" if is_required and observed.exists else "notice", patterns)


def check_direct_routes(desired: Desired, observed: Observed) -> Iterator[Finding]:
    """A host may have an on-link route that its addresses do not show, so this is a notice."""
    config, addresses = (
        Config(desired),
        {node.name: parse_networks(node.addresses) for node in observed.nodes},
    )
    if config.tunnel or not config.on("autoDirectNodeRoutes") or config.on("directRoutingSkipUnreachable"):
        return
    # Without a host that reports its subnets, the first node's are assumed to be at most a /16 or a /64.
    assumed = [net.supernet(net.max_prefixlen // 2) for net in next(iter(addresses.values()), [])]
    subnets = next((parse_networks(host.networks) for host in observed.hosts if host.networks), assumed)
    remote = [
        name for name, own in addresses.items() if not any(starmap(is_overlapping, product(own, subnets)))
    ]
    if 0 < len(remote) < len(addresses):
        message = (
            f"autoDirectNodeRoutes cannot reach {format_truncated_list(remote)} from "
            f"{format_truncated_list(map(str, subnets))}"
        )
        advice = "use a tunnel, or route the pod ranges and set directRoutingSkipUnreachable: true"
        yield build_notice("direct-routes", f"{message}; {advice}")


def apply_ignore_assert_errors(desired: Desired, finding: Finding) -> Finding:
    if desired.settings.ignore_assert_errors and finding.level == "problem":
        return replace(finding, message=f"ignore_assert_errors: {finding.message}", level="notice")
    return finding


def get_kernels(observed: Observed) -> dict[str, str]:
    """Return the kernel release of each Linux node, or of each host if there are no nodes yet."""
    if observed.nodes:
        return {node.name: node.kernel for node in observed.nodes if node.is_linux}
    return {host.name: host.kernel for host in observed.hosts if host.system == "Linux"}


def check_minimum_kernel(version: str, observed: Observed) -> Iterator[Finding]:
    kernels, row = get_kernels(observed), get_minor_row(version)
    with_backports = (8, RHEL_BUILDS[row.rhel])
    old = [
        name
        for name in _older(kernels, row.kernel)
        if (parse_rhel_build(kernels[name]) or ()) < with_backports
    ]
    if old:
        minor = "{}.{}".format(*get_minor(version))
        needs = f"Cilium {minor} needs {row.kernel} (or RHEL {row.rhel}'s 4.18)"
        yield Finding("kernel", f"{_running(kernels, old)}; {needs}", subject=row.kernel)


def _check_feature_kernels(observed: Observed, config: Config) -> Iterator[Finding]:
    kernels = get_kernels(observed)
    rhel = {name: build for name, kernel in kernels.items() if (build := parse_rhel_build(kernel))}
    # Ubuntu's 5.4 has WireGuard, and it can be built for others.
    with_wireguard = {host.kernel for host in observed.hosts if "wireguard" in (host.modules or ())}
    for feature, least, wanted in FEATURE_KERNELS:
        old = _older(kernels, least) if wanted(config) else []
        if feature == "WireGuard":
            old, unsure = [name for name in old if kernels[name] not in with_wireguard], []
        elif feature == _NETKIT_ROUTES:
            # Stable kernels have received this as a fix.
            old, unsure = [], old
        else:
            # RHEL adds features without raising the version, so only the agent's own probe can tell.
            recent_rhel = {name for name, (major, _) in rhel.items() if major >= 9}
            unsure = [name for name in old if name in recent_rhel]
            old = [name for name in old if name not in recent_rhel]
        if old:
            yield Finding("kernel", f"{_running(kernels, old)}; {feature} needs {least}", subject=feature)
        if unsure:
            yield build_notice(
                "kernel", f"{_running(kernels, unsure)}; {feature} needs {least} or a backport"
            )


def _older(kernels: Mapping[str, str], least: str) -> list[str]:
    floor = parse_kernel(least) or ()
    return [name for name, kernel in kernels.items() if (parse_kernel(kernel) or floor) < floor]


def _running(kernels: Mapping[str, str], names: Iterable[str]) -> str:
    return format_truncated_list(f"{name} runs {kernels[name]}" for name in names)


def _check_cni_directory(observed: Observed, config: Config) -> Iterator[Finding]:
    """The init containers run as root, but without the capability that lets root write anywhere."""
    overrides = "DAC_OVERRIDE" in config.text("securityContext.capabilities.mountCgroup")
    if overrides or config.on("securityContext.privileged") or config.text("cni.binPath") != "/opt/cni/bin":
        return
    if foreign := [host.name for host in observed.hosts if host.cni_bin_uid]:
        yield Finding(
            "cni-owner",
            f"{format_truncated_list(foreign)}: /opt/cni/bin does not belong to root, so the agent cannot "
            "write there; "
            "run `chown root:root /opt/cni/bin` (with kubespray, set kube_owner: root)",
        )
