"""Take Cilium's release away from a k3s HelmChart, whose plain deletion would uninstall it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from posixpath import basename, splitext
from shlex import quote

from pyinfra_cilium.cilium.names import NAMESPACE, RELEASE
from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import DeploymentError, Finding, build_invalid, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested
from pyinfra_cilium.helm import storage
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.k3s.changes import Cluster
from pyinfra_cilium.k3s.settings import SERVER
from pyinfra_cilium.k3s.state import NodeState
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.diff import format_subject
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.transport import ApiError
from pyinfra_cilium.kube.waiter import wait_until

_UNMANAGED = ("metadata", "annotations", "helmcharts.helm.cattle.io/unmanaged")
_ADDON = ("metadata", "annotations", "objectset.rio.cattle.io/owner-name")
# How the xanmanning.k3s playbooks name the manifests that only start a cluster.
_BOOTSTRAP = "custom-"
# k3s reads only .yaml, .yml and .json.
_SET_ASIDE = ".taken-over"


@dataclass(frozen=True)
class Handover:
    chart: Ref | None = None
    # Manifests by server.
    files: dict[str, list[str]] = field(default_factory=dict)
    addons: list[Ref] = field(default_factory=list)

    def lines(self) -> Iterator[PlanEntry]:
        for host, paths in self.files.items():
            yield from (
                PlanEntry("-", f"{host}: manifests/{basename(p)}", f"kept as *{_SET_ASIDE}") for p in paths
            )
        yield from (PlanEntry("-", format_subject(addon), "its objects stay") for addon in self.addons)
        if self.chart:
            yield PlanEntry(
                "-", format_subject(self.chart), "the release stays, for the Cilium deploy to manage"
            )


def _is_cilium_chart(obj: object) -> bool:
    return (get_nested(obj, "kind"), get_nested(obj, "metadata.name")) == ("HelmChart", RELEASE)


def _list_source_files(server: NodeState) -> list[str]:
    return [
        path
        for path in server.manifests
        for document in yaml_loader.parse_documents(server.files.get(path, ""), f"{path} on {server.name}")
        if any(map(_is_cilium_chart, [document, *get_nested(document, "items", [])]))
    ]


def plan_handover(api: Api, cluster: Cluster) -> tuple[Handover, list[Finding]]:
    chart = next(
        filter(_is_cilium_chart, api.items(make_collection_ref("helm.cattle.io", "HelmChart"))), None
    )
    sources = {server.name: _list_source_files(server) for server in cluster.servers}
    if not chart and not any(sources.values()):
        return Handover(), []
    files = {
        server.name: paths
        for server in cluster.servers
        if (
            paths := [
                p for p in server.manifests if p in sources[server.name] or basename(p).startswith(_BOOTSTRAP)
            ]
        )
    }
    names = {
        get_nested(chart, _ADDON),
        *(splitext(basename(path))[0] for paths in files.values() for path in paths),
    }
    addons = [Ref.of(addon) for addon in api.items(make_collection_ref("k3s.cattle.io", "Addon", NAMESPACE))]
    ours = [addon for addon in addons if addon.name in names or addon.name.startswith(_BOOTSTRAP)]
    return Handover(Ref.of(chart) if chart else None, files, ours), list(_check_handover(chart, cluster))


def _check_handover(chart: Json | None, cluster: Cluster) -> Iterator[Finding]:
    if hidden := cluster.hidden(SERVER):
        yield build_invalid(
            "k3s-takeover",
            f"{format_truncated_list(hidden)} may put the HelmChart back, so all servers must take part",
        )
    if not chart:
        return
    if (target := get_nested(chart, "spec.targetNamespace") or Ref.of(chart).namespace) != NAMESPACE:
        yield build_invalid(
            "k3s-takeover", f"the release is in {target}, and only one in {NAMESPACE} can be managed"
        )
    if get_nested(chart, "metadata.deletionTimestamp") and get_nested(chart, _UNMANAGED) is None:
        yield build_invalid(
            "k3s-takeover", f"{Ref.of(chart)} is being deleted, so k3s is uninstalling Cilium"
        )


def hand_over(
    api: Api, plan: Handover, shells: Mapping[str, Shell], timeout: float, log: Callable[[str], None]
) -> None:
    chart = plan.chart
    if chart:
        wait_until(lambda: _describe_unfinished(api, chart), timeout, log)
    # First, or a server's restart would bring the HelmChart back.
    for host, paths in plan.files.items():
        shells[host].run("\n".join(f"mv -f {quote(path)} {quote(path + _SET_ASIDE)}" for path in paths))
    if chart:
        api.patch(chart, build_nested(_UNMANAGED, "true"))
        if get_nested(api.get(chart), _UNMANAGED) is None:
            raise DeploymentError(f"something removes the unmanaged mark from {chart}, so it was not deleted")
    for addon in plan.addons:
        api.delete(addon)
    if not chart:
        return
    api.delete(chart)
    try:
        # The controller ignores an unmanaged chart, and would never remove its finalizer.
        api.patch(chart, {"metadata": {"finalizers": None}})
    except ApiError as error:
        if error.code != 404:
            raise
    if api.get(_get_job_ref(chart, "delete")) or not storage.read_revisions(api, RELEASE, NAMESPACE)[1]:
        raise DeploymentError("k3s began to uninstall Cilium; run the Cilium deploy now to put it back")


def _get_job_ref(chart: Ref, verb: str) -> Ref:
    return Ref("batch", "Job", chart.namespace, f"helm-{verb}-{chart.name}")


def _describe_unfinished(api: Api, chart: Ref) -> str:
    job = api.get(ref := _get_job_ref(chart, "install"))
    if job and not get_nested(job, "status.succeeded"):
        return f"{ref} to complete"
    newest, deployed = storage.read_revisions(api, RELEASE, NAMESPACE)
    return "" if deployed and newest is deployed else f"{chart} to deploy its release"
