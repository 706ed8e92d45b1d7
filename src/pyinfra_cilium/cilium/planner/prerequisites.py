"""Objects that must be there before the release: Gateway API's CRDs, and the Secrets that pods mount."""

import hashlib
from dataclasses import replace

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.names import NAMESPACE
from pyinfra_cilium.cilium.objects.gateway import Bundle, adapt_for_old_operators, check_bundle
from pyinfra_cilium.cilium.objects.ipsec import build_ipsec_secret, build_unchanged_ipsec_secret
from pyinfra_cilium.cilium.objects.kinds import MANIFESTS
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.host.download import Download, run_with_download
from pyinfra_cilium.host.shell import CommandFailed, Shell
from pyinfra_cilium.kube.manifests import FOUNDATIONS, Manifests
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.pruning import ObjectPlan, get_source_setting
from pyinfra_cilium.kube.references import NEEDED_FIRST, list_names_in_values

_CHART_PREFIXES = ("cilium-", "hubble-", "clustermesh-", "ip-masq-agent")


def plan_prerequisites(
    context: CiliumContext, desired: Desired, observed: Observed, bundle: Bundle | None
) -> tuple[ObjectPlan, list[Finding]]:
    key = build_ipsec_secret(desired.settings, observed, desired.values)
    key = key or build_unchanged_ipsec_secret(observed, desired.values)
    try:
        if bundle and bundle not in context.bundles:
            context.bundles[bundle] = _fetch_bundle(context.shell, bundle)
    except PreflightError as refusal:
        return ObjectPlan(), list(refusal.problems)
    manifests = Manifests(
        {"gateway_api_enabled": context.bundles.get(bundle, []), "cilium_ipsec_key": [key] if key else []}
    )
    plan, findings = context.unowned_applier.plan(manifests, {})
    # A CRD has thousands of fields.
    summary = f"Gateway API {bundle.version} {bundle.channel}" if bundle else ""
    lines = [
        line if line.subject.startswith("Secret/") else replace(line, summary=summary, fields=())
        for line in plan.lines
    ]
    return replace(plan, lines=lines), findings


def _fetch_bundle(shell: Shell, bundle: Bundle) -> list[Json]:
    if bundle.is_url:
        try:
            content = run_with_download(
                shell, Download(bundle.source, bundle.sha256), 'cat "$work/download"'
            ).encode()
        except CommandFailed as error:
            raise PreflightError(build_invalid("gateway-bundle", str(error))) from None
    else:
        content = yaml_loader.read_file(bundle.source)
        if bundle.sha256 not in (None, actual := hashlib.sha256(content).hexdigest()):
            message = f"{bundle.source}: its SHA-256 is {actual}, expected {bundle.sha256}"
            raise PreflightError(build_invalid("gateway-bundle", message))
    objects = yaml_loader.parse_documents(content, "the Gateway API bundle")
    if findings := check_bundle(bundle, objects):
        raise PreflightError(*findings)
    return adapt_for_old_operators(objects) if bundle.meets_old_operator else objects


def select_release_dependencies(objects: ObjectPlan, values: Json) -> ObjectPlan:
    """The share of the writes without which the chart does not install, or its pods do not start."""
    names = list_names_in_values(values)

    def is_needed(obj: Json) -> bool:
        ref = Ref.of(obj)
        if ref.kind in FOUNDATIONS or (
            ref.name in names and ref.kind in (*NEEDED_FIRST, "Issuer", "ClusterIssuer")
        ):
            return True
        # The chart mounts Secrets by names of its own too, such as cilium-ipsec-keys.
        has_charts_name = ref.namespace == NAMESPACE and ref.name.startswith(_CHART_PREFIXES)
        return has_charts_name and ref.kind in NEEDED_FIRST and get_source_setting(obj) == MANIFESTS

    return replace(objects, writes=list(filter(is_needed, objects.writes)), deletes=[], returns=[])
