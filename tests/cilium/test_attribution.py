"""Which unready pods count against a change, and the resources of a probe pod."""

import random
from dataclasses import replace

import pytest
from kubernetes.utils import parse_quantity

from pyinfra_cilium.cilium.probes.attribution import attribute_unready_pods
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.cilium.probes.paths import DNS, FailureDebouncer, ProbeKey
from pyinfra_cilium.kube.limit_ranges import fit_limit_ranges

ON_CANARY = {"is_mid_rollout": True, "affected_nodes": frozenset({"canary"})}


def build_pod(name, application, node="other", is_ready=False, exit_code=None, reason="Error"):
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": application, "controller": True}
    end = {"terminated": {"exitCode": exit_code, "reason": reason}} if exit_code else {}
    container = {"ready": is_ready, "state": {"waiting": {}}, "lastState": end}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "uid": name, "ownerReferences": [owner]},
        "spec": {"nodeName": node},
        "status": {
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [container],
        },
    }


@pytest.mark.parametrize(
    ("lost", "options", "is_regression"),
    [
        ([build_pod("a", "small"), build_pod("b", "small")], {}, True),
        ([build_pod("a", "small")], {}, True),
        ([build_pod("a", "large")], {}, False),
        ([build_pod(name, "large") for name in "abc"], {}, True),
        ([build_pod("a", "small", exit_code=3)], {}, False),
        ([build_pod("a", "small", exit_code=3)], {"has_new_policies": True}, True),
        ([build_pod("a", "small", exit_code=137)], {}, True),
        ([build_pod("a", "small", exit_code=137, reason="OOMKilled")], {}, False),
        ([build_pod(name, "small", exit_code=1) for name in "ab"], {}, True),
        ([build_pod(name, "small", exit_code=1) for name in "ab"], ON_CANARY, False),
        ([build_pod(name, "small", "canary", exit_code=1) for name in "ab"], ON_CANARY, True),
        ([build_pod(name, "small", "dead") for name in "ab"], {}, False),
    ],
)
def test_lost_pods_are_regression_only_with_evidence(lost, options, is_regression):
    pods = [*lost, *(build_pod(f"p{index}", "large", is_ready=True) for index in range(200))]
    baseline = replace(Baseline([], ready_pods=[pod["metadata"]["uid"] for pod in pods]), **options)
    related, _ = attribute_unready_pods(pods, baseline, {"dead"}, ())
    assert bool(related) == is_regression


def test_round_that_could_not_run_neither_erases_nor_confirms_failure():
    settling, failure = FailureDebouncer(30), {ProbeKey(DNS, "a"): "no answer"}
    assert settling.lasting(failure, 0, 5) == {}
    assert settling.lasting({}, 5, 40, unmeasured=["a"]) == {}
    assert settling.lasting(failure, 40, 45) == failure


def test_pod_meets_any_satisfiable_limit_range():
    rng = random.Random(1)
    pod = {"spec": {"containers": [{"resources": {"requests": {"cpu": "0"}, "limits": {"cpu": "1"}}}]}}
    for _ in range(200):
        low, high = sorted(rng.randrange(1, 3000) for _ in range(2))
        bounds = {"min": {"cpu": f"{low}m"}, "max": {"cpu": f"{high}m"}, "maxLimitRequestRatio": {"cpu": "1"}}
        rule = dict(rng.sample(sorted(bounds.items()), rng.randrange(1, 4))) | {"type": "Container"}
        [container] = fit_limit_ranges(pod, [{"spec": {"limits": [rule]}}])["spec"]["containers"]
        request, limit = (
            parse_quantity(container["resources"][k]["cpu"]) * 1000 for k in ("requests", "limits")
        )
        assert request == limit
        assert "min" not in rule or request >= low
        assert "max" not in rule or limit <= high
