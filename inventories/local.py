"""No SSH: the cluster that this machine's kubeconfig points at."""

from pathlib import Path

local = (
    ["@local"],
    {
        "cilium_kubeconfig": "~/.kube/config",
        # Needed when the kubeconfig has several contexts.
        # "cilium_context": "staging",
        "cilium_bin_dir": f"{Path.home()}/.local/bin",
        "cilium_extra_values": {"hubble": {"relay": {"enabled": True}}},
    },
)
