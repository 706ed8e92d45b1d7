"""Every node that has an agent keeps it."""

from collections.abc import Iterator

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import list_nodes_needing_agent, list_nodes_with_agent
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested, merge_trees
from pyinfra_cilium.kube.objects import OS_LABEL, Ref
from pyinfra_cilium.kube.placement import select_nodes

# With one of these values, the chart starts no agent on any node.
_NO_AGENTS = {"agent": False, "preflight.enabled": True, "sleepAfterInit": True}
_CHART_PLACEMENT = {"nodeSelector": {OS_LABEL: "linux"}, "tolerations": [{"operator": "Exists"}]}


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    needing, having = list_nodes_needing_agent(observed), list_nodes_with_agent(observed)
    bare: set[str] = set()
    for path, left_out in _describe_exclusions(desired, observed):
        left_out = (left_out & needing) - bare
        bare |= left_out
        cause = desired.source_of(path)
        if losing := sorted(left_out & having):
            yield Finding(
                "no-agent",
                f"{cause} takes the agent from {format_truncated_list(losing)}, where no pod could start any "
                "more; correct "
                'it, or set cilium_allow=["no-agent"]',
            )
        elif left_out and bare == needing:
            yield Finding("no-agent", f"{cause} leaves every node without an agent; correct it")
        elif left_out:
            yield build_notice(
                "no-agent", f"{cause} leaves {format_truncated_list(sorted(left_out))} without an agent"
            )
    if edited := sorted((_select_released_nodes(observed) & needing) - having - bare):
        yield Finding(
            "no-agent",
            f"{format_truncated_list(edited)} have no agent, since the nodeSelector, affinity or tolerations "
            f"of {AGENTS} were "
            "edited by hand; undo that edit",
        )


def _describe_exclusions(desired: Desired, observed: Observed) -> Iterator[tuple[str, set[str]]]:
    """Each Helm key that decides where agents run, with the nodes that it leaves out."""
    config, everyone = Config(desired), {node.name for node in observed.nodes}
    for path, value in _NO_AGENTS.items():
        if config.on(path) == value:
            yield path, everyone
    values = merge_trees(_CHART_PLACEMENT, desired.values)
    for key in ("nodeSelector", "affinity", "tolerations"):
        # The chart leaves the affinity out in any other scheduling mode.
        if key != "affinity" or get_nested(values, "scheduling.mode", "anti-affinity") == "anti-affinity":
            pod_spec = {"tolerations": _CHART_PLACEMENT["tolerations"], key: values.get(key)}
            yield key, everyone - select_nodes(pod_spec, observed.nodes)


def _select_released_nodes(observed: Observed) -> set[str]:
    """Where the agents would run by Helm's record. A deleted DaemonSet is drift, and is made again."""
    release = observed.release
    if not release or release is not observed.deployed or AGENTS not in observed.objects:
        return set()
    rendered = next((obj for obj in release.objects if Ref.of(obj) == AGENTS), None)
    return select_nodes(rendered["spec"]["template"]["spec"], observed.nodes) if rendered else set()
