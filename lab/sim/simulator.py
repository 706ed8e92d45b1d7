"""Runs the simulated kubelets and operator from one reset to the next, in threads woken by watches."""

import threading
import time
import traceback
from collections.abc import Callable

from lab.api import Api
from lab.sim.faults import Faults
from lab.sim.informer import API_FAULTS, Informer
from lab.sim.kubelet import Kubelet
from lab.sim.operator import Operator


class Worker:
    """Calls `work` with the keys that were queued. It returns the ones to try again shortly."""

    def __init__(self, errors: list[str]) -> None:
        self._errors = errors
        self._keys: set[str] = set()
        self._wake = threading.Condition()
        self._stopped = False

    def start(self, work: Callable[[set[str]], set[str]]) -> None:
        self._thread = threading.Thread(target=self._run, args=[work], daemon=True)
        self._thread.start()

    def queue(self, *keys: str) -> None:
        with self._wake:
            self._keys.update(keys)
            self._wake.notify()

    def stop(self) -> None:
        self._stopped = True
        self.queue("")
        self._thread.join()

    def _run(self, work: Callable[[set[str]], set[str]]) -> None:
        again: set[str] = set()
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._keys, 0.05 if again else None)
                keys, self._keys = self._keys | again, set()
            if self._stopped:
                return
            try:
                again = work(keys)
            except API_FAULTS:
                again = keys
            except Exception:
                again = set()
                self._errors.append(traceback.format_exc())


class Simulator:
    def __init__(self, api: Api) -> None:
        self.errors: list[str] = []
        self._for_pods, self._for_operator = Worker(self.errors), Worker(self.errors)
        self.faults = Faults(self._recheck)
        self._pods = Informer(api, lambda: "/api/v1/pods", self._for_pods.queue)
        self._nodes = Informer(api, lambda: "/api/v1/nodes", self._node_changed)
        self.kubelet = Kubelet(api, self.faults, self._pods, self._nodes)
        self.operator = Operator(api, self.kubelet, self._nodes, self._for_operator.queue)
        self._for_pods.start(self._sync_pods)
        self._for_operator.start(self._sync_operator)

    def stop(self) -> None:
        for part in (self._for_pods, self._for_operator, self._pods, self._nodes, self.operator):
            part.stop()

    def _sync_pods(self, keys: set[str]) -> set[str]:
        if nodes := {key.removeprefix("node:") for key in keys if key.startswith("node:")}:
            keys = keys | {key for key, run in self.kubelet.runs.items() if run.node in nodes}
        again = self.kubelet.sync(keys)
        self._for_operator.queue("")
        return again

    def _sync_operator(self, _: set[str]) -> set[str]:
        self.operator.sync()
        time.sleep(len(self._nodes.objects) / 4000)  # a pass reads every node, so let changes gather
        return set()

    def _node_changed(self, name: str) -> None:
        self._for_pods.queue(f"node:{name}")

    def _recheck(self) -> None:
        self._for_pods.queue("", *list(self._pods.objects))
