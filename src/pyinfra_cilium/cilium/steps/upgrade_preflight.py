"""Cilium's own pre-flight: before a new minor, it pulls the image everywhere and validates the policies."""

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.names import DISPLAY_NAMES, NAMESPACE, RBAC
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.planner.release import UpgradeStep
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.nested_dict import Json, get_nested, merge_trees
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.health import list_workload_refs
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.waiter import RolloutFailed, wait_for_workloads

# The pre-flight's chart also renders objects of the main release, which are not ours to apply or delete.
PREFLIGHT = [
    Ref("", "ServiceAccount", NAMESPACE, "cilium-pre-flight"),
    Ref(RBAC, "ClusterRole", "", "cilium-pre-flight"),
    Ref(RBAC, "ClusterRoleBinding", "", "cilium-pre-flight"),
    Ref("apps", "DaemonSet", NAMESPACE, "cilium-pre-flight-check"),
    Ref("apps", "Deployment", NAMESPACE, "cilium-pre-flight-check"),
]


def build_preflight_values(values: Json) -> Json:
    """The values that render Cilium's pre-flight: it pulls the agents' image and validates the policies."""
    switches = {"preflight": {"enabled": True}, "agent": False, "operator": {"enabled": False}}
    return merge_trees({"preflight": {"image": get_nested(values, "image", {})}}, values, switches)


def run_preflight(context: CiliumContext, step: UpgradeStep, observed: Observed) -> None:
    context.log(f"pre-flight of Cilium {step.version}: pulling its image and validating the network policies")
    rendered = context.renderer.render(
        step.version, build_preflight_values(step.values), observed, as_install=True
    )
    objects = {Ref.of(obj): obj for obj in rendered if Ref.of(obj) in PREFLIGHT}
    try:
        for ref in PREFLIGHT:
            if ref in objects:
                context.api.apply(objects[ref])
        refs = list_workload_refs(objects.values())
        wait_for_workloads(
            context.api, refs, context.settings.timeout, context.log, display_names=DISPLAY_NAMES
        )
    except RolloutFailed as error:
        raise DeploymentError(
            f"the pre-flight of Cilium {step.version} failed, so it was not installed: {error}"
        ) from None
    finally:
        remove_preflight(context.api)


def remove_preflight(api: Api) -> None:
    map_concurrently(api.delete, PREFLIGHT)
