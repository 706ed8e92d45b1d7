"""What the lab tests of the Cilium deploy share."""

import re
import signal

from lab.samples import BGP as BGP
from lab.sim.objects import image

DEPLOY = "deploys/cilium.py"
AGENTS = "/apis/apps/v1/namespaces/kube-system/daemonsets/cilium"
OPERATOR = "/apis/apps/v1/namespaces/kube-system/deployments/cilium-operator"
CONFIG = "/api/v1/namespaces/kube-system/configmaps/cilium-config"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/pyinfra-cilium"
SECRETS = "/api/v1/namespaces/kube-system/secrets"
# Bounds the duration of a run that makes no progress. All other settings keep their defaults.
SHORT_TIMEOUT = {"cilium_timeout": 30}


def run_deploy(lab, data=None, *flags, deploy=DEPLOY, **options):
    """One run, with -y unless `flags` are given."""
    data = SHORT_TIMEOUT | (data or {})
    result = lab.run(deploy, *(flags or ["-y"]), data=data, **options)
    assert "Traceback" not in result.output
    return result


def run_expecting_success(lab, data=None, *flags, **options):
    result = run_deploy(lab, data, *flags, **options)
    assert result.code == 0
    return result.output


def run_expecting_failure(lab, data=None, *flags, **options):
    result = run_deploy(lab, data, *flags, **options)
    assert result.code != 0
    return result.output


def run_without_writes(run, lab, *arguments, **options):
    mark = lab.cluster.mark()
    output = run(lab, *arguments, **options)
    assert lab.cluster.writes(since=mark) == []
    return output


def assert_rejected(lab, data=None, *flags, **options):
    output = run_without_writes(run_expecting_failure, lab, data, *flags, **options)
    assert "nothing was changed" in output
    return output


def run_dry(lab, data=None, **options):
    return run_without_writes(run_expecting_success, lab, data, "--dry", "--diff", **options)


def assert_no_changes(lab, data=None, **options):
    output = run_without_writes(run_expecting_success, lab, data, **options)
    assert ": no change" in output
    assert "Success\n" not in output.partition("--> Results")[0]
    return output


def get_agent_config_values(lab, key):
    """The values of a cilium-config key that the ready agents started with."""
    return {config.get(key) for config in lab.cluster.agent_configs().values()}


def list_cli_verbs(host):
    return [call.split()[0] for call in host.cli_calls()]


def get_release_version(lab):
    return lab.cluster.release()["chart"]["metadata"]["version"]


def get_cilium_objects(lab, plural, api="v2"):
    return {item["metadata"]["name"]: item for item in lab.cluster.items(f"/apis/cilium.io/{api}/{plural}")}


def get_pod_uids(lab):
    return lab.cluster.pod_uids("app.kubernetes.io/part-of=cilium")


def build_config_map(name, namespace="default", **data):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def get_problem_ids(output):
    """The ids in a refusal's list."""
    return set(re.findall(r"^  \[([a-z0-9-]+)\]", output, re.M))


def list_agent_tags(lab):
    return sorted(re.search(":(v[^@]+)", image(pod))[1] for pod in lab.cluster.pods("k8s-app=cilium"))


def list_revision_versions(lab):
    return [revision["chart"]["metadata"]["version"] for revision in lab.cluster.revisions()]


def start_deploy(lab, data, **options):
    return lab.start(DEPLOY, "-y", data=SHORT_TIMEOUT | data, **options)


def kill_run(lab, run, how=signal.SIGKILL):
    """Ends a run and what it started on the host, and spares the next one the wait for its Lease."""
    result = run.kill(how)
    lab.host().kill_commands()
    shorten_lease(lab)
    return result


def shorten_lease(lab):
    if lab.cluster.get(LEASE):
        lab.cluster.patch(LEASE, {"spec": {"leaseDurationSeconds": 1}})
