"""Private system folders for a host, in a mount namespace. Nothing is created on the real machine."""

import functools
import shlex
import shutil
import subprocess
from pathlib import Path

from lab.process import LabError

# Where the product looks for a kubeconfig, and for signs of a cluster.
_OF_A_CLUSTER = ("/etc/kubernetes", "/etc/rancher", "/var/lib/rancher", "/var/lib/k0s")
# The product also reads the owner of /opt/cni/bin.
_HIDDEN = (*_OF_A_CLUSTER, "/etc/cni", "/opt/cni")
PRIVATE = [Path(folder) for folder in (*_HIDDEN, "/etc/systemd/system", "/usr/local/bin")]
# A missing folder cannot be mounted on, so its parent is replaced by one that links to the real entries.
REPLACED = [Path(folder) for folder in ("/etc", "/opt", "/var/lib", "/usr/local/bin")]


@functools.cache
def available() -> bool:
    command = ["unshare", "-rm", "mount", "--rbind", "/", "/mnt"]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


def build(root: Path, real: Path) -> list[str]:
    """Fills `root`, and returns the prefix that runs a command inside, where `real` shows the machine."""

    def fill(folder: Path) -> None:
        (root / folder.relative_to("/")).mkdir(parents=True)
        if folder in PRIVATE:
            return
        ours = {folder / p.relative_to(folder).parts[0] for p in PRIVATE if p.is_relative_to(folder)}
        for entry in ours:
            fill(entry)
        for entry in set(folder.glob("*")) - ours:
            (root / entry.relative_to("/")).symlink_to(real / entry.relative_to("/"))

    real.mkdir()
    steps = [["mount", "--rbind", "-o", "ro", "/", str(real)]]
    for folder in REPLACED:
        fill(folder)
        steps.append(["mount", "--bind", f"{root}{folder}", str(folder)])
    return ["unshare", "-rm", "sh", "-ec", "; ".join(map(shlex.join, steps)) + '; exec "$@"', "sandbox"]


def hiding_clusters() -> list[str]:
    """Return the command prefix that hides this machine's cluster and CNI files from an unsandboxed host.

    The prefix names its programs by absolute path, since a test may run it with any PATH.
    """
    directories = [directory for directory in _HIDDEN if Path(directory).exists()]
    if not directories:
        return []
    if not available():
        for directory in _OF_A_CLUSTER:
            if any(Path(directory).glob("*")):
                raise LabError(
                    f"this machine has {directory}, and no user namespaces to hide it from the lab's hosts"
                )
        return []
    unshare, mount, identity = (shlex.quote(str(shutil.which(name))) for name in ("unshare", "mount", "id"))
    mounts = "".join(f"{mount} -t tmpfs none {directory}; " for directory in directories)
    restore_user = f'user=$1 group=$2; shift 2; exec {unshare} --map-user="$user" --map-group="$group" "$@"'
    user_and_group = f'"$({identity} -u)" "$({identity} -g)"'
    enter = f'script=$1; shift; exec {unshare} -rm /bin/sh -ec "$script" hide {user_and_group} "$@"'
    return ["/bin/sh", "-c", enter, "hide", mounts + restore_user]
