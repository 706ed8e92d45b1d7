"""k3s hosts as they would report themselves, and the plans for them."""

import base64

from pyinfra_cilium.cilium.settings.load import load_cluster
from pyinfra_cilium.k3s import checks, settings
from pyinfra_cilium.k3s.changes import Cluster
from pyinfra_cilium.k3s.network import build_planned_cluster, derive_network
from pyinfra_cilium.k3s.options import CONFIG
from pyinfra_cilium.k3s.state import DATA_DIR, parse_state

UNIT = "/etc/systemd/system/k3s.service"
TOKEN = "K10abc::server:hunter2"
NO_FLANNEL = "flannel-backend: none\ndisable-network-policy: true\n"
CONTROL_PLANE = {"node-role.kubernetes.io/control-plane": "true"}


def said(files):
    return [f"file {base64.b64encode(text.encode()).decode()} {path}" for path, text in files.items()]


def member(role="server", version="v1.34.3+k3s1", config=NO_FLANNEL, store="etcd", flags="", files=()):
    """What the probe prints for a running node."""
    own = {
        UNIT: f"[Service]\nExecStart=/usr/local/bin/k3s {role} {flags}\n",
        CONFIG: config if role == "server" else "",
        f"{DATA_DIR}/agent/server-ca.crt": "ca",
        **({f"{DATA_DIR}/server/token": TOKEN} if role == "server" else {}),
    }
    running = ["active k3s.service", "enabled k3s.service", f"version k3s version {version} (abc)"]
    return said(own | dict(files)) + running + ([f"datastore {store}"] if role == "server" else [])


def cluster_of(hosts, per_host=(), **data):
    """`hosts` gives each host's probe lines, or None where it is out of reach. Servers are named s*."""
    inventory = {
        name: data | {"group_names": ["master" if name[0] == "s" else "node"]} | dict(per_host).get(name, {})
        for name in hosts
    }
    own, desired_nodes, findings = settings.load_k3s(inventory)
    assert not findings
    nodes = []
    for number, desired in enumerate(desired_nodes, 11):
        usual = ["has root", "has systemd", f"hostname {desired.name}", "link eth0"]
        if hosts[desired.name] is not None:
            if "uid 1000" in hosts[desired.name]:
                usual.remove("has root")
            lines = [*hosts[desired.name], *usual, f"address eth0 192.0.2.{number}/24"]
            nodes.append(parse_state(desired, "\n".join(lines)))
    cilium, _ = load_cluster(inventory)
    observed = build_planned_cluster(nodes, nodes[0].desired.options)
    return Cluster(
        own, derive_network(cilium, observed, cilium.apiserver_endpoint or ""), desired_nodes, nodes
    )


def changes_of(hosts, **data):
    cluster = cluster_of(hosts, **data)
    return {node.name: cluster.change(node) for node in cluster.nodes}


def findings_of(hosts, registered=(), **data):
    cluster = cluster_of(hosts, **data)
    return checks.check_cluster(cluster, [cluster.change(node) for node in cluster.nodes], registered)


def problems(hosts, **data):
    return {finding.id for finding in findings_of(hosts, **data) if finding.level != "notice"}


ONE = {"s1": member()}
