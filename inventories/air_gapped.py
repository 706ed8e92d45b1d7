"""Hosts without internet. The CLI and the charts are on the control machine: docs/air-gap.md."""

nodes = (
    ["cp1.example.com", "worker1.example.com"],
    {
        "ssh_user": "ubuntu",
        "_sudo": True,
        "cilium_cli_archive": "files/cilium-linux-amd64.tar.gz",
        # cilium-<version>.tgz, for the target and for each minor on the way to it.
        "cilium_chart": "files/charts",
        "cilium_registry": "registry.example.com/mirror",
        # Prints the images that the mirror must hold.
        "cilium_list_images": True,
    },
)
