"""Which objects refer to which, so that nothing is pruned while it is in use."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import get_content

# Fields that name an object of one kind: as text, as a map with a `name`, or as a list of either.
_KINDS_BY_FIELD = {
    **dict.fromkeys(("secret", "secretName", "secretRef", "secretKeyRef", "imagePullSecrets"), "Secret"),
    **dict.fromkeys(("authSecretRef", "certificateRefs"), "Secret"),
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), "ConfigMap"),
    "serviceAccountName": "ServiceAccount",
    "priorityClassName": "PriorityClass",
    "runtimeClassName": "RuntimeClass",
    "ingressClassName": "IngressClass",
    "gatewayClassName": "GatewayClass",
    "parentRefs": "Gateway",
    "backendRefs": "Service",
    "peerConfigRef": "CiliumBGPPeerConfig",
    "cidrGroupRef": "CiliumCIDRGroup",
}
# The server or a kubelet needs these kinds at once when another object refers to them.
NEEDED_FIRST = (
    "Secret",
    "ConfigMap",
    "ServiceAccount",
    "PriorityClass",
    "RuntimeClass",
    "Role",
    "ClusterRole",
)
_NAMING_KEY = re.compile(r"secret|configmap|priorityclass|serviceaccount|issuer", re.I)


class Reference(NamedTuple):
    kind: str
    name: str
    # Empty where it may be in any.
    namespace: str


def list_references(obj: Json) -> set[Reference]:
    if obj["kind"] == "CustomResourceDefinition":
        return set()
    return set(_iter_references(get_content(obj), "", Ref.of(obj).namespace))


def _iter_references(value: Any, kind: str, namespace: str) -> Iterator[Reference]:
    """`kind` is what the field that holds `value` refers to, if it is one of `_KINDS_BY_FIELD`."""
    if isinstance(value, str) and kind:
        yield Reference(kind, value, namespace)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_references(item, kind, namespace)
    elif isinstance(value, dict):
        if (named_kind := value.get("kind") or kind) and "name" in value:
            yield Reference(str(named_kind), str(value["name"]), str(value.get("namespace") or namespace))
        for field, item in value.items():
            yield from _iter_references(item, _KINDS_BY_FIELD.get(field, ""), namespace)


def list_names_in_values(values: Any, *, naming: bool = False) -> set[str]:
    """The names that Helm values give for Secrets, ConfigMaps and the like."""
    if isinstance(values, dict):
        parts = ((item, naming or bool(_NAMING_KEY.search(key))) for key, item in values.items())
        return {name for item, below in parts for name in list_names_in_values(item, naming=below)}
    if isinstance(values, list):
        return {name for item in values for name in list_names_in_values(item, naming=naming)}
    return {values} if naming and isinstance(values, str) else set()


def find_users_of(
    leaving: Mapping[Ref, Json], staying: Iterable[Json], named: Mapping[str, Collection[str]]
) -> dict[Ref, str]:
    """Those of `leaving` that must stay, each with what refers to it.

    `named` has the names of Secrets and ConfigMaps that something other than an object refers to.
    """
    by_name: dict[tuple[str, str], list[Ref]] = {}
    for ref in leaving:
        by_name.setdefault((ref.kind, ref.name), []).append(ref)
    users = {
        ref: user
        for user, names in named.items()
        for ref in leaving
        if ref.kind in ("Secret", "ConfigMap") and ref.name in names
    }
    # An object that is kept keeps what it refers to in turn, so this list grows as it is read.
    kept = [*staying, *(leaving[ref] for ref in users)]
    for obj in kept:
        for reference in list_references(obj):
            for ref in by_name.get((reference.kind, reference.name), ()):
                same_place = not ref.namespace or reference.namespace in ("", ref.namespace)
                if same_place and ref not in users:
                    users[ref] = str(Ref.of(obj))
                    kept.append(leaving[ref])
    return users
