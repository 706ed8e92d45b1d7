"""What would harm a cluster, found before the first write. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pprint import pformat

from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.k3s import options
from pyinfra_cilium.k3s.changes import FIXED_FOR_CLUSTER, FIXED_FOR_NODE, JOINING, Change, Cluster
from pyinfra_cilium.k3s.network import check_ranges
from pyinfra_cilium.k3s.release import ETCD_STOP, K3sVersion, find_release
from pyinfra_cilium.k3s.settings import AGENT, SERVER
from pyinfra_cilium.k3s.state import NodeState, get_token_password
from pyinfra_cilium.kube.objects import Node

# k3s refuses a server that differs from the others in one of these.
_SAME_ON_ALL = (
    *(
        "cluster-cidr",
        "cluster-dns",
        "cluster-domain",
        "service-cidr",
        "egress-selector-mode",
        "embedded-registry",
    ),
    *("disable-cloud-controller", "disable-helm-controller", "disable-network-policy", "supervisor-metrics"),
    *(
        "flannel-backend",
        "flannel-external-ip",
        "flannel-ipv6-masq",
        "secrets-encryption",
        "secrets-encryption-provider",
    ),
)
_RESTORE = "k3s server --server= --cluster-reset --cluster-reset-restore-path=SNAPSHOT"
_CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
_HIDDEN = "unreachable or outside --limit"


def get_node_name(change: Change) -> str | None:
    """None where the host registers no Node, or under a name that cannot be foreseen."""
    config = change.node.effective(change.config)
    if options.is_on(config, "with-node-id") or options.is_on(config, "disable-agent"):
        return None
    return options.get_last_value(config, "node-name", change.node.hostname).lower()


def check_cluster(cluster: Cluster, changes: Sequence[Change], registered: Sequence[Node]) -> list[Finding]:
    """`registered` are the cluster's Nodes, where its API answers."""
    by_name = {node.name: node for node in registered}
    # One line for all hosts that have the same fault.
    hosts: dict[Finding, list[str]] = defaultdict(list)
    for change in changes:
        for finding in (
            *_check_host(cluster, change, by_name),
            *_check_options(change),
            *_check_version(change),
        ):
            hosts[finding].append(change.node.name)
    named = {get_node_name(change) for change in changes}
    absent = [node for node in registered if _CONTROL_PLANE in node.labels and node.name not in named]
    return [
        *(
            Finding(f.id, f"{format_truncated_list(names)}: {f.message}", f.level)
            for f, names in hosts.items()
        ),
        *_check_identity(cluster, changes),
        *_check_servers(cluster, changes, absent),
        *_check_components(cluster, changes),
    ]


def _check_host(cluster: Cluster, change: Change, registered: dict[str, Node]) -> Iterator[Finding]:
    node = change.node
    if "root" not in node.has:
        yield build_invalid("k3s-host", "k3s is managed as root; set _sudo=True")
    if "systemd" not in node.has:
        yield build_invalid("k3s-host", "there is no systemctl, and only systemd is supported")
    if "nm-cloud-setup" in node.has and not node.is_member:
        yield Finding(
            "k3s-cloud-setup",
            "nm-cloud-setup breaks pod routes; run `systemctl disable nm-cloud-setup.service "
            "nm-cloud-setup.timer` and reboot",
        )
    if "selinux" in node.has and not node.is_member:
        yield Finding("k3s-selinux", "SELinux is enforcing; install the package k3s-selinux first")
    if "no-memory-cgroup" in node.has:
        yield Finding(
            "k3s-cgroup",
            "the memory cgroup is off, and k3s exits without it; add `cgroup_memory=1 cgroup_enable=memory` "
            "to the kernel's command line (/boot/firmware/cmdline.txt on a Raspberry Pi), and reboot",
        )
    had = SERVER if node.datastore else node.role
    if node.unit:
        had = node.unit.role
    if had != node.role:
        yield build_invalid(
            "k3s-role", f"it is a k3s {had}, and the inventory says {node.role}; uninstall k3s there"
        )
    links = options.list_values(node.desired.options, "node-ip")
    if not links and node.role == SERVER:
        links = ["auto"]
    # A server that runs already has an address, even if the default route's link shows none.
    has_address = links == ["auto"] and cluster.address(node)
    if not has_address and not all(cluster.resolved(node, link) for link in links):
        what = "the default route's link" if links == ["auto"] else ",".join(links)
        yield build_invalid("k3s-address", f"no address was found for {what}; set k3s_node_ip to one")
    if not node.is_member and (name := get_node_name(change)) in registered:
        yield Finding(
            "k3s-stale-node",
            f"it has no k3s data, and its old Node would keep it out; run `kubectl delete node {name}`",
        )


