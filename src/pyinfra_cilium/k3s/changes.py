"""What each node should have, and how that differs from what it has. No I/O."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from ipaddress import ip_address

import yaml

from pyinfra_cilium.cilium.inspection.distributions import DEFAULT_RANGES
from pyinfra_cilium.core.addresses import join_endpoint
from pyinfra_cilium.core.diff import PlanEntry, diff_fields, summarize_fields
from pyinfra_cilium.core.masking import HIDDEN
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.k3s import options, units
from pyinfra_cilium.k3s.network import K3sNetwork
from pyinfra_cilium.k3s.options import CONFIG
from pyinfra_cilium.k3s.release import DEFAULT_RELEASE, K3sVersion
from pyinfra_cilium.k3s.settings import AGENT, SERVER, ClusterSettings, DesiredNode
from pyinfra_cilium.k3s.state import DATA_DIR, UNFINISHED, NodeState, format_config, get_token_password

# Options that cannot change under a cluster, or under a node, with k3s's defaults.
FIXED_FOR_CLUSTER = {
    "cluster-cidr": DEFAULT_RANGES["k3s"].pods,
    "service-cidr": DEFAULT_RANGES["k3s"].services,
    "cluster-domain": "cluster.local",
    "datastore-endpoint": "",
}
FIXED_FOR_NODE = {"data-dir": DATA_DIR, "node-name": ""}
# What a running cluster keeps when the inventory is silent.
KEPT_FOR_CLUSTER = (
    *FIXED_FOR_CLUSTER,
    *("flannel-backend", "disable-network-policy", "disable-kube-proxy", "cluster-dns", "secrets-encryption"),
)
_KEPT_FOR_NODE = (*FIXED_FOR_NODE, "node-ip")
# A node that has joined has no more use for these, so a change to them alone restarts nothing.
JOINING = ("cluster-init", "server", "token", "token-file")
# k3s reads these only when a node registers, so they are changed through the API, with no restart.
MARKS = ("node-label", "node-taint")
# Agents fetch these from a server when they start.
_FETCHED_BY_AGENTS = ("flannel-backend", "disable-network-policy", "disable-kube-proxy")
# What `k3s token create` gives. It does not change with the cluster's token.
_BOOTSTRAP_TOKEN = re.compile(r"(K10\w*::)?[a-z0-9]{6}\.[a-z0-9]{16}")
# Stands for the token of a cluster that is not there yet. The founder is read again before others join.
_LATER = "(from the first server)"


@dataclass(frozen=True)
class Change:
    node: NodeState = field(repr=False)
    release: K3sVersion
    config: Json = field(repr=False)
    unit: str = field(repr=False)

    @cached_property
    def text(self) -> str:
        return format_config(yaml.dump(self.config, Dumper=yaml.CSafeDumper, width=10_000))

    @property
    def new_binary(self) -> bool:
        return self.release != self.node.release

    @property
    def new_config(self) -> bool:
        return self.text != self.node.files.get(CONFIG) or "open-config" in self.node.has

    @property
    def new_unit(self) -> bool:
        return not self.node.unit or self.unit != self.node.unit.text

    @cached_property
    def restarts(self) -> bool:
        node = self.node
        before, after = (
            options.normalize_options(
                {key: value for key, value in found.items() if key not in (*JOINING, *MARKS)}
            )
            for found in (node.running, node.effective(self.config))
        )
        unsettled = not node.is_member or not node.active or UNFINISHED in node.files
        migrates = node.datastore == "sqlite" and options.is_on(self.config, "cluster-init")
        return unsettled or migrates or self.new_binary or self.new_unit or self.new_token or before != after

    @property
    def new_token(self) -> bool:
        before, after = (
            options.get_last_value(found, "token")
            for found in (self.node.running, self.node.effective(self.config))
        )
        return bool(before) and get_token_password(before) != get_token_password(after)

    @property
    def concerns_agents(self) -> bool:
        before, after = self.node.running, self.node.effective(self.config)
        differs = any(
            options.list_values(before, key) != options.list_values(after, key) for key in _FETCHED_BY_AGENTS
        )
        return self.node.role == SERVER and self.node.is_member and differs

    def __bool__(self) -> bool:
        return self.restarts or self.new_config or not self.node.enabled

    def lines(self) -> Iterator[PlanEntry]:
        """Without the host's name, so that hosts with the same change can share them."""
        node = self.node
        if self.new_binary:
            versions = " → ".join(map(str, filter(None, (node.release, self.release))))
            yield PlanEntry("~" if node.release else "+", node.binary, versions)
        if self.new_config:
            before, after = options.normalize_options(node.own), options.normalize_options(self.config)
            differing = [key for key in after | before if before.get(key) != after.get(key)]
            old, new = (
                options.mask_options({k: o[k] for k in differing if k in o}) for o in (node.own, self.config)
            )
            secret = [f"{k}: {HIDDEN} → {HIDDEN}" for k in differing if old.get(k) == new.get(k)]
            found = (*diff_fields(old if node.own else None, new), *secret)
            summary = summarize_fields(found) or "the same options, in a private file"
            yield PlanEntry("~" if CONFIG in node.files else "+", CONFIG, summary, found)
        if self.new_unit and node.unit:
            yield PlanEntry("~", node.unit_name, "its flags move into config.yaml")
        if self.restarts or not node.enabled:
            verb = "enable"
            if self.restarts:
                verb = "restart" if node.active else "start"
            yield PlanEntry("~" if node.unit else "+", node.unit_name, f"{verb} the {node.role}")


