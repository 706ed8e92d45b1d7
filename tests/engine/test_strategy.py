"""The order and the size of waves, and the hold that makes them possible."""

import copy
import random

import pytest
import yaml

from pyinfra_cilium.cilium.steps.release import STRATEGIES
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.core.sampling import sample_in_order
from pyinfra_cilium.engine.strategy import RolloutStrategy, compute_max_unavailable, order_nodes
from pyinfra_cilium.helm import update_strategy
from pyinfra_cilium.kube.objects import Node

OWN = {"updateStrategy": {"rollingUpdate": {"maxUnavailable": "30%"}}}


@pytest.mark.parametrize(
    ("stated", "values", "nodes", "max_unavailable"),
    [
        (None, {}, 3, 2),
        (None, {}, 101, 11),
        (None, {}, 1000, 50),
        (None, OWN, 10, 3),
        ("7", OWN, 10, 7),
        ("1%", {}, 3, 1),
    ],
)
def test_max_unavailable_follows_setting_then_values_then_default(stated, values, nodes, max_unavailable):
    assert compute_max_unavailable(stated, values, nodes) == max_unavailable


def test_wave_size_doubles_up_to_limit():
    strategy = RolloutStrategy(["a"], has_canary=True, max_unavailable=10)
    assert strategy.list_wave_sizes(40) == [1, 2, 4, 8, 10, 10, 5]
    assert [strategy.get_wave_number(done, 40) for done in (0, 1, 2, 3, 39, 40)] == [1, 2, 2, 3, 7, 7]


def test_each_kernel_architecture_and_zone_is_updated_and_probed_early():
    rng = random.Random(1)
    for _ in range(100):
        nodes = [
            Node(
                f"n{number}",
                kernel=rng.choices(["6.1", "6.8", "5.15"], [90, 5, 5])[0],
                labels={
                    "topology.kubernetes.io/zone": rng.choice("abc"),
                    "kubernetes.io/arch": rng.choices(["amd64", "arm64"], [99, 1])[0],
                },
            )
            for number in range(rng.randrange(1, 200))
        ]
        canary = rng.choice(nodes).name
        order = order_nodes(nodes, canary)
        assert (order[0], sorted(order)) == (canary, sorted(node.name for node in nodes))
        early = [node for node in nodes if node.name in order[:6]]
        for trait in (lambda n: n.kernel, *(lambda n, key=key: n.labels[key] for key in nodes[0].labels)):
            assert set(map(trait, early)) == set(map(trait, nodes))
        sample = sample_in_order(order, order, 20)
        assert (sample[:6], len(set(sample))) == (order[:6], min(20, len(order)))


@pytest.mark.parametrize(
    "values",
    [
        {},
        OWN,
        {"envoy": {}},
        {"updateStrategy": None},
        {"envoy": {"enabled": True, "updateStrategy": {"type": "RollingUpdate"}}},
        {"updateStrategy": {"type": "OnDelete"}},
    ],
)
def test_removing_override_restores_original_values(values):
    def rendered(values):
        def daemon_set(name, path):
            spec = {"updateStrategy": {"type": get_nested(values, (*path, "type"), "RollingUpdate")}}
            return {
                "apiVersion": "apps/v1",
                "kind": "DaemonSet",
                "metadata": {"name": name, "labels": {"a": "OnDelete"}},
                "spec": spec,
            }

        return yaml.safe_dump_all([daemon_set(name, path) for name, path in STRATEGIES.items()])

    held = update_strategy.apply_on_delete_override(copy.deepcopy(values), STRATEGIES)
    assert rendered(held).count("type: OnDelete") == 2
    payload = {"config": held, "manifest": rendered(held)}
    update_strategy.remove_on_delete_override(payload)
    assert payload == {"config": values, "manifest": rendered(values)}