def _check_options(change: Change) -> Iterator[Finding]:
    node, after = change.node, change.node.effective(change.config)
    for key, default in (FIXED_FOR_CLUSTER | FIXED_FOR_NODE).items() if node.is_member else ():
        was = {key: node.hostname.lower() if key == "node-name" else default}
        if options.list_values(was | node.running, key) != options.list_values(was | after, key):
            value = options.mask_options(was | node.running)[key] or "unset"
            yield Finding("k3s-fixed", f"{key} is {value}, and cannot change on a running cluster")
    for path, drop_in in node.drop_ins.items():
        for key in sorted(drop_in.keys() & change.config.keys() - set(JOINING)):
            if not set(options.list_values(change.config, key)) <= set(options.list_values(after, key)):
                yield Finding("k3s-drop-in", f"{path} overrides {key}; remove it there")
    lost = {
        key: value
        for key, value in node.own.items()
        if key not in JOINING
        if key not in change.config
        or (options.is_additive(key) and not set(value) <= set(options.list_values(change.config, key)))
    }
    if lost and not node.is_ours:
        yield Finding(
            "k3s-foreign-options",
            'k3s has options that the inventory lacks. Set cilium_allow=["k3s-foreign-options"] to drop '
            f"them, or add them:\n    k3s_{node.role}_config = "
            f"{pformat(options.mask_options(lost), width=10_000)}",
        )


def _check_upgrade_step(old: K3sVersion, new: K3sVersion) -> Iterator[Finding]:
    if new < old:
        yield Finding("k3s-downgrade", f"{old} → {new} is a downgrade; set k3s_version to {old} or later")
    elif (new.major, new.minor) > (old.major, old.minor + 1):
        following = f"v{old.major}.{old.minor + 1}"
        yield build_invalid("k3s-upgrade-path", f"{old} → {new} skips a minor; upgrade to {following} first")


def _check_version(change: Change) -> Iterator[Finding]:
    node, new = change.node, change.release
    if not node.is_member or not (old := node.oldest_release):
        return
    yield from _check_upgrade_step(old, new)
    if node.release and node.release > new >= old and node.role == SERVER:
        # The newer one may have started, and migrated the data.
        yield from _check_upgrade_step(node.release, new)
    if (
        node.datastore == "etcd"
        and old < ETCD_STOP
        and (new.major, new.minor) > (ETCD_STOP.major, ETCD_STOP.minor)
    ):
        yield Finding("k3s-etcd-upgrade", f"etcd needs {ETCD_STOP} or a later 1.33 before {new}")


def _check_identity(cluster: Cluster, changes: Sequence[Change]) -> Iterator[Finding]:
    """That the hosts are, or will be, one cluster."""
    if not cluster.members:
        if hidden := cluster.hidden(SERVER):
            yield build_invalid(
                "k3s-founding",
                f"{format_truncated_list(hidden)} may hold a cluster already, and is {_HIDDEN}",
            )
        if hidden := cluster.hidden(AGENT):
            yield Finding(
                "k3s-founding",
                f"{format_truncated_list(hidden)} may belong to a cluster already, and is {_HIDDEN}",
            )
        if joined := [node.name for node in cluster.nodes if node.is_member]:
            yield build_invalid(
                "k3s-founding",
                f"{format_truncated_list(joined)} joined a cluster of which no server has the data; restore "
                "a server with "
                f"`{_RESTORE}`, or uninstall k3s on those hosts to start anew",
            )
    authorities: dict[str, list[str]] = defaultdict(list)
    names: dict[str | None, list[str]] = defaultdict(list)
    for change in changes:
        names[get_node_name(change)].append(change.node.name)
        if change.node.is_member and (authority := change.node.data("agent/server-ca.crt")):
            authorities[authority].append(change.node.name)
    if len(authorities) > 1:
        groups = "; ".join(map(format_truncated_list, authorities.values()))
        yield Finding("k3s-several-clusters", f"these hosts trust different clusters: {groups}")
    for name, sharing in names.items():
        if name and len(sharing) > 1:
            yield build_invalid(
                "k3s-node-name",
                f"{format_truncated_list(sharing)} would all be the Node {name}; change their hostnames",
            )
    given, running = cluster.settings.token, cluster.token
    if (
        given
        and cluster.members
        and running
        and get_token_password(given.text) != get_token_password(running)
    ):
        yield build_invalid(
            "k3s-token", "k3s_token is not the cluster's; remove it, or run `k3s token rotate` first"
        )
    if given and not cluster.members and get_token_password(token := given.text) != token:
        yield build_invalid(
            "k3s-token", "k3s_token names another cluster's CA; give only what follows `::server:`"
        )


