"""What would break Istio, or what it would break."""

from collections.abc import Iterator, Mapping

from pyinfra_cilium.cilium.values.written import describe_assignment
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested, merge_trees
from pyinfra_cilium.core.versions import get_minor, parse_kubernetes_minor
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.path import plan_upgrade_path
from pyinfra_cilium.helm.values import find_dropped_values, format_assignment
from pyinfra_cilium.istio.components import CNI, MINIMUM_KUBERNETES, OLDEST_MINOR, ZTUNNEL, Component
from pyinfra_cilium.istio.mesh import RESTART, Installed, Mesh, ReleaseChange
from pyinfra_cilium.istio.settings import IstioSettings
from pyinfra_cilium.kube.ownership import get_controller

# Values that follow from istio_profile and istio_cni, and go when those change.
_DERIVED = {"profile": "", "cni": {"enabled": False}}


def check_settings(settings: IstioSettings, mesh: Mesh) -> Iterator[Finding]:
    if not settings.present:
        return
    if get_minor(mesh.version) < OLDEST_MINOR:
        oldest = "{}.{}".format(*OLDEST_MINOR)
        yield build_invalid(
            "setting", f"Istio {mesh.version} is too old; set istio_version to {oldest}.0 or newer"
        )
    if mesh.ambient and settings.cni is False:
        yield build_invalid("conflict", "the ambient profile needs istio-cni; remove istio_cni=False")
    for name in sorted((settings.values or {}).keys() - {"global", *(c.name for c in mesh.values)}):
        yield build_notice(
            "unused-setting", f"istio_values.{name} has no effect: that chart is not installed"
        )
    cni = mesh.values.get(CNI)
    if (get_nested(cni, "platform") or get_nested(cni, "global.platform")) == "k3s":
        yield Finding(
            "istio-platform",
            "platform=k3s points istio-cni at flannel's folders, which Cilium does not use; "
            "remove it from istio_values",
        )


def check_cilium(mesh: Mesh, config: Mapping[str, str]) -> Iterator[Finding]:
    """`config` is the live cilium-config."""

    def on(key: str) -> bool:
        return config.get(key, "").lower() == "true"

    if not mesh.values:
        return
    if not config:
        yield build_notice("istio-needs", "kube-system has no Cilium, so the CNI's settings are not checked")
    balances_sockets = on("kube-proxy-replacement") or on("bpf-lb-sock")
    needs = (
        ("cni.exclusive", False, CNI in mesh.values and on("cni-exclusive"), "it removes istio-cni's plugin"),
        (
            "socketLB.hostNamespaceOnly",
            True,
            balances_sockets and not on("bpf-lb-sock-hostns-only"),
            "it resolves Service addresses before Istio's proxy sees them",
        ),
        (
            "bpf.masquerade",
            False,
            mesh.ambient and on("enable-bpf-masquerade"),
            "its BPF masquerading breaks the health probes of ambient pods",
        ),
    )
    for path, value, unmet, harm in needs:
        if unmet:
            change = describe_assignment(path, value)
            yield Finding("istio-needs", f"as Cilium is set, {harm}; set {change} and run the Cilium deploy")


def check_changes(
    settings: IstioSettings, mesh: Mesh, installed: Mapping[Component, Installed], steps: list[ReleaseChange]
) -> Iterator[Finding]:
    for component, found in installed.items():
        if manager := next(filter(None, map(get_controller, found.live.values())), None):
            message = f"the release {component.release} is managed by {manager}; change it there"
            yield build_invalid("managed-elsewhere", message)
    if settings.present and (
        leaving := [c.release for c in (ZTUNNEL, CNI) if c in installed.keys() - mesh.values]
    ):
        yield Finding(
            "istio-mode-change",
            f"{format_truncated_list(leaving)} would be removed, and the pods that rely on it lose their "
            "network "
            'until they are restarted; put the setting back, or set cilium_allow=["istio-mode-change"]',
        )
    for step in steps:
        if step.before:
            running, why = step.before.running.version, "istio_version holds one version"
            _, findings = plan_upgrade_path(
                running, mesh.version, {}, missing_version_reason=why, downgrade="istio-downgrade"
            )
            yield from findings
    yield from _check_lost_values(settings, steps)


def _check_lost_values(settings: IstioSettings, steps: list[ReleaseChange]) -> Iterator[Finding]:
    # By chart: the values that we wrote ourselves, and those that something else did.
    ours: Json = {}
    foreign: Json = {}
    for step in steps:
        if step.before and (
            dropped := find_dropped_values(step.before.newest, merge_trees(_DERIVED, step.values), [RESTART])
        ):
            lost = ours if record.is_pristine(step.before.newest) else foreign
            lost[step.component.name] = dropped
    if ours and settings.values is None:
        advice = "Put them back, or write istio_values={} to drop them"
        paste = format_assignment("istio_values", ours)
        yield build_invalid(
            "forgotten-data", f"the releases have values, and the inventory has none. {advice}:{paste}"
        )
    if foreign:
        advice = 'Set cilium_allow=["istio-foreign-values"] to drop them, or add them'
        paste = format_assignment("istio_values", foreign)
        yield Finding(
            "istio-foreign-values", f"something else wrote values that the inventory lacks. {advice}:{paste}"
        )


def check_kubernetes(version: str, kubernetes: str) -> Iterator[Finding]:
    needed = max(
        (oldest for known, oldest in MINIMUM_KUBERNETES.items() if get_minor(known) <= get_minor(version)),
        default=(0, 0),
    )
    if (parse_kubernetes_minor(kubernetes) or needed) < needed:
        oldest = "{}.{}".format(*needed)
        message = (
            f"Istio {version} needs Kubernetes {oldest}, and this is {kubernetes}; set an older istio_version"
        )
        yield Finding("istio-kubernetes", message)
