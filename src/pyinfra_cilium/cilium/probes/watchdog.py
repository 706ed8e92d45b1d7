"""A way back in, for a change that may let the host firewall shut us out.

A node that is cut off cannot be told to go back, so each node gets a pod beforehand. Its first container
ends when it stops hearing from this run. Its second then puts the node's firewall into audit mode, through
the agent's local socket, until the pod is deleted. That lets this run, or the next one, in to undo the
change. A pod that is deleted while its node cannot connect to the API also opens the firewall for a while.
"""

import contextlib
import itertools
import time
from collections.abc import Collection

from pyinfra_cilium.cilium.names import NAMESPACE
from pyinfra_cilium.cilium.probes.pods import build_probe_pod, wait_for_pods
from pyinfra_cilium.core.concurrency import Task, map_concurrently
from pyinfra_cilium.core.findings import DeploymentError, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.ephemeral import UNPRIVILEGED, EphemeralResources, list_by_purpose
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.waiter import poll_until

_PURPOSE = "lifeline"
_BEAT = "pyinfra-cilium/beat"
_BEAT_SECONDS = 10
_SILENCE_SECONDS = 45
# If no run comes to undo the change, the firewall closes again after this long.
_LIFE_SECONDS = 900
# An agent may take this much longer than its kubelet to find the API again. If the firewall closed before
# the agent had learnt of the undo, the node would be cut off for good.
_CATCH_UP_SECONDS = 60
CLOSING_SECONDS = _CATCH_UP_SECONDS + 30
_AGENT_DIRECTORY = "/var/run/cilium"
_API_VARIABLES = "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"
# How long a deleted pod tries for a new connection to the API.
_TRYING_SECONDS = 10
# An agent forgets audit mode when it restarts. A mode that the user has chosen is left as it is.
_FIREWALL = f"""\
host() {{
  cilium-dbg endpoint config "$(cilium-dbg endpoint get -l reserved:host -o 'jsonpath={{[0].id}}')" "$@"
}}
open_firewall() {{
  if host | grep -q 'PolicyAuditMode.*Disabled'; then opened=yes; host PolicyAuditMode=Enabled; fi
}}
close_firewall() {{
  if [ -n "$opened" ]; then sleep {_CATCH_UP_SECONDS}; host PolicyAuditMode=Disabled; fi
}}
"""
# A kubelet's old connection can outlive a policy that cuts the agent off. The heartbeat then goes on, but
# the agent would never learn of the undo. So the pod leaves at once only if a new connection works.
_LISTEN = f"""\
{_FIREWALL}
reaches_api() {{ timeout 2 bash -c ': <>"/dev/tcp/$KUBERNETES_SERVICE_HOST/$KUBERNETES_SERVICE_PORT"'; }}
leave() {{
  SECONDS=0
  while [ -n "$had_api" ] && ! reaches_api; do
    if ((SECONDS >= {_TRYING_SECONDS})); then open_firewall; close_firewall; break; fi
    sleep 1
  done
  exit 1
}}
trap leave TERM
if reaches_api; then had_api=yes; fi
while ((SECONDS < {_SILENCE_SECONDS})); do
  beat=$(</lifeline/beat)
  [ "$beat" = "$last" ] || {{ last=$beat; SECONDS=0; }}
  sleep 1 & wait
done
"""
_OPEN = f"""\
{_FIREWALL}
trap 'close_firewall; exit' TERM
while :; do
  open_firewall
  sleep 2 & wait
done
"""


def _build_pod(agents: Json, node: str) -> Json:
    pod = build_probe_pod(agents, node, ["bash", "-c", _OPEN])
    [opener] = pod["spec"]["containers"]
    opener["volumeMounts"] = [{"name": "agent", "mountPath": _AGENT_DIRECTORY}]
    # Only root may use the agent's socket, and under SELinux only the agent's own type.
    as_agent = {"runAsNonRoot": False, "runAsUser": 0, "seLinuxOptions": {"type": "spc_t", "level": "s0"}}
    opener["securityContext"] = UNPRIVILEGED | as_agent
    agent = agents["spec"]["template"]["spec"]["containers"][0]
    listener = opener | {
        "name": "listen",
        "command": ["bash", "-c", _LISTEN],
        "env": [variable for variable in get_nested(agent, "env", []) if variable["name"] in _API_VARIABLES],
        "volumeMounts": [*opener["volumeMounts"], {"name": "beat", "mountPath": "/lifeline"}],
    }
    volumes = {volume["name"]: volume for volume in get_nested(agents, "spec.template.spec.volumes", [])}
    agent_folder = volumes.get("cilium-run", {"hostPath": {"path": _AGENT_DIRECTORY}})
    beat = {"path": "beat", "fieldRef": {"fieldPath": f"metadata.annotations['{_BEAT}']"}}
    pod["spec"] |= {
        "hostNetwork": True,
        "terminationGracePeriodSeconds": CLOSING_SECONDS,
        "initContainers": [listener],
        "volumes": [agent_folder | {"name": "agent"}, {"name": "beat", "downwardAPI": {"items": [beat]}}],
    }
    return pod


