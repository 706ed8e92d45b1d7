"""Install, upgrade or remove Istio beside Cilium: `pyinfra inventory.py deploys/istio.py`."""

from collections.abc import Collection, Mapping
from typing import Any

from pyinfra_cilium.adapter.inventory import build_run_overlay
from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import get_shared_job, job_operation, merge_keywords
from pyinfra_cilium.istio.settings import COMMON
from pyinfra_cilium.istio.workflow import IstioWorkflow
from pyinfra_cilium.workarounds import install_process_handlers, is_run_by_pyinfra


@job_operation("Istio")
def istio(
    *,
    version: str | None = None,
    profile: str | None = None,
    gateway: bool | None = None,
    values: Mapping[str, Any] | None = None,
    present: bool | None = None,
    allow: Collection[str] | None = None,
    timeout: float | str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Check Cilium's settings, and bring each cluster's Istio to what the inventory says.

    + version: Istio's version. Unset, the running one stays.
    + profile: `default` for sidecars, or `ambient`
    + gateway: whether there is an ingress gateway
    + values: Helm values under `base`, `istiod`, `cni`, `ztunnel`, `gateway` and `global`
    + present: False removes Istio
    + allow: the ids of checks to overrule
    + timeout: how many seconds to wait without progress
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: any other setting without its `istio_` prefix, and `cluster`, `api_route` and `bin_dir`.
      They beat host data.

    **Example:**

    .. code:: python

        istio(version="1.32.2", profile="ambient", _sudo=True)
    """
    keywords = merge_keywords(
        settings,
        version=version,
        profile=profile,
        gateway=gateway,
        values=values,
        present=present,
        allow=allow,
        timeout=timeout,
        kubeconfig=kubeconfig,
        context=context,
    )
    overlay = build_run_overlay({name: value for name, value in keywords.items() if name in COMMON})
    return get_shared_job("istio", keywords, overlay, lambda hosts: IstioWorkflow(hosts, keywords))


def main() -> None:
    """For a file that stands on pyinfra's command line and does nothing else."""
    install_process_handlers()
    istio()


if is_run_by_pyinfra(__name__):
    main()
