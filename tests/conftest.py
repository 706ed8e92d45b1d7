"""Fixtures for tests that need the lab. See lab/README.md."""

from collections.abc import Iterator

import pytest

from lab import sandbox, upstream
from lab.harness import Lab

NEEDS = {  # marker: whether this machine has it, and what it is
    "sandbox": (sandbox.available, "user and mount namespaces (unshare -rm)"),
    "upstream": (lambda: upstream.CLI and upstream.CHARTS, "CILIUM_CLI and CILIUM_CHARTS"),
    "real_operator": (lambda: upstream.OPERATOR, "CILIUM_OPERATOR"),
}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "lab: uses the lab (set from the fixture)")
    config.addinivalue_line("markers", "smoke: the lab test of a deploy that `make test` runs")
    for marker, (_, what) in NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: skipped without {what}")


def pytest_report_header() -> str:
    return upstream.describe()


def pytest_itemcollected(item: pytest.Item) -> None:
    if "running_lab" in getattr(item, "fixturenames", ()):
        item.add_marker("lab")
    for marker, (present, what) in NEEDS.items():
        if item.get_closest_marker(marker) and not present():
            item.add_marker(pytest.mark.skip(reason=f"needs {what}"))


@pytest.fixture(scope="session")
def running_lab() -> Iterator[Lab]:
    with Lab() as lab:
        lab.env["LAB_QUICK_START"] = "1"
        yield lab


@pytest.fixture
def lab(running_lab: Lab) -> Iterator[Lab]:
    """An empty three-node kubeadm cluster, and no hosts yet."""
    running_lab.reset()
    yield running_lab
    running_lab.end_runs()
    errors = running_lab.cluster.simulator_errors()
    assert not errors, errors[0]
