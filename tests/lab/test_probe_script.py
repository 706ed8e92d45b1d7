"""The probe pods' own script, with real packets in a network namespace."""

import subprocess
import sys

import pytest

from pyinfra_cilium.cilium.probes import pods

# Answers like CoreDNS with kubeadm's `forward` line in an air gap: names outside the cluster get no reply.
RESOLVER = """
import socket, subprocess, sys, threading

def serve():
    while True:
        query, client = listener.recvfrom(512)
        name, _, rest = query[12:].partition(b"\\0")
        if not name.endswith(b"\\4corp\\4test") or sys.argv[1] == "blocked":
            continue
        exists = name == b"\\12kubernetes\\7default\\3svc\\4corp\\4test"
        is_a = exists and rest[:2] == b"\\0\\1"
        header = query[:2] + bytes([0x85, 0x80 if exists else 0x83, 0, 1, 0, is_a, 0, 0, 0, 0])
        record = bytes([0xC0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 127, 0, 0, 9]) if is_a else b""
        listener.sendto(header + name + b"\\0" + rest[:4] + record, client)

listener = socket.socket(type=socket.SOCK_DGRAM)
listener.bind(("127.0.0.1", 53))
threading.Thread(target=serve, daemon=True).start()
subprocess.run(["bash", "-c", sys.argv[2], "client", "dns resolve"])
"""


@pytest.mark.sandbox
@pytest.mark.parametrize(("coredns", "expected_report"), [("reachable", "dns ok"), ("blocked", "dns failed")])
def test_dns_probe_depends_on_coredns_alone_when_upstream_is_silent(tmp_path, coredns, expected_report):
    search = "kube-system.svc.corp.test svc.corp.test corp.test office.example"
    (tmp_path / "resolv.conf").write_text(f"search {search}\nnameserver 127.0.0.1\noptions ndots:5\n")
    script = pods._CLIENT.replace("/dev/termination-log", str(tmp_path / "report"))
    setup = 'ip link set lo up; mount --bind resolv.conf /etc/resolv.conf; exec "$@"'
    command = [
        "unshare",
        "-rmn",
        "sh",
        "-ec",
        setup,
        "setup",
        sys.executable,
        "-c",
        RESOLVER,
        coredns,
        script,
    ]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "report").read_text() == f"{expected_report}\n"
