"""The commands that an operation yields, and how a `DeploymentError` reaches the user in each of pyinfra's
passes.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyinfra.api import FunctionCommand, Host

from pyinfra_cilium.adapter.run_state import get_run_state
from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.masking import format_error
from pyinfra_cilium.host.shell import get_current_arguments, log_message
from pyinfra_cilium.workarounds import end_run, function_command, prepare_error


@contextmanager
def stop_all_hosts_on_failure() -> Iterator[None]:
    """While pyinfra prepares, a failure stops the run before any operation."""
    try:
        yield
    except DeploymentError as error:
        raise prepare_error(format_error(error)) from None


def log_once(host: Host, message: str) -> None:
    """For a generator, which runs in both passes."""
    logged = get_run_state(host.state).logged
    if (host, message) not in logged:
        logged.add((host, message))
        log_message(host, message)


def build_command(call: Callable[[], object], *, ends_run: bool = True) -> FunctionCommand:
    """Run `call` at execution. A failure is printed plainly.

    With `ends_run` it stops all hosts, unless errors are ignored. Otherwise it fails this host, as any
    command does.
    """

    def run(host: Host) -> bool:
        try:
            call()
        except DeploymentError as error:
            log_message(host, format_error(error).replace("\n", "\n    "), logging.ERROR)
            if ends_run and not get_current_arguments(host).get("_ignore_errors"):
                end_run(host)
            return False
        return True

    return function_command(run)


def build_failing_command(error: DeploymentError, *, ends_run: bool = True) -> FunctionCommand:
    def fail() -> None:
        raise error

    return build_command(fail, ends_run=ends_run)


def report_failure(host: Host, error: DeploymentError) -> Iterator[FunctionCommand]:
    """For a failure inside a generator, which runs in both passes."""
    if not host.state.is_executing:
        raise prepare_error(format_error(error)) from None
    yield build_failing_command(error)


def build_noop_change() -> FunctionCommand:
    """pyinfra counts a host as changed if its operation yields any command."""
    return build_command(lambda: None)
