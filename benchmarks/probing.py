"""A rolling change on three real nodes, beside the CLI's. benchmarks/README.md says how to run it."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lab import upstream
from lab.real import images, router
from lab.real.cluster import RealCluster
from lab.samples import BGP

ROUNDS = 3
# Agents go on compiling their datapath after they are Ready, which would be charged to the next side.
REST_SECONDS = 20


def seconds_for(cluster: RealCluster, number: int, *, verify: bool) -> float:
    """Each number is a new annotation, which restarts the agents."""
    data = BGP | {
        "cilium_chart": f"{upstream.CHARTS}/cilium-{images.NEW}.tgz",
        "cilium_extra_values": {"podAnnotations": {"change": str(number)}},
        "cilium_verify": verify,
    }
    began = time.monotonic()
    result = cluster.start("deploys/cilium.py", data, "-y").wait(600)
    if result.code:
        raise SystemExit(result)
    return time.monotonic() - began


def seconds_for_cli(cluster: RealCluster, number: int) -> float:
    first = cluster.machines[0]
    first.path("/root/chart.tgz").write_bytes(Path(f"{upstream.CHARTS}/cilium-{images.NEW}.tgz").read_bytes())
    first.run("cd; tar xf chart.tgz")
    change = f"--reuse-values --set-string podAnnotations.change={number}"
    began = time.monotonic()
    first.run(f"cd; cilium upgrade --chart-directory cilium {change} --wait")
    return time.monotonic() - began


def compare(cluster: RealCluster) -> None:
    sides: dict[str, Callable[[int], float]] = {
        "cilium upgrade --wait": partial(seconds_for_cli, cluster),
        "without probes": partial(seconds_for, cluster, verify=False),
        "with probes": partial(seconds_for, cluster, verify=True),
    }
    numbers = itertools.count()

    def after_a_rest(side: Callable[[int], float]) -> float:
        time.sleep(REST_SECONDS)
        return side(next(numbers))

    rounds = [[after_a_rest(side) for side in sides.values()] for _ in range(ROUNDS)]
    for name, times in zip(sides, zip(*rounds, strict=True), strict=True):
        each = ", ".join(f"{one:.1f}" for one in times)
        print(f"{name}: median {statistics.median(times):.1f} s ({each})")


if __name__ == "__main__":
    daemons = router.start()
    with RealCluster() as real:
        real.boot()
        seconds_for(real, -1, verify=True)
        compare(real)
