"""The whole lab: a cluster, hosts and a mirror, and pyinfra run against them."""

import contextlib
import enum
import pprint
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml

from lab import upstream
from lab.api import Obj
from lab.cli import launcher
from lab.cluster import Cluster
from lab.hosts import Host
from lab.mirror import Mirror
from lab.process import LabError, reserve_port
from lab.runs import Result, Run
from lab.sshd import Sshd
from lab.standin import gateway
from lab.standin.charts import pack_all
from lab.tools import CHECKOUT
from pyinfra_cilium.cilium.versions import DEFAULT_VERSION, get_minor_row

Data = Mapping[str, object]
Hosts = int | Sequence[Host | tuple[Host, Data]]


class Unset(enum.Enum):
    UNSET = enum.auto()


UNSET = Unset.UNSET  # as a data value, removes that key
DEFAULT_GATEWAY_API = f"v{get_minor_row(DEFAULT_VERSION).gateway_api}"
PYINFRA = Path(sys.executable).with_name("pyinfra")


class Lab:
    upstream = upstream.CLI is not None

    def __init__(self) -> None:
        with contextlib.ExitStack() as stack:
            self._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cilium-lab-")))
            self._charts = upstream.CHARTS or pack_all(self._root / "charts")
            self._cli = launcher(self._charts)
            # Nothing listens there, so it refuses at once.
            self.dead_port = reserve_port()
            self.mirror = Mirror(self._cli, self._charts)
            stack.callback(self.mirror.stop)
            self._sshd = Sshd(self._root / "sshd")
            stack.callback(self._sshd.stop)
            self.cluster = Cluster(self._root / "cluster")
            stack.callback(self.cluster.close)
            self._cleanup = stack.pop_all()
        self._second: Cluster | None = None
        self._second_is_fresh = False
        self._hosts: dict[str, Host] = {}
        self._runs: list[Run] = []
        self.folder = self._root / "scratch"
        # For every pyinfra that the lab starts.
        self.env: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_runs()
        self._cleanup.close()

    def reset(self) -> None:
        self.end_runs()
        self._sshd.forget_hosts()
        self._hosts, self._second_is_fresh = {}, False
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=self._root))
        self.mirror.reset()
        self.cluster.reset()

    def end_runs(self) -> None:
        while self._runs:
            self._runs.pop().close()
        for host in self._hosts.values():
            host.kill_commands()

    def second_cluster(self) -> Cluster:
        if not self._second:
            self._second = Cluster(self._root / "second")
            self._cleanup.callback(self._second.close)
        if not self._second_is_fresh:
            self._second.reset()
            self._second_is_fresh = True
        return self._second

    def host(self, name: str = "cp1", **traits: Any) -> Host:
        """Made on first use; `traits` are the keywords of `Host`. `cluster=None` gives it no kubeconfig."""
        if name not in self._hosts:
            proxy = f"http://127.0.0.1:{self.dead_port}"
            traits = {"cluster": self.cluster, **traits}
            self._hosts[name] = Host(name, self.folder / name, self._sshd, self._cli, proxy, **traits)
        elif traits:
            raise LabError(f"host {name} exists already")
        return self._hosts[name]

    @property
    def hosts(self) -> list[Host]:
        return list(self._hosts.values())

    def chart_archive(self, version: str) -> Path:
        return (self._charts / f"cilium-{version}.tgz").resolve(strict=True)

    def gateway_crds(self, release: str = DEFAULT_GATEWAY_API) -> list[Obj]:
        """From GATEWAY_API_CRDS if it holds that release, else stand-ins."""
        folder = upstream.GATEWAY_API_CRDS
        files = sorted(folder.glob(f"gateway-api-{release}/*.yaml")) if folder else []
        found = [obj for file in files for obj in yaml.load_all(file.read_text(), yaml.CSafeLoader) if obj]
        return found or gateway.crds(release)

    def script(self, source: str, name: str = "deploy.py") -> str:
        """Writes a deploy, or any other text file, and returns its path."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return str(path)

    def host_data(self, host: Host, *overrides: Data) -> dict[str, object]:
        data = host.ssh_data | {
            "cilium_bin_dir": str(host.bin),
            "cilium_cli_url": self.mirror.cli_url,
            "cilium_cli_sha256": self.mirror.cli_sha256,
            "cilium_chart_url": self.mirror.chart_repository,
            # Upstream's charts are verified against the product's own pins.
            "cilium_chart_checksums": UNSET if upstream.CHARTS else self.mirror.chart_checksums,
            "cilium_kubeconfig": str(host.kubeconfig) if host.kubeconfig.exists() else UNSET,
        }
        for override in overrides:
            data |= override
        data = {key: str(v) if isinstance(v, Path) else v for key, v in data.items() if v is not UNSET}
        # Outside a sandbox, the default is a folder of this very machine.
        if "cilium_bin_dir" not in data and not host.sandbox:
            raise LabError(f"{host.name} needs sandbox=True to go without cilium_bin_dir")
        return data

    def inventory(
        self, data: Data | None = None, hosts: Hosts = 1, local: bool = False, cli: bool = True
    ) -> Path:
        entries = []
        for host, own in self._listed(hosts):
            if cli:
                host.install_cli()
            values = self.host_data(host, data or {}, own)
            if local:
                values = {key: value for key, value in values.items() if not key.startswith("ssh_")}
            entries.append(("@local" if local else host.name, values))
        path = Path(tempfile.mkdtemp(prefix="run-", dir=self.folder)) / "inventory.py"
        path.write_text(f"hosts = {pprint.pformat(entries, width=110, sort_dicts=False)}\n")
        return path

    def start(
        self,
        *arguments: str | Path,
        data: Data | None = None,
        hosts: Hosts = 1,
        local: bool = False,
        cli: bool = True,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
        cwd: str | Path = CHECKOUT,
        inventory: str | Path | None = None,
        pyinfra: str | Path = PYINFRA,
    ) -> Run:
        """Starts `pyinfra <inventory> <arguments>`."""
        written = self.inventory(data, hosts, local, cli)
        # With @local, the control machine is the first host.
        control = self._listed(hosts)[0][0] if local else self.host("control")
        command = control.wrap(pyinfra, inventory or written, *arguments)
        run = Run(command, written.parent, stdin, env=control.env | self.env | dict(env or {}), cwd=cwd)
        self._runs.append(run)
        return run

    def run(self, *arguments: str | Path, timeout: float = 180, **options: Any) -> Result:
        """`start`, and wait for the end."""
        result = self.start(*arguments, **options).wait(timeout)
        print(
            f"$ pyinfra inventory.py {' '.join(map(str, arguments))}\n{result}"
        )  # pytest shows it on failure
        return result

    def _listed(self, hosts: Hosts) -> list[tuple[Host, Data]]:
        if isinstance(hosts, int):
            return [(self.host(f"cp{number + 1}"), {}) for number in range(hosts)]
        return [host if isinstance(host, tuple) else (host, {}) for host in hosts]
