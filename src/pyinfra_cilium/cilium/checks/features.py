"""Values that the chart accepts, and that then kill or cripple a component."""

import re
from collections.abc import Iterator, Sequence

from packaging.version import Version

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, OVERRIDE
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.values.derived import AGENT_CAPABILITIES
from pyinfra_cilium.cilium.values.written import describe_assignment, get_source
from pyinfra_cilium.core.addresses import split_words
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import get_nested, iter_leaves

# Each of Hubble's metrics, with the first and the last minor of Cilium 1 that has it.
_ALWAYS = "dns drop flow flows-to-world http httpV2 icmp policy port-distribution tcp"
_METRICS = dict.fromkeys(_ALWAYS.split(), (0, 999)) | {"kafka": (0, 19), "sctp": (20, 999)}
_CONTEXT = re.compile(r"(source|destination)(egress|ingress)?context", re.I)
_IDENTIFIERS = (
    *("identity", "namespace", "pod", "pod-name", "dns", "ip"),
    *("reserved-identity", "workload", "workload-name", "app"),
)
_LABELS = (
    *(
        f"{side}_{what}"
        for side in ("source", "destination")
        for what in ("ip", "pod", "namespace", "workload", "workload_kind", "app")
    ),
    "traffic_direction",
)
# No container starts with less.
_LEAST_MEMORY = 6 * 2**20
# The Helm keys of each component's ports on the host network, after the switches that enable them.
_INGRESS_PORTS = "sharedListenerPort", "httpPort", "httpsPort", "tlsPassthroughPort"
_LISTENERS = (
    ("agent", (), "healthPort"),
    ("agent", (), "clusterHealthPort"),
    ("agent", (), "prometheus.port"),
    ("agent", ("hubble.metrics.enabled",), "hubble.metrics.port"),
    *(("envoy", (), f"ingressController.hostNetwork.{name}") for name in _INGRESS_PORTS),
)


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    yield from _check_hubble_metrics(config)
    yield from _check_privileged_ports(desired, config, observed)
    yield from _check_memory(desired)
    yield from _check_encryption_off(desired, config)


def _check_hubble_metrics(config: Config) -> Iterator[Finding]:
    given = config.get("hubble.metrics.enabled")
    if not config.on("hubble.enabled") or not isinstance(given, list):
        return
    known = [name for name, (first, last) in _METRICS.items() if first <= config.minor[1] <= last]
    metrics = [word.partition(":") for item in given for word in str(item).split()]
    faults: dict[tuple[str, ...], str] = {}
    for name, _, options in metrics:
        fault = f'there is no metric "{name}", only {", ".join(known)}'
        if name in _LABELS:
            fault = f'"{name}" is a label, not a metric; a comma may have split it from its labelsContext'
        if name in known:
            faults.update(_list_option_faults(name, options))
        elif config.version >= Version("1.18.2"):
            yield build_notice("hubble-metric", f"hubble.metrics.enabled: {fault}; the agent skips it")
        else:
            faults[(name,)] = fault
    if {"http", "httpV2"} <= {name for name, _, _ in metrics}:
        faults["http", "httpV2"] = "http and httpV2 exclude each other"
    # Before 1.18 the agent runs without Hubble's metrics. From then on it exits.
    is_fatal = config.minor >= (1, 18)
    for names, fault in faults.items():
        yield Finding("hubble-metric", f"hubble.metrics.enabled: {fault}", subject=(names, is_fatal))


def _list_option_faults(metric: str, options: str) -> Iterator[tuple[tuple[str, ...], str]]:
    known: Sequence[str]
    for name, _, text in (option.partition("=") for option in options.split(";")):
        values = list(filter(None, re.split("[|,]", text)))
        if name.lower() == "labelscontext":
            wrong, known = [value for value in values if value not in _LABELS], _LABELS
        elif _CONTEXT.fullmatch(name):
            wrong, known = [value for value in values if value.lower() not in _IDENTIFIERS], _IDENTIFIERS
        else:
            continue
        if wrong:
            yield (
                (metric, name, *wrong),
                f'{name} of {metric} has no "{wrong[0]}"; it takes {", ".join(known)}',
            )


def _list_listeners(desired: Desired, config: Config) -> Iterator[tuple[str, str, object]]:
    """Yield the component, the source and the port of each listener on the host network."""
    for component, switches, path in _LISTENERS:
        if config.on(*switches) and not config.is_under_disabled_feature(path):
            yield component, path, config.number(path)
    for obj in desired.manifests.objects:
        name = f"{obj['kind']}/{obj['metadata']['name']}"
        if obj["kind"] in (CLUSTER_CONFIG, OVERRIDE):
            yield from (
                ("agent", name, one.get("localPort")) for one in get_nested(obj, "spec.bgpInstances", ())
            )
        elif get_nested(obj, "spec.gatewayClassName") == "cilium" and config.on(
            "gatewayAPI.hostNetwork.enabled"
        ):
            yield from (
                ("envoy", name, get_nested(one, "port")) for one in get_nested(obj, "spec.listeners", ())
            )


def _check_privileged_ports(desired: Desired, config: Config, observed: Observed) -> Iterator[Finding]:
    limit = max((host.unprivileged_port_start for host in observed.hosts), default=1024)
    limit = limit if len(observed.hosts) >= len(observed.nodes) else max(limit, 1024)
    keep = "envoy.securityContext.capabilities.keepCapNetBindService"
    for component, source, port in _list_listeners(desired, config):
        context, name, defaults = "securityContext", "ciliumAgent", [*AGENT_CAPABILITIES, "SYS_MODULE"]
        defaults += ["SYSLOG"] if config.minor >= (1, 19) else []
        if component == "envoy" and config.get("envoy.enabled") is not False:
            context, name, defaults = "envoy.securityContext", "envoy", ["NET_ADMIN", "SYS_ADMIN"]
        path = f"{context}.capabilities.{name}"
        granted, missing = split_words(config.get(path)) or defaults, []
        if not config.on(f"{context}.privileged") and not {"NET_BIND_SERVICE", "ALL"} & set(granted):
            missing.append(describe_assignment(path, [*granted, "NET_BIND_SERVICE"]))
        if component == "envoy" and not config.on(keep):
            missing.append(describe_assignment(keep, True))
        if isinstance(port, int) and 0 < port < limit and missing:
            message = f"{source}: {component} may not listen on port {port}; add {' and '.join(missing)}"
            yield Finding("privileged-port", message, subject=(source, port))


def _check_memory(desired: Desired) -> Iterator[Finding]:
    """To Kubernetes, 512m is half a byte."""
    for path, value in iter_leaves(desired.values):
        found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)(m?)", str(value))
        is_memory = path[-2:] in (("limits", "memory"), ("requests", "memory"))
        if is_memory and found and 0 < float(found[1]) < _LEAST_MEMORY:
            unit = "thousandths of a byte" if found[2] else "bytes"
            where = get_source(desired.settings, path)
            message = f"{where}: {value} means {found[1]} {unit}; write {found[1]}Mi"
            yield Finding("value-choice", message, "problem" if "limits" in path else "notice")


def _check_encryption_off(desired: Desired, config: Config) -> Iterator[Finding]:
    """A copy of the chart's values.yaml has a type too, but also says that encryption is off."""
    written = get_nested(desired.written, "encryption", {})
    if get_nested(written, "type") and get_nested(written, "enabled") is None and not config.encryption:
        yield Finding(
            "encryption-off",
            "encryption.type is set, but nothing would be encrypted; set cilium_encryption_enabled to true, "
            "or to false",
            subject=get_nested(desired.values, "encryption.type") and "encryption.type",
        )
