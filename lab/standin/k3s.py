"""Stand-ins for k3s and systemctl, on sandbox hosts.

`systemctl restart` runs the unit's ExecStart. The `k3s` there calls back into the lab, which reads the
host's options, founds or joins a cluster by k3s's rules, leaves k3s's files, and registers a Node with the
lab's real API server. Nothing keeps running, and there is no etcd, containerd or Helm controller.
"""

import asyncio
import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

import yaml
from aiohttp import web

from lab.api import Obj
from lab.harness import Lab
from lab.hosts import Host
from lab.process import wait_for
from lab.web import Server

DATA = "/var/lib/rancher/k3s"
CONFIG = "/etc/rancher/k3s/config.yaml"

_K3S = """#!/bin/sh
[ "$1" != --version ] || {{ echo "k3s version {version} (0a1b2c3d)"; echo "go version go1.24"; exit; }}
printf '%s\\n' {version} "K3S_URL=$K3S_URL" "K3S_TOKEN=$K3S_TOKEN" "$@" |
  curl -sS --fail-with-body --data-binary @- "http://127.0.0.1:{port}/$(uname -n)"
"""
_SYSTEMCTL = r"""state=$LAB_HOST/systemd; mkdir -p "$state"
verb=$1; for unit; do :; done
case $verb in
  is-active | is-enabled) [ -f "$state/$unit.${verb#is-}" ] ;;
  enable) [ -f "/etc/systemd/system/$unit" ] && : >"$state/$unit.enabled" ;;
  daemon-reload) cp /etc/systemd/system/*.service "$state" ;;
  stop) rm -f "$state/$unit.active" ;;
  restart)
    rm -f "$state/$unit.active"
    set -a; [ ! -f "/etc/systemd/system/$unit.env" ] || . "/etc/systemd/system/$unit.env"
    sed -n '/^ExecStart=/,/[^\\]$/p' "$state/$unit" | sed 's/^ExecStart=//; s/%%/%/g' |
      sh >"$state/journal" 2>&1 || { echo "Job for $unit failed." >&2; exit 1; }
    : >"$state/$unit.active" ;;
  *) echo "the stand-in has no $verb" >&2; exit 2 ;;
esac
"""
_IP = """case $* in
  *addr*) echo "2: eth0    inet {address}/24 scope global eth0" ;;
  route*) echo "default via 192.0.2.1 dev eth0" ;;
esac
"""


@dataclass(frozen=True)
class Start:
    host: str
    role: str
    version: str
    options: dict[str, list[str]]


class Fatal(Exception):
    """k3s would log this and exit."""


