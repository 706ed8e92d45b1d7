"""A host: scratch folders, a few stand-in programs, and logs of what ran."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from lab import sandbox as sandboxes
from lab.cluster import Cluster
from lab.sshd import Sshd

_ENTER = """#!/bin/sh
printf '%s\\0' "$SSH_ORIGINAL_COMMAND" >>{folder}/commands.log
echo $PPID $$ >>{folder}/pids.log
cd {folder}/home
exec env -i {command} sh -c "$SSH_ORIGINAL_COMMAND"
"""
_SUDO = """printf '%s\\0' "$*" >>"$LAB_HOST/sudo.log"
while :; do
  case $1 in -u | -g) shift 2 ;; -i) login=1; shift ;; --) shift; break ;; -*) shift ;; *) break ;; esac
done
if [ -e "$LAB_HOST/password" ] && [ "$("${SUDO_ASKPASS:-true}")" != "$(cat "$LAB_HOST/password")" ]; then
  echo "sudo: a password is required" >&2; exit 1
fi
[ -n "${login:-}" ] || exec env "$@"
# With -i, sudo hands a login shell one line, with a backslash before all but letters, digits and _ - $.
line=
for word; do line="$line $(printf %s "$word" | sed -z 's/[^[:alnum:]_$-]/\\\\&/g')"; done
echo "Welcome"; exec sh -c "$line"
"""
# The product tries an API endpoint with --noproxy. The lab lets that reach loopback alone.
_CURL = f"""case $* in
  *--noproxy*//127.* | *--noproxy*//localhost:*) ;;
  *--noproxy*) exit 2 ;;
esac
exec {shutil.which("curl")} "$@"
"""
_SU = """if [ -e "$LAB_HOST/password" ]; then
  read -r typed
  [ "$typed" = "$(cat "$LAB_HOST/password")" ] || { echo "su: Authentication failure" >&2; exit 1; }
fi
while [ "$1" != -c ]; do shift; done
exec sh -c "$2"
"""
_UNAME = """[ $# = 0 ] && set -- -s
out=
for flag in $(printf %s "$*" | sed 's/-a/-snrm/; s/[^a-z]//g; s/./& /g'); do
  case $flag in n) out="$out "{name} ;; r) out="$out "{kernel} ;; m) out="$out "{machine} ;;
    s) out="$out "{system} ;; *) out="$out $({real} -$flag)" ;; esac
