"""The nodes' network. The tests' own namespace is its router, with FRR as the BGP peer."""

import socket
import subprocess
import threading
from pathlib import Path
from typing import Self

import urllib3

from lab.process import Child, LabError

FRR = Path("/usr/lib/frr")
BRIDGE = "nodes"
ADDRESS, ADDRESS6 = "192.0.2.1", "2001:db8::1"
ASN, NODES_ASN = 64512, 64513
_BGPD = f"""router bgp {ASN}
 no bgp ebgp-requires-policy
 neighbor cilium peer-group
 neighbor cilium remote-as {NODES_ASN}
 bgp listen range 192.0.2.0/24 peer-group cilium
 bgp listen range 2001:db8::/64 peer-group cilium
 address-family ipv6 unicast
  neighbor cilium activate
"""


def shell(script: str, stdin: str = "", *, inside: tuple[str, ...] = ()) -> str:
    done = subprocess.run([*inside, "sh", "-ec", script], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"{script}\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def start() -> list[Child]:
    if not is_isolated():
        raise LabError("real nodes need a network namespace with no route out; run `make e2e`")
    shell(f"""
        ip link set lo up
        ip link add {BRIDGE} address 02:00:00:00:00:01 up type bridge
        ip address add {ADDRESS}/24 dev {BRIDGE}
        ip address add {ADDRESS6}/64 dev {BRIDGE} nodad
        sysctl --quiet --ignore net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=0
        mount -t tmpfs tmpfs /run
        install -d -o frr -g frr /run/frr
    """)
    daemons = []
    for name, config in {"zebra": "", "bgpd": _BGPD}.items():
        path = Path("/run/frr", f"{name}.conf")
        path.write_text(config)
        daemons.append(Child([FRR / name, "--vty_port", 0, "-f", path], path.with_suffix(".log")))
    return daemons


def answers(url: str) -> bool:
    try:
        return (
            urllib3.request("GET", url, timeout=1, retries=False, headers={"Connection": "close"}).status
            == 200
        )
    except urllib3.exceptions.HTTPError:
        return False


class Requests:
    """Asks for a URL ten times a second while the block runs, and counts the requests that get no answer."""

    def __init__(self, url: str) -> None:
        self.sent = self.lost = 0
        self._url, self._ended = url, threading.Event()
        self._sender = threading.Thread(target=self._send, daemon=True)

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._sender.join()
        print(f"{self.lost} of {self.sent} requests were lost")

    def _send(self) -> None:
        while not self._ended.wait(0.1):
            self.sent += 1
            if not answers(self._url):
                self.lost += 1
