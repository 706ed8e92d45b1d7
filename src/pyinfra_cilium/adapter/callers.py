"""The hosts that call one job, and how far each has got in pyinfra's execution pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyinfra.api import Host, State

from pyinfra_cilium.host.shell import get_current_arguments
from pyinfra_cilium.workarounds import has_failed


@dataclass
class Callers:
    state: State
    # Each host that has called the job, with its global arguments.
    arguments: dict[Host, Mapping[str, Any]] = field(default_factory=dict)
    # The hosts that have begun to execute, those of them that left the work to a later one, and those whose
    # `_if` is false.
    arrived: set[Host] = field(default_factory=set)
    declined: set[Host] = field(default_factory=set)
    skipped: set[Host] = field(default_factory=set)

    def get_arguments(self, host: Host) -> Mapping[str, Any]:
        """A host that has not reached the call yet gets those that the call itself gave the first caller."""
        if host in self.arguments:
            return self.arguments[host]
        caller, given = next(iter(self.arguments.items()))
        own, theirs = host.data.dict(), caller.data.dict()
        from_call = {k: v for k, v in given.items() if k not in own and not (k in theirs and theirs[k] == v)}
        return get_current_arguments(host) | from_call

    @property
    def executing(self) -> set[Host]:
        return self.arguments.keys() & self.state.active_hosts - self.skipped

    @property
    def have_all_arrived(self) -> bool:
        return self.arrived >= self.executing

    @property
    def have_all_declined(self) -> bool:
        return bool(self.declined) and self.declined == self.arrived and self.have_all_arrived

    @property
    def is_any_pending(self) -> bool:
        return not all(map(has_failed, self.arguments.keys() - self.declined - self.skipped))

    @property
    def has_any_failed(self) -> bool:
        return any(map(has_failed, self.arguments.keys() - self.skipped))
