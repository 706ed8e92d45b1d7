"""Random plans, kills, step failures, other writers and node changes, against the engine in memory."""

import contextlib
from functools import partial
from types import SimpleNamespace

import yaml
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.nested_dict import compute_digest, get_nested
from pyinfra_cilium.engine import release as release_module
from pyinfra_cilium.engine import store as store_module
from pyinfra_cilium.engine.executor import ExecutionContext, execute_plan
from pyinfra_cilium.engine.objects import restore_object, snapshot_objects
from pyinfra_cilium.engine.plan import Step, Transaction, Verifier
from pyinfra_cilium.engine.release import ReleaseManager
from pyinfra_cilium.engine.resume import load_pending_state
from pyinfra_cilium.engine.rolling_update import run_rolling_update
from pyinfra_cilium.engine.state import RestoreObject, RollBackRelease
from pyinfra_cilium.engine.store import StateStore
from pyinfra_cilium.engine.strategy import RolloutStrategy
from pyinfra_cilium.helm import record, storage
from pyinfra_cilium.helm.update_strategy import apply_on_delete_override
from pyinfra_cilium.kube.health import WorkloadStatus
from pyinfra_cilium.kube.objects import Ref
from tests.engine.support import (
    HARMFUL,
    JOURNAL,
    Killed,
    MemoryApi,
    MemoryUpdater,
    PredicateVerifier,
    build_config_map,
    pack_release,
    unpack_release,
)

AGENTS = Ref("apps", "DaemonSet", "default", "agents")
VALUES = st.sampled_from(["1", "2", "3", HARMFUL])
NAMES = st.sampled_from("ab")
OBJECTS = st.dictionaries(NAMES, st.dictionaries(st.sampled_from("xy"), VALUES, min_size=1))


class Cluster:
    def __init__(self):
        self.api, self.nodes = MemoryApi(), dict.fromkeys(["n1", "n2", "n3"], "1")
        self.write_revision({"value": "1"})

    def write_revision(self, values):
        """Do what Helm does."""
        secrets = self.list_revisions()
        for secret in secrets:
            self.api.objects[Ref.of(secret)]["metadata"]["labels"]["status"] = "superseded"
        spec = {"updateStrategy": {"type": get_nested(values, "updateStrategy.type", "RollingUpdate")}}
        metadata = {"name": AGENTS.name, "namespace": "default", "labels": {"value": values["value"]}}
        daemon_set = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}
        number = len(secrets) + 1
        payload = {
            "name": "agents",
            "namespace": "default",
            "version": number,
            "info": {"status": "deployed"},
            "chart": {"metadata": {"version": "1.0.0"}, "templates": [], "values": {}},
            "config": values,
            "manifest": yaml.dump(daemon_set, Dumper=yaml.CSafeDumper),
        }
        labels = {"owner": "helm", "name": "agents", "version": str(number), "status": "deployed"}
        metadata = {"name": f"sh.helm.release.v1.agents.v{number}", "namespace": "default", "labels": labels}
        data = {"release": pack_release(payload)}
        self.api.put({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}, "helm")
        self.api.put(daemon_set, "helm")
        self.run_controller()

    def run_controller(self):
        if get_nested(self.api.get(AGENTS), "spec.updateStrategy.type") == "RollingUpdate":
            self.nodes.update(dict.fromkeys(self.nodes, self.template_value))

    @property
    def template_value(self):
        return self.api.get(AGENTS)["metadata"]["labels"]["value"]

    def list_revisions(self):
        return self.api.items(JOURNAL, labelSelector="owner=helm")

    def get_data(self):
        return {
            r.name: get_nested(obj, "data", {})
            for r, obj in self.api.objects.items()
            if r.kind == "ConfigMap"
        }

    def is_harmed(self):
        return HARMFUL in [*self.nodes.values(), *(v for d in self.get_data().values() for v in d.values())]

    def run_deploy(self, value, objects, *, pause=False, fails=False, during_update=lambda: None):
        context = ExecutionContext(contextlib.nullcontext, StateStore(self.api, JOURNAL), lambda _: None)

        def list_transactions():
            build = partial(
                self._build_transaction, context.store, value, objects, pause, fails, during_update
            )
            yield (transaction := build())
            if transaction.resumed_state and transaction.resumed_state.is_rolling_back:
                yield build()

        return execute_plan(context, list_transactions())

    def _build_transaction(self, store, value, objects, pause, fails, during_update):
        api, verifier = self.api, PredicateVerifier(self.is_harmed)
        revisions = storage.read_revisions(api, "agents", "default")

        def write_revision(revision):
            api.count_write()
            values = apply_on_delete_override(revision.values, {AGENTS.name: ("updateStrategy",)})
            self.write_revision(record.add_release_metadata(values, revision.record))

        def before_update(nodes):
            api.count_write()
            during_update()

        def update_pods(strategy, verifier, release, unavailable):
            updater = MemoryUpdater(self.nodes, release.values["value"], before_update)
            return run_rolling_update(updater, strategy, verifier, 5, lambda _: None)

        shell = SimpleNamespace(name="host", retrying=lambda action: action())
        health = [WorkloadStatus(AGENTS, available=1)]
        manager = ReleaseManager(
            api,
            shell,
            "agents",
            "default",
            "agents",
            write_revision,
            "run",
            lambda _: None,
            5,
            revisions,
            health,
        )
        live = self.get_data()
        ours = {name: {k: v for k, v in data.items() if k != "foreign"} for name, data in live.items()}
        changed = [build_config_map(name, **data) for name, data in objects.items() if ours.get(name) != data]
        writes = {Ref.of(obj): obj for obj in changed}
        deletes = [Ref.of(build_config_map(n)) for n in live if n not in objects and "foreign" not in live[n]]

        def apply_objects(_):
            for obj in changed:
                api.apply(obj)
                if fails:
                    raise DeploymentError("the step fails")
            for ref in deletes:
                api.delete(ref)

        forward = partial(update_pods, RolloutStrategy(sorted(self.nodes), True, 2, pause), verifier)
        steps = [
            Step("rollout", partial(manager.wait_for_rollout, update_pods=forward)),
            Step("objects", apply_objects, lambda: snapshot_objects(api, writes, deletes)),
        ]
        if revisions.newest.values["value"] != value:
            deploy = partial(manager.deploy_revision, "1.0.0", {"value": value}, record.ReleaseMetadata())
            steps.insert(0, Step("helm", deploy, manager.prepare_rollback))
        backward = partial(update_pods, RolloutStrategy(), Verifier())
        handlers = {
            RestoreObject: partial(restore_object, api),
            RollBackRelease: partial(manager.roll_back, update_pods=backward),
        }
        pending = load_pending_state(store, api.get(JOURNAL), [revisions.newest], "")
        return Transaction(
            steps, verifier, handlers, desired_digest=compute_digest([value, objects]), resumed_state=pending
        )


