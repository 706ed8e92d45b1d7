"""The mesh that the inventory asks for, and the Helm revisions that lead to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from packaging.version import Version

from pyinfra_cilium.core.findings import Finding
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, merge_trees
from pyinfra_cilium.core.versions import parse_kubernetes_minor
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.drift import Drift, plan_drift_repair
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.istio.components import (
    BASE,
    CNI,
    GATEWAY,
    ISTIOD,
    ZTUNNEL,
    Component,
    select_default_version,
)
from pyinfra_cilium.istio.settings import DEFAULT_NAMESPACE, IstioSettings
from pyinfra_cilium.kube.objects import Ref

# istio-cni reads its ConfigMap only when it starts, and its chart does not roll it for a new one.
RESTART = record.get_restart_annotation_path(())


@dataclass(frozen=True)
class Installed:
    """A release: its newest revision, the newest that Helm finished, and the live objects."""

    newest: Release
    deployed: Release | None
    live: dict[Ref, Json] = field(repr=False)

    @property
    def running(self) -> Release:
        return self.deployed or self.newest


@dataclass(frozen=True)
class Mesh:
    version: str
    ambient: bool
    # In the order of installation.
    values: dict[Component, Json] = field(repr=False)


@dataclass(frozen=True)
class ReleaseChange:
    component: Component
    values: Json = field(repr=False)
    before: Installed | None
    drift: Drift = field(default_factory=Drift)


def build_desired_mesh(
    settings: IstioSettings, installed: Mapping[Component, Installed], kubernetes: str = ""
) -> Mesh:
    """What the inventory leaves unsaid stays as it runs."""
    leading = installed.get(ISTIOD) or installed.get(BASE)
    default = select_default_version(parse_kubernetes_minor(kubernetes))
    version = settings.version or (leading.running.version if leading else default)
    runs_ambient = ZTUNNEL in installed or bool(
        leading and leading.running.values.get("profile") == "ambient"
    )
    ambient = settings.profile == "ambient" if settings.profile else runs_ambient
    cni = ambient or (CNI in installed if settings.cni is None else settings.cni)
    gateway = GATEWAY in installed if settings.gateway is None else settings.gateway

    profile = {"profile": "ambient"} if ambient else {}
    derived: dict[Component, Json | None] = {
        BASE: {},
        ISTIOD: profile or (build_nested("cni.enabled", True) if cni else {}),
        CNI: profile if cni else None,
        ZTUNNEL: {} if ambient else None,
        GATEWAY: {} if gateway else None,
    }
    moved = settings.namespace != DEFAULT_NAMESPACE
    everywhere = merge_trees(
        {"istioNamespace": settings.namespace} if moved else {}, get_nested(settings.values, "global", {})
    )
    common = {"global": everywhere} if everywhere else {}
    values = {
        component: merge_trees(own, common, get_nested(settings.values, component.name, {}))
        for component, own in derived.items()
        if own is not None
    }
    return Mesh(version, ambient, values if settings.present else {})


def order_components(mesh: Mesh, installed: Mapping[Component, Installed]) -> list[Component]:
    """The node agents and the gateway must never be ahead of istiod, so a downgrade takes them first."""
    going_down = any(Version(one.running.version) > Version(mesh.version) for one in installed.values())
    return list(reversed(mesh.values) if going_down else mesh.values)


def plan_steps(
    mesh: Mesh, installed: Mapping[Component, Installed], allow: frozenset[str]
) -> tuple[list[ReleaseChange], list[Finding]]:
    steps, findings = [], []
    for component in order_components(mesh, installed):
        values, before = mesh.values[component], installed.get(component)
        newest = before.newest if before else None
        drift, notices = plan_drift_repair(newest, before.live if before else {}, allow)
        findings += notices
        if newest and not drift.lines and _is_up_to_date(newest, mesh.version, values):
            continue
        stamp = build_nested(RESTART, str(newest.revision + 1)) if newest and component is CNI else {}
        steps.append(ReleaseChange(component, merge_trees(values, stamp), before, drift))
    return steps, findings


def _is_up_to_date(release: Release, version: str, values: Json) -> bool:
    wanted = record.compute_values_digest(
        merge_trees(values, record.select_existing_values(release, [RESTART]))
    )
    # Helm does not always store a null as it was sent.
    sent = record.parse_release_metadata(release).sent if record.is_written_by_us(release) else ""
    same = wanted in (sent, record.compute_values_digest(release.values))
    return release.status == "deployed" and release.version == version and same
