"""What is known of a machine, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostState:
    """An inventory host that is, or will be, a node."""

    name: str
    hostname: str = ""
    machine_id: str = ""
    kernel: str = ""
    # As `uname -m` prints it.
    machine: str = ""
    # As `uname -s` prints it.
    system: str = "Linux"
    # Global addresses with their prefix length, such as 192.0.2.7/24, without Cilium's own links.
    networks: tuple[str, ...] = ()
    # The link of the default route.
    interface: str = ""
    # The names and alternative names of all links but those of pods. Empty where the host does not tell.
    interfaces: tuple[str, ...] = ()
    # False if the kernel has no IPv6, or was started with ipv6.disable=1.
    has_ipv6: bool = True
    # net.ipv4.ip_unprivileged_port_start: a listener on a lower port needs NET_BIND_SERVICE.
    unprivileged_port_start: int = 1024
    # Which of `probe.MODULES` are loaded, built in or installed. None where the host does not tell.
    modules: frozenset[str] | None = None
    # Whether the kernel has BTF type information. None where the host does not tell.
    has_btf: bool | None = None
    # The owner of /opt/cni/bin. None where it does not exist.
    cni_bin_uid: int | None = None
    # k3s was started with flannel on, so its containerd looks for CNI files in a folder of k3s's own.
    runs_k3s_flannel: bool = False


@dataclass(frozen=True)
class PlannedCluster:
    """A cluster that an earlier operation will make, as far as that operation can tell."""

    kubernetes: str
    server_options: dict[str, str]
    hosts: list[HostState]