@dataclass(frozen=True)
class Cluster:
    """`desired_nodes` are all the inventory's nodes, and `nodes` those that this run reaches.

    Servers come first.
    """

    settings: ClusterSettings
    network: K3sNetwork
    desired_nodes: Sequence[DesiredNode]
    nodes: Sequence[NodeState]

    @cached_property
    def servers(self) -> list[NodeState]:
        return [node for node in self.nodes if node.role == SERVER]

    @cached_property
    def members(self) -> list[NodeState]:
        """The servers that hold the cluster, those that are up first."""
        return sorted((node for node in self.servers if node.is_member), key=lambda node: not node.active)

    @property
    def first(self) -> NodeState:
        """The server that others follow: a member, else the founder."""
        return (self.members or self.servers)[0]

    @cached_property
    def server_count(self) -> int:
        return sum(desired.role == SERVER for desired in self.desired_nodes)

    @property
    def vip_address(self) -> str:
        return self.settings.vip_endpoint or self.network.endpoint

    @cached_property
    def token(self) -> str:
        """The cluster's whole token. `k3s token rotate` writes the new one on a single server."""
        given = self.settings.token and get_token_password(self.settings.token.text)
        started_with = {
            node.name: get_token_password(options.get_last_value(node.running, "token"))
            for node in self.nodes
        }

        def signs_of_being_new(server: NodeState) -> tuple[bool, bool, bool]:
            password = get_token_password(server.data("server/token"))
            has_changed = started_with[server.name] not in ("", password)
            return password == given, has_changed, password not in started_with.values()

        holders = [server for server in self.members if server.data("server/token")]
        return max(holders, key=signs_of_being_new).data("server/token") if holders else ""

    def mark_agents_to_restart(self) -> "Cluster":
        """The cluster with its agents marked for a restart, if the servers change what agents fetch."""
        if not any(self.change(server).concerns_agents for server in self.members):
            return self

        def marked(node: NodeState) -> NodeState:
            return replace(node, files={UNFINISHED: str(node.release)} | node.files)

        return replace(self, nodes=[marked(n) if n.role == AGENT and n.is_member else n for n in self.nodes])

    def hidden(self, role: str) -> list[str]:
        reached = {node.name for node in self.nodes}
        return [
            desired.name
            for desired in self.desired_nodes
            if desired.role == role and desired.name not in reached
        ]

    def resolved(self, node: NodeState, address: str) -> str:
        """An address as it is, or the first address of a link, IPv4 before IPv6. Empty if it has none."""
        try:
            return str(ip_address(address))
        except ValueError:
            link = node.link if address == "auto" else address
        own = [cidr.partition("/")[0] for name, cidr in node.addresses if name == link]
        # The VIP is on the same link, and moves.
        lasting = [found for found in own if found != self.network.endpoint] or own
        return min(lasting, key=lambda found: ":" in found, default="")

    def address(self, node: NodeState) -> str:
        config = node.running | node.desired.options
        stated = options.list_values(config, "node-ip") or options.list_values(config, "flannel-iface")
        return self.resolved(node, next(iter(stated), "auto"))

    def port(self, server: NodeState) -> int:
        port = options.get_last_value(server.running | server.desired.options, "https-listen-port")
        return int(port) if port.isdecimal() else 6443

    def select_release(self, node: NodeState) -> K3sVersion:
        if wanted := self.settings.version or (node.release if node.is_member or node.unit else None):
            return wanted
        return min(filter(None, (server.release for server in self.members)), default=DEFAULT_RELEASE)

    def change(self, node: NodeState) -> Change:
        stated = dict(node.desired.options)
        if links := options.list_values(stated, "node-ip"):
            stated["node-ip"] = ",".join(self.resolved(node, link) for link in links)
        if stated.get("flannel-iface") == "auto":
            stated["flannel-iface"] = node.link
        stated.pop("cluster-init", None)
        kept = {key: node.own.get(key) for key in _KEPT_FOR_NODE if node.is_member}
        shared = self._build_server_options(node) if node.role == SERVER else {}
        config = options.combine_options(kept, shared, stated)
        config = options.combine_options(config, self._build_join_options(node, config))
        unit = units.remove_flags(node.unit) if node.unit else units.build_unit(node.binary, node.role)
        return Change(node, self.select_release(node), config, unit)

    def _build_server_options(self, node: NodeState) -> Json:
        network = self.network
        if not self.members:
            return {
                "flannel-backend": "none",
                "disable-network-policy": True,
                "disable-kube-proxy": network.replaces_kube_proxy or None,
                "disable": ["servicelb"] if network.replaces_servicelb else [],
                "cluster-cidr": ",".join(network.pods),
                "service-cidr": ",".join(network.services),
                "tls-san": network.endpoint or None,
            }
        source = node.own if node.is_member else self.first.running
        keeps_off = network.replaces_servicelb or "disable" not in node.desired.options
        return {key: source.get(key) for key in KEPT_FOR_CLUSTER} | {
            "disable": [
                item for item in options.list_values(source, "disable") if item == "servicelb" and keeps_off
            ],
            "tls-san": network.endpoint or None,
        }

    def _select_token(self, node: NodeState) -> str:
        # Unless the agents have a token of their own, that file is a link to the servers'.
        for_agents = self.first.data("server/agent-token")
        if node.role == AGENT and for_agents not in ("", self.first.data("server/token")):
            return for_agents
        return self.token or _LATER

    def _has_old_token(self, node: NodeState) -> bool:
        """After a rotation, each node that joined with the old token must restart with the new one."""
        own = options.get_last_value(node.running, "token")
        if not (node.is_member and own and self.token) or _BOOTSTRAP_TOKEN.fullmatch(own):
            return False
        return get_token_password(own) not in map(get_token_password, (self.token, self._select_token(node)))

    def _build_join_options(self, node: NodeState, config: Json) -> Json:
        given = self.settings.token.text if self.settings.token else None
        external = "datastore-endpoint" in node.effective(config)
        wants_etcd = self.server_count > 1 or options.is_on(node.desired.options, "cluster-init")
        if not self.members and node is self.first:
            return {"cluster-init": (wants_etcd and not external) or None, "server": None, "token": given}

        first, own = self.first, node.own if node.is_member else {}
        others = [server for server in self.members or [first] if server is not node]
        token = self._select_token(node)
        if "token-file" in own or "token-file" in config:
            joining: Json = {"token-file": config.get("token-file") or own["token-file"]}
        elif self._has_old_token(node):
            joining = {"token": token}
        elif "token" in own:
            joining = {"token": own["token"]}
        else:
            joining = {"token": token} if others and "token" not in node.effective(own) else {}

        if node.role == SERVER and external:
            return joining
        if node.datastore == "sqlite":
            return joining | {"cluster-init": wants_etcd or None}
        if "server" in config or "server" in node.effective(own):
            return joining | {"server": config.get("server") or own.get("server")}
        if not others:
            return joining | {"cluster-init": True}
        # The first server gets this too. Should it lose its data, it then joins again and starts no new
        # cluster.
        return joining | {"server": f"https://{join_endpoint(self.address(others[0]), self.port(others[0]))}"}
