"""Cilium against the cluster that it joins: versions, kube-proxy, other CNIs, and CRDs that it needs."""

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection import calico
from pyinfra_cilium.cilium.inspection.distributions import (
    derive_api_endpoint,
    find_multus,
    get_cloud,
    get_distribution,
    get_dns_domain,
    get_flavor,
    runs_kube_proxy,
)
from pyinfra_cilium.cilium.inspection.other_cni import OtherCni, find_coexisting_cni, find_other_cni
from pyinfra_cilium.cilium.names import ETCD_SECRET
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.values.derived import POOLS
from pyinfra_cilium.cilium.versions import MINORS, get_known_minor, get_minor_row
from pyinfra_cilium.core.addresses import SUFFIX, is_overlapping, parse_networks, split_words
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.kube.objects import get_namespaced_name
from pyinfra_cilium.kube.ownership import get_manager

SERVICE_MONITOR = ("monitoring.coreos.com", "ServiceMonitor")
CERTIFICATE = ("cert-manager.io", "Certificate")
# The chart wants the CRD when every switch of a row is on. The last is the one to turn off.
SERVICE_MONITORS = (
    ("prometheus.enabled", "prometheus.serviceMonitor.enabled"),
    ("operator.prometheus.enabled", "operator.prometheus.serviceMonitor.enabled"),
    ("envoy.prometheus.enabled", "envoy.prometheus.serviceMonitor.enabled"),
    ("hubble.relay.prometheus.enabled", "hubble.relay.prometheus.serviceMonitor.enabled"),
    ("hubble.enabled", "hubble.metrics.enabled", "hubble.metrics.serviceMonitor.enabled"),
    ("hubble.enabled", "hubble.metrics.dynamic.enabled", "hubble.metrics.serviceMonitor.enabled"),
    ("clustermesh.useAPIServer", "clustermesh.apiserver.metrics.serviceMonitor.enabled"),
)
# Where cert-manager can be the method, with the switches that make certificates needed.
CERTIFICATES = {
    "hubble.tls.auto": ("hubble.enabled", "hubble.tls.enabled"),
    "clustermesh.apiserver.tls.auto": ("clustermesh.useAPIServer",),
}
# The distributions that start kube-proxy themselves, with the setting that disables it.
_KUBE_PROXY_SWITCHES = {
    "k3s": "disable-kube-proxy: true in the configuration of every k3s server",
    "rke2": "disable-kube-proxy: true in the configuration of every RKE2 server",
    "k0s": "spec.network.kubeProxy.disabled: true in the configuration of every controller",
    "talos": "cluster.proxy.disabled: true in the machine configuration",
}


def check_versions(desired: Desired, observed: Observed) -> Iterator[Finding]:
    minor, oldest, newest = get_minor(desired.version), min(MINORS), max(MINORS)
    least = "{}.{}".format(*oldest)
    if minor < oldest:
        yield Finding(
            "min-version", f"Cilium {desired.version} is too old; set cilium_version to {least} or later"
        )
    elif minor > newest:
        known = "{}.{}".format(*newest)
        yield build_notice(
            "untested", f"Cilium {desired.version} is newer than our tables; it is checked as {known}"
        )
    elif found := re.match(r"v?(\d+\.\d+)", observed.kubernetes):
        first, last = get_minor_row(desired.version).kubernetes
        if not Version(first) <= Version(found[1]) <= Version(last):
            tested = f"Cilium {desired.version} is tested on Kubernetes {first} to {last}"
            yield build_notice("untested", f"{tested}, and this is {found[1]}")


def check_cloud(desired: Desired, observed: Observed) -> Iterator[Finding]:
    if name := get_cloud(observed):
        yield Finding(
            "cloud",
            f"this is {name}, where the Cilium CLI takes steps of its own that no plan shows; "
            'to go ahead, set routing and IPAM yourself and add "cloud" to cilium_allow',
        )


def check_other_cni(desired: Desired, observed: Observed) -> Iterator[Finding]:
    settings, config, other = desired.settings, Config(desired), find_other_cni(observed)
    if observed.is_migrating:
        return
    if other and settings.deploy_additionally and not config.chained:
        yield from _find_clashes(config, other)
    # With its own CNI configuration left unwritten, Cilium waits beside the other one, as in a migration.
    waits = config.on("cni.customConf") or not config.on("cni.install")
    if settings.deploy_additionally or config.chained or waits:
        return
    if other:
        places = format_truncated_list(map(get_namespaced_name, other.daemon_sets)) or "inside k3s"
        yield Finding(
            "other-cni",
            f"another CNI runs here: {other.name} ({places}); deploys/migrate.py moves the cluster off it. "
            "To run both, set cni.chainingMode or cilium_deploy_additionally: true",
            subject=other.name,
        )
    elif stale := [host.name for host in observed.hosts if host.runs_k3s_flannel]:
        message = (
            f"k3s on {format_truncated_list(stale)} has not restarted since flannel was turned off; restart "
            "it"
        )
        yield Finding("other-cni", message, subject=tuple(stale))


