"""The ways that traffic takes, and when one of them counts as broken."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pyinfra_cilium.core.check_ids import PROBE_ALLOW_IDS
from pyinfra_cilium.core.findings import format_truncated_list

NEW_POD = "new pod"
POD = "pod to pod"
POD6 = "pod to pod, IPv6"
FULL_SIZE = "full-size packet"
DATAGRAM = "large UDP"
SERVICE = "Service"
DNS = "DNS"
API = "API"
AGENT = "agent's health"
BGP = "BGP"
LOAD_BALANCER = "LoadBalancer"
URL = "URL"
RUNNING_POD = "running pod"
WORKLOADS = "Ready pods"
KUBELETS = "kubelets"
SSH = "new SSH connection"
LOCKED_OUT = "way in"

# The paths whose place is a node, in the order of a table's columns.
BY_NODE = NEW_POD, POD, POD6, FULL_SIZE, DATAGRAM, SERVICE, DNS, API, AGENT, BGP
# What must work wherever Cilium runs, even with no earlier state to compare.
POD_NETWORK = NEW_POD, POD, POD6, FULL_SIZE, SERVICE, API
# The names for `cilium_allow=["traffic:<probe>"]`. No setting accepts a lock-out.
BY_ALLOW_ID = dict(
    zip(PROBE_ALLOW_IDS, (*BY_NODE, LOAD_BALANCER, URL, RUNNING_POD, WORKLOADS, KUBELETS), strict=True)
)
# A fault in one path also breaks those after it, so the first that is broken names the cause. Each row has
# the cause for a change that wrote no policy, and whether a policy can be the cause.
_CAUSES = {
    (LOCKED_OUT, SSH, KUBELETS): (
        "the host firewall, or another setting that acts on the nodes' own traffic",
        False,
    ),
    (NEW_POD,): ("the agents cannot load their datapath; look for a feature that the kernel lacks", False),
    (POD, POD6): ("the routing or the tunnel between the nodes", True),
    (FULL_SIZE, DATAGRAM): ("an MTU that is larger than the network carries", False),
    (SERVICE, API): ("the handling of Services, by kube-proxy or its replacement", True),
    (DNS,): ("a setting, such as policyEnforcementMode, that leaves the DNS pods no way in or out", True),
    (BGP,): ("an AS number, a password or a peer's address that the router does not share", False),
    (LOAD_BALANCER, URL): ("an advertisement or a pool that no longer covers the Service", True),
    (RUNNING_POD,): (
        "policyEnforcementMode with no policy for these pods, or an agent that has lost them",
        False,
    ),
    (WORKLOADS,): ("a setting that cuts these pods off from something that they need", True),
    (AGENT,): ("a setting that the named module of the agent cannot carry out", False),
}


class ProbeKey(NamedTuple):
    name: str
    # A node, a host, a pod, a Service or a URL. Empty for the cluster as a whole.
    place: str = ""


# For each path that could be tried, what is wrong with it, or an empty text if it works.
Results = dict[ProbeKey, str]


def select_failures(results: Results) -> Results:
    return {path: fault for path, fault in results.items() if fault}


def describe_failures(broken: Results) -> Iterator[str]:
    """A line for each path, with all of its places and the first one's fault."""
    places = defaultdict(list)
    for path in broken:
        places[path.name].append(path.place)
    for name, found in places.items():
        where = f" ({format_truncated_list(found)})" if any(found) else ""
        yield f"{name}{where}: {broken[ProbeKey(name, found[0])]}"


def get_likely_cause(broken: Results, *, has_new_policies: bool = False) -> str:
    names = {path.name for path in broken}
    cause, may_be_policy = next(row for paths, row in _CAUSES.items() if names.intersection(paths))
    return "a network policy that this change wrote" if may_be_policy and has_new_policies else cause


def format_result_table(results: Results, nodes: Sequence[str]) -> list[str]:
    """Paths by node, and then the paths that belong to no node."""
    columns = [name for name in BY_NODE if any(path.name == name for path in results)]

    def cell(path: ProbeKey) -> str:
        if path not in results:
            return "-"
        return "FAILED" if results[path] else "ok"

    rows = [
        ["node", *columns],
        *([node, *(cell(ProbeKey(name, node)) for name in columns)] for node in nodes),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    others = (path for path in results if path.name not in BY_NODE)
    return lines + [f"{' '.join(path).strip()}: {results[path] or 'ok'}" for path in others]


class FailureDebouncer:
    """Tells a lasting fault from a passing one: it is there in two rounds or more, and for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: dict[ProbeKey, float] = {}

    def lasting(
        self, broken: Results, began: float, ended: float, unmeasured: Collection[str] = ()
    ) -> Results:
        """`broken` is from one round, which ran between these two times and not on the nodes `unmeasured`."""
        kept = {path: since for path, since in self._since.items() if path.place in unmeasured}
        earlier, self._since = self._since, kept | {path: self._since.get(path, began) for path in broken}
        return {
            p: fault for p, fault in broken.items() if p in earlier and ended - earlier[p] >= self._seconds
        }
