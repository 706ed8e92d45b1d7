"""One real sshd for all hosts. A host is a key, whose forced command enters that host's folders."""

import getpass
import os
import socket
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from lab import sandbox
from lab.process import Child, reserve_port
from lab.tools import tool


def new_key(path: Path) -> str:
    """Writes the private key, and returns the public one."""
    key = ed25519.Ed25519PrivateKey.generate()
    path.touch(0o600)
    path.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
    )
    return (
        key.public_key()
        .public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        .decode()
    )


class Sshd:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.port, self.user = reserve_port(), getpass.getuser()
        self.known_hosts, self.client_config = folder / "known_hosts", folder / "ssh_config"
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {new_key(folder / 'host_key')}\n")
        self.client_config.touch()
        self._authorized = folder / "authorized_keys"
        self.forget_hosts()
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": f'"{folder}/host_key"',
            "AuthorizedKeysFile": f'"{self._authorized}"',
            "AuthenticationMethods": "publickey",
            "PidFile": "none",
            "StrictModes": "no",
            "PermitUserRC": "no",
            "SetEnv": f'"HOME={folder}"',  # so that the login shell reads none of the user's files
            "MaxStartups": "200",
            "PerSourcePenalties": "no",
            "Subsystem": f"sftp {tool('sshd').parent.parent}/libexec/sftp-server",
        }
        config = folder / "sshd_config"
        config.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        command: list[object] = [tool("sshd"), "-D", "-e", "-f", config]
        if os.geteuid() == 0 and sandbox.available():
            # As root, sshd needs an account and a folder of its own on the machine: make it a plain user.
            self.user = "lab"
            (folder / "passwd").write_text(
                f"root:x:0:0::{folder}:/bin/sh\nlab:x:1000:1000::{folder}:/bin/sh\n"
            )
            script = 'mount --bind "$0" /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'
            command = ["unshare", "-rm", "sh", "-c", script, folder / "passwd", *command]
        self._child = Child(command, folder / "sshd.log")
        self._child.wait_until(self._listening)

    def authorize(self, key: Path, enter: Path, forwarding: bool) -> None:
        options = f"command=\"exec '{enter}'\"" + ("" if forwarding else ",no-port-forwarding")
        with self._authorized.open("a") as keys:
            keys.write(f"{options} {new_key(key)}\n")

    def forget_hosts(self) -> None:
        self._authorized.write_text("")

    def started(self, pid: int) -> bool:
        """Whether that process descends from this sshd."""
        while pid > 1 and pid != self._child.process.pid:
            try:
                pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            except OSError:
                return False
        return pid > 1

    def stop(self) -> None:
        self._child.stop()

    def _listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
