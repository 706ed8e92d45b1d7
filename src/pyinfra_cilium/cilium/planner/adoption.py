"""A Cilium that runs without a Helm release."""

from dataclasses import dataclass, field

from pyinfra_cilium.cilium.checks.takeover import PLAIN_INSTALL, build_adoption_error
from pyinfra_cilium.cilium.names import AGENTS, NAMESPACE, RELEASE
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.diff import format_subject
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import get_manager
from pyinfra_cilium.kube.read import read_objects

# Helm takes an object that exists only if it has all three.
_HELM_MARKS = {
    "labels": {"app.kubernetes.io/managed-by": "Helm"},
    "annotations": {"meta.helm.sh/release-name": RELEASE, "meta.helm.sh/release-namespace": NAMESPACE},
}


@dataclass(frozen=True)
class Adoption:
    # What is there of the chart's objects, to compare the rendering with.
    live: dict[Ref, Json] = field(default_factory=dict, repr=False)
    adopted: list[Ref] = field(default_factory=list)
    removed: list[Ref] = field(default_factory=list)

    @property
    def lines(self) -> list[PlanEntry]:
        return [PlanEntry("-", format_subject(ref), "no Helm release owns it") for ref in self.removed] + [
            PlanEntry("~", format_subject(ref), "adopted by the Helm release") for ref in self.adopted
        ]

    def apply(self, api: Api) -> None:
        map_concurrently(api.delete, self.removed)
        map_concurrently(lambda ref: api.patch(ref, {"metadata": _HELM_MARKS}), self.adopted)


def may_need_adoption(settings: Settings, observed: Observed) -> bool:
    return not observed.release and (AGENTS in observed.objects or settings.remove_old_resources)


def plan_adoption(
    api: Api, settings: Settings, rendered: list[Json] | None
) -> tuple[Adoption, list[Finding]]:
    charted = [Ref.of(obj) for obj in rendered] if rendered else PLAIN_INSTALL
    live = read_objects(api, [*PLAIN_INSTALL, *charted])
    free = [ref for ref, obj in live.items() if not get_manager(obj)]
    removed = [ref for ref in PLAIN_INSTALL if ref in free and settings.remove_old_resources]
    adopted = [ref for ref in free if ref in charted and ref not in removed]
    kept = {ref: obj for ref, obj in live.items() if ref in charted and ref not in removed}
    needs_allowing = adopted and not settings.remove_old_resources
    return Adoption(kept, adopted, removed), [build_adoption_error(adopted)] if needs_allowing else []