class EngineMachine(RuleBasedStateMachine):
    cluster = None

    def __init__(self):
        super().__init__()
        EngineMachine.cluster = Cluster()
        self.foreign_names, self.node_count = set(), 3

    @rule(
        value=VALUES,
        objects=OBJECTS,
        write_count=st.none() | st.integers(0, 40),
        pause=st.sampled_from([False, False, False, True]),
        fails=st.sampled_from([False, False, False, True]),
        replaces_node=st.sampled_from([False, False, True]),
    )
    def deploy(self, value, objects, write_count, pause, fails, replaces_node):
        cluster = self.cluster
        was_idle, cluster.api.remaining_writes = not cluster.api.get(JOURNAL), write_count
        during_update = self.replace_node if replaces_node else lambda: None
        is_good = value != HARMFUL and HARMFUL not in str(objects)
        try:
            cluster.run_deploy(value, objects, pause=pause, fails=fails, during_update=during_update)
        except Killed:
            cluster.run_controller()
        except DeploymentError as error:
            assert not (was_idle and is_good and not fails), f"a good change failed: {error}"
        cluster.api.remaining_writes = None

    @rule(name=NAMES)
    def write_foreign_key(self, name):
        self.cluster.api.put(build_config_map(name, foreign="data"), "kubectl-label")
        self.foreign_names.add(name)

    @rule()
    def write_foreign_revision(self):
        self.cluster.write_revision({"value": "9"})

    @rule()
    def replace_node(self):
        self.node_count += 1
        del self.cluster.nodes[min(self.cluster.nodes)]
        self.cluster.nodes[f"n{self.node_count}"] = self.cluster.template_value

    @invariant()
    def assert_idle_cluster_is_unharmed_and_has_no_override(self):
        if not self.cluster.api.get(JOURNAL):
            assert not self.cluster.is_harmed()
            assert get_nested(self.cluster.api.get(AGENTS), "spec.updateStrategy.type") == "RollingUpdate"
            assert not any("OnDelete" in unpack_release(secret) for secret in self.cluster.list_revisions())

    @invariant()
    def assert_foreign_data_survives(self):
        data = self.cluster.get_data()
        assert {name for name in data if "foreign" in data[name]} == self.foreign_names

    def teardown(self):
        """One rerun converges, whatever came before."""
        objects = {"a": {"x": "5"}, "b": {"y": "5"}}
        self.cluster.run_deploy("5", objects)
        assert set(self.cluster.nodes.values()) == {"5"}
        for name, data in self.cluster.get_data().items():
            assert {key: value for key, value in data.items() if key != "foreign"} == objects[name]
        assert [ref for ref in self.cluster.api.objects if ref.name.startswith(JOURNAL.name)] == []
        self.assert_idle_cluster_is_unharmed_and_has_no_override()
        self.assert_foreign_data_survives()


def test_invariants_hold_under_random_faults(monkeypatch):
    # A journal with a few snapshots then takes several Secrets.
    monkeypatch.setattr(store_module, "CHUNK_BYTES", 350)
    monkeypatch.setattr(release_module, "wait_for_definitions", lambda *_: None)
    monkeypatch.setattr(
        release_module, "wait_for_workloads", lambda *_, **__: EngineMachine.cluster.run_controller()
    )
    options = settings(
        max_examples=60,
        stateful_step_count=10,
        phases=[Phase.generate],
        deadline=None,
        derandomize=True,
        database=None,
    )
    run_state_machine_as_test(EngineMachine, settings=options)
