"""The real cilium-operator (CILIUM_OPERATOR), run while an operator pod is."""

import os
import tempfile
from pathlib import Path

from lab import sandbox, upstream
from lab.process import Child, LabError, reserve_port
from lab.sim.kubelet import Run

# Only these keys of cilium-config are passed on: others open listeners or dial out.
PASSED_ON = [
    "cluster-name",
    "enable-bgp-control-plane",
    "enable-bgp-control-plane-status-report",
    "bgp-secrets-namespace",
    "enable-l2-announcements",
]


class RealOperator:
    def __init__(self, folder: Path, kubeconfig: Path) -> None:
        if not upstream.OPERATOR:
            raise LabError("set CILIUM_OPERATOR to a cilium-operator binary")
        self._folder, self._kubeconfig = folder, kubeconfig
        self._run: Run | None = None
        self._child: Child | None = None

    def follow(self, run: Run | None) -> None:
        if run is self._run:
            if self._child and self._child.process.poll() is not None:
                raise LabError(f"cilium-operator ended:\n{self._child.log.read_text()[-3000:]}")
            return
        self.stop()
        self._run = run
        if run:
            config = Path(
                tempfile.mkdtemp(dir=self._folder)
            )  # as a mounted ConfigMap: some keys are no flags
            for key in run.config.keys() & PASSED_ON:
                (config / key).write_text(run.config[key])
            flags = {
                "config-dir": config,
                "k8s-kubeconfig-path": self._kubeconfig,
                "k8s-namespace": run.pod["metadata"]["namespace"],
                "operator-api-serve-addr": f"127.0.0.1:{reserve_port()}",
                "shell-sock-path": "shell.sock",
                "enable-gops": "false",
                "enable-metrics": "false",
                # A killed operator does not give its lease back.
                "leader-election-lease-duration": "4s",
                "leader-election-renew-deadline": "3s",
                "leader-election-retry-period": "500ms",
                "ipam": "kubernetes",
            }
            command = [upstream.OPERATOR, *(f"--{flag}={value}" for flag, value in flags.items())]
            if sandbox.available():  # it creates /var/run/cilium if it can
                command = [
                    "unshare",
                    "-rm",
                    "sh",
                    "-c",
                    'mount -t tmpfs run /var/run && exec "$@"',
                    "-",
                    *command,
                ]
            env = {
                "PATH": os.defpath,
                "HOME": str(self._folder),
                "CILIUM_K8S_NAMESPACE": run.pod["metadata"]["namespace"],
            }
            self._child = Child(command, self._folder / "cilium-operator.log", env=env, cwd=self._folder)

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None
