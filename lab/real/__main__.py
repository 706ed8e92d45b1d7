"""`make e2e`: say what is missing, fetch what can be fetched, and run the tests where no route leads out."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from lab import upstream
from lab.real import images, system
from lab.real.router import FRR

# When the first process in these ends, the kernel ends all others, and their links and mounts go with them.
_ISOLATED = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def missing() -> Iterator[str]:
    if os.geteuid() != 0:
        yield "root, to make the nodes' namespaces"
    for program, package in {"mmdebstrap": "mmdebstrap", "ip": "iproute2", str(FRR / "bgpd"): "frr"}.items():
        if not shutil.which(program):
            yield f"{program}, from Debian's package {package}"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        yield "cgroup v1, which the nodes' kubelets use"
    if not upstream.CLI:
        yield "CILIUM_CLI, the path of the Cilium CLI"
    for version in images.VERSIONS:
        if not upstream.CHARTS or not (upstream.CHARTS / f"cilium-{version}.tgz").exists():
            yield f"CILIUM_CHARTS, a folder with cilium-{version}.tgz"
    if not images.cilium_archives():
        yield (
            "CILIUM_IMAGES, a folder of *.tar as `docker save` writes them, with the agent, operator and "
            f"Envoy images of Cilium {' and '.join(images.VERSIONS)}"
        )


if problems := list(missing()):
    sys.exit("\n  ".join(["make e2e needs:", *problems]))
# These come from package registries, which are out of reach from here on.
system.layers()
images.kubernetes_archive()
os.execvp("unshare", [*_ISOLATED, sys.executable, "-m", "pytest", "tests/e2e", *sys.argv[1:]])
