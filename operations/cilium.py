"""Cilium's CLI, release and readiness, each on its own. `deploys.cilium` does all of them and the objects."""

from collections.abc import Collection, Generator, Mapping, Sequence
from functools import partial
from typing import Any

from pyinfra.api import FunctionCommand, operation
from pyinfra.facts.server import Arch, Kernel

from pyinfra_cilium.adapter.commands import build_command, log_once, report_failure
from pyinfra_cilium.adapter.inventory import build_run_overlay, get_host_data
from pyinfra_cilium.adapter.job import Job
from pyinfra_cilium.adapter.operations import (
    get_current_host,
    job_operation,
    merge_keywords,
    set_default_name,
)
from pyinfra_cilium.cilium.clients.cli import describe_binary_change, install_cli
from pyinfra_cilium.cilium.settings.cli import load_cli_settings
from pyinfra_cilium.cilium.settings.load import build_cilium_overlay
from pyinfra_cilium.cilium.workflows.deploy import DeployWorkflow
from pyinfra_cilium.cilium.workflows.ready import create_ready_workflow
from pyinfra_cilium.core.diff import format_table
from pyinfra_cilium.core.findings import DeploymentError, raise_for_findings
from pyinfra_cilium.facts.cilium import CiliumCliVersion
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.host.state import HostState


@set_default_name("Cilium CLI")
@operation()
def cli(
    *,
    version: str | None = None,
    url: str | None = None,
    sha256: str | None = None,
    archive: str | None = None,
    bin_dir: str | None = None,
) -> Generator[FunctionCommand, None, None]:
    """Install the Cilium CLI, verified, unless the host has this version. Host data gives what is left out.

    + version: the CLI's version
    + url: the base of `<version>/<asset>`
    + sha256: the archive's digest
    + archive: the archive on the control machine, in place of a download
    + bin_dir: where the binary goes

    **Example:**

    .. code:: python

        cilium.cli(version="0.20.3", _sudo=True)
    """
    host = get_current_host()
    keywords = merge_keywords(
        {}, cli_version=version, cli_url=url, cli_sha256=sha256, cli_archive=archive, bin_dir=bin_dir
    )
    try:
        settings, findings = load_cli_settings(get_host_data(host, build_cilium_overlay(keywords)))
        raise_for_findings(findings)
        shell = Shell(host, settings)
        with shell.translate_errors():
            installed = host.get_fact(CiliumCliVersion, bin_dir=settings.bin_dir)
        if installed == settings.cli_version:
            log_once(host, f"Cilium CLI {installed}: no change")
            return
        machine = HostState(host.name, machine=host.get_fact(Arch), system=host.get_fact(Kernel))
        log_once(
            host,
            "\n    ".join(
                format_table([describe_binary_change(machine, settings, installed)], detailed=False)
            ),
        )
    except DeploymentError as error:
        yield from report_failure(host, error)
        return
    yield build_command(lambda: install_cli(shell, settings, machine), ends_run=False)


@job_operation("Cilium release", inner=True)
def release(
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
    """Install or upgrade the Helm release, or do nothing, by version and values; then wait for its pods.

    It has the deploy's checks, upgrade path and rollback, and leaves BGP and other objects alone.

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

        cilium.release(version="1.20.6", extra_values={"hubble": {"relay": {"enabled": True}}})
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
    return Job(
        get_current_host(),
        build_cilium_overlay(keywords),
        partial(DeployWorkflow, execution_key=repr(keywords)),
    )


@job_operation("Cilium is ready", inner=True)
def ready(
    *,
    timeout: float | str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    **settings: Any,
) -> Job:
    """Wait until every workload of the release runs its newest template.

    + timeout: how many seconds to wait without progress
    + kubeconfig: an admin kubeconfig on the host. Unset, the usual places are searched.
    + context: needed when the kubeconfig has several
    + settings: `api_route` or `cluster`. They beat host data.

    **Example:**

    .. code:: python

        cilium.ready(timeout=120)
    """
    keywords = merge_keywords(settings, timeout=timeout, kubeconfig=kubeconfig, context=context)
    return Job(get_current_host(), build_run_overlay(keywords), create_ready_workflow)
