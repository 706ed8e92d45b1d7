"""The stand-in CLI's install, upgrade and uninstall: real Helm, plus the real CLI's habits."""

import json
import os
import re
import subprocess
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from lab.standin import versions
from lab.standin.kube import Kube

RESTART_HINT = "⚠️  You maybe need to restart Cilium pods for configmap changes to take effect"
# The real CLI writes as Helm 3 does. The lab spares Helm the fetching of every API schema.
_WRITING = "--server-side=false", "--disable-openapi-validation"


def run(args: Namespace) -> None:
    # Not under TMPDIR, which tests expect to find empty even after a kill.
    with tempfile.TemporaryDirectory(dir=os.environ.get("LAB_HOST")) as name:
        scratch = Path(name)
        kube = Kube(Path(args.kubeconfig).expanduser(), args.context, scratch)
        if args.command == "status":
            from lab.standin.status import status  # its WebSocket library is slow to import

            status(kube, args.namespace)
        elif args.command == "uninstall":
            kube.send("DELETE", "/api/v1/namespaces/cilium-test")
            _helm(args, kube, scratch, "uninstall")
        else:
            _release(args, kube, scratch)


def _release(args: Namespace, kube: Kube, scratch: Path) -> None:
    # Kubernetes' client library keeps the API's discovery documents here.
    Path(os.environ.get("KUBECACHEDIR", "~/.kube/cache")).expanduser().mkdir(parents=True, exist_ok=True)
    files = [file for listed in args.values for file in listed.split(",")]
    given: dict[str, Any] = {}
    for file in files:
        given |= yaml.load(Path(file).read_text(), yaml.CSafeLoader) or {}
    injected = scratch / "injected.json"
    injected.write_text(json.dumps(_injected(args.command, kube, given)))
    # First, so that the caller's values win.
    flags = [
        *_chart(args),
        *(f"--values={file}" for file in (injected, *files)),
        *(f"--set={s}" for s in args.set),
    ]
    if args.command == "install" and args.dry_run:
        print(_helm(args, kube, scratch, "template", *flags))
    elif args.command == "install":
        _helm(args, kube, scratch, "install", *_WRITING, *flags)
    else:
        reuse = "--reset-values" if args.reset_values else "--reset-then-reuse-values"
        flags += [*_WRITING, reuse, f"--history-max={args.history_max}"]
        if args.dry_run:
            rendered = _helm(args, kube, scratch, "upgrade", "--dry-run=client", "--output=json", *flags)
            print(json.loads(rendered)["manifest"])
        else:
            _helm(args, kube, scratch, "upgrade", *flags)
        print(RESTART_HINT)


def _chart(args: Namespace) -> list[str]:
    version = args.version.removeprefix("v")
    if args.chart_directory:
        if not Path(args.chart_directory).is_dir():
            raise ValueError(f"{args.chart_directory} is not a chart directory")
        return [str(Path(args.chart_directory).absolute())]
    if args.repository not in (None, "https://helm.cilium.io"):
        source = (
            [args.repository] if args.repository.startswith("oci:") else ["cilium", "--repo", args.repository]
        )
        return [*source, f"--version={version}"]
    if version not in versions.EMBEDDED:
        raise OSError(f"chart {version} is not embedded, and https://helm.cilium.io cannot be reached")
    return [f"{os.environ['LAB_CHARTS']}/cilium-{version}.tgz"]


def _injected(command: str, kube: Kube, given: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if command == "install":
        values = {"operator": {"replicas": 1}, "cluster": {"name": re.sub("[_.:]", "-", kube.cluster_name)}}
        if given.get("routingMode") != "native":
            values |= {"routingMode": "tunnel", "tunnelProtocol": "vxlan"}
    masters = "node-role.kubernetes.io/master=true,node.kubernetes.io/instance-type=k3s"
    try:
        k3s = kube.get(f"/api/v1/nodes?labelSelector={masters}")["items"]
        daemons = kube.get("/apis/apps/v1/namespaces/kube-system/daemonsets")["items"]
    except OSError:
        return values
    server = urlsplit(kube.server)
    if server.port and not k3s and not any("kube-proxy" in d["metadata"]["name"] for d in daemons):
        values |= {
            "kubeProxyReplacement": True,
            "k8sServiceHost": server.hostname,
            "k8sServicePort": server.port,
        }
    return values


def _helm(args: Namespace, kube: Kube, scratch: Path, command: str, *flags: str) -> str:
    done = subprocess.run(
        [os.environ["LAB_HELM"], command, args.helm_release_name, *flags, f"--namespace={args.namespace}"],
        env={
            **{key: value for key, value in os.environ.items() if key.upper().endswith("_PROXY")},
            "HOME": str(scratch),
            "TMPDIR": str(scratch),
            "HELM_KUBEAPISERVER": kube.relay(),
            "HELM_QPS": "500",
            "GOGC": "off",
            "GOMAXPROCS": "1",
        },
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise OSError(re.sub(r"Error: (\w+ FAILED: )?", "", done.stderr).strip())
    return done.stdout
