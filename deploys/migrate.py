"""Move a running cluster from flannel or Calico to Cilium: `pyinfra inventory.py deploys/migrate.py`."""

from collections.abc import Collection
from typing import Any

from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import get_shared_job, job_operation, merge_keywords
from pyinfra_cilium.cilium.settings.load import build_cilium_overlay
from pyinfra_cilium.cilium.workflows.migrate import MigrateWorkflow
from pyinfra_cilium.workarounds import install_process_handlers, is_run_by_pyinfra


@job_operation("Migrate to Cilium")
def migrate(
    *,
    allow: Collection[str] | None = None,
    timeout: float | str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Install Cilium beside the old CNI, move the nodes one by one, and remove the old CNI.

    + allow: the ids of checks to overrule. It must hold `"migrate"`.
    + timeout: how many seconds to wait without progress
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: any other setting without its `cilium_` prefix. They beat host data.

    **Example:**

    .. code:: python

        migrate(allow=["migrate"], _sudo=True)
    """
    keywords = merge_keywords(settings, allow=allow, timeout=timeout, kubeconfig=kubeconfig, context=context)
    return get_shared_job("migrate", keywords, build_cilium_overlay(keywords), MigrateWorkflow)


def main() -> None:
    """For a file that stands on pyinfra's command line and does nothing else."""
    install_process_handlers()
    migrate()


if is_run_by_pyinfra(__name__):
    main()
