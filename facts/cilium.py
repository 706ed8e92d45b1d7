"""The Cilium CLI on a host, and the release in its cluster."""

from pyinfra_cilium.adapter.facts import HostFact, convert_fact_errors, load_host_settings
from pyinfra_cilium.cilium.clients.cli import CILIUM_CLI, get_binary_path
from pyinfra_cilium.cilium.names import NAMESPACE, RELEASE
from pyinfra_cilium.connection.connect import connect_api
from pyinfra_cilium.core.masking import mask_secrets
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.helm import storage
from pyinfra_cilium.helm.record import remove_release_metadata
from pyinfra_cilium.host.probe import probe_host
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.workarounds import get_fact_arguments, require_gevent_patches


class CiliumCliVersion(HostFact[str | None]):
    """Returns the version of the CLI in `cilium_bin_dir`, such as `0.20.3`, or None. It needs no network."""

    def command(self, bin_dir: str | None = None) -> str:
        with convert_fact_errors(self.host):
            return CILIUM_CLI.build_version_script(
                get_binary_path(load_host_settings(self.host, bin_dir=bin_dir))
            )

    def process(self, output: list[str]) -> str | None:
        return CILIUM_CLI.parse_version("\n".join(output))


class CiliumRelease(HostFact[Json]):
    """Returns the newest Helm revision, with secrets among its values hidden:

    .. code:: python

        {"status": "deployed", "revision": 3, "version": "1.20.6", "values": {...}}

    Without a release the status is `absent`. A cluster that cannot be read fails the host, and gives None.
    """

    def command(
        self, kubeconfig: str | None = None, context: str | None = None, api_route: str | None = None
    ) -> str:
        self._keywords = {"kubeconfig": kubeconfig, "context": context, "api_route": api_route}
        # `process` reads the API, and pyinfra calls it only after a command with output.
        return "echo connected"

    def process(self, output: list[str]) -> Json:
        with convert_fact_errors(self.host):
            require_gevent_patches()
            shell = Shell(self.host, load_host_settings(self.host, **self._keywords), get_fact_arguments())
            newest = storage.read_revisions(connect_api(shell, probe_host(shell)), RELEASE, NAMESPACE).newest
        if not newest:
            return {"status": "absent", "revision": None, "version": None, "values": {}}
        values = mask_secrets(remove_release_metadata(newest.values))
        return {
            "status": newest.status,
            "revision": newest.revision,
            "version": newest.version,
            "values": values,
        }
