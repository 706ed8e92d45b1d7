"""Start new pods on some nodes, and let them try the pod network.

Each node gets a server, and then a client that asks the next node's server. A client reports in its
termination message, which the kubelet brings to the API, so nothing needs to reach into a node.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from pyinfra_cilium.cilium.names import NAMESPACE
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.probes import paths
from pyinfra_cilium.cilium.probes.paths import ProbeKey, Results
from pyinfra_cilium.cilium.probes.running_pods import ByNode, RunningPod
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.ephemeral import PURPOSE, UNPRIVILEGED, EphemeralResources
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.pod_diagnostics import read_last_warning
from pyinfra_cilium.kube.transport import ApiError, ApiUnreachableError
from pyinfra_cilium.kube.waiter import poll_until

_PURPOSE = "probe"
_ROLE = "pyinfra-cilium/role"
_PORT = 4240
_LIFE_SECONDS = 180
_SERVER = ["cilium-health-responder", f"--listen={_PORT}"]
# A request of this many bytes fills several packets, even with jumbo frames.
_FULL_SIZE = 40_000
# From Cilium 1.19, a pod's TCP finds its own way around an MTU that is too large. UDP does not.
_DATAGRAM = 10_000
# A Service or a policy takes a moment to reach every node, so a client tries again for this long.
_TRYING_SECONDS = 5
# Each argument is a name for the report, one of the functions, and that function's arguments. A running pod
# is tried only once, since its own policy may well keep the probe out.
_CLIENT = f"""\
ask() {{
  exec 3<>"/dev/tcp/$1/{_PORT}" && printf 'GET /hello HTTP/1.0\\r\\nFill: %0*d\\r\\n\\r\\n' "$2" 0 >&3 &&
    read -r answer <&3 && [[ $answer == HTTP/* ]]
}}
# Nothing listens, so the datagram has arrived whole if the peer refuses it.
datagram() {{
  exec 3<>"/dev/udp/$1/{_PORT}" && dd if=/dev/zero bs={_DATAGRAM} count=1 status=none >&3 &&
    [[ $(read -r 2>&1 <&3) == *refused* ]]
}}
# The first search domain is <namespace>.svc.<cluster domain>. An absolute name is never forwarded upstream.
resolve() {{
  while read -r key domain _; do
    [[ $key == search ]] && exec getent ahosts "kubernetes.default.${{domain#*.}}."
  done </etc/resolv.conf
  false
}}
api() {{ exec 3<>"/dev/tcp/$KUBERNETES_SERVICE_HOST/$KUBERNETES_SERVICE_PORT"; }}
knock() {{ exec 3<>"/dev/tcp/$1/$2"; }}
export -f ask datagram resolve api knock
for check; do
  (
    until timeout 2 bash -c "${{check#* }}"; do
      ((SECONDS < {_TRYING_SECONDS})) && [[ $check != *" knock "* ]] ||
        {{ echo "${{check%% *}} failed" >>/dev/termination-log; exit; }}
      sleep 0.2
    done
    echo "${{check%% *}} ok" >>/dev/termination-log
  ) &
done
wait
"""
_NAMES = {
    "pod": paths.POD,
    "pod6": paths.POD6,
    "large": paths.FULL_SIZE,
    "udp": paths.DATAGRAM,
    "service": paths.SERVICE,
    "dns": paths.DNS,
    "api": paths.API,
}
_PROBES = {"matchLabels": {PURPOSE: _PURPOSE}}
# With this, a default-deny that is sound does not stop the probes. It selects no other pod.
_POLICY: Json = {
    "apiVersion": f"{GROUP}/v2",
    "kind": "CiliumNetworkPolicy",
    "spec": {
        "endpointSelector": _PROBES,
        "ingress": [{"fromEntities": ["cluster"]}],
        "egress": [{"toEntities": ["all"]}],
    },
}
_SERVICE: Json = {
    "apiVersion": "v1",
    "kind": "Service",
    "spec": {"selector": {PURPOSE: _PURPOSE, _ROLE: "server"}, "ports": [{"port": _PORT}]},
}


def build_probe_pod(agents: Json, node: str, command: list[str]) -> Json:
    """An unprivileged pod of the agents' own image, which the node has already."""
    theirs = agents["spec"]["template"]["spec"]
    container = {
        "name": "main",
        "image": theirs["containers"][0]["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "securityContext": UNPRIVILEGED,
        # A quota may insist on these. With no request, the pod fits on a node that is booked out.
        "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "1", "memory": "256Mi"}},
    }
    spec = {
        "nodeName": node,
        "containers": [container],
        "imagePullSecrets": get_nested(theirs, "imagePullSecrets", []),
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    outside_the_mesh = {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"labels": outside_the_mesh}, "spec": spec}


def wait_for_pods(
    read: Callable[[], list[Json]], is_there: Callable[[Json], object], seconds: float
) -> dict[str, Json]:
    """The pods by node, once all are there or have failed, or else when the time is over."""

    def is_over(pods: list[Json]) -> bool:
        return all(is_there(pod) or get_nested(pod, "status.phase") == "Failed" for pod in pods)

    # A rolling change waits for these few pods six times or more, so every late look adds up.
    pods = poll_until(read, is_over, seconds, max_delay=0.2)
    return {pod["spec"]["nodeName"]: pod for pod in pods}


def _is_running(pod: Json) -> bool:
    return bool(get_nested(pod, "status.phase") == "Running" and get_nested(pod, "status.podIPs"))


def _get_report(pod: Json) -> str:
    statuses = get_nested(pod, "status.containerStatuses", [])
    return "".join(get_nested(status, "state.terminated.message", "") for status in statuses)


class PodProbe:
    """One round. `retry_timeout` is how long a pod may take to start.

    `running` has the cluster's own pods that each node's client also connects to. `images` has the
    agent's image on the nodes where that may differ from the DaemonSet's.
    """

    def __init__(
        self,
        api: Api,
        agents: Json,
        nodes: Sequence[str],
        retry_timeout: float,
        running: ByNode,
        images: Mapping[str, str],
    ) -> None:
        self._running, self._images = running, images
        self._api, self._agents, self._nodes, self._retry_timeout = api, agents, nodes, retry_timeout
        self.results: Results = {}
        self.addresses: dict[str, str] = {}
        # The nodes whose kubelet never took notice of its pod.
        self.silent: set[str] = set()
        # Why the cluster lets no probe run, such as a quota.
        self.obstacles: set[str] = set()
        self._scratch: EphemeralResources | None = None
        self._service = ""
        self._servers: dict[str, Json] = {}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Within the block, the servers run and `run_clients` can try them."""
        try:
            with self._record_api_errors():
                self._start_servers()
            yield
        finally:
            if self._scratch:
                self._scratch.remove()

    def run_clients(self) -> Results:
        """Returns the results of the whole round."""
        if self._scratch and self._servers:
            with self._record_api_errors():
                self._run_clients(self._scratch)
        return self.results

    @contextmanager
    def _record_api_errors(self) -> Iterator[None]:
        try:
            yield
        except (ApiError, ApiUnreachableError) as error:
            # The pod network may be what keeps the API server from its webhook.
            if "failed calling webhook" in str(error):
                self.results = {ProbeKey(paths.NEW_POD, node): str(error) for node in self._nodes}
            else:
                self.obstacles.add(str(error))

    def _limit_retries(self) -> AbstractContextManager[None]:
        """A webhook that a change has cut off gives an error that would otherwise be waited out."""
        return self._api.transport.retry_for(_TRYING_SECONDS)

    def _start_servers(self) -> None:
        with self._limit_retries():
            self._scratch = EphemeralResources(
                self._api, NAMESPACE, _PURPOSE, _LIFE_SECONDS, build_probe_pod(self._agents, "", ["true"])
            )
            if self._api.serves(make_collection_ref(GROUP, _POLICY["kind"])):
                self._scratch.add(_POLICY)
            self._service = self._scratch.add(_SERVICE)["spec"]["clusterIP"]
        commands = dict.fromkeys(self._nodes, _SERVER)
        self._servers = self._start_pods(self._scratch, "server", commands, _is_running, self._retry_timeout)
        self.addresses = {node: pod["status"]["podIP"] for node, pod in self._servers.items()}

    def _run_clients(self, scratch: EphemeralResources) -> None:
        ring = [node for node in self._nodes if node in self._servers]
        peers = dict(zip(ring, [*ring[1:], *ring[:1]], strict=True))
        commands = {
            node: [
                "bash",
                "-c",
                _CLIENT,
                "probe",
                *_list_checks(self._servers[peer], self._service, self._running.get(node, [])),
            ]
            for node, peer in peers.items()
        }
        clients = self._start_pods(
            scratch, "client", commands, _get_report, self._retry_timeout + 2 * _TRYING_SECONDS
        )
        for node, client in clients.items():
            for name, _, verdict in (line.partition(" ") for line in _get_report(client).splitlines()):
                path, fault = _get_probe_key(name, node, peers[node])
                self.results[path] = "" if verdict == "ok" else fault

    def _start_pods(
        self,
        scratch: EphemeralResources,
        role: str,
        commands: dict[str, list[str]],
        is_there: Callable[[Json], object],
        seconds: float,
    ) -> dict[str, Json]:
        """Returns the pods that got as far as `is_there` asks, by node."""

        def add(node: str) -> None:
            pod = build_probe_pod(self._agents, node, commands[node])
            pod["metadata"]["labels"][_ROLE] = role
            [container] = pod["spec"]["containers"]
            container["image"] = self._images.get(node, container["image"])
            scratch.add(pod, f"-{role}-{self._nodes.index(node)}")

        def read() -> list[Json]:
            return [pod for pod in scratch.pods() if pod["metadata"]["labels"][_ROLE] == role]

        with self._limit_retries():
            map_concurrently(add, commands)
        pods = wait_for_pods(read, is_there, seconds)
        for node, pod in pods.items():
            if is_there(pod):
                self.results[ProbeKey(paths.NEW_POD, node)] = ""
            elif get_nested(pod, "status.reason"):
                # The kubelet has turned it away, as when the node has all the pods that it may.
                self.obstacles.add(f"{node}: {get_nested(pod, 'status.message')}")
            elif not get_nested(pod, "status.startTime"):
                self.silent.add(node)
            else:
                why = read_last_warning(self._api, Ref.of(pod))
                self.results[ProbeKey(paths.NEW_POD, node)] = why or f"it did not start in {seconds:g} s"
        return {node: pod for node, pod in pods.items() if is_there(pod)}


def _get_probe_key(check: str, node: str, peer: str) -> tuple[ProbeKey, str]:
    """The path that a check of a client stands for, and its fault should the check fail."""
    if check not in _NAMES:
        return ProbeKey(paths.RUNNING_POD, check), f"it no longer takes a connection from a new pod on {node}"
    if _NAMES[check] in (paths.POD, paths.POD6, paths.FULL_SIZE, paths.DATAGRAM):
        return ProbeKey(_NAMES[check], node), f"no answer from a pod on {peer}"
    return ProbeKey(_NAMES[check], node), "no answer to a new pod"


def _list_checks(peer: Json, service: str, running: Sequence[RunningPod]) -> list[str]:
    addresses = [entry["ip"] for entry in peer["status"]["podIPs"]]
    return [
        *(f"{'pod6' if ':' in address else 'pod'} ask {address} 1" for address in addresses),
        f"large ask {addresses[0]} {_FULL_SIZE}",
        f"udp datagram {addresses[0]}",
        f"service ask {service} 1",
        "dns resolve",
        "api api",
        *(f"{pod.name} knock {pod.ip} {pod.port}" for pod in running),
    ]
