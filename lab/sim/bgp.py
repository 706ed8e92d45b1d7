"""The BGP control plane: what the operator derives from the configuration, and what agents report."""

from lab.api import Obj
from lab.sim.objects import conditions, labels, selects


def assign(configs: list[Obj], nodes: list[Obj], node_configs: dict[str, Obj]) -> dict[str, Obj]:
    """The cluster config of each selected node. A node stays with the one that has it."""
    owners = {}
    for node in nodes:
        name = node["metadata"]["name"]
        selecting = [c for c in configs if selects(c["spec"].get("nodeSelector"), labels(node))]
        held = [
            ref["uid"] for ref in node_configs.get(name, {}).get("metadata", {}).get("ownerReferences", [])
        ]
        if selecting:
            owners[name] = next((c for c in selecting if c["metadata"]["uid"] in held), selecting[0])
    return owners


def node_config(node: str, owner: Obj, override: Obj | None) -> Obj:
    changes = {i["name"]: i for i in (override or {}).get("spec", {}).get("bgpInstances", [])}
    instances = []
    for instance in owner["spec"]["bgpInstances"]:
        change = changes.get(instance["name"], {})
        local = {
            p["name"]: {"localAddress": p["localAddress"]}
            for p in change.get("peers", [])
            if "localAddress" in p
        }
        peers = [peer | local.get(peer["name"], {}) for peer in instance.get("peers", [])]
        instances.append(instance | change | {"peers": peers})
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {
        key: owner["metadata"][key] for key in ("name", "uid")
    }
    return {
        "apiVersion": owner["apiVersion"],
        "kind": "CiliumBGPNodeConfig",
        "metadata": {"name": node, "ownerReferences": [reference | {"controller": True}]},
        "spec": {"bgpInstances": instances},
    }


def cluster_status(config: Obj, nodes: list[Obj], owners: dict[str, Obj], peer_configs: set[str]) -> Obj:
    selected = [
        n["metadata"]["name"] for n in nodes if selects(config["spec"].get("nodeSelector"), labels(n))
    ]
    rivals = sorted({owners[node]["metadata"]["name"] for node in selected} - {config["metadata"]["name"]})
    peers = [peer for instance in config["spec"]["bgpInstances"] for peer in instance.get("peers", [])]
    missing = sorted(
        {peer["peerConfigRef"]["name"] for peer in peers if "peerConfigRef" in peer} - peer_configs
    )

    def listing(text: str, names: list[str]) -> str:
        return f"{text}: [{' '.join(names)}]" if names else ""

    wanted = {
        "cilium.io/NoMatchingNode": (not selected, "NoMatchingNode", "No node matches spec.nodeSelector"),
        "cilium.io/MissingPeerConfigs": (
            bool(missing),
            "MissingPeerConfigs",
            listing("Referenced CiliumBGPPeerConfig(s) are missing", missing),
        ),
        "cilium.io/ConflictingClusterConfig": (
            bool(rivals),
            "ConflictingClusterConfigs",
            listing("Selecting the same node(s) with ClusterConfig(s)", rivals),
        ),
    }
    return {"conditions": conditions(config, wanted)}


def peer_status(config: Obj, secrets: set[str]) -> Obj:
    secret = config["spec"].get("authSecretRef")
    missing = secret is not None and secret not in secrets
    message = f'Referenced Auth Secret "{secret}" is missing' if missing else ""
    return {
        "conditions": conditions(
            config, {"cilium.io/MissingAuthSecret": (missing, "MissingAuthSecret", message)}
        )
    }


def sessions(config: Obj, down: set[str], since: str) -> Obj:
    def session(peer: Obj) -> Obj:
        address = peer.get("peerAddress", "192.0.2.254")  # else found by auto-discovery
        state = "active" if address in down else "established"
        return {
            "name": peer["name"],
            "peerAddress": address,
            "peerASN": peer.get("peerASN", 0),
            "peeringState": state,
            "establishedTime": None if address in down else since,
        }

    return {
        "bgpInstances": [
            {
                "name": i["name"],
                "localASN": i.get("localASN", 0),
                "peers": [session(p) for p in i.get("peers", [])],
            }
            for i in config["spec"]["bgpInstances"]
        ]
    }
