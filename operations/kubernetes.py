"""Objects and workloads of any kind, through the host's kubeconfig."""

from collections.abc import Collection, Sequence
from typing import Any

from pyinfra_cilium.adapter.inventory import build_run_overlay
from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import get_current_host, job_operation, merge_keywords
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.workflows.resources import ResourcesWorkflow
from pyinfra_cilium.workflows.wait import create_wait_workflow


@job_operation("Kubernetes objects", inner=True)
def resources(
    *,
    manifests: Sequence[Json | str],
    owner: str | None = None,
    allow: Collection[str] | None = None,
    timeout: float | str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Validate all objects on the server, then apply those that differ.

    + manifests: dicts, YAML files on the control machine, or `.j2` templates
    + owner: a name for this set. An object that leaves it is deleted. Without one, nothing is deleted.
    + allow: the ids of checks to overrule
    + timeout: how many seconds to wait without progress
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: `api_route` or `cluster`. They beat host data.

    **Example:**

    .. code:: python

        kubernetes.resources(manifests=["policies/default-deny.yaml"], owner="policies")
    """
    host = get_current_host()
    overlay = build_run_overlay(
        merge_keywords(settings, allow=allow, timeout=timeout, kubeconfig=kubeconfig, context=context)
    )
    return Job(host, overlay, lambda hosts: ResourcesWorkflow(hosts, hosts[host.name], manifests, owner))


@job_operation("Kubernetes workloads are ready", inner=True)
def wait(
    *,
    workloads: Sequence[str],
    namespace: str = "kube-system",
    timeout: float | str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Wait until workloads run their newest template. A crash loop fails at once.

    + workloads: such as `Deployment/coredns`. DaemonSets and StatefulSets work too.
    + namespace: where they are
    + timeout: how many seconds to wait without progress
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: `api_route` or `cluster`. They beat host data.

    **Example:**

    .. code:: python

        kubernetes.wait(workloads=["Deployment/coredns"], timeout=120)
    """
    overlay = build_run_overlay(
        merge_keywords(settings, timeout=timeout, kubeconfig=kubeconfig, context=context)
    )
    return Job(get_current_host(), overlay, lambda hosts: create_wait_workflow(hosts, workloads, namespace))
