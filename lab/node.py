"""A node to clean up: a network namespace of its own, with scratch folders for /etc/cni, /sys/fs and /run."""

import functools
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Self

from lab import sandbox
from lab.hosts import Host
from lab.process import LabError
from lab.tools import tool

_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


@functools.cache
def available() -> bool:
    if not sandbox.available() or not all(shutil.which(name, path=_PATH) for name in ("ip", "nsenter")):
        return False
    command = ["unshare", "-rn", "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    return subprocess.run(command, env={"PATH": _PATH}, capture_output=True).returncode == 0


def _over_ssh(host: Host, command: list[str]) -> list[str]:
    options = "-F {ssh_config_file} -i {ssh_key} -p {ssh_port} -l {ssh_user} -oIdentitiesOnly=yes"
    words = (
        f"{options} -oBatchMode=yes -oUserKnownHostsFile={{ssh_known_hosts_file}} {{ssh_hostname}}".split()
    )
    return [str(tool("ssh")), *(word.format(**host.ssh_data) for word in words), shlex.join(command)]


class Node:
    """The namespaces last as long as the process that holds them, which ends with its standard input."""

    def __init__(self, folder: Path, host: Host | None = None) -> None:
        """With `host`, each command that SSH brings it runs in here, or not at all."""
        self.cni, self.bpf, self.shims = folder / "root/etc/cni/net.d", folder / "fs/bpf", folder / "shims"
        for made in (self.bpf, self.shims, folder / "run"):
            made.mkdir(parents=True)
        prefix = sandbox.build(folder / "root", folder / "real")
        self.cni.mkdir()
        mounts = 'mount --bind "$0/fs" /sys/fs; mount --bind "$0/run" /run'
        hold = f"{mounts}; ip link set lo up; echo $$; read _"
        command = [*prefix, "unshare", "-n", "sh", "-ec", hold, str(folder)]
        if host:
            # The host's own prefix gives each command a new user namespace, from which nsenter cannot
            # enter the holder's. The node's sandbox hides the same directories.
            host.set_prefix([])
        # sshd may have a user namespace of its own, and its commands can enter only those made below it.
        self._holder = subprocess.Popen(
            _over_ssh(host, command) if host else command,
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout or not (pid := self._holder.stdout.readline()):
            raise LabError("the node's namespaces could not be made")
        self._enter = [
            "nsenter",
            f"--target={int(pid)}",
            "-U",
            "-m",
            "-n",
            "--preserve-credentials",
            "/bin/sh",
        ]
        if host:
            inside = '[ -z "$LAB_NODE" ] || exec /bin/sh "$@"'
            host.shim("sh", f'{inside}\nexport LAB_NODE=yes; exec {shlex.join(self._enter)} "$@"')

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._holder.communicate()

    def shim(self, name: str, script: str) -> None:
        """A program that comes first for `run`."""
        (self.shims / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.shims / name).chmod(0o755)

    def run(self, script: str) -> subprocess.CompletedProcess[str]:
        environment = {"PATH": f"{self.shims}:{_PATH}"}
        return subprocess.run([*self._enter, "-ec", script], env=environment, capture_output=True, text=True)

    def sh(self, script: str) -> str:
        done = self.run(script)
        if done.returncode:
            raise LabError(done.stderr)
        return done.stdout
