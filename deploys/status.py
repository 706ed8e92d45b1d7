"""Print each cluster's health and drift: `pyinfra inventory.py deploys/status.py`."""

from typing import Any

from pyinfra.api import Host
from pyinfra.context import ctx_host

from pyinfra_cilium.adapter.commands import stop_all_hosts_on_failure
from pyinfra_cilium.adapter.inventory import list_unreachable_clusters
from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import (
    get_current_host,
    get_shared_job,
    job_operation,
    merge_keywords,
)
from pyinfra_cilium.adapter.run_state import get_run_state
from pyinfra_cilium.cilium.settings.load import build_cilium_overlay
from pyinfra_cilium.cilium.workflows.status import StatusWorkflow
from pyinfra_cilium.prompts import exit_before_prompt
from pyinfra_cilium.workarounds import install_process_handlers, is_run_by_pyinfra


@job_operation("Cilium status")
def status(
    *,
    version: str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Print a table for each cluster, and fail if one is unhealthy or drifted. It writes nothing.

    + version: the version that should run
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: any other setting without its `cilium_` prefix. They beat host data.

    **Example:**

    .. code:: python

        status(version="1.20.6")
    """
    keywords = merge_keywords(settings, version=version, kubeconfig=kubeconfig, context=context)
    return _get_job(keywords)


def _get_job(keywords: dict[str, Any]) -> Job:
    return get_shared_job("status", keywords, build_cilium_overlay(keywords), StatusWorkflow)


def _report_unreachable_cluster(host: Host) -> None:
    """pyinfra runs no deploy file for `host`, so no call of `status` reaches its cluster."""
    with ctx_host.use(host), stop_all_hosts_on_failure():
        job = _get_job({})
        job.callers.arguments[host] = {}
        job.get_preview()


def main() -> None:
    """For a file that stands on pyinfra's command line and does nothing else."""
    install_process_handlers()
    status()
    state = get_current_host().state
    reported = get_run_state(state).reported
    is_first = not reported
    reported.add(get_current_host())
    if is_first:
        exit_before_prompt(lambda: sum(meta.ops for meta in state.meta.values()) == len(reported))
        for host in list_unreachable_clusters(state):
            _report_unreachable_cluster(host)


if is_run_by_pyinfra(__name__):
    main()
