"""An object's identity, and what is read of kinds and nodes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pyinfra_cilium.core.nested_dict import Json, get_nested

OS_LABEL = "kubernetes.io/os"
GroupKind = tuple[str, str]


class Ref(NamedTuple):
    """An object's identity, which holds across API versions."""

    group: str
    kind: str
    namespace: str
    name: str

    @classmethod
    def of(cls, obj: Json) -> "Ref":
        group = obj["apiVersion"].rpartition("/")[0]
        return cls(group, obj["kind"], get_nested(obj, "metadata.namespace", ""), obj["metadata"]["name"])

    @property
    def group_kind(self) -> "GroupKind":
        return self.group, self.kind

    def __str__(self) -> str:
        return "/".join(filter(None, (self.kind, self.namespace, self.name)))


@dataclass(frozen=True)
class ApiResource:
    """A kind that the API server serves."""

    plural: str
    namespaced: bool
    # The preferred version comes first.
    versions: tuple[str, ...]


@dataclass(frozen=True)
class Node:
    name: str
    # As `uname -r` prints it.
    kernel: str = ""
    kubelet: str = ""
    # Such as "Ubuntu 24.04 LTS".
    system: str = ""
    machine_id: str = ""
    # InternalIP and ExternalIP.
    addresses: tuple[str, ...] = ()
    pod_cidrs: tuple[str, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    taints: tuple[Json, ...] = ()
    # Ready=Unknown: the kubelet has stopped reporting. A node that lacks a CNI is merely not ready.
    dead: bool = False
    ready: bool = True
    cordoned: bool = False

    @property
    def is_linux(self) -> bool:
        return self.labels.get(OS_LABEL, "linux") == "linux"

    @property
    def is_control_plane(self) -> bool:
        return any(f"node-role.kubernetes.io/{role}" in self.labels for role in ("control-plane", "master"))


def get_api_version(obj: Json) -> str:
    """The `v1` of `apps/v1`."""
    return str(obj["apiVersion"]).rpartition("/")[2]


def get_namespaced_name(obj: Json) -> str:
    return "{namespace}/{name}".format(**obj["metadata"])
