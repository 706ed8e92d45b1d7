"""Read a cluster into `Observed`, in few round trips and with no list of pods."""

from collections.abc import Mapping

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.inspection import calico
from pyinfra_cilium.cilium.inspection.agents import find_agent_daemon_set
from pyinfra_cilium.cilium.inspection.other_cni import list_config_map_refs, list_other_cni_daemon_sets
from pyinfra_cilium.cilium.names import CONFIG, JOURNAL, LEASE, MIGRATION, NAMESPACE, RBAC, RELEASE
from pyinfra_cilium.cilium.objects.gateway import GATEWAY_GROUP
from pyinfra_cilium.cilium.objects.kinds import POOL
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.addresses import join_endpoint
from pyinfra_cilium.core.concurrency import Task, map_concurrently
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.engine.resume import load_pending_state
from pyinfra_cilium.helm import storage
from pyinfra_cilium.helm.drift import get_persistent_objects
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.api import METADATA_ONLY, Api, make_collection_ref
from pyinfra_cilium.kube.health import get_workload_status
from pyinfra_cilium.kube.lease import get_other_holder
from pyinfra_cilium.kube.objects import Node, Ref
from pyinfra_cilium.kube.read import read_nodes, read_objects, read_pods


def observe_cluster(context: CiliumContext) -> Observed:
    """Read all that the values are derived from, and the objects of the release and of the applier."""
    api, settings = context.api, context.settings

    def listed(group: str, kind: str, namespace: str = "", **selectors: str) -> Task[list[Json]]:
        return Task(lambda: list(api.items(make_collection_ref(group, kind, namespace), **selectors)))

    def release_and_objects() -> tuple[Release | None, Release | None, dict[Ref, Json]]:
        newest, deployed = storage.read_revisions(api, RELEASE, NAMESPACE)
        discovery.result()
        return newest, deployed, _read_live_objects(api, get_persistent_objects(newest) if newest else {})

    # Whatever needs discovery starts after it, or each would ask for it again.
    discovery = Task(lambda: api.served)
    # More reads depend on this one, so it gets a connection that is open already.
    release = Task(release_and_objects)
    version, nodes = Task(api.read, "/version"), Task(read_nodes, api)
    daemon_sets = listed("apps", "DaemonSet")
    kubeadm = Task(api.get, Ref("", "ConfigMap", "kube-system", "kubeadm-config"))
    public = Task(api.get, Ref("", "ConfigMap", "kube-public", "cluster-info"))
    service = Task(api.get, Ref("", "Service", "default", "kubernetes"))
    served = discovery.result()

    ours = Task(context.applier.read)
    needs_services = (
        settings.objects_need("CiliumL2") or settings.bgp_lb_cidr or settings.loadbalancer_ip_pools
    )
    services = Task(read_load_balancers, api) if needs_services else None
    slices = listed(
        "discovery.k8s.io", "EndpointSlice", "default", labelSelector="kubernetes.io/service-name=kubernetes"
    )
    service_cidrs = listed("networking.k8s.io", "ServiceCIDR")
    helm_charts = listed("helm.cattle.io", "HelmChart")
    lease = Task(read_objects, api, [LEASE, JOURNAL, MIGRATION])
    crds = Task(_read_gateway_crds, api) if any(group == GATEWAY_GROUP for group, _ in served) else Task(list)

    newest, deployed, objects = release.result()
    in_namespace = [obj for obj in daemon_sets.result() if obj["metadata"]["namespace"] == NAMESPACE]
    objects |= {Ref.of(obj): obj for obj in (*in_namespace, *helm_charts.result(), *crds.result())}
    objects |= ours.result() | lease.result() | _read_other_cni_objects(api, daemon_sets.result())
    if services or any(ref.kind == POOL for ref in objects):
        objects |= services.result() if services else read_load_balancers(api)
    holder, releases = get_other_holder(objects.get(LEASE), context.run.run_id), [newest] if newest else []
    return Observed(
        pending_state=load_pending_state(
            context.store, objects.get(JOURNAL), releases, holder or context.previous_holder
        ),
        lease_holder=holder,
        hosts=context.run.discovery.list_node_states(nodes.result(), context.run.callers),
        ssh_ports=frozenset(port for shell in context.run.discovery.shells if (port := shell.ssh_port)),
        server=api.config.server,
        cluster_name=api.config.cluster_name,
        context=api.config.context,
        kubeconfig=api.config.path,
        kubernetes=version.result()["gitVersion"],
        served=served,
        nodes=nodes.result(),
        daemon_sets=daemon_sets.result(),
        agent_images=_read_agent_images(api, daemon_sets.result(), nodes.result()),
        kubeadm=_parse_embedded_yaml(kubeadm.result(), "ClusterConfiguration"),
        public_server=_get_public_server(public.result()),
        api_service_ips=tuple(get_nested(service.result(), "spec.clusterIPs", ())),
        api_endpoints=tuple(
            join_endpoint(address, port["port"])
            for piece in slices.result()
            for endpoint in get_nested(piece, "endpoints", [])
            for address in endpoint["addresses"]
            for port in get_nested(piece, "ports", [])
        ),
        service_cidrs=tuple(cidr for obj in service_cidrs.result() for cidr in obj["spec"]["cidrs"]),
        release=newest,
        deployed=deployed,
        config=get_nested(objects.get(CONFIG), "data", {}),
        objects=objects,
    )


