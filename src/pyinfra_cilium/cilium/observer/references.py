"""Read what the desired values and objects refer to."""

from dataclasses import replace

from pyinfra_cilium.cilium.checks import defects, upgrade_notes
from pyinfra_cilium.cilium.checks.endpoint import get_explicit_endpoint
from pyinfra_cilium.cilium.checks.policies import POLICY_KINDS
from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_running_version
from pyinfra_cilium.cilium.names import ETCD_SECRET
from pyinfra_cilium.cilium.objects.assemble import list_referenced_secrets
from pyinfra_cilium.cilium.objects.ipsec import build_ipsec_secret
from pyinfra_cilium.cilium.objects.kinds import HOST_POLICY
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.observer.sessions import list_cilium_objects
from pyinfra_cilium.cilium.values.derived import get_stored_values
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.core.sampling import sample_evenly
from pyinfra_cilium.host.probe import is_endpoint_reachable
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.read import read_objects

# No more than this many hosts try a new API endpoint.
_MAX_HOSTS = 20


def observe_references(context: CiliumContext, observed: Observed, desired: Desired) -> Observed:
    """Return `observed` with what else matters for the values and objects of `desired`."""
    values = desired.values
    secrets = list_referenced_secrets(context.settings, values)
    if get_nested(values, "etcd.ssl"):
        secrets.add(ETCD_SECRET)
    objects = observed.objects | read_objects(context.api, secrets - observed.objects.keys())
    if get_nested(values, "hostFirewall.enabled"):
        objects |= {Ref.of(obj): obj for obj in list_cilium_objects(context.api, HOST_POLICY)}
    if build_ipsec_secret(context.settings, replace(observed, objects=objects), values):
        # The key is about to change, and each CiliumNode says which one its agent uses.
        objects |= {Ref.of(obj): obj for obj in list_cilium_objects(context.api, "CiliumNode")}
    running = get_running_version(observed)
    has_notes = running and upgrade_notes.select_notes(running, desired.version)
    if has_notes:
        objects |= read_objects(context.api, upgrade_notes.CRDS)
    if has_notes or defects.needs_policies(desired.version):
        listed = map_concurrently(lambda kind: list(context.api.items(kind)), POLICY_KINDS)
        objects |= {Ref.of(obj): obj for found in listed for obj in found}
    tried = {} if context.run.is_deferred else _try_endpoint(context, desired, observed)
    return replace(observed, objects=objects, endpoint_answers=tried)


def _try_endpoint(context: CiliumContext, desired: Desired, observed: Observed) -> dict[str, bool]:
    """Let some nodes try an API endpoint that the inventory gives the agents for the first time."""
    endpoint = get_explicit_endpoint(desired)
    running = get_explicit_endpoint(replace(desired, values=get_stored_values(observed)))
    if not endpoint or endpoint in (running, *observed.api_endpoints):
        return {}
    names = sample_evenly([host.name for host in observed.hosts], _MAX_HOSTS)
    shells = [shell for shell in context.run.discovery.shells if shell.name in names]
    found = zip(
        shells, map_concurrently(lambda shell: is_endpoint_reachable(shell, endpoint), shells), strict=True
    )
    return {shell.name: is_open for shell, is_open in found if is_open is not None}
