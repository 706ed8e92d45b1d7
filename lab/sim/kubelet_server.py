"""The kubelets' HTTPS endpoint, which the API server dials for logs and exec."""

import json
import ssl
from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from lab.sim import spdy
from lab.sim.kubelet import Kubelet, Run
from lab.sim.objects import is_agent
from lab.web import Server

STDOUT, RESULT = b"\x01", b"\x03"  # channels of the exec protocol


class KubeletServer(Server):
    def __init__(self, kubelet: Callable[[], Kubelet], cert: Path, key: Path) -> None:
        self._kubelet = kubelet
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cert, key)
        super().__init__(self._handle, tls)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        _, action, namespace, pod, *_ = [*request.path.split("/"), "", ""]
        kubelet = self._kubelet()
        run = kubelet.runs.get(f"{namespace}/{pod}")
        if not run or action not in ("containerLogs", "exec"):
            return web.Response(status=404, text="not found")
        if kubelet.is_dead(run.node):
            return web.Response(status=500, text=f"{run.node}: no route to host")
        if not run.started:
            return web.Response(status=400, text=f'container in pod "{pod}" is waiting to start')
        if action == "containerLogs":
            stamp = f"{run.since} " if request.query.get("timestamps") == "true" else ""
            lines = ['level=info msg="starting"', *run.log.splitlines()]
            tail = lines[max(0, len(lines) - int(request.query.get("tailLines", len(lines)))) :]
            return web.Response(text="".join(f"{stamp}{line}\n" for line in tail))
        if kubelet.faults.find("no_exec", run.pod, run.config):
            return web.Response(status=500, text="error dialing backend: connection refused")
        return await self._exec(request, self._answer(run, request.query.getall("command", [])))

    async def _exec(self, request: web.BaseRequest, answer: object) -> web.StreamResponse:
        failure = {"status": "Failure", "message": "the lab does not simulate this command"}
        text = answer if isinstance(answer, str) else json.dumps(answer)
        stdout, result = (b"", failure) if answer is None else (text.encode(), {"status": "Success"})
        if request.headers.get("Upgrade", "").startswith("SPDY"):
            await spdy.Exec(request, stdout, json.dumps(result).encode()).closed.wait()
            return web.Response()  # to nobody: the connection is closed
        socket = web.WebSocketResponse(protocols=["v5.channel.k8s.io", "v4.channel.k8s.io"])
        await socket.prepare(request)
        await socket.send_bytes(STDOUT + stdout)
        await socket.send_bytes(RESULT + json.dumps(result).encode())
        await socket.close()
        return socket

    def _answer(self, run: Run, command: list[str]) -> object:
        if is_agent(run.pod) and command[1:] == ["status", "--verbose"]:
            degraded = self._kubelet().faults.find("degraded", run.pod, run.config)
            leaf = f"{degraded.text}    [DEGRADED] it failed" if degraded else "loader    [OK] Running"
            return f"Modules Health:\n      agent\n      └── {leaf} (5s, x1)\n"
        fault = self._kubelet().faults.find("unhealthy", run.pod, run.config)
        health = {"state": "Failure", "msg": fault.text} if fault else {"state": "Ok", "msg": "OK"}
        replacement = {"mode": run.config.get("kube-proxy-replacement", "false").capitalize()}
        answers = {"status": {"cilium": health, "kube-proxy-replacement": replacement}, "endpoint": []}
        return answers.get(command[1]) if is_agent(run.pod) and len(command) > 1 else None
