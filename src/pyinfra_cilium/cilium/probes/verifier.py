"""Compare connectivity during and after a transaction with its baseline."""

import json
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pyinfra_cilium.cilium.clients.context import CiliumContext
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.observer import workloads
from pyinfra_cilium.cilium.probes import paths
from pyinfra_cilium.cilium.probes.analysis import Analysis, ProbesUnavailable
from pyinfra_cilium.cilium.probes.baseline import Baseline
from pyinfra_cilium.cilium.probes.paths import ProbeKey, Results
from pyinfra_cilium.cilium.probes.prober import MAX_PROBED_NODES
from pyinfra_cilium.cilium.probes.watchdog import CLOSING_SECONDS, FirewallWatchdog
from pyinfra_cilium.core.findings import ConnectionLost, build_notice, format_count, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.sampling import sample_evenly
from pyinfra_cilium.engine.plan import Inconclusive, Regression, Verdict, Verifier
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.placement import select_nodes
from pyinfra_cilium.kube.read import read_nodes

_LOCK_OUT_PROBES = paths.SSH, paths.LOCKED_OUT
# The watchdog opens the firewall 45 s after the last heartbeat.
_RECONNECT_SECONDS = 120
# An agent that has lost its router tries again after 120 s, which is this many further settle periods.
_BGP_RETRY_ROUNDS = 4


