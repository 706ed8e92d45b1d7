"""Real nodes. `make e2e` runs these tests in a network namespace with no route out."""

import socket

import pytest

from lab.real import router


@pytest.fixture(scope="session", autouse=True)
def network():
    daemons = router.start()
    # The nodes' resolver never answers, as in an air gap.
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind((router.ADDRESS, 53))
        yield
    for daemon in daemons:
        daemon.stop()
