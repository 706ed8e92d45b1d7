"""Turn a job into something that is called like a pyinfra operation."""

from collections.abc import Callable, Generator, Mapping
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, cast

from pyinfra.api import FunctionCommand, Host, operation
from pyinfra.api.arguments import pop_global_arguments
from pyinfra.api.arguments_typed import PyinfraOperation
from pyinfra.context import ctx_host

from pyinfra_cilium.adapter.commands import stop_all_hosts_on_failure
from pyinfra_cilium.adapter.inventory import Overlay, build_run_overlay, get_host_data
from pyinfra_cilium.adapter.job import Job, WorkflowFactory
from pyinfra_cilium.adapter.reporter import Reporter
from pyinfra_cilium.adapter.run_state import Call, SharedJob, get_run_state
from pyinfra_cilium.core.findings import DeploymentError, format_truncated_list
from pyinfra_cilium.core.report_file import ClusterReport
from pyinfra_cilium.host.settings import get_cluster_name
from pyinfra_cilium.host.shell import get_current_arguments

A = ParamSpec("A")


def get_current_host() -> Host:
    return cast(Host, ctx_host.get())


def merge_keywords(settings: Mapping[str, Any], **named: Any) -> dict[str, Any]:
    """The keywords of a call: its named parameters that are not None, and the rest."""
    return {name: value for name, value in named.items() if value is not None} | dict(settings)


@operation()
def _run_job(*, get_job: Callable[[], Job]) -> Generator[FunctionCommand, None, None]:
    """pyinfra 3.11 hashes the arguments, and a function by its name, so all hosts share one operation."""
    yield from get_job().generate_commands(get_current_host())


def _create_job(make: Callable[..., Job], args: tuple[Any, ...], keywords: dict[str, Any]) -> Job:
    try:
        signature(make).bind(*args, **keywords)
    except TypeError as error:
        raise DeploymentError(f"{make.__name__}(): {error}; it takes keywords only") from None
    return make(*args, **keywords)


def _wrap_condition(condition: Any, job: Job, host: Host) -> Callable[[], bool]:
    """The user's `_if`.

    pyinfra would skip the host in silence, though the job may be waiting for its turn.
    """
    conditions = condition if isinstance(condition, list) else [condition]
    return lambda: all(holds() for holds in conditions) or job.skip_host(host)


def set_default_name(name: str) -> Callable[[PyinfraOperation[A]], PyinfraOperation[A]]:
    """Give an operation a default `name=`. Without one, pyinfra prints the arguments, secrets too."""

    def decorate(function: PyinfraOperation[A]) -> PyinfraOperation[A]:
        @wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            keywords.setdefault("name", name)
            result = function(*args, **keywords)
            # Under -y pyinfra finds this out only when asked, and --json would list no host as changing.
            if not get_current_host().state.is_executing:
                _ = result.will_change
            return result

        return cast(PyinfraOperation[A], call)

    return decorate


def job_operation(name: str, *, inner: bool = False) -> Callable[[Callable[A, Job]], PyinfraOperation[A]]:
    """`inner` gives the operation an `_inner`.

    A deploy has none, since it must hear from all hosts before it runs.
    """

    def decorate(make: Callable[A, Job]) -> PyinfraOperation[A]:
        @wraps(make)
        def call(*args: Any, **keywords: Any) -> Any:
            host, own = get_current_host(), dict(keywords)
            arguments, global_keys = pop_global_arguments(host.state, host, own)
            with stop_all_hosts_on_failure():
                job = _create_job(make, args, own)
                job.callers.arguments[host], job.operation_name = arguments, name
                job.get_preview()
            passed_on: dict[str, Any] = {key: keywords[key] for key in global_keys}
            # A job runs once for each cluster anyway, and pyinfra's choice of a host may not reach the
            # cluster.
            passed_on["_run_once"] = False
            if job.workflow.options.is_sequential:
                # pyinfra fills its batches in no fixed order, and starts none before the last has ended.
                passed_on |= {"_parallel": 0, "_serial": False}
            if arguments["_if"]:
                passed_on["_if"] = _wrap_condition(arguments["_if"], job, host)
            result = set_default_name(name)(_run_job)(get_job=lambda: job, **passed_on)
            if not job.asks_first or result.will_change:
                get_run_state(host.state).changing[name] += 1
            return result

        def commands(*args: Any, **keywords: Any) -> Generator[FunctionCommand, None, None]:
            host = get_current_host()
            with stop_all_hosts_on_failure():
                job = _create_job(make, args, keywords)
            job.callers.arguments[host], job.operation_name = get_current_arguments(host), name
            yield from job.generate_commands(host)

        if inner:
            vars(call)["_inner"] = commands
        return cast(PyinfraOperation[A], call)

    return decorate


def _list_reporting_clusters(host: Host) -> list[str]:
    """The clusters of this run whose hosts name the same report."""
    if not (report := host.data.get("cilium_report")):
        return []
    included = (other for other in host.inventory if host.state.is_host_in_limit(other))
    return [
        get_cluster_name(other.data.dict()) for other in included if other.data.get("cilium_report") == report
    ]


def get_shared_job(
    deploy: str, keywords: dict[str, Any], overlay: Overlay, create_workflow: WorkflowFactory
) -> Job:
    """The job that all hosts of the current host's cluster share for this call."""
    host = get_current_host()
    shared = get_run_state(host.state)
    naming = {key: keywords[key] for key in keywords.keys() & {"cluster", "cilium_cluster"}}
    cluster = get_cluster_name(get_host_data(host, build_run_overlay(naming)))
    shared.calls[deploy, cluster, host] += 1
    call = Call(deploy, cluster, shared.calls[deploy, cluster, host])
    if call not in shared.jobs:
        made = Job(host, overlay, create_workflow)
        made.reporter = Reporter(
            host.state, made.workflow.settings, ClusterReport(*call), _list_reporting_clusters(host)
        )
        shared.jobs[call] = SharedJob(made, host, keywords)
    job, first_caller, theirs = shared.jobs[call]
    if differing := [key for key in keywords.keys() | theirs.keys() if keywords.get(key) != theirs.get(key)]:
        raise DeploymentError(
            f"{first_caller} and {host} are one cluster, but call {deploy}() with different "
            f"{format_truncated_list(sorted(differing))}; put what differs from host to host into host data"
        )
    return cast(Job, job)
