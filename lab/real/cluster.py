"""A kubeadm cluster of real nodes, and pyinfra run against it."""

import json
import pprint
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import yaml

from lab import upstream
from lab.api import Obj
from lab.harness import PYINFRA, Data
from lab.real import system
from lab.real.machine import Machine
from lab.real.router import shell
from lab.runs import Run
from lab.tools import CACHE, CHECKOUT

# conda-forge's CoreDNS does not know all that kubeadm's Corefile asks for. The upstream resolver is silent.
_COREFILE = ".:53 {\n  kubernetes cluster.local\n  forward . /etc/resolv.conf\n  health\n  ready\n}\n"


class RealCluster:
    def __init__(self, *, kube_proxy: str | None = "iptables", dual_stack: bool = False) -> None:
        """`kube_proxy` is its mode, or None for a cluster without it."""
        self.machines: list[Machine] = []
        self._kube_proxy, self._dual_stack = kube_proxy, dual_stack
        self._folder = Path(tempfile.mkdtemp(prefix="real-nodes-", dir=CACHE))
        self._runs: list[Run] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for run in self._runs:
            run.close()
        for machine in self.machines:
            machine.power_off()
        shutil.rmtree(self._folder)

    def boot(self, nodes: int = 3) -> None:
        shell(f"ssh-keygen -q -t ed25519 -N '' -f '{self._folder}/key'")
        first, *others = [self.add_machine() for _ in range(nodes)]
        first.run("cat >/root/kubeadm.yaml", yaml.safe_dump_all(self._configuration(first)))
        first.run("systemctl enable --now etcd; kubeadm init --config /root/kubeadm.yaml")
        patch = json.dumps({"data": {"Corefile": _COREFILE}})
        self.kubectl("-n kube-system patch configmap coredns --patch-file /dev/stdin", patch)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.join, others))
        assert upstream.CLI
        shutil.copy(upstream.CLI, first.path("/usr/local/bin/cilium"))

    def add_machine(self) -> Machine:
        machine = Machine(self._folder, len(self.machines) + 1, (self._folder / "key.pub").read_text())
        self.machines.append(machine)
        machine.install()
        return machine

    def join(self, machine: Machine) -> None:
        *_, endpoint, _, token, _, _ = (
            self.machines[0].run("kubeadm token create --print-join-command").split()
        )
        discovery = {"apiServerEndpoint": endpoint, "token": token, "unsafeSkipCAVerification": True}
        joining = self._kubeadm("JoinConfiguration", machine) | {"discovery": {"bootstrapToken": discovery}}
        machine.run("cat >/root/kubeadm.yaml", yaml.safe_dump(joining))
        machine.run("kubeadm join --config /root/kubeadm.yaml --ignore-preflight-errors all")

    def _kubeadm(self, kind: str, machine: Machine) -> Obj:
        addresses = f"{machine.address},{machine.address6}" if self._dual_stack else machine.address
        registration = {"taints": [], "kubeletExtraArgs": [{"name": "node-ip", "value": addresses}]}
        return {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": kind, "nodeRegistration": registration}

    def _configuration(self, first: Machine) -> list[Obj]:
        skipped = ["preflight"] if self._kube_proxy else ["preflight", "addon/kube-proxy"]
        networking = {"podSubnet": "10.244.0.0/16", "serviceSubnet": "10.96.0.0/12"}
        if self._dual_stack:
            networking = {
                "podSubnet": "10.244.0.0/16,fd00:1::/56",
                "serviceSubnet": "10.96.0.0/12,fd00:2::/112",
            }
        # On a busy machine they would lose their election, and exit.
        no_election = {"extraArgs": [{"name": "leader-elect", "value": "false"}]}
        return [
            self._kubeadm("InitConfiguration", first) | {"skipPhases": skipped},
            {
                "apiVersion": "kubeadm.k8s.io/v1beta4",
                "kind": "ClusterConfiguration",
                "kubernetesVersion": f"v{system.KUBERNETES}",
                "imageRepository": system.REPOSITORY,
                "networking": networking,
                "etcd": {"external": {"endpoints": ["http://127.0.0.1:2379"]}},
                "controllerManager": no_election,
                "scheduler": no_election,
            },
            {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "cgroupDriver": "cgroupfs",
                "featureGates": {"KubeletInUserNamespace": True},
                # The machine's swap and disks are none of the nodes' business.
                "failSwapOn": False,
                "evictionHard": {"imagefs.available": "0%", "nodefs.available": "0%"},
                "imageGCHighThresholdPercent": 100,
            },
            {
                "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
                "kind": "KubeProxyConfiguration",
                "mode": self._kube_proxy,
                # It would set the size of the machine's own table.
                "conntrack": {"maxPerCore": 0},
                "oomScoreAdj": 0,
            },
        ]

    def kubectl(self, arguments: str, stdin: str = "") -> str:
        return self.machines[0].run(f"kubectl {arguments}", stdin)

    def get(self, what: str) -> Any:
        return json.loads(self.kubectl(f"get {what} --output json"))

    def apply(self, *objects: Obj) -> None:
        self.kubectl("apply --filename -", yaml.safe_dump_all(objects))

    def start(
        self, deploy: str, data: Data, *flags: str, program: Path = PYINFRA, inventory: str = ""
    ) -> Run:
        """Starts pyinfra, which logs in as an ordinary user and uses sudo.

        With an `inventory` of your own, `data` goes on the command line.
        """
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=self._folder))
        login = {
            "ssh_user": "ops",
            "ssh_key": str(self._folder / "key"),
            "ssh_known_hosts_file": str(self._folder / "known_hosts"),
            "ssh_strict_host_key_checking": "accept-new",
            "_sudo": True,
        }
        hosts = [(m.name, {**login, "ssh_hostname": m.address, **data}) for m in self.machines if m.is_on]
        (folder / "inventory.py").write_text(f"hosts = {pprint.pformat(hosts)}\n")
        command = [str(program), inventory or str(folder / "inventory.py"), deploy, *flags]
        if inventory:
            command += [
                f"--data={name}={value}" for name, value in (login | dict(data)).items() if name != "_sudo"
            ]
        self._runs.append(
            Run(command, folder, "", env={"PATH": "/usr/bin", "HOME": str(folder)}, cwd=CHECKOUT)
        )
        return self._runs[-1]
