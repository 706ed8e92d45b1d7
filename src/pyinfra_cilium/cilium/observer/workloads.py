"""What the cluster's own pods show about the network."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.names import CONFIG
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.values.derived import POOLS
from pyinfra_cilium.core.addresses import covers, parse_networks, split_words
from pyinfra_cilium.core.findings import format_count
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import METADATA_ONLY, Api, make_collection_ref
from pyinfra_cilium.kube.ephemeral import PURPOSE
from pyinfra_cilium.kube.health import get_condition
from pyinfra_cilium.kube.objects import Ref, get_namespaced_name

# This much of a UID tells pods apart, and keeps the list of a large cluster small.
_ID_LENGTH = 8
# These are on the host's network. Each node has them, so they are much of what a large cluster would list.
_NO_NODE_DAEMONS = "k8s-app notin (cilium,cilium-envoy,kube-proxy)"


def _list_running_pods(api: Api, **selectors: str) -> Iterator[Json]:
    pods = api.items(make_collection_ref("", "Pod"), fieldSelector="status.phase=Running", **selectors)
    return (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])


def get_short_uid(pod: Json) -> str:
    return str(pod["metadata"]["uid"][:_ID_LENGTH])


def list_application_pods(api: Api) -> Iterator[Json]:
    """Cilium's own pods are large and many, and the rollout judges them."""
    return _list_running_pods(api, labelSelector="app.kubernetes.io/part-of!=cilium")


def list_ready_pod_ids(api: Api) -> list[str]:
    """Those that are meant to keep running."""
    pods = (pod for pod in list_application_pods(api) if pod["spec"]["restartPolicy"] == "Always")
    return [get_short_uid(pod) for pod in pods if get_condition(pod, "Ready") == "True"]


def list_networked_pods(api: Api, node: str = "") -> Iterator[Json]:
    """The pods that have an address from some CNI, our own probes apart."""
    fields = "status.phase!=Succeeded,status.phase!=Failed" + (f",spec.nodeName={node}" if node else "")
    for pod in api.items(make_collection_ref("", "Pod"), fieldSelector=fields, labelSelector=f"!{PURPOSE}"):
        if get_nested(pod, "status.podIP") and not pod["spec"].get("hostNetwork"):
            yield pod


def is_cilium_address(config: Config, address: str) -> bool:
    pools = parse_networks(word for path in POOLS.values() for word in split_words(config.get(path)))
    return any(covers(pool, own) for pool in pools for own in parse_networks([address]))


def list_old_pods(api: Api, config: Config, node: str = "") -> list[Json]:
    return [
        pod for pod in list_networked_pods(api, node) if not is_cilium_address(config, pod["status"]["podIP"])
    ]


def has_dns(api: Api) -> bool:
    """Some installers add the cluster's DNS only after its network."""
    return any(_list_running_pods(api, labelSelector="k8s-app=kube-dns"))


class Unmanaged(NamedTuple):
    """Pods with an address that Cilium does not know."""

    # These were there before Cilium, so they got it from an earlier network.
    earlier: list[Ref]
    later: list[Ref]


def find_unmanaged_pods(api: Api, agents: Json) -> Unmanaged:
    found = Unmanaged([], [])
    config = api.get(CONFIG._replace(namespace=Ref.of(agents).namespace))
    if get_nested(config, "data.disable-endpoint-crd") == "true":
        return found
    managed = {
        get_namespaced_name(end)
        for end in api.items(make_collection_ref(GROUP, "CiliumEndpoint"), METADATA_ONLY)
    }
    # An agent takes some seconds to publish a new pod.
    settled = f"{datetime.now(UTC) - timedelta(minutes=1):%Y-%m-%dT%H:%M:%SZ}"
    for pod in _list_running_pods(api, labelSelector=_NO_NODE_DAEMONS):
        created = pod["metadata"]["creationTimestamp"]
        if (
            not get_nested(pod, "status.podIP")
            or pod["spec"].get("hostNetwork")
            or get_namespaced_name(pod) in managed
        ):
            continue
        if created <= agents["metadata"]["creationTimestamp"]:
            found.earlier.append(Ref.of(pod))
        elif created < settled:
            found.later.append(Ref.of(pod))
    return found


def format_restart_advice(unmanaged: list[Ref]) -> list[str]:
    if not unmanaged:
        return []
    by_namespace = defaultdict(list)
    for pod in unmanaged:
        by_namespace[pod.namespace].append(pod.name)
    return [
        f"Cilium does not manage {format_count(len(unmanaged), 'pod')} of an earlier network, which may now "
        "have "
        "none. These commands restart them; a pod without a controller must then be made anew:",
        *(f"kubectl -n {space} delete pod {' '.join(names)}" for space, names in by_namespace.items()),
    ]
