"""A Service of two replicas, and a client on every node that counts the requests which it loses."""

from tests.e2e.support import build_load_balancer, build_workload

# Each node's client notes the outcome of a new connection, five times a second.
ASK = """trap exit TERM
while sleep 0.2; do
  busybox timeout 2 busybox wget -qO /dev/null "http://$SHOP_SERVICE_HOST/hostname" && echo ok || echo lost
done >>/log/requests & wait"""


def start_workloads(cluster):
    shop = build_workload(
        "Deployment",
        "shop",
        readinessProbe={"tcpSocket": {"port": 8080}, "periodSeconds": 2},
        lifecycle={"preStop": {"sleep": {"seconds": 3}}},
    )
    shop["spec"]["replicas"] = 2
    shop["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 5
    service = build_load_balancer("shop")
    service["spec"]["type"] = "NodePort"
    service["spec"]["ports"][0]["nodePort"] = 30080
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "shop"}}
    budget["spec"] = {"minAvailable": 1, "selector": shop["spec"]["selector"]}
    web = build_workload("DaemonSet", "web", ports=[{"containerPort": 8080, "hostPort": 8081}])
    cluster.apply(shop, service, budget, web, build_load_balancer("web"))
    cluster.kubectl("rollout status deployment/shop daemonset/web --timeout 120s")

    client = build_workload(
        "DaemonSet", "client", command=["sh", "-c", ASK], volumeMounts=[{"name": "log", "mountPath": "/log"}]
    )
    client["spec"]["template"]["spec"]["volumes"] = [{"name": "log", "hostPath": {"path": "/var/log"}}]
    cluster.apply(client)
    cluster.kubectl("rollout status daemonset/client --timeout 60s")


def count_requests(cluster):
    """How many were sent and lost since the last call."""
    lines = [m.run("cat /var/log/requests; : >/var/log/requests") for m in cluster.machines]
    outcomes = "".join(lines).split()
    print(f"{outcomes.count('lost')} of {len(outcomes)} requests from pods were lost")
    return len(outcomes), outcomes.count("lost")
