"""The pure parts of planning."""

import itertools
import random

import pytest
from packaging.version import Version

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.planner.upgrade_path import plan_cilium_path
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.versions import MINORS
from pyinfra_cilium.core.diff import diff_fields
from pyinfra_cilium.core.findings import PreflightError
from pyinfra_cilium.core.nested_dict import contains, project_fields
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.diff import diff_object
from pyinfra_cilium.kube.health import get_max_unavailable, get_workload_status
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import remove_hand_edits


def generate_tree(rng, depth=3):
    kind = rng.randrange(5 if depth else 3)
    if kind == 3:
        return {rng.choice("abc"): generate_tree(rng, depth - 1) for _ in range(rng.randrange(3))}
    if kind == 4:
        names = rng.sample("xyz", rng.randrange(1, 4))
        return [{"name": name, "a": generate_tree(rng, depth - 1)} for name in names]
    return [rng.randrange(2, 4), rng.choice("pq"), [rng.choice("pq")]][kind]


def test_a_diff_is_empty_exactly_for_equal_trees():
    rng = random.Random(1)
    for _ in range(3000):
        old, new = ({"spec": generate_tree(rng)} for _ in range(2))
        assert bool(list(diff_fields(old, new))) == (old != new), (old, new)
        assert contains(old, project_fields(old, new))


def test_list_items_are_found_by_name():
    old, new = (
        {"peers": [{"name": "r0"}, {"name": "r1", "asn": asn}][:: 1 if asn == 1 else -1]} for asn in (1, 2)
    )
    assert list(diff_fields(old, new)) == ['peers order: ["r0", "r1"] → ["r1", "r0"]', "peers[r1].asn: 1 → 2"]


def test_a_secret_shows_only_which_keys_change():
    ref = Ref("", "Secret", "default", "login")
    line = diff_object(
        ref, {"data": {"a": "b2xk", "b": "c2FtZQ=="}}, {"data": {"a": "bmV3", "b": "c2FtZQ=="}}
    )
    assert line.fields == ("data.a: (hidden) → (hidden)",)


def test_upgrade_path_is_monotonic_and_skips_no_minor():
    versions = [f"1.{minor}.{patch}" for _, minor in MINORS for patch in (0, 3, 30)]
    for running, target in itertools.product(versions, repeat=2):
        stops, findings = plan_cilium_path(running, Desired(Settings(set()), target, {}), Observed())
        down = Version(target) < Version(running)
        assert [finding.id for finding in findings] == (["downgrade"] if down else [])
        assert stops[-1] == target
        assert [running, *stops] == sorted([running, *stops], key=Version, reverse=down)
        assert all(
            abs(get_minor(a)[1] - get_minor(b)[1]) <= 1 for a, b in itertools.pairwise([running, *stops])
        )


def test_a_daemon_set_is_ready_exactly_when_all_pods_on_live_nodes_are_new_and_available():
    rng = random.Random(2)
    for _ in range(2000):
        nodes = [
            (rng.random() < 0.3, rng.random() < 0.8, rng.random() < 0.8) for _ in range(rng.randrange(1, 5))
        ]
        workload = {
            "metadata": {"generation": 2, "annotations": {"deprecated.daemonset.template.generation": "2"}},
            "spec": {"selector": {"matchLabels": {"app": "a"}}},
            "status": {
                "observedGeneration": 2,
                "desiredNumberScheduled": len(nodes),
                "updatedNumberScheduled": sum(new for _, new, _ in nodes),
                "numberAvailable": sum(up for _, _, up in nodes),
            },
        }
        stranded = [
            {
                "metadata": {"labels": {"app": "a", "pod-template-generation": "2" if new else "1"}},
                "spec": {"nodeName": f"node{at}"},
                "status": {"conditions": [{"type": "Ready", "status": str(up)}]},
            }
            for at, (dead, new, up) in enumerate(nodes)
            if dead
        ]
        live = [new and up for dead, new, up in nodes if not dead]
        assert get_workload_status(AGENTS, workload, stranded, len(live)).ready == (bool(live) and all(live))
        workload["metadata"]["generation"] = 3
        assert not get_workload_status(AGENTS, workload, stranded, len(live)).ready


@pytest.mark.parametrize(("budget", "count"), [(2, 2), ("25%", 3), (0, 1)])
def test_max_unavailable_is_rounded_up_to_at_least_one(budget, count):
    assert (
        get_max_unavailable({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": budget}}}}, 10)
        == count
    )


def test_only_fields_owned_solely_by_hand_edits_are_removed():
    def peers(*names):
        return {f'k:{{"name":"{name}"}}': {".": {}, "f:name": {}} for name in names}

    entries = [
        {"manager": "pyinfra-cilium", "fieldsV1": {"f:spec": {"f:peers": peers("ours"), "f:shared": {}}}},
        {
            "manager": "kubectl-edit",
            "fieldsV1": {"f:spec": {".": {}, "f:peers": peers("added"), "f:shared": {}, "f:own": {}}},
        },
        {"manager": "autoscaler", "fieldsV1": {"f:spec": {"f:replicas": {}}}},
    ]
    spec = {"peers": [{"name": "ours"}, {"name": "added"}], "shared": 1, "own": 2, "replicas": 3}
    result = remove_hand_edits(
        {"apiVersion": "apps/v1", "metadata": {"managedFields": entries}, "spec": spec}
    )
    assert result["spec"] == {"peers": [{"name": "ours"}], "shared": 1, "replicas": 3}


def test_format_1_of_the_record_is_read_whole_and_a_later_one_is_refused():
    stored = {
        "format": 1,
        "revision": 4,
        "wanted": "aa",
        "sent": "b87ab0f3011f985e81f823c773906226",
        "gateway": "none",
        "fallback": 3,
        "sick": {"DaemonSet/kube-system/cilium": 1},
        "host": "cp1",
        "run": "0123456789ab",
    }
    release = Release(
        "cilium", "kube-system", 4, "deployed", "1.19.5", {"MTU": 1400.0, "pyinfraCilium": stored}
    )
    assert record.add_release_metadata({}, record.parse_release_metadata(release))[
        "pyinfraCilium"
    ] == stored | {
        "user": "",
        "undone": "",
        "written": [],
        "together": False,
    }
    assert record.is_in_progress(release, "ana@laptop (pid 1, run 0123456789ab)")
    assert not record.is_in_progress(release, "")
    assert record.is_written_by_us(release)
    assert record.is_pristine(release)
    stored["format"] = 3
    with pytest.raises(PreflightError, match="upgrade this package"):
        record.parse_release_metadata(release)