def list_conflicts(config: Config, other: OtherCni) -> Iterator[str]:
    """What Cilium would take away from the other CNI."""
    return (finding.message for finding in _find_clashes(config, other))


def _find_clashes(config: Config, other: OtherCni) -> Iterator[Finding]:
    port = config.number("tunnelPort") or 8472
    if config.tunnel == "vxlan" and port == other.vxlan_port:
        message = f"{other.name} has the VXLAN port {port} already; set tunnelPort to {port + 1}"
        yield Finding("other-cni", message, subject=port)
    theirs = parse_networks(other.ranges)
    for family in config.families if config.text("ipam.mode") == "cluster-pool" else ():
        for pool in parse_networks(split_words(config.get(POOLS[family]))):
            if any(is_overlapping(pool, network) for network in theirs):
                advice = f"set cilium_pool_cidr{SUFFIX[family]} to a free range"
                yield Finding("other-cni", f"the pod range {pool} is the other CNI's; {advice}", subject=pool)


def check_calico_autodetection(desired: Desired, observed: Observed) -> Iterator[Finding]:
    """calico-node takes the newest link's address by default, and `cilium_host` would be that link."""
    other, config = find_other_cni(observed), Config(desired)
    pools = parse_networks(
        word for family in config.families for word in split_words(config.get(POOLS[family]))
    )
    for daemon_set in other.daemon_sets if other and find_coexisting_cni(desired.settings, observed) else ():
        for detection in calico.find_unsafe_autodetections(daemon_set, pools):
            yield Finding(
                "calico-autodetection",
                f"{get_namespaced_name(daemon_set)} has {detection.variable}={detection.method}, so it can "
                "take "
                "the address of cilium_host for its node, which breaks Calico's routes on every node; "
                f"{calico.describe_remedy(daemon_set, detection)}",
                subject=(get_namespaced_name(daemon_set), detection.variable),
            )
        status = get_nested(daemon_set, "status", {})
        is_stale = status.get("observedGeneration", 0) < get_nested(daemon_set, "metadata.generation", 0)
        is_rolling = is_stale or status.get("updatedNumberScheduled", 0) < status.get(
            "desiredNumberScheduled", 0
        )
        if is_rolling and "autodetect" in calico.get_environment([daemon_set]).values():
            yield Finding(
                "calico-autodetection",
                f"{get_namespaced_name(daemon_set)} has outdated pods, whose address autodetection may still "
                "select cilium_host; run again when its rollout has finished",
                subject=get_namespaced_name(daemon_set),
            )


def check_cluster_components(desired: Desired, observed: Observed) -> Iterator[Finding]:
    """Facts of the cluster that a stated value, or one that is kept from the release, goes against."""
    config = Config(desired)
    is_exclusive = config.on("cni.exclusive", "cni.install") and not config.on("cni.customConf")
    if is_exclusive and (multus := find_multus(observed)):
        message = f"cni.exclusive makes the agents disable the CNI file of {multus}"
        yield Finding("cni-exclusive", f"{message}; set cilium_cni_exclusive: false", subject=multus)
    domain, stated = get_dns_domain(observed), config.text("hubble.peerService.clusterDomain")
    if domain and config.on("hubble.relay.enabled") and stated.rstrip(".") != domain:
        yield Finding(
            "cluster-domain",
            f"hubble.peerService.clusterDomain is {stated}, so Hubble's relay would find no agent; "
            f"set cilium_hubble_peer_service_cluster_domain: {domain}",
            subject=stated,
        )


