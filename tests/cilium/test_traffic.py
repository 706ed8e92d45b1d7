"""When a fault counts, and what is said of it."""

import random

from pyinfra_cilium.cilium.probes import paths
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.cilium.probes.paths import FailureDebouncer, ProbeKey, get_likely_cause
from pyinfra_cilium.core.sampling import sample_evenly
from pyinfra_cilium.kube.pod_diagnostics import extract_error_lines

DNS, POD = ProbeKey(paths.DNS, "a"), ProbeKey(paths.POD, "a")


def test_failure_is_confirmed_when_continuous_and_seen_twice():
    settling = FailureDebouncer(30)
    assert settling.lasting({DNS: "x"}, 0, 40) == {}
    assert settling.lasting({POD: "x"}, 40, 45) == {}
    assert settling.lasting({DNS: "x", POD: "x"}, 45, 69) == {}
    assert settling.lasting({DNS: "x", POD: "y"}, 69, 70) == {POD: "y"}


def test_likely_cause_is_that_of_lowest_failing_layer():
    names = [value for name, value in vars(paths).items() if name.isupper() and isinstance(value, str)]
    assert all(get_likely_cause({ProbeKey(name): "x"}) for name in names)
    assert (
        get_likely_cause({DNS: "x", POD: "x"}) == get_likely_cause({POD: "x"}) != get_likely_cause({DNS: "x"})
    )


def test_sample_is_bounded_and_evenly_distributed():
    rng = random.Random(1)
    for _ in range(200):
        count, most = rng.randrange(1, 300), rng.randrange(1, 30)
        sample = [int(name) for name in sample_evenly({f"{n:03}" for n in range(count)}, most)]
        assert len(set(sample)) == min(count, most)
        assert sample[0] == 0
        assert count - sample[-1] <= count / len(sample) + 1


def test_fatal_log_line_is_extracted_without_usage_text():
    usage = "Usage:\n" + "      --some-flag   What it does\n" * 30
    assert extract_error_lines(f'level=info\nlevel=fatal msg="why"\n{usage}level=info') == [
        'level=fatal msg="why"'
    ]
    assert extract_error_lines(f"unknown flag: --x\n{usage}") == ["unknown flag: --x"]


def test_mid_rollout_baseline_keeps_only_comparable_probes():
    def working(*names):
        return [ProbeKey(name, node) for name in names for node in "abcd"]

    all_paths = working(paths.POD, paths.DNS, paths.DATAGRAM)
    baseline = Baseline(list("abcd"), [*all_paths, ProbeKey(paths.WORKLOADS)])
    judged = {ProbeKey(paths.DNS, "a"), ProbeKey(paths.DNS, "b"), ProbeKey(paths.WORKLOADS)}
    assert set(baseline.restrict_to_ring(["a", "b"], ["a"]).working) == judged | {
        ProbeKey(paths.POD, node) for node in "ab"
    }
    # Node d could not reach the pod on a, which is no reason to blame b now.
    baseline.working.remove(ProbeKey(paths.POD, "d"))
    assert set(baseline.restrict_to_ring(["a", "b"], ["a"]).working) == judged
