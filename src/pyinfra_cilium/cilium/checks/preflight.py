"""The preflight: small pure checks of what the inventory asks for against what is there."""

from collections.abc import Callable, Iterable

from pyinfra_cilium.cilium.checks import (
    addresses,
    bgp,
    choices,
    combinations,
    coverage,
    defects,
    endpoint,
    environment,
    features,
    gateway,
    helm_keys,
    images,
    ipsec,
    lock_out,
    nodes,
    pools,
    removed_settings,
    target,
    upgrade_notes,
)
from pyinfra_cilium.cilium.checks.config import get_running_desired
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.values.written import add_variable_names, mark_derived_values
from pyinfra_cilium.core.findings import Finding, build_notice

CHECKS: tuple[Callable[[Desired, Observed], Iterable[Finding]], ...] = (
    environment.check_versions,
    environment.check_cloud,
    helm_keys.check,
    choices.check,
    features.check,
    combinations.check,
    addresses.check,
    nodes.check,
    nodes.check_interfaces,
    nodes.check_direct_routes,
    defects.check,
    target.check,
    images.check,
    coverage.check,
    removed_settings.check,
    lock_out.check,
    environment.check_other_cni,
    environment.check_calico_autodetection,
    environment.check_cluster_components,
    environment.check_kube_proxy,
    endpoint.check,
    environment.check_crds,
    environment.check_etcd,
    environment.check_etcd_secret,
    environment.check_side_effects,
    ipsec.check,
    gateway.check,
    upgrade_notes.check,
    bgp.check,
    pools.check,
)


def run_preflight_checks(desired: Desired, observed: Observed) -> list[Finding]:
    """Every finding. A fault that the running release already lives with does not block other changes."""
    findings: list[Finding] = []
    for check in CHECKS:
        found = list(check(desired, observed))
        comparable = {f.key for f in found if f.level == "problem" and f.subject is not None}
        running = get_running_desired(desired, observed) if comparable else None
        old = comparable.intersection(f.key for f in check(running, observed)) if running else set()
        findings += [build_notice(f.id, f"already so: {f.message}") if f.key in old else f for f in found]
    return add_variable_names(desired.settings, mark_derived_values(desired.derived, findings))