done
echo $out
"""


class Host:
    def __init__(
        self,
        name: str,
        folder: Path,
        sshd: Sshd,
        cli: str,
        proxy: str,
        *,
        cluster: Cluster | None,
        kernel: str = "6.8.0",
        machine: str = "x86_64",
        forwarding: bool = True,
        sandbox: bool = False,
    ) -> None:
        self.name, self.folder, self.sandbox = name, folder, sandbox
        self._sshd, self._cli = sshd, cli
        self.home, self.tmp, self.bin, self._shims = (
            folder / part for part in ("home", "tmp", "bin", "shims")
        )
        for part in (self.home, self.tmp, self.bin, self._shims):
            part.mkdir(parents=True)
        self.kubeconfig = folder / "admin.conf"
        if cluster:
            shutil.copy(cluster.kubeconfig, self.kubeconfig)
        system = "/usr/bin:/bin:/usr/sbin:/sbin"
        if sandbox:
            system = f"/usr/local/bin:{system}"
        self.env = {
            "PATH": f"{self._shims}:{self.bin}:{system}",
            "HOME": str(self.home),
            "TMPDIR": str(self.tmp),
            "USER": sshd.user,
            "LANG": "C.UTF-8",
            "HTTPS_PROXY": proxy,
            "LAB_HOST": str(folder),
            "PYTHONPATH": str(Path(__file__).with_name("fence")),
        }
        if sandbox:
            self.set_prefix(
                [*sandboxes.build(folder / "root", folder / "real"), "env", f"LAB_REAL={folder}/real"]
            )
        else:
            self.set_prefix(sandboxes.hiding_clusters())
        sshd.authorize(folder / "key", folder / "enter", forwarding)
        self.shim("sudo", _SUDO)
        self.shim("su", _SU)
        self.shim("curl", _CURL)
        self.set_uname(kernel, machine)

    @property
    def ssh_data(self) -> dict[str, object]:
        return {
            "ssh_hostname": "127.0.0.1",
            "ssh_port": self._sshd.port,
            "ssh_user": self._sshd.user,
            "ssh_key": str(self.folder / "key"),
            "ssh_allow_agent": False,
            "ssh_look_for_keys": False,
            "ssh_config_file": str(self._sshd.client_config),
            "ssh_known_hosts_file": str(self._sshd.known_hosts),
            "ssh_strict_host_key_checking": "yes",
        }

    def set_prefix(self, prefix: list[str]) -> None:
        """Set the command prefix that isolates this host's commands from the machine."""
        self._prefix = prefix
        command = shlex.join([*(f"{name}={value}" for name, value in self.env.items()), *prefix])
        _program(self.folder / "enter", _ENTER.format(folder=shlex.quote(str(self.folder)), command=command))

    def shim(self, name: str, script: str) -> None:
        """A shell script that comes first on this host's PATH."""
        _program(self._shims / name, f"#!/bin/sh\n{script}\n")

    def require_password(self, password: str) -> None:
        """From now on, `sudo` and `su` ask for it."""
        (self.folder / "password").write_text(password)

    def set_uname(self, kernel: str = "6.8.0", machine: str = "x86_64", system: str = "Linux") -> None:
        words = {"name": self.name, "kernel": kernel, "machine": machine, "system": system}
        words["real"] = str(shutil.which("uname"))
        self.shim("uname", _UNAME.format(**{key: shlex.quote(word) for key, word in words.items()}))

    def install_cli(self) -> None:
        if not (self.bin / "cilium").exists():
            _program(self.bin / "cilium", self._cli)

    def before_cli(self, script: str) -> None:
        """Shell that runs at the start of each `cilium` call, with its arguments. It may sleep or exit."""
        (self.folder / "before-cli").write_text(script)

    def path(self, inside: str) -> Path:
        """Where a sandbox keeps a path such as /etc/kubernetes/admin.conf."""
        return self.folder / "root" / inside.lstrip("/")

    def wrap(self, *command: object) -> list[str]:
        """The command line that runs `command` in this host's sandbox, if it has one."""
        return [*self._prefix, *map(str, command)]

    def run(self, *command: object) -> subprocess.CompletedProcess[str]:
        """Runs a program in the host's environment, without SSH."""
        return subprocess.run(
            self.wrap(*command), env=self.env, cwd=self.home, capture_output=True, text=True, timeout=300
        )

    def cilium(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        """The CLI, run by hand against the host's cluster."""
        self.install_cli()
        return self.run(self.bin / "cilium", *arguments, "--kubeconfig", self.kubeconfig)

    def commands(self) -> list[str]:
        return self._log("commands.log", "\0")

    def sudo_calls(self) -> list[str]:
        return self._log("sudo.log", "\0")

    def cli_calls(self) -> list[str]:
        return self._log("cilium.log", "\n")

    def clear_logs(self) -> None:
        for name in ("commands.log", "sudo.log", "cilium.log"):
            (self.folder / name).unlink(missing_ok=True)

    def drop_connections(self) -> None:
        """Cuts each connection that has run a command. As on a real host, the commands go on."""
        for pid in {int(line.split()[0]) for line in self._log("pids.log", "\n")}:
            if self._sshd.started(pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def kill_commands(self) -> None:
        """Ends what SSH started here and is still running."""
        for pid in (int(line.split()[1]) for line in self._log("pids.log", "\n")):
            with contextlib.suppress(OSError):
                # Ids are reused, so make sure that it is still ours.
                if f"LAB_HOST={self.folder}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    os.killpg(pid, signal.SIGKILL)

    def _log(self, name: str, end: str) -> list[str]:
        path = self.folder / name
        return path.read_text().split(end)[:-1] if path.exists() else []


def _program(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)
