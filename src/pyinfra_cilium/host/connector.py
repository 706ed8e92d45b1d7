"""The `@kube` connector. pyinfra imports this in every run, so it imports nothing of ours."""

from collections.abc import Iterator
from typing import Any

from pyinfra.api.exceptions import InventoryError
from pyinfra.connectors.local import LocalConnector

_PREFIX = "@kube/"
# The key of a host's data that holds its context.
CONTEXT = "kube_connector_context"


def is_context(host_name: str) -> bool:
    return host_name.startswith(_PREFIX)


class KubeConnector(LocalConnector):
    """`@kube/<context>` stands for a cluster of the local kubeconfig. Its commands run on this machine.

    .. code:: shell

        pyinfra @kube/prod pyinfra_cilium.deploys.status.status -y
    """

    @staticmethod
    def make_names_data(name: str | None = None) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
        if not name:
            raise InventoryError("write @kube/<context>; `kubectl config get-contexts` lists them")
        # A group's `_sudo` is meant for its SSH hosts.
        yield _PREFIX + name, {CONTEXT: name, "_sudo": False}, ["@kube"]
