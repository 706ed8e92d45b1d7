"""One node: a Debian system with systemd, sshd, sudo and containerd, in namespaces of its own."""

import hashlib
import os
import signal
import subprocess
import uuid
from pathlib import Path

from lab.process import wait_for
from lab.real import images, router, system
from lab.real.router import shell
from lab.tools import cached

_UNSHARE = "unshare --cgroup --ipc --mount --net --pid --uts --fork --kill-child"


class Machine:
    def __init__(self, parent: Path, number: int, public_key: str) -> None:
        self.name = f"node{number}"
        self.address, self.address6 = f"192.0.2.{10 + number}", f"2001:db8::{10 + number}"
        self._folder = parent / self.name
        self._process: subprocess.Popen[bytes] | None = None
        # Each is a branch of the cgroup that we are in ourselves, so our limits hold for the nodes too.
        self._cgroups = [
            Path("/sys/fs/cgroup", controller.removeprefix("name=") or "unified", f".{path}")
            / f"{parent.name}-{self.name}"
            for _, controller, path in (
                row.split(":") for row in Path("/proc/self/cgroup").read_text().split()
            )
        ]
        own = {
            "etc/hostname": self.name,
            "etc/hosts": f"127.0.0.1 localhost\n{self.address} {self.name}\n",
            "etc/machine-id": f"{uuid.uuid4().hex}\n",
            "etc/resolv.conf": f"nameserver {router.ADDRESS}\n",
            "home/ops/.ssh/authorized_keys": public_key,
        }
        for name, text in (system.FILES | own).items():
            path = self._folder / "changes" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755 if text.startswith("#!") else 0o644)

    def install(self) -> None:
        archives = [images.kubernetes_archive(), *images.cilium_archives()]
        stamp = repr([(archive.name, archive.stat().st_mtime) for archive in archives]).encode()
        name = f"real-store-{hashlib.sha256(stamp).hexdigest()[:12]}"
        store = cached(name, lambda folder: self._import(archives, folder))
        # Layers never change, so all nodes share them by hard links. containerd's databases do change.
        shell(f"""
            cd '{self._folder}'; rm -rf containerd; cp -al '{store}' containerd
            cd '{store}'; cp --remove-destination --parents */*.db '{self._folder}/containerd'
        """)
        self.power_on()
        self.run("id ops || useradd --password '*' --shell /bin/bash ops; chown -R ops: /home/ops")
        self.run("systemctl enable kubelet")

    def _import(self, archives: list[Path], store: Path) -> None:
        self.power_on()
        ctr = "ctr --namespace k8s.io images"
        for archive in archives:
            with archive.open("rb") as content:
                command = [*self._enter, *ctr.split(), "import", "-"]
                subprocess.run(command, stdin=content, stdout=subprocess.DEVNULL, check=True)
        for tagged, pinned in images.pinned_names():
            self.run(f"{ctr} tag --force {tagged} {pinned}")
        self.run("systemctl stop containerd")
        self.power_off()
        shell(f"cp -al '{self._folder}/containerd/.' '{store}'")

    def power_on(self) -> None:
        for cgroup in self._cgroups:
            cgroup.mkdir()
            # A new cpuset has no processors and no memory.
            for setting in (*cgroup.glob("cpuset.cpus"), *cgroup.glob("cpuset.mems")):
                setting.write_text((cgroup.parent / setting.name).read_text())
        join = "".join(f"echo $$ >'{cgroup}/cgroup.procs'; " for cgroup in self._cgroups)
        boot = [
            Path(__file__).with_name("boot.sh"),
            self._folder,
            ":".join(map(str, system.layers())),
            self.name,
        ]
        self._process = process = subprocess.Popen(
            ["sh", "-ec", f'{join}exec {_UNSHARE} sh "$@"', "boot", *map(str, boot)], stdin=subprocess.PIPE
        )
        self._pid = int(wait_for(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text))
        shell(f"ip link add {self.name} master {router.BRIDGE} up type veth peer eth0 netns {self._pid}")
        network = f"""
            ip link set lo up; ip link set eth0 address 02:00:00:00:01:{self.address[-2:]} up
            ip address add {self.address}/24 dev eth0; ip route add default via {router.ADDRESS}
            ip address add {self.address6}/64 dev eth0 nodad; ip -6 route add default via {router.ADDRESS6}
            sysctl --quiet net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
        """
        shell(network, inside=("nsenter", "--net", f"--target={self._pid}"))
        assert process.stdin
        with process.stdin:
            process.stdin.write(b"\n")
        wait_for(Path(f"/proc/{self._pid}/root/run/containerd/containerd.sock").exists, 120, 0.1)

    def power_off(self) -> None:
        """As if its plug were pulled."""
        if not self._process:
            return
        if not self.has_halted:
            os.kill(self._pid, signal.SIGKILL)
        self._process.wait()
        self._process = None
        shell(f"ip link delete {self.name} || true")
        for cgroup in self._cgroups:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                Path(folder).rmdir()

    @property
    def is_on(self) -> bool:
        return self._process is not None

    @property
    def has_halted(self) -> bool:
        """A reboot only ends its namespaces. Turning it off and on again brings it back."""
        return self._process is not None and self._process.poll() is not None

    @property
    def _enter(self) -> tuple[str, ...]:
        return (
            "nsenter",
            "--all",
            f"--target={self._pid}",
            "env",
            "-i",
            "PATH=/usr/local/bin:/usr/sbin:/usr/bin",
        )

    def run(self, script: str, stdin: str = "") -> str:
        """As root at the node's console, which needs no network."""
        return shell(
            f"export HOME=/root KUBECONFIG=/etc/kubernetes/admin.conf\n{script}", stdin, inside=self._enter
        )

    def path(self, inside: str) -> Path:
        return Path(f"/proc/{self._pid}/root{inside}")
