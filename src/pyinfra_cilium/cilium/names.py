"""What Cilium and our own marks are called in a cluster."""

from pyinfra_cilium.kube.objects import Ref

RELEASE = "cilium"
NAMESPACE = "kube-system"
AGENTS = Ref("apps", "DaemonSet", NAMESPACE, "cilium")
ENVOY = Ref("apps", "DaemonSet", NAMESPACE, "cilium-envoy")
OPERATOR = Ref("apps", "Deployment", NAMESPACE, "cilium-operator")
CONFIG = Ref("", "ConfigMap", NAMESPACE, "cilium-config")
LEASE = Ref("coordination.k8s.io", "Lease", "kube-system", "pyinfra-cilium")
JOURNAL = Ref("", "Secret", "kube-system", "pyinfra-cilium-journal")
MIGRATION = Ref("", "ConfigMap", "kube-system", "pyinfra-cilium-migration")
RBAC = "rbac.authorization.k8s.io"
ETCD_SECRET = Ref("", "Secret", "kube-system", "cilium-etcd-secrets")


# What progress lines call these workloads.
DISPLAY_NAMES = {
    AGENTS: "agents",
    Ref("apps", "DaemonSet", NAMESPACE, "cilium-pre-flight-check"): "image pulls",
    Ref("apps", "Deployment", NAMESPACE, "cilium-pre-flight-check"): "policy validation",
}
