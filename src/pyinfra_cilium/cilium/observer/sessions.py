"""Read the nodes that have a ready agent, their BGP sessions, and the operator's conditions."""

from collections.abc import Mapping

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import find_agent_daemon_set
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, GROUP, NODE_CONFIG
from pyinfra_cilium.cilium.objects.status import ConditionResult, Session, evaluate_conditions, list_sessions
from pyinfra_cilium.core.findings import format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.placement import select_nodes
from pyinfra_cilium.kube.read import read_pods

# How long a fault must stand before it counts. An operator may be a step behind the agents, and an
# agent that has just started may have a controller that failed its first try.
SETTLE_SECONDS = 30
_MAX_ROWS = 20


def list_cilium_objects(api: Api, kind: str) -> list[Json]:
    return list(api.items(make_collection_ref(GROUP, kind)))


def evaluate_desired_conditions(desired: Desired, live: Mapping[Ref, Json]) -> list[ConditionResult]:
    ours = (live[ref] for obj in desired.manifests.objects if (ref := Ref.of(obj)) in live)
    return evaluate_conditions(ours, desired.version, desired.values)


def read_nodes_with_ready_agent(api: Api, nodes: list[Node]) -> set[str]:
    """Pods are listed only where the DaemonSet's own counts do not answer."""
    daemon_sets = api.items(
        make_collection_ref("apps", "DaemonSet"), fieldSelector=f"metadata.name={AGENTS.name}"
    )
    agents = find_agent_daemon_set(daemon_sets)
    if not agents:
        return set()
    placed = select_nodes(agents["spec"]["template"]["spec"], nodes)
    if get_nested(agents, "status.numberReady", 0) == len(placed):
        return placed
    return {
        pod["spec"]["nodeName"] for pod in read_pods(api, agents) if get_condition(pod, "Ready") == "True"
    }


def read_live_sessions(api: Api, nodes: list[Node]) -> list[Session]:
    """A node's report outlives its agent, so a session counts only while that agent runs."""
    dead = {node.name for node in nodes if node.dead}
    sessions = [s for s in list_sessions(list_cilium_objects(api, NODE_CONFIG)) if s.node not in dead]
    running = read_nodes_with_ready_agent(api, nodes) if sessions else set()
    return [
        session if session.node in running else session._replace(state="no agent runs", established=False)
        for session in sessions
    ]


def describe_down_sessions(api: Api, nodes: list[Node]) -> str:
    """The BGP sessions that are not established, in words, or empty."""
    sessions = read_live_sessions(api, nodes)
    if not sessions:
        # A new operator registers its CRDs one by one.
        api.rediscover()
        return "the first BGP session" if list_cilium_objects(api, CLUSTER_CONFIG) else ""
    down = [f"{s.node} to {s.peer_address} ({s.state})" for s in sessions if not s.established]
    return f"BGP sessions: {format_truncated_list(down)}" if down else ""


def format_session_rows(sessions: list[Session]) -> list[tuple[Session, str]]:
    # Those that are down come first, should the list be cut short.
    first = sorted(sessions, key=lambda session: (session.established, session.node))[:_MAX_ROWS]
    return [(s, f"{s.node} → {s.peer_address} (AS {s.peer_asn or '?'}): {s.state}") for s in first]
