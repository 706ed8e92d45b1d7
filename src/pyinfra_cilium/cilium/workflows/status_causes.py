"""Rows that say why: the pod that crashes, the agent that complains, the Service that waits."""

from collections.abc import Iterator
from datetime import UTC, datetime

from pyinfra_cilium.cilium.clients.agent_health import (
    MAX_CONCURRENCY,
    read_agent_status,
    read_degraded_modules,
)
from pyinfra_cilium.cilium.objects.kinds import POOL
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.observer.cluster import read_load_balancers
from pyinfra_cilium.cilium.workflows.status_table import NOTED, UNHEALTHY, Row
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, RunAborted, format_count, format_truncated_list
from pyinfra_cilium.core.masking import mask_text
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.sampling import sample_evenly
from pyinfra_cilium.helm import storage
from pyinfra_cilium.helm.record import is_written_by_us, parse_release_metadata
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.objects import Ref, get_namespaced_name
from pyinfra_cilium.kube.pod_diagnostics import describe_pod, has_terminal_error, read_last_warning
from pyinfra_cilium.kube.read import read_pods

_MAX_DESCRIBED = 2
_MAX_QUERIED = 10
_REVISIONS = 3


def describe_failing_pods(api: Api, workload: Json, dead_nodes: set[str]) -> list[str]:
    """The first pods that are not ready with their reasons, and then the nodes of the others."""
    pods = [
        pod
        for pod in read_pods(api, workload)
        if get_condition(pod, "Ready") != "True" and pod["spec"].get("nodeName") not in dead_nodes
    ]
    pods.sort(key=lambda pod: not has_terminal_error(pod))
    lines = [line.strip() for pod in pods[:_MAX_DESCRIBED] for line in describe_pod(api, pod).splitlines()]
    if rest := [pod["spec"].get("nodeName", "no node yet") for pod in pods[_MAX_DESCRIBED:]]:
        lines.append(
            f"{format_count(len(rest), 'more pod')} not ready, on {format_truncated_list(sorted(rest))}"
        )
    return lines or list(filter(None, [read_last_warning(api, Ref.of(workload))]))


def query_agent_health(api: Api, agents: Json, nodes: set[str]) -> Iterator[Row]:
    """A Ready agent may know of a fault that the API server does not."""

    def ask(node: str) -> dict[tuple[str, str], str]:
        pods = read_pods(api, agents, fieldSelector=f"spec.nodeName={node}")
        pod = next((pod for pod in pods if get_condition(pod, "Ready") == "True"), None)
        if not pod:
            return {}
        try:
            own = get_nested(read_agent_status(api, pod), "cilium", {})
            if own.get("state") != "Ok":
                return {(UNHEALTHY, "report a failure"): own.get("msg", "")}
            degraded = {
                (NOTED, f"have {name} degraded"): text
                for name, text in read_degraded_modules(api, pod).items()
            }
        except RunAborted:
            raise
        except DeploymentError as error:
            return {(NOTED, "cannot be asked"): str(error)}
        return degraded or {("", "report no fault"): ""}

    asked = sample_evenly(nodes, _MAX_QUERIED)
    answers = dict(zip(asked, map_concurrently(ask, asked, max_concurrency=MAX_CONCURRENCY), strict=True))
    for fault, what in dict.fromkeys(key for answer in answers.values() for key in answer):
        having = [node for node in asked if (fault, what) in answers[node]]
        text = f"{len(having)} of {len(asked)} asked {what}"
        if fault:
            text += f", on {format_truncated_list(having)}: {mask_text(answers[having[0]][fault, what])}"
        yield Row("agents' own health", text, fault)


def describe_pending_services(api: Api, observed: Observed) -> Iterator[Row]:
    by_reason: dict[str, list[str]] = {}
    for service in read_load_balancers(api).values():
        if not get_nested(service, "status.loadBalancer.ingress"):
            by_reason.setdefault(_explain_pending(service, observed), []).append(get_namespaced_name(service))
    for reason, names in by_reason.items():
        yield Row("pending LoadBalancer", f"{format_truncated_list(names)}: {reason}", NOTED)


def _explain_pending(service: Json, observed: Observed) -> str:
    own_class = get_nested(service, "spec.loadBalancerClass", "io.cilium/")
    if not own_class.startswith("io.cilium/"):
        return f"the class {own_class} is another controller's"
    if not observed.list_kind(POOL):
        return "Cilium has no pool of addresses"
    for one in get_nested(service, "status.conditions", []):
        if one["type"] == "cilium.io/IPAMRequestSatisfied" and one["status"] == "False":
            return str(one["message"])
    return "the operator has given neither an address nor a reason"


def describe_last_revisions(api: Api, newest: Release) -> Row:
    numbers = range(newest.revision - 1, max(newest.revision - _REVISIONS, 0), -1)
    earlier = map_concurrently(
        lambda number: storage.read_revision(api, newest.name, newest.namespace, number), numbers
    )
    return Row("last revisions", "\n".join(map(_describe_revision, [newest, *filter(None, earlier)])))


def _describe_revision(release: Release) -> str:
    stored, time = parse_release_metadata(release), datetime.fromtimestamp(release.written, UTC)
    if is_written_by_us(release):
        writer = f"{stored.user or 'pyinfra-cilium'} through {stored.host}" + (
            ", as an undo" if stored.undone else ""
        )
    else:
        writer = f"another program ({release.program or 'unknown'})"
    return f"{release.revision}: Cilium {release.version}, {time:%Y-%m-%d %H:%M} UTC, by {writer}"
