"""Where Calico keeps its settings, and how calico-node chooses its node's address. No I/O."""

import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pyinfra_cilium.core.addresses import Network, is_overlapping, parse_networks
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import GroupKind, Ref
from pyinfra_cilium.kube.ownership import get_manager

V1_GROUP, V3_GROUP = "crd.projectcalico.org", "projectcalico.org"
SETTINGS_KINDS = "IPPool", "FelixConfiguration"
# The link that holds each agent's address from Cilium's pod range.
_CILIUM_LINK = "cilium_host"
_SKIP_PATTERN = "^cilium_"
_ADDRESS_VARIABLES = {4: "IP", 6: "IP6"}


class Autodetection(NamedTuple):
    """How calico-node detects its address of one family. It repeats the detection every minute."""

    family: int
    variable: str
    method: str


def get_environment(daemon_sets: list[Json]) -> dict[str, str]:
    """Return the literal environment variables of the calico-node container."""
    return {
        variable["name"]: variable.get("value", "")
        for daemon_set in daemon_sets
        for container in get_nested(daemon_set, "spec.template.spec.containers", [])
        if container["name"] == "calico-node"
        for variable in get_nested(container, "env", [])
    }


def get_api_group(daemon_sets: list[Json], served: Collection[GroupKind]) -> str:
    """Return the API group of the CRDs that Calico reads, by the rule of its own client.

    Where both groups are served, `V3_GROUP` is an aggregated API server that shows the same objects.
    """
    if stated := get_environment(daemon_sets).get("CALICO_API_GROUP"):
        return V3_GROUP if stated.lower() == f"{V3_GROUP}/v3" else V1_GROUP
    groups = {group for group, _ in served}
    return V3_GROUP if V3_GROUP in groups and V1_GROUP not in groups else V1_GROUP


def find_unsafe_autodetections(daemon_set: Json, cilium_pools: list[Network]) -> Iterator[Autodetection]:
    """Yield each autodetection that can select the address of `cilium_host`."""
    environment = get_environment([daemon_set])
    for family, address_variable in _ADDRESS_VARIABLES.items():
        variable = f"{address_variable}_AUTODETECTION_METHOD"
        method = environment.get(variable) or "first-found"
        pools = [pool for pool in cilium_pools if pool.version == family]
        if environment.get(address_variable) == "autodetect" and pools and _can_select_cilium(method, pools):
            yield Autodetection(family, variable, method)


def _can_select_cilium(method: str, cilium_pools: list[Network]) -> bool:
    name, _, argument = method.partition("=")
    items = [item.strip() for item in argument.split(",")]
    if name == "cidr":
        return any(
            is_overlapping(pool, network) for pool in cilium_pools for network in parse_networks(items)
        )
    if name in ("interface", "skip-interface"):
        try:
            return any(re.search(pattern, _CILIUM_LINK) for pattern in items) == (name == "interface")
        except re.error:
            # The pattern uses syntax that only Go has, so nothing shows that it excludes the link.
            return True
    return name == "first-found"


def describe_remedy(daemon_set: Json, detection: Autodetection) -> str:
    """Return how to exclude Cilium's links, so that calico-node keeps the address that it has now."""
    ref, manager = Ref.of(daemon_set), get_manager(daemon_set)
    name, _, argument = detection.method.partition("=")
    if name in ("first-found", "skip-interface"):
        pattern = "|".join(filter(None, [*(item.strip() for item in argument.split(",")), _SKIP_PATTERN]))
        method, field = f"skip-interface={pattern}", {"firstFound": None, "skipInterface": pattern}
    else:
        return f"narrow {detection.variable} to the nodes' own links or ranges, in {manager or ref}"
    if manager and manager.startswith("Installation/"):
        patch = json.dumps(
            {"spec": {"calicoNetwork": {f"nodeAddressAutodetectionV{detection.family}": field}}}
        )
        return f"run: kubectl patch {manager.lower()} --type=merge -p '{patch}'"
    if manager:
        return f"set {detection.variable} to {method} through {manager}"
    target = f"-n {ref.namespace} daemonset/{ref.name} -c calico-node"
    return f"run: kubectl set env {target} '{detection.variable}={method}'"
