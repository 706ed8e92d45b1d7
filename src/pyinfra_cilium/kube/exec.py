"""Run a command in a pod."""

import json
from urllib.parse import urlencode

from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.objects import Ref

# The first byte of each message names its stream.
_STDOUT, _RESULT = 1, 3
_SECONDS = 20


def exec_in_pod(api: Api, pod: Ref, container: str, command: list[str]) -> str:
    import websocket  # This is slow to import, and a run without a change never needs it.

    query = urlencode({"container": container, "command": command, "stdout": "true"}, doseq=True)
    url = f"{api.transport.server.replace('http', 'ws', 1)}{api.path(pod)}/exec?{query}"
    streams = {_STDOUT: b"", _RESULT: b""}
    try:
        with api.transport.open_raw_connection() as connection:
            connection.settimeout(_SECONDS)
            session = websocket.WebSocket()
            session.connect(
                url,
                socket=connection,
                header=[f"{name}: {value}" for name, value in api.transport.get_identity_headers()],
                subprotocols=["v4.channel.k8s.io"],
                redirect_limit=0,
            )
            while not streams[_RESULT] and isinstance(message := session.recv(), bytes):
                if message and message[0] in streams:
                    streams[message[0]] += message[1:]
    except (OSError, websocket.WebSocketException) as error:
        raise DeploymentError(
            f"cannot run a command in {pod}: {str(error).partition(' -+-+- ')[0]}"
        ) from None
    result = json.loads(streams[_RESULT] or b"{}")
    if result.get("status") != "Success":
        raise DeploymentError(f"{command[0]} failed in {pod}: {result.get('message', 'it was cut off')}")
    return streams[_STDOUT].decode(errors="replace")
