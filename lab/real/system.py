"""The files of a node: Debian, Kubernetes' programs, and the settings that let it share a kernel."""

import shutil
import subprocess
from pathlib import Path

from lab.tools import cached, from_conda

KUBERNETES = "1.34.3"
# No such registry exists. Each node has all of its images beforehand.
REPOSITORY = "lab.test"
PAUSE = f"{REPOSITORY}/pause:3.10.1"
_DEBIAN = """busybox ca-certificates conntrack containerd containernetworking-plugins curl dbus ethtool
iproute2 iptables kmod mount nftables openssh-server procps runc sudo systemd systemd-sysv"""
_CONDA = [f"kubernetes-server {KUBERNETES}.*", "kubernetes-client", "etcd", "coredns"]
# All that a node's images are made of.
PACKAGES = _DEBIAN, _CONDA
# Each of these would change the kernel, the clock or the disks of the machine itself.
_MASKED = """console-getty.service dev-hugepages.mount kmod-static-nodes.service
proc-sys-fs-binfmt_misc.automount sys-fs-fuse-connections.mount sys-kernel-config.mount sys-kernel-debug.mount
sys-kernel-tracing.mount systemd-binfmt.service systemd-modules-load.service systemd-pstore.service
systemd-random-seed.service systemd-remount-fs.service systemd-sysctl.service systemd-timesyncd.service
timers.target"""
_SERVICE = """[Unit]
StartLimitIntervalSec=0
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart={}
Restart=always
RestartSec=1
[Install]
WantedBy=multi-user.target
"""
FILES = {
    "etc/systemd/system/kubelet.service": _SERVICE.format(
        "/usr/bin/kubelet --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubernetes/kubelet.conf "
        "--bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS"
    ),
    # conda-forge's etcd is too old for the static pod that kubeadm writes.
    "etc/systemd/system/etcd.service": _SERVICE.format("/usr/bin/etcd --data-dir /var/lib/etcd"),
    "etc/containerd/config.toml": f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{PAUSE}"
  disable_apparmor = true
  disable_hugetlb_controller = true
  restrict_oom_score_adj = true
  cni.bin_dir = "/opt/cni/bin"
  containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
  containerd.runtimes.runc.options.BinaryName = "/usr/local/sbin/runc"
""",
    "usr/local/sbin/runc": """#!/bin/sh
# The machine may be a container without CAP_SYS_RESOURCE, and runc fails on what it cannot grant.
for word; do
  case $flag in --bundle) spec=$word/config.json ;; --process) spec=$word ;; esac
  flag=$word
done
[ -z "$spec" ] || sed -Ei 's/,"CAP_SYS_RESOURCE"|"CAP_SYS_RESOURCE",//g' "$spec"
exec /usr/sbin/runc "$@"
""",
    "etc/sudoers.d/ops": "ops ALL=(ALL) NOPASSWD: ALL\n",
}


def program(name: str) -> Path:
    return (from_conda("real-tools", _CONDA) / name).resolve()


def debian() -> Path:
    options = ["--quiet", "--variant=minbase", f"--include={','.join(_DEBIAN.split())}", "bookworm"]
    return cached(
        "real-debian", lambda folder: subprocess.run(["mmdebstrap", *options, folder], check=True), options
    )


def _add_programs(folder: Path) -> None:
    (folder / "usr/bin").mkdir(parents=True)
    for name in ("etcd", "kubeadm", "kubectl", "kubelet"):
        shutil.copy(program(name), folder / "usr/bin" / name)
    units = folder / "etc/systemd/system"
    units.mkdir(parents=True)
    for unit in _MASKED.split():
        (units / unit).symlink_to("/dev/null")


def layers() -> list[Path]:
    """The folders that all nodes share, the topmost first."""
    return [cached("real-programs", _add_programs, (_CONDA, _MASKED)), debian()]
