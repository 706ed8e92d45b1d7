"""The hosts and faults that a fixture needs, both for its capture and for its tests."""

from lab import istio
from lab.harness import UNSET
from lab.node import Node
from lab.sim.objects import is_agent
from lab.standin.k3s import K3s

CILIUM, ISTIO, K3S = "deploys/cilium.py", "deploys/istio.py", "deploys/k3s.py"
MIGRATE, UNINSTALL = "deploys/migrate.py", "deploys/uninstall.py"
MIGRATION_LABEL = "io.cilium.migration/cilium-default"


# Each `inject_*` function takes the cluster.


def inject_no_fault(cluster):
    """All pods and probes work."""


def inject_debug_agent_crash(cluster):
    cluster.faults.crash(lambda pod, config: is_agent(pod) and config["debug"] == "true")


def inject_debug_agent_stall(cluster):
    cluster.faults.stall(lambda pod, config: is_agent(pod) and config["debug"] == "true")


def inject_debug_probe_failure(cluster):
    cluster.faults.drop("pod", lambda _, config: config["debug"] == "true")


def inject_debug_canary_probe_failure(cluster):
    def has_debug_agent(pod, _):
        return cluster.agent_configs().get(pod["spec"]["nodeName"], {}).get("debug") == "true"

    cluster.faults.drop("api", has_debug_agent)


def inject_added_object_probe_failure(cluster):
    cluster.faults.drop("pod", lambda *_: cluster.get("/api/v1/namespaces/default/configmaps/added"))


def inject_kube_proxy_dependency(cluster):
    path = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy"
    cluster.faults.drop("service", lambda *_: not cluster.get(path))


def inject_migrated_node_probe_failure(cluster):
    cluster.faults.drop("pod", lambda *_: cluster.items(f"/api/v1/nodes?labelSelector={MIGRATION_LABEL}"))


def inject_istiod_crash(cluster):
    cluster.faults.crash(lambda pod, _: "CHANGED" in str(pod["spec"]))


class Environment:
    """The hosts of one fixture. `exit_stack` owns their namespaces and servers."""

    def __init__(self, lab, exit_stack, deploy, data, node_hosts):
        self.lab, self.deploy, self.data = lab, deploy, data
        self.nodes = {}
        self.hosts = [lab.host("cp1")]
        # Host data that depends on the lab's ports and paths, and so is not in the fixture.
        self.lab_data = {}
        if deploy == ISTIO:
            istio.give_helm(lab.host())
            self.lab_data = istio.publish(lab.mirror, data["istio_version"])
        elif deploy == K3S:
            k3s = K3s(lab)
            exit_stack.callback(k3s.stop)
            k3s.publish(data["k3s_version"])
            self.hosts = [(k3s.host("s1"), {"k3s_role": "server"}), (k3s.host("a1"), {"k3s_role": "agent"})]
            self.lab_data = {"k3s_download_url": k3s.download_url, "cilium_bin_dir": UNSET}
        for name, state in node_hosts.items():
            host = lab.host(name, cluster=None)
            node = self.nodes[name] = exit_stack.enter_context(Node(lab.folder / f"namespace-{name}", host))
            self.hosts.append(host)
            for index, link in enumerate(state["links"]):
                node.sh(f"ip link add {link} type veth peer name peer{index}")
            for file_name in state["cni_files"]:
                (node.cni / file_name).touch()

    def restore_cluster(self, fixture, inject_fault, time_offset):
        """A killed run's Lease is shortened, so that the next run does not wait 15 s for it to expire."""
        cluster = self.lab.cluster

        def inject_faults(faults):
            if fixture.deploy == MIGRATE:
                faults.other_cni()
            inject_fault(cluster)

        cluster.restore_snapshot(fixture.snapshot, inject_faults, time_offset)
        for obj in fixture.snapshot.objects.values():
            if obj["kind"] == "Lease":
                cluster.patch(cluster.path(obj), {"spec": {"leaseDurationSeconds": 1}})

    def get_run_options(self, data):
        """The keywords of `Lab.start` for an inventory with `data`."""
        return {"data": self.lab_data | data, "hosts": self.hosts, "cli": self.deploy != K3S}

    def read_node_hosts(self):
        def read_links(node):
            names = (line.split()[0].partition("@")[0] for line in node.sh("ip -brief link").splitlines())
            return sorted(name for name in names if name.startswith(("cni", "flannel", "kube", "cilium")))

        return {
            name: {"links": read_links(node), "cni_files": sorted(file.name for file in node.cni.iterdir())}
            for name, node in self.nodes.items()
        }
