"""The settings that a `@kube/<context>` host has without being given them."""

import os
from functools import cache
from pathlib import Path

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.converters import is_unset
from pyinfra_cilium.core.nested_dict import Json, compute_digest
from pyinfra_cilium.host.connector import CONTEXT
from pyinfra_cilium.kube.kubeconfig import list_contexts


def add_context_settings(data: Json) -> Json:
    """Any other host's data stays as it is."""
    if CONTEXT not in data:
        return data
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    # Clusters that ask for different versions of the CLI must not replace each other's.
    version = str(data.get("cilium_cli_version") or data.get("cilium_cli_tag") or "")
    defaults = {}
    if is_unset(data.get("cilium_kubeconfig")):
        defaults["cilium_kubeconfig"] = _find_kubeconfig(data[CONTEXT])
    if is_unset(data.get("cilium_bin_dir")):
        directory_name = compute_digest(version)[:8] if version else "bin"
        defaults["cilium_bin_dir"] = str(cache_home / "pyinfra-cilium" / directory_name)
    # The host's name must never lead to another context.
    return data | defaults | {"cilium_context": data[CONTEXT]}


@cache
def _find_kubeconfig(context: str) -> str:
    """As in kubectl, the first of the files in KUBECONFIG that has the context counts."""
    listed = list(filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))) or ["~/.kube/config"]
    files = [path for path in listed if Path(path).expanduser().is_file()]
    having = [path for path in files if context in list_contexts(yaml_loader.read_file(path), path)]
    # Where none has it, the first one's message says so.
    return [*having, *files, *listed][0]
