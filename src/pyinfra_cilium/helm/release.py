"""One revision of a Helm release, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.kube.objects import Ref


@dataclass(frozen=True)
class Release:
    """One revision of a Helm release."""

    name: str
    namespace: str
    revision: int
    status: str
    version: str
    # What was passed to Helm, without the chart's defaults.
    values: Json = field(repr=False)
    # Seconds since the epoch.
    written: float = 0
    objects: list[Json] = field(default_factory=list, repr=False)
    chart: Json = field(default_factory=dict, repr=False)
    # The program that made its Secret, as the API server has noted it.
    program: str = ""
    # Those of its Secret.
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    # The DaemonSets whose old pods stay until a run replaces them. See hold.py.
    held: tuple[Ref, ...] = ()

    @property
    def pending(self) -> bool:
        return self.status.startswith("pending-")


class Revisions(NamedTuple):
    # Whatever its status.
    newest: Release | None = None
    # The newest that Helm finished.
    deployed: Release | None = None
