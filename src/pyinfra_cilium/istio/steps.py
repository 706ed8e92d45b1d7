"""The transactions that apply an Istio plan: one for each release, and one for all removals."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from pyinfra_cilium.cilium.objects.kinds import GROUP, POOL
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import compute_digest, get_nested
from pyinfra_cilium.engine.plan import RollbackResult, Step, StepResult, Transaction
from pyinfra_cilium.engine.release import ReleaseManager
from pyinfra_cilium.engine.state import ChangeState, RollBackRelease
from pyinfra_cilium.helm.record import ReleaseMetadata
from pyinfra_cilium.helm.release import Revisions
from pyinfra_cilium.istio.components import COMPONENTS, Component
from pyinfra_cilium.istio.mesh import order_components
from pyinfra_cilium.istio.plan import IstioPlan
from pyinfra_cilium.istio.settings import IstioSettings
from pyinfra_cilium.istio.tools import IstioBinaries
from pyinfra_cilium.kube.api import make_collection_ref
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.read import read_objects
from pyinfra_cilium.kube.waiter import poll_until, wait_until
from pyinfra_cilium.workflows.protocol import WorkflowContext

_ADDRESS_SECONDS = 30


@dataclass(frozen=True)
class IstioSteps:
    context: WorkflowContext
    tools: IstioBinaries
    istio: IstioSettings
    timeout: float
    plan: IstioPlan = field(repr=False)

    def _create_manager(self, component: Component) -> ReleaseManager:
        connection, installed = self.tools.admin, self.plan.installed.get(component)
        return ReleaseManager(
            connection.api,
            connection.shell,
            name=component.release,
            namespace=self.istio.get_namespace(component),
            title=component.release,
            write_revision=partial(self.tools.change, component),
            run_id=self.context.run_id,
            log=self.context.log,
            timeout=self.timeout,
            revisions=Revisions(installed.newest, installed.deployed) if installed else Revisions(),
            health=self.plan.health.get(component, []),
        )

    def _compute_digest(self, component: Component) -> str:
        return compute_digest([self.plan.mesh.version, self.plan.mesh.values.get(component)])

    def _roll_back(self, action: RollBackRelease, state: ChangeState) -> RollbackResult:
        self.tools.install_helm()
        [component] = (one for one in COMPONENTS if one.release == action.name)
        return self._create_manager(component).roll_back(action, state)

    def _build_transaction(
        self, steps: list[Step], desired_digest: str, state: ChangeState | None
    ) -> Transaction:
        return Transaction(
            steps,
            rollback_handlers={RollBackRelease: self._roll_back},
            desired_digest=desired_digest,
            resumed_state=state,
        )

    def build_rollback_transaction(self, state: ChangeState) -> Transaction:
        digests = [self._compute_digest(c) for c in COMPONENTS if state.get_release_rollback(c.release)]
        same = [one for one in digests if one.startswith(state.desired_digest)]
        return self._build_transaction([], next(iter(same), ""), state)

    def list_transactions(self) -> Iterator[Transaction]:
        """A release that an earlier run left unfinished shares one transaction with those before it."""
        pending, components = self.plan.pending_state, order_components(self.plan.mesh, self.plan.installed)
        unfinished = {c for c in components if pending and pending.get_release_rollback(c.release)}
        steps: list[Step] = []
        for component in components:
            steps += self._list_steps(component, is_unfinished=component in unfinished)
            unfinished.discard(component)
            if steps and not unfinished:
                yield self._build_transaction(steps, self._compute_digest(component), pending)
                steps, pending = [], None
        if pending or self.plan.removals or self.plan.crds:
            yield Transaction([Step("remove", self._remove_releases)])

    def _list_steps(self, component: Component, *, is_unfinished: bool) -> list[Step]:
        manager, version = self._create_manager(component), self.plan.mesh.version
        change = next((step for step in self.plan.steps if step.component == component), None)

        def wait(state: ChangeState) -> StepResult:
            if not (result := manager.wait_for_rollout(state)):
                self._wait_for_address(manager)
            return result

        wait_step = Step(f"wait/{component.release}", wait)
        if change:
            deploy = partial(manager.deploy_revision, version, change.values, ReleaseMetadata())
            return [Step(f"helm/{component.release}/{version}", deploy, manager.prepare_rollback), wait_step]
        return [wait_step] if is_unfinished or not all(state.ready for state in manager.health) else []

    def _remove_releases(self, _: ChangeState) -> None:
        api, log = self.tools.admin.api, self.context.log
        for removal in self.plan.removals:
            log(f"removing {removal.name}")
            removal.delete_objects(api, self.timeout, log)
            removal.forget(api)
        map_concurrently(api.delete, self.plan.crds)
        wait_until(
            lambda: format_truncated_list(map(str, read_objects(api, self.plan.crds))), self.timeout, log
        )

    def _wait_for_address(self, manager: ReleaseManager) -> None:
        api, release = manager.api, manager.revisions.newest
        assert release
        services = [Ref.of(obj) for obj in release.objects if get_nested(obj, "spec.type") == "LoadBalancer"]

        def list_pending() -> list[str]:
            live = read_objects(api, services)
            return [
                str(ref) for ref in services if not get_nested(live.get(ref), "status.loadBalancer.ingress")
            ]

        # Without a pool an address may never come, and the gateway still serves on its node ports.
        seconds = (
            min(self.timeout, _ADDRESS_SECONDS)
            if services and any(api.items(make_collection_ref(GROUP, POOL)))
            else 0
        )
        if pending := poll_until(list_pending, lambda names: not names, seconds):
            advice = "unless something else gives it one, add a pool to cilium_loadbalancer_ip_pools"
            self.context.note(
                [
                    build_notice(
                        "istio-address", f"{format_truncated_list(pending)} has no address yet; {advice}"
                    )
                ]
            )
