"""A web server on every node, and the checks of it that owe nothing to the product's own probes."""

import contextlib
import json
import socket
import time

from lab import upstream
from lab.process import LabError, wait_for
from lab.real import images, router
from lab.samples import BGP

DEPLOY = "deploys/cilium.py"
URL = "http://198.51.100.0/hostname"


def build_settings(version=images.NEW, base=BGP, values=None, **more):
    chart = {"cilium_chart": str(upstream.CHARTS), "cilium_version": version}
    return {**base, **chart, "cilium_extra_values": values or {}, **more}


def install_with_cli(cluster, version, flags, values=None):
    """Run a plain `cilium install`. The CLI embeds neither version, and the nodes reach no repository."""
    first = cluster.machines[0]
    first.path("/root/chart.tgz").write_bytes((upstream.CHARTS / f"cilium-{version}.tgz").read_bytes())
    script = f"cd; tar xf chart.tgz; cat >values.json; cilium install --chart-directory cilium {flags}"
    first.run(script, json.dumps(values or {}))


def run_deploy(cluster, data, *flags, deploy=DEPLOY):
    began = time.monotonic()
    result = cluster.start(deploy, data, "-y", *flags).wait(900)
    print(f"{result}\nthat took {time.monotonic() - began:.1f} s")
    assert "Traceback" not in result.output
    return result


def run_expecting_success(cluster, data, **options):
    result = run_deploy(cluster, data, **options)
    assert result.code == 0
    return result.output


def run_expecting_failure(cluster, data, **options):
    result = run_deploy(cluster, data, **options)
    assert result.code != 0
    return result.output


def build_workload(kind, name, **container):
    labels = {"app": name}
    pod = {
        "containers": [{"name": name, "image": images.WEB, **container}],
        "terminationGracePeriodSeconds": 1,
    }
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def build_load_balancer(name):
    spec = {"type": "LoadBalancer", "selector": {"app": name}, "ports": [{"port": 80, "targetPort": 8080}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def start_web(cluster, url=URL):
    cluster.apply(
        build_workload("DaemonSet", "web", ports=[{"containerPort": 8080}]), build_load_balancer("web")
    )
    cluster.kubectl("rollout status daemonset/web --timeout 120s")
    wait_for(lambda: router.answers(url), 60, 0.5)


def accepts_ssh(machine):
    with contextlib.suppress(OSError), socket.create_connection((machine.address, 22), 1):
        return True
    return False


def _list_failing_paths(cluster, url):
    on = [machine for machine in cluster.machines if machine.is_on]
    pods = cluster.get("pods --selector app=web")["items"]
    first, *others = [pod for pod in pods if pod["spec"]["nodeName"] in {machine.name for machine in on}]
    addresses = [entry["ip"] for pod in others for entry in pod["status"].get("podIPs", [{"ip": "none"}])]
    targets = [f"[{ip}]:8080" if ":" in ip else f"{ip}:8080" for ip in addresses]
    dead = [f"SSH to {machine.name}" for machine in on if not accepts_ssh(machine)]
    for target in (*targets, "web.default.svc.cluster.local."):
        try:
            cluster.kubectl(f"exec {first['metadata']['name']} -- curl -sfm 3 'http://{target}/hostname'")
        except LabError:
            dead.append(target)
    return dead if router.answers(url) else [*dead, url]


def assert_traffic_flows(cluster, url=URL, seconds=10):
    deadline = time.monotonic() + seconds
    while (dead := _list_failing_paths(cluster, url)) and time.monotonic() < deadline:
        time.sleep(1)
    assert dead == []


def get_agent_uids(cluster):
    return {pod["metadata"]["uid"] for pod in cluster.get("pods -n kube-system -l k8s-app=cilium")["items"]}


def build_policy(name, **spec):
    kind = "CiliumClusterwideNetworkPolicy"
    return {"apiVersion": "cilium.io/v2", "kind": kind, "metadata": {"name": name}, "spec": spec}


def build_port_rule(*ports):
    return {"toPorts": [{"ports": [{"port": str(port), "protocol": "ANY"} for port in ports]}]}


def kill_at(cluster, text, data, deploy=DEPLOY):
    run = cluster.start(deploy, data, "-y")
    run.wait_for_output(text, 400)
    print(run.kill())
    # This spares the next run its wait for the Lease.
    patch = json.dumps({"spec": {"leaseDurationSeconds": 1}})
    cluster.kubectl("-n kube-system patch lease pyinfra-cilium --type merge --patch-file /dev/stdin", patch)
