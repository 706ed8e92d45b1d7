"""What the command lines of Helm and of the Cilium CLI have in common."""

from shlex import quote
from urllib.parse import urlsplit

from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.kube.kubeconfig import Kubeconfig


def build_client_exports(config: Kubeconfig) -> str:
    """Return the `export` line that precedes a Helm or Cilium CLI command.

    The API server is exempt from the download proxy. Caches go to the temporary directory, except with an
    exec plugin, which inherits these variables: kubelogin keeps its tokens in `KUBECACHEDIR`.
    """
    api_host = quote(urlsplit(config.server).hostname or "")
    caches = "" if config.user.get("exec") else ' XDG_CACHE_HOME="$work/cache" KUBECACHEDIR="$work/cache"'
    return f'export NO_PROXY="${{NO_PROXY:-${{no_proxy:-}}}}",{api_host}{caches}'


def get_values_file_name(run: str) -> str:
    return f"values-{run}.json"


def is_running(shell: Shell, run: str) -> bool:
    """Whether the CLI that `Cli.change` started for `run` is still at work on this host."""
    # Read from a file, so that this script does not find itself.
    script = """\
if [ "$(uname -s)" = Linux ]; then grep -lsF -f "$work/pattern" /proc/[0-9]*/cmdline || true
else ps -A -ww -o command | grep -F -f "$work/pattern" || true; fi"""
    return bool(shell.run(script, files={"pattern": get_values_file_name(run).encode()}))