class ConnectivityVerifier(Verifier):
    """One instance may verify several transactions in a row, against the baseline of the first."""

    def __init__(
        self,
        context: CiliumContext,
        order: Sequence[str] = (),
        *,
        may_lock_out: bool = False,
        is_migration: bool = False,
        irreversible_change: str = "",
    ) -> None:
        """`order` is that of the rolling update. `irreversible_change` names one that has no rollback."""
        self._context, self._api, self._log, self._order = context, context.api, context.log, order
        self._may_lock_out, self._is_migration, self._irreversible_change = (
            may_lock_out,
            is_migration,
            irreversible_change,
        )
        self._analysis, self._watchdog = Analysis(context), FirewallWatchdog(context.api)
        self._is_allowed = "traffic" in context.settings.allow
        self._accepts_unverified = self._is_allowed or "unverified" in context.settings.allow
        # None with `cilium_verify=False`.
        self._baseline: Baseline | None = None
        # An earlier run may have left watchdog pods.
        self._is_resumed = False
        self._watch_until = 0.0
        # Whether the change can affect the nodes' own traffic, and whether it does so on all at once.
        self._reaches_nodes, self._reaches_all_nodes = bool(order or irreversible_change), may_lock_out
        self._allowed_probes = {
            name for id, name in paths.BY_ALLOW_ID.items() if id in context.settings.allow
        }

    @contextmanager
    def watch(self, resumed_state: ChangeState | None) -> Iterator[None]:
        self._is_resumed, state = bool(resumed_state), resumed_state or ChangeState()
        try:
            if self._context.settings.verify:
                self._load_baseline(state)
            if self._baseline and not state.is_rolling_back:
                with self.watch_writes(state.object_refs):
                    self._select_ssh_hosts()
            yield
        finally:
            self._watchdog.stop_heartbeats()

    def _load_baseline(self, state: ChangeState) -> None:
        if state.baseline:
            self._baseline = self._analysis.reconcile_baseline(Baseline.decode(state.baseline), self._order)
        elif not self._baseline and not state.is_rolling_back:
            # The canary of a pause without a baseline must work as well as the other nodes.
            canary = [state.pause.canary] if state.pause else []
            self._baseline = self._analysis.measure_baseline(self._order, *canary).add_nodes(canary)
            if self._baseline.working:
                self._log(f"paths that work before the change: {len(self._baseline.working)}")

    def _select_ssh_hosts(self) -> None:
        shells = {shell.name: shell for shell in self._context.run.discovery.shells if shell.transport}
        names = (
            {*sample_evenly(shells, MAX_PROBED_NODES), self._context.shell.name}
            if self._may_lock_out
            else set()
        )
        self._analysis.prober.hosts = [shell for name, shell in shells.items() if name in names]

    @contextmanager
    def watch_writes(self, refs: Collection[Ref]) -> Iterator[None]:
        """Surround the writes of the objects `refs`."""
        has_policies = any(ref.kind.endswith("NetworkPolicy") for ref in refs)
        if self._baseline:
            self._arm_watchdog()
        if self._baseline and has_policies:
            self._baseline = replace(
                self._baseline.exclude_probes([paths.RUNNING_POD]), has_new_policies=True
            )
        # Of all objects, only Cilium's own kinds and Nodes configure the nodes' traffic.
        self._reaches_all_nodes |= any(ref.group == GROUP or ref.kind == "Node" for ref in refs)
        yield
        # A route takes seconds to go. A pod that a policy has cut off stays Ready for half a minute.
        if refs:
            seconds = self._analysis.settle_seconds / (1 if has_policies else 6)
            self._watch_until = max(self._watch_until, time.monotonic() + seconds)

    def get_baseline(self) -> Json | None:
        return self._baseline.encode() if self._baseline else None

    @property
    def _is_first_install(self) -> bool:
        return bool(self._baseline and self._baseline.working is None)

    @property
    def has_unconfirmed_failures(self) -> bool:
        return bool(self._analysis.unconfirmed_failures)

    def verify_nodes(self, new: Collection[str], updated: Collection[str]) -> Verdict:
        """Probe those of `new` that the baseline has, together with one node that is not being updated."""
        baseline = self._baseline
        if not baseline or self._is_first_install or (self._is_allowed and not self._watchdog.is_armed):
            return None
        ring, broken = [node for node in baseline.nodes if node in new], self._list_opened_firewalls()
        if not broken and (ring or len(new) == len(updated)):
            others = [node for node in baseline.list_healthy_nodes() or baseline.nodes if node not in new]
            ring += [*(node for node in others if node in updated), *others][:1]
            if len(updated) == 1:
                self._log(
                    f"probing traffic on {format_truncated_list(new)}, before any other node is touched"
                )
            affected_nodes = None if self._reaches_all_nodes else frozenset(updated)
            try:
                broken = self._find_regressions(
                    replace(baseline.restrict_to_ring(ring, updated), affected_nodes=affected_nodes)
                )
            except ProbesUnavailable as error:
                return Inconclusive(str(error))
        if self._is_allowed:
            broken = {path: fault for path, fault in broken.items() if path.name in _LOCK_OUT_PROBES}
        return self._build_regression(broken) if broken else None

    def verify_change(self, *, is_paused: bool, has_failed: bool) -> Verdict:
        if not self._baseline or (self._is_first_install and has_failed):
            self._disarm_watchdog(0)
            return Inconclusive() if self._baseline else None
        baseline = self._select_final_baseline(self._baseline, is_paused=is_paused)
        self._log(f"probing traffic on {format_count(len(baseline.nodes), 'node')}")
        try:
            broken = self._list_opened_firewalls() or self._find_regressions(baseline, self._watch_until)
        except ProbesUnavailable as error:
            return Inconclusive(str(error))
        broken = self._list_opened_firewalls() | broken
        is_locked_out = any(path.name in _LOCK_OUT_PROBES for path in broken)
        is_kept = self._is_first_install or self._irreversible_change
        if not is_locked_out and (is_kept or self._is_allowed or not broken):
            # Each node confirms that its pod is gone, which shows that it still reaches the API.
            silent = self._disarm_watchdog(self._analysis.settle_seconds if self._watchdog.is_armed else 0)
            broken |= {ProbeKey(paths.LOCKED_OUT, node): "it can no longer reach the API" for node in silent}
            is_locked_out = bool(silent)
        if self._is_first_install and not self._is_migration:
            self._note_unmanaged_pods()
        if is_locked_out or (broken and not is_kept and not self._is_allowed):
            return self._build_regression(broken)
        if broken and not self._is_allowed:
            change = self._irreversible_change or "Cilium is installed, and is left in place"
            return Inconclusive(self._describe_failures(broken, f"{change}, but traffic does not flow"))
        if (
            not broken
            and baseline.nodes
            and not self._analysis.has_pod_results
            and not self._accepts_unverified
        ):
            return Inconclusive(str(ProbesUnavailable("on any node, before or after the change")))
        if not broken:
            self._log(
                "traffic flows"
                if self._analysis.has_pod_results
                else "no pod was probed; nothing else has broken"
            )
        self._context.note(
            [build_notice("traffic", f"allowed: {line}") for line in paths.describe_failures(broken)]
        )
        if working := self._baseline.working:
            self._baseline = replace(self._baseline, working=[path for path in working if path not in broken])
        return None

    def _find_regressions(self, baseline: Baseline, watch_until: float = 0) -> Results:
        return self._analysis.find_regressions(
            baseline.exclude_probes(self._allowed_probes), watch_until=watch_until
        )

    def _select_final_baseline(self, baseline: Baseline, *, is_paused: bool) -> Baseline:
        if self._watchdog.is_armed:
            # Host policies are enforced asynchronously.
            self._watch_until = max(self._watch_until, time.monotonic() + self._analysis.settle_seconds / 2)
        elif self._is_first_install:
            self._watch_until = 0
        if self._is_first_install:
            # The probes' own policy is of a kind that was not served before.
            self._api.rediscover()
            return Baseline(
                sample_evenly(
                    self._analysis.prober.list_usable_nodes(read_nodes(self._api), also_unready=True),
                    MAX_PROBED_NODES,
                )
            )
        if self._irreversible_change:
            return baseline.require_pod_network()
        if not self._reaches_nodes and not self._reaches_all_nodes:
            return replace(baseline, affected_nodes=frozenset())
        return baseline.restrict_to_ring(baseline.nodes, baseline.peers) if is_paused else baseline

    def recover_connection(self, error: ConnectionLost) -> Regression:
        if not self._watchdog.is_armed:
            raise error
        self._log(f"the connection is lost; trying for {_RECONNECT_SECONDS} s to get back in and undo")
        self._context.shell.reconnect(_RECONNECT_SECONDS, error)
        return self._build_regression(
            {ProbeKey(paths.LOCKED_OUT, self._context.shell.name): "our connection was cut"}
        )

    def verify_rollback(self) -> list[str]:
        """Probe again, with every firewall closed. A node that is still cut off has to open its own first."""
        if opening := self._watchdog.disarm(self._analysis.settle_seconds / 2):
            self._log(
                f"waiting for the host firewall to open and close again on {format_truncated_list(opening)}"
            )
            self._watchdog.disarm(2 * CLOSING_SECONDS)
        if not self._baseline or self._is_first_install:
            return []
        try:
            broken = self._find_regressions(self._baseline)
            for _ in range(_BGP_RETRY_ROUNDS):
                if {path.name for path in broken} == {paths.BGP}:
                    broken = self._find_regressions(self._baseline)
        except ProbesUnavailable as error:
            return [f"the rollback is not verified: {error}"]
        if broken:
            return [
                "even so, these paths stay broken:",
                *(f"  {line}" for line in paths.describe_failures(broken)),
            ]
        return ["traffic flows again"]

    def _arm_watchdog(self) -> None:
        if not self._may_lock_out or self._watchdog.is_armed or not (agents := self._api.get(AGENTS)):
            return
        nodes = read_nodes(self._api)
        # An agent enforces policies even while it is not Ready, as it is after its kubelet has restarted.
        alive = select_nodes(agents["spec"]["template"]["spec"], nodes) - {n.name for n in nodes if n.dead}
        healthy = self._analysis.prober.list_usable_nodes(nodes, also_unready=self._is_first_install)
        self._watchdog.arm(agents, sorted({*alive, *healthy}), healthy, 2 * self._analysis.settle_seconds)
        if armed := self._watchdog.nodes:
            self._log(f"{format_count(len(armed), 'node')} will open the host firewall if it shuts us out")
        if unarmed := sorted(alive - armed):
            self._context.note(
                [
                    build_notice(
                        "traffic",
                        f"no way back in could be set up on {format_truncated_list(unarmed)}: not Ready",
                    )
                ]
            )

    def _disarm_watchdog(self, timeout: float) -> list[str]:
        """Return the nodes that have not confirmed it within `timeout`, unless that is 0."""
        unconfirmed = self._watchdog.disarm(timeout) if self._watchdog.is_armed or self._is_resumed else []
        return unconfirmed if timeout else []

    def _list_opened_firewalls(self) -> Results:
        nodes = self._watchdog.opened() if self._may_lock_out or self._is_resumed else []
        return {ProbeKey(paths.LOCKED_OUT, node): "it heard nothing from the run for 45 s" for node in nodes}

    def _note_unmanaged_pods(self) -> None:
        agents = self._api.get(AGENTS)
        if agents and (pods := workloads.find_unmanaged_pods(self._api, agents).earlier):
            self._context.note(
                [build_notice("unmanaged-pods", "\n      ".join(workloads.format_restart_advice(pods)))]
            )

    def _describe_failures(self, broken: Results, heading: str) -> str:
        cause = paths.get_likely_cause(
            broken, has_new_policies=bool(self._baseline and self._baseline.has_new_policies)
        )
        return "\n  ".join(
            [f"[traffic] {heading}:", *paths.describe_failures(broken), f"likely cause: {cause}"]
        )

    def _build_regression(self, broken: Results) -> Regression:
        names = {path.name for path in broken}
        ids = json.dumps([id for id, name in paths.BY_ALLOW_ID.items() if name in names])
        advice = (
            ""
            if names.intersection(_LOCK_OUT_PROBES)
            else f"if the change is meant to cut this traffic, set cilium_allow={ids}"
        )
        return Regression(
            self._describe_failures(broken, "the change broke traffic that flowed before it"), advice
        )
