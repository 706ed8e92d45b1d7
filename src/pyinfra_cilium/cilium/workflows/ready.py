"""Wait for the workloads of the Cilium release."""

from pyinfra_cilium.cilium.names import DISPLAY_NAMES, NAMESPACE, RELEASE
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.helm import storage
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.health import list_workload_refs
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.workflows.wait import WaitWorkflow


def create_ready_workflow(hosts: dict[str, Json]) -> WaitWorkflow:
    return WaitWorkflow(hosts, "Cilium's pods", _list_workloads, DISPLAY_NAMES)


def _list_workloads(api: Api) -> list[Ref]:
    if not (release := storage.read_revisions(api, RELEASE, NAMESPACE).newest):
        raise PreflightError(build_invalid("not-installed", "the cluster has no Cilium release to wait for"))
    return list_workload_refs(release.objects)