def _is_listening(pod: Json) -> bool:
    return any(
        get_nested(status, "state.running") for status in get_nested(pod, "status.initContainerStatuses", [])
    )


class FirewallWatchdog:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._beating: Task[None] | None = None
        # The nodes on which this run's pods have started.
        self.nodes: set[str] = set()

    @property
    def is_armed(self) -> bool:
        return self._beating is not None

    def arm(self, agents: Json, nodes: Collection[str], needed: Collection[str], seconds: float) -> None:
        """Start a pod on each of `nodes`. It is a failure if one on a `needed` node does not start."""
        scratch = EphemeralResources(
            self._api, NAMESPACE, _PURPOSE, _LIFE_SECONDS, build_probe_pod(agents, "", ["true"])
        )
        self._beating = Task(self._send_heartbeats, scratch)
        try:
            map_concurrently(
                lambda item: scratch.add(_build_pod(agents, item[1]), f"-{item[0]}"), enumerate(nodes)
            )
            pods = wait_for_pods(scratch.pods, _is_listening, seconds)
            self.nodes = {node for node, pod in pods.items() if _is_listening(pod)}
            if unready := [node for node in needed if node not in self.nodes]:
                raise DeploymentError(f"its pod did not start on {format_truncated_list(unready)}")
        except DeploymentError as error:
            self.stop_heartbeats()
            scratch.remove()
            raise DeploymentError(
                f"the host firewall could shut us out, and no way back in could be set up: {error}. "
                "To go on without one, set cilium_verify=False"
            ) from None
        if not self.nodes:
            self.stop_heartbeats()
            scratch.remove()

    def _send_heartbeats(self, scratch: EphemeralResources) -> None:
        for count in itertools.count():
            time.sleep(_BEAT_SECONDS)
            beat = {"metadata": {"annotations": {_BEAT: str(count)}}}
            with contextlib.suppress(DeploymentError):
                scratch.extend_deadline()
                map_concurrently(lambda pod: self._api.patch(Ref.of(pod), beat), scratch.pods())  # noqa: B023

    def _list_pods(self) -> list[Json]:
        return list_by_purpose(self._api, make_collection_ref("", "Pod", NAMESPACE), _PURPOSE)

    def opened(self) -> list[str]:
        """The nodes that have stopped hearing from this run, or from an earlier one, and have opened up."""
        pods = (pod for pod in self._list_pods() if "deletionTimestamp" not in pod["metadata"])
        return sorted(
            {pod["spec"]["nodeName"] for pod in pods if get_nested(pod, "status.phase") == "Running"}
        )

    def stop_heartbeats(self) -> None:
        """Leave the pods to do their work."""
        if self._beating:
            self._beating.cancel()
        self._beating = None

    def disarm(self, seconds: float) -> list[str]:
        """Delete the pods of every run. Returns the nodes that have not confirmed it in time."""
        self.stop_heartbeats()
        jobs = list_by_purpose(self._api, make_collection_ref("batch", "Job", NAMESPACE), _PURPOSE)
        map_concurrently(self._api.delete, map(Ref.of, [*self._list_pods(), *jobs]))
        return poll_until(self._list_unconfirmed_nodes, lambda nodes: not nodes, seconds)

    def _list_unconfirmed_nodes(self) -> list[str]:
        nodes = {pod["spec"]["nodeName"] for pod in self._list_pods()}
        # A node that was too sick to start this run's pod may never confirm anything.
        return sorted(nodes & self.nodes if self.nodes else nodes)
