"""After a change: is it running, and not merely stored?"""

from collections.abc import Callable, Collection
from functools import partial

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, KINDS
from pyinfra_cilium.cilium.objects.status import ConditionResult
from pyinfra_cilium.cilium.observer.sessions import (
    SETTLE_SECONDS,
    describe_down_sessions,
    evaluate_desired_conditions,
    format_session_rows,
    list_cilium_objects,
    read_live_sessions,
)
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.pod_diagnostics import describe_pod
from pyinfra_cilium.kube.read import read_pods
from pyinfra_cilium.kube.waiter import poll_until, wait_until

_SESSION_SECONDS = 15
_NO_EXEC = "unable to retrieve"
_MAX_ROWS = 20


def _poll_faults(faults: Callable[[], list[str]], timeout: float) -> list[str]:
    """The faults that are still there when the time to settle is over."""
    return poll_until(faults, lambda found: not found, min(timeout, SETTLE_SECONDS))


def check_conditions(context: CiliumContext, desired: Desired) -> None:
    kinds = {obj["kind"] for obj in desired.manifests.objects} & KINDS.keys()
    verdicts: list[ConditionResult] = []

    def faults() -> list[str]:
        live = {
            Ref.of(obj): obj
            for objects in map_concurrently(partial(list_cilium_objects, context.api), kinds)
            for obj in objects
        }
        verdicts[:] = evaluate_desired_conditions(desired, live)
        return [f"{verdict.ref}: {verdict.message}" for verdict in verdicts]

    found = _poll_faults(faults, desired.settings.timeout)
    if any(verdict.settled for verdict in verdicts):
        raise DeploymentError("\n  ".join(["the objects are applied, but the operator reports:", *found]))
    if found:
        context.warn(f"note: {format_truncated_list(found)}")


def report_sessions(context: CiliumContext, desired: Desired, nodes: list[Node], *, is_new: bool) -> None:
    """`is_new` says that this run has brought the first BGP objects."""
    if not any(obj["kind"] == CLUSTER_CONFIG for obj in desired.manifests.objects):
        return
    if desired.settings.bgp_wait:
        wait_until(lambda: describe_down_sessions(context.api, nodes), desired.settings.timeout, context.log)
    elif is_new:
        # A session takes a few seconds. A router that is not set up yet is no failure.
        _poll_faults(
            lambda: list(filter(None, [describe_down_sessions(context.api, nodes)])),
            min(desired.settings.timeout / 3, _SESSION_SECONDS),
        )
    sessions = read_live_sessions(context.api, nodes)
    rows = [text for _, text in format_session_rows(sessions)]
    summary = f"BGP sessions: {sum(s.established for s in sessions)}/{len(sessions)} established"
    context.log("\n      ".join([summary if sessions else "BGP sessions: none reported yet", *rows]))


def list_agents_on_joined_nodes(context: CiliumContext, known_nodes: list[Node]) -> list[str]:
    """Return the names of the unready agents on nodes that have joined during the run, and warn of them."""
    api, agents, known = context.api, context.api.get(AGENTS) or {}, {node.name for node in known_nodes}
    if get_nested(agents, "status.numberReady", 0) >= get_nested(agents, "status.desiredNumberScheduled", 0):
        return []
    pods = [
        p
        for p in read_pods(api, agents)
        if get_nested(p, "spec.nodeName") not in known and get_condition(p, "Ready") != "True"
    ]
    if pods:
        context.warn(
            f"note: a node joined during the change, and its agent is not ready: {describe_pod(api, pods[0])}"
        )
    return [Ref.of(pod).name for pod in pods]


def check_agents(context: CiliumContext, ignored_pods: Collection[str]) -> None:
    """`cilium status`, which asks each agent. Being unable to ask is no verdict on the agent."""
    timeout = context.settings.timeout
    errors: list[str] = []

    def faults() -> list[str]:
        by_pod = context.cli.read_agent_errors(timeout)
        errors[:] = [
            f"{pod}: {text}" for pod, texts in by_pod.items() if pod not in ignored_pods for text in texts
        ]
        return [text for text in errors if _NO_EXEC not in text]

    if found := _poll_faults(faults, timeout):
        raise DeploymentError("\n  ".join(["cilium status reports unhealthy agents:", *found[:_MAX_ROWS]]))
    if errors:
        context.warn(
            f"note: cilium status could not ask every agent, so only their readiness is known ({errors[0]})"
        )
