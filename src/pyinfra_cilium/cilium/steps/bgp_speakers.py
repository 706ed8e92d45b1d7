"""Keep a BGP session up with each router that has several nodes as its peers."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from pyinfra_cilium.cilium.objects.kinds import GROUP, NODE_CONFIG
from pyinfra_cilium.cilium.objects.status import Session, list_sessions
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.objects import Ref


class BgpSpeakers:
    def __init__(self, api: Api, has_agent: Callable[[str], bool], retry_timeout: float) -> None:
        """A new agent gets `retry_timeout` seconds to have its sessions again."""
        self._api, self._has_agent, self._retry_timeout = api, has_agent, retry_timeout
        self._of_node: dict[str, dict[str, Session]] = defaultdict(dict)
        self._of_peer: dict[str, list[str]] = defaultdict(list)
        for session in list_sessions(api.items(make_collection_ref(GROUP, NODE_CONFIG))):
            if session.established and has_agent(session.node):
                self._of_node[session.node][session.peer_address] = session
                self._of_peer[session.peer_address].append(session.node)

    def has_redundant_sessions(
        self, node: str, down: Collection[str], restarted: Mapping[str, float | None]
    ) -> bool:
        """Whether each of the node's peers keeps another. `restarted` has the time of each new agent."""
        for peer in self._of_node[node]:
            # A node that has lost its agent for a reason of its own must not hold up the rest for ever.
            others = [n for n in self._of_peer[peer] if n != node and (n in down or self._has_agent(n))]
            running = sorted(
                (other for other in others if other not in down), key=lambda n: restarted.get(n) or 0
            )
            if others and not any(self._has_session(other, peer, restarted.get(other)) for other in running):
                return False
        return True

    def _has_session(self, node: str, peer: str, restarted_at: float | None) -> bool:
        if restarted_at is None or time.monotonic() - restarted_at > self._retry_timeout:
            return True
        # The old agent's report stays until the new one writes its own.
        old = self._of_node[node][peer]
        config = self._api.get(Ref(GROUP, NODE_CONFIG, "", node))
        sessions = list_sessions([config] if config else [])
        return any(s.peer_address == peer and s.established and s.since != old.since for s in sessions)
