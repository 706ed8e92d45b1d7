"""Remove Cilium from a cluster and its nodes: `pyinfra inventory.py deploys/uninstall.py`."""

from typing import Any

from pyinfra_cilium.operations._job import job_operation, one_per_cluster
from pyinfra_cilium.runs.job import Job
from pyinfra_cilium.runs.uninstall import UninstallJob


@job_operation("Uninstall Cilium")
def uninstall(**settings: Any) -> Job[Any]:
    """Remove the release, our objects, and each node's links, rules and CNI file.

    + settings: any setting without its `cilium_` prefix. `allow` must hold `"uninstall"`.

    **Example:**

    .. code:: python

        uninstall(allow=["uninstall"], _sudo=True)
    """
    return one_per_cluster(lambda host: UninstallJob(host, settings), "uninstall", settings)


if __name__ == "builtins":
    uninstall()