def _check_servers(cluster: Cluster, changes: Sequence[Change], absent: Sequence[Node]) -> Iterator[Finding]:
    """`absent` are the servers that the cluster has and this run does not reach."""
    servers = [change for change in changes if change.node.role == SERVER]
    configs = {change.node.name: change.node.effective(change.config) for change in servers}
    defaults = FIXED_FOR_CLUSTER | {
        "flannel-backend": "vxlan",
        "egress-selector-mode": "agent",
        "secrets-encryption-provider": "aescbc",
    }

    def compared(config: Json, key: str) -> frozenset[str]:
        found = frozenset(options.list_values(defaults | config, key))
        return found & {"servicelb"} if key == "disable" else found - {"false"}

    for key in (*_SAME_ON_ALL, "disable") if any(servers) else ():
        values = {compared(config, key): name for name, config in configs.items()}
        if len(values) > 1:
            yield build_invalid(
                "conflict",
                f"{format_truncated_list(values.values())} would differ in {key}; all servers need the same",
            )
    if any(change.concerns_agents for change in servers) and (hidden := cluster.hidden(AGENT)):
        yield Finding(
            "k3s-absent",
            f"agents must restart for this change, and {format_truncated_list(hidden)} is {_HIDDEN}",
        )
    count, first = cluster.server_count, cluster.first
    if count > 1 and first.datastore == "sqlite" and not options.is_on(first.desired.options, "cluster-init"):
        yield Finding(
            "k3s-datastore",
            f"more servers need etcd, and {first.name} has SQLite. Back it up, and set "
            'cilium_allow=["k3s-datastore"] to migrate it',
        )
    if count % 2 == 0 and "datastore-endpoint" not in configs[first.name] and any(servers):
        yield build_notice("k3s-quorum", f"{count} servers survive no more failures than {count - 1} do")
    dead = [node.name for node in absent if node.dead]
    if dead and first.datastore == "etcd" and any(c.restarts and c.node.active for c in servers):
        yield Finding(
            "k3s-quorum",
            f"the server {format_truncated_list(dead)} is down, so a restart may stop etcd; mend it first",
        )

    others = {node.name: found for node in absent if (found := find_release(node.kubelet))}
    oldest = min([*others.values(), *(change.release for change in servers)])
    for change in (change for change in changes if change.new_binary):
        lead = change.release.minor - oldest.minor
        # A server may be one minor ahead of the oldest server, and an agent none.
        if lead > (1 if change.node.role == SERVER else 0):
            yield build_invalid(
                "k3s-upgrade-path",
                f"{change.release} is too new beside a server at {oldest}; upgrade servers first",
            )
    if cluster.members and (newest := max(filter(None, (n.release for n in cluster.members)), default=None)):
        for change in (change for change in servers if not change.node.is_member):
            yield from (
                f for f in _check_upgrade_step(newest, change.release) if change.release.minor < newest.minor
            )


def _check_components(cluster: Cluster, changes: Sequence[Change]) -> Iterator[Finding]:
    first: NodeState = cluster.first
    config = first.effective(next(change.config for change in changes if change.node is first))
    network, disabled = cluster.network, options.list_values(config, "disable")
    if not cluster.members:
        yield from check_ranges(config, network)
    if network.installs_gateway_api and not cluster.members and "traefik" not in disabled:
        advice = "add traefik to `disable`, or set gateway_api_enabled=False"
        yield Finding("gateway-owner", f"Traefik installs Gateway API's CRDs too; {advice}")
    still_on: dict[str, tuple[bool, Json]] = {
        "flannel": (options.get_last_value(config, "flannel-backend") != "none", {"flannel-backend": "none"}),
        "k3s's network policy": (
            not options.is_on(config, "disable-network-policy"),
            {"disable-network-policy": True},
        ),
        "kube-proxy": (
            network.replaces_kube_proxy and not options.is_on(config, "disable-kube-proxy"),
            {"disable-kube-proxy": True},
        ),
        "servicelb": (
            network.replaces_servicelb and "servicelb" not in disabled,
            {"disable": [*disabled, "servicelb"]},
        ),
    }
    if left := {name: switch for name, (on, switch) in still_on.items() if on}:
        yield build_notice(
            "k3s-component",
            f"left on, though Cilium does the same work: {format_truncated_list(left)}. To switch off, add "
            "to "
            f"k3s_server_config: {options.combine_options(*left.values())}",
        )
