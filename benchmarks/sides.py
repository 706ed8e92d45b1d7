"""The same work, one pool and one BGP peer, as each side does it."""

import hashlib
import io
import shlex
import tarfile
from functools import cache

from lab import roles, upstream
from lab.harness import Data, Lab
from lab.hosts import Host
from lab.runs import Run
from lab.samples import BGP, LONG_BGP
from lab.standin import versions

# Both are embedded in the CLI, so that neither side downloads a chart.
OLD, NEW = versions.EMBEDDED[-2:]
OURS, FLOOR = "pyinfra-cilium", "floor"
DEPLOY = "deploys/cilium.py"
_ASSET = f"/cli/{versions.CLI}/cilium-linux-amd64.tar.gz"


@cache
def _real_archive() -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as archive:
        archive.add(str(upstream.CLI), "cilium")
    return buffer.getvalue()


class Side:
    """One side's own lab, so that the sides can take turns."""

    def __init__(self, name: str, lab: Lab) -> None:
        self.name, self.lab = name, lab
        self.hosts: list[Host] = []
        self.data: Data = {}

    def reset(self, hosts: int = 3, nodes: int = 3, *, cli: bool = True) -> None:
        self.lab.reset()
        self.lab.cluster.add_nodes(nodes - 3)
        self.hosts = [
            self.lab.host(f"cp{n}") if n < 4 else self.lab.host(f"worker{n}", cluster=None)
            for n in range(1, hosts + 1)
        ]
        # The lab's own archive holds a launcher of a few lines; the real one has tens of megabytes.
        archive = _real_archive() if upstream.CLI else self.lab.mirror.cli_archive
        digest = hashlib.sha256(archive).hexdigest()
        self.lab.mirror.add(_ASSET, archive)
        self.lab.mirror.add(f"{_ASSET}.sha256sum", f"{digest}  {_ASSET.rpartition('/')[2]}\n")
        self.data = BGP | {"cilium_cli_sha256": digest, "cilium_status_check": False, "cilium_verify": False}
        for host in self.hosts if cli else ():
            host.install_cli()

    def pyinfra(self, *arguments: str, **data: object) -> Run:
        return self.lab.start(*arguments, data={**self.data, **data}, hosts=self.hosts, cli=False)

    def deploy(self, version: str = NEW, **changes: object) -> Run:
        if self.name == "kubespray":
            return roles.start(
                self.lab, self.name, LONG_BGP | {"cilium_version": version} | changes, self.hosts
            )
        if self.name == "k3s-ansible":
            own = {"cilium_tag": f"v{version}", "cilium_iface": "auto", "cilium_hubble": False}
            return roles.start(
                self.lab, self.name, BGP | own | {"apiserver_endpoint": "127.0.0.1"} | changes, self.hosts
            )
        return self.pyinfra(DEPLOY, "-y", cilium_version=version, **changes)

    def settle(self, version: str = NEW) -> None:
        result = self.deploy(version).wait(600)
        assert result.code == 0, result
        self.lab.cluster.wait_for_rollout()

    def bare(self, *cli: str, download: bool = False) -> Run:
        """The floor: an empty deploy, plus the download and the CLI call that a job cannot do without."""
        host, commands = self.hosts[0], []
        if download:
            commands.append(f"curl -fsS {self.lab.mirror.url}{_ASSET} | tar -xzC {host.bin}")
        if cli:
            commands.append(shlex.join([f"{host.bin}/cilium", *cli, f"--kubeconfig={host.kubeconfig}"]))
        source = f"""
            from pyinfra import host
            from pyinfra.operations import server
            if host.name == {host.name!r}:
                server.shell(commands={commands!r})
        """
        return self.pyinfra(self.lab.script(source if commands else ""), "-y")
