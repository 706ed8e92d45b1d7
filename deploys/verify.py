"""Probe each cluster's traffic: `pyinfra inventory.py deploys/verify.py -y`."""

from collections.abc import Sequence
from typing import Any

from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import get_shared_job, job_operation, merge_keywords
from pyinfra_cilium.cilium.settings.load import build_cilium_overlay
from pyinfra_cilium.cilium.workflows.verify import VerifyWorkflow
from pyinfra_cilium.workarounds import install_process_handlers, is_run_by_pyinfra


@job_operation("Cilium traffic")
def verify(
    *,
    verify_urls: Sequence[str] | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Start probe pods on every node, print a table of paths by node, and fail if one is broken.

    + verify_urls: URLs that must answer the control machine
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: any other setting without its `cilium_` prefix. They beat host data.

    **Example:**

    .. code:: python

        verify(verify_urls=["https://shop.example.com/healthz"])
    """
    keywords = merge_keywords(settings, verify_urls=verify_urls, kubeconfig=kubeconfig, context=context)
    return get_shared_job("verify", keywords, build_cilium_overlay(keywords), VerifyWorkflow)


def main() -> None:
    """For a file that stands on pyinfra's command line and does nothing else."""
    install_process_handlers()
    verify()


if is_run_by_pyinfra(__name__):
    main()
