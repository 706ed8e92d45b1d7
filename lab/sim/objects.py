"""Small questions about Kubernetes objects."""

from datetime import UTC, datetime
from typing import Any

from lab.api import Obj


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def labels(obj: Obj) -> dict[str, str]:
    return dict(obj["metadata"].get("labels", {}))


def is_agent(pod: Obj, config: object = None) -> bool:
    return labels(pod).get("k8s-app") == "cilium"


def is_operator(pod: Obj, config: object = None) -> bool:
    return labels(pod).get("io.cilium/app") == "operator"


def image(pod: Obj) -> str:
    return str(pod["spec"]["containers"][0]["image"])


def selects(selector: Obj | None, have: dict[str, str]) -> bool:
    """As Cilium reads a label selector: none selects everything."""
    selector = selector or {}

    def holds(term: Obj) -> bool:
        listed, exists = have.get(term["key"]) in term.get("values", []), term["key"] in have
        return {"In": listed, "NotIn": not listed, "Exists": exists, "DoesNotExist": not exists}[
            term["operator"]
        ]

    return selector.get("matchLabels", {}).items() <= have.items() and all(
        map(holds, selector.get("matchExpressions", []))
    )


def conditions(obj: Obj, wanted: dict[str, tuple[Any, str, str]]) -> list[Obj]:
    """From type to (status, reason, message). A transition time moves only when the status does."""
    old = {
        (c["type"], c["status"]): c["lastTransitionTime"] for c in obj.get("status", {}).get("conditions", [])
    }
    generation = {"observedGeneration": g} if (g := obj["metadata"].get("generation")) else {}
    return [
        {
            "type": kind,
            "status": str(status),
            "reason": reason,
            "message": message,
            "lastTransitionTime": old.get((kind, str(status))) or now(),
            **generation,
        }
        for kind, (status, reason, message) in sorted(wanted.items())
    ]


def probe_role(pod: Obj, config: object = None) -> str | None:
    """`server` or `client` for one of the product's probe pods."""
    return labels(pod).get("pyinfra-cilium/role")