def check_kube_proxy(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    host = config.text("k8sServiceHost")
    mend = "set cilium_api_endpoint to a host:port that every node reaches"
    by_service_alone = "without kube-proxy, agents cannot reach the API by its Service"
    if not observed.exists:
        return

    by_service = host in observed.api_service_ips or re.match(r"kubernetes(\.default(\.svc.*)?)?$", host)
    other_ways = "k8sServiceHostRef.name", "k8s.apiServerURLs", "kubeConfigPath"
    elsewhere = any(map(config.on, other_ways)) or "KUBERNETES_SERVICE_HOST" in config.text("extraEnv")
    needs_proxy, has_proxy = (by_service or not host) and not elsewhere, runs_kube_proxy(observed)
    if has_proxy and desired.settings.remove_kube_proxy:
        if not config.replaces_kube_proxy:
            yield build_invalid(
                "kube-proxy", "cilium_remove_kube_proxy needs cilium_kube_proxy_replacement: true"
            )
        elif needs_proxy:
            yield build_invalid("api-endpoint", f"{by_service_alone}; {mend}")
    elif has_proxy and config.replaces_kube_proxy:
        advice = _describe_removal(desired, observed)
        if needs_proxy and not derive_api_endpoint(desired.settings, observed)[0]:
            advice += f". First {mend}"
        yield build_notice("kube-proxy", f"kube-proxy still runs beside its replacement; {advice}")
    elif not has_proxy and not config.replaces_kube_proxy:
        routed = any(obj["metadata"]["name"] == "kube-router" for obj in observed.daemon_sets)
        yield Finding(
            "kube-proxy",
            "no kube-proxy was found and Cilium would not replace it, so no Service would answer; set "
            'cilium_kube_proxy_replacement: true, or cilium_allow=["kube-proxy"] if another proxy runs',
            "notice" if routed or config.node_port else "problem",
            subject="no Service proxy",
        )
    elif not has_proxy and needs_proxy:
        yield Finding("api-endpoint", f"{by_service_alone}; {mend}")


def _describe_removal(desired: Desired, observed: Observed) -> str:
    if switch := _KUBE_PROXY_SWITCHES.get(get_distribution(observed) or get_flavor(observed)):
        return f"to stop it, set {switch}"
    own = [obj for obj in observed.daemon_sets if obj["metadata"]["name"] == "kube-proxy"]
    if not own or get_manager(own[0]):
        return "disable it in whatever installed it"
    condition = "" if desired.settings.verify else "with cilium_verify=True, "
    return f"{condition}cilium_remove_kube_proxy=True removes it"


def check_crds(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    wanted = [(row[-1], SERVICE_MONITOR) for row in SERVICE_MONITORS if config.on(*row)]
    for auto, switches in CERTIFICATES.items():
        if config.on(*switches, f"{auto}.enabled") and config.text(f"{auto}.method") == "certmanager":
            wanted.append((f"{auto}.method", CERTIFICATE))
            if not config.on(f"{auto}.certManagerIssuerRef"):
                yield Finding(
                    "combination", f"the chart refuses this: certmanager needs {auto}.certManagerIssuerRef"
                )

    coming = {
        (get_nested(obj, "spec.group"), get_nested(obj, "spec.names.kind"))
        for obj in desired.manifests.objects
        if obj["kind"] == "CustomResourceDefinition"
    }
    for path, (group, kind) in wanted:
        if observed.exists and (group, kind) not in observed.served.keys() | coming:
            yield Finding(
                "missing-crd",
                f"{path} needs the CRD {kind.lower()}s.{group}; install it, or add it to cilium_manifests",
            )


def check_etcd(desired: Desired, observed: Observed) -> Iterator[Finding]:
    """The named setting finds its own etcd. The bare Helm key does not."""
    config = Config(desired)
    is_named = desired.settings.identity_allocation_mode == "kvstore"
    wanted = config.text("identityAllocationMode") == "kvstore" and not is_named
    if wanted and not config.on("etcd.enabled") and "kvstore" not in config.options:
        message = "identityAllocationMode kvstore needs etcd.enabled and etcd.endpoints; or use crd"
        yield Finding("etcd", message, subject="etcd.enabled")


def check_etcd_secret(desired: Desired, observed: Observed) -> Iterator[Finding]:
    settings = desired.settings
    uses_etcd = settings.identity_allocation_mode not in (None, "crd") and get_nested(
        desired.values, "etcd.enabled"
    )
    if not uses_etcd or not get_nested(desired.values, "etcd.ssl") or not observed.exists:
        return
    listed = [(obj.get("kind"), get_nested(obj, "metadata.name")) for obj in settings.manifests or ()]
    if ETCD_SECRET not in observed.objects and ("Secret", ETCD_SECRET.name) not in listed:
        yield Finding(
            "etcd",
            "Cilium needs a client certificate for etcd. List this Secret in cilium_manifests, or run: "
            f"kubectl -n kube-system create secret generic {ETCD_SECRET.name} "
            "--from-file=etcd-client-ca.crt=CA "
            "--from-file=etcd-client.crt=CERT --from-file=etcd-client.key=KEY",
            subject=ETCD_SECRET,
        )


def check_side_effects(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    replicas, nodes = config.number("operator.replicas") or 0, len(observed.nodes)
    if 0 < nodes < replicas and config.on("operator.enabled"):
        yield build_notice(
            "operator-replicas",
            f"operator.replicas is {replicas} and each node takes one, so {replicas - nodes} stay pending; "
            f"set cilium_operator_replicas: {nodes}",
        )
    if observed.deployed:
        before = Config(replace(desired, values=observed.deployed.values))
        if config.encryption == "wireguard" and before.encryption != "wireguard":
            yield build_notice(
                "mtu", "WireGuard lowers the MTU, and running pods may keep the old one; restart them"
            )
        crossing = get_known_minor(observed.deployed.version) < (1, 19) <= config.minor
        if crossing and before.on("bgpControlPlane.enabled"):
            yield build_notice(
                "bgp-upgrade",
                "1.19 takes a permission from the 1.18 agents, so a node's BGP sessions may drop until its "
                "agent is replaced; cilium_bgp_wait=True waits for them afterwards",
            )
