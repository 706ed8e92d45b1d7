"""What a test can make go wrong. A fault holds for running and future pods until `clear`."""

from collections.abc import Callable
from dataclasses import dataclass

from lab.api import Obj
from lab.sim.objects import is_agent

When = Callable[[Obj, dict[str, str]], object]


@dataclass(frozen=True)
class Fault:
    kind: str
    when: When
    text: str = ""
    seconds: float = 0


class Faults:
    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._faults: list[Fault] = []
        self.down_peers: set[str] = set()

    def crash(self, when: When = is_agent, log: str = 'level=fatal msg="simulated crash"') -> None:
        self._add(Fault("crash", when, log))

    def image_pull(self, when: When = is_agent) -> None:
        """Only pods that have not started yet."""
        self._add(Fault("image_pull", when))

    def stall(self, when: When = is_agent, log: str = 'level=info msg="still starting"') -> None:
        self._add(Fault("stall", when, log))

    def unhealthy(self, when: When = is_agent, message: str = "simulated failure") -> None:
        self._add(Fault("unhealthy", when, message))

    def start_delay(self, seconds: float, when: When = is_agent) -> None:
        self._add(Fault("start_delay", when, seconds=seconds))

    def degraded(self, module: str, when: When = is_agent) -> None:
        self._add(Fault("degraded", when, module))

    def drop(self, check: str, when: When) -> None:
        """A probe pod's check of this name, such as `dns`, gets no answer."""
        self._add(Fault(f"drop {check}", when))

    def other_cni(self) -> None:
        """Pods get addresses: from 10.244.0.0/16, or from Cilium's pool where Cilium is their node's CNI."""
        self._add(Fault("other_cni", lambda pod, _: not pod["spec"].get("hostNetwork")))

    def no_exec(self, when: When = is_agent) -> None:
        self._add(Fault("no_exec", when))

    def bgp_down(self, peer_address: str) -> None:
        self.down_peers.add(peer_address)
        self._changed()

    def clear(self) -> None:
        self._faults, self.down_peers = [], set()
        self._changed()

    def find(self, kind: str, pod: Obj, config: dict[str, str]) -> Fault | None:
        return next((fault for fault in self._faults if fault.kind == kind and fault.when(pod, config)), None)

    def _add(self, fault: Fault) -> None:
        self._faults.append(fault)
        self._changed()
