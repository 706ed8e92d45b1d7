"""Search the rules of the cluster's Cilium network policies."""

from collections.abc import Callable, Iterator
from typing import Any

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.kube.objects import Ref

POLICY_KINDS = [
    Ref(GROUP, kind, "", "") for kind in ("CiliumNetworkPolicy", "CiliumClusterwideNetworkPolicy")
]


def _iter_entries(tree: Any, parent_key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yield each key below a policy's spec, with its parent key and its value."""
    for item in tree if isinstance(tree, list) else [tree]:
        for key, value in item.items() if isinstance(item, dict) else ():
            yield parent_key, key, value
            yield from _iter_entries(value, key)


def build_policy_finder(
    predicate: Callable[[str, str, Any], object],
) -> Callable[[Config, Observed], list[str]]:
    """Return a condition that names the policies with an entry (parent key, key, value) that matches."""

    def find_policies(config: Config, observed: Observed) -> list[str]:
        policies = (policy for kind in POLICY_KINDS for policy in observed.list_kind(kind.kind))
        return [
            str(Ref.of(policy))
            for policy in policies
            if any(
                predicate(*entry)
                for entry in _iter_entries([policy.get("spec"), *get_nested(policy, "specs", [])])
            )
        ]

    return find_policies


find_service_port_rules = build_policy_finder(
    lambda parent_key, key, value: (
        key == "egress"
        and isinstance(value, list)
        and any(get_nested(rule, "toServices") and get_nested(rule, "toPorts") for rule in value)
    )
)
