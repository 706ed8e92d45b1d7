"""What this package's facts share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pyinfra.api import FactBase, Host, State
from pyinfra.api.exceptions import FactProcessError

from pyinfra_cilium.adapter.inventory import build_run_overlay, get_host_data
from pyinfra_cilium.core.findings import DeploymentError, raise_for_findings
from pyinfra_cilium.core.masking import format_error
from pyinfra_cilium.host.settings import HostSettings, load_host_data
from pyinfra_cilium.host.shell import get_current_arguments
from pyinfra_cilium.workarounds import while_working

T = TypeVar("T")


@contextmanager
def convert_fact_errors(host: Host) -> Iterator[None]:
    """Turn a `DeploymentError` into pyinfra's error for a fact, which fails `host`."""
    try:
        with while_working(host.state, [host]):
            yield
    except DeploymentError as error:
        # `pyinfra ... fact` would exit 0 otherwise.
        if not get_current_arguments(host).get("_ignore_errors"):
            host.state.failed_hosts.add(host)
        raise FactProcessError(format_error(error)) from None


def load_host_settings(host: Host, **keywords: Any) -> HostSettings:
    settings, findings = load_host_data(get_host_data(host, build_run_overlay(keywords)))
    raise_for_findings(findings)
    return settings


class HostFact(FactBase[T]):
    """A fact that reads its host's data."""

    host: Host

    def check_preconditions(self, state: State, host: Host, *_: Any, **__: Any) -> None:
        # The only method to which pyinfra passes the host. From 3.11 it passes the fact's arguments too.
        self.host = host
