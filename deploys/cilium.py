"""Install, upgrade and configure Cilium: `pyinfra inventory.py deploys/cilium.py`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import get_shared_job, job_operation, merge_keywords
from pyinfra_cilium.cilium.settings.load import build_cilium_overlay
from pyinfra_cilium.cilium.workflows.deploy import DeployWorkflow
from pyinfra_cilium.workarounds import install_process_handlers, is_run_by_pyinfra


@job_operation("Cilium")
def cilium(
    *,
    version: str | None = None,
    chart: str | None = None,
    profile: str | None = None,
    values_files: Sequence[str] | None = None,
    extra_values: Mapping[str, Any] | None = None,
    allow: Collection[str] | None = None,
    timeout: float | str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Check every host, and bring each cluster's Cilium and its objects to what the inventory says.

    + version: Cilium's version. Unset, the running one stays.
    + chart: a chart file or folder on the control machine, or a repository's URL
    + profile: `kubespray` or `k3s-ansible`, for that role's defaults
    + values_files: Helm values files on the control machine
    + extra_values: Helm values, which beat the files
    + allow: the ids of checks to overrule
    + timeout: how many seconds to wait without progress
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: any other setting without its `cilium_` prefix. They beat host data.

    **Example:**

    .. code:: python

        cilium(version="1.20.6", kube_proxy_replacement=True, _sudo=True)
    """
    keywords = merge_keywords(
        settings,
        version=version,
        chart=chart,
        profile=profile,
        values_files=values_files,
        extra_values=extra_values,
        allow=allow,
        timeout=timeout,
        kubeconfig=kubeconfig,
        context=context,
    )
    return get_shared_job("cilium", keywords, build_cilium_overlay(keywords), DeployWorkflow)


def main() -> None:
    """For a file that stands on pyinfra's command line and does nothing else."""
    install_process_handlers()
    cilium()


if is_run_by_pyinfra(__name__):
    main()
