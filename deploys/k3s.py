"""From bare hosts to a k3s cluster that is ready for Cilium: `pyinfra inventory.py deploys/k3s.py`."""

from collections.abc import Collection
from typing import Any

from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import get_shared_job, job_operation, merge_keywords
from pyinfra_cilium.cilium.settings.load import build_cilium_overlay
from pyinfra_cilium.k3s.settings import select_shared_keywords
from pyinfra_cilium.k3s.workflow import K3sWorkflow
from pyinfra_cilium.workarounds import install_process_handlers, is_run_by_pyinfra


@job_operation("k3s")
def k3s(
    *,
    version: str | None = None,
    token: str | None = None,
    fetch_kubeconfig: str | None = None,
    allow: Collection[str] | None = None,
    timeout: float | str | None = None,
    **settings: Any,
) -> Job:
    """Check every host, then install, configure or upgrade k3s on the servers and agents of each cluster.

    + version: k3s's version. Unset, each node keeps its own.
    + token: the cluster's token. Unset, k3s makes one.
    + fetch_kubeconfig: where on the control machine the admin kubeconfig goes
    + allow: the ids of checks to overrule
    + timeout: how many seconds to wait without progress
    + settings: any other k3s setting without its `k3s_` prefix. They beat host data.

    **Example:**

    .. code:: python

        k3s(version="v1.34.3+k3s1", fetch_kubeconfig="kubeconfig", _sudo=True)
    """
    keywords = merge_keywords(
        settings,
        version=version,
        token=token,
        fetch_kubeconfig=fetch_kubeconfig,
        allow=allow,
        timeout=timeout,
    )
    overlay = build_cilium_overlay(select_shared_keywords(keywords))
    return get_shared_job("k3s", keywords, overlay, lambda hosts: K3sWorkflow(hosts, keywords))


def main() -> None:
    """For a file that stands on pyinfra's command line and does nothing else."""
    install_process_handlers()
    k3s()


if is_run_by_pyinfra(__name__):
    main()
