"""Kubernetes label selectors and node selector terms. They may come from a user, so any shape is accepted."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pyinfra_cilium.core.nested_dict import Json, get_nested


def list_maps(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _list_requirements(selector: Json | None) -> list[tuple[str, str, list[str]]]:
    requirements = [(key, "In", [value]) for key, value in get_nested(selector, "matchLabels", {}).items()]
    for term in get_nested(selector, "matchExpressions", []):
        values = term["values"] if isinstance(get_nested(term, "values"), list) else []
        requirements.append(
            (str(get_nested(term, "key")), str(get_nested(term, "operator")), list(map(str, values)))
        )
    return requirements


class LabelIndex:
    """Names with labels. It is indexed, since a cluster may have a selector for each of its nodes."""

    def __init__(self, labels_by_name: Mapping[str, Mapping[str, str]]) -> None:
        self._all = frozenset(labels_by_name)
        self._cache: dict[str, frozenset[str]] = {}
        # By label key, and then by value.
        self._names: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for name, labels in labels_by_name.items():
            for key, value in labels.items():
                self._names[key][value].add(name)

    def select(self, selector: Json | None) -> frozenset[str]:
        """Return the names that match. An absent or empty selector matches all."""
        requirements = _list_requirements(selector)
        if (cache_key := json.dumps(requirements)) not in self._cache:
            self._cache[cache_key] = self._all.intersection(
                *(self._match_requirement(*one) for one in requirements)
            )
        return self._cache[cache_key]

    def _match_requirement(self, key: str, operator: str, values: list[str]) -> frozenset[str]:
        by_value = self._names[key]
        match operator, values:
            case "Exists" | "DoesNotExist", _:
                values = list(by_value)
            case "Gt" | "Lt", [limit] if limit.isdecimal():
                sign = 1 if operator == "Gt" else -1
                values = [v for v in by_value if v.isdecimal() and sign * (int(v) - int(limit)) > 0]
            case _ if operator not in ("In", "NotIn"):
                values = []
        names = frozenset().union(*(by_value.get(value, ()) for value in values))
        return self._all - names if operator in ("NotIn", "DoesNotExist") else names


def matches_selector(selector: Json | None, labels: Mapping[str, str]) -> bool:
    return bool(LabelIndex({"": labels}).select(selector))
