"""Reach a host's cluster with that host's credentials."""

from pyinfra_cilium.connection.authentication import build_credential_cache
from pyinfra_cilium.core.findings import DeploymentError, PreflightError, build_invalid
from pyinfra_cilium.host.probe import Probe
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.kube import kubeconfig, tunnel
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.transport import Transport

# A relay is an SSH session, of which sshd allows ten. Watches and commands need theirs too.
_CONNECTIONS = {"ssh": 12, "direct": 12, "relay": 2}


def connect_api(shell: Shell, found: Probe) -> Api:
    if not found.kubeconfig:
        raise DeploymentError(found.why_no_kubeconfig)
    config = kubeconfig.parse_kubeconfig(found.content, found.kubeconfig, shell.settings.context)
    route = shell.settings.api_route or ("ssh" if shell.transport else "direct")
    if route != "direct" and not shell.transport:
        raise PreflightError(
            build_invalid("api-route", f'{shell.name} has no SSH connection; set cilium_api_route="direct"')
        )
    dial = (
        tunnel.build_dialer(lambda: shell.transport, route) if shell.transport and route != "direct" else None
    )
    return Api(config, Transport(config, build_credential_cache(shell, config), dial, _CONNECTIONS[route]))