def _read_live_objects(api: Api, rendered: Mapping[Ref, Json]) -> dict[Ref, Json]:
    """cilium-config and a release's objects, but for its DaemonSets.

    Its many roles take one request a kind.
    """
    label, value = "app.kubernetes.io/part-of", "cilium"
    roles = {
        ref
        for ref, obj in rendered.items()
        if ref.group == RBAC and get_nested(obj, ("metadata", "labels", label)) == value
    }
    others = Task(
        read_objects,
        api,
        [ref for ref in (CONFIG, *rendered) if ref not in roles and ref.kind != "DaemonSet"],
    )
    kinds = {make_collection_ref(RBAC, ref.kind) for ref in roles}
    listed = map_concurrently(lambda kind: list(api.items(kind, labelSelector=f"{label}={value}")), kinds)
    found = {Ref.of(obj): obj for objects in listed for obj in objects if Ref.of(obj) in roles}
    # A role that the list lacks may only have lost its label.
    return found | read_objects(api, roles - found.keys()) | others.result()


def _read_other_cni_objects(api: Api, daemon_sets: list[Json]) -> dict[Ref, Json]:
    """The objects that tell another CNI's ranges and port."""
    others = list_other_cni_daemon_sets(daemon_sets)
    group, kinds = calico.get_api_group(others, api.served), calico.SETTINGS_KINDS if others else ()
    of_calico = {Ref.of(obj): obj for kind in kinds for obj in api.items(make_collection_ref(group, kind))}
    return of_calico | read_objects(api, list_config_map_refs(others))


def _read_agent_images(api: Api, daemon_sets: list[Json], nodes: list[Node]) -> frozenset[str]:
    agents = find_agent_daemon_set(daemon_sets)
    if not agents or not get_workload_status(Ref.of(agents), agents, [], len(nodes)).rolling:
        return frozenset()
    dead = {node.name for node in nodes if node.dead}
    pods = (pod["spec"] for pod in read_pods(api, agents))
    return frozenset(pod["containers"][0]["image"] for pod in pods if pod.get("nodeName") not in dead)


def read_load_balancers(api: Api) -> dict[Ref, Json]:
    services = api.items(make_collection_ref("", "Service"))
    return {
        Ref.of(service): service for service in services if get_nested(service, "spec.type") == "LoadBalancer"
    }


def _read_gateway_crds(api: Api) -> list[Json]:
    crds = api.items(make_collection_ref("apiextensions.k8s.io", "CustomResourceDefinition"), METADATA_ONLY)
    return [crd for crd in crds if crd["metadata"]["name"].endswith(f".{GATEWAY_GROUP}")]


def _get_public_server(cluster_info: Json | None) -> str:
    clusters = get_nested(_parse_embedded_yaml(cluster_info, "kubeconfig"), "clusters", [])
    return next((get_nested(cluster, "cluster.server", "") for cluster in clusters), "")


def _parse_embedded_yaml(config_map: Json | None, key: str) -> Json:
    return next(iter(yaml_loader.parse_documents(get_nested(config_map, ("data", key), ""), key)), {})