class K3s(Server):
    """`starts` lists each start that succeeded, and `founded` the hosts that began a cluster."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(self._handle)
        self._lab = lab
        self._hosts: dict[str, Host] = {}
        self._addresses: dict[str, str] = {}
        self.starts: list[Start] = []
        self.founded: list[str] = []
        self._rotated, self._has_flannel = "", False
        self.download_url = f"{lab.mirror.url}/k3s"
        lab.cluster.reset(nodes=1, flavor="k3s")
        self._node = lab.cluster.get("/api/v1/nodes/node1")
        lab.cluster.delete("/api/v1/nodes/node1")

    def binary(self, version: str) -> str:
        return _K3S.format(version=version, port=self.port)

    def publish(self, version: str) -> None:
        """As on k3s's release page, where the checksum file lists the image archives first."""
        binary = self.binary(version)
        digest = hashlib.sha256(binary.encode()).hexdigest()
        for arch, asset in (("amd64", "k3s"), ("arm64", "k3s-arm64")):
            self._lab.mirror.add(f"k3s/{version}/{asset}", binary)
            sums = f"{'0' * 64}  k3s-airgap-images-{arch}.tar\n{digest}  {asset}\n"
            self._lab.mirror.add(f"k3s/{version}/sha256sum-{arch}.txt", sums)

    def host(self, name: str, **traits: Any) -> Host:
        """A bare host. Its eth0 has 192.0.2.11 and so on, which only this stand-in ever looks up."""
        host = self._hosts[name] = self._lab.host(name, sandbox=True, cluster=None, **traits)
        address = f"192.0.2.{10 + len(self._hosts)}"
        self._addresses[f"https://{address}:6443"] = name
        host.shim("systemctl", _SYSTEMCTL)
        host.shim("journalctl", 'cat "$LAB_HOST/systemd/journal"')
        host.shim("ip", _IP.format(address=address))
        host.shim("getenforce", "echo Disabled")
        return host

    def add_crds(self) -> None:
        for group, kind in (("helm.cattle.io", "HelmChart"), ("k3s.cattle.io", "Addon")):
            plural = f"{kind.lower()}s"
            schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            }
            crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
            self._lab.cluster.apply(crd | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
            # Discovery, by which objects are applied, can lag behind the resource itself.
            wait_for(lambda: plural in str(self._lab.cluster.get(f"/apis/{group}/v1")))  # noqa: B023

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        lines = (await request.text()).splitlines()
        try:
            await asyncio.to_thread(self._start, self._hosts[request.path[1:]], *lines)
        except Fatal as error:
            return web.Response(status=400, text=f"level=fatal msg={error}\n")
        return web.Response()

    def _start(self, host: Host, version: str, url: str, token: str, role: str, *flags: str) -> None:
        options = _options(host, flags)
        for key, assignment in (("server", url), ("token", token)):
            if value := assignment.partition("=")[2]:
                options.setdefault(key, [value])
        if options.get("snapshotter", ["native"])[-1] not in ("native", "overlayfs"):
            raise Fatal(f"unknown snapshotter, in {options}")
        if "cluster-reset" in options:
            if options.get("server", [""])[-1]:
                raise Fatal("cannot perform cluster-reset while server URL is set")
            return
        if role == "server":
            self._compare_with_other_servers(host, options)
        if not _read(host, "server/db/id" if role == "server" else "agent/server-ca.crt"):
            self._enter(host, role, options)
        elif self._rotated and role == "server":
            if not self._rotated.endswith(options.get("token", [_read(host, "server/token")])[-1]):
                raise Fatal("bootstrap data already found and encrypted with different token")
            _write(host, f"{DATA}/server/token", self._rotated + "\n")
        # An agent learns from its server, as it starts, whether flannel is on.
        if role == "server":
            self._has_flannel = options.get("flannel-backend") != ["none"]
        folder = f"{DATA}/agent/etc/cni/net.d" if self._has_flannel else "/etc/cni/net.d"
        _write(host, f"{DATA}/agent/etc/containerd/config.toml", f'conf_dir = "{folder}"\n')
        if role == "server":
            if "cluster-init" in options:
                host.path(f"{DATA}/server/db/etcd/member").mkdir(parents=True, exist_ok=True)
            _write(host, "/etc/rancher/k3s/k3s.yaml", self._lab.cluster.kubeconfig.read_text())
        self._register(host, role, version, options)
        self.starts.append(Start(host.name, role, version, options))

    def rotate_token(self, server: Host, password: str) -> None:
        """As `k3s token rotate` does, on that server alone."""
        self._rotated = f"{_read(server, 'server/token').rpartition(':')[0]}:{password}"
        _write(server, f"{DATA}/server/token", self._rotated + "\n")

    def _compare_with_other_servers(self, host: Host, options: dict[str, list[str]]) -> None:
        """Only a server that joins is compared."""
        other = next((start for start in reversed(self.starts) if start.role == "server"), None)
        if other and "server" in options and not _read(host, "server/db/id"):
            for key in ("cluster-cidr", "flannel-backend", "supervisor-metrics"):
                if options.get(key) != other.options.get(key):
                    raise Fatal(f"critical configuration value mismatch between servers: {key}")

    def _enter(self, host: Host, role: str, options: dict[str, list[str]]) -> None:
        given = options.get("token", [""])[-1]
        if role == "server" and "server" not in options:
            authority = secrets.token_hex(32)
            token = f"K10{authority}::server:{given or secrets.token_hex(16)}"
            self.founded.append(host.name)
            if "cluster-init" not in options:
                _write(host, f"{DATA}/server/db/state.db", "")
        else:
            other = self._hosts.get(self._addresses.get(options.get("server", [""])[-1], ""))
            if not other or not (token := _read(other, "server/token")):
                raise Fatal("failed to get CA certs")
            if given not in (token, token.partition("::server:")[2]):
                raise Fatal("token does not match")
            authority = _read(other, "agent/server-ca.crt")
            if role == "server":
                if not other.path(f"{DATA}/server/db/etcd/member").is_dir():
                    raise Fatal("etcd disabled")
                host.path(f"{DATA}/server/db/etcd/member").mkdir(parents=True)
        _write(host, f"{DATA}/agent/server-ca.crt", authority)
        if role == "server":
            _write(host, f"{DATA}/server/token", token + "\n")
            _write(host, f"{DATA}/server/db/id", authority)

    def _register(self, host: Host, role: str, version: str, options: dict[str, list[str]]) -> None:
        cluster, path = self._lab.cluster, f"/api/v1/nodes/{host.name}"
        words = [
            w for key, values in options.items() if key != "token" for v in values for w in (f"--{key}", v)
        ]
        labels = self._node["metadata"]["labels"] | {"kubernetes.io/hostname": host.name}
        if role == "agent":
            del labels["node-role.kubernetes.io/control-plane"]
        metadata = {"annotations": {"k3s.io/node-args": json.dumps([role, *words])}}
        if not cluster.get(path):
            # A node's own labels and taints count only when it registers.
            labels |= dict(label.split("=") for label in options.get("node-label", []))
            fields = ("key", "value", "effect")
            taints = [
                dict(zip(fields, re.split("[=:]", t), strict=True)) for t in options.get("node-taint", [])
            ]
            named = metadata | {"name": host.name, "labels": labels}
            node: Obj = self._node | {"metadata": named, "spec": {"taints": taints}}
            cluster.request("POST", "/api/v1/nodes", node)
        cluster.patch(path, {"metadata": metadata})
        cluster.patch(f"{path}/status", {"status": {"nodeInfo": {"kubeletVersion": version}}})


def _options(host: Host, flags: tuple[str, ...]) -> dict[str, list[str]]:
    written = yaml.safe_load(host.path(CONFIG).read_text()) if host.path(CONFIG).exists() else None
    options = {
        key: [str(item).lower() if isinstance(item, bool) else str(item) for item in items]
        for key, value in (written or {}).items()
        for items in [value if isinstance(value, list) else [value]]
    }
    for flag, following in zip(flags, [*flags[1:], "--"], strict=False):
        if flag.startswith("--"):
            key, _, value = flag[2:].partition("=")
            if "=" not in flag:
                value = "true" if following.startswith("--") else following
            options.setdefault(key, []).append(value)
    return options


def _read(host: Host, name: str) -> str:
    path = host.path(f"{DATA}/{name}")
    return path.read_text().strip() if path.exists() else ""


def _write(host: Host, inside: str, text: str) -> None:
    path = host.path(inside)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o600)
