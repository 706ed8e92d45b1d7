"""The objects that kubeadm or k3s leave in a cluster that has no CNI yet."""

import base64
import ipaddress
import json

import yaml

from lab.api import Obj
from lab.sim.objects import now

ENDPOINT = "api.lab.test:6443"
POD_RANGES = {"kubeadm": "10.244.0.0/16", "k3s": "10.42.0.0/16", "bare": None}


def ready_condition(status: str) -> Obj:
    reason, message = {
        "True": ("KubeletReady", "kubelet is posting ready status"),
        "False": ("KubeletNotReady", "container runtime network not ready: cni plugin not initialized"),
        "Unknown": ("NodeStatusUnknown", "Kubelet stopped posting node status."),
    }[status]
    return {
        "type": "Ready",
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": now(),
    }


def node(
    number: int,
    flavor: str,
    version: str,
    kubelet_port: int,
    *,
    kube_proxy: bool = True,
    kernel: str = "6.8.0",
    arch: str = "amd64",
    os_image: str = "Ubuntu 24.04 LTS",
    control_plane: bool = False,
    address: str | None = None,
    labels: dict[str, str] | None = None,
) -> Obj:
    name, k3s = f"node{number}", flavor == "k3s"
    own = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": arch}
    annotations, spec = {}, {}
    if control_plane:
        own["node-role.kubernetes.io/control-plane"] = "true" if k3s else ""
    if k3s:
        own["node.kubernetes.io/instance-type"] = "k3s"
        server = ["server", "--flannel-backend", "none", "--disable-network-policy"]
        server += [] if kube_proxy else ["--disable-kube-proxy"]
        annotations["k3s.io/node-args"] = json.dumps(server if control_plane else ["agent"])
    if (pods := POD_RANGES[flavor]) and number <= 256:  # a /16 holds no more
        cidr = f"{ipaddress.ip_network(pods)[256 * (number - 1)]}/24"
        spec = {"podCIDR": cidr, "podCIDRs": [cidr]}
    room = {"cpu": "8", "memory": "32Gi", "pods": "110", "ephemeral-storage": "100Gi"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": own | (labels or {}), "annotations": annotations},
        "spec": spec,
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [ready_condition("False")],
            "addresses": [
                {
                    "type": "InternalIP",
                    "address": address or str(ipaddress.ip_address("127.0.0.10") + number),
                },
                {"type": "Hostname", "address": name},
                {"type": "InternalDNS", "address": "localhost"},
            ],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
            "nodeInfo": {
                "kernelVersion": kernel,
                "architecture": arch,
                "operatingSystem": "linux",
                "osImage": os_image,
                "containerRuntimeVersion": "containerd://2.1.4",
                "kubeletVersion": version + ("+k3s1" if k3s else ""),
            },
        },
    }


def kubeadm(version: str, ca: bytes, kube_proxy: bool) -> list[Obj]:
    configuration = {
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "clusterName": "kubernetes",
        "kubernetesVersion": version,
        "controlPlaneEndpoint": ENDPOINT,
        "networking": {
            "dnsDomain": "cluster.local",
            "podSubnet": POD_RANGES["kubeadm"],
            "serviceSubnet": "10.96.0.0/12",
        },
    }
    cluster = {"server": f"https://{ENDPOINT}", "certificate-authority-data": base64.b64encode(ca).decode()}
    info = {"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]}
    objects = [
        _config_map("kube-system", "kubeadm-config", "ClusterConfiguration", configuration),
        _config_map("kube-public", "cluster-info", "kubeconfig", info),
    ]
    labels = {"k8s-app": "kube-proxy"}
    pod = {
        "hostNetwork": True,
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "kube-proxy", "image": f"registry.k8s.io/kube-proxy:{version}"}],
    }
    proxy = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"namespace": "kube-system", "name": "kube-proxy", "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
    return [*objects, proxy] if kube_proxy else objects


def _config_map(namespace: str, name: str, key: str, content: Obj) -> Obj:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"namespace": namespace, "name": name},
        "data": {key: yaml.safe_dump(content)},
    }
